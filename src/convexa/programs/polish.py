"""From a nearly optimal point to the exact solution on its tight rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import choose, while_loop
from convexa.core.dense import epsilon
from convexa.programs.newton_system import factor
from convexa.programs.optimality import Units, Verdict, judge
from convexa.programs.problem import Point, Problem

_ROUNDS = 4
_SOLVES = 6


class _Polishing(NamedTuple):
    point: Point
    best: Verdict
    rounds_left: jax.Array


def polish(problem: Problem, point: Point, good_enough: jax.Array) -> tuple[Verdict, Point]:
    """Newton's method on the optimality conditions, revising the tight set between steps.

    Where x or y is not unique the step is the shortest, so it stays inside the optimal face.
    Returns the best point judged, and the last one as it came.
    """

    def newton(state: _Polishing) -> _Polishing:
        x, y, tight = state.point
        y = jnp.where(tight, y, problem.nearest_limit(y))
        softness = jnp.where(tight, jnp.zeros_like(y), jnp.inf)
        solve = factor(problem.P, problem.C, softness, epsilon(x) ** 0.65, _SOLVES)
        gradient = problem.curvature(x) + problem.q + problem.C.weighted_by(y)
        dx, dy = solve(-gradient, problem.b - problem.C.times(x))
        x, y = x + dx, y + dy
        verdict = judge(problem, Point(x, y, tight), Units())
        wanted = jnp.where(tight, y, y + problem.C.times(x) - problem.b)
        tight = problem.equality | (problem.live & (wanted > 0) & (wanted < problem.upper))
        best = choose(verdict.residual < state.best.residual, verdict, state.best)
        rounds_left = jnp.where(best.residual <= good_enough, 0, state.rounds_left - 1)
        return _Polishing(Point(x, y, tight), best, rounds_left)

    x, y, _ = point
    worst = jnp.full((), jnp.inf, x.dtype)
    start = _Polishing(point, Verdict(point, worst, x, y, y, worst), jnp.int32(_ROUNDS))
    end = while_loop(lambda state: state.rounds_left > 0, newton, start)
    return end.best, end.point
