"""A dual active-set method, for a positive definite objective.

A round builds a fresh tableau, searches it, and then measures the true residuals. The next round,
if one is needed, starts from those residuals and that tight set. So one mechanism serves for warm
starts, for a tableau that has filled up, and for iterative refinement.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.batching import one_by_one
from convexa.core.control import while_loop
from convexa.core.dense import diagonal, dot, largest, reciprocal
from convexa.core.loop import Log, Snapshot, iterate
from convexa.core.status import Status, first_status
from convexa.programs.optimality import Units, Verdict, good_enough, judge, rounding
from convexa.programs.problem import Outcome, Point, Problem, Rows
from convexa.programs.search import Rules, Search
from convexa.programs.tableau import Whitened, whiten

_REFINEMENTS = 3
_STEPS_PER_ROW = 10


class Prepared(NamedTuple):
    """All that the method computes from the matrices alone."""

    whitened: Whitened
    units: Units
    empty_rows: jax.Array


def prepare(P: jax.Array, C: Rows) -> Prepared:
    """Factor the matrices."""
    column = jax.lax.rsqrt(diagonal(P))
    sizes = C.row_terms(column)
    return Prepared(whiten(P, C), Units(reciprocal(sizes), column), sizes == 0)


class _Round(NamedTuple):
    """Where a round starts. `pull` is the gradient there, whitened."""

    problem: Problem
    prepared: Prepared
    start: Point
    pull: jax.Array

    def verdict(self, y: jax.Array, tight: jax.Array) -> Verdict:
        """Judge the stationary point of these whitened multipliers."""
        (T, W, scale, _), units, _ = self.prepared
        x = self.start.x - dot(T, self.pull + dot(y - self.start.y / scale, W))
        return judge(self.problem, Point(x, y * scale, tight), units)


@one_by_one
def _search(
    rules: Rules, start: tuple[jax.Array, ...], limit: jax.Array, log: Log, watched: Any
) -> Any:
    def observe(search: Search) -> Snapshot:
        verdict = watched.verdict(search.multipliers(), search.tight > 0)
        return Snapshot(verdict.value, verdict.residual, verdict.point.x)

    search, log = iterate(rules.step, rules.start(*start), observe, log, limit)
    return search.multipliers(), search.tight > 0, search.status, search.dependence(), log


class _Progress(NamedTuple):
    """What passes from round to round. `weights` on the rows may show infeasibility."""

    verdict: Verdict
    tight: jax.Array
    weights: jax.Array
    refinements: jax.Array
    done: jax.Array
    log: Log


def solve(
    problem: Problem,
    prepared: Prepared,
    guess: jax.Array | None,
    tol: jax.Array,
    max_iter: jax.Array,
    log: Log,
) -> tuple[Outcome, jax.Array, Log]:
    """Search from a guess at the tight rows.

    The status is `SOLVED` or `RUNNING`. With the outcome come row weights that, if the search was
    stuck, are likely to prove the program infeasible.
    """
    T, W, scale, _ = prepared.whitened
    limit = jnp.minimum(max_iter, _STEPS_PER_ROW * sum(W.shape))

    def run_round(progress: _Progress) -> _Progress:
        before = progress.verdict
        here = _Round(problem, prepared, before.point, dot(before.gradient, T))
        noise = scale * before.noise + rounding(tol) * largest(here.pull)
        rules = Rules(prepared.whitened, problem.lower, problem.upper / scale, noise)
        # A problem that is done goes round with the rest of its batch, but is given nothing to do.
        excess = jnp.where(progress.done, 0, scale * before.excess - dot(W, here.pull))
        start = (before.point.y / scale, excess, progress.tight & ~progress.done)
        y, tight, status, weights, log = _search(rules, start, limit, progress.log, here)

        verdict = here.verdict(y, tight)
        refinements = progress.refinements + (status != Status.MAX_ITER)
        spent = (refinements >= _REFINEMENTS) | (log.iterations >= limit)
        done = (verdict.residual <= good_enough(tol)) | spent | ~jnp.isfinite(verdict.value)
        weights = jnp.where(status == Status.INFEASIBLE, scale * weights, 0)
        return _Progress(verdict, tight | problem.equality, weights, refinements, done, log)

    tight = problem.equality if guess is None else problem.equality | (guess & problem.live)
    zero, b = jnp.zeros_like(tol), problem.b
    origin = Point(jnp.zeros_like(problem.q), jnp.zeros_like(b), tight)
    start = Verdict(origin, zero, problem.q, -b, rounding(b) * jnp.abs(b), zero)
    progress = _Progress(start, tight, origin.y, jnp.int32(0), jnp.bool(False), log)
    end = while_loop(lambda progress: ~progress.done, run_round, progress)
    point, value, *_, residual = end.verdict
    status = first_status(((residual <= tol) & jnp.isfinite(value), Status.SOLVED))
    return Outcome(point, value, residual, status), end.weights, end.log
