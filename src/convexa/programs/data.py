"""A linear or quadratic program as its caller wrote it, and its map to the standard form."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from convexa.core.solution import Dual
from convexa.programs.problem import Problem, Rows

type Matrices = tuple[jax.Array | None, jax.Array, jax.Array]


class Certificate(NamedTuple):
    """Why a program has no solution. The largest entry is ±1, and fields not in use are zero.

    `INFEASIBLE`: Aᵀeq + Gᵀineq − lb + ub = 0, while the same weights on the right-hand sides sum
    to less than zero. `UNBOUNDED`: the objective falls along `ray`, and no constraint stops it.
    """

    eq: jax.Array
    ineq: jax.Array
    lb: jax.Array
    ub: jax.Array
    ray: jax.Array


class Data(NamedTuple):
    """Checked arrays of one dtype. Absent rows have length zero; other absent parts are `None`."""

    P: jax.Array | None
    q: jax.Array
    A: jax.Array
    b: jax.Array
    G: jax.Array
    h: jax.Array
    lb: jax.Array | None
    ub: jax.Array | None
    soft: jax.Array | None
    offset: jax.Array

    def matrices(self) -> Matrices:
        """The part that is worth factoring once if a batch shares it."""
        return self.P, self.A, self.G

    def signs(self) -> tuple[int, ...]:
        """The sign of x in each block of bounds."""
        return (-1,) * (self.lb is not None) + (1,) * (self.ub is not None)

    def with_full_bounds(self) -> Self:
        """Spread bounds and penalties that were given as one number."""

        def spread(value: jax.Array | None, like: jax.Array) -> jax.Array | None:
            return None if value is None else jnp.broadcast_to(value, like.shape)

        return self._replace(
            lb=spread(self.lb, self.q), ub=spread(self.ub, self.q), soft=spread(self.soft, self.h)
        )


def standard_matrices(matrices: Matrices, signs: tuple[int, ...]) -> tuple[jax.Array | None, Rows]:
    """The symmetric part of P, and all rows."""
    P, A, G = matrices
    bounds = tuple(jnp.full(A.shape[1], sign, A.dtype) for sign in signs)
    return None if P is None else (P + P.T) / 2, Rows(jnp.concatenate([A, G]), bounds)


def standard_form(data: Data, matrices: tuple[jax.Array | None, Rows] | None = None) -> Problem:
    """The same program as a `Problem`. `matrices` saves repeating `standard_matrices`."""
    P, C = matrices or standard_matrices(data.matrices(), data.signs())
    fixed = _fixed(data)
    blocks = [equalities(data.b), inequalities(data.h, data.soft)]
    if data.lb is not None:
        blocks.append(inequalities(jnp.where(fixed, jnp.inf, -data.lb)))
    if data.ub is not None:
        b, lower, upper = inequalities(data.ub)
        blocks.append((b, jnp.where(fixed, -jnp.inf, lower), upper))
    return Problem(P, data.q, C, *map(jnp.concatenate, zip(*blocks, strict=True)))


def name_rows(data: Data, y: jax.Array) -> Dual:
    """Sort the standard form's multipliers by the constraints that they belong to."""
    eq, ineq, bounds = jnp.split(y, [len(data.b), len(data.b) + len(data.h)])
    n, zero = len(data.q), jnp.zeros_like(data.q)
    lb = zero if data.lb is None else bounds[:n]
    ub = zero if data.ub is None else bounds[len(bounds) - n :]
    pushes_up = _fixed(data) & (ub < 0)
    return Dual(eq, ineq, jnp.where(pushes_up, -ub, lb), jnp.where(pushes_up, 0, ub))


def stack_rows(data: Data, dual: Dual) -> jax.Array:
    """The inverse of `name_rows`."""
    fixed = _fixed(data)
    lb = [] if data.lb is None else [jnp.where(fixed, 0, dual.lb)]
    ub = [] if data.ub is None else [jnp.where(fixed, dual.ub - dual.lb, dual.ub)]
    return jnp.concatenate([dual.eq, dual.ineq, *lb, *ub])


def is_invalid(data: Data) -> jax.Array:
    """Whether the data hold a NaN, an infinity that means nothing, or a negative penalty."""
    finite = jax.tree.leaves((data.matrices(), data.q, data.b, data.offset))
    faults = [~jnp.isfinite(part) for part in finite]
    faults += [jnp.isnan(part) for part in jax.tree.leaves((data.h, data.lb, data.ub))]
    faults += [] if data.soft is None else [~(data.soft >= 0)]
    return jnp.stack([fault.any() for fault in faults]).any()


def _fixed(data: Data) -> jax.Array:
    """The variables that their bounds pin. The upper bound's row becomes their equality."""
    if data.lb is None or data.ub is None:
        return jnp.zeros(data.q.shape, bool)
    return (data.lb == data.ub) & jnp.isfinite(data.ub)


def equalities(b: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The right-hand sides and the multipliers' limits."""
    return b, jnp.full_like(b, -jnp.inf), jnp.full_like(b, jnp.inf)


def inequalities(
    h: jax.Array, price: jax.Array | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The same for rows that may be soft or switched off."""
    off = h == jnp.inf
    b = jnp.where(off, 0, h)
    if price is None:
        return b, jnp.zeros_like(h), jnp.where(off, jnp.zeros_like(h), jnp.inf)
    # A NaN on the right-hand side keeps a row with a bad price from passing any test.
    return jnp.where(price >= 0, b, jnp.nan), jnp.zeros_like(h), jnp.where(off, 0, price)
