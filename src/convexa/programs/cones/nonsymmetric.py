"""What the cones that are not their own duals share: Dahl and Andersen's steps."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.control import repeat, vary_alike
from convexa.core.dense import dot, epsilon
from convexa.core.eigen import eigh

_CAUTION = 0.9
"""These barriers bear a close approach to the boundary less well than the symmetric ones."""


class Nonsymmetric:
    """A subclass gives the cone's barrier F, and the projection on the cone."""

    rows: ClassVar[int] = 3
    degree: ClassVar[int] = 3

    def barrier(self, s: jax.Array) -> jax.Array:
        """F(s), which is not finite outside the cone."""
        raise NotImplementedError

    def hessian_root(self, s: jax.Array) -> jax.Array:
        """Five rows B with BᵀB = ∇²F(s). The Hessian itself is too ill-conditioned to factor."""
        raise NotImplementedError

    def dual_margin(self, z: jax.Array) -> jax.Array:
        """Positive exactly inside the dual cone."""
        raise NotImplementedError

    def partner(self, z: jax.Array) -> jax.Array:
        """The s with −∇F(s) = z."""
        raise NotImplementedError

    def project(self, v: jax.Array) -> jax.Array:
        """The nearest point of the cone."""
        raise NotImplementedError

    def sides(self, v: jax.Array) -> jax.Array:
        return v

    def onto_dual(self, v: jax.Array) -> jax.Array:
        return v + self.project(-v)

    def frame(self, s: jax.Array, z: jax.Array) -> _Frame:
        """A scaling RᵀR that takes s to z and, away from the central path, partner to partner."""
        gap, B = jnp.sum(s * z), self.hessian_root(s)
        mu, s_shadow, z_shadow = gap / 3, self.partner(z), -jax.grad(self.barrier)(s)
        ds, dz, root_inverse = s - mu * s_shadow, z - mu * z_shadow, _triangle(B)[1]
        axis, apart = jnp.cross(s, ds), jnp.sum(ds * dz)
        axis *= jnp.sqrt(mu / jnp.sum(dot(axis, root_inverse) ** 2))
        two_secants = jnp.pad(jnp.stack([dz / jnp.sqrt(apart), axis]), ((0, 3), (0, 0)))
        one_secant = jnp.sqrt(mu) * (B - jnp.outer(dot(B, s), z_shadow) / 3)
        usable = (apart > epsilon(s) ** (1 / 3) * gap) & jnp.all(jnp.isfinite(two_secants))
        rest = jnp.where(usable, two_secants, one_secant)
        R, inverse = _triangle(jnp.concatenate([z[None] / jnp.sqrt(gap), rest]))
        return _Frame(dot(R, s), self, s, z, z_shadow, R, inverse, root_inverse)

    def basis(self, v: jax.Array) -> _Basis:
        z, along = jax.linearize(self.onto_dual, v)
        gains, V = eigh(jax.vmap(along)(vary_alike(jnp.eye(3, dtype=v.dtype), v)))
        noise = 16 * epsilon(v)
        return _Basis(z, jnp.where(gains < noise, 0, jnp.where(gains > 1 - noise, 1, gains)), V)


def _triangle(B: jax.Array) -> tuple[jax.Array, jax.Array]:
    """R and R⁻¹ with RᵀR = BᵀB, by Gram and Schmidt's method."""
    index, inverse, rows = jnp.arange(3, dtype=jnp.int32), jnp.eye(3, dtype=B.dtype), []
    for k in range(3):
        size = jnp.sqrt(jnp.sum(B[:, k] ** 2))
        unit, column = B[:, k] / size, inverse[:, k] / size
        rows.append(jnp.where(index < k, 0, jnp.sum(unit[:, None] * B, axis=0)))
        B = B - jnp.outer(unit, rows[k])
        inverse = jnp.where(
            index[None, :] == k, column[:, None], inverse - jnp.outer(column, rows[k])
        )
        B, inverse = jax.lax.optimization_barrier((B, inverse))
    return jnp.stack(rows), inverse


class _Frame(NamedTuple):
    point: jax.Array
    cone: Nonsymmetric
    s: jax.Array
    z: jax.Array
    z_shadow: jax.Array
    R: jax.Array
    inverse: jax.Array
    root_inverse: jax.Array  # T with TTᵀ = ∇²F(s)⁻¹.

    def enter(self, s: jax.Array) -> jax.Array:
        return dot(self.R, s)

    def leave(self, z: jax.Array) -> jax.Array:
        return dot(z, self.R)

    def shift(self, ds: jax.Array, dz: jax.Array, mu: jax.Array) -> jax.Array:
        ds, dz = dot(self.inverse, ds), self.leave(dz)

        def bent(s: jax.Array) -> jax.Array:
            return jax.jvp(jax.grad(self.cone.barrier), (s,), (ds,))[1]

        third = jax.jvp(bent, (self.s,), (dot(self.root_inverse, dot(dz, self.root_inverse)),))[1]
        return self.point - dot(mu * self.z_shadow + third / 2, self.inverse)

    def rate(self, ds: jax.Array, dz: jax.Array) -> jax.Array:
        ds, dz = dot(self.inverse, ds), self.leave(dz)

        def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            t = jnp.sqrt(ends[0] * ends[1])
            inside = jnp.isfinite(self.cone.barrier(self.s + t * ds))
            inside &= self.cone.dual_margin(self.z + t * dz) > 0
            return jnp.where(inside, t, ends[0]), jnp.where(inside, ends[1], t)

        zero = jnp.zeros_like(ds[0])
        return 1 / (_CAUTION * repeat(10, halve, vary_alike((zero + 1e-8, zero + 2), ds))[0])


class _Basis(NamedTuple):
    z: jax.Array
    gains: jax.Array
    V: jax.Array

    def enter(self, v: jax.Array) -> jax.Array:
        return dot(v, self.V)

    def leave(self, v: jax.Array) -> jax.Array:
        return dot(self.V, v)
