"""The lasso, against scikit-learn and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import sklearn.datasets
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, LassoLars

import convexa as cx
from convexa import Status

RAW, TARGET = sklearn.datasets.load_diabetes(return_X_y=True, scaled=False)


def reference(X, y, alpha, l1_ratio=1, intercept=True, weights=None):
    model = ElasticNet(alpha, l1_ratio=l1_ratio, fit_intercept=intercept, tol=1e-14, max_iter=10**5)
    return model.fit(X, y, weights)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-7), (np.float32, 1e-3)])
@pytest.mark.parametrize("intercept", [False, True])
def test_a_path_on_unscaled_data(dtype, rtol, intercept):
    alphas = [1, 0.01, 1e5, 30]
    path = cx.lasso_path(dtype(RAW), dtype(TARGET), alphas, intercept=intercept)
    for alpha, w, constant in zip(alphas, path.x, path.intercept, strict=True):
        wanted = reference(RAW, TARGET, alpha, intercept=intercept)
        assert_allclose(
            [*w, constant], [*wanted.coef_, wanted.intercept_], rtol, rtol * np.abs(w).max()
        )
        assert_array_equal(w == 0, wanted.coef_ == 0)


def test_wide_correlated_data():
    rng = np.random.default_rng(0)
    X = np.cumsum(rng.normal(size=(90, 600)), axis=1) / 10
    y = X[:, ::100] @ rng.normal(size=6) + rng.normal(size=90)
    for alpha in (1, 1e-2, 1e-3):
        wanted = LassoLars(alpha, fit_intercept=False, max_iter=10**4).fit(X, y).coef_
        assert_allclose(cx.lasso(X, y, alpha).x, wanted, atol=1e-5)


def test_folds_by_weights_in_any_units():
    folds = np.arange(len(RAW)) % 3 != np.arange(3)[:, None]
    scales = np.array([1, 1e-8, 1e8])

    def fit(weights, scale):
        return cx.lasso(RAW, scale * TARGET, scale, intercept=True, weights=weights)

    found = jax.vmap(fit)(folds, scales)
    for fold, scale, w, value in zip(folds, scales, found.x, found.value, strict=True):
        wanted = reference(RAW[fold], TARGET[fold], 1)
        assert_allclose(w / scale, wanted.coef_, atol=1e-6)
        squares = np.mean((wanted.predict(RAW[fold]) - TARGET[fold]) ** 2)
        assert_allclose(value / scale**2, squares / 2 + np.abs(wanted.coef_).sum())


def test_repeated_constant_and_empty_columns_with_no_penalty():
    X = np.column_stack([RAW, RAW[:, 0], np.full(len(RAW), 0.1), np.zeros(len(RAW))])

    def fitted(y):
        found = cx.lasso(X, y, 0, intercept=True)
        return X @ found.x + found.intercept

    basis = np.linalg.qr(np.column_stack([RAW, np.ones(len(RAW))]))[0]
    move = np.sin(TARGET)
    assert_allclose(
        jax.jvp(fitted, (TARGET,), (move,)), np.array([TARGET, move]) @ basis @ basis.T, atol=1e-5
    )


@pytest.mark.slow
def test_a_large_sparse_matrix_and_its_gradient():
    rng = np.random.default_rng(1)
    X = scipy.sparse.random_array((1500, 3000), density=0.005, rng=rng, format="csr")
    y = X[:, :30] @ rng.normal(size=30) + 5 + rng.normal(size=1500) / 20

    def total(alpha):
        found = cx.lasso(X, y, alpha, l1_ratio=0.9, intercept=True)
        return jnp.sum(found.x**2) + found.intercept, found

    slope, found = jax.grad(total, has_aux=True)(2e-4)
    fits = [reference(X, y, alpha, 0.9) for alpha in 2e-4 + 1e-9 * np.array([-1, 0, 1])]
    assert_allclose(found.x, fits[1].coef_, atol=1e-6)
    assert_array_equal(found.x == 0, fits[1].coef_ == 0)
    low, _, high = (fit.coef_ @ fit.coef_ + fit.intercept_ for fit in fits)
    assert_allclose(slope, (high - low) / 2e-9, 1e-4)


def test_statuses_and_warm_starts():
    def fit(alpha, y, init):
        return cx.lasso(RAW, y, alpha, init=init)

    cold = fit(1.0, TARGET, np.full(10, np.nan))
    assert fit(1.0, TARGET, cold).iterations == 0
    targets = np.array([TARGET, TARGET * np.nan, 0 * TARGET])
    found = jax.vmap(fit, (0, 0, None))(np.array([-1.0, 1, 1]), targets, cold.x)
    assert_array_equal(found.status, [Status.INVALID_INPUT] * 2 + [Status.SOLVED])
    assert not found.x[2].any()
    with pytest.raises(ValueError, match="one per feature"):
        cx.lasso(RAW, TARGET, [1, 2])


def test_a_row_of_no_weight_may_hold_anything():
    X, y = np.float32([*RAW, np.full(10, 1e12)]), np.float32([*TARGET, 1e12])
    found = cx.lasso(X, y, 1, intercept=True, weights=np.arange(len(y)) < len(RAW))
    wanted = reference(RAW, TARGET, 1)
    assert_allclose(found.x, wanted.coef_, atol=1e-3 * np.abs(wanted.coef_).max())


def test_an_exact_fit():
    w = np.arange(10.0)
    assert_allclose(cx.lasso(RAW, RAW @ w, 0).x, w, atol=1e-6)
