"""Follow a cone program's central path, and stop now and then to polish or to look for a proof."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import choose, while_loop
from convexa.core.dense import clamp, epsilon, inner, largest
from convexa.core.loop import Log, Snapshot, iterate
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs import embedding
from convexa.programs.conic import optimality
from convexa.programs.conic.complementarity import polish
from convexa.programs.conic.normal_equations import Factored
from convexa.programs.conic.optimality import Candidate, judge
from convexa.programs.conic.product import Cones, Scaled
from convexa.programs.elastic import ConicModel
from convexa.programs.embedding import Iterate
from convexa.programs.newton_system import Solve
from convexa.programs.optimality import good_enough
from convexa.programs.problem import Problem, Proof

_STEPS = 150
_PATIENCE = 6
"""Steps in a row that may fail to lower μ by a tenth."""

_FIRST_POLISH = 1e-3
_MOST_NOISE = 1e-2
_RIPE, _STALLED = Status.COMPLETED, Status.NOT_CONVERGED


def factor_in(scaled: Scaled, problem: Problem, mu: jax.Array) -> Factored:
    """The Newton system in this frame. Equalities are far stiffer than any row at this μ."""
    eps, C = epsilon(mu), scaled.cones.enter_rows(problem.C, scaled.scales, scaled.frames)
    give = clamp(1e-3 * mu, eps**0.75, 1e-3)
    return Factored.of(problem.P, C, scaled.give, eps**0.5 * jnp.minimum(mu, 1), give)


def _mu(problem: Problem, cones: Cones, point: Iterate) -> jax.Array:
    degree = (cones.orthant(problem).degree() + cones.degree).astype(point.s.dtype)
    return (inner(point.s, point.z) + point.tau * point.kappa) / (degree + 1)


def _step(
    problem: Problem, cones: Cones, point: Iterate, centre: jax.Array | None = None
) -> tuple[Iterate, jax.Array]:
    """The embedding's step, taken in the frame where s = z, and its length."""
    scaled = Scaled.at(cones, problem, point.s, point.z)
    system = factor_in(scaled, problem, _mu(problem, cones, point))
    solves = jnp.where(system.delicate, 3, jnp.where(jnp.any(problem.equality), 2, 1))

    def factor(_: jax.Array) -> Solve:
        return functools.partial(system.solve, solves)

    # Measured from the current x, no term is large in the frame, so none cancels another.
    here, z = point.x / point.tau, jnp.where(problem.equality, point.z, scaled.point)
    room = jnp.where(problem.live, problem.b - problem.C.times(here), 0)
    drift = problem.C.weighted_by(point.z) - system.C.weighted_by(z)
    q = problem.q + problem.curvature(here) + drift / point.tau
    products = (problem.curvature, system.C.times, system.C.weighted_by)
    model = ConicModel(q, scaled.enter(room), scaled, *products, factor)  # type: ignore[arg-type]
    step = embedding.step(model, point._replace(x=0 * here, s=scaled.point, z=z), centre)

    dx, _, dz, dtau, _ = step.direction
    ds = (step.left - 1) * (point.s - room * point.tau) + room * dtau - problem.C.times(dx)
    ds = jnp.where(problem.live & ~problem.equality, ds, 0)
    direction = step.direction._replace(x=dx + dtau * here, s=ds, z=scaled.leave(dz))
    return step._replace(direction=direction).taken_from(point), step.length


def candidate(
    problem: Problem, cones: Cones, point: Iterate, settled: jax.Array | bool = False
) -> Candidate:
    """The iterate as a point of the problem."""
    x, s, z = (part / point.tau for part in point[:3])
    return judge(problem, cones, x, s, z, inner(s, z), settled)


class _Path(NamedTuple):
    iterate: Iterate
    error: jax.Array  # About how far it is from a solution or, once τ is vanishing, from a proof.
    ripe_at: jax.Array
    idle: jax.Array
    status: jax.Array


