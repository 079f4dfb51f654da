"""From a matrix, in whatever form the user has it, to an operator."""

import numbers
from typing import Any

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental import sparse
from jax.tree_util import Partial

from convexa.core import inputs
from convexa.core.operators.base import Dense, Function, Operator
from convexa.core.operators.sparse import Pattern, Scattered, Sparse


def operator(A: Any, *, shape: tuple[int, int] | None = None) -> Operator:
    """Turn a matrix or a linear function into a pytree for `jit`, `vmap` and `grad`.

    Solvers call this themselves. Call it first to plan a sparse matrix's storage only once, or to
    differentiate in its entries: they are the leaf `values`, in the order of `A.tocoo().data`.

    Args:
        A: An array, a SciPy sparse matrix, a `BCOO` or `BCSR`, or a function x ↦ Ax written in JAX.
        shape: The rows and columns of a function. Solvers of square systems can do without.

    Example:
        >>> import scipy.sparse
        >>> print(cx.operator(scipy.sparse.diags_array([1.0, 2.0])) @ [3, 4])
        [3. 8.]
    """
    return as_operator("A", A, shape)


def as_operator(name: str, A: Any, shape: tuple[int, int] | None = None) -> Operator:
    """`operator`, with errors that name the argument."""
    if shape is not None:
        if np.shape(shape) != (2,) or not all(isinstance(n, numbers.Integral) for n in shape):
            raise TypeError(f"shape must be two integers, rows and columns, but is {shape!r}")
        shape = (int(shape[0]), int(shape[1]))
    made = A if isinstance(A, Operator) else _convert(name, A, shape)
    if shape not in (None, made.shape):
        raise ValueError(f"shape is {shape}, but {name} has shape {made.shape}")
    if made.shape is not None and min(made.shape) < 1:
        raise ValueError(f"{name} is empty: it has shape {made.shape}")
    return made


def is_operator(A: Any) -> bool:
    """Whether a matrix argument is anything but a plain array."""
    return isinstance(A, Operator) or callable(A) or inputs.is_sparse(A)


def _convert(name: str, A: Any, shape: tuple[int, int] | None) -> Operator:
    if isinstance(A, scipy.sparse.linalg.LinearOperator):
        raise TypeError(f"{name} is a SciPy LinearOperator; write its product as a JAX function")
    if callable(A):
        return Function(Partial(A) if jax.tree_util.all_leaves([A]) else A, shape)
    if not inputs.is_sparse(A):
        return Dense(inputs.matrix(name, A, real=False))
    inputs.require_matrix(name, A.shape)
    if scipy.sparse.issparse(A):
        A = A.tocoo()
        return Sparse(A.data.copy(), Pattern(A.row.copy(), A.col.copy(), A.shape))
    with jax.ensure_compile_time_eval():
        A = A.to_bcoo() if isinstance(A, sparse.BCSR) else A
    if not isinstance(A, sparse.BCOO) or A.n_batch or A.n_dense:
        raise TypeError(f"{name} must be a BCOO or BCSR with two sparse axes, but is {A}")
    size = (A.shape[0], A.shape[1])
    if isinstance(A.indices, jax.core.Tracer) or not A.indices.is_fully_replicated:
        return Scattered(A.data, A.indices[:, 0], A.indices[:, 1], size)
    rows, columns = np.asarray(A.indices, np.int32).T
    real = (rows < size[0]) & (columns < size[1])  # JAX pads with indices out of range.
    values = A.data if real.all() else A.data[real]
    return Sparse(values, Pattern(rows[real], columns[real], size))
