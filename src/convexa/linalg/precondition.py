"""Preconditioners: positive definite approximations M of A⁻¹, for the `M` of `cg` and its kin.

They change how fast a solver converges, never its answer, so they carry no derivative.
"""

import abc
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.dense import diagonal, dot, epsilon, reciprocal, scaled, svd
from convexa.core.inputs import Array
from convexa.core.operators import Operator, as_operator, is_operator
from convexa.core.trees import STATIC, pytree
from convexa.linalg import reflectors
from convexa.linalg.system import positive

__all__ = ["Preconditioner", "block_jacobi", "jacobi", "nystrom"]


class Preconditioner(Operator):
    """An operator M = CCᴴ that also knows C and its own determinant, as `logdet` needs."""

    @abc.abstractmethod
    def times(self, v: jax.Array) -> jax.Array:
        """Mv."""

    @abc.abstractmethod
    def root(self, v: jax.Array) -> jax.Array:
        """Cv."""

    @abc.abstractmethod
    def log_determinant(self) -> jax.Array:
        """ln det M."""

    @property
    def T(self) -> Self:
        return jax.tree.map(jnp.conj, self)

    def astype(self, dtype: Any) -> Self:
        """This operator at the precision of `dtype`."""
        real = jnp.finfo(dtype).dtype
        return jax.tree.map(
            lambda leaf: inputs.cast(leaf, dtype if jnp.iscomplexobj(leaf) else real), self
        )

    def bind(self, like: jax.ShapeDtypeStruct) -> Partial:
        return Partial(type(self).times, self.astype(like.dtype))


@pytree
class _Diagonal(Preconditioner):
    weights: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape[-1], self.weights.shape[-1]

    def times(self, v: jax.Array) -> jax.Array:
        return scaled(self.weights, v)

    def root(self, v: jax.Array) -> jax.Array:
        return scaled(jnp.sqrt(self.weights), v)

    def log_determinant(self) -> jax.Array:
        return jnp.sum(jnp.log(self.weights))


@pytree
class _Blocks(Preconditioner):
    inverses: jax.Array
    roots: jax.Array
    order: int = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> tuple[int, int]:
        return self.order, self.order

    def _multiply(self, blocks: jax.Array, v: jax.Array) -> jax.Array:
        count, size, _ = blocks.shape
        parts = jnp.pad(v, (0, count * size - self.order)).reshape(count, size, 1)
        return jax.vmap(dot)(blocks.astype(v.dtype), parts).ravel()[: self.order]

    def times(self, v: jax.Array) -> jax.Array:
        return self._multiply(self.inverses, v)

    def root(self, v: jax.Array) -> jax.Array:
        return self._multiply(self.roots, v)

    def log_determinant(self) -> jax.Array:
        return 2 * jnp.sum(jnp.log(jax.vmap(diagonal)(self.roots).real.ravel()[: self.order]))


@pytree
class _LowRank(Preconditioner):
    """The identity, but with the eigenvalue `gains[k]` along `basis[:, k]`."""

    basis: jax.Array
    gains: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.basis.shape[-2], self.basis.shape[-2]

    def _stretch(self, gains: jax.Array, v: jax.Array) -> jax.Array:
        basis = self.basis.astype(v.dtype)
        return v + dot(basis, scaled(gains - 1, dot(v, jnp.conj(basis))))

    def times(self, v: jax.Array) -> jax.Array:
        return self._stretch(self.gains, v)

    def root(self, v: jax.Array) -> jax.Array:
        return self._stretch(jnp.sqrt(self.gains), v)

    def log_determinant(self) -> jax.Array:
        return jnp.sum(jnp.log(self.gains))


def jacobi(A: Any) -> Preconditioner:
    """M = 1/|diag A|. Pass a matrix, or its diagonal as a vector or as a pytree like b.

    Example:
        >>> A = [[1, 0], [0, 1000]]
        >>> print(cx.cg(A, [1, 1], M=cx.precondition.jacobi(A)).iterations)
        1
    """
    if not is_operator(A):
        is_array = inputs.is_plain(A) or hasattr(A, "__array__")
        A = inputs.as_array("A", A, real=False) if is_array else ravel_pytree(A)[0]
    is_vector = not is_operator(A) and np.ndim(A) == 1
    return _jacobi(_floating(A if is_vector else _blocks_of(A, 1)[0].ravel()))


@devices.solver()
def _jacobi(entries: jax.Array) -> _Diagonal:
    return _Diagonal(1 / positive(jnp.abs(lax.stop_gradient(entries))))


