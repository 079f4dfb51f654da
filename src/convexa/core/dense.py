"""Dense products and factorisations, at full precision on every device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from convexa.core.batching import by_platform, put, take
from convexa.core.control import repeat

_SMALL_ORDER = 16
"""Up to this order plain loops multiply and factor matrices faster than a call to a library."""

_FOLDS, _FOLDED_LENGTHS = 16, range(2**12, 2**16)
"""XLA shares a sum of this length among threads, which costs more than folding it first."""

ROW_GROUP = 4
"""Rows that `combine_rows` adds per trip. A matrix's row count must be a multiple of it."""


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. GPUs and TPUs round the operands unless asked not to."""
    if a.ndim == b.ndim == 2 and 0 < len(b) <= _SMALL_ORDER:
        return sum((a[:, k : k + 1] * b[k : k + 1] for k in range(1, len(b))), a[:, :1] * b[:1])
    if min(a.ndim, b.ndim) == 1 and max(a.size, b.size) > _SMALL_ORDER**2:
        return _with_vector(a, b)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


@jax.jit
def _with_vector(a: jax.Array, b: jax.Array) -> jax.Array:
    """A CPU never rounds operands, but `HIGHEST` stops it reordering sums: up to 7 times slower."""
    return lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT),
        default=functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST),
    )


def rescale(row: jax.Array, matrix: jax.Array, column: jax.Array) -> jax.Array:
    """diag(row)·matrix·diag(column)."""
    return row[:, None] * (matrix * column[None, :])


def diagonal(matrix: jax.Array) -> jax.Array:
    """The diagonal as a strided slice, which traces and compiles faster than `jnp.diagonal`."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def largest(array: jax.Array, axis: int | None = None) -> jax.Array:
    """The largest magnitude, which is zero for an empty array."""
    return jnp.max(jnp.abs(array), axis=axis, initial=0)


def clamp(array: jax.Array, low: jax.Array | float, high: jax.Array | float) -> jax.Array:
    """`jnp.clip` in two instructions: XLA's minimum and maximum spend a dozen on NaN and −0."""
    raised = jnp.where(low > array, low, array)
    return jnp.where(high < raised, high, raised)


def reciprocal(array: jax.Array, at_zero: jax.Array | float = 1.0) -> jax.Array:
    """`1 / array` for sizes, some of which may be zero."""
    return jnp.where(array > 0, 1 / array, at_zero)


def quotient(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """top / bottom where bottom > 0, else zero, with a finite derivative either way."""
    return jnp.where(bottom > 0, top, 0) / jnp.where(bottom > 0, bottom, 1)


def power_of_two(size: jax.Array) -> jax.Array:
    """The largest power of two that is not above a positive size."""
    bits = jnp.finfo(size.dtype).nmant
    integers = lax.bitcast_convert_type(size, f"int{8 * size.dtype.itemsize}")
    return lax.bitcast_convert_type(integers >> bits << bits, size.dtype)


def unit_of(array: jax.Array, axis: int | None = None) -> jax.Array:
    """A power of two near the largest magnitude, or one for zeros. Dividing by it is exact."""
    size = lax.stop_gradient(largest(array, axis))
    return jnp.where(size >= jnp.finfo(size.dtype).tiny, power_of_two(size), 1)


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """The real part of aᴴb."""
    if len(a) not in _FOLDED_LENGTHS:
        return jnp.real(dot(jnp.conj(a), b))
    whole = len(a) // _FOLDS * _FOLDS
    u, v = jnp.conj(a[:whole]).reshape(_FOLDS, -1), b[:whole].reshape(_FOLDS, -1)
    folded = lax.optimization_barrier(sum((u[k] * v[k] for k in range(1, _FOLDS)), u[0] * v[0]))
    return jnp.real(jnp.sum(folded) + dot(jnp.conj(a[whole:]), b[whole:]))


def length(vector: jax.Array) -> jax.Array:
    """The Euclidean norm of a vector whose squares neither overflow nor underflow."""
    return jnp.sqrt(inner(vector, vector))


def norm(array: jax.Array, axis: int | None = None) -> jax.Array:
    """The Euclidean norm, at any scale."""
    unit = unit_of(array, axis)
    ratios = array / (unit if axis is None else jnp.expand_dims(unit, axis))
    return unit * jnp.sqrt(jnp.sum(ratios**2, axis))


def scaled(factor: jax.Array, vector: jax.Array) -> jax.Array:
    """A real factor times a vector that may be complex, even under strict promotion."""
    return jnp.asarray(factor).astype(vector.dtype) * vector


def noise(count: int, like: jax.Array) -> jax.Array:
    """Fixed vectors like this one, uniform on (−1, 1). `jax.random` compiles slowly."""
    bits = jnp.arange(1, count * len(like) + 1, dtype=jnp.uint32).reshape(count, -1)
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)
    return (bits.astype(jnp.float32) * 2.0**-31 - 1).astype(like.dtype)


def epsilon(array: jax.Array) -> float:
    """The spacing of the array's floating type at one."""
    return float(jnp.finfo(array.dtype).eps)


