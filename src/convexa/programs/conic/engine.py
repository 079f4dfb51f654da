"""Scale a cone program, run the path as often as its status needs, and give the verdict."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.batching import by_data, where_needed
from convexa.core.control import choose, while_loop
from convexa.core.dense import epsilon, inner, largest, power_of_two
from convexa.core.inputs import default_tol
from convexa.core.loop import Log, Snapshot, final_status
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs.conic import path
from convexa.programs.conic.optimality import Candidate
from convexa.programs.conic.product import Cones
from convexa.programs.conic.units import Units, fitted, guessed
from convexa.programs.data import Data, is_invalid, standard_form
from convexa.programs.engines import is_convex
from convexa.programs.problem import Problem, Proof
from convexa.programs.scaling import Scaling

_IN_STEP = 4000
"""With no more work in a step than this, a batch is faster in chunks than one by one."""

_RUNS = 4
_MOST_MISFIT, _MOST_SKEW = 30, 1000
"""How far the value's error may pass `tol`, and a proof's tilt one, before a run is repeated."""


class Options(NamedTuple):
    """The traced options. `fault` is a status that the front end has found, or `RUNNING`."""

    mu: jax.Array | None
    warm: tuple[jax.Array, jax.Array] | None
    tol: jax.Array
    max_iter: jax.Array
    fault: jax.Array


class Outcome(NamedTuple):
    """A point in these `units`, and a proof in the caller's."""

    point: Candidate
    units: Units
    proof: Proof
    status: jax.Array


def _shown(
    problem: Problem, cones: Cones, units: Units, dualised: bool, point: Candidate
) -> Snapshot:
    _, column, cost = units.scaling
    if dualised:
        z = units.to_original(cones, point.z)
        return Snapshot(inner(problem.b, point.z) / cost, point.residual, z)
    value = inner(point.x, problem.curvature(point.x) / 2 + problem.q)
    return Snapshot(value / cost, point.residual, point.x * column)


class _Runs(NamedTuple):
    """The best verdict so far, the `doubt` that its units leave, and what to try next."""

    outcome: Outcome
    doubt: jax.Array
    log: Log
    units: Units
    refitted: jax.Array  # Whether to use `units`, or to guess some.
    guesses: jax.Array
    runs: jax.Array
    going: jax.Array


def _run_until_sure(
    dualised: bool, problem: Problem, cones: Cones, options: Options, known: tuple[Outcome, Log]
) -> tuple[Outcome, Log]:
    """Follow the path, and again in other units if it fails or shows that they were far off."""
    _, warm, tol, max_iter, _ = options

    def run(old: _Runs) -> _Runs:
        units = choose(old.refitted, old.units, guessed(problem, cones, old.guesses == 0))
        scaled, column, start = units.apply(problem, cones), units.scaling.column, None
        if warm is not None:
            x, z = warm[0] / column, units.to_scaled(cones, warm[1])
            start = Candidate(x, scaled.b - scaled.C.times(x), z, tol)
        show = functools.partial(_shown, scaled, cones, units, dualised)
        found, log = path.follow(scaled, cones, start, show, tol, max_iter, old.log)
        proof = Proof(units.to_original(cones, found.proof.weights), found.proof.ray * column)

        solved, failed = found.status == Status.SOLVED.value, found.status == RUNNING
        fit = fitted(units, scaled, cones, choose(solved, found.best, found.last))
        # In fitted units, the rounding error of infeasible data can pass for a far-off solution.
        failed |= solved & old.refitted & fit.hollow
        error = jnp.maximum(found.best.residual, 4 * epsilon(tol)) / jnp.maximum(
            tol, default_tol(tol.dtype)
        )
        doubt = jnp.where(solved, error * fit.misfit / _MOST_MISFIT, fit.skew / _MOST_SKEW)
        # A proof in skewed units may only show that the solution is far off: that doubt is mild.
        doubt = jnp.where(failed, jnp.inf, jnp.where(solved, doubt, jnp.minimum(doubt, 2)))
        # The same doubt of a far smaller value is progress.
        better = doubt <= old.doubt * jnp.where(old.refitted & (old.doubt > 1e3), 4, 1)
        status = jnp.where(failed, RUNNING, found.status)
        refitted = ~failed | (fit.misfit > _MOST_MISFIT)
        guesses = old.guesses + (~old.refitted).astype(jnp.int32)
        hopeful = (better | (old.outcome.status != Status.SOLVED.value)) & (
            refitted | (guesses < 2)
        )
        going = hopeful & (jnp.minimum(doubt, old.doubt) > 1) & (old.runs + 1 < _RUNS)
        return _Runs(
            choose(better, Outcome(found.best, units, proof, status), old.outcome),
            jnp.minimum(doubt, old.doubt),
            log,
            fit.units,
            refitted,
            guesses,
            old.runs + 1,
            going & (log.iterations < max_iter),
        )

    (outcome, log), zero = known, jnp.int32(0)
    worst, going = jnp.full_like(tol, jnp.inf), outcome.status == RUNNING
    first = _Runs(outcome, worst, log, outcome.units, jnp.bool(False), zero, zero, going)
    last = while_loop(lambda runs: runs.going, run, first)
    return last.outcome, last.log


