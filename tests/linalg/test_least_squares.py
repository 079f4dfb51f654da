"""Least squares, against the SVD, exact arithmetic and closed forms."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import convexa as cx
from convexa import Status

COUNT = 60
RANK_ONE = np.array([[1.0, 2], [2, 4], [3, 6]])
both_forms = pytest.mark.parametrize("form", [jnp.asarray, cx.operator], ids=["array", "operator"])


def problems(m, n):
    """Matrices of every rank, right sides, and the SVD's answers."""
    rng = np.random.default_rng(m)
    ranks = np.arange(COUNT) % (min(m, n) + 1)
    left, right = (np.linalg.qr(rng.normal(size=(COUNT, k, min(m, n))))[0] for k in (m, n))
    singular = rng.uniform(0.1, 1, (COUNT, min(m, n))) * (np.arange(min(m, n)) < ranks[:, None])
    A, b = left * singular[:, None] @ right.mT, rng.normal(size=(COUNT, m))
    return A, b, np.einsum("kij,kj->ki", np.linalg.pinv(A, 1e-12), b), ranks


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(9, 5, np.float64), (9, 5, np.float32), (4, 7, np.float32), (5, 5, np.float64)],
)
def test_every_rank_in_any_units(m, n, dtype):
    A, b, x, ranks = problems(m, n)
    rng, error = np.random.default_rng(0), 2000 * np.finfo(dtype).eps
    solve = jax.jit(jax.vmap(cx.lstsq))
    plain = solve(dtype(A), dtype(b))
    assert_allclose(plain.x, x, atol=error)
    fitted = np.einsum("kij,kj->ki", A, x)
    assert_allclose(plain.value, np.sum((fitted - b) ** 2, axis=1), atol=error)

    stretched = A * 10.0 ** rng.choice([-8, 0, 8], size=(COUNT, 1, n))
    by_column = solve(dtype(stretched), dtype(b))
    assert_allclose(np.einsum("kij,kj->ki", stretched, by_column.x), fitted, atol=error)
    assert plain.rank.tolist() == by_column.rank.tolist() == ranks.tolist()

    rows = 10.0 ** rng.choice([-8, 0, 8], size=(COUNT, m))
    by_row = solve(dtype(A * rows[..., None]), dtype(b * rows))
    assert_allclose(by_row.x[ranks == m], x[ranks == m], atol=error)


@pytest.mark.parametrize(("m", "n"), [(9, 5), (4, 7)])
def test_operators_of_every_rank(m, n):
    A, b, x, _ = problems(m, n)
    assert_allclose(jax.vmap(lambda A, b: cx.lstsq(cx.operator(A), b).x)(A, b), x, atol=1e-6)


@both_forms
@pytest.mark.parametrize(("m", "n"), [(9, 5), (4, 7)])
def test_ridge_weights_and_several_right_sides(form, m, n):
    rng = np.random.default_rng(0)
    A, B, weights = rng.normal(size=(m, n)), rng.normal(size=(m, 3)), np.arange(m)
    ridges = np.array([0, 1e-3, 5])
    found = jax.vmap(lambda ridge: cx.lstsq(form(A), B, ridge=ridge, weights=weights))(ridges)
    for ridge, X, value in zip(ridges, found.x, found.value, strict=True):
        gram = A.T * weights @ A + ridge * np.eye(n)
        assert_allclose(X, np.linalg.pinv(gram, 1e-12) @ (A.T * weights @ B), atol=1e-6)
        assert_allclose(
            value, weights @ np.sum((A @ X - B) ** 2, 1) + ridge * np.sum(X**2), atol=1e-12
        )


def exact_fit(A, b):
    """The normal equations in rational arithmetic."""
    whole = np.vectorize(Fraction)(np.column_stack([A, b]))
    rows = whole[:, :-1].T @ whole
    for k in range(len(rows)):
        pivot = rows[k] / rows[k, k]
        rows = rows - np.outer(rows[:, k], pivot)
        rows[k] = pivot
    return rows[:, -1].astype(float)


def test_as_accurate_as_householder_qr_at_every_condition_number():
    rng = np.random.default_rng(0)
    for condition in 10.0 ** np.arange(0, 13, 2):
        ours, theirs = [], []
        for noise in np.tile([0, 1e-3], 30):
            left, right = (np.linalg.qr(rng.normal(size=(k, 5)))[0] for k in (20, 5))
            A = left * np.geomspace(1, 1 / condition, 5) @ right
            b = A @ rng.normal(size=5) + noise * rng.normal(size=20)
            x, (rotated, R) = exact_fit(A, b), scipy.linalg.qr_multiply(A, b)
            ours.append(np.abs(cx.lstsq(A, b).x - x).max())
            theirs.append(np.abs(scipy.linalg.solve_triangular(R, rotated) - x).max())
        assert np.median(np.divide(ours, theirs)) < 1.5


@both_forms
def test_rank_one(form):
    def solve(A):
        return cx.lstsq(form(A), [1, 2, 2]).x

    x, slope = jax.jit(functools.partial(jax.jvp, solve))((RANK_ONE,), (RANK_ONE,))
    assert_allclose(x, np.array([11, 22]) / 70)
    assert_allclose(slope, -x)


