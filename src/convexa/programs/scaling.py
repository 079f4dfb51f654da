"""Choose units in which a program's numbers are near one. All are powers of two, so exact."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.control import repeat, while_loop
from convexa.core.dense import diagonal, dot, largest, power_of_two, reciprocal, rescale
from convexa.linalg.methods import ConjugateGradient, Descent
from convexa.programs.problem import Point, Problem

_RUIZ_PASSES = 8
_VECTOR_WEIGHT = 0.05
"""How much an entry of q, b or a bound counts beside one of C: they hold more outliers."""


class Scaling(NamedTuple):
    """x = column·x̂, row i is multiplied by row[i], and the objective by `cost`."""

    row: jax.Array
    column: jax.Array
    cost: jax.Array

    def apply(self, problem: Problem) -> Problem:
        """The problem in these units."""
        row, column, cost = self
        P = None if problem.P is None else rescale(cost * column, problem.P, column)
        C = problem.C.scaled(row, column)
        upper = problem.upper * (cost / row)
        return Problem(P, cost * column * problem.q, C, row * problem.b, problem.lower, upper)

    def to_scaled(self, point: Point) -> Point:
        """A point in these units."""
        return Point(point.x / self.column, point.y * (self.cost / self.row), point.tight)

    def to_original(self, point: Point) -> Point:
        """A point in the caller's units."""
        return Point(point.x * self.column, point.y * (self.row / self.cost), point.tight)


def equilibrate(problem: Problem, forget_units: jax.Array) -> Scaling:
    """Scale rows and columns to a largest entry of one, then x and the objective as wholes.

    Equilibrium is not unique, and Ruiz's iteration stops at one near its start. With
    `forget_units` it starts from a point that does not depend on the caller's units at all.
    Without, it also lets q alone set the objective's unit, so a second attempt differs in both.
    """
    curvature = jnp.zeros_like(problem.q) if problem.P is None else jnp.abs(diagonal(problem.P))
    live = problem.C.split(problem.live)[0]
    matrix = jnp.vstack(
        [jnp.where(live[:, None], jnp.abs(problem.C.dense), 0), jnp.sqrt(curvature)]
    )
    column = jnp.where(forget_units, _geometric_columns(problem, matrix), 1)

    def ruiz_pass(_: jax.Array, scales: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        row, column = scales
        scaled = rescale(row, matrix, column)
        by_row, by_column = (jnp.sqrt(reciprocal(largest(scaled, axis))) for axis in (1, 0))
        return row * by_row, column * by_column

    row = reciprocal(largest(matrix * column[None, :], axis=1))
    column = power_of_two(repeat(_RUIZ_PASSES, ruiz_pass, (row, column))[1])
    row = power_of_two(reciprocal(problem.C.sizes(column)))

    size = power_of_two(_likely_size(problem, row, column, curvature))
    row, column = row / size, column * size
    pull, bend = largest(problem.q * column), largest(curvature * column**2)
    cost = jnp.where(forget_units | (pull == 0), jnp.maximum(pull, bend), pull)
    cost = jnp.where(cost > 0, cost, largest(jnp.where(problem.soft, problem.upper / row, 0)))
    return Scaling(row, column, power_of_two(reciprocal(cost)))


def _geometric_columns(problem: Problem, matrix: jax.Array) -> jax.Array:
    """Curtis and Reid's scaling: least squares on the logarithms of the non-zero entries.

    q and the bounds join as rows and b as a column, to tie together parts that C leaves apart.
    """
    b, *bounds = problem.C.split(jnp.abs(problem.b))
    vectors = jnp.stack([jnp.abs(problem.q), *(reciprocal(bound, 0) for bound in bounds)])
    entries = jnp.block(
        [[matrix, jnp.pad(b, (0, 1))[:, None]], [vectors, jnp.zeros_like(vectors[:, :1])]]
    )
    weights = jnp.pad(
        jnp.ones_like(matrix), ((0, len(vectors)), (0, 1)), constant_values=_VECTOR_WEIGHT
    )
    weights = jnp.where(entries > 0, weights, 0)
    logs = jnp.where(entries > 0, weights * jnp.log2(entries), 0)
    per_row, column_weight = reciprocal(weights.sum(axis=1)), weights.sum(axis=0)

    def normal(column: jax.Array) -> jax.Array:  # The rows' scales are eliminated.
        return (column_weight + 1e-5) * column - dot(per_row * dot(weights, column), weights)

    target = dot(per_row * logs.sum(axis=1), weights) - logs.sum(axis=0)
    return jnp.exp2(_conjugate_gradients(normal, target, reciprocal(column_weight))[:-1])


def _conjugate_gradients(
    times: Callable[[jax.Array], jax.Array], target: jax.Array, preconditioner: jax.Array
) -> jax.Array:
    """A rough solve, with none of `cg`'s checks."""
    method = ConjugateGradient(Partial(times), Partial(jnp.multiply, preconditioner))

    def unfinished(state: tuple[Descent, jax.Array]) -> jax.Array:
        return (state[0].rMr > 1e-4) & (state[1] < 50)

    start = (method.start(target), jnp.int32(0))
    return while_loop(unfinished, lambda state: (method.step(state[0]), state[1] + 1), start)[0].x


def _likely_size(
    problem: Problem, row: jax.Array, column: jax.Array, curvature: jax.Array
) -> jax.Array:
    """Guess the size of x from what the rows force, what the objective wants, and what stops it."""
    b = row * problem.b
    forced = largest(problem.wrong_side(-b, jnp.zeros_like(b)))
    typical = jnp.nanmedian(jnp.append(jnp.where(b != 0, jnp.abs(b), jnp.nan), jnp.nan))
    pull = jnp.abs(problem.q) / (curvature * column)
    wanted = largest(jnp.where(problem.q != 0, pull, 0))
    curved = largest(jnp.where(curvature > 0, pull, 0))
    free = jnp.where(typical > 0, jnp.minimum(wanted, typical), curved)
    size = jnp.maximum(forced, free)
    return jnp.where(size > 0, size, 1)
