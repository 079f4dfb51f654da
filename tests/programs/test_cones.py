"""Cone programs, against Clarabel, closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose

import convexa as cx
from benchmarks import random_cones
from convexa import Status, cones


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def names(solution):
    return [Status(status).name for status in solution.status]


@pytest.mark.parametrize(
    ("mix", "dtype"),
    [("all", np.float64), ("second-order", np.float32), ("semidefinite", np.float32)],
)
@pytest.mark.slow
def test_random_programs_agree_with_clarabel_in_any_units(mix, dtype):
    for decades in (0, 4):
        tally = random_cones.compare(mix, 120, 1, dtype, decades)
        assert set(tally) == {"agreed SOLVED", "agreed INFEASIBLE", "agreed UNBOUNDED"}


def test_multipliers_and_certificates_meet_their_equations(rng):
    parts = [cones.Nonnegative(2), cones.SecondOrder(3), cones.PSD(2)]
    A, b = rng.normal(size=(60, 8, 4)), rng.normal(size=(60, 8))
    q = rng.normal(size=(60, 4))
    found = jax.vmap(lambda *data: cx.conic(None, *data, parts))(q, A, b)
    assert set(names(found)) == {"SOLVED", "INFEASIBLE", "UNBOUNDED"}

    def margin(v):
        least = np.linalg.eigvalsh([[v[5], v[6] / 2**0.5], [v[6] / 2**0.5, v[7]]])[0]
        return min(*v[:2], v[2] - np.linalg.norm(v[3:5]), least)

    for i, name in enumerate(names(found)):
        z, (weights, ray) = found.dual[i], (part[i] for part in found.certificate)
        if name == "SOLVED":
            s = b[i] - A[i] @ found.x[i]
            assert_allclose([*(q[i] + z @ A[i]), s @ z], 0, atol=1e-7)
            assert min(margin(s), margin(z)) > -1e-7
        elif name == "INFEASIBLE":
            assert_allclose(weights @ A[i], 0, atol=1e-7)
            assert b[i] @ weights < -1e-5 < -1e-12 < margin(weights)
        else:
            assert q[i] @ ray < -1e-5 < -1e-7 < margin(-A[i] @ ray)


@pytest.mark.slow
def test_a_weakly_infeasible_program_is_never_solved():
    """X₁₁ = 0 and X₁₂ = 1, in any basis and with any cost."""
    angles, A = np.linspace(0, 1.5, 8), np.array([[[1, 0], [0, 0]], [[0, 0.5], [0.5, 0]]])
    turns = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]).T
    for dtype in (np.float64, np.float32):
        for cost in (0, 1):
            solve = jax.vmap(lambda C, A: cx.sdp(C, A, [0, 1]), (None, 0))
            turned = turns[:, None] @ A @ turns.mT[:, None]
            assert not solve(dtype(cost * np.eye(2)), dtype(turned)).ok.any()


def assert_solves(solve, sizes, wanted, slopes):
    """x[0] and its derivative in the size, in both precisions."""
    for dtype, rtol in ((np.float32, 3e-4), (np.float64, 1e-6)):
        first = jax.value_and_grad(lambda size: solve(size).x[0])
        found, slope = jax.vmap(first)(dtype(sizes))
        assert_allclose(found, wanted, rtol)
        assert_allclose(slope, slopes, 10 * rtol, atol=1e-7 * (not np.any(slopes)))


def one_cone(cone, cost, place, b):
    b = jnp.stack([jnp.asarray(entry, jnp.result_type(*b)) for entry in b])
    return cx.conic(None, [cost], -np.eye(3, dtype=b.dtype)[:, [place]], b, [cone])


@pytest.mark.slow
def test_exponential_cones_with_rows_of_any_size():
    t, cone = np.array([1e-12, 1e-6, 1e-3, 10, 1e4, 1e6, 1e12]), cones.Exponential()
    assert_solves(lambda t: one_cone(cone, -1, 0, (0, 1, t)), t, np.log(t), 1 / t)
    assert_solves(lambda s: one_cone(cone, 1, 2, (s, 1, 0)), np.log(t), t, t)


@pytest.mark.slow
def test_power_cones_with_rows_of_any_size():
    t = np.array([1e-4, 0.03, 1, 100, 1e4])
    assert_solves(lambda t: one_cone(cones.Power(0.25), 1, 0, (0, 1, t)), t, t**4, 4 * t**3)


@pytest.mark.slow
def test_a_power_cone_with_a_tiny_solution():
    def cube(x):
        A, b = [[0, -1], [-1, 0], [0, 0], [0, -1]], jnp.stack([-x, 0, 1, 0])
        return cx.conic(None, [1, 0], A, b, [cones.Nonnegative(1), cones.Power(1 / 3)])

    x = np.array([1e-5, 1e-3, 1])
    assert_solves(cube, x, x**3, 3 * x**2)
    assert_allclose(cube(np.float64(1e-10)).x[0], 1e-30, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_a_nearly_flat_quadratic_constraint(dtype):
    def solve(bend):
        P = jnp.diag(jnp.stack([1, bend]))
        return cx.qcqp([[1, 0], [0, 1]], [-2, -1], quad=[(P, [1, 1], -1)]).x

    x = scipy.optimize.brentq(lambda x: x - 2 + (x * x / 2 + x) * (x + 1), 0, 1)
    found = jax.vmap(solve)(dtype([0, 1e-30, 1e-20, 1e-12, 1e-7]))
    assert_allclose(found, [[x, 1 - x - x * x / 2]] * 5, atol=1e-4)


@pytest.mark.slow
def test_paraboloids_and_discs_far_from_the_origin():
    def epigraph(a):
        return cx.qcqp(None, jnp.stack([-a, 0 * a + 1]), quad=[([[1, 0], [0, 0]], [0, -1], 0)])

    a = np.array([1e-4, 0.01, 1, 100, 300, 1e4])
    assert_solves(epigraph, a, a, 1)

    def disc(c):
        return cx.qcqp(None, [3, 4], quad=[([[1, 0], [0, 1]], jnp.stack([-c, 0]), (c * c - 1) / 2)])

    c = np.array([1, 30, 300])
    assert_solves(disc, c, c - 0.6, 1)


@pytest.mark.parametrize("far", ["ub", "soft", "h", "e"])
@pytest.mark.slow
def test_far_limits_and_high_prices_change_nothing(far):
    def disc(size):
        limits = {"ub": 10, "soft": 10, "h": 10, "e": 10} | {far: size}
        rows = {"G": [[0, 1], [1, 0]], "h": [0.28, limits["h"]], "soft": limits["soft"]}
        soc = [([[1, 0], [0, 1]], 0, 0, radius) for radius in (1, limits["e"])]
        return cx.socp([-3, -4], soc=soc, lb=0, ub=limits["ub"], **rows)

    assert_solves(disc, [10, 1e3, 1e4, 1e6, 1e9, 1e12, np.inf], 0.96, 0)


@pytest.mark.slow
def test_a_badly_scaled_diagonal():
    """A rank-one cost makes X = ±√d·√dᵀ."""

    def solve(spread):
        d, signs = spread ** jnp.linspace(-1, 1, 4, dtype=spread.dtype), np.float32([1, -1, 1, 1])
        A = np.float32([np.diag(row) for row in np.eye(4)])
        found = cx.sdp(-np.outer(signs, signs), A, d)
        return found.x / jnp.sqrt(jnp.outer(d, d)) * np.outer(signs, signs)

    for dtype in (np.float32, np.float64):
        assert_allclose(jax.vmap(solve)(dtype([1, 100, 1e4])), 1, rtol=1e-3)


def test_sdp_statuses_blocks_and_warm_starts():
    def solve(C, trace, init=None):
        A = [[scipy.sparse.eye_array(2), [1, 0], np.zeros((2, 2))]]
        return cx.sdp([C, np.array([3, 1.0]), np.eye(2) * C[0, 0]], A, [trace], init=init)

    found = solve(np.array([[2, 1], [1, 2.0]]), 4)
    assert_allclose(found.x[0], [[2, -2], [-2, 2]])
    assert_allclose([*found.x[1], *found.x[2].ravel(), found.value], [0] * 6 + [4], atol=1e-10)
    assert_allclose([*found.dual.eq, *found.dual.psd[1]], [-1, 2, 1])
    warm = solve(np.array([[2, 1.01], [1.01, 2]]), 4, found)
    assert warm.iterations == 0
    assert_allclose(warm.value, 3.96)
    infeasible, unbounded = solve(np.eye(2), -1), solve(-np.eye(2), 1)
    assert (infeasible.status, unbounded.status) == (Status.INFEASIBLE, Status.UNBOUNDED)
    assert infeasible.certificate.eq[0] > 0
    assert np.trace(unbounded.certificate.ray[2]) > 0.5


def test_a_large_cone_never_has_its_scaling_formed(rng):
    k = 200

    def top(C):
        return cx.sdp(C, np.eye(k)[None], [1]).x[0, 1]

    C = rng.normal(size=(k, k))
    program = jax.jit(jax.grad(top)).lower(C).compile()
    assert program.memory_analysis().temp_size_in_bytes < 150 * C.nbytes
    wanted = jax.grad(lambda C: jnp.prod(jnp.linalg.eigh(C)[1][:2, 0]))(C)
    assert_allclose(program(C), wanted, atol=1e-8)


@pytest.mark.slow
def test_a_portfolio_in_other_units_has_the_same_weights(rng):
    F, returns = rng.normal(size=(5, 5)) / 5, rng.uniform(size=5)

    def weights(returns, cap):
        return cx.socp(-returns, soc=[(F, 0, 0, cap)], A=np.ones((1, 5)), b=[1], lb=0).x

    both = jax.jit(lambda *data: (weights(*data), jax.jacrev(weights)(*data)))
    (w, slope), (small_w, small_slope) = both(returns, 0.25), both(1e-4 * returns, 0.25)
    assert_allclose(np.linalg.norm(F @ w), 0.25)
    assert w.min() >= 0
    assert np.abs(slope).max() > 0.01
    assert_allclose(small_w, w, atol=1e-10)
    assert_allclose(1e-4 * small_slope, slope, atol=1e-8)


@pytest.mark.slow
def test_socp_entries_keep_their_own_multipliers():
    """Three discs, of which only the second binds, twice over, and one idle interval."""
    centres = np.array([[0, 0], [1, 0], [1, 0]])

    def solve(c, init=None):
        discs = (np.tile(np.eye(2), (3, 1, 1)), -centres, 0, [5, 1, 1])
        return cx.socp(c, soc=[([[1, 0]], 0, 0, 9), discs], G=[[0, -1]], h=[0], soft=1, init=init)

    found = solve([3, 5])
    assert_allclose([*found.x, found.value, *found.dual.ineq], [0.4, -0.8, -2, 1])
    assert_allclose(found.dual.soc[0], 0, atol=1e-10)
    assert_allclose(found.dual.soc[1][1:].sum(axis=0), [5, 3, 4])
    assert solve([3, 5.01], found).iterations == 0
    slope = jax.jacrev(lambda c: solve(c).x)(np.array([3, 5.0]))
    assert_allclose(slope, (np.outer([3, 4], [3, 4]) / 25 - np.eye(2)) / 5, atol=1e-7)


def test_a_solution_that_is_not_unique_has_the_least_derivative():
    def argmin(c):
        return cx.socp(c, soc=[(np.eye(3)[:2], 0, 0, 1)], lb=-2, ub=2).x

    wanted = np.pad((np.outer([3, 4], [3, 4]) / 25 - np.eye(2)) / 5, (0, 1))
    assert_allclose(jax.jacfwd(argmin)(np.array([3, 4, 0.0])), wanted, atol=1e-6)


@pytest.mark.slow
def test_qcqp_with_singular_and_indefinite_matrices():
    def solve(P, r, init=None):
        return cx.qcqp(None, [-2, 1], quad=[(P, [0, -1], r)], ub=[9, 9], init=init)

    matrices = np.array(
        [np.diag([1.0, 0]), np.diag([1, -1]), np.diag([1, 0]), np.diag([np.nan, 0])]
    )
    found = jax.vmap(solve)(matrices, np.array([0.0, 0, 10, 0]))
    assert names(found) == ["SOLVED", "NOT_CONVEX", "INFEASIBLE", "INVALID_INPUT"]
    assert_allclose([*found.x[0], found.dual.quad[0][0]], [2, 2, 1])
    assert found.certificate.quad[0][2] > 0
    assert solve(matrices[0], 0.01, jax.tree.map(lambda leaf: leaf[0], found)).iterations == 0
    # Along the direction that P does not see, y = x²/2 + εy²/2 and x = 2(1 − εy).
    assert_allclose(jax.jacrev(lambda P: solve(P, 0).x)(matrices[0])[:, 1, 1], [-4, -6])


@pytest.mark.slow
def test_smoothing_gives_the_barrier_minimiser():
    c, mu = np.array([3, 4.0]), 0.3
    for found, weight in (
        (cx.socp(c, soc=[(np.eye(2), 0, 0, 1)], lb=-2, smooth=mu), mu / 2),
        (cx.qcqp(None, c, quad=[(2 * np.eye(2), 0, -1)], lb=-2, smooth=mu), mu),
    ):
        x = found.x
        assert_allclose(c + 2 * weight * x / (1 - x @ x) - mu / (x + 2), 0, atol=1e-8)
    assert cx.socp(c, soc=[(np.eye(2), 0, 0, 0)], lb=-2, smooth=mu).status == Status.NOT_CONVERGED


@pytest.mark.slow
def test_light_smoothing_in_float32():
    def argmin(c, mu):
        return cx.socp(c, soc=[([[1, 0], [0, 1]], 0, 0, 1)], smooth=mu).x

    def exact(c, mu):
        return -c / (mu / 2 + jnp.sqrt(mu**2 / 4 + c @ c))

    c, mus = np.float32([3, 4]), np.float32([1, 1e-2, 1e-3, 2e-4])
    for transform, atol in ((lambda f: f, 1e-5), (jax.jacfwd, 1e-3)):
        found, wanted = (jax.vmap(transform(f), (None, 0))(c, mus) for f in (argmin, exact))
        assert_allclose(found, wanted, atol=atol)


@pytest.mark.slow
def test_a_budget_returns_the_iterate_and_its_history():
    found = cx.sdp([[2, 1], [1, 5]], [np.eye(2)], [1], max_iter=1, history=2, iterates=True)
    assert found.status == Status.MAX_ITER
    assert_allclose(found.history.x[0], found.x)
    assert_allclose(found.history.value[0], found.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cx.conic(None, [1], [[1]], [1], [cones.PSD(2)]), "cones have 3 rows"),
        (lambda: cx.conic(None, [1], [[1]], [1], ["zero"]), "must hold cones"),
        (lambda: cx.conic(None, [1], [[1]] * 3, [1] * 3, [cones.Power(1)]), "0 < alpha < 1"),
        (lambda: cx.socp([1], soc=(np.eye(1), 0, 0, 1)), "list of tuples"),
        (lambda: cx.socp([1, 2], soc=[(np.eye(2), [1, 2, 3], 0, 1)]), r"g in soc\[0\]"),
        (lambda: cx.qcqp(None, [1, 2], quad=[(np.eye(3), 0, -1)]), r"P in quad\[0\]"),
        (lambda: cx.sdp(np.eye(2), np.ones((2, 2, 2)), [1]), "A must have shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
