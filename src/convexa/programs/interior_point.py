"""A primal-dual interior-point method whose answer is polished to the exact tight set."""

from collections.abc import Callable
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
from convexa.programs.newton_system import Pair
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
        error: How far it is from a solution or, once τ is vanishing, from a certificate.
        ripe_at: The error at which polishing is next tried.
        idle: Steps since μ last fell.
    """

    iterate: Iterate
    guess: Point
    error: jax.Array
    ripe_at: jax.Array
    idle: jax.Array
    status: jax.Array

    @property
    def diverging(self) -> jax.Array:
        """Whether the iterate is nearer to a certificate than to a solution."""
        return self.iterate.tau <= self.error * self.iterate.kappa * 2


def _advance(problem: Problem, model: ConicModel, path: _Path) -> _Path:
    newton = embedding.step(model, path.iterate)
    new = newton.taken_from(path.iterate)
    mu, m, n = embedding.complementarity(model, new), len(problem.b), len(problem.q)
    tight, y = problem.live & newton.vanishing[:m], new.z[:m] / new.tau
    if len(new.z) > m:
        violated = problem.soft & ~newton.vanishing[m:]
        tight &= ~violated
        y = jnp.where(violated, problem.upper, jnp.where(tight, y, 0))

    error = jnp.minimum(_error(model, new), new.tau / new.kappa)
    idle = jnp.where(mu < 0.9 * embedding.complementarity(model, path.iterate), 0, path.idle + 1)
    stalled = (idle >= _PATIENCE) | (error < epsilon(mu) ** 2) | (mu < epsilon(mu) ** 3)
    status = first_status((stalled, _STALLED), (error <= path.ripe_at, _RIPE))
    moved = _Path(new, Point(new.x[:n] / new.tau, y, tight), error, path.ripe_at, idle, status)
    sound = jnp.isfinite(error + jnp.sum(moved.guess.x) + jnp.sum(y)) & (mu > 0)
    return choose(sound, moved, path._replace(status=jnp.int32(_STALLED)))


class _Findings(NamedTuple):
    """The best solution and the best certificates so far, with the certificates' defects."""

    best: Outcome
    proof: Proof
    defects: Proof


def _harvest(problem: Problem, path: _Path, found: _Findings, tol: jax.Array) -> _Findings:
    """Polish the iterate. A certificate is a solution of the problem with q and b set to zero."""
    diverging = path.diverging
    homogeneous = _hard_constraints(problem)._replace(P=problem.P, b=jnp.zeros_like(problem.b))
    target = jnp.where(diverging, jnp.inf, good_enough(tol))
    verdict, last = polish(choose(diverging, homogeneous, problem), path.guess, target)
    polished = Outcome(verdict.point, verdict.value, verdict.residual, found.best.status)
    best = choose(~diverging & (verdict.residual < found.best.residual), polished, found.best)

    def better(test: Callable[..., Pair], *candidates: jax.Array) -> Pair:
        cleaned, defects = jax.vmap(test, (None, 0))(problem, jnp.stack(candidates))
        return cleaned[jnp.argmin(defects)], jnp.min(defects)

    weights = better(certificates.infeasibility, found.proof.weights, path.guess.y, last.y)
    ray = better(certificates.unboundedness, found.proof.ray, path.guess.x, last.x)
    return _Findings(best, Proof(weights[0], ray[0]), Proof(weights[1], ray[1]))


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

    def stage(carry: tuple[_Path, _Findings, Log]) -> tuple[_Path, _Findings, Log]:
        path, before, log = carry
        path, log = iterate(lambda path: _advance(problem, model, path), path, observe, log, limit)
        found = _harvest(problem, path, before, tol)
        going = (path.status == _RIPE) & (log.iterations < limit)
        # What holds only to tol will do once further steps have had their chance to improve it.
        accurate = jnp.where(going & (before.best.residual > tol), good_enough(tol), tol)
        sound = jnp.where(going, certificates.convincing(tol), certificates.tolerable(tol))
        status = first_status(
            (found.best.residual <= accurate, Status.SOLVED),
            (found.defects.weights <= sound, Status.INFEASIBLE),
            (found.defects.ray <= sound, Status.UNBOUNDED),
            (~going, _STALLED),
        )
        path = path._replace(status=status, ripe_at=jnp.minimum(path.ripe_at, path.error / 100))
        return path, found._replace(best=found.best._replace(status=status)), log

    origin = Point(x, y, problem.equality)
    path = _Path(
        iterate=embedding.start(model),
        guess=origin if warm is None else scaling.to_scaled(warm),
        error=jnp.full_like(tol, 0.25),
        ripe_at=jnp.full_like(tol, epsilon(tol) ** 0.45),
        idle=jnp.int32(0),
        status=jnp.int32(RUNNING if warm is None else _RIPE),
    )
    found = _Findings(
        Outcome(origin, worst, worst, jnp.int32(RUNNING)), Proof(y, x), Proof(worst, worst)
    )
    path, (best, proof, _), log = while_loop(
        lambda carry: carry[1].best.status == RUNNING, stage, (path, found, log)
    )

    # Units that overflow have erased the objective.
    overflowed = (best.status == Status.SOLVED) & ~jnp.isfinite(best.value / scaling.cost)
    status = jnp.where((best.status == _STALLED) | overflowed, RUNNING, best.status)
    x, y, tight = path.guess
    y = jnp.where(tight, y, problem.nearest_limit(y))
    point, value, *_, residual = judge(problem, Point(x, y, problem.equality), Units())
    reached = Outcome(point._replace(tight=tight), value, residual, status)
    best = choose(status == Status.SOLVED, best, reached)
    outcome = Outcome(
        scaling.to_original(best.point), best.value / scaling.cost, best.residual, status
    )
    return outcome, Proof(proof.weights * scaling.row, proof.ray * scaling.column), log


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
        asked = choose(state.confirming, _hard_constraints(problem), problem)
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
            state.failures
            + jnp.where((outcome.status == RUNNING) | (has_ray & state.confirming), 1, 0),
            state.confirming | has_ray,
        )

    def running(state: _Attempts) -> jax.Array:
        allowed = (state.log.iterations < max_iter) | (max_iter == 0) & (state.failures == 0)
        return (state.outcome.status == RUNNING) & (state.failures < 2) & allowed

    return while_loop(running, attempt, _Attempts(*known, jnp.int32(0), jnp.bool(False)))[:3]


def _hard_constraints(problem: Problem) -> Problem:
    """The question of feasibility alone."""
    P, q = jax.tree.map(jnp.zeros_like, (problem.P, problem.q))
    b, upper = (jnp.where(problem.soft, 0, part) for part in (problem.b, problem.upper))
    return problem._replace(P=P, q=q, b=b, upper=upper)
