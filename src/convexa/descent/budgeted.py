"""The run of a method with no stopping test: it takes its steps, and they are differentiated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from convexa.core.batching import where_needed
from convexa.core.closure import hoist
from convexa.core.control import choose, nan_unless, vary_alike
from convexa.core.dense import largest, norm, quotient
from convexa.core.implicit import guard_failures
from convexa.core.loop import Log, Snapshot
from convexa.core.operators import is_operator
from convexa.core.solution import Solution, with_dtype
from convexa.core.status import Status, first_status
from convexa.descent.solve import Settings
from convexa.descent.step_rules import schedule
from convexa.descent.task import Task, as_arguments


class Mover(NamedTuple):
    """x ↦ (x in the set, the optimiser's state), and (x, state, gradient) ↦ the next two."""

    start: Partial
    move: Partial
    first_step: jax.Array | None

    @classmethod
    def of(cls, task: Task, step: Any, optimizer: Any, project: Any) -> Mover:
        """From the options. x stays a pytree, since optimisers may treat its leaves apart."""
        if step is not None and optimizer is not None:
            raise ValueError("give step or optimizer, not both: an optimizer has its own step")
        if optimizer is not None and not hasattr(optimizer, "update"):
            raise TypeError(f"optimizer must be like optax.adam(0.01), but is {optimizer!r}")
        first = None
        if step is not None:
            lengths = jax.tree.map(jnp.asarray, schedule(step, task.x0.dtype))
            optimizer, first = optax.sgd(lengths), lengths(jnp.int32(0))
        optimizer = optax.with_extra_args_support(optimizer or _DISTANCE_OVER_GRADIENTS)

        def inside(x: Any) -> Any:
            if project is not None:
                if not callable(project):
                    raise TypeError(f"project must be a function, but is {project!r}")
                x = project(x)
                task.layout.flatten("project's result", x)
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, task.x0.dtype), x)

        def start(x: Any) -> tuple[Any, Any]:
            return inside(x), optimizer.init(inside(x))

        def move(x: Any, state: Any, gradient: Any) -> tuple[Any, Any]:
            update, new = optimizer.update(gradient, state, x)
            new = jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), new, state)
            return inside(optax.apply_updates(x, update)), new

        x = task.layout.restore(jnp.asarray(task.x0))
        hoisted = hoist(start, x)
        return cls(hoisted, hoist(move, x, jax.eval_shape(hoisted, x)[1], x), first)


def _first_distance(x: Any) -> tuple[Any, jax.Array, jax.Array]:
    flat = ravel_pytree(x)[0]
    return x, 1e-4 * (1 + norm(lax.stop_gradient(flat))), jnp.zeros((), flat.dtype)


def _step_by_distance(gradient: Any, state: Any, x: Any) -> tuple[Any, Any]:
    """Ivgi, Hinder and Carmon's rule: R/(G√T), with the R and the G that have been seen so far."""
    origin, distance, total = state
    offset = ravel_pytree(jax.tree.map(jnp.subtract, x, origin))[0]
    distance = jnp.maximum(distance, _length(offset))
    total = _length(jnp.append(ravel_pytree(gradient)[0], total))
    step = quotient(distance, total)
    return jax.tree.map(lambda leaf: -step * leaf, gradient), (origin, distance, total)


def _length(vector: jax.Array) -> jax.Array:
    """A norm whose derivative at zero is zero."""
    some = largest(vector) > 0
    return jnp.where(some, norm(jnp.where(some, vector, 1)), 0)


_DISTANCE_OVER_GRADIENTS = optax.GradientTransformation(_first_distance, _step_by_distance)


