"""Fit a linear SVM in its primal, by Newton's method on an augmented Lagrangian.

With rows z_i = y_i·(x_i, 1) and θ = (w, b), each stage minimises a function whose gradient is

    (w, 0) − Zᵀλ,    λ = clip(anchor + σ·(1 − Zθ), 0, C),

and then moves the anchor to λ and raises σ. No feature's scale slows Newton's method.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import choose, when, while_loop
from convexa.core.dense import (
    clamp,
    diagonal,
    dot,
    epsilon,
    inner,
    inverse_cholesky,
    largest,
    quotient,
    reciprocal,
)
from convexa.core.loop import Log, Snapshot, final_status, iterate
from convexa.core.status import Status, first_status
from convexa.models.dual import Fit, Task, noise_cap
from convexa.models.pairs import Point
from convexa.models.subsets import sum_over

_STEPS = 1000
_ROWS = 128
_GROWTH = 6


class _State(NamedTuple):
    """`trial` is λ before it is clipped. It is updated, not recomputed, which keeps its digits."""

    theta: jax.Array
    trial: jax.Array
    anchor: jax.Array
    sigma: jax.Array
    gradient: jax.Array
    residual: jax.Array
    status: jax.Array


def _weights_only(theta: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(theta), dtype=jnp.int32) < len(theta) - 1, theta, 0)


def _step_length(
    C: jax.Array,
    trial: jax.Array,
    rates: jax.Array,
    sigma: jax.Array,
    slope: jax.Array,
    bend: jax.Array,
) -> jax.Array:
    """The zero of the slope along a line, which is piecewise linear and rising."""
    start = clamp(trial, 0, C)

    def refine(carry: tuple) -> tuple:
        t, low, high, count, _ = carry
        moved = trial - t * sigma * rates
        here = slope + t * bend + inner(start - clamp(moved, 0, C), rates)
        curvature = bend + sigma * inner(jnp.where((moved > 0) & (moved < C), rates, 0), rates)
        low, high = jnp.where(here < 0, t, low), jnp.where(here < 0, high, t)
        newton, halfway = t - here / curvature, jnp.where(low > 0, jnp.sqrt(low * high), high / 8)
        guess = jnp.where((low < newton) & (newton < high), newton, jnp.minimum(halfway, 8 * t))
        done = jnp.abs(here) <= 0.01 * jnp.abs(slope)
        return (
            jnp.where(done, t, jnp.where(count < 60, guess, low)),
            low,
            high,
            count + 1,
            ~done & (count < 60),
        )

    one = jnp.ones_like(slope)
    return while_loop(
        lambda carry: carry[-1], refine, (one, 0 * one, one * jnp.inf, jnp.int32(0), slope < 0)
    )[0]


def _step(Z: jax.Array, sizes: jax.Array, task: Task, state: _State) -> _State:
    theta, trial, anchor, sigma, gradient, *_ = state
    eps, C, ones = epsilon(Z), task.C, jnp.ones_like(theta)

    def outer_products(chosen: jax.Array, live: jax.Array) -> jax.Array:
        rows = jnp.where(live[:, None], Z[chosen], 0)
        return dot(rows.T, rows)

    free = (trial > 0) & (trial < C)
    H = sigma * sum_over(free, min(_ROWS, len(Z)), outer_products, jnp.outer(0 * ones, ones))
    # With no free sample, nothing but the line search holds the bias.
    damping = jnp.where(
        diagonal(H) > 0, (8 + len(H) ** 0.5) * eps * diagonal(H), sigma * (1 - _weights_only(ones))
    )
    T = inverse_cholesky(H + jnp.diag(_weights_only(ones) + damping))
    move = -dot(T, dot(gradient, T))
    rates = dot(Z, move)
    t = _step_length(
        C, trial, rates, sigma, inner(gradient, move), inner(move, _weights_only(move))
    )
    theta, trial = theta + t * move, trial - t * sigma * rates
    weights, shortfall = clamp(trial, 0, C), (trial - anchor) / sigma
    gradient = _weights_only(theta) - dot(weights, Z)

    # The stage ends once a step moves the margins far less than they are still off.
    off = largest(weights - anchor) / sigma
    stride = jnp.maximum(t, 1) * jnp.max(
        jnp.abs(rates), where=free | ((trial > 0) & (trial < C)), initial=0
    )
    exact = jnp.all(free == ((trial > 0) & (trial < C))) & (jnp.abs(t - 1) < 0.02)
    ended = exact | (largest(t * rates) <= eps) | ((stride < off / 10) & (t > 0.3))
    state = state._replace(theta=theta, trial=trial, gradient=gradient)

    def next_stage() -> _State:
        steep = jnp.minimum(_GROWTH * sigma, jnp.maximum(largest(weights) * eps**-0.4, sigma / 100))
        moved = weights + steep * shortfall
        pull = _weights_only(theta) - dot(clamp(moved, 0, C), Z)
        new = state._replace(trial=moved, anchor=weights, sigma=steep, gradient=pull, residual=off)
        close = (off <= task.tol) | (largest(weights) * largest(sizes) * eps**0.5 > largest(theta))
        judged = when(close, lambda: _judged(Z, task, state, off), state)
        return choose(judged.status == state.status, new, judged)

    return when(ended, next_stage, state)


def _judged(Z: jax.Array, task: Task, state: _State, off: jax.Array) -> _State:
    """Test the conditions themselves, each beside its own terms."""
    theta, eps, weights = state.theta, epsilon(Z), clamp(state.trial, 0, task.C)
    terms, shortfall = dot(weights, jnp.abs(Z)), 1 - dot(Z, theta)
    wrong = jnp.where(shortfall > 0, weights < task.C, weights > 0)
    allowed = jnp.minimum(32 * eps * (1 + dot(jnp.abs(Z), jnp.abs(theta))), noise_cap(Z))
    rows = largest(jnp.where(wrong, shortfall, 0) * task.tol / jnp.maximum(task.tol, allowed))
    columns = largest(quotient(state.gradient, terms + jnp.abs(_weights_only(theta))))
    residual = jnp.maximum(
        jnp.maximum(rows, off), columns * task.tol / jnp.maximum(task.tol, 16 * eps)
    )
    hard = jnp.where(jnp.inf == task.C, weights, 0)
    balanced = jnp.all(jnp.abs(dot(hard, Z)) <= eps**0.8 * dot(hard, jnp.abs(Z))) & (
        largest(hard) > 0
    )
    status = first_status(
        (residual <= task.tol, Status.SOLVED), (balanced & (off > 0.01), Status.INFEASIBLE)
    )
    return state._replace(residual=residual, status=status)


def solve(Z: jax.Array, task: Task, log: Log) -> tuple[Fit, Log]:
    """Fit, without derivatives."""
    C, sizes = task.C, dot(quotient(jnp.sign(task.C), jnp.sum(jnp.sign(task.C))), Z * Z)
    sigma = jnp.minimum(largest(C), 100 * reciprocal(jnp.sum(_weights_only(sizes))))
    sigma, anchor, theta = jnp.where(sigma > 0, sigma, 1), task.start(), jnp.zeros_like(sizes)
    trial, worst = anchor + sigma, jnp.full_like(task.tol, jnp.inf)
    state = _State(theta, trial, anchor, sigma, -dot(clamp(trial, 0, C), Z), worst, task.fault)

    def observe(state: _State) -> Snapshot:
        value = task.value(inner(state.theta, _weights_only(state.theta)), 1 - dot(Z, state.theta))
        return Snapshot(value, state.residual, clamp(state.trial, 0, C))

    advance = functools.partial(_step, Z, sizes, task)
    state, log = iterate(advance, state, observe, log, jnp.minimum(task.max_iter, _STEPS))
    pull = task.y * (1 - dot(Z, _weights_only(state.theta)))
    point = Point(task.y * clamp(state.trial, 0, C), pull, *task.limits())
    return Fit(
        point, state.theta, state.residual, final_status(state.status, log, task.max_iter)
    ), log