def _advance(problem: Problem, cones: Cones, path: _Path) -> _Path:
    new, _ = _step(problem, cones, path.iterate)
    mu = _mu(problem, cones, new)
    gap = inner(new.s, new.z) / (new.tau * (new.tau + jnp.abs(inner(problem.q, new.x))))
    error = jnp.minimum(jnp.maximum(gap, mu / new.tau), new.tau / new.kappa)
    idle = jnp.where(mu < 0.9 * _mu(problem, cones, path.iterate), 0, path.idle + 1)
    stalled = (idle >= _PATIENCE) | (jnp.minimum(error, mu) < epsilon(mu) ** 2)
    status = first_status((stalled, _STALLED), (error <= path.ripe_at, _RIPE))
    sound = jnp.isfinite(error + jnp.sum(new.x)) & (mu > 0)
    moved = _Path(new, error, path.ripe_at, idle, status)
    return choose(sound, moved, path._replace(status=jnp.int32(_STALLED)))


def _has_settled(problem: Problem, cones: Cones, old: Iterate, new: Iterate) -> jax.Array:
    old_size, new_size = ((largest(each.x) + largest(each.z)) / each.tau for each in (old, new))
    return (new_size < 1.01 * old_size) & (_mu(problem, cones, new) < _mu(problem, cones, old) / 2)


class Findings(NamedTuple):
    """The best solution and proofs so far, with the proofs' defects. `RUNNING` is no verdict."""

    best: Candidate
    last: Candidate
    proof: Proof
    defects: Proof
    status: jax.Array


def _start(problem: Problem, cones: Cones, status: jax.Array) -> _Path:
    one = jnp.ones((), problem.q.dtype)
    first = Iterate(jnp.zeros_like(problem.q), *cones.centre(problem), one, one)
    return _Path(first, one, _FIRST_POLISH * one, jnp.int32(0), status)


def follow(
    problem: Problem,
    cones: Cones,
    warm: Candidate | None,
    show: Callable[[Candidate], Snapshot],
    tol: jax.Array,
    max_iter: jax.Array,
    log: Log,
) -> tuple[Findings, Log]:
    """Solve. A warm start is only polished: if that fails, the path is followed from its start."""
    limit, eps = jnp.minimum(max_iter, log.iterations + _STEPS), epsilon(tol)

    def stage(carry: tuple[_Path, jax.Array, Findings, Log]) -> tuple:
        path, polish_at, found, log = carry
        unmoved, before = path.status == _RIPE, path.iterate
        advance = functools.partial(_advance, problem, cones)
        path, log = iterate(
            advance, path, lambda path: show(candidate(problem, cones, path.iterate)), log, limit
        )
        point, spent = path.iterate, log.iterations >= max_iter
        going = (path.status == _RIPE) & (log.iterations < limit)
        here = candidate(problem, cones, point, _has_settled(problem, cones, before, point))
        best = choose((here.residual < found.best.residual) | spent, here, found.best)
        due = ((path.error <= polish_at) | (here.residual <= tol) | ~going) & (
            point.tau >= point.kappa
        )
        start = here if warm is None else choose(unmoved, warm, here)
        polished = polish(problem, cones, start, good_enough(tol), (due & ~spent) | unmoved)
        best = choose(
            (polished.residual <= tol) & (polished.residual < 100 * best.residual), polished, best
        )

        defects = Proof(
            optimality.infeasibility(problem, point.z),
            optimality.unboundedness(problem, point.x, point.s),
        )
        better = jax.tree.map(jnp.less, defects, found.defects)
        proof, defects = (
            jax.tree.map(jnp.where, better, *pair)
            for pair in ((Proof(point.z, point.x), found.proof), (defects, found.defects))
        )
        # A rough proof will do once further steps have had their chance to improve it.
        # A far-off solution looks like a proof too, until τ stops vanishing.
        sound = jnp.where(going | spent, eps / 16, eps**0.4)
        # Along a ray, P's rounding error ends by hiding κ.
        hidden = eps * inner(jnp.abs(point.x), problem.curvature_terms(point.x)) / point.tau
        sound = jnp.where(point.tau < eps**0.5 * (point.kappa + hidden), sound, -1)
        status = first_status(
            (best.residual <= tol, Status.SOLVED),
            (defects.weights <= sound, Status.INFEASIBLE),
            (defects.ray <= sound, Status.UNBOUNDED),
            (~going, _STALLED),
        )
        # Near the end any step may be the best, before rounding error takes over.
        ripe_at = jnp.minimum(path.ripe_at, path.error / jnp.where(path.error > 1e3 * tol, 10, 1))
        polish_at = jnp.where(due & ~unmoved, path.error / 10, polish_at)
        return (
            path._replace(status=status, ripe_at=ripe_at),
            polish_at,
            Findings(best, here, proof, defects, status),
            log,
        )

    path = _start(problem, cones, jnp.int32(RUNNING if warm is None else _RIPE))
    worst, (x, s, z, _, _) = jnp.full_like(tol, jnp.inf), path.iterate
    none = Candidate(x, s, z, worst)
    found = Findings(none, none, Proof(z, x), Proof(worst, worst), jnp.int32(RUNNING))
    *_, found, log = while_loop(
        lambda carry: carry[2].status == RUNNING, stage, (path, path.ripe_at, found, log)
    )
    return found._replace(status=jnp.where(found.status == _STALLED, RUNNING, found.status)), log


