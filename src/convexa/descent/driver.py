"""Run a method until its own signs say that x is worth examining, and give the verdict."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import by_operator, where_needed
from convexa.core.control import choose, vary_alike, while_loop
from convexa.core.dense import clamp, epsilon, inner, largest
from convexa.core.inputs import NO_BUDGET
from convexa.core.loop import Log, Snapshot, final_status, iterate
from convexa.core.status import RUNNING, Status, first_status, has_answer
from convexa.descent.problem import Method, Point, Problem, State
from convexa.descent.stationarity import Verdict, judge

_PAUSED = -2


class Outcome(NamedTuple):
    """The last finite iterate, and what is known of it."""

    x: jax.Array
    verdict: Verdict
    status: jax.Array


class _Alarms(NamedTuple):
    """What ends a round."""

    goal: jax.Array  # The gradient's size is below this, and the steps are small.
    ceiling: jax.Array  # Its size is above this.
    floor: jax.Array  # x is below this, so the solution may be exactly zero.


class _Pace(NamedTuple):
    """A state, with the record of its progress."""

    state: State
    steps: jax.Array
    record: jax.Array  # The size that is next to be halved,
    record_step: jax.Array  # and when it was set.
    span: jax.Array  # The steps that the last halving took.
    active_step: jax.Array  # When f or that record last fell.
    status: jax.Array

    def is_stalled(self, method: Method) -> jax.Array:
        idle = self.steps - self.active_step
        return self.state.stuck | (idle >= jnp.maximum(method.patience, self.steps // 4))


def _escaped(state: State) -> jax.Array:
    """Whether the run is about to overflow, or its gradient to vanish only by underflow."""
    limits = jnp.finfo(state.x.dtype)
    huge, tiny = float(limits.max) ** 0.75, float(limits.tiny / limits.eps)
    sound = (state.at.value > -huge) & (largest(state.x) < huge) & (state.size < jnp.inf)
    return ~sound | (state.size > 0) & (state.size < tiny)


def _observe(problem: Problem, tol: jax.Array, state: State) -> Snapshot:
    verdict = judge(problem, state.x, state.step, tol, jnp.bool(False), tol)
    return Snapshot(verdict.value, verdict.residual, state.x)


def _run_round(
    problem: Problem,
    method: Method,
    pace: _Pace,
    alarms: _Alarms,
    tol: jax.Array,
    limit: jax.Array,
    log: Log,
) -> tuple[_Pace, Log]:
    def step(pace: _Pace) -> _Pace:
        old, count = pace.state, pace.steps + 1
        # Under vmap a paused problem comes here too, and its searches must not hold up the others.
        awake = (pace.status == RUNNING) & (pace.steps < limit)
        new = method.advance(problem, old._replace(step=jnp.where(awake, old.step, 0)), pace.steps)
        extent = largest(new.x)
        new = new._replace(x=jnp.where(jnp.isfinite(extent), new.x, old.x))
        halved = new.size < pace.record / 2
        fell = new.at.value < old.at.value - 32 * epsilon(tol) * jnp.abs(old.at.value)
        record = choose(
            halved,
            (new.size, count, count - pace.record_step),
            (pace.record, pace.record_step, pace.span),
        )
        active = jnp.where(halved | fell, count, pace.active_step)
        pace = _Pace(new, count, *record, active, pace.status)
        near = (method.remaining(old, new, pace.span.astype(tol.dtype)) <= tol * extent) & (
            new.size < alarms.goal
        )
        odd = (new.size > alarms.ceiling) | (extent < alarms.floor) | _escaped(new)
        pause = near | odd | pace.is_stalled(method) | (count % method.stamina == 0)
        return pace._replace(status=first_status((pause, _PAUSED)))

    return iterate(step, pace, lambda pace: _observe(problem, tol, pace.state), log, limit)


def _is_valid(method: Method, first: Point, tol: jax.Array) -> jax.Array:
    return first.is_finite() & jnp.isfinite(largest(first.x)) & method.is_valid() & (tol >= 0)


def descend(
    problem: Problem, method: Method, x0: jax.Array, tol: jax.Array, max_iter: jax.Array, log: Log
) -> tuple[Outcome, Log]:
    """Minimise, without derivatives. A method's successor goes on wherever that method fails."""
    run = by_operator(_descend, singly=not method.marches_in_step(len(x0)))
    outcome, log = run(problem, method, x0, largest(x0), tol, max_iter, log)
    if (successor := method.successor()) is None:
        return outcome, log
    failed = ~has_answer(outcome.status) & (outcome.status != Status.INVALID_INPUT.value)
    restart = jnp.where(outcome.status == Status.NOT_CONVERGED.value, outcome.x, x0)
    again = (problem, successor, restart, largest(x0), tol, max_iter, log)
    return where_needed(failed, lambda args: _descend(*args), again, (outcome, log))


