"""Solve the linearised optimality conditions, which is all that a derivative needs.

    P·dx + Cᵀ·dy = top,    Cᵢ·dx − softnessᵢ·dyᵢ = bottomᵢ for the tight rows i

The system is factored afresh, so a derivative does not depend on how the solution was found.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.control import repeat
from convexa.core.dense import (
    diagonal,
    dot,
    epsilon,
    inverse_cholesky,
    is_well_pivoted,
    largest,
    reciprocal,
    rescale,
    svd,
)
from convexa.programs import newton_system
from convexa.programs.newton_system import Pair
from convexa.programs.problem import Problem, Rows
from convexa.programs.scaling import equilibrate
from convexa.programs.tableau import Whitened, whiten

_CLEAR = 0.6
"""A pivot above this power of epsilon is clearly not rounding error."""

_NATURAL = 16.0
"""Units within this factor of equilibrium are kept, so that "minimum norm" is the caller's."""


class RangeSpace(NamedTuple):
    """Cholesky factors for the usual case: P definite or a vertex, and independent tight rows.

    Attributes:
        rows: The indices of the tight rows, padded out of range.
        chosen: Those rows of C.
        whitened: The same, whitened by P or, at a linear program's vertex, by any scaling.
        S: The inverse Cholesky factor of W·Wᵀ.
        usable: Whether this is the usual case.
    """

    P: jax.Array | None
    rows: jax.Array
    chosen: jax.Array
    whitened: Whitened
    S: jax.Array
    usable: jax.Array


def factor_regular(P: jax.Array | None, C: Rows, tight: jax.Array) -> RangeSpace:
    """Factor the usual case."""
    m, n = len(tight), C.dense.shape[1]
    rank = jnp.cumsum(tight, dtype=jnp.int32)
    slots = jnp.arange(min(m, n), dtype=jnp.int32)
    rows = jnp.sum(rank[None, :] <= slots[:, None], axis=1, dtype=jnp.int32)
    count, chosen = jnp.sum(tight), C.select(rows)
    if P is None:
        T, usable = reciprocal(largest(chosen, axis=0)), count == n
    else:
        T = inverse_cholesky(P)
        usable = (count <= n) & is_well_pivoted(P, T, _CLEAR)
    whitened = whiten(T, Rows(chosen, ()))
    gram = dot(whitened.W, whitened.W.T) + jnp.diag(rows == m).astype(T.dtype)
    S = inverse_cholesky(gram)
    return RangeSpace(P, rows, chosen, whitened, S, usable & is_well_pivoted(gram, S, _CLEAR))


def solve_regular(factors: RangeSpace, rhs: Pair) -> tuple[Pair, jax.Array]:
    """Solve and refine. Returns the solution, and whether it converged."""
    (P, rows, chosen, whitened, S, usable), (top, bottom) = factors, rhs
    W, scale = whitened.W, whitened.scale
    target = bottom.at[rows].get(mode="fill", fill_value=0)

    def refine(_: jax.Array, carry: Any) -> Any:
        dx, dy, r_top, r_bottom = carry[:4]
        pull = whitened.whiten(r_top)
        step_y = dot(S, dot(dot(W, pull) - scale * r_bottom, S))
        step_x = pull - dot(step_y, W)
        dx, dy = dx + whitened.colour(step_x), dy + scale * step_y
        r_top = top - dot(dy, chosen) - (0 if P is None else dot(P, dx))
        size = jnp.maximum(largest(step_x), largest(step_y))
        return dx, dy, r_top, target - dot(chosen, dx), size, jnp.maximum(size, carry[5])

    zero = jnp.zeros((), top.dtype)
    start = (jnp.zeros_like(top), jnp.zeros_like(target), top, target, zero, zero)
    dx, dy, _, _, last, first = repeat(3 if P is None else 2, refine, start)
    converged = last <= epsilon(top) ** 0.4 * first
    return (dx, jnp.zeros_like(bottom).at[rows].set(dy, mode="drop")), usable & converged


def solve_minimum_norm(
    problem: Problem, softness: jax.Array, top: jax.Array, bottom: jax.Array, smooth: bool
) -> Pair:
    """The pseudo-inverse's solution, for any P and any rows. NaN if it cannot be had accurately."""
    row, column, cost = equilibrate(
        problem._replace(upper=jnp.where(softness < jnp.inf, problem.upper, 0)), jnp.bool(True)
    )
    column = _dead_zone(column)
    row = _dead_zone(reciprocal(problem.C.sizes(column)), softness < jnp.inf)
    C = problem.C.scaled(row, column).matrix()
    cost = (
        reciprocal(largest(diagonal(problem.P) * column**2), cost)
        if problem.P is not None
        else cost
    )
    P = None if problem.P is None else rescale(cost * column, problem.P, column)
    softness, top, bottom = softness * (row / cost) * row, cost * column * top, row * bottom

    # The pinned rows give way to an orthonormal basis of their span.
    pinned = softness == 0
    U, sigma, basis = _truncated_svd(jnp.where(pinned[:, None], C, 0))
    rows, give = basis, jnp.where(sigma > 0, jnp.zeros_like(sigma), jnp.inf)
    target = reciprocal(sigma, 0) * dot(jnp.where(pinned, bottom, 0), U)
    if smooth:
        elastic = ~pinned & (softness < jnp.inf)
        rows = jnp.concatenate([rows, jnp.where(elastic[:, None], C, 0)])
        give = jnp.concatenate([give, jnp.where(elastic, softness, jnp.inf)])
        target = jnp.concatenate([target, jnp.where(elastic, bottom, 0)])

    # Directions that neither P nor any row sees have no derivative.
    seen = (
        basis
        if P is None and not smooth
        else _truncated_svd(rows if P is None else jnp.concatenate([P, rows]))[2]
    )
    top = dot(dot(seen, top), seen)
    if P is not None:
        P += jnp.eye(len(top), dtype=top.dtype) - dot(seen.T, seen)
    system = (P, Rows(rows, ()), give)
    dx, dy = newton_system.factor(*system, epsilon(top), solves=6)(top, target)
    dx = dot(dot(seen, dx), seen)

    reached = newton_system.apply(*system, dx, dy)
    error = jnp.maximum(largest(top - reached[0]), largest((target - reached[1]) / (1 + give)))
    size = largest(jnp.concatenate([top, target / (1 + give)]))
    accurate = error <= epsilon(top) ** 0.5 * size + 64 * epsilon(top) * largest(jnp.append(dx, dy))
    k = len(sigma)
    dy = jnp.where(pinned, dot(U, reciprocal(sigma, 0) * dy[:k]), dy[k:] if smooth else 0)
    return jax.tree.map(
        lambda part: jnp.where(accurate, part, jnp.nan), (column * dx, row / cost * dy)
    )


def _truncated_svd(matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The thin SVD, with zeros for what lies below the numerical rank."""
    U, sigma, Vt = svd(matrix)
    counts = sigma > 4 * epsilon(sigma) * max(matrix.shape) ** 0.5 * largest(sigma)
    return U, jnp.where(counts, sigma, 0), jnp.where(counts[:, None], Vt, 0)


def _dead_zone(scale: jax.Array, counted: jax.Array | bool = True) -> jax.Array:
    """One common scale if these are all alike, and otherwise each its own."""
    high = jnp.max(scale, where=counted, initial=0)
    low = jnp.min(scale, where=counted, initial=jnp.inf)
    return lax.select(
        high <= _NATURAL * low, jnp.broadcast_to(jnp.where(high > 0, low, 1), scale.shape), scale
    )
