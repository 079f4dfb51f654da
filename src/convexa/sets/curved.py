"""The exponential and the power cone. Each projection is the root of one monotone function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from convexa.core import inputs
from convexa.core.control import repeat, vary_alike
from convexa.core.dense import epsilon, quotient, unit_of
from convexa.core.formula import formula, one_number, where_valid
from convexa.core.implicit import implicit_root
from convexa.core.inputs import Array


def _root(
    rising: Callable[[jax.Array, Any], jax.Array], low: jax.Array, high: jax.Array, data: Any
) -> jax.Array:
    """Where `rising(·, data)` crosses zero, by bisection, with its derivatives in the data."""
    low, high, fixed = lax.stop_gradient((low, high, data))

    def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        above = rising(middle, fixed) > 0
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    def inverse(root: jax.Array, data: Any, _: None) -> Callable[[jax.Array], jax.Array]:
        slope = jax.grad(rising)(root, data)
        return lambda v: v * quotient(jnp.ones_like(slope), slope)

    start = vary_alike((low, high), fixed)
    root = repeat(jnp.finfo(low.dtype).nmant + 12, halve, start)[1]
    return implicit_root(
        lambda root, data, _: rising(root, data), inverse, root, data, None, jnp.bool(True)
    )


def _exponential_balance(place: jax.Array, v: jax.Array) -> jax.Array:
    """Friberg's equation: v lies in the plane of the ray (ρ, 1, e^ρ) and its normal."""
    (x, y, z), rho = v, jnp.sinh(place)
    top = lax.stop_gradient(jnp.abs(rho))
    along, across = (rho - 1) * x + y, x - rho * y
    gap = along * jnp.exp(rho - top) - across * jnp.exp(-rho - top)
    return gap - z * (rho * (rho - 1) + 1) * jnp.exp(-top)


def onto_exponential(v: jax.Array) -> jax.Array:
    """`exponential`, for a finite v."""
    unit = unit_of(v)
    x, y, z = lax.stop_gradient(v / unit)
    inside = (y > 0) & (z > 0) & (x < y * jnp.log(z / y))
    polar = (x > 0) & (z < 0) & (y <= x * (1 + jnp.log(-z / x)))
    on_face = (x <= 0) & (y <= 0)
    easy = inside | polar | on_face
    hard = jnp.where(easy, jnp.array([1, 1, 1], v.dtype), v / unit)
    (x, y, _), far = lax.stop_gradient(hard), 1 / epsilon(v)
    low = jnp.clip(jnp.where(x > 0, 1 - y / x, -far), -far, far)
    high = jnp.clip(jnp.where(y > 0, x / y, far), -far, far)
    rho = jnp.sinh(_root(_exponential_balance, jnp.arcsinh(low), jnp.arcsinh(high), hard))
    top = lax.stop_gradient(jnp.maximum(rho, 0))
    ray = jnp.stack([rho * jnp.exp(-top), jnp.exp(-top), jnp.exp(rho - top)])
    nearest = unit * ray * (jnp.sum(hard * ray) / jnp.sum(ray * ray))
    face = jnp.where(jnp.append(jnp.array([True, False]), v[2] > 0), v, 0)
    return jnp.where(inside, v, jnp.where(polar, 0, jnp.where(on_face, face, nearest)))


def _lifted(place: jax.Array, data: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The first two entries of the point whose third is the share sigmoid(place) of v's."""
    v, weights = data
    push = weights * v[2] ** 2 * jax.nn.sigmoid(place) * jax.nn.sigmoid(-place)
    half = jnp.where(v[:2] < 0, -v[:2], v[:2]) / 2
    larger = half + jnp.sqrt(half**2 + push)
    return jnp.where(v[:2] < 0, push / larger, larger), jax.nn.sigmoid(place)


def _power_balance(place: jax.Array, data: tuple[jax.Array, jax.Array]) -> jax.Array:
    base, share = _lifted(place, data)
    return jnp.log(share * data[0][2]) - jnp.sum(data[1] * jnp.log(base))


def onto_power(v: jax.Array, alpha: jax.Array) -> jax.Array:
    """`power`, for a finite v."""
    unit, weights, eps = unit_of(v), jnp.stack([alpha, 1 - alpha]), epsilon(v)
    base, height = v[:2] / unit, jnp.abs(v[2]) / unit
    inside = jnp.all(base > 0) & (height < jnp.prod(base**weights))
    polar = jnp.all(base <= 0) & (height <= jnp.prod((-base / weights) ** weights))
    raised = jnp.append(base, jnp.where(height > eps, height, eps))
    data = (jnp.where(inside | polar, jnp.array([-1, 1, 1], v.dtype), raised), weights)
    far = jnp.full((), -2 * np.log(eps), v.dtype)
    base, share = _lifted(_root(_power_balance, -far, far, data), data)
    return jnp.where(inside, v, jnp.where(polar, 0, jnp.append(unit * base, share * v[2])))


@formula()
def exponential(x: Array) -> jax.Array:
    """The nearest point of the closure of {p : p[1]·exp(p[0] / p[1]) ≤ p[2], p[1] > 0}.

    >>> print(cx.project.exponential([1, 2, 0]))
    [0. 1. 1.]
    """
    inputs.require_shape("x", x, (3,), "as the cone has three dimensions")
    return where_valid(jnp.all(jnp.isfinite(x)), onto_exponential, x)


@formula()
def power(x: Array, alpha: Array) -> jax.Array:
    """The nearest point with p[0]^alpha·p[1]^(1 − alpha) ≥ |p[2]|, for 0 < alpha < 1.

    >>> print(cx.project.power([0, 0, 3], 0.5))
    [1. 1. 1.]
    """
    inputs.require_shape("x", x, (3,), "as the cone has three dimensions")
    one_number(alpha=alpha)
    return where_valid(jnp.all(jnp.isfinite(x)) & (alpha > 0) & (alpha < 1), onto_power, x, alpha)