def _decide(
    dualised: bool, problem: Problem, cones: Cones, options: Options, known: tuple[Outcome, Log]
) -> tuple[Outcome, Log]:
    """Go on from what is known. A ray shows `UNBOUNDED` only once the program proves feasible."""
    ray, wall = (Status.INFEASIBLE, Status.UNBOUNDED)[:: 1 if dualised else -1]
    P, q, b = jax.tree.map(jnp.zeros_like, (problem.P, problem.q, problem.b))
    feasibility = problem._replace(b=b) if dualised else problem._replace(P=P, q=q)

    def ask(carry: tuple) -> tuple:
        old, log, confirming, _ = carry
        asked = choose(confirming, feasibility, problem)
        new, log = _run_until_sure(dualised, asked, cones, options, (old, log))
        has_ray = new.status == ray.value
        status = first_status(
            (confirming & (new.status == Status.SOLVED.value), Status.UNBOUNDED),
            (new.status == wall.value, Status.INFEASIBLE),
            (has_ray, RUNNING),
            otherwise=new.status,
        )
        kept = confirming & (status != Status.INFEASIBLE.value)
        going = has_ray & ~confirming & (log.iterations < options.max_iter)
        return choose(kept, old, new)._replace(status=status), log, has_ray, going

    first = (*known, jnp.bool(False), known[0].status == RUNNING)
    return while_loop(lambda carry: carry[-1], ask, first)[:2]


def _solve(
    dualised: bool, data: Data, cones: Cones, options: Options, log: Log
) -> tuple[Outcome, Log]:
    mu, _, tol, max_iter, fault = options
    problem = standard_form(data)
    orthant = cones.orthant(problem)
    invalid = (
        is_invalid(data)
        | ~(tol > 0)
        | (max_iter < 0)
        | ~jnp.all(jnp.isfinite(data.h[cones.start - len(data.b) :]))
    )
    invalid |= False if mu is None else ~((mu > 0) & jnp.isfinite(mu))
    empty = (orthant.signed | orthant.pinned) & (problem.C.sizes(jnp.ones_like(data.q)) == 0)
    problem = problem.decide_empty_rows(empty)
    impossible = jnp.isinf(problem.b)
    status = first_status(
        (invalid, Status.INVALID_INPUT),
        (fault != RUNNING, fault),
        (~is_convex(problem.P), Status.NOT_CONVEX),
        (jnp.any(impossible), Status.INFEASIBLE),
    )
    x, z, one = jnp.zeros_like(problem.q), jnp.zeros_like(problem.b), jnp.ones_like(tol)
    proof = Proof(jnp.where(impossible, -jnp.sign(problem.b), 0), x)
    units = Units(z + 1, Scaling(z + 1, x + 1, one))
    outcome = Outcome(Candidate(x, z, z, one * jnp.inf), units, proof, status)
    if mu is None:
        outcome, log = _decide(dualised, problem, cones, options, (outcome, log))
    else:
        scaling = guessed(problem, cones, jnp.bool(True)).scaling
        # A large mu makes the multipliers large, so it sets the objective's unit.
        scaling = scaling._replace(cost=jnp.minimum(scaling.cost, power_of_two(1 / mu)))
        scaled, level = scaling.apply(problem), jnp.where(status == RUNNING, mu * scaling.cost, 0)
        units = units._replace(scaling=scaling)
        show = functools.partial(_shown, scaled, cones, units, dualised)
        point, found, log = path.centre(scaled, cones, level, show, tol, max_iter, log)
        outcome = Outcome(point, units, proof, jnp.where(found, Status.SOLVED.value, status))
        unexplained = (outcome.status == RUNNING) & (log.iterations < max_iter)
        args = (problem, cones, options, (outcome, log))
        outcome, log = where_needed(
            unexplained, lambda args: _decide(dualised, *args), args, (outcome, log)
        )
        # The program may have a solution, but that is not the point that was asked for.
        other = unexplained & (outcome.status == Status.SOLVED.value)
        outcome = outcome._replace(
            status=jnp.where(other, Status.NOT_CONVERGED.value, outcome.status)
        )

    status = final_status(outcome.status, log, max_iter)
    by_weights, by_ray = (Status.INFEASIBLE, Status.UNBOUNDED)[:: -1 if dualised else 1]
    weights, ray = outcome.proof
    proof = Proof(
        jnp.where(status == by_weights.value, weights / largest(weights), 0),
        jnp.where(status == by_ray.value, ray / largest(ray), 0),
    )
    return outcome._replace(proof=proof, status=status), log


def solve(
    data: Data, cones: Cones, options: Options, log: Log, dualised: bool
) -> tuple[Outcome, Log]:
    """Solve without derivatives. If `dualised`, statuses and history are those of the dual."""
    degree = max([1, *(cone.degree for cone in cones.groups)])
    singly = (data.G.size + data.A.size) * degree**2 > _IN_STEP
    return by_data(functools.partial(_solve, dualised), singly=singly)(data, cones, options, log)
