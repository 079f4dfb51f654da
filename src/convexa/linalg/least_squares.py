"""Linear least squares, for arrays and for operators."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import inputs
from convexa.core.control import vary_alike
from convexa.core.dense import dot, epsilon, largest, length, reciprocal, unit_of
from convexa.core.inputs import Array
from convexa.core.loop import Log
from convexa.core.operators import as_operator, is_operator
from convexa.core.progress import Meter
from convexa.core.solution import Solution, extends_solution, with_dtype
from convexa.core.status import Status, first_status, has_answer
from convexa.linalg import fit, lsmr, pseudoinverse
from convexa.linalg.columns import each_column
from convexa.linalg.fit import Context, Data, Pair
from convexa.linalg.lsmr import Lsmr
from convexa.linalg.pseudoinverse import Factor
from convexa.linalg.rounds import Limits, Outcome
from convexa.linalg.system import Settings, guarded, report

_ROUNDING_CAP = 0.02
"""The rank cut keeps the rounding error of Ax below about this share of b, in any precision."""


@extends_solution
class LeastSquares(Solution):
    """A `Solution` with the numerical `rank` of the weighted matrix, or `None` for an operator."""

    rank: jax.Array | None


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
        tol: How near to orthogonal the residual must be to each column.
        max_iter: A budget. If it runs out, the iterate reached is returned as `MAX_ITER`.
        init: An earlier `Solution`, or an x, to start from. It is used only with a ridge: without
            one, a start could add a null vector to the answer.
        history: How many iterations' values and residuals to record.
        iterates: Record x in the history too.
        progress: Show a tqdm bar.

    Returns:
        A `Solution` with a `rank`, differentiable in A, b, `ridge` and `weights`.

    Example:
        >>> import convexa as cx
        >>> fit = cx.lstsq([[1, 2], [2, 4], [3, 6]], [1, 2, 2])
        >>> print((70 * fit.x).round(3), fit.rank)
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
    if init is not None:
        init = inputs.as_array("init", init.x if isinstance(init, Solution) else init)
        inputs.require_shape("init", init, (n, *b.shape[1:]), "like x")
        init = inputs.cast(init, b.dtype) if iterative and ridge is not None else None
    length = inputs.static_count("history", history)
    settings = Settings("lstsq", length, bool(iterates), bool(progress), result_dtype)
    limits = Limits.given(tol, max_iter, b.dtype)
    if iterative:
        if rcond is not None:
            raise ValueError("rcond needs A as a dense array; for an operator, use ridge")
        A, At = (op.bind(jax.ShapeDtypeStruct((size,), b.dtype)) for op, size in ((A, n), (A.T, m)))
        return _by_products(Data(A, At, b, weights, ridge), init, limits, settings)
    if rcond is not None:
        rcond = inputs.cast(inputs.scalar_option("rcond", rcond, may_be_zero=True), b.dtype)
    limits = limits._replace(cap=inputs.cast(_ROUNDING_CAP, b.dtype)) if tol is None else limits
    matrix = inputs.cast(inputs.as_array("A", A.values), b.dtype)
    return _by_factoring(matrix, b, weights, ridge, rcond, limits, settings)


def _probe(b: Array, n: int) -> jax.ShapeDtypeStruct:
    """The x that a function is tried on, to learn its type."""
    dtype = inputs.promote({"b": b}, ("b",))[0]["b"].dtype
    return jax.ShapeDtypeStruct((n,), dtype, weak_type=inputs.is_plain(b))


def _scales(b: jax.Array, weights: jax.Array | None) -> jax.Array:
    return jnp.ones(len(b), b.dtype) if weights is None else jnp.sqrt(lax.stop_gradient(weights))


class _Factored(NamedTuple):
    """A dense matrix. A ridge adds rows √ridge·I to a tall one, and such columns to a wide one."""

    matrix: jax.Array
    factor: Factor
    ridge: jax.Array | None

    def solve(self, b: jax.Array, c: jax.Array) -> Pair:
        m, n = len(b), len(c)
        rows, columns = self.matrix.shape
        shift = jnp.zeros_like(c)
        if self.ridge is not None and columns > n:  # With a ridge, c only shifts x.
            shift = c * reciprocal(self.ridge, 0)
            b, c = b - dot(self.matrix[:, :n], shift), jnp.where(self.ridge > 0, 0, c)
        padded = (jnp.pad(b, (0, rows - m)), jnp.pad(c, (0, columns - n)))
        r, x = self.without_ridge(*pseudoinverse.solve(self.matrix, self.factor, *padded), m, n)
        return r, x + shift

    def without_ridge(self, r: jax.Array, x: jax.Array, m: int, n: int) -> Pair:
        """Drop what the ridge added. The added columns' unknowns are r/√ridge."""
        if self.ridge is None or len(x) == n:
            return r[:m], x
        return jnp.where(self.ridge > 0, jnp.sqrt(self.ridge) * x[n:], r), x[:n]


def _transposed_dot(A: jax.Array, y: jax.Array) -> jax.Array:
    return dot(y, A)


