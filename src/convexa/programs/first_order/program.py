"""The standard form on operators. Bounds stay on x, and blocks of rows stay apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.dense import clamp, inner
from convexa.core.operators import Products
from convexa.programs.conic.product import Cones

Multipliers = tuple[jax.Array, ...]


class Block(NamedTuple):
    """Rows whose multipliers lie in intervals, as in `Problem`, or in the duals of `cones`."""

    C: Products
    b: jax.Array
    lower: jax.Array
    upper: jax.Array
    cones: Cones

    def project(self, y: jax.Array) -> jax.Array:
        """The nearest multipliers that are allowed."""
        return self.curved(clamp(y, self.lower, self.upper), y)

    def curved(self, linear: jax.Array, y: jax.Array) -> jax.Array:
        """`linear`, with the projection of y on the cones' rows."""
        if not self.cones.groups:
            return linear
        return self.cones.map(linear, lambda cone, v: cone.onto_dual(v), self.cones.groups, y)

    def pooled(self, sizes: jax.Array) -> jax.Array:
        """Each row's size, or the largest in its cone."""
        return self.cones.pooled(sizes) if self.cones.groups else sizes


class Program(NamedTuple):
    """`P` multiplies by the symmetric part. Either bound may be one number."""

    P: Products | None
    q: jax.Array
    blocks: tuple[Block, ...]
    lb: jax.Array
    ub: jax.Array
    offset: jax.Array

    def each(self, function: Callable[..., jax.Array], *parts: Any) -> Multipliers:
        """`function(block, *its parts)` for each block."""
        return tuple(map(function, self.blocks, *parts, strict=True))

    def map_entries(self, function: Callable[[jax.Array], jax.Array]) -> Program:
        """The program with this function of each stored entry of C. It must keep zero at zero."""
        return self._replace(
            blocks=tuple(block._replace(C=block.C.map(function)) for block in self.blocks)
        )

    def curvature(self, x: jax.Array) -> jax.Array:
        """Px."""
        return jnp.zeros_like(x) if self.P is None else self.P.times(x)

    def weighted_by(self, y: Multipliers) -> jax.Array:
        """Cᵀy."""
        return sum(self.each(lambda block, y: block.C.flipped(y), y), jnp.zeros_like(self.q))

    def column_terms(self, x: jax.Array, y: Multipliers) -> jax.Array:
        """|P||x| + |C|ᵀ|y|."""
        own = jnp.zeros_like(x) if self.P is None else self.P.terms(x)
        return sum(self.each(lambda block, y: block.C.T.terms(y), y), own)

    def gradient(self, x: jax.Array, y: Multipliers) -> jax.Array:
        """Of the Lagrangian, less the bounds."""
        return self.curvature(x) + self.q + self.weighted_by(y)

    def excess(self, x: jax.Array) -> Multipliers:
        """Cx − b."""
        return self.each(lambda block: block.C.times(x) - block.b)


class Pair(NamedTuple):
    """Variables and multipliers, or anything with an entry for each."""

    x: jax.Array
    y: Multipliers


def total(parts: Any, zero: jax.Array) -> jax.Array:
    """The sum of all entries of all blocks, of which there may be none."""
    return sum(map(jnp.sum, parts), jnp.zeros((), zero.dtype))


def greatest(parts: Any, zero: jax.Array) -> jax.Array:
    """Their largest magnitude."""
    return jnp.max(
        jnp.stack([jnp.zeros((), zero.dtype), *(jnp.max(jnp.abs(part)) for part in parts)])
    )


def lengths(point: Pair, units: Pair) -> tuple[jax.Array, jax.Array]:
    """The Euclidean norms of both parts, in these units."""
    x, y = jax.tree.map(jnp.divide, point, units)
    return jnp.sqrt(inner(x, x)), jnp.sqrt(total((part * part for part in y), x))
