"""Run a Krylov method in rounds, and judge each round by the true residual.

A method's own estimate of its residual is free, but drifts from the truth. So the estimate only
ends a round. The method then goes on where it was or, if it has drifted, starts again on the true
residual, which refines the answer down to the rounding error of the product.
"""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from convexa.core import inputs
from convexa.core.batching import by_operator, where_needed
from convexa.core.control import choose, while_loop
from convexa.core.dense import clamp, epsilon, largest, scaled
from convexa.core.inputs import NO_BUDGET
from convexa.core.loop import Log, Snapshot, final_status, iterate
from convexa.core.status import RUNNING, Status, first_status

_PAUSED = -2
_LONGEST_ROUND = 1000
_AIM = 0.8
"""A round aims a little under `tol`: the estimate is in another norm, and a second round costs."""

_DRIFT = 4
"""A true residual this many times the method's estimate is mostly rounding error."""

_DOUBT = 0.02
"""An x that rounding errors move by more than this share of itself is not determined."""


class Method(Protocol):
    """A way to reduce a residual. Its state has the correction `x`, a `size` and a `status`."""

    def start(self, residual: jax.Array) -> Any: ...

    def step(self, state: Any) -> Any: ...


class Check(NamedTuple):
    """The truth about an iterate. `error` must meet `tol`; `relative` is what the caller sees."""

    residual: jax.Array
    error: jax.Array
    relative: jax.Array
    value: jax.Array
    slope: jax.Array  # The error that the method's estimate tracks.


class System(Protocol):
    """A problem whose right side is of about unit size."""

    def check(self, x: jax.Array | None) -> Check:
        """Judge x, where `None` is zero."""

    def rounding_error(self, x: jax.Array, check: Check) -> jax.Array:
        """The error that stands if the residual is all rounding; infinity if x means nothing."""

    def least_aim(self) -> float:
        """The least share of the estimate that a later round aims to leave."""

    def is_malformed(self) -> jax.Array:
        """Whether the matrix is not what the method needs. Asked only when progress is slow."""


class Limits(NamedTuple):
    """When to stop. Rounding error is forgiven up to `cap`."""

    tol: jax.Array
    cap: jax.Array
    max_iter: jax.Array

    @classmethod
    def given(cls, tol: Any, max_iter: Any, dtype: Any) -> Limits:
        """From the caller's options. A `tol` that was asked for is met as it stands."""
        asked = inputs.tolerance(tol, dtype)
        cap = inputs.cast(rounding_cap(dtype), asked.dtype) if tol is None else asked
        return cls(asked, cap, inputs.budget(max_iter))

    def for_derivative(self) -> Limits:
        """A derivative's solve has no budget, and may meet more rounding than the first did."""
        cap = jnp.maximum(self.cap, rounding_cap(self.tol.dtype))
        return Limits(self.tol, cap, jnp.int32(NO_BUDGET))


def rounding_cap(dtype: Any) -> float:
    """The largest relative residual that may pass as rounding: 2e-2 in float32, 1e-4 in float64."""
    return float(jnp.finfo(dtype).eps) ** 0.25


def patience(x: jax.Array) -> int:
    """With no budget, a method is stopped after this many steps that do not halve its error."""
    return min(10_000 + 10 * len(x), NO_BUDGET - 1)


class Outcome(NamedTuple):
    """The last finite iterate and the verdict on it."""

    x: jax.Array
    value: jax.Array
    residual: jax.Array
    status: jax.Array


class _Round(NamedTuple):
    anchor: jax.Array  # Where the method last started.
    anchor_error: jax.Array
    state: Any
    goal: jax.Array
    record: jax.Array  # The error that is next to be halved,
    record_step: jax.Array  # and when it was set.
    outcome: Outcome
    log: Log


