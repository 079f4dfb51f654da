"""The standard form as a conic program: minimise ½ xᵀPx + qᵀx subject to Cx + s = b, s in a cone.

A soft row gains a variable t ≥ 0, for its violation, at the row's price. Those variables never
enter a matrix: eliminating them only makes their rows softer.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.dense import epsilon
from convexa.programs.cones.base import Cone
from convexa.programs.cones.orthant import Orthant
from convexa.programs.newton_system import Pair, Solve, factor
from convexa.programs.problem import Problem

_SOLVES = 3


class ConicModel(NamedTuple):
    """A conic program, by its vectors and what can be done with its matrices."""

    q: jax.Array
    b: jax.Array
    cone: Cone
    curvature: Callable[[jax.Array], jax.Array]
    times: Callable[[jax.Array], jax.Array]
    weighted_by: Callable[[jax.Array], jax.Array]
    factor: Callable[[jax.Array], Solve]


def conic_model(problem: Problem, elastic: bool) -> ConicModel:
    """Describe the problem to the interior-point method. Without `elastic`, no row is soft."""
    P, q, C, b, *_ = problem
    m, n, soft = len(b), len(q), problem.soft
    cone = Orthant(problem.live & ~problem.equality, problem.equality)

    def factor_hard(softness: jax.Array) -> Solve:
        return factor(P, C, softness, epsilon(q) ** 0.75, _SOLVES)

    def times(x: jax.Array) -> jax.Array:
        return jnp.where(problem.live, C.times(x), 0)

    if not elastic:
        return ConicModel(q, b, cone, problem.curvature, times, C.weighted_by, factor_hard)

    def factor_elastic(softness: jax.Array) -> Solve:
        give = jnp.where(soft, softness[m:], 0)
        solve_hard = factor_hard(softness[:m] + give)

        def solve(top: jax.Array, bottom: jax.Array) -> Pair:
            drift = jnp.where(soft, give * top[n:] - bottom[m:], 0)
            dx, dy = solve_hard(top[:n], bottom[:m] + drift)
            du = jnp.where(soft, -top[n:] - dy, 0)
            return jnp.concatenate([dx, drift + give * dy]), jnp.concatenate([dy, du])

        return solve

    zeros = jnp.zeros_like(b)
    return ConicModel(
        q=jnp.concatenate([q, jnp.where(soft, problem.upper, 0)]),
        b=jnp.concatenate([b, zeros]),
        cone=Orthant(jnp.append(cone.signed, soft), jnp.append(cone.pinned, jnp.zeros_like(soft))),
        curvature=lambda x: jnp.concatenate([problem.curvature(x[:n]), zeros]),
        times=lambda x: jnp.concatenate([times(x[:n]) - x[n:], -x[n:]]),
        weighted_by=lambda z: jnp.append(C.weighted_by(z[:m]), jnp.where(soft, -z[:m] - z[m:], 0)),
        factor=factor_elastic,
    )
