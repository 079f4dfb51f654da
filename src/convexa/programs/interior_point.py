"""A primal-dual interior-point method whose answer is polished to the exact tight set."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import choose, while_loop
from convexa.core.dense import dot, epsilon, largest
from convexa.core.loop import Log, Snapshot, iterate
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs import certificates, embedding
from convexa.programs.elastic import ConicModel, conic_model
from convexa.programs.embedding import Iterate
from convexa.programs.optimality import Units, good_enough, judge
from convexa.programs.polish import polish
from convexa.programs.problem import Outcome, Point, Problem, Proof
from convexa.programs.scaling import Scaling, equilibrate

_STEPS = 200
"""Per attempt. Programs that can be solved rarely take a quarter of this."""

_PATIENCE = 8
"""Steps in a row that may fail to lower μ by a tenth."""

_RIPE = Status.COMPLETED
_STALLED = Status.NOT_CONVERGED


class _Path(NamedTuple):
    """The state of one run.

    Attributes:
        guess: The iterate as a point of the problem, with the rows that look tight.
        error: Its relative infeasibility and duality gap.
        ripe_at: The error at which polishing is next tried.
        proof: The best certificates so far, with their `defects`.
        idle: Steps since μ last fell.
    """

    iterate: Iterate
    guess: Point
    error: jax.Array
    ripe_at: jax.Array
    proof: Proof
    defects: Proof
    idle: jax.Array
    status: jax.Array


def _advance(problem: Problem, model: ConicModel, path: _Path) -> _Path:
    old = path.iterate
    new, _ = embedding.step(model, old)
    mu = embedding.complementarity(model, new)
    broken = ~jnp.isfinite(mu + jnp.sum(new.x) + jnp.sum(new.z)) | (mu <= 0)
    m, n = len(problem.b), len(problem.q)

    # Tapia's indicator: of a row's slack and multiplier, the one that is falling faster is zero.
    vanishing = new.s * old.z <= new.z * old.s
    tight, y = problem.live & vanishing[:m], new.z[:m] / new.tau
    if len(vanishing) > m:
        broken_row = problem.soft & ~vanishing[m:]
        y = jnp.where(broken_row, problem.upper, jnp.where(tight, y, 0))
        tight &= ~broken_row
    guess = Point(new.x[:n] / new.tau, y, tight)

    weights, weights_defect = certificates.infeasibility(problem, new.z[:m])
    ray, ray_defect = certificates.unboundedness(problem, new.x[:n])
    found = Proof(weights_defect, ray_defect)
    proof = jax.tree.map(
        jnp.where, jax.tree.map(jnp.less, found, path.defects), Proof(weights, ray), path.proof
    )
    defects = jax.tree.map(jnp.minimum, found, path.defects)

    error = _error(model, new)
    idle = jnp.where(mu < 0.9 * embedding.complementarity(model, old), 0, path.idle + 1)
    status = first_status(
        (defects.weights <= certificates.convincing(mu), Status.INFEASIBLE),
        (defects.ray <= certificates.convincing(mu), Status.UNBOUNDED),
        ((idle >= _PATIENCE) | (mu < epsilon(mu) ** 3), _STALLED),
        (error <= path.ripe_at, _RIPE),
    )
    moved = _Path(new, guess, error, path.ripe_at, proof, defects, idle, status)
    return choose(broken, path._replace(status=jnp.int32(_STALLED)), moved)


def _error(model: ConicModel, point: Iterate) -> jax.Array:
    """A cheap, norm-wise measure. It only decides when to polish."""
    x, s, z = point.x / point.tau, point.s / point.tau, point.z / point.tau
    Px = model.curvature(x)
    primal = largest((model.times(x) + s - model.b) / (1 + jnp.abs(model.b) + largest(x)))
    dual = largest(
        (Px + model.weighted_by(z) + model.q) / (1 + jnp.abs(model.q) + largest(z) + largest(Px))
    )
    gap = dot(s, z) / (1 + jnp.abs(dot(x, Px / 2 + model.q)))
    return jnp.maximum(jnp.maximum(primal, dual), gap)


def _run(
    original: Problem,
    scaling: Scaling,
    elastic: bool,
    warm: Point | None,
    tol: jax.Array,
    max_iter: jax.Array,
    log: Log,
) -> tuple[Outcome, Proof, Log]:
    """Follow the path in one set of units, stopping now and then to polish."""
    problem = scaling.apply(original)
    model = conic_model(problem, elastic)
    limit = jnp.minimum(max_iter, log.iterations + _STEPS)
    x, y = jnp.zeros_like(problem.q), jnp.zeros_like(problem.b)
    worst = jnp.full_like(tol, jnp.inf)

    def observe(path: _Path) -> Snapshot:
        verdict = judge(problem, path.guess._replace(tight=problem.equality), Units())
        return Snapshot(verdict.value / scaling.cost, path.error, verdict.point.x * scaling.column)

    def stage(carry: tuple[_Path, Outcome, Log]) -> tuple[_Path, Outcome, Log]:
        path, best, log = carry
        path, log = iterate(lambda path: _advance(problem, model, path), path, observe, log, limit)
        proved = (path.status == Status.INFEASIBLE) | (path.status == Status.UNBOUNDED)
        point, value, *_, residual = polish(
            problem, path.guess, jnp.where(proved, jnp.inf, good_enough(tol))
        )
        # A second answer within tol, polished from further down the path, ends the search too.
        solved = (residual <= good_enough(tol)) | (best.residual <= tol)
        best = choose(residual < best.residual, Outcome(point, value, residual, best.status), best)
        status = first_status(
            (solved, Status.SOLVED),
            ((path.status == _RIPE) & (log.iterations < limit), RUNNING),
            (path.status == RUNNING, _STALLED),
            otherwise=path.status,
        )
        ripe_at = jnp.minimum(path.ripe_at, path.error / 100)
        return path._replace(status=status, ripe_at=ripe_at), best._replace(status=status), log

    origin = Point(x, y, problem.equality)
    path = _Path(
        iterate=embedding.start(model),
        guess=origin if warm is None else scaling.to_scaled(warm),
        error=worst,
        ripe_at=jnp.full_like(tol, epsilon(tol) ** 0.45),
        proof=Proof(y, x),
        defects=Proof(worst, worst),
        idle=jnp.int32(0),
        status=jnp.int32(RUNNING if warm is None else _RIPE),
    )
    best = Outcome(origin, worst, worst, jnp.int32(RUNNING))
    path, best, log = while_loop(lambda carry: carry[1].status == RUNNING, stage, (path, best, log))

    # When the path has stalled, nothing better is coming: a proof that holds to tol will do.
    status = first_status(
        (best.residual <= tol, Status.SOLVED),
        (path.defects.weights <= certificates.tolerable(tol), Status.INFEASIBLE),
        (path.defects.ray <= certificates.tolerable(tol), Status.UNBOUNDED),
    )
    x, y, tight = path.guess
    y = jnp.where(tight, y, problem.nearest_limit(y))
    point, value, *_, residual = judge(problem, Point(x, y, problem.equality), Units())
    reached = Outcome(point._replace(tight=tight), value, residual, status)
    best = choose(status == Status.SOLVED, best, reached)
    outcome = Outcome(
        scaling.to_original(best.point), best.value / scaling.cost, best.residual, status
    )
    return outcome, Proof(path.proof.weights * scaling.row, path.proof.ray * scaling.column), log


class _Attempts(NamedTuple):
    """`confirming` is set once there is a ray: it shows `UNBOUNDED` only of a feasible program."""

    outcome: Outcome
    proof: Proof
    log: Log
    failures: jax.Array
    confirming: jax.Array


def solve(
    problem: Problem,
    elastic: bool,
    warm: Point | None,
    tol: jax.Array,
    max_iter: jax.Array,
    known: tuple[Outcome, Proof, Log],
) -> tuple[Outcome, Proof, Log]:
    """Go on from what is `known`, unless that has a verdict or has spent the budget.

    A run that ends with no verdict is repeated once, in units nearer to the caller's: entries that
    are only rounding error can mislead a scaling that ignores them.
    """

    def attempt(state: _Attempts) -> _Attempts:
        asked = problem._replace(q=jnp.where(state.confirming, 0, problem.q))
        scaling = equilibrate(asked, forget_units=state.failures == 0)
        outcome, proof, log = _run(asked, scaling, elastic, warm, tol, max_iter, state.log)
        has_ray = outcome.status == Status.UNBOUNDED
        status = first_status(
            (state.confirming & (outcome.status == Status.SOLVED), Status.UNBOUNDED),
            (has_ray, RUNNING),
            otherwise=outcome.status,
        )
        return _Attempts(
            choose(state.confirming, state.outcome, outcome)._replace(status=status),
            proof._replace(ray=jnp.where(state.confirming, state.proof.ray, proof.ray)),
            log,
            state.failures + (outcome.status == RUNNING) + (has_ray & state.confirming),
            state.confirming | has_ray,
        )

    def running(state: _Attempts) -> jax.Array:
        allowed = (state.log.iterations < max_iter) | (max_iter == 0) & (state.failures == 0)
        return (state.outcome.status == RUNNING) & (state.failures < 2) & allowed

    return while_loop(running, attempt, _Attempts(*known, jnp.int32(0), jnp.bool(False)))[:3]
