"""The linearised optimality conditions, solved by Cholesky factors in the usual case.

    P·dx + Cᵀ·dy = top,    Cᵢ·dx = bottomᵢ for the tight rows i

The system is factored afresh, so a derivative does not depend on how the solution was found.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import repeat
from convexa.core.dense import dot, epsilon, inverse_cholesky, is_well_pivoted, largest, reciprocal
from convexa.programs.newton_system import Pair
from convexa.programs.problem import Rows
from convexa.programs.tableau import Whitened, stiffened, whiten

_CLEAR = 0.6
"""A pivot above this power of epsilon is clearly not rounding error."""


class RangeSpace(NamedTuple):
    """Cholesky factors for the usual case: P definite or a vertex, and independent tight rows.

    Attributes:
        rows: The indices of the tight rows, padded out of range.
        chosen: Those rows of C.
        whitened: The same, whitened by P or, at a linear program's vertex, by any scaling.
        S: The inverse Cholesky factor of W·Wᵀ.
        RA: From `stiffened`.
        usable: Whether this is the usual case.
    """

    P: jax.Array | None
    rows: jax.Array
    chosen: jax.Array
    whitened: Whitened
    S: jax.Array
    RA: jax.Array
    usable: jax.Array


def factor(P: jax.Array | None, C: Rows, tight: jax.Array, equalities: int) -> RangeSpace:
    """Factor the usual case. The equalities come first."""
    m, n = len(tight), C.dense.shape[1]
    rank = jnp.cumsum(tight, dtype=jnp.int32)
    slots = jnp.arange(min(m, n), dtype=jnp.int32)
    rows = jnp.sum(rank[None, :] <= slots[:, None], axis=1, dtype=jnp.int32)
    count, chosen = jnp.sum(tight), C.select(rows)
    if P is None:
        T, RA, usable = reciprocal(largest(chosen, axis=0)), chosen[:0], count == n
    else:
        stiff, RA = stiffened(P, C.dense[: min(equalities, n)])
        T = inverse_cholesky(stiff)
        usable = (count <= n) & is_well_pivoted(stiff, T, _CLEAR)
    whitened = whiten(T, Rows(chosen, ()))
    gram = dot(whitened.W, whitened.W.T) + jnp.diag(rows == m).astype(T.dtype)
    S = inverse_cholesky(gram)
    return RangeSpace(P, rows, chosen, whitened, S, RA, usable & is_well_pivoted(gram, S, _CLEAR))


def solve(factors: RangeSpace, rhs: Pair) -> tuple[Pair, jax.Array]:
    """Solve and refine. Returns the solution, and whether it converged."""
    (P, rows, chosen, whitened, S, RA, usable), (top, bottom) = factors, rhs
    W, scale = whitened.W, whitened.scale
    target = bottom.at[rows].get(mode="fill", fill_value=0)

    def refine(_: jax.Array, carry: Any) -> Any:
        dx, dy, r_top, r_bottom = carry[:4]
        pull = whitened.whiten(r_top + dot(r_bottom[: len(RA)], RA))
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
