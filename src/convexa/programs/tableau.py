"""The active-set method's tableau, in product form.

With Tᵀ·P·T = I and W = C·T, raising the multipliers by Δy lowers Cx − b by M·Δy, where M = W·Wᵀ.
The tableau is M swept on the tight rows S: it holds −M_SS⁻¹, M_NS·M_SS⁻¹ and the Schur complement.
Each sweep subtracts a rank-one term. Storing the terms, and building only the column that a step
needs, costs O(rows × sweeps) a step where updating the tableau would cost O(rows²).
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from convexa.core.batching import put, take, where_needed
from convexa.core.dense import ROW_GROUP, combine_rows, diagonal, dot, reciprocal
from convexa.programs.problem import Rows

_STORED_GRAM = 4
"""M is stored for up to this many rows per variable. Past that, most of it is never read."""


class Whitened(NamedTuple):
    """The constraints in coordinates where the objective's curvature is the identity.

    Attributes:
        T: The inverse Cholesky factor of the curvature, or its diagonal if that is all it has.
        W: diag(scale)·C·T, whose rows have length one.
        scale: What that takes.
        gram: W·Wᵀ, if it is stored.
    """

    T: jax.Array
    W: jax.Array
    scale: jax.Array
    gram: jax.Array | None

    def whiten(self, gradient: jax.Array) -> jax.Array:
        """Tᵀ·gradient."""
        return dot(gradient, self.T) if self.T.ndim == 2 else gradient * self.T

    def colour(self, step: jax.Array) -> jax.Array:
        """T·step: a whitened step, as a step in x."""
        return dot(self.T, step) if self.T.ndim == 2 else self.T * step


def stiffened(P: jax.Array, A: jax.Array) -> tuple[jax.Array, jax.Array]:
    """P + AᵀRA, which takes the same steps along Ax = b as P, and RA.

    It is often definite where P has zeros on its diagonal, as in ‖t‖² with t = Fx − g. Otherwise
    R is zero.
    """
    if not len(A):
        return P, A
    flat = jnp.min(diagonal(P)) == 0
    return where_needed(flat, _stiffen, (P, A), (P, jnp.zeros_like(A)), together=True)


def _stiffen(matrices: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    P, A = matrices
    RA = reciprocal(dot(A * A, reciprocal(diagonal(P), 0)), 0)[:, None] * A
    return P + dot(A.T, RA), RA


def whiten(T: jax.Array, C: Rows) -> Whitened:
    """Transform the rows."""
    if T.ndim == 2:
        W = jnp.concatenate([dot(C.dense, T), *(d[:, None] * T for d in C.diagonals)])
    else:
        W = C.matrix() * T[None, :]
    scale = reciprocal(jnp.sqrt(jnp.sum(W * W, axis=1)))
    W = scale[:, None] * W
    return Whitened(T, W, scale, dot(W, W.T) if len(W) <= _STORED_GRAM * len(T) else None)


class Tableau(NamedTuple):
    """M − Σ weights[k]·terms[k]·terms[k]ᵀ over the `used` terms, and that matrix's diagonal."""

    terms: jax.Array
    weights: jax.Array
    used: jax.Array
    diagonal: jax.Array

    @classmethod
    def empty(cls, whitened: Whitened) -> Self:
        """M itself, with room to make every variable tight and change course about as often."""
        m, n = whitened.W.shape
        room = (2 * min(m, n) + 8) // ROW_GROUP * ROW_GROUP
        zeros = jnp.zeros((room, m), whitened.W.dtype)
        return cls(zeros, jnp.zeros(room, zeros.dtype), jnp.int32(0), jnp.ones(m, zeros.dtype))

    @property
    def full(self) -> jax.Array:
        """Whether there is no room for another sweep."""
        return self.used >= len(self.weights)

    def column(self, whitened: Whitened, j: jax.Array) -> jax.Array:
        """Column j. Its entry j is too large by 2 where row j is tight: see `swept`."""
        W, gram = whitened.W, whitened.gram
        start = dot(W, take(W, j)) if gram is None else take(gram, j)
        return combine_rows(start, self.weights, self.terms, j, self.used)

    def swept(
        self, column: jax.Array, j: jax.Array, pivot: jax.Array, really: jax.Array
    ) -> Tableau:
        """Make row j tight if its pivot is positive and loose if negative, if `really`.

        With pivot ∓ 1 in place j, one rank-one term is the whole sweep, but for ±2 at (j, j).
        """
        term = put(column, j, jnp.where(pivot > 0, pivot - 1, pivot + 1))
        weight = jnp.where(really, 1 / pivot, 0)
        return Tableau(
            put(self.terms, self.used, term),
            put(self.weights, self.used, weight),
            self.used + really.astype(jnp.int32),
            self.diagonal - weight * term * term,
        )

    def last_column(self) -> jax.Array:
        """The column of the last call to `swept`, but for its entry j, if that made no sweep."""
        return take(self.terms, self.used)
