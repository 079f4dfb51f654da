"""The second-order cone, ‖s[1:]‖ ≤ s[0]."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.dense import quotient
from convexa.core.trees import STATIC, pytree
from convexa.sets.round import soc


def _is_first(v: jax.Array) -> jax.Array:
    return jnp.arange(len(v), dtype=jnp.int32) == 0


def _mirror(v: jax.Array) -> jax.Array:
    return jnp.where(_is_first(v), v, -v)


def _tail(v: jax.Array) -> jax.Array:
    return jnp.where(_is_first(v), 0, v)


def _turn(v: jax.Array) -> jax.Array:
    """The first two entries become their sum and their difference."""
    index = jnp.arange(len(v), dtype=jnp.int32)
    return jnp.where(index < 2, (v[0] + jnp.where(index == 0, v[1], -v[1])) * 0.5**0.5, v)


def _determinant(v: jax.Array) -> jax.Array:
    return jnp.sum(v * _mirror(v))


def _boost(w: jax.Array, v: jax.Array) -> jax.Array:
    """The hyperbolic rotation that takes (1, 0, …) to w, whose determinant is one."""
    overlap = jnp.sum(w * v)
    return jnp.where(_is_first(v), overlap, v + (overlap + v[0]) / (1 + w[0]) * w)


class _Frame(NamedTuple):
    """Nesterov and Todd's scaling, stretch·boost(w)."""

    point: jax.Array
    w: jax.Array
    stretch: jax.Array
    size: jax.Array  # The root of the point's determinant.
    degree: jax.Array

    def enter(self, s: jax.Array) -> jax.Array:
        return _boost(_mirror(self.w), s) / self.stretch

    def leave(self, z: jax.Array) -> jax.Array:
        return self.enter(z)

    def shift(self, ds: jax.Array, dz: jax.Array, mu: jax.Array) -> jax.Array:
        """point + point⁻¹ ∘ (ds ∘ dz − mu), in the cone's Jordan algebra."""
        point, first = self.point, _is_first(ds)
        excess = jnp.where(first, jnp.sum(ds * dz) - self.degree * mu, ds[0] * dz + dz[0] * ds)
        height = jnp.sum(_mirror(point) * excess) / self.size**2
        return point + jnp.where(first, height, (excess - height * point) / point[0])

    def rate(self, ds: jax.Array, dz: jax.Array) -> jax.Array:
        moves = jax.vmap(_boost, (None, 0))(_mirror(self.point) / self.size, jnp.stack([ds, dz]))
        return jnp.max(jnp.sqrt(jnp.sum(moves[:, 1:] ** 2, axis=1)) - moves[:, 0]) / self.size


class _Basis(NamedTuple):
    """A reflection takes v's two spectral directions to the first two axes."""

    z: jax.Array
    gains: jax.Array
    normal: jax.Array

    def _reflect(self, v: jax.Array) -> jax.Array:
        return v - jnp.sum(self.normal * v) * self.normal

    def enter(self, v: jax.Array) -> jax.Array:
        return _turn(self._reflect(v))

    def leave(self, v: jax.Array) -> jax.Array:
        return self._reflect(_turn(v))


@pytree
class SecondOrder:
    """The vectors of length k with ‖s[1:]‖ ≤ s[0]."""

    k: int = dataclasses.field(metadata=STATIC)

    degree: ClassVar[int] = 1

    @property
    def rows(self) -> int:
        return self.k

    def centre(self, like: jax.Array) -> jax.Array:
        return jnp.where(_is_first(like), self.degree**0.5, jnp.zeros_like(like))

    def sides(self, v: jax.Array) -> jax.Array:
        return _turn(v)

    def tilted(self, sizes: jax.Array, s: jax.Array) -> jax.Array:
        """A boost along the first axis, where a rotated cone has its two factors."""
        k, index = jnp.sqrt(sizes[0] / sizes[1]), jnp.arange(len(s), dtype=jnp.int32)
        plus, minus = (s[0] + s[1]) / k, (s[0] - s[1]) * k
        return jnp.where(
            (index < 2) & (k != 1), (plus + jnp.where(index == 0, minus, -minus)) / 2, s
        )

    pulled = tilted

    def frame(self, s: jax.Array, z: jax.Array) -> _Frame:
        s_size, z_size = jnp.sqrt(_determinant(s)), jnp.sqrt(_determinant(z))
        s, z = s / s_size, z / z_size
        gamma, size = jnp.sqrt((1 + jnp.sum(s * z)) / 2), jnp.sqrt(s_size * z_size)
        tail = ((gamma + z[0]) * s + (gamma + s[0]) * z) / (s[0] + z[0] + 2 * gamma)
        point, w = size * jnp.where(_is_first(s), gamma, tail), (s + _mirror(z)) / (2 * gamma)
        return _Frame(point, w, jnp.sqrt(s_size / z_size), size, jnp.full_like(size, self.degree))

    def basis(self, v: jax.Array) -> _Basis:
        index, width = jnp.arange(len(v), dtype=jnp.int32), jnp.sqrt(jnp.sum(_tail(v) ** 2))
        u = jnp.where(width > 0, _tail(v) / width, (index == 1).astype(v.dtype))
        sign = jnp.where(u[1] < 0, -1, 1).astype(v.dtype)
        normal = (u + jnp.where(index == 1, sign, 0)) * jax.lax.rsqrt(1 + jnp.abs(u[1]))
        high, low = v[0] + width, v[0] - width
        across = jnp.where(low > 0, 1, quotient(jnp.maximum(high, 0), 2 * width))
        along = jnp.where((index == 0) == (sign < 0), high > 0, low > 0).astype(v.dtype)
        z = jnp.where(low > 0, v, across * jnp.where(index == 0, width, v))
        return _Basis(z, jnp.where(index < 2, along, across), normal)

    def onto_dual(self, v: jax.Array) -> jax.Array:
        return soc(v)

    def partner(self, z: jax.Array) -> jax.Array:
        return self.degree * _mirror(z) / _determinant(z)


@pytree
class Paraboloid(SecondOrder):
    """The same cone, with the central path of the quadratic constraint that it stands for."""

    degree: ClassVar[int] = 2
