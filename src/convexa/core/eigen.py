"""Symmetric eigendecompositions."""

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.control import repeat
from convexa.core.dense import dot, reciprocal

_SQUARINGS = 11

_SWEEPS = {2: 1, 3: 5}
"""At these orders this many of Jacobi's sweeps converge, and across a batch they beat LAPACK."""


def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eigenvalues, in no set order, and vectors. It reads the lower triangle, with zero for NaN."""
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)
    return _by_rotations(matrix) if len(matrix) in _SWEEPS else _in_library(matrix)


def _in_library(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False, sort_eigenvalues=False)
    return values, vectors


Entries = dict[tuple[int, int], jax.Array]


def _by_rotations(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each entry is a variable of its own, so that `vmap` runs the arithmetic along the batch."""
    n = len(matrix)
    pairs = [(i, j) for i in range(n) for j in range(n)]

    def rotate(_: jax.Array, state: tuple[Entries, Entries]) -> tuple[Entries, Entries]:
        """Zero entry (1, 0), and renumber so that the next pair comes there."""
        A, V = map(dict, state)
        half_gap, coupling = A[1, 1] / 2 - A[0, 0] / 2, A[1, 0]
        ratio = half_gap / coupling
        tan = jnp.where(ratio < 0, -1, 1) / (jnp.abs(ratio) + jnp.sqrt(1 + ratio**2))
        tan = jnp.where(coupling == 0, 0, tan)
        tan, cos = lax.optimization_barrier((tan, 1 / jnp.sqrt(1 + tan**2)))
        A[0, 0], A[1, 1], A[1, 0] = A[0, 0] - tan * coupling, A[1, 1] + tan * coupling, 0 * coupling
        for part, rows in ((A, range(2, n)), (V, range(n))):
            for i in rows:
                left, right = part[i, 0], part[i, 1]
                part[i, 0], part[i, 1] = cos * (left - tan * right), cos * (right + tan * left)
        return (
            {(i, j): A[max((i + 1) % n, (j + 1) % n), min((i + 1) % n, (j + 1) % n)] for i, j in A},
            {(i, j): V[i, (j + 1) % n] for i, j in V},
        )

    A = {(i, j): matrix[i, j] for i, j in pairs if i >= j}
    V = {(i, j): jnp.array(i == j, matrix.dtype) for i, j in pairs}
    A, V = repeat(_SWEEPS[n] * n * (n - 1) // 2, rotate, (A, V))
    vectors = jnp.stack([V[pair] for pair in pairs]).reshape(n, n)
    return jnp.stack([A[i, i] for i in range(n)]), vectors


def least_eigenvalue_bound(matrix: jax.Array) -> jax.Array:
    """A lower bound, within 0.2% of the norm at order 50, from a high power of the shifted matrix.

    Squaring takes a third of the time of LAPACK's eigenvalues, and vectorises across a batch.
    """
    shift = jnp.sqrt(jnp.sum(matrix**2))

    def square(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        power, logarithm, weight = carry
        size = jnp.sqrt(jnp.sum(power**2))
        unit = power * reciprocal(size)
        return dot(unit, unit), logarithm + weight * jnp.log(size), weight / 2

    shifted = shift * jnp.eye(len(matrix), dtype=matrix.dtype) - matrix
    start: tuple[jax.Array, ...] = (shifted, jnp.zeros_like(shift), jnp.ones_like(shift))
    return shift - jnp.exp(repeat(_SQUARINGS, square, start)[1])
