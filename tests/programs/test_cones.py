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

RNG = np.random.default_rng(0)


def names(solution):
    return [Status(status).name for status in solution.status]


@pytest.mark.parametrize(
    ("mix", "dtype"),
    [("all", np.float64), ("second-order", np.float32), ("semidefinite", np.float32)],
)
def test_random_programs_agree_with_clarabel_in_any_units(mix, dtype):
    for decades in (0, 4):
        tally = random_cones.compare(mix, 120, 1, dtype, decades)
        assert set(tally) == {"agreed SOLVED", "agreed INFEASIBLE", "agreed UNBOUNDED"}


def test_multipliers_and_certificates_meet_their_equations():
    parts = [cones.Nonnegative(2), cones.SecondOrder(3), cones.PSD(2)]
    A, b = RNG.normal(size=(60, 8, 4)), RNG.normal(size=(60, 8))
    q = RNG.normal(size=(60, 4))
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


def test_a_weakly_infeasible_program_is_never_solved():
    """X₁₁ = 0 and X₁₂ = 1, in any basis and with any cost."""
    angles, A = np.linspace(0, 1.5, 8), np.array([[[1, 0], [0, 0]], [[0, 0.5], [0.5, 0]]])
    turns = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]).T
    for dtype in (np.float64, np.float32):
        for cost in (0, 1):
            solve = jax.vmap(lambda C, A: cx.sdp(C, A, [0, 1]), (None, 0))
            turned = turns[:, None] @ A @ turns.mT[:, None]
            assert not solve(dtype(cost * np.eye(2)), dtype(turned)).ok.any()


def test_data_of_mixed_sizes_give_the_answer_or_none():
    def disc(ub, soft):
        rows = {"G": [[1, 0]], "h": [0.28], "soft": soft, "lb": 0, "ub": ub}
        return cx.socp([-3, -4], soc=[(np.eye(2), 0, 0, 1)], **rows)

    def logarithm(t):
        return cx.conic(
            None, [-1], [[-1], [0], [0]], jnp.append(np.float32([0, 1]), t), [cones.Exponential()]
        )

    sizes, ten = np.float32([10, 1e4, 1e6, 1e9]), np.full(4, 10, np.float32)
    for found, wanted in (
        (jax.vmap(disc)(sizes, ten), np.full(4, -4.68)),
        (jax.vmap(disc)(ten, sizes), np.full(4, -4.68)),
        (jax.vmap(logarithm)(sizes), -np.log(sizes)),
    ):
        assert found.ok[0]
        assert set(names(found)) <= {"SOLVED", "NOT_CONVERGED"}
        assert_allclose(found.value[found.ok], wanted[found.ok], rtol=2e-3)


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


def test_a_large_cone_never_has_its_scaling_formed():
    k = 200

    def top(C):
        return cx.sdp(C, np.eye(k)[None], [1]).x[0, 1]

    C = RNG.normal(size=(k, k))
    program = jax.jit(jax.grad(top)).lower(C).compile()
    assert program.memory_analysis().temp_size_in_bytes < 150 * C.nbytes
    wanted = jax.grad(lambda C: jnp.prod(jnp.linalg.eigh(C)[1][:2, 0]))(C)
    assert_allclose(program(C), wanted, atol=1e-8)


def test_a_portfolio_in_other_units_has_the_same_weights():
    F, returns = RNG.normal(size=(5, 5)) / 5, RNG.uniform(size=5)

    def weights(returns, cap):
        return cx.socp(-returns, soc=[(F, 0, 0, cap)], A=np.ones((1, 5)), b=[1], lb=0).x

    both = jax.jit(lambda *data: (weights(*data), jax.jacrev(weights)(*data)))
    (w, slope), (small_w, small_slope) = both(returns, 0.25), both(1e-4 * returns, 0.25)
    assert_allclose(np.linalg.norm(F @ w), 0.25)
    assert w.min() >= 0
    assert np.abs(slope).max() > 0.01
    assert_allclose(small_w, w, atol=1e-10)
    assert_allclose(1e-4 * small_slope, slope, atol=1e-8)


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


