"""The linearised optimality conditions, solved by the pseudo-inverse for any P and any rows.

P·dx + Cᵀ·dy = top,    C·dx − softness·dy = bottom, with softness as in `newton_system`.
"""

import jax
import jax.numpy as jnp

from convexa.core.dense import diagonal, dot, epsilon, largest, reciprocal, svd
from convexa.programs import newton_system
from convexa.programs.newton_system import Pair
from convexa.programs.problem import Problem, Rows
from convexa.programs.scaling import Scaling, equilibrate

_NATURAL = 16.0
"""Units within this factor of equilibrium are kept, so that "minimum norm" is the caller's."""


def solve(original: Problem, softness: jax.Array, rhs: Pair, smooth: bool) -> Pair:
    """The solution, or NaN if it is not accurate. Unless `smooth`, softness is zero or infinite."""
    row, column, cost = scaling = _units(original, softness < jnp.inf)
    problem = scaling.apply(original)
    P, C = problem.P, problem.C.matrix()
    softness, top, bottom = softness * (row / cost) * row, cost * column * rhs[0], row * rhs[1]

    # The pinned rows give way to an orthonormal basis of their span.
    pinned = softness == 0
    U, inverse_sigma, rows = _truncated_svd(jnp.where(pinned[:, None], C, 0))
    give = jnp.where(inverse_sigma > 0, jnp.zeros_like(inverse_sigma), jnp.inf)
    target = inverse_sigma * dot(jnp.where(pinned, bottom, 0), U)
    seen, basis_size = rows, len(rows)
    if smooth:
        elastic = ~pinned & (softness < jnp.inf)
        rows = jnp.concatenate([rows, jnp.where(elastic[:, None], C, 0)])
        give = jnp.concatenate([give, jnp.where(elastic, softness, jnp.inf)])
        target = jnp.concatenate([target, jnp.where(elastic, bottom, 0)])

    # Directions that neither P nor any row sees have no derivative.
    if smooth or P is not None:
        seen = _truncated_svd(rows if P is None else jnp.concatenate([P, rows]))[2]
    if P is not None:
        P += jnp.eye(len(top), dtype=top.dtype) - dot(seen.T, seen)
    dx, dy = _checked_solve(P, Rows(rows, ()), give, dot(dot(seen, top), seen), target)
    on_pinned = dot(U, inverse_sigma * dy[:basis_size])
    dy = jnp.where(pinned, on_pinned, dy[basis_size:] if smooth else 0)
    return column * dot(dot(seen, dx), seen), row / cost * dy


def _checked_solve(
    P: jax.Array | None, C: Rows, softness: jax.Array, top: jax.Array, bottom: jax.Array
) -> Pair:
    eps = epsilon(top)
    dx, dy = newton_system.factor(P, C, softness, eps, solves=6)(top, bottom)
    reached = newton_system.apply(P, C, softness, dx, dy)
    error = largest(jnp.append(top - reached[0], (bottom - reached[1]) / (1 + softness)))
    size = largest(jnp.append(top, bottom / (1 + softness)))
    accurate = error <= eps**0.5 * size + 64 * eps * largest(jnp.append(dx, dy))
    return jnp.where(accurate, dx, jnp.nan), jnp.where(accurate, dy, jnp.nan)


def _units(problem: Problem, tight: jax.Array) -> Scaling:
    """Units in which to decide ranks."""
    only_tight = problem._replace(upper=jnp.where(tight, problem.upper, 0))
    _, column, cost = equilibrate(only_tight, forget_units=jnp.bool(True))
    column = _unless_alike(column)
    if problem.P is not None:
        cost = reciprocal(largest(diagonal(problem.P) * column**2), cost)
    return Scaling(_unless_alike(reciprocal(problem.C.sizes(column)), tight), column, cost)


def _unless_alike(scales: jax.Array, counted: jax.Array | bool = True) -> jax.Array:
    """These scales, or one common scale if they are all alike."""
    high = jnp.max(scales, where=counted, initial=0)
    low = jnp.min(scales, where=counted, initial=jnp.inf)
    return jnp.where((high > 0) & (high <= _NATURAL * low), low, scales)


def _truncated_svd(matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """U, 1/σ and Vᵀ, with zeros for what lies below the numerical rank."""
    U, sigma, Vt = svd(matrix)
    counts = sigma > 4 * epsilon(sigma) * max(matrix.shape) ** 0.5 * largest(sigma)
    return U, jnp.where(counts, 1 / sigma, 0), jnp.where(counts[:, None], Vt, 0)