def solve(
    method: Method,
    system: System,
    init: jax.Array | None,
    limits: Limits,
    log: Log,
    unit: jax.Array,
) -> tuple[Outcome, Log]:
    """Solve a system whose right side was divided by `unit`. The rest is in the caller's units."""
    tol, cap, max_iter = limits
    anchor, first = _start(system, None if init is None else scaled(1 / unit, init))
    state = method.start(first.residual)
    anchor = jnp.zeros_like(state.x) if anchor is None else anchor
    eps = epsilon(tol)
    ceiling = state.size / eps

    def next_round(now: _Round) -> _Round:
        limit = jnp.minimum(max_iter, now.log.iterations + _LONGEST_ROUND)
        limit = jnp.where(unfinished(now), limit, 0)  # Under vmap, finished problems come here too.
        watched = now.log.history is not None or now.log.meter is not None
        view = (system, now.anchor, unit) if watched else None
        state, log = _run_round(method, now.state, (now.goal, ceiling), limit, now.log, view)
        x = now.anchor + state.x
        check = system.check(x)
        fresh = method.start(check.residual)
        drifted = fresh.size > _DRIFT * state.size
        stalled = drifted & (check.error > now.anchor_error / 2)
        rounding = system.rounding_error(x, check)
        forgiven = stalled & (rounding <= cap) & (largest(state.x) <= _DOUBT * largest(x))
        improved = check.error <= now.record / 2
        slow = (state.status == RUNNING) & ~improved & unfinished(now) & (log.iterations < max_iter)
        malformed = where_needed(slow, type(system).is_malformed, system, jnp.bool(False))
        weary = slow & (log.iterations - now.record_step > patience(x)) & (max_iter == NO_BUDGET)
        stuck = (log.iterations == now.log.iterations) & (log.iterations < max_iter) & ~drifted
        finite = jnp.isfinite(check.error + state.size)
        status = first_status(
            (~(tol > 0) | malformed | (~finite & (log.iterations <= 1)), Status.INVALID_INPUT),
            ((check.error <= tol) | forgiven, Status.SOLVED),
            (state.status >= 0, state.status),
            (~finite, Status.DIVERGED),
            (log.iterations >= max_iter, RUNNING),
            (stalled | weary | stuck, Status.NOT_CONVERGED),
        )
        shown = jnp.where(forgiven, jnp.minimum(check.relative, rounding), check.relative)
        outcome = Outcome(jnp.where(finite, x, now.outcome.x), check.value, shown, status)
        anchor, anchor_error, state = choose(
            drifted, (x, check.error, fresh), (now.anchor, now.anchor_error, state)
        )
        goal = state.size * clamp(_AIM**2 * tol / check.slope, system.least_aim(), 1.0)
        goal = jnp.where(state.status == _PAUSED, goal, jnp.where(drifted, goal, now.goal))
        record = choose(improved, (check.error, log.iterations), (now.record, now.record_step))
        return _Round(anchor, anchor_error, state, goal, *record, outcome, log)

    def unfinished(now: _Round) -> jax.Array:
        return (now.outcome.status == RUNNING) & (now.log.iterations < max_iter) | (
            now.outcome.status == _PAUSED
        )

    goal = state.size * clamp(_AIM * tol / first.error, eps, 1.0)
    unjudged = Outcome(anchor, first.value, first.relative, jnp.int32(_PAUSED))
    never = jnp.full_like(tol, jnp.inf)  # The first drift is no stall: one restart may mend it.
    start = _Round(anchor, never, state, goal, first.error, log.iterations, unjudged, log)
    *_, (x, value, residual, status), log = while_loop(unfinished, next_round, start)
    status = final_status(status, log, max_iter)
    return Outcome(scaled(unit, x), value * unit * unit, residual, status), log


@functools.partial(by_operator, singly=True)
def _run_round(
    method: Method,
    state: Any,
    sizes: tuple[jax.Array, jax.Array],
    limit: jax.Array,
    log: Log,
    view: Any,
) -> tuple[Any, Log]:
    """Step while the method's estimate is between the goal and the ceiling."""
    goal, ceiling = sizes

    def judged(state: Any) -> Any:
        status = first_status(
            (state.status >= 0, state.status),
            (~(state.size <= ceiling), Status.DIVERGED),
            (state.size <= goal, _PAUSED),
        )
        return state._replace(status=status)

    def observe(state: Any) -> Snapshot:
        system, anchor, unit = view
        check = system.check(anchor + state.x)
        return Snapshot(check.value * unit * unit, check.relative, scaled(unit, anchor + state.x))

    return iterate(lambda old: judged(method.step(old)), judged(state), observe, log, limit)


def _start(system: System, init: jax.Array | None) -> tuple[jax.Array | None, Check]:
    """Drop a warm start that is so far off that the answer would be lost in its rounding."""
    cold = system.check(None)
    if init is None:
        return None, cold
    warm = system.check(init)
    usable = largest(warm.residual) * epsilon(init) ** 0.5 <= largest(cold.residual)
    return choose(usable, (init, warm), (jnp.zeros_like(init), cold))
