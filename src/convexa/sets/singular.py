"""Sets and penalties of a matrix's singular values: each shrinks or caps them at a threshold τ.

No singular vector is differentiated. Higher derivatives go through the cone projection of
[[−τI, X], [Xᵀ, −τI]], whose corner is half of the shrunk matrix.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import inputs
from convexa.core.dense import dot, epsilon, svd
from convexa.core.formula import formula, one_number, where_valid
from convexa.core.implicit import implicit_root
from convexa.core.inputs import Array
from convexa.core.slopes import with_rules
from convexa.sets.semidefinite import slow_psd
from convexa.sets.simplex import find_level


class _Change(NamedTuple):
    """U·diag(singular)·Vt becomes U·diag(new)·Vt. Those `above` τ are shrunk or capped."""

    U: jax.Array
    singular: jax.Array
    Vt: jax.Array
    new: jax.Array
    above: jax.Array


@formula()
def nuclear(X: Array, weight: Array = 1.0) -> jax.Array:
    """argmin ½‖P − X‖² + weight·‖P‖_*: each singular value σ becomes max(σ − weight, 0).

    >>> print(cx.prox.nuclear([[3, 0], [0, 1]], 2))
    [[1. 0.]
     [0. 0.]]
    """
    one_number(weight=weight)
    U, singular, Vt = _decompose(X)
    change = _Change(
        U, singular, Vt, jnp.maximum(singular - weight, 0), (singular > weight) | (weight == 0)
    )
    return where_valid(_is_valid(X, weight), functools.partial(_changed, change, True), X, weight)


@formula()
def spectral_ball(X: Array, radius: Array = 1.0) -> jax.Array:
    """The nearest matrix with no singular value above `radius`.

    >>> print(cx.project.spectral_ball([[3, 0], [0, 1]], 2))
    [[2. 0.]
     [0. 1.]]
    """
    one_number(radius=radius)
    U, singular, Vt = _decompose(X)
    change = _Change(U, singular, Vt, jnp.minimum(singular, radius), singular >= radius)
    return where_valid(_is_valid(X, radius), functools.partial(_changed, change, False), X, radius)


@formula()
def nuclear_ball(X: Array, radius: Array = 1.0) -> jax.Array:
    """The nearest matrix whose singular values add up to at most `radius`.

    >>> print(cx.project.nuclear_ball([[3, 0], [0, 2]], 3))
    [[2. 0.]
     [0. 1.]]
    """
    one_number(radius=radius)
    U, singular, Vt = _decompose(X)
    level = find_level(singular, radius, 0.0)
    new = jnp.maximum(singular - level.top - level.threshold, 0)
    change = _Change(U, singular, Vt, new, (new > 0) | (singular == level.top))

    def project(X: jax.Array, radius: jax.Array) -> jax.Array:
        tau = level.top + level.threshold
        data = (X, jnp.where(level.reached, radius, 0))
        tau = with_rules(tau, _threshold_slope, _threshold_twin, data, (change, tau))
        return jnp.where(level.reached, _changed(change, True, X, tau), X)

    return where_valid(_is_valid(X, radius), project, X, radius)


def _decompose(X: jax.Array) -> Any:
    inputs.require_matrix("X", X.shape)
    if not X.size:
        raise ValueError(f"X is empty: it has shape {X.shape}")
    return svd(lax.stop_gradient(X))


def _is_valid(X: jax.Array, size: jax.Array) -> jax.Array:
    return jnp.all(jnp.isfinite(X)) & (size >= 0)


def _changed(change: _Change, shrink: bool, X: jax.Array, tau: jax.Array) -> jax.Array:
    def twin(data: tuple[jax.Array, jax.Array], change: _Change) -> jax.Array:
        shrunk = 2 * _dilated(*data)[: len(X), len(X) :]
        # With τ = 0 nothing changes, but the cone would see a kink in a zero singular value.
        deficient = change.singular[-1] <= 8 * epsilon(X) * change.singular[0]
        shrunk = jnp.where((data[1] == 0) & deficient, data[0], shrunk)
        return shrunk if shrink else data[0] - shrunk

    tau = jnp.where(tau < jnp.inf, tau, 2 * change.singular[0] + 1)
    value = dot(change.U * change.new[None, :], change.Vt)
    return with_rules(value, functools.partial(_first_order, shrink), twin, (X, tau), change)


def _first_order(shrink: bool, tangent: tuple[jax.Array, jax.Array], change: _Change) -> jax.Array:
    """Divided differences of the change, for the symmetric, the skew and the outside parts."""
    (dX, dtau), (U, singular, Vt, new, above) = tangent, change
    slope = (above if shrink else ~above).astype(dX.dtype)

    def ratio(rise: jax.Array, run: jax.Array, use_slope: jax.Array) -> jax.Array:
        return jnp.where(use_slope, slope[:, None], rise / jnp.where(use_slope, 1, run))

    gaps, sums = singular[:, None] - singular[None, :], singular[:, None] + singular[None, :]
    symmetric = ratio(new[:, None] - new[None, :], gaps, above[:, None] == above[None, :])
    skew = ratio(new[:, None] + new[None, :], sums, sums == 0)
    outside = ratio(new[:, None], singular[:, None], singular[:, None] == 0)[:, 0]

    tall = len(U) >= Vt.shape[1]
    left, right, dX = (U, Vt, dX) if tall else (Vt.T, U.T, dX.T)
    turned = dot(dX, right.T)
    E = dot(left.T, turned)
    core = (symmetric * (E + E.T) + skew * (E - E.T)) / 2 - E * outside[None, :]
    core += jnp.diag(above.astype(dX.dtype)) * (-dtau if shrink else dtau)
    moved = dot(dot(left, core) + turned * outside[None, :], right)
    return moved if tall else moved.T


def _dilated(X: jax.Array, tau: jax.Array) -> jax.Array:
    m, n = X.shape
    corner = jnp.pad(X, ((0, n), (m, 0)))
    return slow_psd(corner + corner.T - tau * jnp.eye(m + n, dtype=X.dtype))


def _threshold_slope(tangent: tuple[jax.Array, jax.Array], context: Any) -> jax.Array:
    (dX, dradius), change = tangent, context[0]
    above = change.above.astype(dX.dtype)
    return (jnp.sum(dot(change.U * above[None, :], change.Vt) * dX) - dradius) / jnp.sum(above)


def _threshold_twin(data: tuple[jax.Array, jax.Array], context: Any) -> jax.Array:
    """The shrunk singular values add up to the radius."""
    change, tau = context
    return implicit_root(
        lambda tau, data, _: data[1] - jnp.trace(_dilated(data[0], tau)),
        lambda _, __, count: lambda excess: excess / count,
        tau,
        data,
        jnp.sum(change.above.astype(tau.dtype)),
        jnp.bool(True),
    )
