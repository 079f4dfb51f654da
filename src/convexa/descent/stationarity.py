"""The test behind `SOLVED`.

Near x the gradient g is Hx − b, so it is held to `tol`·‖Hx‖, as a linear system's residual is held
to `tol`·‖b‖. That owes nothing to the objective's scale or offset, or to the start. Each entry is
then held to its own terms, so that a variable in odd units cannot hide behind the others. And where
x is far larger than the features of f, as a date is, only rounding error is forgiven.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import where_needed
from convexa.core.control import repeat
from convexa.core.dense import epsilon, inner, largest, noise, norm, quotient, unit_of
from convexa.core.implicit import finite_part
from convexa.core.inputs import default_tol
from convexa.descent.problem import Problem
from convexa.descent.regions import Proximal

_OWN_TERMS = 100
"""How many times `tol` one entry may be of its own terms, which can be small by chance."""

_NEGLIGIBLE = 1e-3
"""The share of `tol` that is left to the entries that fail that test, while progress lasts."""

_NOISES = 8
"""A gradient within this many times its measured rounding error is all rounding error."""


class Verdict(NamedTuple):
    """The objective, its gradient, the relative error, and the step at which that was taken."""

    value: jax.Array
    gradient: jax.Array
    residual: jax.Array
    step: jax.Array


class _Balance(NamedTuple):
    x: jax.Array
    unbalanced: jax.Array
    terms: jax.Array
    step: jax.Array


def judge(
    problem: Problem,
    x: jax.Array,
    step: jax.Array,
    tol: jax.Array,
    stalled: jax.Array,
    excusable: jax.Array,
) -> Verdict:
    """Measure how far x is from stationary.

    If the method has `stalled`, the rounding error of the gradient is measured and forgiven, up to
    a small share of Hx or else up to `excusable`.
    """
    eps, region = epsilon(x), problem.region
    (value, g), along = jax.linearize(jax.value_and_grad(problem.value), x)
    movable = region.movable(x, g)
    Hx, scattered = (
        jnp.where(movable, finite_part(along(v)[1]), 0) for v in (x, noise(1, x)[0] * x)
    )
    scale = norm(Hx)
    if isinstance(region, Proximal):
        step = region.telling_step(x, g, Hx, tol, step)
        scale = norm(x) / step
    r = region.unbalanced(x, g, step)
    force = jnp.where(movable, jnp.abs(g - r), 0)
    terms = jnp.maximum(jnp.maximum(jnp.abs(Hx), jnp.abs(scattered)), force)
    size = norm(r)
    overall = jnp.where(size == 0, 0, size / scale)

    own = jnp.where(r == 0, 0, jnp.abs(r) / (_OWN_TERMS * terms))
    balance = _Balance(x, r, terms, step)
    measured = stalled & (jnp.maximum(overall, largest(own)) > tol)
    measured &= (overall <= eps**0.25) | (largest(r) <= excusable)
    promising = (overall <= tol) & (overall > eps)
    if isinstance(region, Proximal):
        hidden = where_needed(
            overall <= tol, _is_drowned, (region, x, g, Hx, tol), jnp.bool(False), together=True
        )
        overall = jnp.where(hidden, 1, overall)
        measured &= ~hidden
    bent = where_needed(
        promising, _bends, (problem, x, g, Hx, movable), jnp.bool(False), together=True
    )
    overall *= jnp.where(bent, jnp.maximum(tol / eps, 1), 1)
    measured |= stalled & bent
    rounding = _NOISES * where_needed(
        measured, _rounding_error, (problem, balance), jnp.zeros_like(x), together=True
    )
    overall = jnp.where(measured & (size <= norm(rounding)), jnp.minimum(overall, eps), overall)
    own = jnp.where(jnp.abs(r) <= rounding, 0, own)

    allowed = jnp.where(stalled, tol, _NEGLIGIBLE * tol)
    doubts = (problem, balance._replace(unbalanced=jnp.where(own > tol, r, 0)), allowed)
    doubted = (overall <= tol) & (largest(own) > tol)
    harmless = where_needed(doubted, _gain_nothing, doubts, jnp.bool(False), together=True)
    residual = jnp.where(harmless | (overall > tol), overall, jnp.maximum(overall, largest(own)))
    return Verdict(value, g, jnp.where(jnp.isfinite(value + size), residual, jnp.inf), step)


def _bends(args: tuple) -> jax.Array:
    """Whether a small share of x is enough to leave the quadratic model behind."""
    problem, x, g, Hx, movable = args
    share = 3 * default_tol(x.dtype) ** 0.5
    change = jnp.where(movable, problem.gradient(x + share * x) - g, 0)
    return ~(norm(change - share * Hx) <= share * norm(Hx) / 4 + 4 * epsilon(x) * norm(g))


def _is_drowned(args: tuple) -> jax.Array:
    """Whether a long step finds a gain that a huge, balanced entry of g hid from a short one."""
    region, x, g, Hx, tol = args
    weakest = jnp.min(jnp.abs(g), where=g != 0, initial=jnp.inf)
    pull = jnp.maximum(
        jnp.maximum(norm(Hx), weakest), 16 * epsilon(x) ** 2 / default_tol(x.dtype) * norm(g)
    )
    step = norm(x) / pull
    move = x - region.nearest(x - step * g, step)
    at_stake = inner(jnp.where(move != 0, jnp.abs(g), 0), jnp.abs(x))
    return (norm(move) > 10 * tol * norm(x)) & (norm(move) ** 2 > step * tol * at_stake)


def _gain_nothing(args: tuple[Problem, _Balance, jax.Array]) -> jax.Array:
    """Whether the slope along these entries turns before f has fallen by a share `allowed`².

    An entry whose solution is zero has no terms of its own, and this is how it passes.
    """
    problem, (x, r, terms, step), allowed = args
    direction = r / unit_of(r)
    energy = inner(jnp.abs(x), terms)
    length = jnp.minimum(allowed**2 * energy / inner(r, direction), allowed**0.5 * largest(x))
    beyond = x - length * direction
    return inner(problem.region.unbalanced(beyond, problem.gradient(beyond), step), direction) <= 0


def _rounding_error(args: tuple[Problem, _Balance]) -> jax.Array:
    """By how much the gradient misses what the Hessian predicts, over a few Newton-sized moves.

    Rounding error shows in every move. A kink shows in one, and a bend in the Hessians themselves.
    """
    problem, (x, r, _, _) = args

    def probe(k: jax.Array, carry: tuple) -> tuple:
        move, g_before, change_before, worst, second = carry
        place = x + jnp.maximum(k - 1, 0).astype(x.dtype) * move
        g, change = jax.jvp(problem.gradient, (place,), (move,))
        miss = jnp.abs(g - g_before - (change + change_before) / 2)
        miss = jnp.where(k > 1, finite_part(miss - 4 * jnp.abs(change - change_before)), 0)
        # The first trip only finds the length of the move that would cancel r.
        length = jnp.where(k == 0, quotient(inner(r, move), jnp.abs(inner(change, move))), 1)
        ranked = jnp.maximum(worst, miss), jnp.maximum(second, jnp.minimum(worst, miss))
        return length * move, g, change, *ranked

    zero = lax.full_like(x, 0)
    return repeat(8, probe, (-r / unit_of(r), zero, zero, zero, zero))[-1]
