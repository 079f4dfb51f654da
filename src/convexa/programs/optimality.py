"""The test behind `SOLVED`. Every engine's answer passes through it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.dense import diagonal, epsilon, largest
from convexa.core.inputs import default_tol
from convexa.programs.problem import Point, Problem

_SHARED = 1e-3
"""The share of the largest term that a row may count as its own, in case its own vanish."""

_TOUCHING = 1e-12
"""A slack below this share of x counts as none, whichever way the search came to it."""

_MOST_FORGIVEN = 256
"""How many times `tol`, relative to the data, rounding error may excuse."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Units:
    """Scales under which diag(row)·C·diag(column) has entries of about one.

    Units that are `guessed` may depend on the caller's, and so excuse less.
    """

    row: jax.Array | float = 1.0
    column: jax.Array | float = 1.0
    guessed: bool = dataclasses.field(default=False, metadata={"static": True})


class Verdict(NamedTuple):
    """A point made exactly complementary, and how far it is from optimal.

    Attributes:
        point: Its `tight` also holds the rows with neither slack nor multiplier.
        value: The objective.
        gradient: Px + q + Cᵀy.
        excess: Cx − b.
        noise: The rounding error of each entry of `excess`.
        residual: The largest relative error of any one row or column.
    """

    point: Point
    value: jax.Array
    gradient: jax.Array
    excess: jax.Array
    noise: jax.Array
    residual: jax.Array


def rounding(array: jax.Array) -> float:
    """The relative error that a computed sum of products may carry."""
    return epsilon(array) * (64 if array.dtype.itemsize == 8 else 8)


def good_enough(tol: jax.Array) -> jax.Array:
    """The residual that needs no refining. One just inside tol is worth another, cheap, round."""
    return jnp.minimum(tol, jnp.maximum(tol / 1000, 2 * rounding(tol)))


class Equations(NamedTuple):
    """Equations `Σ terms = constant`: their errors, their terms' magnitudes, and the largest."""

    error: jax.Array
    constant: jax.Array
    terms: jax.Array
    size: jax.Array

    def relative_error(
        self, data: jax.Array | float = 0.0, cap: jax.Array | float = 0.0
    ) -> jax.Array:
        """The largest error, relative to what its equation may have.

        An equation is held to its own terms, and is forgiven the rounding error of the largest.
        `data` bounds the first allowance and `cap` the second, so that a huge iterate cannot excuse
        a large error. With no data the equations are homogeneous, and then size means nothing.
        """
        error, constant, terms, size = self
        tol = default_tol(error.dtype)
        data, cap = (jnp.where(data > 0, bound, jnp.inf) for bound in (data, cap))
        own = jnp.abs(constant) + jnp.minimum(terms + _SHARED * size, data)
        forgiven = jnp.minimum(rounding(error) / tol * (terms + size), cap)
        ratio = jnp.where(error == 0, 0, jnp.abs(error) / (own + forgiven))
        # Past the cap an error is lost in the rounding of its terms, and is small only by luck.
        unknowable = epsilon(error) * terms > 4 * tol * (jnp.abs(constant) + cap)
        return largest(jnp.where(jnp.isnan(ratio) | unknowable, jnp.inf, ratio))

    def hold_in_any_units(self) -> jax.Array:
        """Whether each holds against its own terms alone, or is nothing but rounding error."""
        error, constant, terms, size = self
        holds = jnp.abs(error) <= 10 * default_tol(error.dtype) * (jnp.abs(constant) + terms)
        return jnp.all(holds | ((constant == 0) & (terms <= rounding(error) * size)))


def judge(problem: Problem, point: Point, units: Units) -> Verdict:
    """Measure the optimality conditions row by row, each against the size of its own terms."""
    row, column = units.row, units.column
    y = jnp.clip(point.y, problem.lower, problem.upper)
    x = _onto_bounds(problem, point)
    Px = problem.curvature(x)
    forced = largest(row * problem.wrong_side(-problem.b, y))
    pull, bend = largest(column * problem.q), largest(column * Px)

    # An x or a y that should be zero comes out as rounding error, which no relative test accepts.
    at_zero = (forced == 0) & ((bend <= rounding(x) * pull) | (pull == 0))
    x, Px = jnp.where(at_zero, 0, x), jnp.where(at_zero, 0, Px)
    priced = jnp.any(problem.soft & (y == problem.upper))
    y = jnp.where((pull == 0) & (at_zero | (bend == 0)) & ~priced, 0, y)

    excess, row_terms = problem.C.times(x) - problem.b, problem.C.row_terms(x)
    size = largest(x / column)
    rows = Equations(row * problem.wrong_side(excess, y), row * problem.b, row * row_terms, size)
    gradient, curved = Px + problem.q + problem.C.weighted_by(y), problem.curvature_terms(x)
    terms = column * (curved + problem.C.column_terms(y))
    curvature, reach = _curvature_and_reach(problem, units)
    # With no q every term may vanish, and what is left is the rounding error of x itself.
    force = jnp.maximum(largest(terms), jnp.where(pull > 0, pull, curvature * size))
    # A bound's multiplier can take up an error in its column, however high the price that it meets.
    held = sum(
        map(jnp.multiply, map(jnp.abs, problem.C.diagonals), problem.C.split(y)[1:], strict=True)
    )
    columns = Equations(column * gradient, column * (jnp.abs(problem.q) + held), terms, force)

    # Far out along a direction where P is flat, rounding would hide an unbounded objective.
    flat = jnp.sum(x * Px) < rounding(x) * jnp.sum(jnp.abs(x) * curved)
    data = jnp.maximum(jnp.maximum(pull, bend), curvature * forced)
    residual = jnp.maximum(
        rows.relative_error(forced, _MOST_FORGIVEN * jnp.maximum(forced, reach)),
        columns.relative_error(data, jnp.where(flat, data, _MOST_FORGIVEN * data)),
    )
    if units.guessed:
        sound = rows.hold_in_any_units() & columns.hold_in_any_units()
        residual = jnp.where(sound, residual, jnp.maximum(residual, 1))

    noise = rounding(x) * (row_terms + jnp.abs(problem.b) + _SHARED * size / row)
    touching = jnp.abs(excess) <= noise + _TOUCHING * size / row
    inside = (y > problem.lower) & (y < problem.upper)
    tight = problem.live & (point.tight | inside | touching)
    return Verdict(
        Point(x, y, tight), problem.value(x, Px, excess), gradient, excess, noise, residual
    )


def _curvature_and_reach(problem: Problem, units: Units) -> tuple[jax.Array | float, ...]:
    """P's largest entry, and how far the objective alone pulls any one variable."""
    if problem.P is None:
        return 0.0, 0.0
    curvature = diagonal(problem.P) * units.column
    return largest(curvature * units.column), largest(
        jnp.where(curvature > 0, problem.q / curvature, 0)
    )


def _onto_bounds(problem: Problem, point: Point) -> jax.Array:
    """Make the bounds hold exactly, so that a caller may take a root or a logarithm of x."""
    x = point.x
    blocks = (problem.C.split(part)[1:] for part in (problem.b, problem.live, point.tight))
    for d, b, live, tight in zip(problem.C.diagonals, *blocks, strict=True):
        x = jnp.where(live & (tight | (d * x > b)), b / d, x)
    return x
