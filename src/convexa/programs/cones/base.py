"""What the interior-point method needs to know about a cone."""

from typing import Protocol

import jax


class Cone(Protocol):
    """A cone of slacks s, with multipliers z in its dual.

    Linearised at (s, z), the condition "s ∘ z = target" reads ds + softness·dz = −shift.
    """

    def degree(self) -> jax.Array:
        """The barrier's degree: on the central path, sᵀz = degree·mu."""
        ...

    def start(self, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A point (s, z) on the central path at mu = 1, with s about as large as b."""
        ...

    def softness(self, s: jax.Array, z: jax.Array) -> jax.Array:
        """The Nesterov–Todd scaling, which maps z to s."""
        ...

    def shift(
        self, s: jax.Array, z: jax.Array, ds: jax.Array, dz: jax.Array, mu: jax.Array
    ) -> jax.Array:
        """The right-hand side that aims at mu, with the second-order term of a step (ds, dz)."""
        ...

    def slack_step(self, s: jax.Array, z: jax.Array, shift: jax.Array, dz: jax.Array) -> jax.Array:
        """ds, given dz."""
        ...

    def longest_step(self, s: jax.Array, z: jax.Array, ds: jax.Array, dz: jax.Array) -> jax.Array:
        """The step length at which s or z reaches the boundary."""
        ...
