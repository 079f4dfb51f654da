"""The SVM's dual in signed multipliers α = yλ, and sequential minimal optimisation on it.

    maximise yᵀα − ½αᵀKα    subject to  Σα = 0,  lower ≤ α ≤ upper

At the optimum the pull y − Kα is at most the bias where α can rise, and at least it where α can
fall.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.batching import put, take
from convexa.core.control import while_loop
from convexa.core.dense import epsilon, near_argmax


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


def ascend(
    K: jax.Array, sizes: jax.Array, start: Point, target: jax.Array, budget: int
) -> tuple[Point, jax.Array]:
    """Step until no pair is off by more than `target`, and count. `sizes` is K's diagonal.

    Each pair is the hardest pull upwards and, as Fan, Chen and Lin choose it, the partner that
    gains most.
    """
    lower, upper = start.lower, start.upper
    flat = 4 * epsilon(K) * sizes + jnp.finfo(K.dtype).tiny ** 0.5

    def step(carry: tuple) -> tuple:
        alpha, pull, level, count, _ = carry
        i = near_argmax(jnp.where(alpha < upper, pull - level, -jnp.inf))
        row, gaps = take(K, i), take(pull, i) - pull
        curvatures = jnp.where((bend := take(sizes, i) + sizes - 2 * row) > flat, bend, flat)
        eligible = (alpha > lower) & (gaps > target)
        j = near_argmax(jnp.where(eligible, gaps * gaps / curvatures * take(flat, i), -1))
        (a_i, top), (a_j, bottom) = (
            (take(alpha, i), take(upper, i)),
            (take(alpha, j), take(lower, j)),
        )
        gap = take(pull, i) - take(pull, j)
        curvature = jnp.maximum(take(sizes, i) + take(sizes, j) - 2 * take(row, j), take(flat, j))
        going = (gap > target) & (a_i < top) & (a_j > bottom)
        move = jnp.where(
            going, jnp.minimum(gap / curvature, jnp.minimum(top - a_i, a_j - bottom)), 0
        )
        new_i = jnp.where(move == top - a_i, top, a_i + move)
        new_j = jnp.where(move == a_j - bottom, bottom, a_j - move)
        pull -= move * (row - take(K, j))
        return put(put(alpha, i, new_i), j, new_j), pull, take(pull, i), count + 1, going

    first = (start.alpha, start.pull, start.bias(), jnp.int32(0), jnp.bool(True))
    alpha, pull, _, count, _ = while_loop(lambda carry: carry[4] & (carry[3] < budget), step, first)
    return Point(alpha, pull, lower, upper), count