def inverse_cholesky(matrix: jax.Array) -> jax.Array:
    """The upper triangle T with Tᵀ·matrix·T = I. Not finite unless the matrix is definite."""
    order = len(matrix)
    if order > _SMALL_ORDER:
        return _invert_factor(matrix)
    if order > _SMALL_ORDER // 2:
        return _invert_by_halves(matrix)
    index = jnp.arange(order, dtype=jnp.int32)

    def eliminate(k: jax.Array, work: jax.Array) -> jax.Array:
        # Left of the diagonal `work` builds Tᵀ, and from the diagonal on it holds what remains.
        row = take(work, k)
        scale = lax.rsqrt(take(row, k))
        pivot_row = jnp.where(index == k, 1, row) * scale
        rest = jnp.where((index == k)[None, :], 0, work) - jnp.outer(row * scale, pivot_row)
        return put(jnp.where((index > k)[:, None], rest, work), k, pivot_row)

    return jnp.tril(repeat(order, eliminate, matrix)).T if order else matrix


def _invert_by_halves(matrix: jax.Array) -> jax.Array:
    """Two loops over a quarter of the matrix each take half the time of one over all of it."""
    half = len(matrix) // 2
    first = inverse_cholesky(matrix[:half, :half])
    link = dot(first.T, matrix[:half, half:])
    second = inverse_cholesky(matrix[half:, half:] - dot(link.T, link))
    return jnp.block([[first, -dot(dot(first, link), second)], [jnp.zeros_like(link.T), second]])


def is_well_pivoted(matrix: jax.Array, inverse_factor: jax.Array, power: float) -> jax.Array:
    """Whether each Cholesky pivot is at least epsilon**power of its diagonal entry."""
    return jnp.all(diagonal(inverse_factor) ** 2 * diagonal(matrix) < epsilon(matrix) ** -power)


def _invert_factor(matrix: jax.Array) -> jax.Array:
    # LAPACK stores by columns, so these two transposes save two copies.
    factor = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True).T


def is_positive_definite(matrix: jax.Array) -> jax.Array:
    """Whether a symmetric matrix has a Cholesky factor."""
    return jnp.all(diagonal(lax.linalg.cholesky(matrix, symmetrize_input=False)) > 0)


def lu_factor(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The packed LU factors and the row order."""
    packed, _, order = lax.linalg.lu(matrix)
    return packed, order


def lu_solve(factors: tuple[jax.Array, jax.Array], rhs: jax.Array) -> jax.Array:
    """Solve with the result of `lu_factor`."""
    packed, order = factors
    half = jax.scipy.linalg.solve_triangular(packed, rhs[order], lower=True, unit_diagonal=True)
    return jax.scipy.linalg.solve_triangular(packed, half)


def svd(matrix: jax.Array) -> Any:
    """The thin SVD. Entries that are not finite count as zero: LAPACK never returns on them."""
    return tuple(jnp.linalg.svd(jnp.where(jnp.isfinite(matrix), matrix, 0), full_matrices=False))


def combine_rows(
    start: jax.Array, weights: jax.Array, matrix: jax.Array, column: jax.Array, count: jax.Array
) -> jax.Array:
    """`start − Σ weights[k]·matrix[k, column]·matrix[k]`, where weights past `count` are zero.

    A CPU reads only the rows in use, a few at a time, which beats a matrix-vector product.
    """

    def add_group(group: jax.Array, total: jax.Array) -> jax.Array:
        for offset in range(ROW_GROUP):
            k = group * ROW_GROUP + offset
            row = take(matrix, k)
            total -= take(weights, k) * take(row, column) * row
        return total

    return by_platform(
        lambda: repeat(lax.div(count + (ROW_GROUP - 1), jnp.int32(ROW_GROUP)), add_group, start),
        lambda: start - dot(weights * take(matrix.T, column), matrix),
    )


def best_candidate(
    score: jax.Array, eligible: jax.Array, urgent: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Find the urgent entry, or failing that the eligible one, with about the highest score ≥ 0.

    Returns its index, whether there is one, and whether it is urgent. Flag, score and index share
    one integer, because one integer maximum is several times faster than an `argmax` on a CPU.
    """
    index = jnp.arange(len(score), dtype=jnp.int32)
    index_mask = (1 << (len(score) - 1).bit_length()) - 1
    urgent_bit = 1 << 30
    bits = lax.bitcast_convert_type(jnp.abs(score).astype(jnp.float32), jnp.int32) >> 1
    key = (bits & ~index_mask) | index
    best = _maximum(jnp.where(urgent, key | urgent_bit, jnp.where(eligible, key, -1)))
    return jnp.maximum(best, 0) & index_mask, best >= 0, best >= urgent_bit


def near_argmax(score: jax.Array) -> jax.Array:
    """The index of about the highest score, of either sign, found as in `best_candidate`."""
    index_mask = (1 << (len(score) - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(score.astype(jnp.float32), jnp.int32)
    ordered = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> 1) + (1 << 30)
    return _maximum((ordered & ~index_mask) | jnp.arange(len(score), dtype=jnp.int32)) & index_mask


def _maximum(keys: jax.Array) -> jax.Array:
    """XLA splits a reduction over more than 32 entries into scalar windows; two axes vectorise."""
    if len(keys) <= 32:
        return jnp.max(keys, initial=-1)
    whole = len(keys) // 8 * 8
    keys = lax.optimization_barrier(keys)
    lanes = jnp.max(keys[:whole].reshape(-1, 8), axis=0)
    return jnp.max(jnp.maximum(lanes, keys[-8:]))
