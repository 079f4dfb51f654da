"""The SVM's dual in signed multipliers α = yλ, and sequential minimal optimisation on it.

    maximise yᵀα − ½αᵀKα    subject to  Σα = 0,  lower ≤ α ≤ upper

At the optimum the pull y − Kα is at most the bias where α can rise, and at least it where α can
fall.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import put, take
from convexa.core.control import while_loop
from convexa.core.dense import clamp, near_argmax, unit_of


class Point(NamedTuple):
    """Multipliers with their pull and their limits."""

    alpha: jax.Array
    pull: jax.Array
    lower: jax.Array
    upper: jax.Array

    @property
    def free(self) -> jax.Array:
        """Which are strictly between their limits."""
        return (self.lower < self.alpha) & (self.alpha < self.upper)

    def rising(self) -> jax.Array:
        """The pull on those that can rise, and −∞ for the rest."""
        return jnp.where(self.alpha < self.upper, self.pull, -jnp.inf)

    def falling(self) -> jax.Array:
        """The pull on those that can fall, and ∞ for the rest."""
        return jnp.where(self.alpha > self.lower, self.pull, jnp.inf)

    def violation(self) -> jax.Array:
        """How far the worst pair is from optimal, in units of the margin."""
        return jnp.maximum(jnp.max(self.rising()) - jnp.min(self.falling()), 0)

    def bias(self) -> jax.Array:
        """The middle of the interval that the pulls allow, or its one finite end."""
        ends = jnp.stack([jnp.max(self.rising()), jnp.min(self.falling())])
        known = jnp.isfinite(ends)
        return jnp.sum(jnp.where(known, ends, 0)) / jnp.maximum(jnp.sum(known, dtype=ends.dtype), 1)


ROUGHNESS = 2e-6
"""About the relative error of a kernel value that was computed in float32."""


def ascend(
    K: jax.Array, unit: jax.Array, start: Point, target: jax.Array, budget: int
) -> tuple[jax.Array, jax.Array]:
    """Step until no pair is off by more than `target`. Returns the multipliers and the step count.

    Each pair is the hardest pull upwards and, as Fan, Chen and Lin choose it, the partner that
    gains most. The matrix is unit·K. Only the multipliers need more than K's float32.
    """
    (first, pull, lower, upper), scale = start, unit_of(start.violation())
    sizes = lax.slice(K.ravel(), (0,), (len(first) ** 2,), (len(first) + 1,))
    flat, target = 4 * ROUGHNESS * sizes + 1e-20, (target / scale).astype(K.dtype)
    # A wall of −∞ keeps a multiplier from being chosen to rise, or to fall.
    walls = [jnp.where(room, 0, jnp.float32(-jnp.inf)) for room in (first < upper, first > lower)]
    scale, pull = scale / unit, ((pull - start.bias()) / scale).astype(K.dtype)

    def step(carry: tuple) -> tuple:
        alpha, pull, ceilings, floors, level, count, _ = carry
        i = near_argmax(pull - level + ceilings)
        gaps = take(pull, i) + take(ceilings, i) - pull + floors
        bends = take(sizes, i) + sizes - 2 * take(K, i)
        j = near_argmax(jnp.where(gaps > target, gaps * gaps / clamp(bends, flat, jnp.inf), -1))
        (a_i, top), (a_j, bottom) = (
            (take(alpha, k), take(end, k)) for k, end in ((i, upper), (j, lower))
        )
        gap = take(pull, i) - take(pull, j)
        bend = jnp.maximum(take(sizes, i) + take(sizes, j) - 2 * take(take(K, i), j), take(flat, j))
        going = (gap > target) & (a_i < top) & (a_j > bottom)
        room = jnp.minimum(top - a_i, a_j - bottom)
        move = jnp.where(going, jnp.minimum(scale * (gap / bend).astype(scale.dtype), room), 0)
        a_i = jnp.where(move == top - a_i, top, a_i + move)
        a_j = jnp.where(move == a_j - bottom, bottom, a_j - move)
        a_i, a_j, change, going = lax.optimization_barrier(
            (a_i, a_j, (move / scale).astype(K.dtype), going)
        )
        pull -= change * (take(K, i) - take(K, j))
        for k, new in ((i, a_i), (j, a_j)):
            alpha = put(alpha, k, new)
            ceilings = put(ceilings, k, jnp.where(new < take(upper, k), 0, jnp.float32(-jnp.inf)))
            floors = put(floors, k, jnp.where(new > take(lower, k), 0, jnp.float32(-jnp.inf)))
        # After a long way, K's own error outweighs the pulls.
        going &= (jnp.abs(a_i - take(first, i)) / scale).astype(K.dtype) * take(flat, i) < 4
        return alpha, pull, ceilings, floors, take(pull, i), count + 1, going

    state = (first, pull, *walls, jnp.float32(0), jnp.int32(0), jnp.bool(True))
    alpha, *_, count, _ = while_loop(lambda carry: carry[-1] & (carry[-2] < budget), step, state)
    return alpha, count
