"""Trust regions against their global optimality conditions, and KL against 60-digit arithmetic."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import convexa as cx
from convexa import Status


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n", [2, 7])
def test_trust_regions_are_global_minima(n, dtype):
    rng, count = np.random.default_rng(n), 5000
    eigenvalues = np.sort(rng.normal(size=(count, n)) + rng.choice([0, 2], (count, 1)))
    eigenvalues[::7, 1] = eigenvalues[::7, 0]
    g, radius = rng.normal(size=(count, n)), 10 ** rng.uniform(-2, 2, count)
    hard = np.arange(count) % 10 == 0
    eigenvalues[hard] -= eigenvalues[hard, :1] + 1
    gaps = eigenvalues[hard] - eigenvalues[hard, :1]
    g[hard] *= np.where(gaps < 1e-12, rng.choice([0, 1e-20, 1e-14, 1e-9, 1e-5], gaps.shape), 1)
    reach = np.linalg.norm(g[hard] / np.where(gaps < 1e-12, np.inf, gaps), axis=1)
    radius[hard] = np.where(reach > 0, reach, 1) * rng.choice([1, 1 + 1e-9, 1.001, 5], hard.sum())
    Q = np.linalg.qr(rng.normal(size=(count, n, n)))[0]
    unit = 10.0 ** rng.choice([-8, 0, 8], (count, 1))
    Q[::20] = np.eye(n)
    P, q = Q * (unit * eigenvalues)[:, None] @ Q.mT, unit * np.einsum("kij,kj->ki", Q, g)

    data = (dtype(P), dtype(q), dtype(radius))
    solution = jax.vmap(cx.trust_region)(*data)
    P, q, radius = map(np.float64, data)
    x = np.float64(solution.x)
    mu = np.float64(solution.dual.ineq)
    error = 100 * np.finfo(dtype).eps
    size = np.linalg.norm(P, 2, axis=(1, 2))
    length = np.linalg.norm(x, axis=1)
    shifted = P + mu[:, None, None] * np.eye(n)
    stationarity = np.linalg.norm(np.einsum("kij,kj->ki", shifted, x) + q, axis=1)
    assert solution.ok.all()
    assert np.all(stationarity <= error * (size * length + np.linalg.norm(q, axis=1)))
    assert np.all(np.linalg.eigvalsh(shifted)[:, 0] >= -error * size)
    assert np.all((mu >= 0) & (length <= radius * (1 + error)))
    assert_allclose(length[mu > 0], radius[mu > 0], rtol=error)


def test_the_hard_case_has_its_derivative():
    def solve(t):
        return jnp.abs(cx.trust_region(jnp.diag(jnp.array([-1.0, 1])), jnp.array([0, t])).x)

    assert_allclose(jax.jvp(solve, (1.2,), (1.0,)), [[0.8, 0.6], [-0.375, 0.5]])


@pytest.mark.parametrize(
    ("diagonal", "q", "radius", "status", "x"),
    [
        ([1, 0], [-0.5, 0], 1, Status.SOLVED, [0.5, 0]),
        ([0, 0], [0, 0], 1, Status.SOLVED, [0, 0]),
        ([1e17, 1], [0, -0.5], 1, Status.SOLVED, [0, 0.5]),
        ([-1, 1], [1, 1], 0, Status.SOLVED, [0, 0]),
        ([-1, 1], [0, 0], 0, Status.SOLVED, [0, 0]),
        ([1, 2], [-100, 4], np.inf, Status.SOLVED, [100, -2]),
        ([1, 0], [0, 1], np.inf, Status.UNBOUNDED, np.nan),
        ([1, 1], [0, 1], -1, Status.INFEASIBLE, np.nan),
        ([1, np.inf], [0, 1], 1, Status.INVALID_INPUT, np.nan),
    ],
)
def test_degenerate_trust_regions(diagonal, q, radius, status, x):
    solution = cx.trust_region(np.diag(diagonal), q, radius)
    assert solution.status == status
    assert_allclose(solution.x, x)


def test_linear_over_ellipsoid():
    A, c, center = np.array([[4.0, 1], [1, 3]]), np.array([1.0, 2]), np.array([1.0, -1])
    for scale in (1e-200, 1, 1e200):
        solution = cx.linear_over_ellipsoid(scale * c, A, center)
        assert_allclose(solution.x, center - np.array([1, 7]) / 165**0.5)
        assert_allclose(solution.value / scale, -1 - (15 / 11) ** 0.5)
        assert solution.residual < 1e-15
    assert_allclose(cx.linear_over_ellipsoid(0 * c, A, center).x, center)
    assert_allclose(jax.grad(lambda c: cx.linear_over_ellipsoid(c, A, center).value)(0 * c), center)
    assert cx.linear_over_ellipsoid(c, np.ones((2, 2)), center).status == Status.NOT_CONVEX


def exact_kl(shift, first, second):
    shift, first, second = (mpmath.matrix(part.tolist()) for part in (shift, first, second))
    ratio = second**-1 * first
    trace = sum(ratio[i, i] - 1 for i in range(len(shift)))
    return float((trace - mpmath.log(mpmath.det(ratio)) + (shift.T * second**-1 * shift)[0]) / 2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("form", ["full", "diagonal", "factor", "deviations"])
def test_kl_keeps_its_digits_at_every_distance(form, dtype):
    rng, n = np.random.default_rng(0), 4
    diagonal, roots = form in ("diagonal", "deviations"), form in ("factor", "deviations")
    for distance in (1e3, 1, 1e-1, 1e-2, 1e-4, 1e-6):
        units = 10.0 ** rng.choice([-6, 0, 6], n)
        second = np.tril(rng.normal(size=(n, n))) + 4 * np.eye(n)
        factors = [
            units[:, None] * L
            for L in (second + distance * np.tril(rng.normal(size=(n, n))), second)
        ]
        given = [dtype(L if roots else L @ L.T) for L in factors]
        given = [np.abs(part.diagonal()) if diagonal else part for part in given]
        shift = dtype(distance * units * rng.normal(size=n))
        for first, second in (given, given[::-1]):
            with mpmath.workdps(60):
                exact = [
                    np.vectorize(mpmath.mpf)(np.float64(np.diag(part) if diagonal else part))
                    for part in (first, second)
                ]
                wanted = exact_kl(shift, *(part @ part.T if roots else part for part in exact))
            found = cx.gaussian_kl(shift, first, 0, second, cholesky=roots)
            assert found.dtype == dtype
            assert_allclose(found, wanted, rtol=1e-10 if dtype is np.float64 else 2e-4)


def test_kl_of_nearly_equal_float32_gaussians():
    C, change = np.float32([[2, 1], [1, 2]]), 2.0**-14
    value, slope = jax.value_and_grad(lambda first: cx.gaussian_kl(0, first, 0, C))(
        (1 + change) * C
    )
    assert_allclose(value, change - np.log1p(change), rtol=1e-5)
    assert_allclose(slope, np.linalg.inv(C) * change / (1 + change) / 2, rtol=1e-5)
    assert cx.gaussian_kl(0, C, 0, C) == 0


ONES, EYE = np.ones((2, 2)), np.eye(2)


@pytest.mark.parametrize(
    ("shift", "first", "second", "wanted"),
    [
        ([0, 0], ONES, EYE, np.inf),
        ([0, 0], EYE, ONES, np.inf),
        ([1, 0], ONES, ONES, np.inf),
        ([1, 1], 2 * ONES, ONES, 1 - np.log(2) / 2),
        ([0, 0], np.diag([1, -1]), EYE, np.nan),
        ([0, np.nan], EYE, EYE, np.nan),
        ([0, 0], [1, 0], [1, 1], np.inf),
        ([1, 0], [1, 0], [1, 0], 0.5),
        ([0, 0], [1, 1], [1, -1], np.nan),
    ],
)
def test_kl_of_singular_gaussians(shift, first, second, wanted):
    data = (np.array(part, float) for part in (shift, first, [0, 0], second))
    value, slopes = jax.value_and_grad(cx.gaussian_kl, range(4))(*data)
    assert_allclose(value, wanted)
    assert all(
        np.isfinite(slope).all() and (np.isfinite(wanted) or not slope.any()) for slope in slopes
    )


def test_variables_in_very_different_units():
    i = np.arange(10)
    units = np.logspace(-2, 2, 10)[np.r_[i[::2], i[1::2]]]
    M, q = np.float32(0.5 ** abs(i[:, None] - i) * np.outer(units, units)), np.ones(10, "f")

    def with_gradient(solve, dtype):
        x, pull = jax.vjp(lambda q: solve(dtype(M), q), dtype(q))
        return x, pull(dtype(q))[0]

    def free(M, q):
        return -jnp.linalg.solve(M, q)

    def nearest(M, q):
        return cx.project.ellipsoid(1000 * q, M)

    def step(radius):
        return lambda M, q: cx.trust_region(M, q, radius).x

    for solve, exact in [
        (step(1e6), free),
        (step(np.inf), free),
        (step(100.0),) * 2,
        (nearest,) * 2,
    ]:
        for found, wanted in zip(
            with_gradient(solve, np.float32), with_gradient(exact, np.float64), strict=True
        ):
            assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())
    p = np.float64(nearest(M, q))
    assert_allclose(p @ M @ p, 1, rtol=1e-4)


def test_kl_on_a_shared_support_has_its_gradient():
    slopes = jax.grad(lambda t, s: cx.gaussian_kl(t * np.ones(2), s * ONES, 0, ONES), (0, 1))(
        3.0, 2.0
    )
    assert_allclose(slopes, [3, 0.25])
    assert_allclose(cx.gaussian_kl(0, np.float32(1e-30), 0, 1e10), 20 * np.log(10) - 0.5, rtol=1e-6)
