"""The standard form that every engine solves.

    minimise ½ xᵀPx + qᵀx + Σᵢ max { yᵢ (Cx − b)ᵢ : lowerᵢ ≤ yᵢ ≤ upperᵢ }

A row's kind is the interval of its multiplier: (−∞, ∞) for an equality, [0, ∞) for an inequality,
[0, rho] for a soft one and {0} for a row that is switched off. Kinds are values, not shapes, so
they can differ across a batch.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from convexa.core.dense import dot, largest, rescale


class Rows(NamedTuple):
    """The matrix C: dense rows, then one diagonal block per side of the bounds."""

    dense: jax.Array
    diagonals: tuple[jax.Array, ...]

    def split(self, y: jax.Array) -> list[jax.Array]:
        """Cut a vector with one entry per row into the dense part and each block's."""
        m, n = self.dense.shape
        return jnp.split(y, [m + n * block for block in range(len(self.diagonals))])

    def times(self, x: jax.Array) -> jax.Array:
        """Cx."""
        return jnp.concatenate([dot(self.dense, x), *(d * x for d in self.diagonals)])

    def weighted_by(self, y: jax.Array) -> jax.Array:
        """Cᵀy."""
        first, *rest = self.split(y)
        return sum(map(jnp.multiply, self.diagonals, rest, strict=True), dot(first, self.dense))

    def row_terms(self, x: jax.Array) -> jax.Array:
        """|C||x|: what Cx would be with no cancellation."""
        bounds = (jnp.abs(d * x) for d in self.diagonals)
        return jnp.concatenate([dot(jnp.abs(self.dense), jnp.abs(x)), *bounds])

    def column_terms(self, y: jax.Array) -> jax.Array:
        """|C|ᵀ|y|."""
        first, *rest = self.split(y)
        bounds = map(jnp.abs, map(jnp.multiply, self.diagonals, rest, strict=True))
        return sum(bounds, dot(jnp.abs(first), jnp.abs(self.dense)))

    def sizes(self, column: jax.Array) -> jax.Array:
        """The largest magnitude in each row of C·diag(column)."""
        bounds = (jnp.abs(d * column) for d in self.diagonals)
        return jnp.concatenate([largest(self.dense * column[None, :], axis=1), *bounds])

    def scaled(self, row: jax.Array, column: jax.Array) -> Rows:
        """diag(row)·C·diag(column)."""
        first, *rest = self.split(row)
        diagonals = (part * d * column for d, part in zip(self.diagonals, rest, strict=True))
        return Rows(rescale(first, self.dense, column), tuple(diagonals))

    def select(self, indices: jax.Array) -> jax.Array:
        """These rows, written out. An index past the end gives a row of zeros."""
        m, n = self.dense.shape
        rows = jnp.zeros((len(indices), n), self.dense.dtype)
        if m:
            rows = self.dense.at[indices].get(mode="fill", fill_value=0)
        for block, d in enumerate(self.diagonals):
            places = m + n * block + jnp.arange(n, dtype=indices.dtype)
            rows += jnp.where(indices[:, None] == places[None, :], d[None, :], 0)
        return rows

    def matrix(self) -> jax.Array:
        """C with its bounds written out."""
        return jnp.concatenate([self.dense, *map(jnp.diag, self.diagonals)])


class Problem(NamedTuple):
    """A program in standard form. `P` is symmetric, or `None` for a linear objective."""

    P: jax.Array | None
    q: jax.Array
    C: Rows
    b: jax.Array
    lower: jax.Array
    upper: jax.Array

    @property
    def equality(self) -> jax.Array:
        """The rows whose multiplier has no sign."""
        return self.lower < 0

    @property
    def live(self) -> jax.Array:
        """The rows that are not switched off."""
        return self.upper > 0

    @property
    def soft(self) -> jax.Array:
        """The rows that may be broken, at a price."""
        return self.live & (self.upper < jnp.inf)

    def curvature(self, x: jax.Array) -> jax.Array:
        """Px."""
        return jnp.zeros_like(x) if self.P is None else dot(self.P, x)

    def curvature_terms(self, x: jax.Array) -> jax.Array:
        """|P||x|."""
        return jnp.zeros_like(x) if self.P is None else dot(jnp.abs(self.P), jnp.abs(x))

    def value(self, x: jax.Array, Px: jax.Array, excess: jax.Array) -> jax.Array:
        """The objective with its penalties, given Px and Cx − b."""
        penalty = jnp.where(self.soft, self.upper, 0) * jnp.maximum(excess, 0)
        return jnp.sum(x * (Px / 2 + self.q)) + jnp.sum(penalty)

    def wrong_side(self, excess: jax.Array, y: jax.Array) -> jax.Array:
        """How far each entry of Cx − b is from what its multiplier allows."""
        allowed = jnp.where(excess > 0, y >= self.upper, y <= self.lower)
        return jnp.where(allowed, 0 * excess, jnp.abs(excess))

    def nearest_limit(self, y: jax.Array) -> jax.Array:
        """The multiplier that each row would have if it were not tight."""
        return jnp.where(y > self.upper / 2, self.upper, 0)

    def decide_empty_rows(self, empty: jax.Array) -> Self:
        """Switch off the rows 0 ≤ b that hold, and mark the hard ones that fail by an infinity.

        Such a row has no units to judge b in. Models that eliminate variables leave rounding
        error there, so a b below 1e-14, and as far below the other rows', counts as zero.
        """
        noise = 1e-14 * jnp.minimum(largest(self.b), 1)
        holds = self.wrong_side(-self.b, jnp.zeros_like(self.b)) <= noise
        off, impossible = empty & holds, empty & ~holds & ~self.soft
        return self._replace(
            b=jnp.where(off, 0, jnp.where(impossible, self.b * jnp.inf, self.b)),
            lower=jnp.where(off, 0, self.lower),
            upper=jnp.where(off, 0, self.upper),
        )


class Point(NamedTuple):
    """Variables, multipliers, and which rows are taken to hold with equality."""

    x: jax.Array
    y: jax.Array
    tight: jax.Array


class Outcome(NamedTuple):
    """What an engine found."""

    point: Point
    value: jax.Array
    residual: jax.Array
    status: jax.Array


class Proof(NamedTuple):
    """Row weights that show a program infeasible, and a ray that shows it unbounded."""

    weights: jax.Array
    ray: jax.Array
