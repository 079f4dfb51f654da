"""Units for a cone program: first guessed from its data, then read off what a run has found.

A cone's rows must share their scale. Where their sizes differ, as in (x, 1, 10⁶), a map of the cone
onto itself, its tilt, evens them out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from convexa.core.dense import epsilon, inner, largest, power_of_two, quotient, reciprocal
from convexa.programs.conic.optimality import Candidate
from convexa.programs.conic.product import Cones
from convexa.programs.problem import Problem
from convexa.programs.scaling import Scaling, equilibrate


class Units(NamedTuple):
    """Each cone is tilted so that rows of sizes `tilt` become equal. Then `scaling` applies."""

    tilt: jax.Array
    scaling: Scaling

    def apply(self, problem: Problem, cones: Cones) -> Problem:
        """The problem in these units."""
        return self.scaling.apply(_tilted(problem, cones, self.tilt))

    def to_original(self, cones: Cones, z: jax.Array) -> jax.Array:
        """Multipliers in the caller's units."""
        return _pulled(cones, self.tilt, z * (self.scaling.row / self.scaling.cost))

    def to_scaled(self, cones: Cones, z: jax.Array) -> jax.Array:
        """The inverse of `to_original`."""
        return _pulled(cones, 1 / self.tilt, z) * (self.scaling.cost / self.scaling.row)


def _tilted(problem: Problem, cones: Cones, tilt: jax.Array) -> Problem:
    return cones.map_rows(problem, lambda cone, v, sizes: cone.tilted(sizes, v), tilt)


def _pulled(cones: Cones, tilt: jax.Array, z: jax.Array) -> jax.Array:
    return cones.map(z, lambda cone, sizes, v: cone.pulled(sizes, v), cones.groups, tilt, z)


def guessed(problem: Problem, cones: Cones, forget_units: jax.Array) -> Units:
    """Equilibrate each cone as one row. Bounds are often far off, so rows set the size."""

    def collapsed(array: jax.Array) -> jax.Array:
        sizes = cones.each(lambda _, rows: largest(rows, axis=0), cones.groups, array)
        return jnp.concatenate([array[: cones.start], *sizes, array[cones.end :]])

    rows, bounds = jnp.split(problem.b, [cones.end])
    b = jnp.append(rows, jnp.where(jnp.any(rows != 0), jnp.minimum(bounds, 0), bounds))
    C = problem.C._replace(dense=collapsed(problem.C.dense))
    sides = map(collapsed, (b, problem.lower, problem.upper))
    scaling = equilibrate(Problem(problem.P, problem.q, C, *sides), forget_units)
    _, *shared, bounds = jnp.split(scaling.row, np.cumsum([cones.start, *cones.counts]))
    spread = (jnp.repeat(part, cone.rows) for part, cone in zip(shared, cones.groups, strict=True))
    row = jnp.concatenate([scaling.row[: cones.start], *spread, bounds])
    return Units(jnp.ones_like(row), scaling._replace(row=row))


class Fit(NamedTuple):
    """Units that suit a point, and the factors by which the old ones were off.

    An error of ε in the old units is one of `misfit`·ε in the value. `skew` is the tilt's range.
    A `hollow` value is what is left when far larger terms cancel.
    """

    units: Units
    misfit: jax.Array
    skew: jax.Array
    hollow: jax.Array


def _sizes(problem: Problem, point: Candidate) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The terms of each row and of each column, and the largest that the value is made of."""
    x, z = point.x, point.z
    rows = jnp.where(problem.live, problem.C.row_terms(x) + jnp.abs(problem.b), 0)
    columns = jnp.abs(problem.q) + problem.curvature_terms(x) + problem.C.column_terms(z)
    return rows, columns, jnp.maximum(largest(rows * z), largest(columns * x))


def fitted(units: Units, scaled: Problem, cones: Cones, point: Candidate) -> Fit:
    """Change the units no more than it takes to bring all of the point's terms to at most one."""
    z = cones.map(point.z, lambda cone, v: cone.sides(v), cones.groups, point.z)
    rows, _, value = _sizes(
        cones.map_rows(scaled, lambda cone, v: cone.sides(v)), point._replace(z=z)
    )
    shared = cones.pooled(rows)
    tilt = jnp.where(jnp.abs(z) * shared > value, quotient(value, jnp.abs(z) * shared), 1)
    tilt = power_of_two(jnp.where(tilt > 0, tilt, 1))
    old = (
        largest(point.x)
        + largest(point.z)
        + largest(jnp.where(point.z != 0, jnp.minimum(rows, 1), 0))
    )

    problem, z = _tilted(scaled, cones, tilt), _pulled(cones, 1 / tilt, point.z)
    rows, columns, value = _sizes(problem, point._replace(z=z))
    value = jnp.maximum(value, largest(cones.pooled(rows) * z))
    column = jnp.minimum(jnp.minimum(largest(point.x), 1), value / columns)
    column = power_of_two(jnp.where(column > 0, jnp.maximum(column, jnp.abs(point.x)), 1))
    row = power_of_two(reciprocal(cones.pooled(problem.C.sizes(column))))
    change = Scaling(row, column, power_of_two(reciprocal(value)))
    new = jax.tree.map(jnp.multiply, units, Units(tilt, change))

    # With no cost, or no constant, the value is zero and sets no scale.
    sound = (largest(scaled.b) > 0) & (largest(scaled.q) + largest(scaled.curvature(point.x)) > 0)
    sound &= value > 0
    sound &= jnp.isfinite(sum(jnp.sum(jnp.log(part)) for part in jax.tree.leaves(new)))
    worth = largest(cones.pooled(problem.b) * z) + jnp.sum(jnp.abs(problem.q * point.x))
    hollow = worth + inner(point.x, problem.curvature(point.x)) < epsilon(z) ** 0.6 * value
    misfit, skew = (jnp.where(sound, off, 1) for off in (old**2 / value, 1 / jnp.min(tilt)))
    return Fit(new, misfit, skew, hollow)