@both_forms
def test_gradient_at_orthonormal_columns(form):
    slope = jax.jit(jax.grad(lambda A: cx.lstsq(form(A), [1, 2, 3]).x.sum()))(np.eye(3, 2))
    assert_allclose(slope, [[-1, -2], [-1, -2], [3, 3]])


def test_slopes_at_a_zero_weight_and_a_zero_ridge():
    A, b = problems(9, 5)[0][5], np.arange(9.0)

    def by_normal_equations(weights, ridge):
        return jnp.linalg.solve(A.T * weights @ A + ridge * np.eye(5), A.T * weights @ b)

    at = (np.arange(9.0), 0.0)
    found = jax.jit(jax.jacrev(lambda w, ridge: cx.lstsq(A, b, weights=w, ridge=ridge).x, (0, 1)))(
        *at
    )
    for ours, wanted in zip(
        found, jax.jit(jax.jacfwd(by_normal_equations, (0, 1)))(*at), strict=True
    ):
        assert_allclose(ours, wanted, rtol=1e-8, atol=1e-10)


def test_a_small_column_is_not_a_missing_one():
    A, b = np.float32([[1, 1e-8], [1, 2e-8], [1, 3e-8]]), np.float32([2, 3, 4])
    assert_allclose(cx.lstsq(A, b).x, [1, 1e8], rtol=1e-5)
    assert_allclose(cx.lstsq(A * 1e-15, b * 1e-25).x, [1e-10, 1e-2], rtol=1e-5)
    assert_allclose(cx.lstsq(scipy.sparse.csr_array(np.float64(A)), b).x, [1, 1e8], rtol=1e-5)
    cut = cx.lstsq(A, b, rcond=1e-6)
    assert cut.rank == 1
    assert_allclose(cut.x, np.linalg.lstsq(np.float64(A), b, rcond=1e-6)[0], atol=1e-5)


@both_forms
def test_infinity_is_invalid(form):
    solution = cx.lstsq(
        form(np.float32([[np.inf, 2, 1], [2, 3, 1], [1, 1, 4]])), np.ones(3, np.float32)
    )
    assert solution.status == Status.INVALID_INPUT
    assert np.isnan(solution.x).all()


def test_a_function_with_a_budget_and_a_warm_start():
    D, b = np.diff(np.eye(12), axis=0), np.arange(11.0)
    solve = functools.partial(cx.lstsq, cx.operator(jnp.diff, shape=D.shape), b, history=3)
    stopped = solve(ridge=0.1, max_iter=2, init=np.zeros(12))
    assert (stopped.status, stopped.rank) == (Status.MAX_ITER, None)
    assert_allclose(stopped.history.value[1], stopped.value)
    x = np.linalg.solve(D.T @ D + 0.1 * np.eye(12), D.T @ b)
    assert solve(ridge=0.1, init=x).iterations == 0
    null_start = solve(ridge=jnp.zeros(()), init=np.ones(12))
    assert_allclose(null_start.x, np.linalg.pinv(D) @ b, atol=1e-6)


def test_a_very_wide_ridge_problem_needs_no_square_matrix():
    A, b = (jax.ShapeDtypeStruct(shape, float) for shape in ((10, 50_000), (10,)))
    program = jax.jit(lambda A, b: cx.lstsq(A, b, ridge=1).x).lower(A, b).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20 * 8 * A.size


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cx.lstsq(RANK_ONE, [1, 2]), ValueError, "b must have shape"),
        (lambda: cx.lstsq(RANK_ONE, [1, 2, 3], weights=[1]), ValueError, "weights must have shape"),
        (lambda: cx.lstsq(RANK_ONE, [1, 2, 3], ridge=-1), ValueError, "ridge must be zero or more"),
        (lambda: cx.lstsq(RANK_ONE * 1j, [1, 2, 3]), TypeError, "A must be real"),
        (lambda: cx.lstsq(jnp.diff, [1, 2]), ValueError, r"shape=\(m, n\)"),
        (lambda: cx.lstsq(cx.operator(RANK_ONE), [1, 2, 3], rcond=0.1), ValueError, "use ridge"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(12, 60), (60, 12)], ids=str)
def test_ill_conditioned_float32_operators_and_their_gradients(shape):
    rng = np.random.default_rng(9)
    U, V = (np.linalg.qr(rng.normal(size=(10, k, 12)))[0] for k in shape)
    A, b = np.float32(U * np.geomspace(1, 1 / 3000, 12) @ V.mT), np.ones(shape[0], "f")

    def solve(A):
        x, pull = jax.vjp(lambda b: cx.lstsq(cx.operator(A), b).x, b)
        return x, pull(jnp.ones_like(x))[0]

    inverse = np.linalg.pinv(np.float64(A))
    for found, wanted in zip(
        jax.jit(jax.vmap(solve))(A), (inverse.sum(2), inverse.sum(1)), strict=True
    ):
        assert np.all(np.abs(found - wanted).max(1) < 0.02 * np.abs(wanted).max(1))
