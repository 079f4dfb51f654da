"""The linear system behind interior-point steps, polishing and hard derivatives.

    P·dx + Cᵀ·dy = top,    C·dx − softness·dy = bottom

A softness of zero pins a row, and one of infinity removes it. JAX has no LDLᵀ, and the normal
equations square the condition number. So the stiffest rows, at most one per variable, stay in an
LU factorisation with pivoting, and only the others are eliminated, which loses little.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.control import repeat
from convexa.core.dense import diagonal, dot, epsilon, lu_factor, lu_solve, rescale
from convexa.programs.problem import Rows

type Pair = tuple[jax.Array, jax.Array]
type Solve = Callable[[jax.Array, jax.Array], Pair]


def factor(
    P: jax.Array | None, C: Rows, softness: jax.Array, shift: float | jax.Array, solves: int
) -> Solve:
    """Factor with ±`shift` on the diagonal, so that rows may be dependent and P singular.

    The function returned refines against the unshifted system, using `solves` solves in all.
    """
    m, n = C.dense.shape
    present = softness < jnp.inf
    dense_softness, *bound_softness = C.split(softness + shift)
    bounds = list(zip(C.diagonals, bound_softness, strict=True))
    on_diagonal = sum((d * d / w for d, w in bounds), jnp.full(n, shift, softness.dtype))
    kept = C.split(present)[0]
    dense = jnp.where(kept[:, None], C.dense, 0)

    solve_dense: Solve
    if P is None and n > m:
        # With a diagonal in both corners, variables can be eliminated just as rows are.
        swapped = _reduce(jnp.diag(jnp.where(kept, dense_softness, 1)), -dense.T, on_diagonal)

        def solve_dense(top: jax.Array, bottom: jax.Array) -> Pair:
            dy, dx = swapped(-bottom, -top)
            return dx, dy
    else:
        corner = jnp.diag(on_diagonal) if P is None else P + jnp.diag(on_diagonal)
        solve_dense = _reduce(corner, dense, dense_softness)

    def solve_shifted(top: jax.Array, bottom: jax.Array) -> Pair:
        first, *rest = C.split(jnp.where(present, bottom, 0))
        top = sum((d * part / w for (d, w), part in zip(bounds, rest, strict=True)), top)
        dx, dy = solve_dense(top, first)
        on_bounds = ((d * dx - part) / w for (d, w), part in zip(bounds, rest, strict=True))
        return dx, jnp.where(present, jnp.concatenate([dy, *on_bounds]), 0)

    def solve(top: jax.Array, bottom: jax.Array) -> Pair:
        def refine(_: jax.Array, carry: tuple[Pair, Pair]) -> tuple[Pair, Pair]:
            dx, dy = jax.tree.map(jnp.add, carry[0], solve_shifted(*carry[1]))
            reached = apply(P, C, softness, dx, dy)
            return (dx, dy), (top - reached[0], bottom - reached[1])

        return repeat(
            solves, refine, ((jnp.zeros_like(top), jnp.zeros_like(bottom)), (top, bottom))
        )[0]

    return solve


def apply(P: jax.Array | None, C: Rows, softness: jax.Array, dx: jax.Array, dy: jax.Array) -> Pair:
    """The system's left-hand side. It is zero on the rows that are removed."""
    top = C.weighted_by(dy) if P is None else dot(P, dx) + C.weighted_by(dy)
    return top, jnp.where(softness < jnp.inf, C.times(dx) - softness * dy, 0)


def _reduce(corner: jax.Array, rows: jax.Array, softness: jax.Array) -> Solve:
    """Factor [[corner, rowsᵀ], [rows, −softness]] at no more than twice the corner's order."""
    m, n = rows.shape
    if m <= n:
        return _factor_whole(corner, rows, softness)
    kept = lax.top_k(-softness, n)[1]
    stiffness = (1 / jnp.maximum(softness, epsilon(rows) ** 0.5)).at[kept].set(0)
    added = dot(rows.T, stiffness[:, None] * rows)
    # The shift must outweigh the rounding error of what is added, or a pivot could be zero.
    corner += added + jnp.diag(4 * epsilon(rows) * diagonal(added))
    solve_kept = _factor_whole(corner, rows[kept], softness[kept])

    def solve(top: jax.Array, bottom: jax.Array) -> Pair:
        dx, dy = solve_kept(top + dot(stiffness * bottom, rows), bottom[kept])
        return dx, (stiffness * (dot(rows, dx) - bottom)).at[kept].set(dy)

    return solve


def _factor_whole(corner: jax.Array, rows: jax.Array, softness: jax.Array) -> Solve:
    other = jnp.diag(jnp.where(softness < jnp.inf, -softness, -1))
    matrix = jnp.block([[corner, rows.T], [rows, other]])
    # An equation with a huge diagonal entry must not be the pivot of any other column.
    damp = lax.rsqrt(jnp.maximum(jnp.abs(diagonal(matrix)), 1))
    factors = lu_factor(rescale(damp, matrix, damp))

    def solve(top: jax.Array, bottom: jax.Array) -> Pair:
        both = damp * lu_solve(factors, damp * jnp.concatenate([top, bottom]))
        return both[: len(top)], both[len(top) :]

    return solve
