"""The scikit-learn estimators, against its own."""

import jax
import numpy as np
import pytest
import sklearn.datasets
import sklearn.linear_model
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from convexa.sklearn import SVC, Lasso, Perceptron


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("estimator", [SVC(), Perceptron(), Lasso()], ids=repr)
def test_check_estimator(estimator):
    with jax.enable_x64(False):
        results = check_estimator(estimator, on_fail=None)
    assert len(results) > 40
    assert [
        (each["check_name"], each["exception"]) for each in results if each["status"] == "failed"
    ] == []


def test_a_search_over_a_pipeline_matches_libsvm():
    wine = sklearn.datasets.load_wine()
    X, y = wine.data, wine.target_names[wine.target]
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), svc), {"svc__C": [0.01, 1]}, cv=3).fit(X, y)
        for svc in (
            SVC(class_weight="balanced"),
            sklearn.svm.SVC(class_weight="balanced", tol=1e-9),
        )
    )
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-5)
    assert_array_equal(ours.predict(X), theirs.predict(X))


def test_the_lasso_keeps_float64_where_jax_does_not():
    X, y = sklearn.datasets.load_diabetes(return_X_y=True)
    with jax.enable_x64(False):
        found = Lasso(0.1).fit(X, y).predict(X)
        assert jax.numpy.zeros(1).dtype == np.float32
    assert_allclose(found, sklearn.linear_model.Lasso(0.1, tol=1e-14).fit(X, y).predict(X), 1e-9)
