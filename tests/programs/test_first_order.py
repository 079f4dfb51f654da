"""The matrix-free engine, against HiGHS, the dense engines and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose

import convexa as cx
from benchmarks.checks import violation
from convexa import Status, cones

FREE = {"method": "first_order"}


def names(solution):
    return [Status(status).name for status in solution.status]


def sparse_lp(m, n):
    rng = np.random.default_rng(m)
    A, G = (
        scipy.sparse.random_array((m, n), density=6 / n, rng=rng, data_sampler=rng.normal).tocsr()
        for _ in range(2)
    )
    x = rng.uniform(size=n)
    rows = {"A": A, "b": A @ x, "G": G, "h": G @ x + rng.uniform(size=m)}
    return {"c": rng.normal(size=n), **rows, "lb": 0, "ub": 2}


def highs(c, A, b, G, h, lb, ub):
    return scipy.optimize.linprog(c, G, h, A, b, (lb, ub))


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-7), (np.float32, 1e-4)])
def test_a_sparse_lp_and_its_value_gradient(dtype, rtol):
    data = sparse_lp(60, 200)
    wanted = highs(**data)
    data |= {name: data[name].astype(dtype) for name in "cAbGh"}

    def value(moving):
        found = cx.lp(**data | moving, **FREE)
        return found.value, found

    slopes, found = jax.grad(value, has_aux=True)({name: data[name] for name in "cbh"})
    assert_allclose(found.value, wanted.fun, rtol)
    assert_allclose(slopes["c"], wanted.x, atol=300 * rtol)
    assert_allclose(slopes["h"], wanted.ineqlin.marginals, atol=300 * rtol)
    assert_allclose(found.dual.lb, wanted.lower.marginals, atol=300 * rtol)
    assert cx.lp(**data, init=found, **FREE).iterations < found.iterations / 4


def test_rows_columns_and_costs_in_any_units():
    data, rng = sparse_lp(20, 50), np.random.default_rng(0)
    wanted = highs(**data)

    def solve(row, column, cost):
        rows = {name: row[:, None] * data[name].toarray() * column for name in "AG"}
        rows |= {name: row * data[name] for name in "bh"}
        return cx.lp(cost * column * data["c"], **rows, lb=0, ub=2 / column, **FREE).x * column

    rows, columns = np.ones((6, 20)), np.ones((6, 50))
    rows[0, 3], rows[1, 3], columns[2, 5], columns[3, 5] = 1e8, 1e-8, 1e8, 1e-8
    rows[4], columns[5] = 10 ** rng.uniform(-4, 4, 20), 10 ** rng.uniform(-4, 4, 50)
    found = jax.vmap(solve)(rows, columns, np.array([1, 1, 1, 1, 1e8, 1e-8]))
    assert_allclose(found, [wanted.x] * 6, atol=1e-4)


def test_statuses_and_certificates():
    def solve(P, h, lb):
        return cx.qp(P * np.diag([1, 0]), [1, 1], G=[[1, 1], [-1, 0]], h=h, lb=lb, **FREE)

    inf = np.inf
    h = np.array([[1, 0], [-1, 0], [1, 0], [1, 0], [np.nan, 0], [-inf, 0], [inf, inf]])
    found = jax.vmap(solve)(np.array([1, 1, 1, -1, 1, 1, 1]), h, np.array([0, 0, -inf, 0, 0, 0, 0]))
    wanted = "SOLVED INFEASIBLE UNBOUNDED NOT_CONVEX INVALID_INPUT INFEASIBLE SOLVED"
    assert names(found) == wanted.split()
    weights = found.certificate.ineq[1]
    assert_allclose(weights @ np.array([[1, 1], [-1, 0]]), found.certificate.lb[1], atol=1e-8)
    assert weights @ h[1] < 0
    assert_allclose(found.certificate.ray[2], [0, -1], atol=1e-8)


def test_a_large_derivative_needs_only_products():
    """The nearest nondecreasing sequence, whose derivative averages over each flat run."""
    n = 2500
    y = np.arange(n) / 3 + np.random.default_rng(0).normal(size=n)

    def fit(y):
        return cx.qp(lambda x: x, -y, G=lambda x: -jnp.diff(x), h=np.zeros(n - 1), **FREE).x

    wanted, move = scipy.optimize.isotonic_regression(y), np.cos(np.arange(n))
    lengths = np.diff(wanted.blocks)
    means = np.repeat(np.add.reduceat(move, wanted.blocks[:-1]) / lengths, lengths)
    x, pull = jax.vjp(fit, y)
    assert_allclose(x, wanted.x, atol=1e-4)
    assert_allclose(pull(move)[0], means, atol=1e-6)


@pytest.mark.slow
def test_mixed_cones_match_the_dense_engine():
    rng = np.random.default_rng(0)
    parts = [cones.SecondOrder(3), cones.Zero(1), cones.PSD(2), cones.Nonnegative(2)]
    A, b, q = rng.normal(size=(24, 9, 4)), rng.normal(size=(24, 9)), rng.normal(size=(24, 4))
    b += [2, 0, 0, 0, 1, 0, 1, 0, 0]
    found, wanted = (
        jax.vmap(lambda *data, more=more: cx.conic(None, *data, parts, **more))(q, A, b)
        for more in (FREE, {})
    )
    assert names(found) == names(wanted)
    assert len(set(names(found))) == 3
    assert_allclose(found.value, wanted.value, 1e-6)
    assert_allclose(found.dual, wanted.dual, 1e-3, 1e-4)


@pytest.mark.slow
def test_auto_takes_what_is_past_the_dense_limit():
    data = sparse_lp(600, 12_000)
    found = cx.lp(**data, tol=1e-5)
    assert_allclose(found.value, highs(**data).fun, 1e-4)
    assert violation(data, np.asarray(found.x)) < 1e-4
    for options in ({"method": "interior_point"}, {"smooth": 0.1}):
        with pytest.raises(ValueError, match="first_order"):
            cx.lp(**data, **options)


def test_a_budget_returns_the_iterate_and_its_history():
    found = cx.lp(**sparse_lp(20, 50), max_iter=3, history=4, iterates=True, **FREE)
    assert (found.status, found.iterations) == (Status.MAX_ITER, 3)
    assert_allclose(found.history.x[2], found.x)
