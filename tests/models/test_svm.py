"""Support vector machines and perceptrons, against libsvm, closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import sklearn.datasets
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal

import convexa as cx
from convexa import Status, kernels
from convexa.models import gram, subsets

RAW, LABELS = sklearn.datasets.load_breast_cancer(return_X_y=True)
STANDARD = (RAW - RAW.mean(axis=0)) / RAW.std(axis=0)


def names(model):
    return [Status(status).name for status in model.solution.status]


def blobs(n, d=4):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, d))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(size=n) / 3 > 0


def libsvm(X, y, **options):
    return sklearn.svm.SVC(tol=1e-8, **options).fit(X, y)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (None, {"kernel": "linear"}),
        (kernels.RBF(0.05), {"gamma": 0.05}),
        (kernels.Polynomial(2, 0.1, 1), {"kernel": "poly", "degree": 2, "gamma": 0.1, "coef0": 1}),
        (lambda x, z: jnp.exp(-0.05 * jnp.sum((x - z) ** 2)), {"gamma": 0.05}),
    ],
)
def test_a_grid_of_prices_matches_libsvm(kernel, options):
    prices = np.array([1e-3, 1, 100])
    models = jax.vmap(lambda C: cx.svm(STANDARD, LABELS, C=C, kernel=kernel))(prices)
    fits = [libsvm(STANDARD, LABELS, C=C, **options) for C in prices]
    assert_allclose(
        models.decision(STANDARD), [fit.decision_function(STANDARD) for fit in fits], 1e-3, 1e-3
    )
    assert_array_equal(models.predict(STANDARD), [fit.predict(STANDARD) for fit in fits])
    assert_array_equal(np.flatnonzero(models.support[1]), np.sort(fits[1].support_))
    hinges = np.maximum(1 - (2 * LABELS - 1) * models.decision(STANDARD), 0).sum(axis=1)
    assert_allclose(models.solution.value, 2 / models.margin**2 + prices * hinges, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unscaled_features(dtype):
    """The reference is the same program given to `qp`, in float64."""
    Z = (2 * LABELS - 1)[:, None] * np.column_stack([RAW, np.ones(len(RAW))])
    wanted = cx.qp(np.diag([1] * 30 + [0]), np.zeros(31), G=-Z, h=-np.ones(len(Z)), soft=1)
    model = cx.svm(dtype(RAW), LABELS)
    assert_allclose(model.solution.value, wanted.value, 1e-4 if dtype is np.float32 else 1e-8)
    assert_allclose(model.weights, wanted.x[:-1], atol=1e-3)
    far = dtype(RAW + 1e4)
    found = cx.svm(far, LABELS, kernel=kernels.RBF(1e-3)).decision(far)
    assert_allclose(
        found, libsvm(far - 1e4, LABELS, gamma=1e-3).decision_function(far - 1e4), atol=1e-3
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_line_at_any_scale(dtype):
    scales = dtype([1, 1e2, 1e4, 1e6])
    models = jax.vmap(lambda s: cx.svm(s * dtype([[-2], [-1], [1], [2]]), [-1, 1, -1, 1]))(scales)
    assert_allclose(models.weights[:, 0], 0.5 / scales, 1e-5)
    assert_allclose(models.bias, 0, atol=1e-5)
    assert models.solution.iterations.max() < 80


def dot_product(x, z):
    return x @ z


@pytest.mark.parametrize("kernel", [None, dot_product])
def test_statuses_and_prices_of_zero_and_infinity(kernel):
    inf = np.inf
    prices = np.array([[0, 10, 10], [0, inf, inf], [inf] * 3, [1, -1, 1], [0.1, 0, 0.1], [1, 1, 0]])
    fit = jax.vmap(lambda C: cx.svm([[9], [-1], [1]], [-1, -1, 1], C=C, kernel=kernel))
    models = fit(prices)
    assert names(models) == ["SOLVED", "SOLVED", "INFEASIBLE", "INVALID_INPUT", "SOLVED", "SOLVED"]
    found = models.decision([[0], [1]])
    assert_allclose(found[:2], [[0, 1]] * 2, atol=1e-8)
    assert_array_equal(models.support[:2], [[False, True, True]] * 2)
    assert np.isnan(found[2:4]).all()
    assert_allclose(found[4:], [[1.25, 1], [-1, -1]])


def test_an_indefinite_kernel_is_refused():
    K = np.tanh(STANDARD[:80] @ STANDARD[:80].T / 3)
    model = cx.svm(K, LABELS[:80], kernel=kernels.Precomputed())
    assert model.solution.status == Status.NOT_CONVEX


def test_labels_and_data_as_users_have_them():
    X, y = blobs(40)
    X = np.round(3 * X).astype(int)
    wanted = cx.svm(np.float64(X), np.where(y, 1, -1)).decision(X)
    for data, labels in (
        (X.tolist(), np.where(y, "spam", "ham").tolist()),
        (scipy.sparse.csr_array(X), y),
        (X, np.where(y, "b", "a").astype(object)),
        (X, y + 2**62),
    ):
        model = cx.svm(data, labels)
        assert_allclose(model.decision(data), wanted)
        assert_array_equal(model.predict(data), model.classes[np.int32(wanted > 0)])
        assert set(np.asarray(model.classes).tolist()) == set(np.asarray(labels).tolist())
    three = jax.jit(lambda y: cx.svm(X, y))(np.arange(40) % 3)
    assert three.solution.status == Status.INVALID_INPUT


def test_wide_data_and_a_precomputed_matrix():
    X, y = blobs(30, 50)
    wanted, K = libsvm(X, y, kernel="linear"), X @ X.T
    assert_allclose(cx.svm(X, y).weights, wanted.coef_[0], atol=1e-6)
    found = cx.svm(K, y, kernel=kernels.Precomputed()).decision(K[:5])
    assert_allclose(found, wanted.decision_function(X[:5]), atol=1e-5)


def assert_gradient_matches(loss, point):
    plain, moves = jax.jit(loss), 1e-5 * np.eye(len(point))
    wanted = [(plain(point + move) - plain(point - move)) / 2e-5 for move in moves]
    assert_allclose(jax.jit(jax.grad(loss))(point), wanted, 1e-4)


@pytest.mark.parametrize(("C", "linear"), [(100, False), (1e-3, False), (0.3, True)])
def test_validation_gradients_on_real_data(C, linear):
    """The second price leaves no free support vector. Ten samples come twice."""
    rows = np.r_[np.flatnonzero(LABELS[:400] == 0)[:150], np.flatnonzero(LABELS[:400])[:150]]
    rows = np.r_[rows, rows[:5], rows[-5:]]

    def loss(logs):
        C, gamma, stretch = jnp.exp(logs)
        X = (
            jnp.asarray(STANDARD)
            .at[:, 0]
            .multiply(stretch)
            .at[:, 1]
            .multiply(gamma / 0.003 if linear else 1)
        )
        model = cx.svm(X[rows], LABELS[rows], C=C, kernel=None if linear else kernels.RBF(gamma))
        return jnp.mean(jax.nn.softplus((1 - 2 * LABELS[400:]) * model.decision(X[400:])))

    assert_gradient_matches(loss, np.log([C, 0.003, 1]))


@pytest.mark.slow
def test_rows_on_demand_and_a_free_set_too_large_to_factor(monkeypatch):
    monkeypatch.setattr(gram, "HELD", 0)
    monkeypatch.setattr(subsets, "LARGEST", 64)
    X, y = blobs(1500)

    def loss(logs):
        model = cx.svm(X, y, C=jnp.exp(logs[0]), kernel=kernels.RBF(jnp.exp(logs[1])), tol=1e-11)
        return jnp.mean(model.decision(X + 0.1) ** 2) + model.solution.value / 1e3

    found = cx.svm(X, y, kernel=kernels.RBF(1.0)).decision(X)
    assert_allclose(found, libsvm(X, y, gamma=1).decision_function(X), atol=1e-5)
    assert_gradient_matches(loss, np.zeros(2))


@pytest.mark.slow
def test_fifty_thousand_samples_and_their_gradient_need_little_memory():
    def loss(gamma, X, y):
        return cx.svm(X, y, kernel=kernels.RBF(gamma)).decision(X).sum()

    program = jax.jit(jax.grad(loss)).lower(0.1, *blobs(50_000, 20)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.2e9


@pytest.mark.parametrize("kernel", [None, kernels.RBF(0.5)])
def test_warm_starts_and_budgets(kernel):
    X, y = blobs(900)
    cold = cx.svm(X, y, kernel=kernel, init=np.full(900, np.nan), history=2)
    warm = cx.svm(X, y, kernel=kernel, init=cold, history=2)
    assert_allclose(warm.decision(X), cold.decision(X), atol=1e-6)
    assert warm.solution.iterations < cold.solution.iterations
    short = cx.svm(X, y, kernel=kernel, init=np.zeros(900), history=2, max_iter=1).solution
    assert short.status == Status.MAX_ITER
    assert_allclose(short.history.value[0], short.value)
    assert short.value > cold.solution.value


def test_the_perceptron_follows_its_rule_and_keeps_its_bound():
    X = blobs(200)[0]
    X = X[np.abs(X[:, 0] - X[:, 1] - 0.5) > 0.1]
    y = np.sign(X[:, 0] - X[:, 1] - 0.5)
    Z = np.column_stack([X, np.ones(len(X))])
    Z *= (y / np.linalg.norm(Z, axis=1))[:, None]
    beta, updates = np.zeros(5), 0
    while (Z @ beta <= 0).any():
        for z in Z:
            beta, updates = (beta + z, updates + 1) if z @ beta <= 0 else (beta, updates)
    model = cx.perceptron(X, y)
    assert_allclose([*model.weights, model.bias], beta)
    assert_array_equal(model.predict(X), y)
    best = 2 * cx.qp(np.eye(5), np.zeros(5), G=-Z, h=-np.ones(len(Z))).value
    assert updates == model.updates <= best <= model.mistake_bound < np.inf
    assert cx.perceptron(X, y, init=model).updates == 0


def test_the_perceptron_reports_data_that_it_cannot_separate():
    X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1]
    assert cx.perceptron(X, y).solution.status == Status.NOT_CONVERGED
    short = cx.perceptron(X, y, max_iter=7)
    assert (short.solution.status, short.mistake_bound) == (Status.MAX_ITER, np.inf)
    assert short.solution.value > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cx.svm([[1], [2]], [1, 1]), "two different labels"),
        (lambda: cx.svm([[1], [2]], [1, np.nan]), "y has a NaN"),
        (lambda: cx.svm([[1], [2]], [1, None]), "of one kind"),
        (lambda: cx.svm([1, 2], [0, 1]), "X must be a matrix"),
        (lambda: cx.svm([[1], [2]], [0, 1, 1]), "one label per row"),
        (lambda: cx.svm([[1], [2]], [0, 1], C=[1]), "one price per sample"),
        (lambda: cx.svm([[1], [2]], [0, 1], kernel="rbf"), "kernels.RBF"),
        (lambda: cx.svm([[1], [2]], [0, 1], kernel=jnp.outer), "one number for two"),
        (lambda: cx.svm([[1], [2]], [0, 1], kernel=kernels.Precomputed()), "kernel matrix"),
        (lambda: cx.perceptron([[1], [2]], [0, 1]).decision([[1, 2]]), "rows of length 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_sample_of_no_price_may_hold_anything():
    X, y = blobs(80)
    C = np.float32(np.arange(81) < 80)
    model = cx.svm(np.float32([*X, np.full(4, 1e9)]), np.append(y, True), C=C)
    assert_allclose(model.weights, libsvm(X, y, kernel="linear").coef_[0], atol=1e-3)


def test_only_twins_make_a_hard_rbf_margin_infeasible():
    def fit(gap):
        X = jnp.stack([0, gap, 1, 2])[:, None]
        return cx.svm(X, [0, 1, 0, 1], C=np.inf, kernel=kernels.RBF(1.0))

    twins, near, apart = names(jax.vmap(fit)(np.float32([0, 1e-5, 0.5])))
    assert (twins, apart) == ("INFEASIBLE", "SOLVED")
    assert near in ("SOLVED", "NOT_CONVERGED")
