"""The derivative of a least-squares solution, from its optimality conditions.

With s = √weights, the scaled residual r and the solution x satisfy

    r + s·(Ax − b) = 0,    Aᵀ(s·r) − ridge·x = 0.

If A has a null space, these leave x free along it. The least norm then holds x's null part at zero,
which is a second condition of the same form.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core.batching import where_needed
from convexa.core.control import zero_unless
from convexa.core.implicit import finite_part, implicit_root
from convexa.core.solution import Solution, extends_solution

Pair = tuple[jax.Array, jax.Array]


@extends_solution
class LeastSquares(Solution):
    """A `Solution` with the numerical `rank` of the weighted matrix, or `None` for an operator."""

    rank: jax.Array | None


class Data(NamedTuple):
    """min Σ weights·(b − Ax)² + ridge·‖x‖², with A as its two products."""

    A: Partial
    At: Partial
    b: jax.Array
    weights: jax.Array | None
    ridge: jax.Array | None


class Inverse(Protocol):
    """A pytree that solves r + s·Ax = b, Aᵀ(s·r) − ridge·x = −c, with x of least norm."""

    def solve(self, b: jax.Array, c: jax.Array) -> Pair: ...


class Context(NamedTuple):
    """What is held fixed. The rows are scaled by `units`·√weights, which is `scales`."""

    inverse: Inverse
    units: jax.Array
    scales: jax.Array
    deficient: jax.Array


def row_scales(b: jax.Array, weights: jax.Array | None) -> jax.Array:
    """√weights, held fixed."""
    return jnp.ones(len(b), b.dtype) if weights is None else jnp.sqrt(lax.stop_gradient(weights))


def differentiable(data: Data, root: Pair, context: Context, found: jax.Array) -> Pair:
    """x and the objective, with their derivatives. Both are NaN unless found."""
    data = data._replace(
        **{
            name: jax.tree.map(finite_part, getattr(data, name))
            for name in ("b", "weights", "ridge")
        }
    )
    context = context._replace(
        units=jnp.where(found, context.units, 1),
        scales=finite_part(context.scales),
        deficient=context.deficient & found,
    )
    root = zero_unless(found, root)
    _, x = implicit_root(_stationary, _invert_stationary, root, data, (context, found), found)

    fixed = lax.stop_gradient((context, x))
    rows = where_needed(
        context.deficient, lambda args: _in_rows(*args), fixed, jnp.zeros_like(data.b)
    )
    split = (jnp.zeros_like(fixed[1]), rows)
    x -= implicit_root(
        _splits, _invert_split, split, (data.A, data.At, x), context, context.deficient
    )[0]

    squares = _misfit(data, x, found) ** 2
    value = jnp.sum(squares if data.weights is None else data.weights * squares)
    value += 0 if data.ridge is None else data.ridge * jnp.sum(x**2)
    return jnp.where(found, x, jnp.nan), jnp.where(found, value, jnp.nan)


def _misfit(data: Data, x: jax.Array, found: jax.Array) -> jax.Array:
    return jnp.where(found, data.b - data.A(x), 0)


def _stationary(root: Pair, data: Data, fixed: tuple[Context, jax.Array]) -> Pair:
    (r, x), (context, found) = root, fixed
    misfit = _misfit(data, x, found)
    pull = context.scales * r
    if data.weights is not None:
        # The weights move outside the square root, whose slope at zero is infinite.
        change = data.weights - lax.stop_gradient(data.weights)
        pull += context.units * change * (context.units * misfit)
    slope = data.At(jnp.where(found, pull, 0))
    return r - context.scales * misfit, slope if data.ridge is None else slope - data.ridge * x


def _invert_stationary(_: Pair, __: Data, fixed: tuple[Context, jax.Array]) -> Any:
    return lambda rhs: fixed[0].inverse.solve(rhs[0], -rhs[1])


def _splits(root: Pair, data: Any, context: Context) -> Pair:
    """x is a null vector plus a combination of the rows."""
    (null, rows), (A, At, x) = root, data
    return null + At(context.scales * rows) - x, context.scales * A(null)


def _in_rows(context: Context, x: jax.Array) -> jax.Array:
    """The combination of the scaled rows that makes x."""
    return -context.inverse.solve(jnp.zeros_like(context.scales), x)[0]


def _invert_split(_: Pair, data: Any, context: Context) -> Any:
    def split(args: tuple[Partial, Context, Pair]) -> Pair:
        A, context, (f, g) = args
        seen = context.inverse.solve(context.scales * A(f) - g, jnp.zeros_like(f))[1]
        return f - seen, _in_rows(context, seen)

    return lambda rhs: where_needed(
        context.deficient, split, (data[0], context, rhs), jax.tree.map(jnp.zeros_like, rhs)
    )