class Walk(NamedTuple):
    """A run between two steps. `kept` is the mean of the iterates so far, or the best of them."""

    x: Any
    state: Any
    kept: Any
    least: jax.Array
    log: Log

    def step(
        self, mover: Mover, loss: Callable[[Any], jax.Array], answer: str
    ) -> tuple[Walk, jax.Array]:
        """One step against this loss, and the loss where the step began."""
        value, gradient = jax.value_and_grad(loss)(self.x)
        kept, least = self.kept, self.least
        if answer == "average":
            share = 1 / (self.log.iterations + 1).astype(value.dtype)
            kept = jax.tree.map(lambda mean, x: mean + share * (x - mean), kept, self.x)
        elif answer == "best":
            kept, least = choose(value < least, (self.x, value), (kept, least))
        x, state = mover.move(self.x, self.state, gradient)

        def observe() -> Snapshot:
            return lax.stop_gradient(Snapshot(value, norm(ravel_pytree(gradient)[0]), self.x))

        new = Walk(x, state, kept, least, self.log.after_step(observe))
        return vary_alike(new, self), value


def _is_finite(tree: Any) -> jax.Array:
    return jnp.all(jnp.stack([jnp.isfinite(largest(leaf)) for leaf in jax.tree.leaves(tree)]))


def run(
    walker: Callable[[Any, Mover, Walk], tuple[Walk, Any]],
    evaluate: Callable[[Any, Any, Any], tuple[jax.Array, Any]],
    data: Any,
    mover: Mover,
    x0: jax.Array,
    answer: str,
    settings: Settings,
) -> tuple[Solution, Any, Any]:
    """The solution, the aux and the walker's own record.

    `walker(data, mover, walk)` takes the steps. `evaluate(data, x, record)` gives value and aux.
    """
    log = settings.recording.log(settings.layout.restore(x0))

    def whole(given: tuple[Any, Mover, jax.Array, Log]) -> tuple[Any, jax.Array]:
        data, mover, x0, log = given
        x, state = mover.start(settings.layout.restore(x0))
        least, kept = jnp.full((), jnp.inf, x0.dtype), None if answer == "last" else x
        walk = vary_alike(Walk(x, state, kept, least, log), x0)
        walk, record = walker(data, mover, walk)
        found = walk.x if answer == "last" else walk.kept
        value, aux = evaluate(data, found, record)
        valid = _is_finite(x) & (True if mover.first_step is None else mover.first_step >= 0)
        sound = _is_finite((walk.x, found, value))
        # Only a failure pays to learn whose fault it was.
        at_start = lax.stop_gradient((data, x, None))
        clean = where_needed(~sound, lambda args: _is_finite(evaluate(*args)[0]), at_start, sound)
        status = first_status(
            (~valid | ~clean, Status.INVALID_INPUT),
            (~sound, Status.DIVERGED),
            otherwise=Status.COMPLETED,
        )
        last = choose(_is_finite(walk.x), walk.x, x)
        return (found, value, aux, record, status, last, walk.log), status == Status.COMPLETED.value

    x, value, aux, record, status, last, log = guard_failures(whole, (data, mover, x0, log))
    x, value, aux, record = nan_unless(status == Status.COMPLETED.value, (x, value, aux, record))
    last, log, untested = *lax.stop_gradient((last, log)), jnp.full((), jnp.nan, x0.dtype)
    log.close(untested * lax.stop_gradient(value))
    solution = Solution(x, value, None, status, log.iterations, untested, last, history=log.history)
    return with_dtype(solution, settings.recording.dtype), aux, record


def examples(task: Task, name: str, data: Any) -> tuple[Any, int]:
    """A pytree of arrays that share their first axis, and its length."""
    data = as_arguments(name, data, task.x0.dtype)
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)} or any(map(is_operator, _nodes(data))):
        shapes = [jnp.shape(leaf) for leaf in _nodes(data)]
        raise ValueError(
            f"{name} must be dense arrays with one row per example, but has shapes {shapes}"
        )
    return data, lengths.pop()[0]


def _nodes(data: Any) -> list[Any]:
    return jax.tree.leaves(data, is_leaf=is_operator)


def loss_program(task: Task, *items: Any) -> Partial:
    """(x, *items) ↦ (value, aux), for a pytree x."""
    return hoist(task.call, task.layout.restore(jnp.asarray(task.x0)), *items)
