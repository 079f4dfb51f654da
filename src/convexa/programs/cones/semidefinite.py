"""The positive semidefinite cone. Inside the engine a block is all k² entries of its matrix."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.dense import diagonal, dot, inverse_cholesky
from convexa.core.eigen import eigh, least_eigenvalue_bound
from convexa.core.trees import STATIC, pytree
from convexa.linalg.definite import invert_definite
from convexa.sets.semidefinite import gains_of, positive_part, psd


def _matrix(v: jax.Array) -> jax.Array:
    return v.reshape(math.isqrt(len(v)), -1)


def _congruence(T: jax.Array, v: jax.Array) -> jax.Array:
    """TᵀVT. Fused with their readers, small products are computed again for each."""
    half = lax.optimization_barrier(dot(_matrix(v), T))
    return lax.optimization_barrier(dot(T.T, half)).ravel()


def _symmetric(v: jax.Array) -> jax.Array:
    return (_matrix(v) + _matrix(v).T).ravel() / 2


class _Frame(NamedTuple):
    """Nesterov and Todd's scaling: TᵀST = T⁻¹ZT⁻ᵀ = diag(values)."""

    values: jax.Array
    T: jax.Array

    @property
    def point(self) -> jax.Array:
        return jnp.diag(self.values).ravel()

    def enter(self, s: jax.Array) -> jax.Array:
        return _congruence(self.T, s)

    def leave(self, z: jax.Array) -> jax.Array:
        return _symmetric(_congruence(self.T.T, z))

    def shift(self, ds: jax.Array, dz: jax.Array, mu: jax.Array) -> jax.Array:
        values, product = self.values, dot(_matrix(ds), _matrix(dz))
        second_order = (product + product.T) / (values[:, None] + values[None, :])
        return (jnp.diag(values - mu / values) + second_order).ravel()

    def rate(self, ds: jax.Array, dz: jax.Array) -> jax.Array:
        units = jnp.outer(lax.rsqrt(self.values), lax.rsqrt(self.values))
        moves = jnp.stack([units * _matrix(ds), units * _matrix(dz)])
        return -jnp.min(jax.vmap(least_eigenvalue_bound)(moves))


class _Basis(NamedTuple):
    z: jax.Array
    gains: jax.Array
    V: jax.Array

    def enter(self, v: jax.Array) -> jax.Array:
        return _congruence(self.V, v)

    def leave(self, v: jax.Array) -> jax.Array:
        return _symmetric(_congruence(self.V.T, v))


@pytree
class PSD:
    """Symmetric matrices of order k with no negative eigenvalue.

    In `conic`, a block is the upper triangle by columns, with off-diagonal entries times √2.
    """

    k: int = dataclasses.field(metadata=STATIC)

    @property
    def rows(self) -> int:
        return self.k**2

    @property
    def degree(self) -> int:
        return self.k

    def centre(self, like: jax.Array) -> jax.Array:
        return jnp.eye(self.k, dtype=like.dtype).ravel()

    def sides(self, v: jax.Array) -> jax.Array:
        return v

    def tilted(self, sizes: jax.Array, s: jax.Array) -> jax.Array:
        scales = lax.rsqrt(diagonal(_matrix(sizes)))
        return jnp.outer(scales, scales).ravel() * s

    pulled = tilted

    def frame(self, s: jax.Array, z: jax.Array) -> _Frame:
        of_s, of_z = jax.vmap(inverse_cholesky)(jnp.stack([_matrix(s), _matrix(z)]))
        both = dot(of_z.T, of_s)
        inverse_squares, V = eigh(dot(both.T, both))
        values = lax.rsqrt(inverse_squares)
        return _Frame(values, dot(of_s, V) * jnp.sqrt(values)[None, :])

    def basis(self, v: jax.Array) -> _Basis:
        values, V = eigh(_matrix(v))
        return _Basis(_symmetric(positive_part((values, V)).ravel()), gains_of(values).ravel(), V)

    def onto_dual(self, v: jax.Array) -> jax.Array:
        return psd(_matrix(v)).ravel()

    def partner(self, z: jax.Array) -> jax.Array:
        Z = _matrix(z)
        return invert_definite(Z, inverse_cholesky(lax.stop_gradient(Z)), jnp.bool(True)).ravel()
