"""What holds x back: nothing, bounds, or a proximal operator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.dense import epsilon, largest, norm
from convexa.sets.entrywise import clip


class Free(NamedTuple):
    """No constraint."""

    def nearest(self, x: jax.Array, step: jax.Array) -> jax.Array:
        """Where a step of this length that aims at x ends."""
        return x

    def movable(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        """The entries that no bound holds."""
        return jnp.ones(x.shape, bool)

    def unbalanced(self, x: jax.Array, gradient: jax.Array, step: jax.Array) -> jax.Array:
        """The part of the gradient that no constraint balances. It is zero at a solution."""
        return gradient


class Box(NamedTuple):
    """lb ≤ x ≤ ub."""

    lb: jax.Array
    ub: jax.Array

    def nearest(self, x: jax.Array, step: jax.Array) -> jax.Array:
        return clip(x, self.lb, self.ub)

    def movable(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        return ~((x <= self.lb) & (gradient >= 0) | (x >= self.ub) & (gradient <= 0))

    def unbalanced(self, x: jax.Array, gradient: jax.Array, step: jax.Array) -> jax.Array:
        return jnp.where(self.movable(x, gradient), gradient, 0)


class Proximal(NamedTuple):
    """A penalty or a set, known by `prox(x, step)`."""

    prox: Partial

    def nearest(self, x: jax.Array, step: jax.Array) -> jax.Array:
        return self.prox(x, step)

    def movable(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        return jnp.ones(x.shape, bool)

    def unbalanced(self, x: jax.Array, gradient: jax.Array, step: jax.Array) -> jax.Array:
        """The gradient mapping, less the rounding error of the operator."""
        move = x - self.prox(x - step * gradient, step)
        rounding = (
            2 * epsilon(x) * step * jnp.where(largest(x) > 0, jnp.abs(gradient), largest(gradient))
        )
        return jnp.where(jnp.abs(move) <= rounding, 0, move) / step

    def telling_step(
        self, x: jax.Array, gradient: jax.Array, Hx: jax.Array, tol: jax.Array, last: jax.Array
    ) -> jax.Array:
        """The step at which to test x: 1/curvature, unless x would be lost in step·gradient."""
        reach = jnp.maximum(tol / (16 * epsilon(x)), 1)
        step = norm(x) / jnp.maximum(norm(Hx), norm(gradient) / reach)
        return jnp.where((step > 0) & jnp.isfinite(step), step, jnp.where(last > 0, last, 1))


type Region = Free | Box | Proximal
