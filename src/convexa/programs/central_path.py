"""The point of the central path where slack × multiplier = mu in every inequality."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import choose
from convexa.core.dense import largest, power_of_two, reciprocal
from convexa.core.loop import Log, Snapshot, iterate
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs import embedding
from convexa.programs.elastic import conic_model
from convexa.programs.embedding import Iterate
from convexa.programs.optimality import Equations, rounding
from convexa.programs.problem import Outcome, Point, Problem
from convexa.programs.scaling import equilibrate

_STEPS = 100
_HEADROOM = 8


class _Centring(NamedTuple):
    iterate: Iterate
    residual: jax.Array
    status: jax.Array


def barrier_slack(problem: Problem, y: jax.Array, mu: jax.Array) -> jax.Array:
    """b − Cx on the central path, as a function of the multipliers."""
    signed, soft = problem.live & ~problem.equality & (y > 0), problem.soft & (y < problem.upper)
    room = jnp.where(soft, problem.upper, y + 1) - y
    return jnp.where(signed, mu / jnp.where(signed, y, 1), 0) - jnp.where(soft, mu / room, 0)


def solve(
    original: Problem, elastic: bool, mu: jax.Array, tol: jax.Array, max_iter: jax.Array, log: Log
) -> tuple[Outcome, Log]:
    """Newton's method with μ held at `mu`. The status is `SOLVED` or `RUNNING`.

    Where there is no such point, some x or y grows for ever while the residuals shrink beside it.
    So the last step must be small too.
    """
    scaling = equilibrate(original, forget_units=jnp.bool(True))
    # A large mu makes the multipliers large, so it sets the objective's unit.
    scaling = scaling._replace(cost=jnp.minimum(scaling.cost, power_of_two(1 / mu)))
    problem, mu = scaling.apply(original), mu * scaling.cost
    model = conic_model(problem, elastic)
    m, n = len(problem.b), len(problem.q)
    signed = model.cone.start(model.b)[0] > 0

    def outcome_at(state: _Centring) -> Outcome:
        x, y = state.iterate.x[:n], state.iterate.z[:m]
        value = problem.value(x, problem.curvature(x), problem.C.times(x) - problem.b)
        point = scaling.to_original(Point(x, y, problem.live))
        return Outcome(point, value / scaling.cost, state.residual, state.status)

    def observe(state: _Centring) -> Snapshot:
        point, value, residual, _ = outcome_at(state)
        return Snapshot(value, residual, point.x)

    def measure(new: Iterate) -> jax.Array:
        x, y, slack = new.x[:n], new.z[:m], new.s[:m]
        excess = (model.times(new.x) + new.s - model.b)[:m]
        gradient = model.curvature(new.x) + model.weighted_by(new.z) + model.q
        terms = problem.curvature_terms(x) + problem.C.column_terms(y)
        errors = [
            Equations(
                excess, problem.b, problem.C.row_terms(x) + slack, largest(x)
            ).relative_error(),
            Equations(gradient[:n], problem.q, terms, largest(terms)).relative_error(),
            largest(gradient[n:] * reciprocal(model.q[n:])),
            largest(jnp.where(signed, new.s * new.z / mu - 1, 0)),
        ]
        return jnp.max(jnp.stack(errors))

    def step(state: _Centring) -> _Centring:
        old = state.iterate
        newton = embedding.step(model, old, centre=mu)
        new = newton.taken_from(old)
        residual = measure(new)
        moved = largest(jnp.where(signed, new.z / old.z - 1, 0))
        settled = (newton.length == 1) & (moved < 0.1)
        accurate = (residual <= jnp.minimum(tol, rounding(tol))) | (
            jnp.maximum(residual, state.residual) <= tol
        )
        new_state = _Centring(new, residual, first_status((settled & accurate, Status.SOLVED)))
        return choose(
            jnp.isfinite(residual), new_state, state._replace(status=jnp.int32(Status.DIVERGED))
        )

    # With τ fixed, Newton's method jams at the boundary unless it starts well outside the answer.
    first, price = embedding.start(model), jnp.maximum(largest(model.q), 1)
    first = first._replace(s=_HEADROOM * first.s, z=_HEADROOM * price * first.z, kappa=0 * price)
    status = first_status((~(mu > 0), Status.DIVERGED))
    state = _Centring(first, jnp.full_like(tol, jnp.inf), status)
    state, log = iterate(step, state, observe, log, jnp.minimum(max_iter, _STEPS))
    status = jnp.where(state.status == Status.SOLVED, state.status, RUNNING)
    return outcome_at(state._replace(status=status)), log
