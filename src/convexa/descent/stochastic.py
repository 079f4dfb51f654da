"""Stochastic gradient descent, on any optax optimiser."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.inputs import Array
from convexa.descent import budgeted
from convexa.descent.budgeted import Mover, Walk
from convexa.descent.solve import Settings
from convexa.descent.task import Task


class _Sample(NamedTuple):
    """The loss on a batch and on a single example, the examples, and how to draw them."""

    on_batch: Partial
    on_one: Partial | None
    data: Any
    weights: jax.Array | None
    key: jax.Array

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    def rows(self, indices: jax.Array) -> Any:
        return jax.tree.map(lambda leaf: leaf.at[indices].get(mode="promise_in_bounds"), self.data)

    def draw(self, epoch: jax.Array, shape: tuple[int, int], replace: bool) -> jax.Array:
        """The examples of an epoch's batches."""
        key, weights = jax.random.fold_in(self.key, epoch), lax.stop_gradient(self.weights)
        return jax.random.choice(key, self.size, shape, replace, weights)

    def loss(self, indices: jax.Array, x: Any) -> jax.Array:
        """An unbiased estimate of the mean loss."""
        if self.weights is None:
            return self.on_batch(x, self.rows(indices))[0]
        return jnp.mean(self._each(x, indices) / (self.size * self.weights[indices]))

    def _each(self, x: Any, indices: jax.Array) -> jax.Array:
        return jax.vmap(lambda batch: self.on_one(x, batch)[0])(self.rows(indices[:, None]))  # type: ignore[misc]

    def mean_loss(self, x: Any, batch: int) -> tuple[jax.Array, Any]:
        """The loss over all examples, a batch at a time, and the first batch's aux."""
        whole, index = self.size // batch * batch, jnp.arange(self.size, dtype=jnp.int32)
        parts = lax.map(
            lambda i: self.on_batch(x, self.rows(i))[0], index[:whole].reshape(-1, batch)
        )
        rest = jnp.sum(self._each(x, index[whole:])) if whole < self.size else 0
        return (batch * jnp.sum(parts) + rest) / self.size, self.on_batch(
            x, self.rows(index[:batch])
        )[1]


def sgd(
    f: Callable[..., Any],
    x0: Any,
    data: Any,
    *,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    step: Any = None,
    optimizer: Any = None,
    batch_size: int = 32,
    epochs: int | None = None,
    max_iter: int | None = None,
    replace: bool = False,
    importance: Array = None,
    project: Callable[[Any], Any] | None = None,
    answer: str = "last",
    has_aux: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise a mean loss by steps against the gradients of random batches. See `subgradient`.

    If their norms are at most G, step R/(G√T) puts the average within RG/√T in expectation.

    Args:
        f: Called as `f(x, batch, *args)`. It returns the mean loss of the batch's examples.
        data: Arrays, in any pytree, with one row per example.
        key: The random key.
        step: A number, or an optax schedule.
        optimizer: An optax optimiser, in place of `step`.
        batch_size: The examples per step, or all of them if there are fewer.
        epochs: How many times to take as many whole batches as the data hold. The default is one.
        max_iter: The number of steps, in place of `epochs`.
        replace: Draw with replacement, in place of shuffling for each epoch.
        importance: Draw with replacement, in proportion to these positive numbers, and weight each
            example so that the gradient stays unbiased.
        answer: `"last"` or `"average"`.
        has_aux: f returns `(value, aux)`, and the result is `(solution, the first batch's aux)`.

    Returns:
        A `Solution` whose `value` is the mean loss over all the data.

    Example:
        >>> f = lambda x, batch: ((x - batch) ** 2).mean()
        >>> print(cx.sgd(f, 0, [1, 2, 6], key=jax.random.key(0), step=0.25, epochs=30).x)
        3.0
    """
    if step is None and optimizer is None:
        raise ValueError("give a step, or an optimizer such as optax.adam(0.01)")
    task = Task.of(f, x0, args, has_aux, data)
    data, size = budgeted.examples(task, "data", data)
    replace = bool(replace) or importance is not None
    batch = min(inputs.static_count("batch_size", batch_size, 1), size)
    if max_iter is not None and epochs is not None:
        raise ValueError("give epochs or max_iter, not both")
    if max_iter is None:
        max_iter = inputs.static_count("epochs", 1 if epochs is None else epochs) * (size // batch)
    steps = inputs.static_count("max_iter", max_iter)
    settings = Settings.of("sgd", task, steps, history, iterates, progress)
    if importance is not None:
        importance = inputs.cast(inputs.as_array("importance", importance), task.x0.dtype)
        inputs.require_shape("importance", importance, (size,), "one per example")

    def program(count: int) -> Partial:
        return budgeted.loss_program(task, jax.tree.map(lambda leaf: leaf[:count], data))

    on_one = program(1) if size % batch or importance is not None else None
    sample = _Sample(program(batch), on_one, data, importance, inputs.random_key(key))
    answer = inputs.one_of("answer", answer, "last", "average")
    mover = Mover.of(task, step, optimizer, project)
    result = _run(sample, mover, task.x0, batch, replace, answer, settings)
    return result if has_aux else result[0]


@devices.solver("batch", "replace", "answer", "settings")
def _run(
    sample: _Sample,
    mover: Mover,
    x0: jax.Array,
    batch: int,
    replace: bool,
    answer: str,
    settings: Settings,
) -> Any:
    per_epoch = sample.size // batch
    epochs, extra = divmod(settings.steps or 0, per_epoch)
    if sample.weights is not None:
        # An example that is never drawn would bias the answer.
        x0 = jnp.where(jnp.all((sample.weights > 0) & jnp.isfinite(sample.weights)), x0, jnp.nan)

    def walker(sample: _Sample, mover: Mover, walk: Walk) -> tuple[Walk, None]:
        if sample.weights is not None:
            sample = sample._replace(weights=sample.weights / jnp.sum(sample.weights))

        def step(walk: Walk, indices: jax.Array) -> tuple[Walk, None]:
            return walk.step(mover, functools.partial(sample.loss, indices), answer)[0], None

        def epoch(steps: int, walk: Walk, number: jax.Array) -> tuple[Walk, None]:
            return lax.scan(step, walk, sample.draw(number, (steps, batch), replace))

        walk = lax.scan(functools.partial(epoch, per_epoch), walk, jnp.arange(epochs))[0]
        return epoch(extra, walk, jnp.int32(epochs)) if extra else (walk, None)

    def evaluate(sample: _Sample, x: Any, _: None) -> tuple[jax.Array, Any]:
        return sample.mean_loss(x, batch)

    return budgeted.run(walker, evaluate, sample, mover, x0, answer, settings)[:2]
