"""Differentiable solves with a positive definite A, given T = `inverse_cholesky(A)`."""

import functools

import jax
import jax.numpy as jnp

from convexa.core.dense import diagonal, dot, epsilon
from convexa.core.implicit import implicit_root


def is_invertible(A: jax.Array, T: jax.Array) -> jax.Array:
    """Whether A is definite by more than rounding error, in any units."""
    return jnp.all(jnp.sum(T * T, axis=1) * diagonal(A) < 1 / (8 * epsilon(A)))


def solve_definite(A: jax.Array, T: jax.Array, b: jax.Array, found: jax.Array) -> jax.Array:
    """A⁻¹b where found, and otherwise zero."""

    def solve(T: jax.Array, v: jax.Array) -> jax.Array:
        return dot(T, dot(v, T))

    return implicit_root(
        lambda x, data, _: dot(data[0], x) - data[1],
        lambda _, __, T: functools.partial(solve, T),
        jnp.where(found, solve(T, b), 0),
        (A, b),
        T,
        found,
    )


def invert_definite(A: jax.Array, T: jax.Array, found: jax.Array) -> jax.Array:
    """A⁻¹ where found, and otherwise zero."""
    return implicit_root(
        lambda X, A, _: dot(A, X) - jnp.eye(len(A), dtype=A.dtype),
        lambda X, *_: functools.partial(dot, X),
        jnp.where(found, dot(T, T.T), 0),
        A,
        None,
        found,
    )
