"""Log-determinants: exact for an array, and estimated for an operator."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.control import nan_unless, vary_alike
from convexa.core.dense import diagonal, epsilon, inverse_cholesky
from convexa.core.implicit import finite_part, optimal_value
from convexa.core.inputs import Array
from convexa.core.loop import Log, Recording, Snapshot, final_status, iterate
from convexa.core.operators import as_operator, is_operator, transposed
from convexa.core.solution import Solution, extends_solution, with_dtype
from convexa.core.status import Status, first_status, has_answer
from convexa.linalg.definite import invert_definite, is_invertible
from convexa.linalg.methods import ConjugateGradient, Descent
from convexa.linalg.precondition import Preconditioner
from convexa.linalg.rounds import Limits, patience
from convexa.linalg.system import Hermitian, guarded, identity, solve_system

_LOG_SHIFTS = np.arange(-48, 49)
"""The trapezoid rule on these nodes is exact to 1e-8 for eigenvalues within 1e±13 of their mean."""


@extends_solution
class Estimate(Solution):
    """A `Solution` whose `x` and `value` are one number, with its `standard_error`."""

    standard_error: jax.Array


def logdet(
    A: Any,
    *,
    key: jax.Array | None = None,
    probes: int = 32,
    M: Preconditioner | None = None,
    tol: Array = None,
    max_iter: Array = None,
) -> Estimate:
    """ln det A, for a real symmetric positive definite A.

    An array is factored, and the options are not used. For an operator, stochastic Lanczos
    quadrature averages zᵀ ln(A) z over random signs z; its derivatives are unbiased.

    Args:
        A: An array, or a sparse matrix, or an operator that knows its shape.
        key: The random key, which an operator needs.
        probes: How many vectors z to draw. The error falls as 1/√probes.
        M: One of `cx.precondition`'s. It cuts the error as well as the steps.
        tol: The relative residual at which each vector's steps stop.
        max_iter: A budget of steps for each vector.

    Returns:
        A `Solution` whose `value` is the log-determinant, with a `standard_error`.

    Example:
        >>> print(cx.logdet([[4, 1], [1, 3]]).value)
        2.3979
    """
    exact = not is_operator(A)
    A = as_operator("A", A)
    n = A.known_shape("logdet")[0]
    inputs.require_shape("A", A, (n, n), "as it is symmetric")
    arrays, result_dtype = inputs.promote({"A": A.sample()}, ())
    like = jax.ShapeDtypeStruct((n,), arrays["A"].dtype)
    if exact:
        return with_dtype(_factored(inputs.cast(A.todense(), like.dtype)), result_dtype)
    if key is None:
        raise ValueError(
            "an operator's logdet is a random estimate: pass key=jax.random.key(0),"
            " or pass A as a dense array for the exact value"
        )
    if M is not None:
        if not isinstance(M, Preconditioner):
            raise TypeError("M must come from cx.precondition: logdet needs its determinant")
        inputs.require_shape("M", M, (n, n), "like A")
        M = M.astype(like.dtype)
    count = inputs.static_count("probes", probes, least=2)
    limits = Limits.given(tol, max_iter, like.dtype)
    return with_dtype(
        _estimated(A.bind(like), M, inputs.random_key(key), limits, (count, n)), result_dtype
    )


def _report(value: jax.Array, status: jax.Array, *figures: jax.Array) -> Estimate:
    iterations, residual, error = figures
    last = finite_part(lax.stop_gradient(value))
    value, error = nan_unless(has_answer(status), (value, error))
    return Estimate(value, value, None, status, iterations, residual, last, standard_error=error)


@devices.solver()
def _factored(A: jax.Array) -> Estimate:
    A = (A + A.T) / 2
    T = inverse_cholesky(lax.stop_gradient(A))
    value = -2 * jnp.sum(jnp.log(diagonal(T)))
    status = first_status(
        (~jnp.all(jnp.isfinite(A)), Status.INVALID_INPUT),
        (~is_invertible(lax.stop_gradient(A), T), Status.NOT_CONVEX),
        otherwise=Status.SOLVED,
    )
    inverse = invert_definite(A, T, has_answer(status))
    value = optimal_value(lambda X, A, _: jnp.sum(X * A), value, inverse, A, None)
    zero = jnp.zeros((), A.dtype)
    return _report(value, status, jnp.int32(0), zero, zero)


def _whitened(A: Partial, M: Preconditioner, v: jax.Array) -> jax.Array:
    return transposed(Partial(type(M).root, M), A(M.root(v)), len(v))


@devices.solver("shape")
def _estimated(
    A: Partial, M: Preconditioner | None, key: jax.Array, limits: Limits, shape: tuple[int, int]
) -> Estimate:
    """With M = CCᵀ and B = CᵀAC, ln det A = tr ln B − ln det M, and d ln det A = tr(B⁻¹dB)."""
    signs = jax.random.rademacher(key, shape, limits.tol.dtype)
    A, M, signs, limits = vary_alike((A, lax.stop_gradient(M), signs, lax.stop_gradient(limits)))

    def whitened(A: Partial) -> Partial:
        return A if M is None else Partial(_whitened, A, jax.tree.map(finite_part, M))

    fixed, B = whitened(lax.stop_gradient(A)), whitened(guarded(A, signs[0]))
    samples, rough, residuals, statuses, steps = jax.vmap(_quadrature, (None, 0, None))(
        fixed, signs, limits
    )
    offset = 0.0 if M is None else M.log_determinant()
    value = jnp.mean(samples) - offset
    malformed = Hermitian(lax.stop_gradient(A), signs[0], None, jnp.bool(True)).is_malformed()
    status = first_status(
        (malformed | ~jnp.isfinite(offset), Status.INVALID_INPUT), otherwise=jnp.max(statuses)
    )

    def solve(z: jax.Array, start: jax.Array) -> jax.Array:
        recording = Recording("logdet", 0, False, False, z.dtype)
        solver = (ConjugateGradient, B, Partial(identity), None)
        return solve_system(*solver, z, start, limits.for_derivative(), recording).x

    found = has_answer(status)
    solved = jnp.where(found, jax.vmap(solve)(jnp.where(found, signs, 0), rough), 0)
    value = optimal_value(
        lambda X, B, Z: jnp.sum(X * jax.vmap(B)(Z)) / len(Z), value, solved, B, signs
    )
    error = jnp.std(samples, ddof=1) / shape[0] ** 0.5
    return _report(value, status, jnp.max(steps), jnp.max(residuals), error)


class _Quadrature(NamedTuple):
    """CG's steps factor the Lanczos matrix T. These factor T + tI beside them, for each shift t."""

    descent: Descent
    mean: jax.Array  # T's first entry, which is the unit of the shifts.
    excess: jax.Array  # The next pivot of T + tI, less that of T.
    weight: jax.Array
    resolvent: jax.Array  # The first entry of (T + tI)⁻¹.
    status: jax.Array


