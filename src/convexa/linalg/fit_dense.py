"""Least squares on an array, by factoring it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices
from convexa.core.control import vary_alike
from convexa.core.dense import dot, epsilon, largest, length, reciprocal, unit_of
from convexa.core.loop import Log, Recording
from convexa.core.solution import with_dtype
from convexa.core.status import Status, first_status, has_answer
from convexa.linalg import fit, pseudoinverse
from convexa.linalg.columns import each_column
from convexa.linalg.fit import Context, Data, LeastSquares, Pair, row_scales
from convexa.linalg.pseudoinverse import Factor
from convexa.linalg.rounds import Limits, Outcome
from convexa.linalg.system import report


def _parts(rows: jax.Array, m: int) -> int:
    return 1 if m % devices.shards(rows) else devices.shards(rows)


def _with_rows(own: jax.Array, added: jax.Array) -> jax.Array:
    """Both, dealt out so that on a mesh each device keeps its own rows. Zeros fill any gap."""
    parts, rest = _parts(own, len(own)), own.shape[1:]
    if not len(added):
        return own
    added = jnp.concatenate([added, jnp.zeros((-len(added) % parts, *rest), added.dtype)])
    shares = [rows.reshape(parts, -1, *rest) for rows in (own, added)]
    return jnp.concatenate(shares, axis=1).reshape(-1, *rest)


class _Factored(NamedTuple):
    """A dense matrix. A ridge adds rows √ridge·I to a tall one, and such columns to a wide one."""

    matrix: jax.Array
    factor: Factor
    ridge: jax.Array | None

    def padded(self, b: jax.Array) -> jax.Array:
        """b, with zeros for the added rows."""
        return _with_rows(b, jnp.zeros(len(self.matrix) - len(b), b.dtype))

    def solve(self, b: jax.Array, c: jax.Array) -> Pair:
        m, n, columns = len(b), len(c), self.matrix.shape[1]
        shift = jnp.zeros_like(c)
        if self.ridge is not None and columns > n:  # With a ridge, c only shifts x.
            shift = c * reciprocal(self.ridge, 0)
            b, c = b - dot(self.matrix[:, :n], shift), jnp.where(self.ridge > 0, 0, c)
        padded = (self.padded(b), jnp.pad(c, (0, columns - n)))
        r, x = self.without_ridge(*pseudoinverse.solve(self.matrix, self.factor, *padded), m, n)
        return r, x + shift

    def without_ridge(self, r: jax.Array, x: jax.Array, m: int, n: int) -> Pair:
        """Drop what the ridge added. The added columns' unknowns are r/√ridge."""
        if self.ridge is None or len(x) == n:
            parts = _parts(r, m)
            return r.reshape(parts, -1)[:, : m // parts].ravel(), x
        return jnp.where(self.ridge > 0, jnp.sqrt(self.ridge) * x[n:], r), x[:n]


def _transposed_dot(A: jax.Array, y: jax.Array) -> jax.Array:
    return dot(y, A)


@devices.solver("recording")
def solve_by_factoring(
    A: jax.Array,
    b: jax.Array,
    weights: jax.Array | None,
    ridge: jax.Array | None,
    rcond: jax.Array | None,
    limits: Limits,
    recording: Recording,
) -> LeastSquares:
    A, b, weights, ridge, rcond, limits = vary_alike((A, b, weights, ridge, rcond, limits))
    matrix, fixed_ridge, rcond, limits = lax.stop_gradient((A, ridge, rcond, limits))
    (m, n), scales = A.shape, row_scales(b, weights)
    matrix = matrix if weights is None else scales[:, None] * matrix
    if fixed_ridge is None:
        units, factor = pseudoinverse.factor_with_row_units(matrix, rcond)
        matrix, rank = matrix if m > n else units[:, None] * matrix, factor.rank
    else:
        added = jnp.sqrt(fixed_ridge) * jnp.eye(min(m, n), dtype=A.dtype)
        matrix = jnp.hstack([matrix, added]) if m < n else _with_rows(matrix, added)
        units, factor = jnp.ones_like(scales), pseudoinverse.factor(matrix, rcond)
        rank = factor.rank if m >= n else jnp.where(fixed_ridge > 0, n, factor.rank)
    inverse = _Factored(matrix, factor, fixed_ridge)
    context = Context(inverse, units, units * scales, rank < n)
    cut = pseudoinverse.default_rcond(matrix) if rcond is None else rcond
    cut = jnp.where(factor.rank < min(matrix.shape), cut, 0)
    sizes = factor.column_norms  # A given rcond is relative to the whole matrix.
    sizes = sizes if rcond is None else jnp.full_like(sizes, jnp.max(sizes))

    def solve(b: jax.Array, _: None) -> LeastSquares:
        target = context.scales * lax.stop_gradient(b)
        unit = unit_of(target)
        target = inverse.padded(target / unit)
        r, x, slope = pseudoinverse.fit(matrix, factor, target)
        error, status = _judge(sizes, target, x, slope, limits, cut)
        r, x = inverse.without_ridge(r, x, m, n)
        data = Data(Partial(dot, A), Partial(_transposed_dot, A), b, weights, ridge)
        answer, value = fit.differentiable(data, (unit * r, unit * x), context, has_answer(status))
        outcome = Outcome(jnp.where(jnp.isfinite(x), unit * x, 0), value, error, status)
        log = Log.start(x, recording.history, recording.iterates, None)
        return report(LeastSquares, answer, value, outcome, log, rank=None)

    solution = dataclasses.replace(each_column(solve, b, None), rank=rank)
    return with_dtype(solution, recording.dtype)


def _judge(
    sizes: jax.Array, b: jax.Array, x: jax.Array, slope: jax.Array, limits: Limits, cut: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradient, column by column, relative to the data. What the rank cut drops may stay."""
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
