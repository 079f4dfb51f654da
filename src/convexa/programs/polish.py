"""From a nearly optimal point to the exact solution on its tight rows."""

import jax
import jax.numpy as jnp

from convexa.core.control import choose, while_loop
from convexa.core.dense import epsilon
from convexa.programs.newton_system import factor
from convexa.programs.optimality import Units, Verdict, judge
from convexa.programs.problem import Point, Problem

_ROUNDS = 4
_SOLVES = 6


def polish(problem: Problem, point: Point, good_enough: jax.Array) -> Verdict:
    """Newton's method on the optimality conditions, revising the tight set between steps.

    Where x or y is not unique the step is the shortest, so it stays inside the optimal face.
    """

    def newton(carry: tuple[jax.Array, Point, Verdict]) -> tuple[jax.Array, Point, Verdict]:
        rounds, (x, y, tight), best = carry
        y = jnp.where(tight, y, problem.nearest_limit(y))
        softness = jnp.where(tight, jnp.zeros_like(y), jnp.inf)
        solve = factor(problem.P, problem.C, softness, epsilon(x) ** 0.65, _SOLVES)
        gradient = problem.curvature(x) + problem.q + problem.C.weighted_by(y)
        dx, dy = solve(-gradient, problem.b - problem.C.times(x))
        x, y = x + dx, y + dy
        verdict = judge(problem, Point(x, y, tight), Units())
        wanted = jnp.where(tight, y, y + problem.C.times(x) - problem.b)
        tight = problem.equality | (problem.live & (wanted > 0) & (wanted < problem.upper))
        best = choose(verdict.residual < best.residual, verdict, best)
        return rounds + 1, Point(x, y, tight), best

    def running(carry: tuple[jax.Array, Point, Verdict]) -> jax.Array:
        return (carry[0] < _ROUNDS) & (carry[2].residual > good_enough)

    x, y, _ = point
    worst = jnp.full((), jnp.inf, x.dtype)
    return while_loop(
        running, newton, (jnp.int32(0), point, Verdict(point, worst, x, y, y, worst))
    )[2]
