"""Apply a dense matrix's pseudoinverse, as accurately as Householder QR does.

Each route finds T with orthonormal columns in A·T, so that (AᵀA)⁺ = TTᵀ. Solves then refine
x ← x + TTᵀAᵀ(b − Ax). Cholesky is the fastest route, and is kept only if its own factor proves the
matrix well-conditioned. QR is next, and only a matrix that may have lost rank gets an SVD.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import where_needed
from convexa.core.control import while_loop
from convexa.core.dense import (
    diagonal,
    dot,
    epsilon,
    inverse_cholesky,
    largest,
    norm,
    reciprocal,
    svd,
    unit_of,
)
from convexa.linalg import reflectors

_MOST_PASSES = 30


class Factor(NamedTuple):
    """(AᵀA)⁺ = TTᵀ. `condition` bounds κ² of A with unit columns; it is infinite if not proved."""

    T: jax.Array
    rank: jax.Array
    column_norms: jax.Array
    condition: jax.Array


def default_rcond(A: jax.Array) -> float:
    """Rounding errors add up like a random walk. NumPy's eps·m is 1% for 10⁵ rows in float32."""
    return epsilon(A) * (4 + 2 * max(A.shape) ** 0.5)


def factor(A: jax.Array, rcond: jax.Array | None) -> Factor:
    """The rank is that of A with columns of one size. A given `rcond` applies to A itself."""
    if rcond is not None:
        return _by_svd(A, rcond, equilibrate=False)
    quick, proved = _by_cholesky(A)
    return where_needed(~proved, _carefully, A, quick)


def factor_with_row_units(A: jax.Array, rcond: jax.Array | None) -> tuple[jax.Array, Factor]:
    """Row scales that do not change the solution, and the factor of the scaled matrix.

    Independent rows are all met exactly, so their sizes do not matter, and must not hide them.
    """
    ones = jnp.ones_like(A[:, 0])
    if len(A) > A.shape[1] or rcond is not None:
        return ones, factor(A, rcond)
    units = 1 / unit_of(A, axis=1)
    even = factor(units[:, None] * A, None)

    def as_given(A: jax.Array) -> tuple[jax.Array, Factor]:
        return jnp.ones_like(A[:, 0]), _by_svd(A, default_rcond(A))

    return where_needed(even.rank < len(A), as_given, A, (units, even))


def _by_cholesky(A: jax.Array) -> tuple[Factor, jax.Array]:
    """One refinement leaves an error of (κ²ε)², which is below QR's κε if κ³ < 1/ε."""
    tall = len(A) >= A.shape[1]
    gram = dot(A.T, A) if tall else dot(A, A.T)
    root = inverse_cholesky(gram)
    squares = diagonal(gram)
    sizes = jnp.sqrt(squares)
    # Bounds on the norms of the equilibrated Gram matrix and of its inverse.
    greatest = jnp.max(dot(jnp.abs(gram), 1 / sizes) / sizes)
    condition = greatest * jnp.sum(dot(squares, root**2))
    safe = jnp.finfo(A.dtype).max ** 0.75
    in_range = jnp.all((squares < safe) & (squares > 1 / safe))
    proved = in_range & (condition < epsilon(A) ** (-2 / 3) / 4)
    T, columns = (root, sizes) if tall else (dot(A.T, dot(root, root.T)), norm(A, axis=0))
    return Factor(T, jnp.int32(len(gram)), columns, condition), proved


def _unproved(A: jax.Array) -> jax.Array:
    return jnp.array(jnp.inf, A.dtype)


def _carefully(A: jax.Array) -> Factor:
    rcond = default_rcond(A)
    if len(A) < A.shape[1]:
        return _by_svd(A, rcond)
    R = reflectors.triangle(A)
    sizes = norm(R, axis=0)
    inverse = _invert_triangle(R * reciprocal(sizes)[None, :])
    full_rank = (len(R) * jnp.sum(inverse**2)) ** 0.5 * rcond < 1
    by_qr = Factor(inverse * reciprocal(sizes)[:, None], jnp.int32(len(R)), sizes, _unproved(A))
    return where_needed(~full_rank, lambda R: _by_svd(R, rcond), R, by_qr)


def _invert_triangle(R: jax.Array) -> jax.Array:
    return lax.linalg.triangular_solve(R, jnp.eye(len(R), dtype=R.dtype), left_side=True)


class Spectrum(NamedTuple):
    """A = U·diag(singular)·Vᵀ·diag(units), but for the singular values that are not `kept`."""

    U: jax.Array
    singular: jax.Array
    V: jax.Array
    units: jax.Array
    kept: jax.Array


