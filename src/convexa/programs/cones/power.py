"""The power cone."""

import jax
import jax.numpy as jnp

from convexa.core.inputs import Array
from convexa.core.trees import pytree
from convexa.programs.cones.nonsymmetric import Nonsymmetric
from convexa.sets.curved import power


@pytree
class Power(Nonsymmetric):
    """The vectors (x, y, z) with x^alpha·y^(1 − alpha) ≥ |z|, for 0 < alpha < 1."""

    alpha: Array

    @property
    def _weights(self) -> jax.Array:
        return jnp.stack([self.alpha, 1 - self.alpha])

    def _mean(self, pair: jax.Array) -> jax.Array:
        return jnp.exp(jnp.sum(self._weights * jnp.log(pair)))

    def centre(self, like: jax.Array) -> jax.Array:
        return jnp.pad(jnp.sqrt(1 + self._weights), (0, 1))

    def tilted(self, sizes: jax.Array, s: jax.Array) -> jax.Array:
        return s / jnp.append(sizes[:2], self._mean(sizes[:2]))

    pulled = tilted

    def barrier(self, s: jax.Array) -> jax.Array:
        mean, walls = self._mean(s[:2]), jnp.sum((1 - self._weights) * jnp.log(s[:2]))
        return -jnp.log(mean - s[2]) - jnp.log(mean + s[2]) - walls

    def hessian_root(self, s: jax.Array) -> jax.Array:
        weights, mean, one = self._weights, self._mean(s[:2]), jnp.ones_like(s[2])
        slope, below, above = mean * weights / s[:2], mean - s[2], mean + s[2]
        bend = (
            jnp.stack([one, -one])
            / s[:2]
            * jnp.sqrt(2 * jnp.prod(weights) / (below * above))
            * mean
        )
        flat = jnp.concatenate([bend[None], jnp.diag(jnp.sqrt(1 - weights) / s[:2])])
        sides = jnp.stack([jnp.append(slope, -one) / below, jnp.append(slope, one) / above])
        return jnp.concatenate([sides, jnp.pad(flat, ((0, 0), (0, 1)))])

    def dual_margin(self, z: jax.Array) -> jax.Array:
        return self._mean(z[:2] / self._weights) - jnp.abs(z[2])

    def partner(self, z: jax.Array) -> jax.Array:
        """p = mean²/(mean² − s[2]²) solves p(p − 1) = share·(p + c)², where c is near constant."""
        weights = self._weights
        share, offsets = (z[2] / self._mean(z[:2] / weights)) ** 2, (1 - weights) / (2 * weights)

        def refine(p: jax.Array, _: None) -> tuple[jax.Array, None]:
            c = p * jnp.expm1(jnp.sum(weights * jnp.log1p(offsets / p)))
            root = jnp.sqrt(1 + 4 * share * c * (1 + c))
            return (1 + 2 * share * c + root) / (2 * (1 - share)), None

        p = jax.lax.scan(refine, 1 / (1 - share), length=12)[0]
        base = 2 * weights * (p + offsets) / z[:2]
        return jnp.append(base, -z[2] * self._mean(base) ** 2 / (2 * p))

    def project(self, v: jax.Array) -> jax.Array:
        return power(v, self.alpha)
