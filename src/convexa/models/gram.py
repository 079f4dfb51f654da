"""The kernel matrix of a training set, a piece at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import in_any
from convexa.core.control import when
from convexa.core.dense import dot, unit_of
from convexa.models.kernels import RBF, Pairwise, Precomputed
from convexa.models.subsets import sum_over

HELD = 2**24
"""The most entries of a kernel matrix that is stored."""

_ROWS = 128
_TILE = 512


class Gram(NamedTuple):
    """A kernel and its training samples."""

    kernel: Any
    X: jax.Array

    @property
    def _stored(self) -> bool:
        return isinstance(self.kernel, Precomputed)

    def block(self, chosen: jax.Array) -> jax.Array:
        """These rows and columns."""
        if self._stored:
            return self.X[chosen[:, None], chosen[None, :]]
        return self.kernel.matrix(self.X[chosen], self.X[chosen])

    def times(self, weights: jax.Array) -> jax.Array:
        """K·weights, at the cost of the weights that are not zero. It has no derivative."""
        if self._stored:
            return dot(self.X, weights)
        return _combine(self.kernel.matrix, self.X, weights)

    def sums(
        self, Z: jax.Array, weights: jax.Array, used: jax.Array, wanted: jax.Array | None = None
    ) -> jax.Array:
        """K(Z, X)·weights, with every derivative, in the memory of one tile.

        Only the `used` weights count, and only the `wanted` rows are sure to be computed.
        """
        weights = jnp.where(used, weights, 0)
        if self._stored:
            return dot(Z, weights)
        side = _TILE // 4 if isinstance(self.kernel, Pairwise) else _TILE
        if len(Z) * len(self.X) <= 4 * side**2:
            return dot(self.kernel.matrix(Z, self.X), weights)
        rows, any_row = _tiles(jnp.ones(len(Z), bool) if wanted is None else wanted, side)
        columns, any_column = _tiles(used, side)
        strips = (self.X[columns], weights.at[columns].get(mode="fill", fill_value=0), any_column)

        @jax.checkpoint
        def strip(row_tile: tuple[jax.Array, jax.Array]) -> jax.Array:
            points, needed = row_tile
            zero = jnp.zeros_like(points[:, 0]) * weights[0]

            @jax.checkpoint
            def tile(column_tile: tuple[jax.Array, ...]) -> jax.Array:
                samples, shares, counted = column_tile
                return when(
                    needed & counted, lambda: dot(self.kernel.matrix(points, samples), shares), zero
                )

            return jnp.sum(lax.map(tile, strips), axis=0)

        found = lax.map(strip, (Z[rows], any_row))
        return jnp.zeros_like(found, shape=len(Z)).at[rows].set(found, mode="drop")


class Rough(NamedTuple):
    """K/unit in float32, which is twice as quick to compute and to search. `held` is all of it."""

    gram: Gram
    unit: jax.Array
    held: jax.Array | None

    @classmethod
    def of(cls, source: tuple[Gram, jax.Array]) -> Self:
        """From the kernel matrix and its diagonal."""
        gram, n = source[0], len(source[1])
        made = cls(gram, unit_of(source[1]), None)
        if n * n > HELD:
            return made
        if isinstance(gram.kernel, Precomputed):
            return made._replace(held=(gram.X / made.unit).astype(jnp.float32))
        # A strip at a time: memory that is touched for the first time costs more than the kernel.
        strips = -(-n // _ROWS)
        chosen = jnp.arange(-(-n // strips) * strips, dtype=jnp.int32).reshape(strips, -1) % n
        held = lax.map(lambda rows: made._matrix(rows, gram.X), gram.X[chosen])
        return made._replace(held=held.reshape(-1, n))

    def _matrix(self, X: jax.Array, Z: jax.Array) -> jax.Array:
        if isinstance(self.gram.kernel, RBF):
            return self.gram.kernel.matrix(X, Z, jnp.float32)
        return (self.gram.kernel.matrix(X, Z) / self.unit).astype(jnp.float32)

    def block(self, chosen: jax.Array) -> jax.Array:
        """These rows and columns."""
        if isinstance(self.gram.kernel, Precomputed):
            return (self.gram.block(chosen) / self.unit).astype(jnp.float32)
        return self._matrix(self.gram.X[chosen], self.gram.X[chosen])

    def times(self, weights: jax.Array) -> jax.Array:
        """About K·weights."""
        scaled = (weights * self.unit).astype(jnp.float32)
        if self.held is not None:
            return dot(self.held, scaled)[: len(weights)].astype(weights.dtype)
        if isinstance(self.gram.kernel, Precomputed):
            return self.gram.times(weights)
        return _combine(self._matrix, self.gram.X, scaled).astype(weights.dtype)


def _combine(matrix: Callable[..., jax.Array], X: jax.Array, weights: jax.Array) -> jax.Array:
    def term(chosen: jax.Array, live: jax.Array) -> jax.Array:
        return jnp.sum(matrix(X, X[chosen]) * jnp.where(live, weights[chosen], 0)[None, :], axis=1)

    return sum_over(weights != 0, min(_ROWS, len(weights)), term, jnp.zeros_like(weights))


def _tiles(mask: jax.Array, side: int) -> tuple[jax.Array, jax.Array]:
    """Indices in groups, the true entries' first and some past the end last, and which have any."""
    mask, n = in_any(mask), len(mask)  # A batch shares one order, so its samples stay shared.
    side = min(side, n)
    order = jnp.argsort(~mask).astype(jnp.int32)
    groups = jnp.pad(order, (0, -n % side), constant_values=n).reshape(-1, side)
    return groups, mask[groups[:, 0]]
