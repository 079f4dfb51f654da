"""Coordinate descent."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import inputs
from convexa.core.batching import put, take
from convexa.core.control import vary_alike
from convexa.core.dense import dot, inner, quotient
from convexa.core.inputs import Array
from convexa.core.trees import STATIC, pytree
from convexa.descent.line_search import first_step, search
from convexa.descent.problem import Method, Point, Problem, State
from convexa.descent.regions import Box, Region
from convexa.descent.solve import solve
from convexa.descent.task import Task


@pytree
class SquaredError:
    """The objective ½‖Ax − b‖². `coordinate_descent` updates one coordinate of it in O(m).

    Example:
        >>> print(cx.coordinate_descent(cx.SquaredError([[1, 0], [1, 1]], [1, 3]), [0, 0]).x)
        [1. 2.]
    """

    A: Array
    b: Array

    def arrays(self, x: Any) -> tuple[jax.Array, jax.Array]:
        """A and b, checked against x."""
        A, b = inputs.matrix("A", self.A), inputs.as_array("b", self.b)
        inputs.require_shape("b", b, A.shape[:1], "to match the rows of A")
        inputs.require_shape("x0", x, A.shape[1:], "to match the columns of A")
        return jnp.asarray(inputs.cast(A, x.dtype)), jnp.asarray(inputs.cast(b, x.dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        """The value at x."""
        A, b = self.arrays(x)
        residual = dot(A, x) - b
        return inner(residual, residual) / 2


@pytree
class CoordinateDescent(Method):
    """One step is n updates xᵢ ← xᵢ − ∂ᵢf/Lᵢ, or n exact searches if the Lᵢ are unknown."""

    smoothness: jax.Array | None
    columns: tuple[jax.Array, jax.Array] | None  # Aᵀ and b, for least squares.
    key: jax.Array | None
    order: str = dataclasses.field(metadata=STATIC)

    def start(self, problem: Problem, at: Point) -> State:
        return State.first(
            at, first_step(at, at.gradient), jnp.full_like(at.x, first_step(at, at.gradient))
        )

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        visits = self._visits(len(state.x), count)
        if self.smoothness is None:
            swept = _sweep(lambda now, i: _search_along(problem, now, i), state, visits)
            end, state = swept.at, state._replace(memory=swept.memory, slack=swept.slack)
        elif self.columns is None:

            def update(x: jax.Array, i: jax.Array) -> jax.Array:
                return self._update(problem.region, x, i, take(problem.gradient(x), i))[0]

            end = problem.at(_sweep(update, state.x, visits))
        else:
            end = problem.at(self._sweep_least_squares(problem.region, state.x, visits))
        return state.moved_to(end, problem.region.unbalanced(end.x, end.gradient, state.step))

    def _visits(self, n: int, count: jax.Array) -> jax.Array:
        if self.key is None:
            return jnp.arange(n, dtype=jnp.int32)
        weights = lax.stop_gradient(self.smoothness) if self.order == "weighted" else None
        return jax.random.choice(jax.random.fold_in(self.key, count), n, (n,), p=weights)

    def _update(self, region: Region, x: jax.Array, i: jax.Array, slope: jax.Array) -> tuple:
        """The new x, and how far its entry i moved."""
        assert self.smoothness is not None
        old = take(x, i)
        new = old - quotient(slope, take(self.smoothness, i))
        if isinstance(region, Box):
            new = Box(take(region.lb, i), take(region.ub, i)).nearest(new, new)
        return put(x, i, new), new - old

    def _sweep_least_squares(self, region: Region, x: jax.Array, visits: jax.Array) -> jax.Array:
        assert self.columns is not None
        columns, b = self.columns

        def update(carry: tuple[jax.Array, jax.Array], i: jax.Array) -> tuple:
            (x, residual), column = carry, take(columns, i)
            x, move = self._update(region, x, i, inner(column, residual))
            return x, residual + move * column

        return _sweep(update, (x, dot(x, columns) - b), visits)[0]

    def tolerated_growth(self) -> float:
        return 30

    def is_valid(self) -> jax.Array:
        if self.smoothness is None:
            return super().is_valid()
        return jnp.all((self.smoothness >= 0) & jnp.isfinite(self.smoothness))


def _sweep(update: Callable[[Any, jax.Array], Any], start: Any, visits: jax.Array) -> Any:
    start = vary_alike(start)
    return lax.scan(lambda old, i: (vary_alike(update(old, i), old), None), start, visits)[0]


def _search_along(problem: Problem, state: State, i: jax.Array) -> State:
    """The memory holds each coordinate's last step, which is the next search's first try."""
    at, tried = state.at, jnp.where(state.step > 0, take(state.memory, i), 0)
    unbalanced = problem.region.unbalanced(at.x, at.gradient, tried)
    direction = put(jnp.zeros_like(at.x), i, -take(unbalanced, i))
    new = search(problem, state._replace(step=tried), direction, "exact")
    step = lax.stop_gradient(jnp.where(new.step > 0, new.step, tried))
    return new._replace(step=state.step, memory=put(state.memory, i, step))


def coordinate_descent(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    lb: Any = None,
    ub: Any = None,
    order: str = "cyclic",
    smoothness: Any = None,
    key: jax.Array | None = None,
    has_aux: bool = False,
    tol: Array = None,
    max_iter: Array = None,
    unroll: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise f one entry at a time: xᵢ ← xᵢ − ∂ᵢf(x)/Lᵢ. See `minimize`.

    An iteration is as many updates as x has entries. Each costs a gradient or a few, unless f is a
    `SquaredError`.

    Args:
        order: `"cyclic"`, or at random: `"uniform"`, or `"weighted"` in proportion to the Lᵢ.
        smoothness: The Lᵢ, as one number or a pytree like x0. For a `SquaredError` they default to
            the columns' squared norms. Without them, each update is an exact search.
        key: The random key, for a random order.

    Example:
        >>> print(cx.coordinate_descent(lambda x: jnp.cosh(x - 1).sum(), [0, 3]).x)
        [1. 1.]
    """
    is_random = inputs.one_of("order", order, "cyclic", "uniform", "weighted") != "cyclic"
    if is_random and key is None:
        raise ValueError(f"order={order!r} is random, so it needs key=jax.random.key(seed)")
    task, columns = Task.of(f, x0, args, has_aux, f), None
    smoothness = None if smoothness is None else task.per_entry("smoothness", smoothness)
    if isinstance(f, SquaredError):
        A, b = f.arrays(task.x0)
        columns = (A.T, b)
        smoothness = jnp.sum(A * A, axis=0) if smoothness is None else smoothness
    if order == "weighted" and smoothness is None:
        raise ValueError('order="weighted" needs smoothness, or f to be a cx.SquaredError')
    method = CoordinateDescent(
        smoothness, columns, inputs.random_key(key) if is_random else None, order
    )
    region = task.box(lb, ub)
    return solve(
        "coordinate_descent",
        task,
        method,
        region,
        tol,
        max_iter,
        unroll,
        history,
        iterates,
        progress,
    )