@functools.partial(jax.jit, static_argnames="settings")
def _by_factoring(
    A: jax.Array,
    b: jax.Array,
    weights: jax.Array | None,
    ridge: jax.Array | None,
    rcond: jax.Array | None,
    limits: Limits,
    settings: Settings,
) -> LeastSquares:
    A, b, weights, ridge, rcond, limits = vary_alike((A, b, weights, ridge, rcond, limits))
    matrix, fixed_ridge, rcond, limits = lax.stop_gradient((A, ridge, rcond, limits))
    (m, n), scales = A.shape, _scales(b, weights)
    matrix = matrix if weights is None else scales[:, None] * matrix
    if fixed_ridge is None:
        units, factor = pseudoinverse.factor_with_row_units(matrix, rcond)
        matrix, rank = matrix if m > n else units[:, None] * matrix, factor.rank
    else:
        added = jnp.sqrt(fixed_ridge) * jnp.eye(min(m, n), dtype=A.dtype)
        matrix = jnp.concatenate([matrix, added], axis=int(m < n))
        units, factor = jnp.ones_like(scales), pseudoinverse.factor(matrix, rcond)
        rank = factor.rank if m >= n else jnp.where(fixed_ridge > 0, n, factor.rank)
    inverse = _Factored(matrix, factor, fixed_ridge)
    context = Context(inverse, units, units * scales, rank < n)
    cut = pseudoinverse.default_rcond(matrix) if rcond is None else rcond
    cut = jnp.where(factor.rank < min(matrix.shape), cut, 0)

    def solve(b: jax.Array, _: None) -> LeastSquares:
        target = context.scales * lax.stop_gradient(b)
        unit = unit_of(target)
        target = jnp.pad(target / unit, (0, len(matrix) - m))
        r, x, slope = pseudoinverse.fit(matrix, factor, target)
        error, status = _judge(factor.column_norms, target, x, slope, limits, cut)
        r, x = inverse.without_ridge(r, x, m, n)
        data = Data(Partial(dot, A), Partial(_transposed_dot, A), b, weights, ridge)
        answer, value = fit.differentiable(data, (unit * r, unit * x), context, has_answer(status))
        outcome = Outcome(jnp.where(jnp.isfinite(x), unit * x, 0), value, error, status)
        log = Log.start(x, settings.history, settings.iterates, None)
        return report(LeastSquares, answer, value, outcome, log, rank=None)

    solution = dataclasses.replace(each_column(solve, b, None), rank=rank)
    return with_dtype(solution, settings.dtype)


def _judge(
    sizes: jax.Array, b: jax.Array, x: jax.Array, slope: jax.Array, limits: Limits, cut: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradient, column by column, relative to the data. What the rank's cut drops may remain."""
    per_b = reciprocal(length(b))
    error = largest(slope * reciprocal(sizes)) * per_b
    rounding = 8 * epsilon(x) * jnp.sum(sizes * jnp.abs(x)) * per_b
    dropped = cut * jnp.where(cut > 0.0, len(x) ** 0.5, 0)
    return error, first_status(
        (
            ~jnp.isfinite(jnp.sum(sizes) + jnp.sum(b)) | ~(limits.tol > 0) | ~(cut >= 0),
            Status.INVALID_INPUT,
        ),
        (
            error <= limits.tol + jnp.minimum(rounding, limits.cap - limits.tol) + dropped,
            Status.SOLVED,
        ),
        otherwise=Status.NOT_CONVERGED,
    )


class _Products(NamedTuple):
    """An operator, with its rows scaled and the rows √ridge·I beneath them."""

    A: Partial
    At: Partial
    scales: jax.Array
    damping: jax.Array | None
    limits: Limits

    def times(self, x: jax.Array) -> jax.Array:
        image = self.scales * self.A(x)
        return image if self.damping is None else jnp.concatenate([image, self.damping * x])

    def transposed_times(self, y: jax.Array) -> jax.Array:
        m = len(self.scales)
        image = self.At(self.scales * y[:m])
        return image if self.damping is None else image + self.damping * y[m:]

    def both(self) -> Lsmr:
        return Lsmr(Partial(_Products.times, self), Partial(_Products.transposed_times, self))

    def padded(self, b: jax.Array, n: int) -> jax.Array:
        return b if self.damping is None else jnp.pad(b, (0, n))

    def solve(self, b: jax.Array, c: jax.Array) -> Pair:
        def fitted(products: Lsmr, target: jax.Array) -> jax.Array:
            outcome, _ = lsmr.solve(
                products, target, None, self.limits, Log.start(c, 0, False, None)
            )
            return jnp.where(outcome.status == Status.SOLVED.value, outcome.x, jnp.nan)

        A, At = self.both()
        x = fitted(Lsmr(A, At), self.padded(b, len(c)) + fitted(Lsmr(At, A), c))
        return b - self.scales * self.A(x), x


@functools.partial(jax.jit, static_argnames="settings")
def _by_products(
    data: Data, init: jax.Array | None, limits: Limits, settings: Settings
) -> LeastSquares:
    data, init, limits = vary_alike((data, init, limits))
    fixed, init, limits = lax.stop_gradient((data, init, limits))
    scales = _scales(fixed.b, fixed.weights)
    damping = None if fixed.ridge is None else jnp.sqrt(fixed.ridge)
    products = _Products(fixed.A, fixed.At, scales, damping, limits.for_derivative())
    like = jax.eval_shape(fixed.At, scales)
    unique = jnp.bool(False) if fixed.ridge is None else fixed.ridge > 0
    context = Context(products, jnp.ones_like(scales), scales, ~unique)
    data = data._replace(A=guarded(data.A, like), At=guarded(data.At, scales))

    def solve(b: jax.Array, init: jax.Array | None) -> LeastSquares:
        target = scales * lax.stop_gradient(b)
        meter = Meter(settings.name) if settings.progress else None
        log = Log.start(like, settings.history, settings.iterates, meter)
        init = None if init is None else jnp.where(unique, init, 0)
        outcome, log = lsmr.solve(
            products.both(), products.padded(target, like.size), init, limits, log
        )
        if meter is not None:
            meter.close(outcome.residual)
        root = (target - scales * fixed.A(outcome.x), outcome.x)
        x, value = fit.differentiable(data._replace(b=b), root, context, has_answer(outcome.status))
        return report(LeastSquares, x, value, outcome, log, rank=None)

    return with_dtype(each_column(solve, data.b, init), settings.dtype)
