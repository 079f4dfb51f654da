"""The primal-dual step, and the units that make it long.

    x⁺ = clip(x − τ·(Px + q + Cᵀy)),    y⁺ = project(y + σ·(C(2x⁺ − x) − b))

With 1/τ raised by a diagonal above P, this is a proximal step, so its reflection does not expand.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.control import repeat, vary_alike
from convexa.core.dense import clamp, inner, reciprocal
from convexa.linalg.spectrum import extremes
from convexa.programs.first_order.program import Block, Pair, Program, lengths, total

_PASSES = 4
_NATURAL = 4.0
"""The caller's units are often the better ones, so they stay if within e⁴ of the usual size."""


def _centred(program: Program, ones: Pair) -> Pair:
    """Units in which the stored entries of each row and column have a geometric mean near one."""
    marks = program.map_entries(lambda a: jnp.sign(jnp.abs(a)))
    logs = program.map_entries(lambda a: jnp.log(reciprocal(jnp.abs(a))))
    per_column = reciprocal(marks.weighted_by(ones.y))
    per_row = marks.each(lambda block: reciprocal(block.C.times(ones.x)))
    wanted = Pair(logs.weighted_by(ones.y), logs.each(lambda block: block.C.times(ones.x)))

    def centre(_: jax.Array, shifts: Pair) -> Pair:
        x = per_column * (wanted.x - marks.weighted_by(shifts.y))
        y = marks.each(
            lambda block, share, own: share * (own - block.C.times(x)), per_row, wanted.y
        )
        return Pair(x, marks.each(lambda block, y: -jnp.log(block.pooled(jnp.exp(-y))), y))

    def unit(shift: jax.Array) -> jax.Array:
        return jnp.exp(shift - clamp(shift - jnp.mean(shift), -_NATURAL, _NATURAL))

    return jax.tree.map(unit, repeat(_PASSES, centre, jax.tree.map(jnp.log, ones)))


def _equilibrated(program: Program) -> Pair:
    """Even out gross differences, and then divide by the sums of Pock and Chambolle."""

    def divided(units: Pair, columns: jax.Array, rows: tuple) -> Pair:
        def shrink(unit: jax.Array, size: jax.Array) -> jax.Array:
            return unit * jnp.sqrt(reciprocal(unit * size))

        return jax.tree.map(shrink, units, Pair(columns, program.each(Block.pooled, rows)))

    def balance(_: jax.Array, units: Pair) -> Pair:
        columns = sum(program.each(lambda block, y: block.C.T.squares(y), units.y), 0 * units.x)
        rows = program.each(lambda block: jnp.sqrt(block.C.squares(units.x)))
        return divided(units, jnp.sqrt(columns), rows)

    ones = Pair(jnp.ones_like(program.q), program.each(lambda block: jnp.ones_like(block.b)))
    ones = vary_alike(ones, program)
    stored = all(block.C.stored for block in program.blocks)
    units = _centred(program, ones) if stored else repeat(_PASSES, balance, ones)
    columns = program._replace(P=None).column_terms(units.x, units.y)
    return divided(units, columns, program.each(lambda block: block.C.terms(units.x)))


class Metric(NamedTuple):
    """Units in which ‖C‖ is just under one, a diagonal above P, and whether P is semidefinite."""

    units: Pair
    ceiling: jax.Array
    convex: jax.Array

    @classmethod
    def of(cls, program: Program) -> Self:
        """Equilibrate."""
        x, y = _equilibrated(program)

        def normal(v: jax.Array) -> jax.Array:
            return program.weighted_by(program.each(lambda block, y: y * y * block.C.times(v), y))

        top = extremes(Partial(normal), Partial(jnp.multiply, x * x), x)[1]
        y = tuple(part * jnp.sqrt(reciprocal(1.02 * top)) for part in y)
        if program.P is None:
            return cls(Pair(x, y), jnp.zeros_like(top), jnp.bool(True))
        # Gershgorin's diagonal is exact for a diagonal P, and otherwise its multiple is measured.
        shape = program.P.terms(x) / x
        low, high = extremes(program.P.times, Partial(jnp.multiply, reciprocal(shape, 0)), x)
        noise = 100 * jnp.finfo(x.dtype).eps ** 0.75
        high = jnp.minimum(1.02 * high, 1) if program.P.stored else 1.02 * high
        return cls(Pair(x, y), high * shape, low >= -noise * high)

    def steps(self, weight: jax.Array) -> Pair:
        """τ and σ. The `weight` is about ‖y‖/‖x‖."""
        x, y = self.units
        return Pair(
            1 / (weight / (x * x) + self.ceiling), tuple(weight * part * part for part in y)
        )

    def first_weight(self, program: Program) -> jax.Array:
        """‖q‖/‖b‖, where a row that is far from binding counts as no larger than is usual."""
        x, y = self.units
        rows = program.each(
            lambda block, y: y * jnp.where(block.lower < 0, block.b, jnp.minimum(block.b, 0)), y
        )
        forced = total((part**2 for part in rows), x) + jnp.sum(
            (clamp(0 * x, program.lb, program.ub) / x) ** 2
        )
        sides = [*program.each(lambda block, y: y * block.b, y), program.lb / x, program.ub / x]
        sides = [jnp.where(jnp.isfinite(side), jnp.abs(side), 0) for side in sides]
        count = total(((side > 0).astype(x.dtype) for side in sides), x)
        usual = jnp.sqrt(count) * jnp.exp(
            total((jnp.log(reciprocal(reciprocal(side))) for side in sides), x) / count
        )
        size = jnp.where(forced > 0, jnp.sqrt(forced), usual)
        pull = jnp.sqrt(inner(program.q * x, program.q * x)) / size
        return jnp.where(pull > 0, pull, reciprocal(reciprocal(jnp.mean(self.ceiling * x * x))))


def step(program: Program, steps: Pair, point: Pair) -> Pair:
    """One step."""
    x = clamp(point.x - steps.x * program.gradient(*point), program.lb, program.ub)
    excess = program.excess(jax.lax.optimization_barrier(2 * x - point.x))
    return Pair(
        x,
        program.each(
            lambda block, y, sigma, by: block.project(y + sigma * by), point.y, steps.y, excess
        ),
    )


def stride(program: Program, steps: Pair, move: Pair) -> jax.Array:
    """A step's length in the norm in which it never grows."""
    primal, dual = lengths(move, jax.tree.map(jnp.sqrt, steps))
    coupling = inner(move.x, 2 * program.weighted_by(move.y) + program.curvature(move.x))
    return jnp.sqrt(jnp.maximum(primal**2 + dual**2 - coupling, 0))