def block_jacobi(A: Any, size: int) -> Preconditioner:
    """M inverts A's diagonal blocks of order `size`, the last of which may be smaller.

    Of a block that is not positive definite, only the diagonal is used.

    Example:
        >>> A = [[4, 1, 0], [1, 3, 0], [0, 0, 9]]
        >>> print(cx.cg(A, [1, 2, 3], M=cx.precondition.block_jacobi(A, 2)).iterations)
        1
    """
    blocks, order = _blocks_of(A, inputs.static_count("size", size, least=1))
    return _block_jacobi(_floating(blocks), order)


def _blocks_of(A: Any, size: int) -> tuple[jax.Array, int]:
    A = as_operator("A", A)
    if A.shape is not None:
        inputs.require_shape("A", A, (A.shape[0],) * 2, "as it is Hermitian")
        size = min(size, A.shape[0])
        inputs.refuse_past_dense_limit("this preconditioner", (A.shape[0], size))
    blocks = A.blocks(size)
    if blocks is None or A.shape is None:
        raise TypeError(
            "A is a function, which has no entries to read:"
            " pass its diagonal to jacobi, or use nystrom"
        )
    return blocks, A.shape[0]


def _floating(array: Any) -> Any:
    return inputs.promote({"A": array}, (), real=False)[0]["A"]


@devices.solver("order")
def _block_jacobi(blocks: jax.Array, order: int) -> _Blocks:
    blocks = lax.stop_gradient(blocks)
    count, size, _ = blocks.shape
    sizes = positive(jnp.abs(jax.vmap(diagonal)(blocks)))
    padding = jnp.arange(count * size).reshape(count, size) >= order
    roots = jax.vmap(_inverse_root)(blocks + jax.vmap(jnp.diag)(padding.astype(blocks.dtype)))
    definite = jnp.all(jnp.isfinite(roots), axis=(1, 2), keepdims=True)
    roots = jnp.where(definite, roots, jax.vmap(jnp.diag)(lax.rsqrt(sizes)).astype(roots.dtype))
    return _Blocks(jax.vmap(dot)(roots, jnp.conj(roots).mT), roots, order)


def _inverse_root(block: jax.Array) -> jax.Array:
    one = jnp.eye(len(block), dtype=block.dtype)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(block), one, lower=True, trans="C")


def nystrom(A: Any, rank: int, *, key: jax.Array, shift: Array = 0.0) -> Preconditioner:
    """M flattens A's `rank` largest eigenvalues, found from that many products with random vectors.

    It suits a kernel matrix plus noise, A = K + shift·I. Give `shift`, so that only K is sketched.

    Example:
        >>> import jax
        >>> A = jax.numpy.ones((50, 50)) + 0.1 * jax.numpy.eye(50)
        >>> M = cx.precondition.nystrom(A, 3, key=jax.random.key(0), shift=0.1)
        >>> print(cx.cg(A, jax.numpy.arange(50), M=M, tol=1e-3).iterations)
        1
    """
    A = as_operator("A", A)
    n = A.known_shape("nystrom")[0]
    inputs.require_shape("A", A, (n, n), "as it is Hermitian")
    rank = min(inputs.static_count("rank", rank, least=1), n)
    inputs.refuse_past_dense_limit("this preconditioner", (n, rank))
    like = jax.ShapeDtypeStruct((n,), _floating(A.sample()).dtype)
    shift = inputs.scalar_option("shift", shift, may_be_zero=True)
    return _nystrom(
        A.bind(like),
        inputs.random_key(key),
        inputs.cast(shift, jnp.finfo(like.dtype).dtype),
        like,
        rank,
    )


@devices.solver("like", "rank")
def _nystrom(
    A: Partial, key: jax.Array, shift: jax.Array, like: jax.ShapeDtypeStruct, rank: int
) -> _LowRank:
    A, shift = lax.stop_gradient((A, shift))
    probes = reflectors.factor(
        jax.random.normal(key, (*like.shape, rank), like.dtype), False, False
    )[0]
    sketch = jax.vmap(A, 1, 1)(probes) - scaled(shift, probes)
    # K ≈ sketch·core⁺·sketchᴴ, without the part of the core that is rounding error.
    vectors, core, _ = svd(dot(jnp.conj(probes).T, sketch))
    kept = core > 16 * epsilon(core) * (core[0] + shift)
    weights = jnp.where(kept, jnp.sqrt(reciprocal(core)), 0)
    basis, roots, _ = svd(scaled(weights[None, :], dot(sketch, vectors)))
    eigenvalues = positive(roots**2 + shift)
    # A smaller gain would be lost in the rounding of the identity beside it.
    return _LowRank(basis, jnp.maximum(jnp.min(eigenvalues) / eigenvalues, 64 * epsilon(core)))
