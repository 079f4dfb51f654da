"""A program's optimality conditions, stated for the implicit rule."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.batching import in_chunks, where_needed
from convexa.core.implicit import finite_part, implicit_root, optimal_value
from convexa.core.status import has_answer
from convexa.programs import minimum_norm, range_space
from convexa.programs.central_path import barrier_slack
from convexa.programs.data import Data, Matrices, standard_form, standard_matrices
from convexa.programs.newton_system import Pair
from convexa.programs.problem import Outcome, Problem


class RowStates(NamedTuple):
    """Which piece of the piecewise solution map we are on. A `broken` soft row pays its price."""

    tight: jax.Array
    broken: jax.Array
    found: jax.Array


Inputs = tuple[Data, jax.Array | None]


def differentiable(
    data: Data, mu: jax.Array | None, outcome: Outcome
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The outcome's x, y and value as functions of the data. On failure they are constant."""
    found = has_answer(outcome.status)
    x, y, value = (jnp.where(found, part, 0) for part in (*outcome.point[:2], outcome.value))
    tight = found & outcome.point.tight
    states = RowStates(tight, ~tight & (y > 0), found)
    root = implicit_root(condition, inverse, (x, jnp.where(tight, y, 0)), (data, mu), states, found)
    x, problem = root[0], finite_problem(data)
    if mu is None:
        value = optimal_value(lagrangian, value, root, (data, mu), states)
    else:
        value = problem.value(x, problem.curvature(x), problem.C.times(x) - problem.b)
    return x, _multipliers(problem, root[1], states), value


def finite_problem(data: Data) -> Problem:
    """A failed problem's zero derivative must not meet a NaN, which would spread to the batch."""
    problem = standard_form(data)
    P, q, C, b = jax.tree.map(finite_part, problem[:4])
    return problem._replace(P=P, q=q, C=C, b=b)


def _multipliers(problem: Problem, y: jax.Array, states: RowStates) -> jax.Array:
    return jnp.where(states.tight, y, jnp.where(states.broken, problem.upper, 0))


def lagrangian(root: Pair, inputs: Inputs, states: RowStates) -> jax.Array:
    """The objective, plus each row's excess at its multiplier."""
    problem, x = finite_problem(inputs[0]), root[0]
    paid = _multipliers(problem, root[1], states) * (problem.C.times(x) - problem.b)
    return jnp.sum(x * (problem.curvature(x) / 2 + problem.q)) + jnp.sum(paid)


def condition(root: Pair, inputs: Inputs, states: RowStates) -> Pair:
    """The Lagrangian's gradient, and the excess of the tight rows."""
    (data, mu), (x, y) = inputs, root
    problem = finite_problem(data)
    gradient = (
        problem.curvature(x) + problem.q + problem.C.weighted_by(_multipliers(problem, y, states))
    )
    excess = problem.C.times(x) - problem.b
    if mu is not None:
        excess += barrier_slack(problem, y, finite_part(mu))
    return gradient, jnp.where(states.tight, excess, -y)


def inverse(root: Pair, inputs: Inputs, states: RowStates) -> Callable[[Pair], Pair]:
    """Try Cholesky factors first, and the pseudo-inverse only for the problems that need it."""
    (data, mu), (tight, _, found) = inputs, states
    signs = data.signs()

    def factor(args: tuple[Matrices, jax.Array]) -> range_space.RangeSpace:
        return range_space.factor(*standard_matrices(args[0], signs), args[1], len(data.b))

    def general(args: tuple[Inputs, jax.Array, jax.Array, Pair]) -> Pair:
        (data, mu), y, tight, rhs = args
        problem, softness = finite_problem(data), jnp.zeros_like(y)
        if mu is not None:
            softness = jax.jvp(lambda y: -barrier_slack(problem, y, mu), (y,), (jnp.ones_like(y),))[
                1
            ]
        softness = jnp.where(tight, softness, jnp.inf)
        return minimum_norm.solve(problem, softness, rhs, smooth=mu is not None)

    def solve(rhs: Pair) -> Pair:
        if mu is None:
            quick, done = in_chunks(factor, range_space.solve)((data.matrices(), tight), rhs)
        else:
            quick, done = jax.tree.map(jnp.zeros_like, rhs), jnp.bool(False)
        dx, dy = where_needed(found & ~done, general, (inputs, root[1], tight, rhs), quick)
        return jnp.where(found, dx, 0), jnp.where(tight, dy, -rhs[1])

    return solve
