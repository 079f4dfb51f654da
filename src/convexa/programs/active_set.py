"""A dual active-set method, for a positive definite or a linear objective.

A round builds a fresh tableau, searches it, and then measures the true residuals. The next round,
if one is needed, starts from those residuals and that tight set. So one mechanism serves for warm
starts, for a tableau that has filled up, and for iterative refinement.

A linear objective borrows a faint curvature. Each round is then a proximal step, and those reach a
linear program's exact solution in finitely many: usually one finds x and the next corrects y.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.batching import one_by_one
from convexa.core.control import repeat, while_loop
from convexa.core.dense import (
    diagonal,
    dot,
    epsilon,
    inverse_cholesky,
    is_well_pivoted,
    largest,
    reciprocal,
)
from convexa.core.loop import Log, Snapshot, iterate
from convexa.core.status import Status, first_status
from convexa.programs.optimality import Units, Verdict, good_enough, judge, rounding
from convexa.programs.problem import Outcome, Point, Problem, Rows
from convexa.programs.search import Rules, Search
from convexa.programs.tableau import Whitened, stiffened, whiten

_REFINEMENTS = 3
_PROXIMAL_STEPS = 5
_STEPS_PER_ROW = 10


class Prepared(NamedTuple):
    """All that the method computes from the matrices alone. `RA` is from `stiffened`."""

    whitened: Whitened
    units: Units
    empty_rows: jax.Array
    RA: jax.Array


def prepare(P: jax.Array | None, C: Rows, equalities: int) -> Prepared:
    """Factor the matrices."""
    P, RA = (None, C.dense[:0]) if P is None else stiffened(P, C.dense[:equalities])
    column = _balanced_columns(C) if P is None else jax.lax.rsqrt(diagonal(P))
    sizes = C.row_terms(column)
    whitened = whiten(column if P is None else inverse_cholesky(P), C)
    if P is not None:  # Rounding can let a singular P through; NaN ends its search at once.
        definite = is_well_pivoted(P, whitened.T, power=0.75)
        whitened = whitened._replace(scale=jnp.where(definite, whitened.scale, jnp.nan))
    return Prepared(whitened, Units(reciprocal(sizes), column, guessed=P is None), sizes == 0, RA)


def _balanced_columns(C: Rows) -> jax.Array:
    """A few of Sinkhorn's passes. Bounds say nothing about a variable's units without their b."""
    sizes = jnp.abs(C.dense)

    def balance(_: jax.Array, column: jax.Array) -> jax.Array:
        return reciprocal(dot(reciprocal(dot(sizes, column)), sizes))

    return repeat(3, balance, jnp.ones_like(jnp.sum(sizes, axis=0)))


def _proximal_step(problem: Problem, prepared: Prepared) -> jax.Array:
    """A step that overshoots a typical row by far, but not so far that rounding hides the rows."""
    distance = jnp.abs(prepared.whitened.scale * problem.b)
    counted = distance > 0
    typical = jnp.exp(
        jnp.sum(jnp.log(distance), where=counted)
        / jnp.maximum(jnp.sum(counted, dtype=distance.dtype), 1)
    )
    typical = jnp.maximum(
        typical, largest(prepared.whitened.scale * problem.wrong_side(-problem.b, 0 * distance))
    )
    return (
        epsilon(typical) ** -0.3 * typical * reciprocal(largest(prepared.units.column * problem.q))
    )


class _Round(NamedTuple):
    """Where a round starts. `pull` is the gradient there, and `worth` a multiplier, whitened."""

    problem: Problem
    prepared: Prepared
    start: Point
    pull: jax.Array
    worth: jax.Array

    def limits(self) -> tuple[jax.Array, jax.Array]:
        """How far each whitened multiplier may fall and rise."""
        problem, y = self.problem, self.start.y
        return (problem.lower - y) / self.worth, (problem.upper - y) / self.worth

    def verdict(self, change: jax.Array, tight: jax.Array) -> Verdict:
        """Judge the stationary point for this change in the whitened multipliers."""
        (whitened, units, *_), (fall, rise) = self.prepared, self.limits()
        x = self.start.x - whitened.colour(self.pull + dot(change, whitened.W))
        y = jnp.where(change <= fall, self.problem.lower, self.start.y + self.worth * change)
        y = jnp.where(change >= rise, self.problem.upper, y)
        return judge(self.problem, Point(x, y, tight), units)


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
    whitened, linear = prepared.whitened, problem.P is None
    W, scale = whitened.W, whitened.scale
    step = _proximal_step(problem, prepared) if linear else 1.0
    limit = jnp.minimum(max_iter, _STEPS_PER_ROW * sum(W.shape))

    def run_round(progress: _Progress) -> _Progress:
        before = progress.verdict
        gradient = before.gradient + dot(before.excess[: len(prepared.RA)], prepared.RA)
        here = _Round(
            problem, prepared, before.point, step * whitened.whiten(gradient), scale / step
        )
        noise = scale * before.noise + rounding(tol) * largest(here.pull)
        rules = Rules(whitened, *here.limits(), noise)
        # A problem that is done goes round with the rest of its batch, but is given nothing to do.
        excess = jnp.where(progress.done, 0, scale * before.excess - dot(W, here.pull))
        start = (excess, progress.tight & ~progress.done)
        change, tight, status, weights, log = _search(rules, start, limit, progress.log, here)

        verdict = here.verdict(change, tight)
        refinements = progress.refinements + jnp.where(status == Status.MAX_ITER, 0, 1)
        spent = (refinements >= _REFINEMENTS + linear * _PROXIMAL_STEPS) | (log.iterations >= limit)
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
