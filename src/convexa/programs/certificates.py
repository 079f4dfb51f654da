"""The tests behind `INFEASIBLE` and `UNBOUNDED`.

A defect is the relative change of the equilibrated matrices that would make a proof exact. It is
infinite unless the proof's strict inequality holds by more than rounding.
"""

import jax
import jax.numpy as jnp

from convexa.core.dense import epsilon, largest
from convexa.core.inputs import default_tol
from convexa.programs.optimality import rounding
from convexa.programs.problem import Problem


def convincing(array: jax.Array) -> float:
    """The defect that is accepted at once."""
    return epsilon(array) ** 0.75


def tolerable(array: jax.Array) -> float:
    """The defect that is accepted when no better proof, and no solution, can be found."""
    return default_tol(array.dtype)


def infeasibility(problem: Problem, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Clean up row weights y, and measure how well they show Cᵀy = 0 with bᵀy < 0."""
    hard = problem.upper == jnp.inf
    y = _normalised(jnp.where(hard, jnp.maximum(y, problem.lower), 0))
    terms = problem.C.column_terms(y)
    return y, _defect(problem.C.weighted_by(y), terms, problem.b * y)


def is_infeasible_in_any_units(problem: Problem, y: jax.Array) -> jax.Array:
    """Whether these very weights cancel each column against its own terms, with bᵀy < 0."""
    allowed = (y == 0) | ((problem.upper == jnp.inf) & (y >= problem.lower))
    cancels = jnp.abs(problem.C.weighted_by(y)) <= convincing(y) * problem.C.column_terms(y)
    gains = problem.b * y
    return (
        allowed.all()
        & cancels.all()
        & (-jnp.sum(gains) > 100 * convincing(y) * jnp.sum(jnp.abs(gains)))
    )


def unboundedness(problem: Problem, ray: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Clean up a ray d, and measure how well it shows Pd = 0 and Cd ≤ 0 with qᵀd < 0."""
    ray = _normalised(ray)
    Cd = problem.C.times(ray)
    error = jnp.where(problem.soft, 0, problem.wrong_side(Cd, jnp.zeros_like(Cd)))
    terms = problem.C.row_terms(ray)
    if problem.P is not None:
        size = jnp.maximum(largest(problem.P), jnp.finfo(ray.dtype).tiny)
        error = jnp.concatenate([error, problem.curvature(ray) / size])
        terms = jnp.concatenate([terms, problem.curvature_terms(ray) / size])
    penalty = jnp.where(problem.soft, problem.upper, 0) * jnp.maximum(Cd, 0)
    return ray, _defect(error, terms, jnp.concatenate([problem.q * ray, penalty]))


def _normalised(vector: jax.Array) -> jax.Array:
    """Scale to a largest entry of one, and drop the entries that are rounding error beside it."""
    vector = vector / largest(vector)
    return jnp.where(jnp.abs(vector) > epsilon(vector), vector, 0)


def _defect(error: jax.Array, terms: jax.Array, gains: jax.Array) -> jax.Array:
    floor = rounding(error) / convincing(error)
    defect = largest(error / (terms + floor))
    gain, at_stake = -jnp.sum(gains), jnp.sum(jnp.abs(gains))
    # A point of size one must not be able to make up the gain from the error alone.
    strict = (gain > 4 * rounding(error) * at_stake) & (gain > 16 * largest(error))
    return jnp.where(strict & ~jnp.isnan(defect), defect, jnp.inf)
