"""The matrix-free engine's optimality conditions, in its steps' units, for the implicit rule."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from convexa.core.control import choose, zero_unless
from convexa.core.dense import inner
from convexa.core.implicit import finite_leaves, implicit_root, optimal_value
from convexa.core.slopes import with_slope
from convexa.core.status import has_answer
from convexa.linalg import jacobians
from convexa.programs.first_order.engine import Outcome
from convexa.programs.first_order.optimality import pressed
from convexa.programs.first_order.program import Block, Multipliers, Pair, Program, total


class _Face(NamedTuple):
    """Which variables are at each bound, which rows are tight or pay their price, and the units."""

    low: jax.Array
    high: jax.Array
    tight: Multipliers
    broken: Multipliers
    units: Pair
    found: jax.Array

    def point(self, root: Pair, program: Program) -> Pair:
        x, y = jax.tree.map(jnp.multiply, root, self.units)
        x = jnp.where(self.low, program.lb, jnp.where(self.high, program.ub, x))
        return Pair(
            x,
            program.each(
                lambda block, y, tight, broken: jnp.where(
                    tight, y, jnp.where(broken, block.upper, 0)
                ),
                y,
                self.tight,
                self.broken,
            ),
        )


def _condition(root: Pair, program: Program, face: _Face) -> Pair:
    x, y = face.point(root, program)

    def rows(
        block: Block, v: jax.Array, excess: jax.Array, tight: jax.Array, unit: jax.Array
    ) -> jax.Array:
        linear = jnp.where(tight, unit * excess, -v)
        if not block.cones.groups:
            return linear
        return block.cones.on_curved(block.curved(v, v + unit * excess) - v, linear)

    columns = jnp.where(face.low | face.high, root.x, face.units.x * program.gradient(x, y))
    return Pair(columns, program.each(rows, root.y, program.excess(x), face.tight, face.units.y))


def _lagrangian(root: Pair, program: Program, face: _Face) -> jax.Array:
    x, y = face.point(root, program)

    def paid(block: Block, v: jax.Array, excess: jax.Array, unit: jax.Array) -> jax.Array:
        """A power cone's exponent moves the value through the slack."""
        trial = v + unit * excess
        return (
            excess + (block.curved(trial, trial) - trial) / unit
            if jax.tree.leaves(block.cones)
            else excess
        )

    prices = program.each(paid, root.y, program.excess(x), face.units.y)
    return inner(x, program.curvature(x) / 2 + program.q) + total(
        map(jnp.multiply, y, prices, strict=True), x
    )


def _jacobian(transpose: bool, root: Pair, program: Program, face: _Face) -> Partial:
    flat, unravel = ravel_pytree(root)

    def condition(flat: jax.Array) -> jax.Array:
        return ravel_pytree(_condition(unravel(flat), program, face))[0]

    if transpose:
        return Partial(lambda v: jax.vjp(condition, flat)[1](v)[0])
    return Partial(lambda v: jax.jvp(condition, (flat,), (v,))[1])


def _inverse(transpose: bool, root: Pair, program: Program, face: _Face) -> Callable[[Pair], Pair]:
    # With no cones the Jacobian is symmetric, and its own products spare the transpose's scatters.
    curved = any(block.cones.groups for block in program.blocks)
    make = Partial(functools.partial(_jacobian, transpose and curved), root, program, face)

    def solve(rhs: Pair) -> Pair:
        flat, unravel = ravel_pytree(rhs)
        flipped = Partial(
            functools.partial(_jacobian, not transpose and curved), root, program, face
        )
        return unravel(jacobians.solve_by_products(make, flipped, flat, face.found))

    return solve


def differentiable(
    program: Program, outcome: Outcome
) -> tuple[Pair, tuple[jax.Array, jax.Array], jax.Array]:
    """The point, the bounds' multipliers and the value, as functions of the program."""
    found, fixed = has_answer(outcome.status), lax.stop_gradient(program)
    x, y = point = zero_unless(found, outcome.point)
    units = choose(found, jax.tree.map(jnp.sqrt, outcome.steps), jax.tree.map(jnp.ones_like, point))
    low, high = (found & side for side in pressed(fixed, x, fixed.gradient(x, y)))
    tight = fixed.each(
        lambda block, y: found & block.cones.on_curved(True, (block.lower < y) & (y < block.upper)),
        y,
    )
    broken = fixed.each(lambda block, y, tight: ~tight & (y > 0), y, tight)
    face, program = _Face(low, high, tight, broken, units, found), finite_leaves(program)
    root = Pair(
        jnp.where(low | high, 0, x / units.x),
        jax.tree.map(lambda y, unit, tight: jnp.where(tight, y / unit, 0), y, units.y, tight),
    )
    forward, backward = (functools.partial(_inverse, flag) for flag in (False, True))
    root = implicit_root(_condition, forward, root, program, face, found, backward)
    moving = face.point(root, program)
    gradient = program.gradient(*moving)
    value = optimal_value(
        _lagrangian, zero_unless(found, outcome.verdict.value), root, program, face
    )
    return (
        jax.tree.map(with_slope, point, moving),
        (jnp.where(low, gradient, 0), jnp.where(high, -gradient, 0)),
        value,
    )
