"""Least-norm solves with a Jacobian that is known by its products. None has a derivative."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import subjaxprs
from jax.tree_util import Partial

from convexa.core.batching import by_operator, one_by_one, where_needed
from convexa.core.closure import hoist
from convexa.core.control import vary_alike
from convexa.core.dense import (
    diagonal,
    dot,
    epsilon,
    inverse_cholesky,
    largest,
    lu_factor,
    lu_solve,
    noise,
    power_of_two,
    rescale,
    svd,
    unit_of,
)
from convexa.core.inputs import NO_BUDGET, default_tol
from convexa.core.loop import Log
from convexa.core.operators import operator
from convexa.core.status import Status
from convexa.linalg import lsmr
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
"""Units within this factor of each other are left as they are."""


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
    if len(b) > DENSE_AT_NEED:
        cheapest_first.append(_by_lsmr)
    else:
        cheapest_first += [_by_cholesky if symmetric else _by_lu, _by_svd]

    args = (make, jnp.where(needed, b, 0), tol)
    x = by_operator(cheapest_first[0], singly=False)(args)
    for attempt in cheapest_first[1:]:
        failed = needed & ~jnp.isfinite(largest(x)) & jnp.isfinite(largest(b))
        x = where_needed(failed, attempt, args, x)
    return jnp.where(needed, x, 0)


def solve_by_products(
    make: Partial, flipped: Partial, b: jax.Array, needed: jax.Array
) -> jax.Array:
    """`solve`, for a J that is not definite, and whose transpose has a quick product of its own."""
    if len(b) <= DENSE_AT_NEED:
        return solve(make, b, jnp.zeros((), b.dtype), needed, symmetric=False)
    return _by_both(make, flipped, jnp.where(needed, b, 0))


@one_by_one
def _by_both(make: Partial, flipped: Partial, b: jax.Array) -> jax.Array:
    limits = Limits.given(None, None, b.dtype)._replace(
        tol=jnp.asarray(lsmr.default_tol(b.dtype), b.dtype)
    )
    outcome, _ = lsmr.solve(
        lsmr.Lsmr(hoist(make(), b), hoist(flipped(), b)),
        b,
        None,
        limits,
        Log.silent(),
    )
    return jnp.where(outcome.status == Status.SOLVED.value, outcome.x, jnp.nan)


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


def _by_lu(system: System) -> jax.Array:
    make, b, _ = system
    J = materialise(make(), b)
    units = units_of(J)
    factors = lu_factor(rescale(units, J, units))
    # A probe that grows by 1/epsilon has met a null vector.
    x, probe = jax.vmap(lu_solve, (None, 0))(factors, jnp.stack([units * b, noise(1, b)[0]]))
    return jnp.where(largest(probe) * largest(factors[0]) < 1e-3 / epsilon(b), units * x, jnp.nan)


def _by_svd(system: System) -> jax.Array:
    """The rank is decided in balanced units, and the norm is the caller's."""
    make, b, _ = system
    J = materialise(make(), b)
    units = units_of(J)
    U, sigma, Vt = svd(rescale(units, J, units))
    null = sigma <= 8 * epsilon(b) * len(b) ** 0.5 * largest(sigma)

    def without_null(vectors: jax.Array, v: jax.Array) -> jax.Array:
        vectors = jnp.where(null[None, :], units[:, None] * vectors, 0)
        basis, sizes, _ = svd(vectors / unit_of(vectors, axis=0)[None, :])
        return v - dot(basis, jnp.where(sizes > epsilon(b) ** 0.5, dot(v, basis), 0))

    x = dot(jnp.where(null, 0, dot(units * without_null(U, b), U) / sigma), Vt)
    return jnp.where(jnp.isfinite(largest(J)), without_null(Vt.T, units * x), jnp.nan)
