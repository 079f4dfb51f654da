"""Kernels. Each is a pytree, so its parameters can be batched and differentiated.

`matrix(X, Z)` has the values between each row of X and each row of Z. `diagonal(X)` has those
between each row and itself, which are NaN if a parameter is out of range.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core.batching import in_any
from convexa.core.dense import dot, largest
from convexa.core.inputs import Array, default_tol
from convexa.core.slopes import with_slope
from convexa.core.trees import STATIC, pytree


@pytree
class Linear:
    """xᵀz."""

    def matrix(self, X: jax.Array, Z: jax.Array) -> jax.Array:
        return dot(X, Z.T)

    def diagonal(self, X: jax.Array) -> jax.Array:
        return jnp.sum(X * X, axis=1)


@pytree
class Polynomial:
    """(gamma·xᵀz + coef0)^degree, for a Python int `degree`, with gamma and coef0 at least zero."""

    degree: int = dataclasses.field(default=3, metadata=STATIC)
    gamma: Array = 1.0
    coef0: Array = 0.0

    def matrix(self, X: jax.Array, Z: jax.Array) -> jax.Array:
        return (self.gamma * dot(X, Z.T) + self.coef0) ** self.degree

    def diagonal(self, X: jax.Array) -> jax.Array:
        values = (self.gamma * jnp.sum(X * X, axis=1) + self.coef0) ** self.degree
        return jnp.where((self.gamma >= 0) & (self.coef0 >= 0), values, jnp.nan)


@pytree
class RBF:
    """exp(−gamma·‖x − z‖²). With one gamma per feature, exp(−Σ gamma_k·(x_k − z_k)²)."""

    gamma: Array

    def matrix(self, X: jax.Array, Z: jax.Array, dtype: Any = None) -> jax.Array:
        """With a `dtype`, the values are only as exact as that."""
        gamma, dtype = jnp.broadcast_to(self.gamma, X.shape[1:])[None, :], dtype or X.dtype
        of_x, of_z = (jnp.sum(gamma * rows * rows, axis=1) for rows in (X, Z))

        def expanded() -> jax.Array:
            left, right, a, b = (part.astype(dtype) for part in (2 * gamma * X, Z, of_x, of_z))
            return jnp.exp(dot(left, right.T) - a[:, None] - b[None, :])

        def exact() -> jax.Array:
            left, right, weights = lax.stop_gradient((X, Z, gamma))
            exponent = lax.map(lambda x: -jnp.sum(weights * (right - x[None]) ** 2, axis=1), left)
            return jnp.exp(with_slope(exponent, _twin(X, Z, gamma)).astype(dtype))

        # One product is far quicker, but the squares of points far from the origin cancel.
        noise = 2 * float(jnp.finfo(dtype).eps) * jnp.minimum(largest(of_x), largest(of_z))
        return lax.cond(in_any(lax.stop_gradient(noise) > default_tol(dtype)), exact, expanded)

    def diagonal(self, X: jax.Array) -> jax.Array:
        return jnp.where(
            jnp.all(self.gamma >= 0), 1 + 0 * jnp.sum(self.gamma) * jnp.sum(X, axis=1), jnp.nan
        )


def _twin(X: jax.Array, Z: jax.Array, gamma: jax.Array) -> jax.Array:
    """The exponent feature by feature, so that its derivative holds one matrix at a time."""

    @jax.checkpoint
    def add(total: jax.Array, feature: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        x, z, weight = feature
        return total - weight * (x[:, None] - z[None, :]) ** 2, None

    return lax.scan(add, 0 * gamma[0, 0] * jnp.outer(X[:, 0], Z[:, 0]), (X.T, Z.T, gamma[0]))[0]


@pytree
class Precomputed:
    """X holds the kernel's values: one row per sample, one column per training sample."""

    def diagonal(self, X: jax.Array) -> jax.Array:
        return jnp.diagonal(X) + 0 * jnp.sum(X, axis=1)


@pytree
class Pairwise:
    """A user's function of two samples."""

    function: Partial

    def matrix(self, X: jax.Array, Z: jax.Array) -> jax.Array:
        return jax.vmap(jax.vmap(self.function, (None, 0)), (0, None))(X, Z)

    def diagonal(self, X: jax.Array) -> jax.Array:
        return jax.vmap(self.function)(X, X)
