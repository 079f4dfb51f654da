"""Support vector machines and the lasso. Peers run at their loosest accurate tolerance."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse
import skglm
import sklearn.linear_model
import sklearn.svm

import convexa as cx
from benchmarks.harness import Entrant, Run, compiled, race


def _accurate(
    name: str, solve: Callable[[float], Any], reference: np.ndarray, accuracy: float
) -> Entrant:
    with warnings.catch_warnings(action="ignore"):
        for tol in 10.0 ** -np.arange(2, 10):
            if np.abs(solve(tol) - reference).max() <= accuracy:
                break
    return Entrant(f"{name} {tol:.0e}", functools.partial(solve, tol))


def _classes(run: Run, n: int, d: int, bend: float) -> tuple[np.ndarray, np.ndarray]:
    X = run.normal(n, d)
    score = X[:, :5].sum(axis=1) / 2 + bend * np.sin(2 * X[:, 0]) * X[:, 1]
    return X, np.where(score + run.normal(n) / 3 > 0, 1, -1)


def svm(run: Run, n: int, d: int, count: int) -> None:
    """SAMPLES,FEATURES,PRICES: RBF machines, at C = 1 or on a grid from 0.1 to 100."""
    (X, y), prices = _classes(run, n, d, 1), np.logspace(-1, 2, count) if count > 1 else np.ones(1)
    probes = run.normal(32, d)

    def ours(X: jax.Array, y: jax.Array, prices: jax.Array) -> jax.Array:
        return jax.vmap(lambda C: cx.svm(X, y, C=C, kernel=cx.kernels.RBF(1 / d)).decision(probes))(
            prices
        )

    def libsvm(tol: float) -> np.ndarray:
        models = (sklearn.svm.SVC(C=C, gamma=1 / d, tol=tol).fit(X, y) for C in prices)
        return np.array([model.decision_function(probes) for model in models])

    reference = libsvm(1e-6)
    entrants = [
        compiled("convexa", ours, X, y, prices.astype(run.dtype)),
        _accurate("libsvm", libsvm, reference, 1e-3),
    ]
    race(run, entrants, reference, 1e-3, 1e-3)


def linear_svm(run: Run, n: int, d: int) -> None:
    """SAMPLES,FEATURES: a linear machine. liblinear penalises the bias, so that is scaled up."""
    X, y = _classes(run, n, d, 0)
    ours = compiled("convexa", lambda X, y: cx.svm(X, y).decision(X[:32])[None], X, y)
    reference = np.asarray(cx.svm(np.float64(X), y, tol=1e-12).decision(X[:32]))[None]

    def peer(make: Callable[..., Any], tol: float) -> np.ndarray:
        return make(tol=tol).fit(X, y).decision_function(X[:32])[None]

    peers = {
        "liblinear": functools.partial(
            sklearn.svm.LinearSVC, loss="hinge", intercept_scaling=3, max_iter=10**6
        )
    }
    if n <= 20_000:
        peers["libsvm"] = functools.partial(sklearn.svm.SVC, kernel="linear")
    entrants = [
        _accurate(name, functools.partial(peer, make), reference, 1e-2)
        for name, make in peers.items()
    ]
    race(run, [ours, *entrants], reference, 1e-2, 1e-2)


def lasso(run: Run, m: int, p: int, shrink: int, per_row: int = 0) -> None:
    """SAMPLES,FEATURES,SHRINK[,ENTRIES PER ROW]: alpha is the largest useful one over SHRINK."""
    if per_row:
        X = scipy.sparse.random_array(
            (m, p), density=per_row / p, rng=run.rng, dtype=run.dtype
        ).tocsc()
    else:
        X = run.normal(m, p)
        for j in range(1, p):
            X[:, j] = 0.6 * X[:, j - 1] + 0.8 * X[:, j]
    y = X @ (run.normal(p) * (run.rng.random(p) < min(0.2, m / p / 10))) + run.normal(m) / 2
    alpha = float(np.abs(y @ X).max() / m / shrink)
    by_columns = X if per_row else np.asfortranarray(X)

    def peer(kind: type, tol: float, **options: Any) -> np.ndarray:
        return (
            kind(alpha, tol=tol, fit_intercept=False, max_iter=10**5, **options)
            .fit(by_columns, y)
            .coef_[None]
        )

    reference = peer(skglm.Lasso, 1e-13 if run.dtype is np.float64 else 1e-6)
    peers = {
        "sklearn": functools.partial(peer, sklearn.linear_model.Lasso),
        "skglm": functools.partial(peer, skglm.Lasso),
    }
    if m > p and not per_row:
        peers["sklearn Gram"] = functools.partial(peers["sklearn"], precompute=True)
    accuracy = 1e-6 if run.dtype is np.float64 else 1e-3
    ours = compiled(
        "convexa", lambda X, y: cx.lasso(X, y, alpha).x[None], cx.operator(X) if per_row else X, y
    )
    race(
        run,
        [ours, *(_accurate(*each, reference, accuracy) for each in peers.items())],
        reference,
        accuracy,
        accuracy,
    )


WORKLOADS = {
    "svm": (svm, ("500,20,1", "3000,20,1", "12000,20,1", "2000,20,8")),
    "linear_svm": (linear_svm, ("500,10", "5000,50", "50000,20")),
    "lasso": (
        lasso,
        ("500,50,100", "10000,300,100", "300,5000,20", "1000,20000,20", "20000,50000,20,50"),
    ),
}
