"""`perceptron`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import devices, inputs
from convexa.core.batching import one_by_one, put, take
from convexa.core.control import nan_unless, repeat, vary_alike
from convexa.core.dense import dot, inner, largest, norm, quotient
from convexa.core.implicit import finite_part
from convexa.core.inputs import NO_BUDGET, Array
from convexa.core.loop import Log, Recording, Snapshot, final_status, iterate
from convexa.core.slopes import with_slope
from convexa.core.solution import Solution, starting_point, with_dtype
from convexa.core.status import Status, first_status, has_answer
from convexa.core.trees import pytree
from convexa.models.classifier import Classifier, checked_labels, signs

_PASSES = 10_000


@pytree
class Perceptron(Classifier):
    """A fitted perceptron. `solution.x` is β = (weights, bias), and `solution.dual` the mistakes.

    Attributes:
        updates: How many mistakes were corrected.
        mistake_bound: ‖β₀ − β*‖², for the best multiple β* of β with every y_i·β*ᵀz_i ≥ 1.
            `updates` never passes it. It is infinite unless the data were separated.
    """

    updates: jax.Array
    mistake_bound: jax.Array

    __repr__ = Classifier.__repr__


def perceptron(
    X: Array,
    y: Any,
    *,
    tol: Array | None = None,
    max_iter: Array | None = None,
    init: Perceptron | Solution | Array | None = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Perceptron:
    """Separate two classes by passes over the samples. The other options are those of `qp`.

        β ← β + y_i·z_i  whenever  y_i·βᵀz_i ≤ 0,    with  z_i = (x_i, 1)/‖(x_i, 1)‖

    Args:
        y: Any two labels. The greater counts as +1.
        tol: The share of the samples that may stay misclassified. By default none may.
        max_iter: A budget of passes. Without one, 10,000 passes end in `NOT_CONVERGED`.
        init: An earlier model, or β₀.

    Returns:
        A `Perceptron`, whose `solution.value` is the share of the samples that it misclassifies.

    Example:
        >>> model = cx.perceptron([[-2, 0], [2, 1]], [0, 1])
        >>> print(model.predict([[3, 0]]), model.updates)
        [1] 1
    """
    arrays, result = inputs.promote({"X": X}, ("X",))
    X = arrays["X"]
    labels, names = checked_labels(y, X)
    init = init.solution if isinstance(init, Perceptron) else init
    init = starting_point(init, (X.shape[1] + 1,), X.dtype, "the weights and then the bias")
    options = (
        inputs.tolerance(0 if tol is None else tol, X.dtype, may_be_zero=True),
        inputs.budget(max_iter),
    )
    model = _fit(
        X, labels, init, *options, Recording.of("perceptron", history, iterates, progress, result)
    )
    return dataclasses.replace(model, names=names)


class _State(NamedTuple):
    beta: jax.Array
    counts: jax.Array
    wrong: jax.Array
    status: jax.Array


def _run(
    Z: jax.Array, start: jax.Array, tol: jax.Array, limit: jax.Array, valid: jax.Array, log: Log
) -> tuple[_State, Log]:
    def judged(beta: jax.Array, counts: jax.Array) -> _State:
        wrong = jnp.mean(~(dot(Z, beta) > 0), dtype=Z.dtype)
        return _State(
            beta,
            counts,
            wrong,
            first_status((~valid, Status.INVALID_INPUT), (wrong <= tol, Status.SOLVED)),
        )

    def visit(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        beta, counts = carry
        mistake = jnp.sum(beta * take(Z, i)) <= 0
        return jnp.where(mistake, beta + take(Z, i), beta), put(
            counts, i, take(counts, i) + mistake.astype(jnp.int32)
        )

    return iterate(
        lambda state: judged(*repeat(len(Z), visit, state[:2])),
        judged(start, jnp.zeros(len(Z), jnp.int32)),
        lambda state: Snapshot(state.wrong, state.wrong, state.beta),
        log,
        limit,
    )


@devices.solver("recording")
def _fit(
    X: jax.Array,
    labels: jax.Array,
    init: Any,
    tol: jax.Array,
    max_iter: jax.Array,
    recording: Recording,
) -> Perceptron:
    X, labels, init, tol, max_iter = vary_alike((X, labels, init, tol, max_iter))
    y, classes, two = signs(lax.stop_gradient(labels), X.dtype)
    Z = jnp.pad(finite_part(X), ((0, 0), (0, 1)), constant_values=1)
    Z *= (y / norm(Z, axis=1))[:, None]
    start = jnp.zeros_like(Z[0]) if init is None else finite_part(init)
    valid = two & jnp.isfinite(largest(X)) & (tol >= 0) & (max_iter >= 0)
    limit = jnp.where(max_iter == NO_BUDGET, _PASSES, max_iter)
    state, log = one_by_one(_run)(
        *lax.stop_gradient((Z, start, tol, limit, valid, recording.log(start)))
    )
    log.close(state.wrong)

    # A small change in the data leaves the same mistakes.
    status, counts = final_status(state.status, log, max_iter), state.counts.astype(X.dtype)
    beta = with_slope(state.beta, start + dot(counts, Z))
    beta, wrong, counts = nan_unless(has_answer(status), (beta, state.wrong, counts))
    least, start = jnp.min(dot(lax.stop_gradient(Z), state.beta)), lax.stop_gradient(start)
    scale = jnp.maximum(
        1 / least, quotient(inner(start, state.beta), inner(state.beta, state.beta))
    )
    bound = jnp.where(valid & (least > 0), jnp.sum((start - scale * state.beta) ** 2), jnp.inf)
    solution = Solution(
        beta, wrong, counts, status, log.iterations, state.wrong, state.beta, history=log.history
    )
    updates = jnp.sum(state.counts, dtype=jnp.int32)
    return Perceptron(
        with_dtype(solution, recording.dtype), beta[:-1], beta[-1], classes, None, updates, bound
    )