def _descend(
    problem: Problem,
    method: Method,
    x0: jax.Array,
    start_extent: jax.Array,
    tol: jax.Array,
    max_iter: jax.Array,
    log: Log,
) -> tuple[Outcome, Log]:
    first, eps = problem.at(x0), epsilon(x0)
    valid = _is_valid(method, first, tol) & (max_iter >= 0)
    start_size = largest(first.gradient)

    provisional = method.successor() is not None
    last_turn = jnp.minimum(max_iter, method.turns(len(x0)))

    def next_round(carry: tuple) -> tuple:
        pace, alarms, _, log = carry
        limit = jnp.where(unfinished(carry) & valid, last_turn, 0)
        pace, log = _run_round(problem, method, pace, alarms, tol, limit, log)
        state, stalled, extent = pace.state, pace.is_stalled(method), largest(pace.state.x)
        # Rounding error grows with x, so it cannot excuse a run that went far and gained nothing.
        excusable = jnp.where(extent <= 2 * start_extent, jnp.inf, eps**0.25 * start_size)
        # No relative test accepts an x that only tends to zero, so zero itself is tried.
        crawling = stalled | (log.iterations >= method.stamina)
        at_zero = extent * jnp.where(crawling, jnp.sqrt(tol), 1) < alarms.floor
        x = jnp.where(at_zero, 0, state.x)
        verdict = judge(problem, x, state.step, tol, stalled | at_zero, excusable)
        solved = (verdict.residual <= tol) & ~state.saddle
        solved &= ~at_zero | _falls_to_zero(problem, state.x, verdict, at_zero)

        weary = log.iterations - pace.record_step >= method.stamina
        spent = jnp.where(max_iter == NO_BUDGET, weary | state.stuck, weary & state.stuck)
        spent |= provisional & (state.stuck | (log.iterations >= last_turn))
        alarmed = state.size > alarms.ceiling
        rose = verdict.value > first.value + eps**0.5 * jnp.abs(first.value)
        status = first_status(
            (~valid, Status.INVALID_INPUT),
            (provisional & rose & ~at_zero, Status.DIVERGED),
            (provisional & (start_size == 0) & (log.iterations < max_iter), Status.NOT_CONVERGED),
            (solved, Status.SOLVED),
            (at_zero, _PAUSED),
            (_escaped(state) | ~jnp.isfinite(verdict.value) | (alarmed & rose), Status.DIVERGED),
            (spent & (log.iterations < max_iter), Status.NOT_CONVERGED),
        )
        alarms = _Alarms(
            jnp.where(at_zero, alarms.goal, state.size * clamp(tol / verdict.residual, 1e-4, 1.0)),
            jnp.where(alarmed, 2 * state.size, alarms.ceiling),
            jnp.where(at_zero, 0, alarms.floor),
        )
        pace = pace._replace(active_step=pace.steps, status=jnp.int32(RUNNING))
        return pace, alarms, Outcome(x, verdict, status), log

    def unfinished(carry: tuple) -> jax.Array:
        *_, outcome, log = carry
        return (outcome.status == _PAUSED) | (outcome.status == RUNNING) & (
            log.iterations < max_iter
        )

    never, steps = jnp.full_like(tol, jnp.inf), log.iterations
    pace = _Pace(
        method.start(problem, first), steps, never, steps, jnp.int32(1), steps, jnp.int32(RUNNING)
    )
    ceiling = jnp.where(start_size > 0, method.tolerated_growth() * start_size, never)
    alarms = _Alarms(never, ceiling, tol * start_extent)
    blank = Outcome(x0, Verdict(first.value, first.gradient, never, never), jnp.int32(_PAUSED))
    *_, outcome, log = while_loop(unfinished, next_round, (pace, alarms, blank, log))
    return outcome._replace(status=final_status(outcome.status, log, max_iter)), log


def _falls_to_zero(problem: Problem, x: jax.Array, zero: Verdict, asked: jax.Array) -> jax.Array:
    """From far enough off, a hill at zero between two minima looks like a minimum too."""

    def rises(args: tuple[Problem, jax.Array, Verdict]) -> jax.Array:
        problem, x, zero = args
        near = problem.region.nearest(epsilon(x) * x, 0 * zero.step)
        return inner(problem.gradient(near) - zero.gradient, x / largest(x)) >= 0

    return where_needed(asked, rises, (problem, x, zero), jnp.bool(False), together=True)


def unroll(
    problem: Problem, method: Method, x0: jax.Array, tol: jax.Array, steps: int, log: Log
) -> tuple[Outcome, Log]:
    """Take exactly this many steps, in a form that JAX can differentiate."""
    fixed, first = lax.stop_gradient(problem), problem.at(x0)

    def step(carry: tuple[State, Log], _: None) -> tuple[tuple[State, Log], None]:
        old, log = carry
        new = method.advance(problem, old, log.iterations)
        new = new._replace(x=jnp.where(jnp.isfinite(largest(new.x)), new.x, old.x))
        log = log.after_step(lambda: _observe(fixed, tol, lax.stop_gradient(new)))
        return vary_alike((new, log), old), None

    start = vary_alike((method.start(problem, first), log), problem)
    state, log = lax.scan(step, start, length=steps)[0]
    first, end = lax.stop_gradient((first, state))
    verdict = judge(fixed, end.x, end.step, tol, jnp.bool(False), tol)
    grew = end.size > method.tolerated_growth() * largest(first.gradient)
    lost = ~jnp.isfinite(verdict.value + end.size) | grew & (verdict.value > first.value)
    status = first_status(
        (~_is_valid(method, first, tol), Status.INVALID_INPUT),
        (lost, Status.DIVERGED),
        ((verdict.residual <= tol) & ~end.saddle, Status.SOLVED),
        otherwise=Status.MAX_ITER,
    )
    return Outcome(state.x, verdict, status), log
