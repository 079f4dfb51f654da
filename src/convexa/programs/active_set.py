"""A dual active-set method, after Goldfarb and Idnani, for a positive definite objective.

It keeps the multipliers within their limits and x stationary. Each step either makes the most
violated row tight, or releases a tight row whose multiplier has reached a limit on the way.

A round builds a fresh tableau, searches, and then measures the true residuals. The next round, if
one is needed, starts from those residuals and that tight set. So one mechanism serves for warm
starts, for a tableau that has filled up, and for iterative refinement.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.batching import take
from convexa.core.control import while_loop
from convexa.core.dense import best_candidate, dot, epsilon, largest, reciprocal
from convexa.core.loop import Log, Snapshot, iterate
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs.optimality import Units, Verdict, good_enough, judge, rounding
from convexa.programs.problem import Outcome, Point, Problem, Rows
from convexa.programs.tableau import Tableau, Whitened, whiten

_REFINEMENTS = 3
_STEPS_PER_ROW = 10
_NONE = -1


class Prepared(NamedTuple):
    """All that the method computes from the matrices alone."""

    whitened: Whitened
    units: Units
    empty_rows: jax.Array


def prepare(P: jax.Array, C: Rows) -> Prepared:
    """Factor the matrices."""
    column = jax.lax.rsqrt(jnp.diagonal(P))
    sizes = C.sizes(column)
    return Prepared(whiten(P, C), Units(reciprocal(sizes), column), sizes == 0)


class _Search(NamedTuple):
    """One round's state, in the whitened rows' units.

    Attributes:
        row: The row that the next step works on.
        leaving: Whether that row's multiplier is to be set to a limit, and not its excess to zero.
        waiting: The row that was on its way to tight when another blocked it.
    """

    y: jax.Array
    excess: jax.Array
    tight: jax.Array
    tableau: Tableau
    row: jax.Array
    leaving: jax.Array
    waiting: jax.Array
    status: jax.Array


class _Round(NamedTuple):
    """What stays fixed during a round. `noise` is the excess that is not worth a step."""

    whitened: Whitened
    lower: jax.Array
    upper: jax.Array
    noise: jax.Array

    def pivot_floor(self) -> float:
        """A row with a smaller pivot depends on the tight rows, as far as rounding can tell."""
        return 32 * epsilon(self.noise)

    def is_row(self, j: jax.Array) -> jax.Array:
        return jnp.arange(len(self.noise), dtype=jnp.int32) == j

    def tighten_all(self, y: jax.Array, excess: jax.Array, rows: jax.Array) -> _Search:
        """Make these rows tight, equalities first, whatever that does to their multipliers."""

        def tighten(carry: tuple[_Search, jax.Array]) -> tuple[_Search, jax.Array]:
            state, left = carry
            is_j = self.is_row(state.row)
            column = state.tableau.column(self.whitened, state.row)
            pivot = take(column, state.row)
            independent = pivot > self.pivot_floor()
            length = jnp.where(independent, take(state.excess, state.row) / pivot, 0)
            y, excess = _moved(state, column, is_j, length)
            tableau = state.tableau.swept(column, is_j, pivot, independent)
            tight = state.tight | (is_j & independent)
            state = state._replace(y=y, excess=excess, tight=tight, tableau=tableau)
            return aim(state, left & ~is_j)

        def aim(state: _Search, left: jax.Array) -> tuple[_Search, jax.Array]:
            row, found, _ = best_candidate(state.excess, left, left & (self.lower < 0))
            return state._replace(row=jnp.where(found, row, _NONE)), left

        none, tableau = jnp.int32(_NONE), Tableau.empty(self.whitened)
        state = _Search(
            y,
            excess,
            jnp.zeros_like(rows),
            tableau,
            none,
            jnp.bool(False),
            none,
            jnp.int32(RUNNING),
        )
        state, _ = while_loop(lambda carry: carry[0].row != _NONE, tighten, aim(state, rows))
        row, found, leaving = self.next_row(state.y, state.y, state.excess, state.tight)
        status = first_status((~found, Status.SOLVED))
        return state._replace(row=row, leaving=leaving, status=status)

    def next_row(
        self, y: jax.Array, trial: jax.Array, excess: jax.Array, moving: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The first multiplier to pass a limit from y to `trial`, or else the worst violation."""
        limit = jnp.clip(trial, self.lower, self.upper)
        passes = moving & (trial != limit)
        can_move = jnp.where(excess > 0, trial < self.upper, trial > self.lower)
        violated = ~moving & can_move & (jnp.abs(excess) > self.noise)
        score = jnp.where(passes, (trial - limit) / (limit - y), excess)
        return best_candidate(score, violated, passes)

    def step(self, state: _Search) -> _Search:
        """Work on `state.row`, and choose the next."""
        j, leaving, is_j = state.row, state.leaving, self.is_row(state.row)
        column = state.tableau.column(self.whitened, j)
        was_tight, y_j, upper_j = take(state.tight, j), take(state.y, j), take(self.upper, j)
        limit_j = jnp.where(y_j > upper_j / 2, upper_j, 0)
        pivot = take(column, j)
        pivot = jnp.where(was_tight, pivot - 2, jnp.maximum(pivot, self.pivot_floor()))
        column = jnp.where(is_j, pivot, column)
        length = jnp.where(leaving, y_j - limit_j, take(state.excess, j)) / pivot
        length = jnp.where(leaving & ~was_tight, 0, length)

        y, excess = _moved(state, column, is_j, length)
        tight = jnp.where(is_j, ~leaving, state.tight)
        k, found, passes = self.next_row(state.y, y, excess, tight)

        # A multiplier that passes a limit blocks an entering row: go only that far.
        blocked = passes & ~leaving
        stuck = ~passes & ~leaving & (pivot <= self.pivot_floor())
        y_k, trial_k = take(state.y, k), take(y, k)
        limit_k = jnp.clip(trial_k, take(self.lower, k), take(self.upper, k))
        share = jnp.clip((limit_k - y_k) / (trial_k - y_k), 0, 1)
        length *= jnp.where(blocked, share, jnp.where(stuck, 0, 1))
        y, excess = _moved(state, column, is_j, length)

        sweeps = jnp.where(leaving, was_tight, ~blocked & ~stuck)
        tableau = state.tableau.swept(column, is_j, pivot, sweeps)
        resumes = leaving & ~passes & (state.waiting != _NONE)
        waiting = jnp.where(leaving & ~resumes, state.waiting, _NONE)
        return _Search(
            y=jnp.where(is_j & leaving, limit_j, y),
            excess=excess,
            tight=state.tight ^ (is_j & sweeps),
            tableau=tableau,
            row=jnp.where(stuck, j, jnp.where(resumes, state.waiting, k)),
            leaving=passes,
            waiting=jnp.where(blocked & (k != j), j, waiting),
            status=first_status(
                (stuck, Status.INFEASIBLE),
                (~found & ~resumes, Status.SOLVED),
                (tableau.full, Status.MAX_ITER),
            ),
        )


