"""Least-norm solves with a Jacobian that is known by its products. None has a derivative."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import subjaxprs
from jax.tree_util import Partial

from convexa.core.batching import by_operator, where_needed
from convexa.core.control import vary_alike
from convexa.core.dense import (
    diagonal,
    dot,
    epsilon,
    inverse_cholesky,
    largest,
    noise,
    power_of_two,
    reciprocal,
    rescale,
    svd,
)
from convexa.core.inputs import NO_BUDGET, default_tol
from convexa.core.operators import operator
from convexa.linalg.definite import is_invertible
from convexa.linalg.least_squares import lstsq
from convexa.linalg.methods import ConjugateGradient
from convexa.linalg.rounds import Limits, rounding_cap
from convexa.linalg.system import identity, positive, solve_plainly

DENSE_FIRST = 32
"""Up to this order, forming the matrix costs less than iterating."""

DENSE_AT_NEED = 1024
"""Up to this order, the matrix is formed if iterating fails."""

_SCRATCH = 2**24
"""The entries that the products for one group of columns may fill."""

_ALIKE = 16
"""Units within this factor of each other are kept, so that "least norm" is the caller's."""


def materialise(times: Partial, like: jax.Array) -> jax.Array:
    """The square matrix with this product."""
    basis = vary_alike(jnp.eye(len(like), dtype=like.dtype), like, times)
    steps = jax.make_jaxpr(times)(basis[0]).jaxpr
    group = max(_SCRATCH // _widest(steps), 1)
    if group >= len(like):
        return jax.vmap(times, 1, 1)(basis)
    return lax.map(times, basis, batch_size=group).T


def _widest(jaxpr: Any) -> int:
    made = (math.prod(out.aval.shape) for step in jaxpr.eqns for out in step.outvars)
    return max([1, *made, *map(_widest, subjaxprs(jaxpr))])


def units_of(symmetric: jax.Array) -> jax.Array:
    """Powers of two that bring the diagonal near one, or one for all if its entries are alike."""
    scales = power_of_two(lax.rsqrt(positive(jnp.abs(diagonal(symmetric)))))
    return jnp.where(jnp.max(scales) <= _ALIKE * jnp.min(scales), jnp.min(scales), scales)


def solve(
    make: Partial, b: jax.Array, tol: jax.Array, needed: jax.Array, *, symmetric: bool
) -> jax.Array:
    """J⁺b, or NaN if the solve fails, where `make()` is the product with J. Zero unless needed."""
    cheapest_first: list[Any] = [_by_cg] * (symmetric and len(b) > DENSE_FIRST)
    if len(b) > (DENSE_AT_NEED if symmetric else DENSE_FIRST):
        cheapest_first.append(_by_lsmr)
        cheapest_first += [_by_svd] * (len(b) <= DENSE_AT_NEED)
    else:
        cheapest_first += [_by_cholesky, _by_balanced_svd] if symmetric else [_by_svd]

    args = (make, jnp.where(needed, b, 0), tol)
    x = by_operator(cheapest_first[0], singly=False)(args)
    for attempt in cheapest_first[1:]:
        failed = needed & ~jnp.isfinite(largest(x)) & jnp.isfinite(largest(b))
        x = where_needed(failed, attempt, args, x)
    return jnp.where(needed, x, 0)


System = tuple[Partial, jax.Array, jax.Array]


def _by_cholesky(system: System) -> jax.Array:
    make, b, _ = system
    J = materialise(make(), b)
    T = inverse_cholesky(J)
    return jnp.where(is_invertible(J, T), dot(T, dot(b, T)), jnp.nan)


def _by_cg(system: System) -> jax.Array:
    make, b, tol = system
    times, usual = make(), default_tol(b.dtype)
    tol = jnp.clip(tol, 4 * epsilon(b), usual)
    limits = Limits(tol, jnp.full_like(tol, rounding_cap(b.dtype)), jnp.int32(NO_BUDGET))
    x = solve_plainly(ConjugateGradient(times, Partial(identity)), None, b, limits)
    if len(b) > DENSE_AT_NEED:
        return x
    # A row in small units can be wholly wrong while the residual's norm is small.
    reached, scattered = jax.vmap(times)(jnp.stack([x, noise(1, x)[0] * x]))
    terms = jnp.abs(b) + jnp.abs(scattered)
    return jnp.where(jnp.all(jnp.abs(b - reached) <= 10 * usual**0.5 * terms), x, jnp.nan)


def _by_lsmr(system: System) -> jax.Array:
    make, b, _ = system
    return lstsq(operator(make(), shape=(len(b), len(b))), b).x


def _by_svd(system: System) -> jax.Array:
    make, b, _ = system
    return _pseudoinverse_times(materialise(make(), b), b)


def _by_balanced_svd(system: System) -> jax.Array:
    make, b, _ = system
    J = materialise(make(), b)
    units = units_of(J)
    return units * _pseudoinverse_times(rescale(units, J, units), units * b)


def _pseudoinverse_times(J: jax.Array, b: jax.Array) -> jax.Array:
    U, sigma, Vt = svd(J)
    counts = sigma > 8 * epsilon(b) * len(b) ** 0.5 * largest(sigma)
    x = dot(reciprocal(jnp.where(counts, sigma, 0), 0) * dot(b, U), Vt)
    return jnp.where(jnp.isfinite(largest(J)), x, jnp.nan)
