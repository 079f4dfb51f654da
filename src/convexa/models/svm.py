"""`svm`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import devices, inputs
from convexa.core.batching import one_by_one
from convexa.core.closure import hoist, vector_like
from convexa.core.control import nan_unless, vary_alike, zero_unless
from convexa.core.dense import dot, largest, quotient
from convexa.core.implicit import finite_part
from convexa.core.inputs import Array
from convexa.core.loop import Log, Recording
from convexa.core.solution import Solution, starting_point, with_dtype
from convexa.core.status import Status, first_status, has_answer
from convexa.core.trees import pytree
from convexa.models import dual, primal, subsets, svm_derivative
from convexa.models.classifier import Classifier, checked_labels, signs
from convexa.models.dual import Fit, Task
from convexa.models.gram import Gram
from convexa.models.kernels import RBF, Linear, Pairwise, Polynomial, Precomputed
from convexa.models.svm_derivative import Answer


@pytree
class SVM(Classifier):
    """A fitted machine. `solution.x` has the multipliers λ, and `solution.dual` the bias.

    Attributes:
        coefficients: yλ, so that the decision is Σ coefficients_i·K(x_i, x) + bias.
        margin: 2/‖w‖.
    """

    coefficients: jax.Array
    margin: jax.Array
    gram: Gram | None
    used: jax.Array

    @property
    def support(self) -> jax.Array:
        """Whether each training sample is a support vector."""
        return self.solution.x > 0

    @property
    def features(self) -> int:
        if self.weights is not None:
            return self.weights.shape[-1]
        return self.coefficients.shape[-1] if self.gram is None else self.gram.X.shape[-1]

    def scores(self, X: jax.Array) -> jax.Array:
        if self.weights is not None:
            return Classifier.scores(self, X)
        coefficients = finite_part(self.coefficients)
        return (
            dot(X, coefficients)
            if self.gram is None
            else self.gram.sums(X, coefficients, self.used)
        )

    __repr__ = Classifier.__repr__


def svm(
    X: Array,
    y: Any,
    *,
    C: Array = 1.0,
    kernel: Any = None,
    tol: Array | None = None,
    max_iter: Array | None = None,
    init: SVM | Solution | Array | None = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> SVM:
    """Fit a support vector machine. The other options are those of `qp`.

        minimise  ½‖w‖² + Σ C_i·max(0, 1 − y_i·(wᵀφ(x_i) + bias))

    Args:
        X: One sample per row.
        y: Any two labels. The greater counts as +1.
        C: A price, or one per sample. Zero leaves a sample out, and `inf` is the hard margin.
        kernel: One of `cx.kernels`, or a function of two samples. The default is linear.
        init: An earlier model of as many samples, or its multipliers.

    Returns:
        An `SVM`, which is differentiable in X, C and the kernel's parameters.

    Example:
        >>> model = cx.svm([[0, 0], [2, 0], [3, 1]], ["no", "yes", "yes"], C=10)
        >>> print(model.weights, model.bias, model.predict([[0.9, 0]]))
        [1. 0.] -1.0 ['no']
    """
    kernel = Linear() if kernel is None else kernel
    known = isinstance(kernel, Linear | RBF | Polynomial | Precomputed)
    if isinstance(kernel, type) or not (known or callable(kernel)):
        raise TypeError(
            f"kernel must be like cx.kernels.RBF(0.5), or a function k(x, z), but is {kernel!r}"
        )
    parameters = {
        name: getattr(kernel, name)
        for name in ("gamma", "coef0")
        if known and hasattr(kernel, name)
    }
    arrays, result = inputs.promote({"X": X, "C": C} | parameters, ("X", "C", *parameters))
    X, C = arrays.pop("X"), arrays.pop("C")
    labels, names = checked_labels(y, X)
    if C.ndim:
        inputs.require_shape("C", C, labels.shape, "one price per sample (or be one number)")
    kernel = _checked_kernel(kernel, arrays, X) if known else _pairwise(kernel, X)
    init = init.solution if isinstance(init, SVM) else init
    init = starting_point(init, labels.shape, X.dtype, "one multiplier per sample")
    options = (init, inputs.tolerance(tol, X.dtype), inputs.budget(max_iter))
    model = _fit(
        Gram(kernel, X),
        labels,
        C,
        *options,
        Recording.of("svm", history, iterates, progress, result),
    )
    return dataclasses.replace(model, names=names)


def _checked_kernel(kernel: Any, parameters: dict[str, Any], X: Any) -> Any:
    for name, value in parameters.items():
        if value.ndim:
            shape = X.shape[1:] if isinstance(kernel, RBF) else ()
            inputs.require_shape(f"the kernel's {name}", value, shape, "to match one sample")
    if isinstance(kernel, Polynomial):
        inputs.static_count("the kernel's degree", kernel.degree, least=1)
    if isinstance(kernel, Precomputed):
        inputs.require_shape("X", X, (len(X), len(X)), "as it is the kernel matrix")
    return dataclasses.replace(kernel, **parameters)


def _pairwise(function: Any, X: Any) -> Pairwise:
    def checked(x: jax.Array, z: jax.Array) -> jax.Array:
        value = jnp.asarray(function(x, z), X.dtype)
        inputs.require_shape("kernel(x, z)", value, (), "one number for two samples")
        return value

    sample = vector_like(X.T)
    return Pairwise(hoist(checked, sample, sample))


def _centre(X: jax.Array, task: Task) -> jax.Array:
    """The bias absorbs a shift, and without one, features far from zero would cancel against it."""
    counted = (task.C > 0).astype(X.dtype)
    return lax.stop_gradient(dot(quotient(counted, jnp.sum(counted)), X))


def _by_primal(X: jax.Array, task: Task, log: Log) -> tuple[Answer, Fit, Log]:
    centre = _centre(X, task)
    Z = task.y[:, None] * jnp.pad(X - centre[None, :], ((0, 0), (0, 1)), constant_values=1)
    fit, log = one_by_one(primal.solve)(*lax.stop_gradient((Z, task, log)))
    answer = svm_derivative.of_primal(Z, task, fit)
    return answer._replace(bias=answer.bias - dot(centre, answer.w)), fit, log  # type: ignore[arg-type]


def _by_dual(gram: Gram, task: Task, log: Log) -> tuple[Answer, Fit, Log]:
    kernel, X = gram
    if isinstance(kernel, Precomputed):
        gram = Gram(kernel, X / 2 + X.T / 2)
    if isinstance(kernel, Linear):
        centre = _centre(X, task)
        gram = Gram(kernel, X - centre[None, :])
    fit, log = dual.solve(*lax.stop_gradient((gram, kernel.diagonal(gram.X), task, log)))
    answer = svm_derivative.of_dual(gram, task, fit)
    if isinstance(kernel, Linear):
        w = dot(answer.alpha, gram.X)
        answer = answer._replace(w=w, bias=answer.bias - dot(centre, w))
    return answer, fit, log


@devices.solver("recording")
def _fit(
    gram: Gram,
    labels: jax.Array,
    C: jax.Array,
    init: Any,
    tol: jax.Array,
    max_iter: jax.Array,
    recording: Recording,
) -> SVM:
    gram, labels, C, init, tol, max_iter = vary_alike((gram, labels, C, init, tol, max_iter))
    (kernel, X), (n, d) = gram, gram.X.shape
    y, classes, two = signs(lax.stop_gradient(labels), X.dtype)
    sizes = lax.stop_gradient(kernel).diagonal(lax.stop_gradient(X))
    works = jnp.isfinite(largest(sizes)) & jnp.isfinite(largest(X))
    # Where the kernel gives NaN it would send that back, even from a zero cotangent.
    gram = jax.tree.map(lambda leaf: jnp.where(works, leaf, jnp.ones_like(leaf)), gram)
    valid = works & two & jnp.all(C >= 0) & (tol > 0) & (max_iter >= 0)
    fault = first_status((~valid, Status.INVALID_INPUT), (jnp.any(sizes < 0), Status.NOT_CONVEX))
    task = Task(y, jnp.broadcast_to(C, y.shape), init, tol, max_iter, fault)
    log = vary_alike(recording.log(y), y)
    if isinstance(kernel, Linear) and d <= min(n, subsets.LARGEST):
        answer, fit, log = _by_primal(gram.X, task, log)
    else:
        answer, fit, log = _by_dual(gram, task, log)
    log.close(fit.residual)

    found, used = has_answer(fit.status), svm_derivative.Roles.of(lax.stop_gradient(task), fit).used
    squared_norm = zero_unless(found, answer.squared_norm)
    margin = jnp.where(
        squared_norm > 0, 2 * lax.rsqrt(jnp.where(squared_norm > 0, squared_norm, 1)), jnp.inf
    )
    weights, alpha, w, bias, value, margin = nan_unless(
        found, (y * answer.alpha + 0, *answer[:4], margin)
    )
    last = finite_part(jnp.abs(fit.point.alpha))
    solution = Solution(
        weights, value, bias, fit.status, log.iterations, fit.residual, last, history=log.history
    )
    kept = None if isinstance(kernel, Linear | Precomputed) else gram
    return SVM(
        with_dtype(solution, recording.dtype), w, bias, classes, None, alpha, margin, kept, used
    )
