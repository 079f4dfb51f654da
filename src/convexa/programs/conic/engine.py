"""Scale a cone program, run the path as often as its status needs, and give the verdict."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from convexa.core.batching import by_data, where_needed
from convexa.core.control import choose, while_loop
from convexa.core.dense import inner, largest, power_of_two
from convexa.core.loop import Log, Snapshot, final_status
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs.conic import path
from convexa.programs.conic.optimality import Candidate
from convexa.programs.conic.product import Cones
from convexa.programs.data import Data, is_invalid, standard_form
from convexa.programs.engines import is_convex
from convexa.programs.problem import Problem, Proof
from convexa.programs.scaling import Scaling, equilibrate

_IN_STEP = 4000
"""With no more work in a step than this, a batch is faster in chunks than one by one."""


class Options(NamedTuple):
    """The traced options. `fault` is a status that the front end has found, or `RUNNING`."""

    mu: jax.Array | None
    warm: tuple[jax.Array, jax.Array] | None
    tol: jax.Array
    max_iter: jax.Array
    fault: jax.Array


class Outcome(NamedTuple):
    """A point in the units of `scaling`, and a proof in the caller's."""

    point: Candidate
    scaling: Scaling
    proof: Proof
    status: jax.Array


def _units(problem: Problem, cones: Cones, forget_units: jax.Array) -> Scaling:
    """A cone's rows must share their scale, so each cone is equilibrated as one row."""

    def collapsed(array: jax.Array) -> jax.Array:
        sizes = cones.each(lambda _, rows: largest(rows, axis=0), cones.groups, array)
        return jnp.concatenate([array[: cones.start], *sizes, array[cones.end :]])

    C = problem.C._replace(dense=collapsed(problem.C.dense))
    rows = Problem(problem.P, problem.q, C, *map(collapsed, problem[3:]))
    scaling = equilibrate(rows, forget_units)
    _, *shared, bounds = jnp.split(scaling.row, np.cumsum([cones.start, *cones.counts]))
    spread = (jnp.repeat(part, cone.rows) for part, cone in zip(shared, cones.groups, strict=True))
    return scaling._replace(row=jnp.concatenate([scaling.row[: cones.start], *spread, bounds]))


def _shown(problem: Problem, scaling: Scaling, dualised: bool, point: Candidate) -> Snapshot:
    if dualised:
        z = point.z * scaling.row / scaling.cost
        return Snapshot(inner(problem.b, point.z) / scaling.cost, point.residual, z)
    value = inner(point.x, problem.curvature(point.x) / 2 + problem.q)
    return Snapshot(value / scaling.cost, point.residual, point.x * scaling.column)


class _Attempts(NamedTuple):
    """`confirming` is set once there is a ray: it shows `UNBOUNDED` only of a feasible program."""

    outcome: Outcome
    log: Log
    failures: jax.Array
    confirming: jax.Array


def _decide(
    dualised: bool, problem: Problem, cones: Cones, options: Options, known: tuple[Outcome, Log]
) -> tuple[Outcome, Log]:
    """Go on from what is known. A run with no verdict is repeated once, in other units."""
    _, warm, tol, max_iter, _ = options
    ray, wall = (Status.INFEASIBLE, Status.UNBOUNDED)[:: 1 if dualised else -1]
    P, q, b = jax.tree.map(jnp.zeros_like, (problem.P, problem.q, problem.b))
    feasibility = problem._replace(b=b) if dualised else problem._replace(P=P, q=q)

    def attempt(state: _Attempts) -> _Attempts:
        asked = choose(state.confirming, feasibility, problem)
        scaling = _units(asked, cones, state.failures == 0)
        scaled, start = scaling.apply(asked), None
        if warm is not None:
            x, z = warm[0] / scaling.column, warm[1] * (scaling.cost / scaling.row)
            start = Candidate(x, scaled.b - scaled.C.times(x), z, tol)
        show = functools.partial(_shown, scaled, scaling, dualised)
        found, log = path.follow(scaled, cones, start, show, tol, max_iter, state.log)
        has_ray = found.status == ray.value
        status = first_status(
            (state.confirming & (found.status == Status.SOLVED.value), Status.UNBOUNDED),
            (found.status == wall.value, Status.INFEASIBLE),
            (has_ray, RUNNING),
            otherwise=found.status,
        )
        proof = Proof(found.proof.weights * scaling.row, found.proof.ray * scaling.column)
        kept = state.confirming & (status != Status.INFEASIBLE.value)
        outcome = choose(kept, state.outcome, Outcome(found.best, scaling, proof, status))
        failed = (found.status == RUNNING) | (has_ray & state.confirming)
        failures = state.failures + failed.astype(jnp.int32)
        return _Attempts(outcome._replace(status=status), log, failures, state.confirming | has_ray)

    def running(state: _Attempts) -> jax.Array:
        allowed = (state.log.iterations < max_iter) | (max_iter == 0) & (state.failures == 0)
        return (state.outcome.status == RUNNING) & (state.failures < 2) & allowed

    return while_loop(running, attempt, _Attempts(*known, jnp.int32(0), jnp.bool(False)))[:2]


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
    outcome = Outcome(Candidate(x, z, z, one * jnp.inf), Scaling(z + 1, x + 1, one), proof, status)
    if mu is None:
        outcome, log = _decide(dualised, problem, cones, options, (outcome, log))
    else:
        scaling = _units(problem, cones, jnp.bool(True))
        # A large mu makes the multipliers large, so it sets the objective's unit.
        scaling = scaling._replace(cost=jnp.minimum(scaling.cost, power_of_two(1 / mu)))
        scaled, level = scaling.apply(problem), jnp.where(status == RUNNING, mu * scaling.cost, 0)
        show = functools.partial(_shown, scaled, scaling, dualised)
        point, found, log = path.centre(scaled, cones, level, show, tol, max_iter, log)
        outcome = Outcome(point, scaling, proof, jnp.where(found, Status.SOLVED.value, status))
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
