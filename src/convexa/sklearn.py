"""Estimators for scikit-learn's pipelines and searches. They compute in float64, as its own do."""

import functools
import itertools
import warnings
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from convexa.core import inputs
from convexa.core.solution import Solution
from convexa.core.status import Status
from convexa.models import kernels
from convexa.models.lasso import lasso
from convexa.models.perceptron import perceptron
from convexa.models.svm import svm

__all__ = ["SVC", "Lasso", "Perceptron"]


def _roomy(length: int) -> int:
    """Padding to a few lengths lets folds of about one size share a compiled program."""
    step = max(64, 1 << length.bit_length() >> 4)
    return -(-length // step) * step


def _padded(array: np.ndarray, mode: Any = "constant") -> np.ndarray:
    """More rows, and for a matrix more columns, which are zero."""
    array = np.pad(
        array, [(0, _roomy(len(array)) - len(array))] + [(0, 0)] * (array.ndim - 1), mode
    )
    return np.pad(array, [(0, 0), (0, -array.shape[1] % 8)]) if array.ndim == 2 else array


def _settled(solution: Solution) -> None:
    """Raise on a failure, and warn of a budget that ran out."""
    if np.any(solution.status > Status.MAX_ITER.value):
        solution.check()
    if not np.all(solution.ok):
        warnings.warn("max_iter ran out before the fit converged", ConvergenceWarning, stacklevel=3)


class _Estimator(BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _samples(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)

    def _classified(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """X as an array, and each sample's place in `classes_`."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y must hold two classes or more, but has 1 class")
        return inputs.as_array("X", X), codes

    def _labels(self, scores: np.ndarray) -> np.ndarray:
        return self.classes_[
            scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(int)
        ]


class SVC(ClassifierMixin, _Estimator):
    """`cx.svm` on each pair of classes, with the parameters of `sklearn.svm.SVC`.

    `kernel` is `"rbf"`, `"linear"`, `"poly"`, `"precomputed"`, or a JAX function of two samples.

    Example:
        >>> print(SVC(kernel="linear").fit([[0], [2], [4]], ["a", "b", "c"]).predict([[2.1]]))
        ['b']
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        class_weight: Any = None,
        tol: float | None = None,
    ) -> None:
        self.C, self.kernel, self.class_weight, self.tol = C, kernel, class_weight, tol
        self.degree, self.gamma, self.coef0 = degree, gamma, coef0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def _kernel(self, X: np.ndarray, weights: np.ndarray) -> Any:
        if callable(self.kernel):
            return functools.partial(_on_first, self.kernel, X.shape[1])
        gamma = self.gamma
        if isinstance(gamma, str):
            spread = np.average(
                (X - np.average(X.mean(axis=1), weights=weights)) ** 2, 0, weights
            ).mean()
            by_spread = inputs.one_of("gamma", gamma, "scale", "auto") == "scale" and spread > 0
            gamma = 1 / (X.shape[1] * (spread if by_spread else 1))
        named = {
            "rbf": kernels.RBF(float(gamma)),
            "linear": kernels.Linear(),
            "poly": kernels.Polynomial(self.degree, float(gamma), float(self.coef0)),
            "precomputed": kernels.Precomputed(),
        }
        return named[inputs.one_of("kernel", self.kernel, *named)]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit all pairs of classes under one `vmap`."""
        X, codes = self._classified(X, y)
        inputs.scalar_option("C", self.C, may_be_zero=False)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        by_class = compute_class_weight(
            self.class_weight, classes=self.classes_, y=self.classes_[codes], sample_weight=weights
        )
        prices = weights * by_class[codes]
        prices[prices > 0] *= self.C
        self._pairs = np.array(list(itertools.combinations(range(len(self.classes_)), 2)))
        members = [np.flatnonzero(np.isin(codes, pair)) for pair in self._pairs]
        length = _roomy(max(map(len, members)))
        self._rows = rows = np.array([np.resize(each, length) for each in members])
        real = np.arange(length) < np.array([[len(each)] for each in members])
        stored = self.kernel == "precomputed"
        if stored:
            inputs.require_shape("X", X, (len(X), len(X)), "as it is the kernel matrix")
        samples = X[rows[:, :, None], rows[:, None, :]] if stored else _padded(X)[rows]
        with jax.enable_x64(True):
            kernel = self._kernel(X, weights)
            fit = jax.vmap(lambda X, y, C: svm(X, y, C=C, kernel=kernel, tol=self.tol))
            self._models = jax.device_get(
                fit(samples, codes[rows], np.where(real, prices[rows], 0))
            )
        _settled(self._models.solution)
        sign = 1 if len(self.classes_) == 2 else -1  # Of a pair among many, the first is positive.
        self.support_ = np.unique(rows[self._models.support])
        self.intercept_ = sign * self._models.bias
        if self._models.weights is not None:
            self.coef_ = sign * self._models.weights[:, : X.shape[1]]
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The score of the second class of two. With more, each one's votes, ties broken."""
        X = inputs.as_array("X", self._samples(X))
        with jax.enable_x64(True):
            if self.kernel == "precomputed":
                scores = (
                    np.einsum("mpn,pn->pm", X[:, self._rows], self._models.coefficients)
                    + self._models.bias[:, None]
                )
            else:
                scores = np.asarray(self._models.decision(_padded(X, "edge")))[:, : len(X)]
        if len(self.classes_) == 2:
            return scores[0]
        first, second = np.eye(len(self.classes_))[self._pairs.T]
        total = scores.T @ (second - first)
        return (scores.T > 0) @ second + (scores.T <= 0) @ first + total / (3 * (np.abs(total) + 1))

    def predict(self, X: Any) -> np.ndarray:
        """The class with the most votes."""
        return self._labels(self.decision_function(X))


def _on_first(kernel: Any, features: int, x: jax.Array, z: jax.Array) -> jax.Array:
    return kernel(x[:features], z[:features])


class Perceptron(ClassifierMixin, _Estimator):
    """`cx.perceptron` on each class against the rest, for at most `max_iter` passes.

    Example:
        >>> print(Perceptron().fit([[-2], [2]], ["a", "b"]).predict([[3]]))
        ['b']
    """

    def __init__(self, *, max_iter: int = 1000) -> None:
        self.max_iter = max_iter

    def fit(self, X: Any, y: Any) -> Self:
        """Fit all classes under one `vmap`."""
        X, codes = self._classified(X, y)
        targets = np.arange(len(self.classes_) == 2, len(self.classes_))
        with jax.enable_x64(True):
            fit = jax.vmap(lambda y: perceptron(X, y, max_iter=self.max_iter))
            models = jax.device_get(fit(codes == targets[:, None]))
        _settled(models.solution)
        self.coef_, self.intercept_ = models.weights, models.bias
        self.n_iter_ = int(models.solution.iterations.max())
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Each class's score, or the second's of two."""
        scores = self._samples(X) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score."""
        return self._labels(self.decision_function(X))


class Lasso(RegressorMixin, _Estimator):
    """`cx.lasso`, with the parameters of `sklearn.linear_model.ElasticNet`.

    Example:
        >>> print(Lasso(0.5).fit([[-1], [1]], [0, 4]).coef_)
        [1.5]
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 1.0,
        fit_intercept: bool = True,
        tol: float | None = None,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.tol = tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64, y_numeric=True)
        inputs.scalar_option("alpha", self.alpha, may_be_zero=True)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        if np.prod(X.shape) <= 2**20:  # Past this, a copy costs as much as the fit.
            X = X.toarray() if scipy.sparse.issparse(X) else X
            X, y, weights = _padded(X, "edge"), _padded(y, "edge"), _padded(weights)
        options = {"l1_ratio": self.l1_ratio, "intercept": self.fit_intercept, "tol": self.tol}
        with jax.enable_x64(True):
            found = jax.device_get(lasso(X, y, self.alpha, weights=weights, **options))  # type: ignore[arg-type]
        _settled(found)
        self.coef_, self.intercept_ = found.x[: self.n_features_in_], float(found.intercept)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Xw + intercept."""
        return self._samples(X) @ self.coef_ + self.intercept_
