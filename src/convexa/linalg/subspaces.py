"""The numerical rank of a dense matrix, and orthonormal bases of its range and null space.

Array shapes cannot depend on the rank, so a basis is padded with zero columns. Derivatives hold
the rank fixed, and do not turn the basis within its own span.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import devices, inputs
from convexa.core.batching import where_needed
from convexa.core.dense import dot, unit_of
from convexa.core.implicit import derivative_where, finite_part, shield
from convexa.core.inputs import Array
from convexa.linalg import pseudoinverse
from convexa.linalg.least_squares import lstsq
from convexa.linalg.pseudoinverse import Spectrum


class Subspace(NamedTuple):
    """The first `dimension` columns of `basis` are orthonormal, and the others are zero."""

    basis: jax.Array
    dimension: jax.Array


def rank(A: Array, *, rcond: Array = None) -> jax.Array:
    """The numerical rank, as `lstsq` judges it. It is −1 if A holds NaN or infinity.

    Example:
        >>> print(cx.rank([[1, 2], [2, 4]]), cx.rank([[1, 1e-20], [1, 2e-20]]))
        1 2
    """
    return _rank(*_checked(A, rcond)[:2])


def range_space(A: Array, *, rcond: Array = None) -> Subspace:
    """An m × min(m, n) basis of the vectors Ax.

    Example:
        >>> print(abs(cx.range_space([[3, 6], [4, 8]]).basis))
        [[0.6 0. ]
         [0.8 0. ]]
    """
    A, rcond, dtype = _checked(A, rcond)
    basis, dimension = _subspace(A, rcond, null=False)
    return Subspace(basis.astype(dtype), dimension)


def null_space(A: Array, *, rcond: Array = None) -> Subspace:
    """An n × n basis of the x with Ax = 0.

    Example:
        >>> print(abs(cx.null_space([[3, 4]]).basis))
        [[0.8 0. ]
         [0.6 0. ]]
    """
    A, rcond, dtype = _checked(A, rcond)
    inputs.refuse_past_dense_limit("this null space", (A.shape[1],) * 2)
    basis, dimension = _subspace(A, rcond, null=True)
    return Subspace(basis.astype(dtype), dimension)


def _checked(A: Array, rcond: Array) -> tuple[Any, Any, Any]:
    arrays, dtype = inputs.promote({"A": A}, ("A",))
    A = inputs.matrix("A", arrays["A"])
    if A.size == 0:
        raise ValueError(f"A is empty: it has shape {A.shape}")
    if rcond is not None:
        rcond = inputs.cast(inputs.scalar_option("rcond", rcond, may_be_zero=True), A.dtype)
    return A, rcond, dtype


@devices.solver()
def _rank(A: jax.Array, rcond: jax.Array | None) -> jax.Array:
    found = pseudoinverse.factor_with_row_units(*lax.stop_gradient((A, rcond)))[1].rank
    return jnp.where(jnp.all(jnp.isfinite(A)), found, -1)


def _spectrum(A: jax.Array, rcond: jax.Array | None) -> Spectrum:
    """Rows are scaled only if they are independent, when their sizes change neither subspace."""
    if rcond is not None:
        return pseudoinverse.decompose(A, rcond, equilibrate=False)
    cut = pseudoinverse.default_rcond(A)
    decompose = functools.partial(pseudoinverse.decompose, rcond=cut, equilibrate=True)
    if len(A) > A.shape[1]:
        return decompose(A)
    even = decompose(A / unit_of(A, axis=1)[:, None])
    return where_needed(~jnp.all(even.kept), decompose, A, even)


@devices.solver("null")
def _subspace(A: jax.Array, rcond: jax.Array | None, null: bool) -> Subspace:
    finite = jnp.all(jnp.isfinite(A))
    A, rcond = derivative_where(finite, finite_part(A)), lax.stop_gradient(rcond)
    spectrum = _spectrum(lax.stop_gradient(A), rcond)
    dimension = jnp.sum(spectrum.kept, dtype=jnp.int32)
    basis = _attach_range(jnp.where(spectrum.kept[None, :], spectrum.U, 0), A, rcond)
    if null:
        n = A.shape[1]
        dimension = n - dimension
        last_first = pseudoinverse.row_space(spectrum, complete=True)[1][:, ::-1]
        used = jnp.arange(n, dtype=jnp.int32) < dimension
        basis = _attach_null(jnp.where(used[None, :], last_first, 0), basis, A, rcond)
    return Subspace(jnp.where(finite, basis, jnp.nan), jnp.where(finite, dimension, -1))


@jax.custom_jvp
def _range_of(U: jax.Array, A: jax.Array, rcond: Any) -> jax.Array:
    return U


@_range_of.defjvp
def _range_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """dU = (I − UUᵀ)·dA·A⁺U."""
    U, (_, A, rcond) = _attach_range(*primals), primals
    moved = dot(tangents[1], lstsq(A, U, rcond=rcond).x)
    return U, moved - dot(U, dot(U.T, moved))


@jax.custom_jvp
def _null_of(N: jax.Array, U: jax.Array, A: jax.Array, rcond: Any) -> jax.Array:
    return N


@_null_of.defjvp
def _null_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """dN = −A⁺·dA·N, where A⁺ = A⁺UUᵀ."""
    N, (_, U, A, rcond) = _attach_null(*primals), primals
    return N, -dot(lstsq(A, U, rcond=rcond).x, dot(dot(U.T, tangents[2]), N))


_attach_range, _attach_null = shield(_range_of), shield(_null_of)
