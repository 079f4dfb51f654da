"""The test behind `SOLVED`. Every engine's answer passes through it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.dense import diagonal, dot, epsilon, largest
from convexa.core.inputs import default_tol
from convexa.programs.problem import Point, Problem

_SHARED = 1e-3
"""The share of the largest term that a row may count as its own, in case its own vanish."""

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


def judge(problem: Problem, point: Point, units: Units) -> Verdict:
    """Measure the optimality conditions row by row, each against the size of its own terms."""
    y = jnp.clip(point.y, problem.lower, problem.upper)
    x = _onto_bounds(problem, point)
    Px = problem.curvature(x)
    forced = largest(units.row * problem.wrong_side(-problem.b, y))
    pull, bend = largest(units.column * problem.q), largest(units.column * Px)

    # An x or a y that should be zero comes out as rounding error, which no relative test accepts.
    at_zero = (forced == 0) & ((bend <= rounding(x) * pull) | (pull == 0))
    x, Px = jnp.where(at_zero, 0, x), jnp.where(at_zero, 0, Px)
    priced = jnp.any(problem.soft & (y == problem.upper))
    y = jnp.where((pull == 0) & (at_zero | (bend == 0)) & ~priced, 0, y)

    excess = problem.C.times(x) - problem.b
    gradient = Px + problem.q + problem.C.weighted_by(y)
    row_terms, column_terms = term_sizes(problem, x, y)
    size = largest(x / units.column)
    curvature, reach = _curvature_and_reach(problem, units)
    data = jnp.maximum(jnp.maximum(pull, bend), curvature * forced)
    rows = [units.row * part for part in (problem.wrong_side(excess, y), problem.b, row_terms)]
    columns = [units.column * part for part in (gradient, problem.q, column_terms)]
    residual = jnp.maximum(
        relative_error(*rows, size=size, data=forced, reach=jnp.maximum(forced, reach)),
        relative_error(
            *columns, size=jnp.maximum(largest(columns[2]), pull), data=data, reach=data
        ),
    )
    if units.guessed:
        sound = _holds_in_any_units(*rows, size=size) & _holds_in_any_units(
            *columns, size=largest(columns[2])
        )
        residual = jnp.where(sound, residual, jnp.maximum(residual, 1))
    noise = rounding(x) * (row_terms + jnp.abs(problem.b) + _SHARED * size / units.row)
    inside = (y > problem.lower) & (y < problem.upper)
    tight = problem.live & (point.tight | inside | (jnp.abs(excess) <= noise))
    value = problem.value(x, Px, excess)
    return Verdict(Point(x, y, tight), value, gradient, excess, noise, residual)


def term_sizes(problem: Problem, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """|C||x| and |P||x| + |C|ᵀ|y|: what Cx and Px + Cᵀy would be with no cancellation."""
    curvature = 0 if problem.P is None else dot(jnp.abs(problem.P), jnp.abs(x))
    return problem.C.row_terms(x), curvature + problem.C.column_terms(y)


def relative_error(
    error: jax.Array,
    constant: jax.Array,
    terms: jax.Array,
    *,
    size: jax.Array,
    data: jax.Array,
    reach: jax.Array,
) -> jax.Array:
    """The largest error in the equations `Σ terms = constant`, relative to what each may have.

    An equation is held to its own terms, and is forgiven the rounding error of the largest, `size`.
    The `data` cap the first allowance and their `reach` the second, so that a huge iterate cannot
    excuse a large error. Equations with no data are homogeneous, and then size means nothing.
    """
    tol = default_tol(error.dtype)
    own = jnp.minimum(terms + _SHARED * size, jnp.where(data > 0, data, jnp.inf))
    cap = jnp.where(data > 0, _MOST_FORGIVEN * reach, jnp.inf)
    allowed = jnp.abs(constant) + own + jnp.minimum(rounding(error) / tol * (terms + size), cap)
    ratio = jnp.where(error == 0, 0, jnp.abs(error) / allowed)
    # Past the cap an error is lost in the rounding of its terms, and is small only by luck.
    unknowable = epsilon(error) * terms > 4 * tol * (jnp.abs(constant) + cap)
    return largest(jnp.where(jnp.isnan(ratio) | unknowable, jnp.inf, ratio))


def _holds_in_any_units(
    error: jax.Array, constant: jax.Array, terms: jax.Array, *, size: jax.Array
) -> jax.Array:
    """Whether each equation holds against its own terms alone, or is nothing but rounding error."""
    holds = jnp.abs(error) <= 10 * default_tol(error.dtype) * (jnp.abs(constant) + terms)
    return jnp.all(holds | ((constant == 0) & (terms <= rounding(error) * size)))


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
