"""Ways to choose t in x ← prox(x − t·Mg), for the gradient methods."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import inputs
from convexa.core.batching import where_needed
from convexa.core.closure import hoist
from convexa.core.control import while_loop
from convexa.core.dense import clamp, epsilon, inner, largest, power_of_two
from convexa.descent import line_search
from convexa.descent.problem import Point, Problem, State
from convexa.descent.regions import Proximal
from convexa.linalg.spectrum import extremes
from convexa.linalg.system import identity

_BOLDEST = 16.0


def _unbalanced(problem: Problem, start: Point, x: jax.Array, t: jax.Array) -> jax.Array:
    """The gradient mapping at the start of a step that ended at x."""
    if isinstance(problem.region, Proximal):
        return (start.x - x) / jnp.where(t > 0, t, 1)
    return start.gradient


def _end(problem: Problem, start: Point, direction: jax.Array, t: jax.Array) -> jax.Array:
    return problem.region.nearest(start.x + t * direction, t)


def gradient_only(problem: Problem, x: jax.Array) -> Point:
    """Steps that are set in advance have no use for f, which often costs as much as ∇f."""
    return Point(x, jnp.zeros((), x.dtype), problem.gradient(x))


class Scheduled(NamedTuple):
    """t is given, as a function of the count of steps."""

    schedule: Partial

    def take(self, problem: Problem, state: State, direction: jax.Array, count: jax.Array) -> State:
        """Step from `state.at`."""
        t = self.schedule(count)
        x = _end(problem, state.at, direction, t)
        unbalanced = _unbalanced(problem, state.at, x, t)
        return state.moved_to(gradient_only(problem, x), unbalanced, step=t)

    @property
    def is_constant(self) -> bool:
        """Whether every step is the same."""
        return self.schedule.func is _constant

    def is_valid(self) -> jax.Array:
        """A schedule may warm up from zero."""
        first = self.schedule(jnp.int32(0))
        return jnp.isfinite(first) & (first > 0 if self.is_constant else first >= 0)


class Backtracking(NamedTuple):
    """The longest power of two found at which f stays under its quadratic bound, so t ≥ 1/2L."""

    def take(self, problem: Problem, state: State, direction: jax.Array, count: jax.Array) -> State:
        """Step from `state.at`, and suggest the next t from the curvature that was met."""
        if problem.unrolled:
            state = state._replace(
                step=_stable_step(*lax.stop_gradient((problem, state, direction)))
            )
        end, t, fit, slack = _backtrack(*lax.stop_gradient((problem, state, direction)))
        if problem.unrolled:
            end = problem.at(_end(problem, state.at, direction, t))
        found = fit >= 1
        end = jax.tree.map(lambda new, old: jnp.where(found, new, old), end, state.at)
        step = t * power_of_two(clamp(fit, 1.0, _BOLDEST))
        new = state.moved_to(end, _unbalanced(problem, state.at, end.x, t), step=step, slack=slack)
        return new._replace(stuck=~found, step=jnp.where(jnp.isfinite(step), step, t))


def _stable_step(problem: Problem, state: State, direction: jax.Array) -> jax.Array:
    """Once x has settled any t passes the test, but a long one makes the derivative explode."""

    def shorten(args: tuple[Problem, jax.Array, jax.Array]) -> jax.Array:
        problem, x, step = args
        stiffest = jnp.abs(extremes(problem.curvature(x), Partial(identity), x, steps=6)[1])
        return jnp.where((stiffest > 0) & (stiffest < jnp.inf), power_of_two(1 / stiffest), step)

    x = state.at.x
    moved = largest(_end(problem, state.at, direction, state.step) - x)
    settled = moved <= epsilon(x) ** 0.5 * largest(x)
    return where_needed(settled, shorten, (problem, x, state.step), state.step, together=True)


def _backtrack(
    problem: Problem, state: State, direction: jax.Array
) -> tuple[Point, jax.Array, jax.Array, jax.Array]:
    """The end, t, how many times longer t could have been, and the slack."""
    start = state.at

    def attempt(carry: tuple) -> tuple:
        _, t, fit, slack, count = carry
        shrink = power_of_two(jnp.minimum(fit, 0.5))
        t = jnp.where(count > 0, t * shrink, t)
        end = problem.at(_end(problem, start, direction, t))
        bound = inner(_unbalanced(problem, start, end.x, t), start.x - end.x) / 2
        most = jnp.where(count > 0, 1e4 * bound * state.step / t, 0)
        _, bend, slack = line_search.change(start, end, slack, most)
        fit = jnp.where(bend > 0, bound / bend, _BOLDEST)
        sound = jnp.isfinite(end.value + bend + largest(end.gradient))
        # A bend that far exceeds the bound is not quadratic, and says little about the right t.
        return end, t, jnp.where(sound, jnp.maximum(fit, 1 / 16), 1 / 16), slack, count + 1

    def unfit(carry: tuple) -> jax.Array:
        return (carry[2] < 1) & (carry[1] > 0) & (carry[4] < 3 * line_search.TRIALS)

    first = (start, state.step, jnp.zeros_like(state.step), state.slack / 2, jnp.int32(0))
    return while_loop(unfit, attempt, first)[:4]


class Exact(NamedTuple):
    """The t that minimises f along the direction."""

    def take(self, problem: Problem, state: State, direction: jax.Array, count: jax.Array) -> State:
        """Step from `state.at`."""
        new = line_search.search(problem, state, direction, "exact")
        return new._replace(step=jnp.where(new.step > 0, new.step, state.step))


type Rule = Scheduled | Backtracking | Exact


def _constant(step: jax.Array, count: jax.Array) -> jax.Array:
    return step


def schedule(step: Callable[[Any], Any] | inputs.Array, dtype: Any) -> Partial:
    """The `step` option, a number or an optax schedule, as a function of the count."""
    if not callable(step):
        step = inputs.scalar_option("step", step, may_be_zero=False)
        return Partial(_constant, inputs.cast(step, dtype))

    def checked(count: jax.Array) -> jax.Array:
        length = jnp.asarray(step(count))
        inputs.require_shape("step's result", length, (), "a single number")
        return length.astype(dtype)

    return hoist(checked, jax.ShapeDtypeStruct((), jnp.int32))


def step_rule(step: Any, dtype: Any, *words: str) -> Rule:
    """The `step` option. `words` are the searches that the method allows."""
    if step is None or isinstance(step, str):
        word = words[0] if step is None else inputs.one_of("step", step, *words)
        return Exact() if word == "exact" else Backtracking()
    return Scheduled(schedule(step, dtype))
