"""The cone of linear constraints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Orthant(NamedTuple):
    """s ≥ 0 on the `signed` rows and s = 0 on the `pinned` ones. The rest are switched off."""

    signed: jax.Array
    pinned: jax.Array

    def degree(self) -> jax.Array:
        """One per inequality."""
        return jnp.sum(self.signed)

    def start(self, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A far-off row starts with its whole slack, so it does not disturb the others."""
        s = jnp.maximum(jnp.abs(b), 1)
        return jnp.where(self.signed, s, 0), jnp.where(self.signed, 1 / s, 0)

    def softness(self, s: jax.Array, z: jax.Array) -> jax.Array:
        """s / z."""
        return jnp.where(self.signed, s / z, jnp.where(self.pinned, jnp.zeros_like(s), jnp.inf))

    def shift(
        self, s: jax.Array, z: jax.Array, ds: jax.Array, dz: jax.Array, mu: jax.Array
    ) -> jax.Array:
        """(s·z + ds·dz − mu) / z."""
        return jnp.where(self.signed, s + (ds * dz - mu) / z, 0)

    def slack_step(self, s: jax.Array, z: jax.Array, shift: jax.Array, dz: jax.Array) -> jax.Array:
        """−shift − (s / z)·dz."""
        return jnp.where(self.signed, -shift - s / z * dz, 0)

    def longest_step(self, s: jax.Array, z: jax.Array, ds: jax.Array, dz: jax.Array) -> jax.Array:
        """The ratio test."""
        rate = jnp.where(self.signed, jnp.maximum(-ds / s, -dz / z), 0)
        return 1 / jnp.abs(jnp.max(rate, initial=0))