def test_smoothing_gives_the_barrier_minimiser():
    c, mu = np.array([3, 4.0]), 0.3
    for found, weight in (
        (cx.socp(c, soc=[(np.eye(2), 0, 0, 1)], lb=-2, smooth=mu), mu / 2),
        (cx.qcqp(None, c, quad=[(2 * np.eye(2), 0, -1)], lb=-2, smooth=mu), mu),
    ):
        x = found.x
        assert_allclose(c + 2 * weight * x / (1 - x @ x) - mu / (x + 2), 0, atol=1e-8)
    assert cx.socp(c, soc=[(np.eye(2), 0, 0, 0)], lb=-2, smooth=mu).status == Status.NOT_CONVERGED


def test_a_budget_returns_the_iterate_and_its_history():
    found = cx.sdp([[2, 1], [1, 5]], [np.eye(2)], [1], max_iter=1, history=2, iterates=True)
    assert found.status == Status.MAX_ITER
    assert_allclose(found.history.x[0], found.x)
    assert_allclose(found.history.value[0], found.value)


def test_minimize_with_constraints_from_any_start():
    def solve(scale, gap, x0):
        def discs(x):
            return [x @ x - 1, scale * ((x[0] - gap) ** 2 + x[1] ** 2 - 1)]

        return cx.minimize(lambda x: (3 * x[0] + 4 * x[1]) / scale, x0, ineq=discs)

    starts = np.array([[0, 0], [30, 40], [-1e3, 5], [1, 1], [np.nan, 0]])
    found = jax.vmap(solve)(np.array([1, 1e8, 1e-8, 1, 1]), np.array([1, 1, 1, 2.5, 1]), starts)
    assert names(found) == ["SOLVED"] * 3 + ["INFEASIBLE", "INVALID_INPUT"]
    assert_allclose(found.x[:3], [[0.4, -0.8]] * 3)
    assert_allclose([part[0] for part in found.dual.ineq], [0, 2.5])


def test_entropy_over_the_simplex_is_a_softmax_in_float32():
    def argmin(scores):
        def f(x):
            return jnp.sum(x * jnp.log(x)) - scores @ x

        return cx.minimize(f, jnp.ones(5, scores.dtype), A=np.ones((1, 5)), b=[1], lb=0).x

    scores = np.float32(2 * RNG.normal(size=(20, 5)))
    found, slope = jax.jit(lambda s: jax.jvp(jax.vmap(argmin), (s,), (s,)))(scores)
    wanted = jax.jvp(jax.nn.softmax, (scores,), (scores,))
    assert_allclose([found, slope], wanted, atol=2e-5)


def test_enclosing_balls_of_awkward_sets():
    line, circle = np.linspace(-1, 1, 500), np.linspace(0, 2 * np.pi, 500)
    cloud = RNG.normal(size=(500, 2))
    sets = [
        np.ones((500, 2)),
        np.outer(line, [3, 4]) + 1e6,
        np.stack([np.cos(circle), np.sin(circle)], 1) * 1e-8,
        cloud,
    ]
    found = jax.vmap(cx.enclosing_ball)(np.array(sets))
    assert_allclose(found.value[:3], [0, 5, 1e-8])
    assert_allclose(found.x[:3], [[1, 1], [1e6, 1e6], [0, 0]], atol=1e-16)
    holders = cloud[found.dual[3] > 0]
    assert np.linalg.norm(cloud - found.x[3], axis=1).max() <= found.value[3] * (1 + 1e-12)
    assert_allclose(np.linalg.norm(holders - found.x[3], axis=1), found.value[3])
    assert_allclose(found.dual[3] @ np.column_stack([cloud, np.ones(500)]), [*found.x[3], 1])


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
        (lambda: cx.minimize(jnp.sum, [1, 2], A=[[1, 1]]), "b is missing"),
        (lambda: cx.enclosing_ball([1, 2]), "points must be a matrix"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
