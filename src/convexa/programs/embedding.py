"""Mehrotra's predictor-corrector step on the homogeneous embedding of a conic program.

    Px + Cᵀz + qτ = 0,    Cx + s = bτ,    κ + qᵀx + bᵀz + xᵀPx/τ = 0,    s ∘ z = μ = τκ

As μ → 0, either (x, z)/τ tends to a solution, or τ → 0 and x or z proves that there is none. The
form that keeps P is Goulart and Chen's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import repeat
from convexa.core.dense import dot
from convexa.programs.elastic import ConicModel


class Iterate(NamedTuple):
    """A point of the embedding, or a direction in it."""

    x: jax.Array
    s: jax.Array
    z: jax.Array
    tau: jax.Array
    kappa: jax.Array


def start(model: ConicModel) -> Iterate:
    """A point on the central path at μ = 1."""
    one = jnp.ones((), model.q.dtype)
    return Iterate(jnp.zeros_like(model.q), *model.cone.start(model.b), one, one)


def complementarity(model: ConicModel, point: Iterate) -> jax.Array:
    """μ."""
    degree = model.cone.degree().astype(point.s.dtype)
    return (dot(point.s, point.z) + point.tau * point.kappa) / (degree + 1)


class Step(NamedTuple):
    """A direction and how far to follow it.

    `vanishing` marks the slacks that tend to zero. A full step leaves the share `left` of each
    residual.
    """

    direction: Iterate
    length: jax.Array
    vanishing: jax.Array
    left: jax.Array

    def taken_from(self, point: Iterate) -> Iterate:
        """The next point."""
        return jax.tree.map(lambda old, move: old + self.length * move, point, self.direction)


def step(model: ConicModel, point: Iterate, centre: jax.Array | None = None) -> Step:
    """Predict and correct. With `centre`, τ stays fixed and μ stops at that value."""
    q, b, cone = model.q, model.b, model.cone
    x, s, z, tau, kappa = point
    Px, mu = model.curvature(x), complementarity(model, point)
    r_x = Px + model.weighted_by(z) + q * tau
    r_z = model.times(x) + s - b * tau
    r_tau = kappa + dot(q, x) + dot(b, z) + dot(x, Px) / tau
    slope = q + 2 * Px / tau
    solve = model.factor(cone.softness(s, z))
    # Close to the centre, bold steps and the second-order term can go round in circles.
    bold = True if centre is None else mu > 10 * centre
    to_boundary = jnp.where(bold, 0.99, 0.9)
    if centre is None:
        x_tau, z_tau = solve(-q, b)
        resistance = kappa / tau + dot(x, Px) / tau**2 - dot(slope, x_tau) - dot(b, z_tau)

    def aim(corrector: jax.Array, before: Step) -> Step:
        guess, reach = before.direction, before.length
        sigma = (1 - reach) ** 3
        if centre is None:
            shift = cone.shift(s, z, guess.s, guess.z, sigma * mu)
            dx, dz = solve((sigma - 1) * r_x, (sigma - 1) * r_z + shift)
            kappa_shift = kappa + (guess.tau * guess.kappa - sigma * mu) / tau
            dtau = ((1 - sigma) * r_tau - kappa_shift + dot(slope, dx) + dot(b, dz)) / resistance
            dx, dz, dkappa = dx + dtau * x_tau, dz + dtau * z_tau, -kappa_shift - kappa / tau * dtau
        else:
            trust = jnp.where(bold, reach, 0)
            target = jnp.maximum(sigma * mu, centre)
            shift = cone.shift(s, z, trust * guess.s, trust * guess.z, target)
            dx, dz = solve(-r_x, shift - r_z)
            dtau = dkappa = jnp.zeros_like(tau)
        ds = cone.slack_step(s, z, shift, dz)
        rate = jnp.maximum(-dtau / tau, jnp.where(dkappa < 0, -dkappa / kappa, 0))
        longest = jnp.minimum(cone.longest_step(s, z, ds, dz), 1 / jnp.abs(jnp.maximum(rate, 0)))
        length = jnp.minimum(1, jnp.where(corrector > 0, to_boundary * longest, longest))
        # Tapia's indicator: of slack and multiplier, the predictor shrinks the doomed one faster.
        vanishing = jnp.where(corrector > 0, before.vanishing, ds * z <= dz * s)
        return Step(
            Iterate(dx, ds, dz, dtau, dkappa),
            length,
            vanishing,
            sigma if centre is None else 0 * sigma,
        )

    # The predictor is the corrector to a full step of size zero, so one piece of code serves both.
    return repeat(2, aim, Step(jax.tree.map(jnp.zeros_like, point), jnp.ones_like(tau), s < 0, tau))
