"""`lasso` and `lasso_path`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from convexa.core import devices, inputs
from convexa.core.batching import one_by_one
from convexa.core.control import nan_unless, vary_alike
from convexa.core.dense import dot, epsilon, largest, quotient, unit_of
from convexa.core.implicit import finite_leaves, finite_part
from convexa.core.inputs import Array
from convexa.core.loop import Recording
from convexa.core.operators import Products, as_operator, is_operator
from convexa.core.solution import Solution, extends_solution, starting_point, with_dtype
from convexa.core.status import Status, first_status, has_answer
from convexa.linalg.system import guarded
from convexa.models import regression, shrinkage
from convexa.models.regression import Regression

_DENSIFIED = 2**20
"""An operator with no more entries than this is solved as an array, which no correlation slows."""


@extends_solution
class Lasso(Solution):
    """The weights as `x`, and the `intercept`, which is zero unless one was asked for."""

    intercept: jax.Array


class _Data(NamedTuple):
    X: jax.Array | Products
    y: jax.Array
    weights: jax.Array
    alpha: jax.Array
    l1_ratio: jax.Array
    init: jax.Array | None
    tol: jax.Array
    max_iter: jax.Array


def lasso(
    X: Any,
    y: Array,
    alpha: Array,
    *,
    l1_ratio: Array = 1.0,
    intercept: bool = False,
    weights: Array | None = None,
    tol: Array | None = None,
    max_iter: Array | None = None,
    init: Solution | Array | None = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Lasso:
    """Fit a lasso or an elastic net to m samples. The other options are those of `qp`.

        minimise  ‖y − Xw‖²/(2m) + alpha·(l1_ratio·‖w‖₁ + ½(1 − l1_ratio)·‖w‖²)

    Args:
        X: An array, a sparse matrix or an operator, with one sample per row.
        alpha: The penalty, or one per feature.
        intercept: Fit a constant too, which has no penalty.
        weights: One per sample. The mean of the squares becomes a weighted one.

    Returns:
        A `Solution` with an `intercept`. Weights that are zero are exactly so.

    Example:
        >>> print(cx.lasso([[2, 0], [0, 2]], [3, 0.2], 1).x)
        [1. 0.]
    """
    data, result = _checked(X, y, alpha, l1_ratio, weights, init, tol, max_iter, path=False)
    return _fit(data, bool(intercept), Recording.of("lasso", history, iterates, progress, result))


def lasso_path(
    X: Any,
    y: Array,
    alphas: Array,
    *,
    l1_ratio: Array = 1.0,
    intercept: bool = False,
    weights: Array | None = None,
    tol: Array | None = None,
    max_iter: Array | None = None,
) -> Lasso:
    """`lasso` at each of `alphas`, stacked in their order.

    They are solved from the largest down, each from the answer before.

    Example:
        >>> print(cx.lasso_path([[2, 0], [0, 2]], [3, 0.2], [0, 1, 4]).x)
        [[1.5 0.1]
         [1.  0. ]
         [0.  0. ]]
    """
    data, result = _checked(X, y, alphas, l1_ratio, weights, None, tol, max_iter, path=True)
    return _fit_path(data, bool(intercept), Recording("lasso", 0, False, False, result))


def _checked(
    X: Any,
    y: Any,
    alpha: Any,
    l1_ratio: Any,
    weights: Any,
    init: Any,
    tol: Any,
    max_iter: Any,
    *,
    path: bool,
) -> tuple[_Data, np.dtype]:
    A = as_operator("X", X)
    m, p = A.known_shape("lasso")
    given = {"X": None if inputs.is_plain(X) else A.sample(), "y": y, "weights": weights}
    arrays, result = inputs.promote(given, ("y",))
    y, dtype = arrays["y"], arrays["y"].dtype
    inputs.require_shape("y", y, (m,), f"to match the {m} rows of X")
    weights = arrays.get("weights", np.ones(m, dtype))
    inputs.require_shape("weights", weights, (m,), "one per row of X")
    alpha = inputs.cast(inputs.as_array("alpha", alpha), dtype)
    if path:
        inputs.vector_length("alphas", alpha)
    elif alpha.ndim:
        inputs.require_shape("alpha", alpha, (p,), "one per feature (or be one number)")
    l1_ratio = inputs.cast(inputs.scalar_option("l1_ratio", l1_ratio, may_be_zero=True), dtype)
    init = starting_point(np.zeros(p) if path else init, (p,), dtype, "one weight per feature")
    if is_operator(X) and m * p > _DENSIFIED:
        X = Products.of(A, dtype)
    else:
        X = inputs.cast(
            inputs.as_array("X", A.T.todense().T if is_operator(X) and p > m else A.todense()),
            dtype,
        )
    options = (init, inputs.tolerance(tol, dtype), inputs.budget(max_iter))
    return _Data(X, y, weights, alpha, l1_ratio, *options), result


class _Prepared(NamedTuple):
    """The problem with no penalty, y in units of `unit`, and X and y shifted by `origins`."""

    problem: Regression
    spreads: jax.Array
    unit: jax.Array
    origins: tuple[jax.Array, jax.Array]
    valid: jax.Array


def _prepare(data: _Data, intercept: bool) -> _Prepared:
    X, y, weights = data[:3]
    shares = quotient(finite_part(weights), jnp.sum(finite_part(weights)))
    if isinstance(X, Products):
        zero = jnp.zeros_like(jax.eval_shape(X.flipped, y))
        X, origin = Products(guarded(X.times, zero), guarded(X.flipped, y), X.stored), zero
        finite = jnp.isfinite(largest(lax.stop_gradient(data.X.flipped(jnp.ones_like(y)))))  # type: ignore[union-attr]
    else:
        # The intercept absorbs a shift, and without one, features far from zero would cancel.
        origin = lax.stop_gradient(dot(shares, X) if intercept else jnp.zeros_like(X[0]))
        X, finite = X - origin[None, :] if intercept else X, jnp.bool(True)
    level = lax.stop_gradient(dot(shares, y)) * intercept
    unit = unit_of(jnp.where(shares > 0, finite_part(y - level), 0))
    problem = Regression(X, (y - level) / unit, shares, shares * intercept, *[0 * origin] * 3)
    if intercept:
        problem = problem._replace(means=finite_leaves(problem).correlations(jnp.ones_like(y)))
    spreads = lax.stop_gradient(problem).spreads()
    spreads = jnp.where(spreads <= (epsilon(spreads) / 16 * origin) ** 2, 0, spreads)
    valid = finite & jnp.isfinite(largest(spreads)) & jnp.isfinite(largest(y))
    valid &= (jnp.min(weights) >= 0) & (largest(weights) > 0) & jnp.isfinite(largest(weights))
    valid &= (data.l1_ratio >= 0) & (data.l1_ratio <= 1) & (data.tol > 0) & (data.max_iter >= 0)
    return _Prepared(problem, spreads, unit, (finite_part(origin), finite_part(level)), valid)


def _penalised(prepared: _Prepared, data: _Data, alpha: jax.Array) -> tuple[Regression, jax.Array]:
    alpha = jnp.broadcast_to(finite_part(alpha), prepared.spreads.shape)
    ratio = finite_part(data.l1_ratio)
    problem = prepared.problem._replace(l1=alpha * ratio / prepared.unit, l2=alpha * (1 - ratio))
    return problem, jnp.sqrt(prepared.spreads + lax.stop_gradient(problem.l2))


def _search(prepared: _Prepared, data: _Data, recording: Recording) -> tuple[shrinkage.State, Any]:
    prepared, data = lax.stop_gradient((prepared, data))
    valid = prepared.valid & jnp.all((data.alpha >= 0) & (data.alpha < jnp.inf))
    options = (data.tol, data.max_iter, first_status((~valid, Status.INVALID_INPUT)))
    init = None if data.init is None else data.init / prepared.unit
    log = recording.log(prepared.spreads)
    state, log = one_by_one(shrinkage.solve)(
        *vary_alike((*_penalised(prepared, data, data.alpha), init, options, log))
    )
    log.close(state.residual)
    return state, log


def _report(prepared: _Prepared, data: _Data, state: shrinkage.State, log: Any) -> Lasso:
    problem, sizes = _penalised(prepared, data, data.alpha)
    unit = prepared.unit
    found = has_answer(state.status)
    w, intercept, value = regression.differentiable(problem, state.w, state.value, sizes, found)
    intercept = unit * (intercept - dot(prepared.origins[0], w)) + prepared.origins[1]
    w, intercept, value = nan_unless(found, (unit * w, intercept, unit * (unit * value)))
    history = log.history and log.history._replace(
        value=unit**2 * log.history.value, x=None if log.history.x is None else unit * log.history.x
    )
    figures = (state.status, log.iterations, state.residual, finite_part(unit * state.w))
    return Lasso(w, value, None, *figures, history=history, intercept=intercept)


@devices.solver("intercept", "recording")
def _fit(data: _Data, intercept: bool, recording: Recording) -> Lasso:
    data = vary_alike(data)
    prepared = _prepare(data, intercept)
    return with_dtype(_report(prepared, data, *_search(prepared, data, recording)), recording.dtype)


@devices.solver("intercept", "recording")
def _fit_path(data: _Data, intercept: bool, recording: Recording) -> Lasso:
    data = vary_alike(data)
    prepared, order = _prepare(data, intercept), jnp.argsort(-lax.stop_gradient(data.alpha))

    def step(init: Any, alpha: jax.Array) -> tuple[jax.Array, Any]:
        found = _search(prepared, data._replace(alpha=alpha, init=init), recording)
        return prepared.unit * found[0].w, found

    found = lax.scan(step, data.init, lax.stop_gradient(data.alpha)[order])[1]
    found = jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], found)
    path = jax.vmap(lambda alpha, found: _report(prepared, data._replace(alpha=alpha), *found))(
        data.alpha, found
    )
    return with_dtype(path, recording.dtype)
