"""The exponential cone."""

import jax
import jax.numpy as jnp

from convexa.core.trees import pytree
from convexa.programs.cones.nonsymmetric import Nonsymmetric
from convexa.sets.curved import exponential


@pytree
class Exponential(Nonsymmetric):
    """The closure of the vectors (x, y, z) with y·exp(x/y) ≤ z and y > 0."""

    def centre(self, like: jax.Array) -> jax.Array:
        return jnp.array([-0.827838399065679, 0.805102001584795, 1.290927709856958], like.dtype)

    def tilted(self, sizes: jax.Array, s: jax.Array) -> jax.Array:
        k = sizes[2] / sizes[1]
        return jnp.stack([s[0] - jnp.log(k) * s[1], s[1], s[2] / k])

    def pulled(self, sizes: jax.Array, z: jax.Array) -> jax.Array:
        k = sizes[2] / sizes[1]
        return jnp.stack([z[0], z[1] - jnp.log(k) * z[0], z[2] / k])

    def barrier(self, s: jax.Array) -> jax.Array:
        x, y, z = s
        return -jnp.log(y * jnp.log(z / y) - x) - jnp.log(y) - jnp.log(z)

    def hessian_root(self, s: jax.Array) -> jax.Array:
        x, y, z = s
        room, o = y * jnp.log(z / y) - x, jnp.zeros_like(x)
        slope = jnp.stack([o - 1, jnp.log(z / y) - 1, y / z]) / room
        bend = jnp.stack([o, 1 / y, -1 / z]) * jnp.sqrt(y / room)
        return jnp.concatenate([slope[None], bend[None], jnp.diag(jnp.stack([o, 1 / y, 1 / z]))])

    def dual_margin(self, z: jax.Array) -> jax.Array:
        u, v, w = z
        return 1 - v / u - jnp.log(-u) + jnp.log(w)

    def partner(self, z: jax.Array) -> jax.Array:
        u, _, w = z
        margin = self.dual_margin(z)
        r = margin / 2
        for _ in range(6):  # Newton's steps on r + ln(1 + r) = margin.
            r = jax.lax.optimization_barrier(r - (r + jnp.log1p(r) - margin) * (1 + r) / (2 + r))
        y, height = -1 / (u * r), (1 + 1 / r) / w
        return jnp.stack([y * jnp.log(height / y) + 1 / u, y, height])

    def project(self, v: jax.Array) -> jax.Array:
        return exponential(v)
