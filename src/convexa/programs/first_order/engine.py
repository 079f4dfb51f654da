"""Reflected primal-dual steps, drawn towards an anchor (Halpern), with Lu and Yang's restarts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import choose, repeat, when, while_loop
from convexa.core.dense import clamp
from convexa.core.loop import Log, Snapshot, final_status
from convexa.core.operators.layouts import with_unrolling
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs.first_order import optimality
from convexa.programs.first_order.optimality import Verdict
from convexa.programs.first_order.program import Pair, Program, lengths
from convexa.programs.first_order.steps import Metric, step, stride

_CHECK = 100
"""Steps between tests."""

_ENOUGH, _SOME = 0.2, 0.6
"""Restart when steps have shrunk by the first, or by the second and then grow."""

_SETBACK = 30
"""A residual this far above the record shows that the weight has gone astray."""

_PROBATION = 10_000
"""A residual that stays within `tol` for this long, plus the steps before, has settled."""

_FAR = 0.1
"""A run that stalls with a larger residual may have met an infeasible program."""

_STEPS, _PATIENCE = 2_000_000, 100_000
"""The most steps, and the most in which the error may fail to halve, or four times those before."""


class Outcome(NamedTuple):
    """A point, its verdict, the step lengths that suit it, and a proof of the status."""

    point: Pair
    verdict: Verdict
    steps: Pair
    proof: Pair
    status: jax.Array


class _State(NamedTuple):
    """An iterate, `age` steps after its anchor.

    Attributes:
        strides: The step's length at the anchor, and at the last test.
        record: The residual when it last halved, with the count of steps and the weight then.
        unmet: The count of steps when the residual was last above `tol`.
    """

    point: Pair
    anchor: Pair
    age: jax.Array
    weight: jax.Array
    strides: tuple[jax.Array, jax.Array]
    record: tuple[jax.Array, jax.Array, jax.Array]
    unmet: jax.Array
    outcome: Outcome
    log: Log


def _blend(anchor: Pair, age: jax.Array, old: Pair, new: Pair) -> Pair:
    share = 1 / (age + 2).astype(old.x.dtype)
    return jax.tree.map(
        lambda anchor, old, new: (reflected := 2 * new - old) + share * (anchor - reflected),
        anchor,
        old,
        new,
    )


def _reweighted(weight: jax.Array, travelled: tuple, imbalance: jax.Array) -> jax.Array:
    """Go halfway to ‖Δy‖/‖Δx‖, and then favour the side whose error is far the larger."""
    halfway = jnp.sqrt(clamp(travelled[1] / (travelled[0] * weight), 0.1, 10))
    favour = clamp(imbalance / clamp(imbalance, 1 / 3, 3), 0.01, 100) ** 0.25
    return weight * jnp.nanprod(jnp.stack([halfway, favour]))


def _round(
    program: Program, metric: Metric, tol: jax.Array, limit: jax.Array, state: _State
) -> _State:
    steps, units, log = metric.steps(state.weight), metric.units, state.log
    count = jnp.minimum(jnp.clip(log.iterations // 4, _CHECK // 5, _CHECK), limit - log.iterations)
    if log.history is not None:  # Each step that is recorded is tested.
        count = jnp.where(log.iterations < len(log.history.value), 1, count)
    quick = with_unrolling(program, True)
    point = repeat(
        count - 1,
        lambda k, old: _blend(state.anchor, state.age + k, old, step(quick, steps, old)),
        state.point,
    )
    new, age = step(program, steps, point), state.age + count
    move = jax.tree.map(jnp.subtract, new, point)
    slack = jax.tree.map(
        lambda dy, sigma, excess: dy / sigma - excess,
        move.y,
        steps.y,
        program.excess(new.x + move.x),
    )
    verdict = optimality.judge(program, units, new, slack, state.outcome.verdict.peaks)
    log = log.after_step(lambda: Snapshot(verdict.value, verdict.residual, new.x), count)

    # A program with no solution has steps that settle on a proof, and stop shrinking.
    length, (first, last) = stride(program, steps, move), state.strides

    travel = jax.tree.map(jnp.subtract, new, state.anchor)

    def look_for_proof() -> tuple[Pair, jax.Array]:
        drift = choose(log.iterations // _CHECK % 2 == 0, travel, move)
        weights, infeasible = optimality.farkas_weights(program, units, new.x, drift.y)
        ray, unbounded = optimality.ray(program, units, new.y, drift.x)
        return Pair(ray, weights), first_status(
            (infeasible, Status.INFEASIBLE), (unbounded, Status.UNBOUNDED)
        )

    proof, status = when(
        length > 0.9 * last, look_for_proof, (state.outcome.proof, jnp.int32(RUNNING))
    )
    record = choose(
        verdict.residual < state.record[0] / 2,
        (verdict.residual, log.iterations, state.weight),
        state.record,
    )
    stalled = (log.iterations > _PATIENCE + 5 * record[1]) | jnp.isnan(verdict.residual + length)
    # Steps of a steady length are still on their way somewhere, however small the errors are.
    first = jnp.where(state.age == 0, length, first)
    settling = (length <= _SOME * first) | stalled | (log.iterations >= limit)
    unmet = jnp.where(verdict.residual <= tol, state.unmet, log.iterations)
    settling |= log.iterations > 2 * unmet + _PROBATION
    settling |= log.iterations == count  # A warm start may be the answer.
    status = first_status(
        (verdict.residual <= jnp.where(settling, tol, tol / 10), Status.SOLVED),
        (status != RUNNING, status),
        (stalled, Status.NOT_CONVERGED),
    )
    outcome = Outcome(new, verdict, steps, proof, status)

    restart = (
        (length <= _ENOUGH * first)
        | (length <= _SOME * first) & (length > last)
        | (age >= jnp.maximum(log.iterations // 3, _CHECK // 5))
    )
    weight = _reweighted(state.weight, lengths(travel, units), verdict.imbalance)
    weight = jnp.where(
        verdict.residual > _SETBACK * record[0], jnp.sqrt(state.weight * record[2]), weight
    )
    onward = (_blend(state.anchor, age - 1, point, new), state.anchor, age, state.weight)
    return _State(
        *choose(restart, (new, new, 0 * age, weight), onward),
        (first, length),
        record,
        unmet,
        outcome,
        log,
    )


def _run(
    program: Program, metric: Metric, start: Pair, options: tuple[jax.Array, ...], log: Log
) -> tuple[Outcome, Log]:
    (tol, max_iter, status), weight = options, metric.first_weight(program)
    worst, limit = jnp.full_like(tol, jnp.inf), jnp.minimum(max_iter, _STEPS)
    verdict = Verdict(0 * tol, worst, jnp.zeros(3, tol.dtype), worst)
    outcome = Outcome(
        start, verdict, metric.steps(weight), jax.tree.map(jnp.zeros_like, start), status
    )
    state = while_loop(
        lambda state: (state.outcome.status == RUNNING) & (state.log.iterations < limit),
        functools.partial(_round, program, metric, tol, limit),
        _State(
            start,
            start,
            jnp.int32(0),
            weight,
            (worst, worst),
            (worst, log.iterations, weight),
            log.iterations,
            outcome,
            log,
        ),
    )
    return state.outcome, state.log


def solve(
    program: Program, start: Pair, options: tuple[jax.Array, ...], log: Log
) -> tuple[Outcome, Log]:
    """Solve, without derivatives. `options` are tol, max_iter and the status of bad input."""
    program = with_unrolling(program, False)
    (tol, max_iter, fault), metric = options, Metric.of(program)
    finite = jnp.isfinite(
        sum(jnp.sum(jnp.log(unit)) for unit in jax.tree.leaves(metric.units))
        + jnp.sum(metric.ceiling)
    )
    fault = first_status(
        (~finite, Status.INVALID_INPUT),
        (fault != RUNNING, fault),
        (~metric.convex, Status.NOT_CONVEX),
    )
    start = Pair(
        clamp(start.x, program.lb, program.ub),
        program.each(lambda block, y: block.project(y), start.y),
    )

    def attempt(carry: tuple) -> tuple:
        """A second run, with no cost, asks whether any point is feasible.

        A ray needs that. So does a run that ends far off: on curved cones the cost fades from the
        multipliers' drift too slowly for it to become a proof.
        """
        old, log, runs = carry
        second = runs > 0
        asked = program._replace(q=jnp.where(second, 0, program.q))
        new, log = _run(asked, metric, start, (tol, max_iter, fault), log)
        far = (new.status == Status.NOT_CONVERGED.value) & (new.verdict.residual > _FAR)
        again = far | (new.status == Status.UNBOUNDED.value)
        overruled = old._replace(status=new.status, proof=new.proof)
        kept = choose(new.status == Status.SOLVED.value, old, overruled)
        return choose(second, kept, new), log, runs + jnp.where(again, 1, 2).astype(runs.dtype)

    blank = jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, leaf.dtype),
        jax.eval_shape(_run, program, metric, start, options, log)[0],
    )
    outcome, log, _ = while_loop(lambda carry: carry[-1] < 2, attempt, (blank, log, jnp.int32(0)))
    return outcome._replace(status=final_status(outcome.status, log, max_iter)), log
