"""The kernel matrix of a training set, a piece at a time."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import in_any
from convexa.core.control import when
from convexa.core.dense import dot
from convexa.models.kernels import Kernel, Pairwise, Precomputed
from convexa.models.subsets import sum_over

_ROWS = 64
_TILE = 512


class Gram(NamedTuple):
    """A kernel and its training samples."""

    kernel: Kernel
    X: jax.Array

    @property
    def _stored(self) -> bool:
        return isinstance(self.kernel, Precomputed)

    def held(self) -> Self:
        """The same matrix, stored."""
        if self._stored:
            return self
        return self._replace(kernel=Precomputed(), X=self.kernel.matrix(self.X, self.X))

    def block(self, chosen: jax.Array) -> jax.Array:
        """These rows and columns."""
        if self._stored:
            return self.X[chosen[:, None], chosen[None, :]]
        return self.kernel.matrix(self.X[chosen], self.X[chosen])

    def times(self, weights: jax.Array) -> jax.Array:
        """K·weights, at the cost of the weights that are not zero. It has no derivative."""

        def term(chosen: jax.Array, live: jax.Array) -> jax.Array:
            rows = self.X[chosen] if self._stored else self.kernel.matrix(self.X[chosen], self.X)
            return dot(jnp.where(live, weights[chosen], 0), rows)

        return sum_over(weights != 0, min(_ROWS, len(weights)), term, jnp.zeros_like(weights))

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


def _tiles(mask: jax.Array, side: int) -> tuple[jax.Array, jax.Array]:
    """Indices in groups, the true entries' first and some past the end last, and which have any."""
    mask, n = in_any(mask), len(mask)  # A batch shares one order, so its samples stay shared.
    side = min(side, n)
    order = jnp.argsort(~mask).astype(jnp.int32)
    groups = jnp.pad(order, (0, -n % side), constant_values=n).reshape(-1, side)
    return groups, mask[groups[:, 0]]