class _Centring(NamedTuple):
    iterate: Iterate
    residual: jax.Array
    status: jax.Array


def centre(
    problem: Problem,
    cones: Cones,
    mu: jax.Array,
    show: Callable[[Candidate], Snapshot],
    tol: jax.Array,
    max_iter: jax.Array,
    log: Log,
) -> tuple[Candidate, jax.Array, Log]:
    """The point of the path at mu, and whether it was found. If none is, steps stay long."""
    limit = jnp.minimum(max_iter, log.iterations + _STEPS)

    def observe(state: _Path | _Centring) -> Snapshot:
        return show(candidate(problem, cones, state.iterate))

    # Newton's method with τ fixed can jam far from feasibility, so the embedding goes first.
    path = _start(problem, cones, first_status((~(mu > 0), _STALLED)))
    path = path._replace(ripe_at=clamp(mu, _FIRST_POLISH / 10, 10 * _FIRST_POLISH))
    path, log = iterate(functools.partial(_advance, problem, cones), path, observe, log, limit)

    def step(old: _Centring) -> _Centring:
        new, length = _step(problem, cones, old.iterate, mu)
        orthant = cones.orthant(problem)
        slack = mu * cones.map(
            jnp.where(orthant.signed, 1 / new.z, 0),
            lambda cone, z: cone.partner(z),
            cones.groups,
            new.z,
        )
        # The slack that z asks for must meet the constraints, but for its own rounding error.
        noise = 8 * epsilon(mu) * cones.pooled(new.s) * cones.pooled(new.z) / mu
        noise = jnp.minimum(noise, _MOST_NOISE) * cones.pooled(jnp.abs(new.s))
        slack = clamp(new.s, slack - noise, slack + noise)
        residual = judge(problem, cones, new.x, slack, new.z, jnp.zeros_like(mu)).residual
        moved = jnp.abs(inner(new.s - old.iterate.s, new.z)) + jnp.abs(
            inner(new.s, new.z - old.iterate.z)
        )
        growth = largest(new.x - old.iterate.x) / (1 + largest(new.x))
        settled = (length == 1) & (moved < 0.1 * mu) & (growth < 0.1)
        accurate = (residual <= good_enough(tol)) | (jnp.maximum(residual, old.residual) <= tol)
        state = _Centring(new, residual, first_status((settled & accurate, Status.SOLVED)))
        return choose(
            jnp.isfinite(jnp.sum(new.x) + jnp.sum(slack)),
            state,
            old._replace(status=jnp.int32(_STALLED)),
        )

    point = path.iterate
    status = first_status((~(mu > 0) | (point.tau < point.kappa), _STALLED))
    point = jax.tree.map(lambda part: part / point.tau, point)._replace(kappa=jnp.zeros_like(mu))
    state, log = iterate(
        step, _Centring(point, jnp.full_like(tol, jnp.inf), status), observe, log, limit
    )
    return Candidate(*state.iterate[:3], state.residual), state.status == Status.SOLVED.value, log