def decompose(A: jax.Array, rcond: jax.Array | float, equilibrate: bool) -> Spectrum:
    """The SVD that decides the rank."""
    units = unit_of(norm(A, axis=0)[None, :], axis=0) if equilibrate else jnp.ones_like(A[0])
    U, singular, Vt = svd(A / units[None, :])
    kept = singular > rcond * singular[0]
    V = jnp.where(kept[None, :] & jnp.any(A != 0, axis=0)[:, None], Vt.T, 0)
    return Spectrum(U, singular, V, units, kept)


def row_space(spectrum: Spectrum, complete: bool) -> tuple[jax.Array, ...]:
    """Weights near `units`, and the pivoted QR of diag(weights)·V, which spans A's rows.

    A column that no other can replace is zero in every null vector, so its weight is free. Left
    tiny, it would magnify the rounding error of those zeros.
    """
    _, singular, V, units, kept = spectrum
    likely = lax.top_k(jnp.sum(V**2, axis=1), V.shape[1])[1]
    null_part = jax.nn.one_hot(likely, len(V), dtype=V.dtype) - dot(V[likely], V.T)
    condition = singular[0] / jnp.min(jnp.where(kept, singular, jnp.inf))
    noise = default_rcond(V) * jnp.minimum(2 * condition, epsilon(V) ** -0.25)
    alone = jnp.zeros(len(V), bool).at[likely].set(norm(null_part, axis=1) <= noise)
    greatest = largest(jnp.where(alone | jnp.all(V == 0, axis=1), 0, units))
    weights = jnp.where(alone, jnp.where(greatest > 0, greatest, 1), units)
    by_size = jnp.argsort(-weights)  # With the large rows first, QR is accurate row by row.
    Q, R, order = reflectors.factor((weights[:, None] * V)[by_size], complete, pivoting=True)
    return weights, Q[jnp.argsort(by_size)], R, order


def _by_svd(A: jax.Array, rcond: jax.Array | float, equilibrate: bool = True) -> Factor:
    spectrum = decompose(A, rcond, equilibrate)
    _, singular, T, units, kept = spectrum
    gains = jnp.where(kept, 1 / singular, 0)
    if equilibrate:  # The least norm is in the caller's units.
        weights, Q, R, order = row_space(spectrum, complete=False)
        R += jnp.diag(jnp.where(kept[order], 0, 1).astype(R.dtype))
        T, gains = (weights / units)[:, None] * dot(Q, _invert_triangle(R).T), gains[order]
    return Factor(T * gains[None, :], jnp.sum(kept, dtype=jnp.int32), norm(A, axis=0), _unproved(A))


def fit(A: jax.Array, factor: Factor, b: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """r = b − Ax, the x of least norm that minimises it, and Aᵀr."""
    T = factor.T
    x = dot(T, dot(dot(b, A), T))
    r = b - dot(A, x)
    slope = dot(r, A)
    # If the factor is this good, x meets the optimality conditions before its last correction.
    quick = (r, x + dot(T, dot(slope, T)), slope)
    return where_needed(_is_rough(factor), _refine, (A, T, b, jnp.zeros_like(x), quick[1]), quick)


def solve(A: jax.Array, factor: Factor, b: jax.Array, c: jax.Array) -> tuple[jax.Array, jax.Array]:
    """r = b − Ax, and the x of least norm that minimises ½‖b − Ax‖² − cᵀx."""
    # In reverse mode b is zero, and that saves reading A once.
    pull = where_needed(jnp.any(b != 0), lambda pair: dot(*pair), (b, A), jnp.zeros_like(c))
    x = dot(factor.T, dot(pull + c, factor.T))
    operands = (A, factor.T, b, c, x)
    return where_needed(_is_rough(factor), lambda it: _refine(it)[:2], operands, (b - dot(A, x), x))


def _is_rough(factor: Factor) -> jax.Array:
    """Whether an unrefined solve could lose more than a third of the digits."""
    return ~(factor.condition < epsilon(factor.T) ** (-1 / 3))


def _refine(operands: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Refine for as long as the steps shrink. Returns r, x and Aᵀr + c."""
    A, T, b, c, x = operands

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, x, _, gap, _, passes = state
        x += dot(T, gap)
        r = b - dot(A, x)
        slope = dot(r, A) + c
        return r, x, slope, dot(slope, T), largest(gap), passes + 1

    def shrinking(state: tuple[jax.Array, ...]) -> jax.Array:
        *_, gap, before, passes = state
        return (passes < 2) | ((largest(gap) < before / 2) & (passes < _MOST_PASSES))

    start: tuple[jax.Array, ...] = (
        b,
        x,
        c,
        jnp.zeros_like(T[0]),
        jnp.zeros_like(x[0]),
        jnp.int32(0),
    )
    r, x, slope, *_ = while_loop(shrinking, step, start)
    return r, x, slope
