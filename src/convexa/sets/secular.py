"""A quadratic under one quadratic constraint: the search for its multiplier, and its derivative."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.control import while_loop
from convexa.core.dense import (
    dot,
    epsilon,
    inverse_cholesky,
    largest,
    norm,
    reciprocal,
)
from convexa.core.eigen import eigh
from convexa.linalg.system import positive

_MOST_STEPS = 200


class Basis(NamedTuple):
    """The Lagrangian's Hessian, which is diagonal in V, and the constraint's gradient there."""

    V: jax.Array
    curvatures: jax.Array
    normal: jax.Array
    tight: jax.Array


class Point(NamedTuple):
    """A solution, its multiplier, and what its derivative needs."""

    y: jax.Array
    multiplier: jax.Array
    basis: Basis


def secular(g: jax.Array, d: jax.Array, least: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least s ≥ least with ‖g/(d + s)‖ ≤ 1, and the steps taken.

    1/‖g/(d + s)‖ is concave and nearly straight, so Newton's method climbs to it from below.
    """

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        s, steps, _ = state
        per_gap = reciprocal(d + s, 0)
        squares = (g * per_gap) ** 2
        size = jnp.sqrt(jnp.sum(squares))
        rise = jnp.where(size > 1, (size - 1) * size**2 / jnp.sum(squares * per_gap), 0)
        return (
            s + rise,
            steps + 1,
            (size > 1 + 2 * epsilon(s)) & (s + rise > s) & (steps < _MOST_STEPS),
        )

    start: tuple[jax.Array, ...] = (
        jnp.maximum(least, jnp.max(jnp.abs(g) - d)),
        jnp.int32(0),
        jnp.bool(True),
    )
    s, steps, _ = while_loop(lambda state: state[-1], step, start)
    return s, steps


def invert_bordered(_: Any, __: Any, basis: Basis) -> Any:
    """Solve [[D, n], [nᵀ, 0]]. The flattest direction goes last, as D may be zero there."""
    V, curvatures, normal, tight = basis
    pivot = jnp.argmax(normal**2 / (curvatures + jnp.finfo(V.dtype).tiny ** 0.5))
    is_pivot = jnp.arange(len(V), dtype=pivot.dtype) == pivot
    others = jnp.where(is_pivot, 0, reciprocal(curvatures, 0))
    D, n, rest = curvatures[pivot], normal[pivot], jnp.sum(normal**2 * others)
    per_determinant = reciprocal(D * rest + n**2, 0)

    def solve(rhs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        f = dot(rhs[0], V)
        g = rhs[1] - jnp.sum(normal * f * others)
        multiplier = (n * f[pivot] - D * g) * per_determinant
        held = jnp.where(
            is_pivot,
            (rest * f[pivot] + n * g) * per_determinant,
            (f - normal * multiplier) * others,
        )
        move = jnp.where(tight, held, f * reciprocal(curvatures, 0))
        return dot(V, move), jnp.where(tight, multiplier, rhs[1])

    return solve


def diagonalise(P: jax.Array, q: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """P's eigenvalues and eigenvectors, q in that basis, and which eigenvalues are noise."""
    eigenvalues, V = eigh(P)
    # Against its own terms, so that a small entry of a diagonal matrix is not noise.
    terms = jnp.sum(jnp.abs(V) * dot(jnp.abs(P), jnp.abs(V)), axis=0)
    terms += 16 * len(P) * epsilon(P) * largest(eigenvalues)
    flat = jnp.abs(jnp.sum(V * dot(P, V), axis=0)) <= epsilon(P) * terms
    return jnp.where(flat, 0, eigenvalues), V, dot(q, V), flat


class _Bracket(NamedTuple):
    point: Point
    trial: jax.Array
    low: jax.Array
    high: jax.Array
    steps: jax.Array


def by_factoring(H: jax.Array, B: jax.Array, f: jax.Array) -> Point:
    """Solve (H + μB)y = f with yᵀBy ≤ 1 by Moré and Sorensen's steps, short of the hard case.

    Each costs a Cholesky factor, which unlike an eigenvector is accurate in any units.
    """

    def step(now: _Bracket) -> _Bracket:
        mu = now.trial
        T = inverse_cholesky(H + mu * B)
        y = dot(T, dot(f, T))
        normal, size = dot(dot(B, y), T), jnp.sqrt(jnp.abs(dot(y, dot(B, y))))
        newton = mu + (size - 1) * (size / norm(normal)) ** 2
        low, high = jnp.where(size <= 1, now.low, mu), jnp.where(size <= 1, mu, now.high)
        between = jnp.maximum(jnp.sqrt(low) * jnp.sqrt(high), high / 1024)
        guess = jnp.where(high < jnp.inf, between, jnp.maximum(16 * low, 1))
        trial = jnp.where((low < newton) & (newton < high), newton, guess)
        done = (
            (jnp.abs(size - 1) <= 4 * epsilon(f))
            | (newton == mu)
            | (low >= high * (1 - 2 * epsilon(f)))
        )
        point = Point(
            y / jnp.where(mu > 0, size, 1), mu, Basis(T, jnp.ones_like(f), normal, mu > 0)
        )
        return _Bracket(point, trial, low, high, jnp.where(done, _MOST_STEPS, now.steps + 1))

    zero = jnp.zeros_like(f[0])
    start = _Bracket(
        Point(f, zero, Basis(H, f, f, zero > 0)), zero, zero, zero + jnp.inf, jnp.int32(0)
    )
    return while_loop(lambda now: now.steps < _MOST_STEPS, step, start).point


def relative_error(residual: jax.Array, terms: jax.Array, hessian_diagonal: jax.Array) -> jax.Array:
    """A residual against its own terms, in the units that give the Hessian a unit diagonal."""
    units = lax.rsqrt(positive(hessian_diagonal))
    return norm(units * residual) * reciprocal(norm(units * terms))
