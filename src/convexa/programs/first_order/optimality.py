"""The tests behind the matrix-free engine's statuses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.dense import clamp, epsilon, inner, largest, quotient
from convexa.core.inputs import default_tol
from convexa.programs.first_order.program import Block, Multipliers, Pair, Program, greatest, total

_USUAL = 0.3
"""The share of the usual terms that a row or column may count as its own."""

_SHARE = 1e-3
"""The share of its terms that a value may count as its size, if they cancel."""


class Verdict(NamedTuple):
    """The objective and the relative error.

    Attributes:
        peaks: The largest sizes of terms seen so far.
        imbalance: The rows' error over the columns'.
    """

    value: jax.Array
    residual: jax.Array
    peaks: jax.Array
    imbalance: jax.Array


def pressed(program: Program, x: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The variables that are held by their lower bound, and those held by their upper one."""
    return (x <= program.lb) & (gradient >= 0), (x >= program.ub) & (gradient < 0)


def _usual(parts: tuple[jax.Array, ...], like: jax.Array) -> jax.Array:
    """A mean that a few huge entries do not lead."""
    return (
        total((jnp.sqrt(jnp.abs(part)) for part in parts), like) / max(sum(map(len, parts)), 1)
    ) ** 2


def judge(
    program: Program, units: Pair, point: Pair, slack: Multipliers, peaks: jax.Array
) -> Verdict:
    """Hold each row and column to its own terms plus the usual ones, and the gap to the value.

    `slack` is complementary to the multipliers.
    """
    (x, y), excess, Px = point, program.excess(point.x), program.curvature(point.x)
    gradient = Px + program.q + program.weighted_by(y)
    gradient = jnp.where(jnp.logical_or(*pressed(program, x, gradient)), 0, gradient)
    misses = program.each(_miss, y, excess, slack)
    rows = program.each(
        lambda block, unit, y, miss: (
            unit
            * block.pooled(
                block.C.terms(x) + jnp.where((y != 0) | (miss != 0), jnp.abs(block.b), 0)
            )
        ),
        units.y,
        y,
        misses,
    )
    columns = units.x * (
        program.column_terms(x, y) + jnp.where(gradient == 0, 0, jnp.abs(program.q))
    )
    penalty = program.each(
        lambda block, by: jnp.where(block.upper < jnp.inf, block.upper, 0) * jnp.maximum(by, 0),
        excess,
    )
    value = inner(x, Px / 2 + program.q) + total(penalty, x)
    terms = inner(jnp.abs(x), jnp.abs(Px) + jnp.abs(program.q)) + total(penalty, x)

    # Terms that tend to zero are held to the rounding error of what they once were.
    sizes = jnp.stack([_usual(rows, x), _usual((columns,), x), terms])
    peaks, allowance = jnp.maximum(peaks, sizes), 4 * epsilon(x) / default_tol(x.dtype)
    floors = (
        sizes * jnp.array([_USUAL, _USUAL, _SHARE + allowance], x.dtype)
        + min(allowance, 1e-3) * peaks
    )
    primal = greatest(
        (
            quotient(unit * miss, size + floors[0])
            for unit, miss, size in zip(units.y, misses, rows, strict=True)
        ),
        x,
    )
    dual = largest(quotient(units.x * gradient, columns + floors[1]))
    errors = (*map(jnp.multiply, y, misses, strict=True), x * gradient)
    gap = total((jnp.abs(jnp.sum(part)) + jnp.sqrt(inner(part, part)) for part in errors), x)
    gap = quotient(gap, jnp.minimum(jnp.abs(value), jnp.abs(value + program.offset)) + floors[2])
    return Verdict(value, jnp.max(jnp.stack([primal, dual, gap])) + 0 * value, peaks, primal / dual)


def _miss(block: Block, y: jax.Array, excess: jax.Array, slack: jax.Array) -> jax.Array:
    allowed = jnp.where(excess > 0, y >= block.upper, y <= block.lower)
    linear = jnp.where(allowed, 0, excess)
    return block.cones.on_curved(excess + slack, linear) if block.cones.groups else linear


def _recession(bound: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(bound), bound, 0)


def _is_strict(gains: tuple[jax.Array, ...], doubt: jax.Array) -> jax.Array:
    """Whether a sum is clearly negative, and would stay so far beyond the present point."""
    gain, eps = -total(gains, doubt), epsilon(doubt)
    return (gain > eps**0.5 * total(map(jnp.abs, gains), doubt)) & (doubt < eps**0.5 * gain)


def _reach(point: jax.Array, unit: jax.Array, least: jax.Array) -> jax.Array:
    return jnp.abs(point) + unit * jnp.maximum(_usual((point / unit,), point), least)


def farkas_weights(
    program: Program, units: Pair, x: jax.Array, drift: Multipliers
) -> tuple[Multipliers, jax.Array]:
    """Row weights from the multipliers' drift, and whether they prove the program infeasible."""
    y = program.each(
        lambda block, y: block._replace(upper=_recession(block.upper)).project(y), drift
    )
    push = program.weighted_by(y)
    wall = jnp.where(push > 0, program.lb, program.ub)
    gains = (
        *program.each(lambda block, y: block.b * y, y),
        -push * jnp.where(jnp.isinf(wall), 0, wall),
    )
    least = greatest(
        program.each(lambda block, unit, y: jnp.where(y != 0, unit * block.b, 0), units.y, y), x
    )
    return y, _is_strict(
        gains, inner(jnp.where(jnp.isinf(wall), jnp.abs(push), 0), _reach(x, units.x, least))
    )


def ray(
    program: Program, units: Pair, y: Multipliers, drift: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A direction from the variables' drift, and whether the objective falls for ever along it."""
    x = clamp(drift, _recession(program.lb), _recession(program.ub))
    least = largest(jnp.where(x != 0, program.q * units.x, 0))
    against = program.each(
        lambda block: block._replace(
            upper=jnp.where(block.upper > 0, jnp.inf, 0 * block.upper)
        ).project(block.C.times(x))
    )
    soft = program.each(
        lambda block, by: jnp.where(block.upper < jnp.inf, block.upper, 0) * by, against
    )
    hard = program.each(
        lambda block, by, y, unit: (
            jnp.where(block.upper < jnp.inf, 0, jnp.abs(by)) * _reach(y, unit, least)
        ),
        against,
        y,
        units.y,
    )
    bend = (
        0
        if program.P is None
        else quotient(
            largest(units.x * program.curvature(x)),
            largest(units.x * program.P.terms(units.x)) * largest(x / units.x),
        )
    )
    return x, _is_strict((program.q * x, *soft), total(hard, x)) & (bend <= epsilon(x) ** 0.75)
