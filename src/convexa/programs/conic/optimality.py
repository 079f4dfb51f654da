"""The tests behind a cone program's statuses. The problem is in equilibrated units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.dense import epsilon, inner, largest
from convexa.core.inputs import default_tol
from convexa.programs.cones.base import Curved
from convexa.programs.cones.nonsymmetric import Nonsymmetric
from convexa.programs.conic.product import Cones
from convexa.programs.optimality import rounding
from convexa.programs.problem import Problem

_SHARED = 0.1
"""The share of the largest terms that an equation may count as its own."""

_FLOOR = 1e-3
"""The share of the data's unit that is left to an equation whose terms all vanish."""


_MOST_FORGIVEN = 32
"""How many times `tol` the rounding error of sᵀz may excuse in the gap."""


class Candidate(NamedTuple):
    """Variables, slacks in the cones, multipliers in their duals, and the relative error."""

    x: jax.Array
    s: jax.Array
    z: jax.Array
    residual: jax.Array


def residuals(
    problem: Problem, x: jax.Array, s: jax.Array, z: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Px + q + Cᵀz, and Cx + s − b."""
    gradient = problem.curvature(x) + problem.q + problem.C.weighted_by(z)
    return gradient, jnp.where(problem.live, problem.C.times(x) + s - problem.b, 0)


def judge(
    problem: Problem,
    cones: Cones,
    x: jax.Array,
    s: jax.Array,
    z: jax.Array,
    gap: jax.Array,
    settled: jax.Array | bool = False,
) -> Candidate:
    """Measure each row, each column and the duality gap, of which `gap` is sᵀz's part.

    `settled` says that x and z have stopped growing as μ falls.
    """
    gradient, excess = residuals(problem, x, s, z)
    allowance = 4 * epsilon(x) / default_tol(x.dtype)
    most = epsilon(x) ** (-1 / 3)  # The most that terms count for: a huge x excuses no more.
    floor = _FLOOR + allowance * jnp.minimum(largest(x) + largest(z), 10)

    def relative(error: jax.Array, constant: jax.Array, terms: jax.Array) -> jax.Array:
        shared = terms + (_SHARED + allowance) * largest(terms)
        return largest(error / (constant + jnp.minimum(shared, most) + floor))

    row_terms = jnp.where(problem.live, problem.C.row_terms(x), 0)
    column_terms = problem.curvature_terms(x) + problem.C.column_terms(z)
    rows = relative(excess, cones.pooled(jnp.abs(problem.b)), cones.pooled(row_terms))
    columns = relative(gradient, jnp.abs(problem.q), column_terms)
    alone = jnp.maximum(
        _alone(excess, *(_by_magnitude(cones, part) for part in (jnp.abs(problem.b), row_terms))),
        _alone(gradient, jnp.abs(problem.q), column_terms),
    )
    cost, prices = problem.q * x, problem.b * z
    value = jnp.abs(jnp.sum(cost)) + inner(x, problem.curvature(x))
    terms = jnp.sum(jnp.abs(cost)) + jnp.sum(jnp.abs(prices))
    open_gap = jnp.where((gap == 0) | (largest(problem.q) == 0), 0, jnp.abs(gap) / (value + terms))
    gap = jnp.abs(gap) + jnp.abs(inner(x, gradient) - inner(z, excess))
    scale = value + (_SHARED + allowance) * jnp.minimum(terms, most) + floor
    noise = rounding(x) / default_tol(x.dtype) * inner(jnp.abs(s), jnp.abs(z))
    gap /= scale + jnp.minimum(noise, _MOST_FORGIVEN * scale)
    residual = jnp.max(
        jnp.stack([rows, columns, gap, jnp.maximum(alone, open_gap) * _alone_share(x)])
    )
    # A cone's boundary is curved, so an error of ε can hide an infeasibility from an x of size 1/ε.
    hidden = jnp.maximum(
        largest(excess * _SHARED) * largest(x), largest(gradient * _SHARED) * largest(z)
    )
    return Candidate(
        x, s, z, jnp.where(((hidden < 1e-3) | settled) & ~jnp.isnan(residual), residual, jnp.inf)
    )


def _alone_share(x: jax.Array) -> float:
    """Units are a guess, so each equation is also held to its own terms: to 1e-3, or 1e-4."""
    return 1e-2 if x.dtype.itemsize == 4 else 1e-4


def _alone(error: jax.Array, constant: jax.Array, terms: jax.Array) -> jax.Array:
    return largest(jnp.where(constant > 0, error / (constant + terms), 0))


def _by_magnitude(cones: Cones, sizes: jax.Array) -> jax.Array:
    """A symmetric cone mixes its rows. In the others, a small row matters on its own."""

    def shared(cone: Curved, v: jax.Array) -> jax.Array:
        return v if isinstance(cone, Nonsymmetric) else jnp.full_like(v, largest(v))

    return cones.map(sizes, shared, cones.groups, sizes)


def infeasibility(problem: Problem, z: jax.Array) -> jax.Array:
    """By z in the dual cones, every feasible x is at least one over this long."""
    return _defect(problem.C.weighted_by(z), problem.b * z)


def unboundedness(problem: Problem, x: jax.Array, s: jax.Array) -> jax.Array:
    """The same of every feasible multiplier, by a ray x with its slacks."""
    drift = jnp.where(problem.live, problem.C.times(x) + s, 0)
    return _defect(jnp.concatenate([drift, problem.curvature(x)]), problem.q * x)


def _defect(error: jax.Array, gains: jax.Array) -> jax.Array:
    gain = -jnp.sum(gains)
    strict = gain > 64 * epsilon(gains) * jnp.sum(jnp.abs(gains))
    return jnp.where(strict & ~jnp.isnan(largest(error)), largest(error) / gain, jnp.inf)