def _moved(
    state: _Search, column: jax.Array, is_j: jax.Array, length: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Raise a loose row's multiplier, or a tight row's slack, while the others stay as they are."""
    own = jnp.where(is_j, length, 0)
    y = jnp.where(state.tight, state.y - length * column, state.y + own)
    return y, jnp.where(state.tight, state.excess - own, state.excess - length * column)


class _Progress(NamedTuple):
    """What passes from round to round. `proof` holds row weights that may show infeasibility."""

    verdict: Verdict
    tight: jax.Array
    proof: jax.Array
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
    whitened, units, _ = prepared
    R, W, scale, _ = whitened
    m, n = W.shape
    limit = jnp.minimum(max_iter, _STEPS_PER_ROW * (m + n))

    def run_round(progress: _Progress) -> _Progress:
        before = progress.verdict
        pull = dot(R, before.gradient)
        y = before.point.y / scale

        def point_at(search: _Search) -> Point:
            x = before.point.x - dot(pull + dot(search.y - y, W), R)
            return Point(x, search.y * scale, search.tight)

        def observe(search: _Search) -> Snapshot:
            verdict = judge(problem, point_at(search), units)
            return Snapshot(verdict.value, verdict.residual, verdict.point.x)

        noise = scale * before.noise + rounding(pull) * largest(pull)
        fixed = _Round(whitened, problem.lower, problem.upper / scale, noise)
        search = fixed.tighten_all(y, scale * before.excess - dot(W, pull), progress.tight)
        search, log = iterate(fixed.step, search, observe, progress.log, limit)

        verdict = judge(problem, point_at(search), units)
        refinements = progress.refinements + (search.status != Status.MAX_ITER)
        stuck = search.status == Status.INFEASIBLE
        return _Progress(
            verdict,
            search.tight | problem.equality,
            jnp.where(stuck, scale * _dependence(search, fixed.is_row(search.row)), 0),
            refinements,
            done=(verdict.residual <= good_enough(tol))
            | (refinements >= _REFINEMENTS)
            | (log.iterations >= limit)
            | ~jnp.isfinite(verdict.value),
            log=log,
        )

    tight = problem.equality if guess is None else problem.equality | (guess & problem.live)
    zero, b = jnp.zeros_like(tol), problem.b
    origin = Point(jnp.zeros_like(problem.q), jnp.zeros_like(b), tight)
    start = Verdict(origin, zero, problem.q, -b, rounding(b) * jnp.abs(b), zero)
    progress = _Progress(start, tight, origin.y, jnp.int32(0), jnp.bool(False), log)
    end = while_loop(lambda progress: ~progress.done, run_round, progress)
    point, value, *_, residual = end.verdict
    status = first_status(((residual <= tol) & jnp.isfinite(value), Status.SOLVED))
    return Outcome(point, value, residual, status), end.proof, end.log


def _dependence(search: _Search, is_j: jax.Array) -> jax.Array:
    """The weights that cancel the row that got stuck against the tight rows."""
    column = take(search.tableau.terms, search.tableau.used)  # Written, though never swept.
    return jnp.sign(take(search.excess, search.row)) * jnp.where(search.tight, -column, is_j)
