"""Linear least squares, for arrays and for operators."""

from typing import Any

import jax

from convexa.core import inputs
from convexa.core.inputs import Array
from convexa.core.loop import Recording
from convexa.core.operators import Products, as_operator, is_operator
from convexa.core.solution import starting_point
from convexa.linalg import lsmr
from convexa.linalg.fit import Data, LeastSquares
from convexa.linalg.fit_dense import solve_by_factoring
from convexa.linalg.fit_operator import solve_by_products
from convexa.linalg.rounds import Limits

_ROUNDING_CAP = 0.02
"""The rank cut keeps the rounding error of Ax below about this share of b, in any precision."""


def lstsq(
    A: Any,
    b: Array,
    *,
    ridge: Array = 0,
    weights: Array = None,
    rcond: Array = None,
    tol: Array = None,
    max_iter: Array = None,
    init: Any = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> LeastSquares:
    """Find the x of least norm that minimises Σ weights·(Ax − b)² + ridge·‖x‖².

    An array is factored, with the accuracy of Householder QR. A sparse matrix or an operator is
    solved by LSMR, and only that uses the options after `tol`.

    Args:
        A: An m × n array or sparse matrix, or an operator that knows its shape.
        b: A vector of length m, or a matrix of right-hand sides.
        ridge: The penalty on ‖x‖².
        weights: One per row, zero or more.
        rcond: Treat singular values of an array below `rcond` times the largest as zero. By default
            only rounding error is, after scaling the columns: a small column is not a missing one.
        tol: How near to orthogonal the residual must be to each column. For LSMR the default is
            1e-12, or 1e-6 in float32, and x is then within about κ²·tol.
        max_iter: A budget. If it runs out, the iterate reached is returned as `MAX_ITER`.
        init: An earlier `Solution`, or an x, to start from. It is used only with a ridge: without
            one, a start could add a null vector to the answer.
        history: How many iterations' values and residuals to record.
        iterates: Record x in the history too.
        progress: Show a tqdm bar.

    Returns:
        A `Solution` with a `rank`, differentiable in A, b, `ridge` and `weights`.

    Example:
        >>> fit = cx.lstsq([[1, 2], [2, 4], [3, 6]], [1, 2, 2])
        >>> print(70 * fit.x, fit.rank)
        [11. 22.] 1
    """
    given, iterative = A, is_operator(A)
    A = as_operator("A", A)
    m, n = A.known_shape("lstsq")
    sample = None if inputs.is_plain(given) else A.sample(_probe(b, n))
    arrays, result_dtype = inputs.promote({"A": sample, "b": b, "weights": weights}, ("b",))
    b, weights = arrays["b"], arrays.get("weights")
    inputs.require_shape("b", b, (m, *b.shape[1:2]), f"to match the {m} rows of A")
    if b.size == 0:
        raise ValueError("b has no columns")
    if weights is not None:
        inputs.require_shape("weights", weights, (m,), "one per row of A")
    ridge = inputs.scalar_option("ridge", ridge, may_be_zero=True)
    ridge = None if not isinstance(ridge, jax.Array) and ridge == 0 else inputs.cast(ridge, b.dtype)
    init = starting_point(init, (n, *b.shape[1:]), b.dtype, "like x")
    init = init if iterative and ridge is not None else None
    recording = Recording.of("lstsq", history, iterates, progress, result_dtype)
    limits = Limits.given(tol, max_iter, b.dtype)
    if iterative:
        if rcond is not None:
            raise ValueError("rcond needs A as a dense array; for an operator, use ridge")
        if tol is None:
            limits = limits._replace(tol=inputs.cast(lsmr.default_tol(b.dtype), b.dtype))
        both = Products.of(A, b.dtype)
        return solve_by_products(
            Data(both.times, both.flipped, b, weights, ridge), init, limits, recording
        )
    if rcond is not None:
        rcond = inputs.cast(inputs.scalar_option("rcond", rcond, may_be_zero=True), b.dtype)
    limits = limits._replace(cap=inputs.cast(_ROUNDING_CAP, b.dtype)) if tol is None else limits
    matrix = inputs.cast(inputs.as_array("A", A.todense()), b.dtype)
    return solve_by_factoring(matrix, b, weights, ridge, rcond, limits, recording)


def _probe(b: Array, n: int) -> jax.ShapeDtypeStruct:
    """The x that a function is tried on, to learn its type."""
    dtype = inputs.promote({"b": b}, ("b",))[0]["b"].dtype
    return jax.ShapeDtypeStruct((n,), dtype, weak_type=inputs.is_plain(b))
