"""Bertsekas' split of the variables, which lets a Newton-like method keep to bounds."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from convexa.descent.problem import Point
from convexa.descent.regions import Box, Region


class Face(NamedTuple):
    """Entries that a scaled gradient step takes to a bound go straight there. The rest are free."""

    free: jax.Array | None
    to_bounds: jax.Array | None

    @classmethod
    def near(cls, region: Region, at: Point, scale: jax.Array) -> Self:
        """`scale` is about one over the curvature."""
        if not isinstance(region, Box):
            return cls(None, None)
        aim = at.x - scale * at.gradient
        low, high = (aim <= region.lb) & (at.gradient >= 0), (aim >= region.ub) & (at.gradient <= 0)
        # A little further, so that rounding cannot leave x a hair short of its bound.
        target = jnp.where(low, region.lb, jnp.where(high, region.ub, at.x))
        return cls(~(low | high), (target - at.x) * (1 + 2**-10))

    def restrict(self, vector: jax.Array) -> jax.Array:
        """Zero off the free entries."""
        return vector if self.free is None else jnp.where(self.free, vector, 0)

    def restrict_matrix(self, matrix: jax.Array) -> jax.Array:
        """The identity off the free rows and columns."""
        if self.free is None:
            return matrix
        both = self.free[:, None] & self.free[None, :]
        return jnp.where(both, matrix, jnp.eye(len(matrix), dtype=matrix.dtype))

    def complete(self, direction: jax.Array) -> jax.Array:
        """A direction for the free entries, with the others' moves."""
        return direction if self.free is None else jnp.where(self.free, direction, self.to_bounds)  # type: ignore[arg-type]