def _quadrature(B: Partial, z: jax.Array, limits: Limits) -> tuple[jax.Array, ...]:
    """zᵀ ln(B) z by Gauss quadrature, through ln λ = ∫ 1/(1 + t) − 1/(λ + t) dt.

    No matrix is stored, so the steps go on for as long as the accuracy needs. They also find B⁻¹z.
    """
    method = ConjugateGradient(B, Partial(identity))
    shifts = jnp.asarray(np.exp(_LOG_SHIFTS), z.dtype)
    first = method.start(z)

    def step(old: _Quadrature) -> _Quadrature:
        new = method.step(old.descent)
        mean = jnp.where(old.mean == 0, 1 / new.memory, old.mean)
        pivot, ratio = 1 / (new.memory * mean), new.rMr / old.descent.rMr
        shifted = pivot + old.excess
        status = first_status(
            (~jnp.isfinite(new.size) & (old.mean == 0), Status.INVALID_INPUT),
            (~(new.size < first.size / epsilon(z)), Status.NOT_CONVEX),
            (new.size <= limits.tol * first.size, Status.SOLVED),
            otherwise=new.status,
        )
        excess = shifts + old.excess * ratio * (pivot / shifted)
        weight = old.weight * ratio * (pivot / shifted) ** 2
        return _Quadrature(new, mean, excess, weight, old.resolvent + old.weight / shifted, status)

    start = _Quadrature(
        first, first.memory, shifts, jnp.ones_like(shifts), 0 * shifts, first.status
    )
    unseen = Snapshot(z, z, z)
    limit = jnp.where(limits.max_iter == inputs.NO_BUDGET, patience(z), limits.max_iter)
    end, log = iterate(step, start, lambda _: unseen, Log.silent(), limit)
    sample = len(z) * (jnp.log(end.mean) + jnp.sum(shifts / (1 + shifts) - shifts * end.resolvent))
    status = final_status(end.status, log, limits.max_iter)
    return sample, end.descent.x, end.descent.size / first.size, status, log.iterations
