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


class Frame(Protocol):
    """Coordinates in which one cone's s and z are the same `point`, and its softness is one."""

    @property
    def point(self) -> jax.Array: ...

    def enter(self, s: jax.Array) -> jax.Array:
        """A slack, or a column of the constraints, in these coordinates."""
        ...

    def leave(self, z: jax.Array) -> jax.Array:
        """A multiplier in the original coordinates: the transpose of `enter`."""
        ...

    def shift(self, ds: jax.Array, dz: jax.Array, mu: jax.Array) -> jax.Array:
        """As in `Cone`."""
        ...

    def rate(self, ds: jax.Array, dz: jax.Array) -> jax.Array:
        """One over the longest step, or at most zero if there is no limit."""
        ...


class Basis(Protocol):
    """The projection z of a v on one dual cone, and the eigenvectors of that map's Jacobian."""

    @property
    def z(self) -> jax.Array: ...

    @property
    def gains(self) -> jax.Array:
        """The eigenvalues, from zero to one."""
        ...

    def enter(self, v: jax.Array) -> jax.Array:
        """A vector in this orthonormal basis."""
        ...

    def leave(self, v: jax.Array) -> jax.Array:
        """The inverse of `enter`."""
        ...


class Curved(Protocol):
    """One cone that is not a polyhedron. It is a pytree, and equal ones run under one `vmap`."""

    @property
    def rows(self) -> int:
        """The length of its vectors inside the engine."""
        ...

    @property
    def degree(self) -> int: ...

    def centre(self, like: jax.Array) -> jax.Array:
        """The point s = z of the central path at mu = 1."""
        ...

    def sides(self, v: jax.Array) -> jax.Array:
        """A vector in the orthonormal coordinates that `tilted` scales apart."""
        ...

    def tilted(self, sizes: jax.Array, s: jax.Array) -> jax.Array:
        """A linear map of the cone onto itself that evens out `sides` of these sizes."""
        ...

    def pulled(self, sizes: jax.Array, z: jax.Array) -> jax.Array:
        """The transpose of `tilted`."""
        ...

    def frame(self, s: jax.Array, z: jax.Array) -> Frame: ...

    def basis(self, v: jax.Array) -> Basis: ...

    def onto_dual(self, v: jax.Array) -> jax.Array:
        """`basis(v).z`, with every derivative."""
        ...

    def partner(self, z: jax.Array) -> jax.Array:
        """The s that goes with z on the central path at mu = 1, with every derivative."""
        ...
