"""Warm starts, budgets, history, progress, soft rows and smoothing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import convexa as cx
from benchmarks.checks import clarabel_solution, objective, solve
from benchmarks.problems import dense_batch

PROGRAM = {name: v[0] for name, v in dense_batch(np.random.default_rng(0), 1, (8, 2, 16)).items()}
X = np.array(clarabel_solution(PROGRAM).x)
each_engine = pytest.mark.parametrize("method", ["auto", "interior_point"])


@each_engine
def test_a_warm_start_saves_steps_and_a_bad_one_only_costs_them(method):
    def run(init):
        return solve(PROGRAM, init=init, method=method, history=40, iterates=True)

    blank = np.zeros(8)
    nowhere = cx.Solution(
        blank, 0, cx.Dual(np.zeros(2), np.zeros(16), blank, blank), 0, 0, 0, blank
    )
    cold = run(nowhere)
    assert run(cold).iterations == 0 < cold.iterations
    for fill in (np.nan, 1e30, 1.0, -1.0):
        dual = cx.Dual(*(np.full_like(part, fill) for part in cold.dual))
        assert_allclose(run(dataclasses.replace(cold, x=blank + fill, dual=dual)).x, X, atol=1e-7)

    steps, history = int(cold.iterations), cold.history
    assert np.isfinite(history.residual[:steps]).all()
    assert np.isnan(history.value[steps:]).all()
    assert_allclose(history.x[steps - 1], X, atol=1e-4)
    assert_allclose(history.value[1], objective(PROGRAM, history.x[1]))


def test_x_alone_is_a_warm_start():
    solution = solve(PROGRAM, init=X.tolist())
    assert solution.iterations == 0
    assert_allclose(solution.x, X, atol=1e-7)


@each_engine
def test_a_budget_returns_the_iterate_with_a_derivative(method):
    def run(q, max_iter, tol):
        solution = solve(PROGRAM | {"q": q}, max_iter=max_iter, tol=tol, method=method)
        return solution.x.sum(), solution

    sweep = jax.jit(jax.vmap(jax.grad(run, has_aux=True), (None, 0, 0)))
    slopes, runs = sweep(PROGRAM["q"], jnp.array([0, 1, 500, 500]), jnp.array([1e-8] * 3 + [-1]))
    assert [cx.Status(code).name for code in runs.status.tolist()] == [
        "MAX_ITER",
        "MAX_ITER",
        "SOLVED",
        "INVALID_INPUT",
    ]
    assert runs.iterations[:2].tolist() == [0, 1]
    assert (runs.residual[:2] > 1e-8).all()
    assert_allclose(runs.x[:3], runs.last[:3], equal_nan=False)
    assert np.isfinite(slopes).all()
    assert slopes[1].any()


def test_progress_shows_a_bar_for_a_batch(capfd):
    batch = jax.vmap(lambda q: solve(PROGRAM | {"q": q}, progress=True))(
        np.stack([PROGRAM["q"]] * 2)
    )
    assert_allclose(batch.x[1], X, atol=1e-7)
    jax.effects_barrier()
    assert f"qp: {batch.iterations.sum()}it" in capfd.readouterr().err


def test_soft_rows_are_a_program_with_slack_variables():
    prices = np.tile([0.0, 0.05, 1, np.inf], 4)
    data = PROGRAM | {"h": PROGRAM["h"] - np.where(np.isinf(prices), 0, 3)}
    slack = np.eye(16)[:, np.isfinite(prices)]
    lifted = data | {
        "P": np.pad(data["P"], (0, 12)),
        "q": np.append(data["q"], prices[np.isfinite(prices)]),
        "A": np.pad(data["A"], ((0, 0), (0, 12))),
        "G": np.hstack([data["G"], -slack]),
        "lb": np.repeat([-np.inf, 0], [8, 12]),
    }
    solution, reference = solve(data, soft=prices), clarabel_solution(lifted)
    assert_allclose(solution.x, reference.x[:8], atol=1e-6)
    assert_allclose(solution.value, reference.obj_val)
    assert (solution.dual.ineq == prices).sum() > 4
    for bad in (-1.0, np.nan):
        assert solve(data, soft=np.append(prices[1:], bad)).status == cx.Status.INVALID_INPUT


def test_smoothing_finds_the_central_path():
    # A repeated equality and a fixed variable leave an interior; x₁ ≤ 0 ≤ x₁ does not.
    A, G = np.ones((2, 4)), np.array([[1.0, 0, 0, 0]])
    c, lb, ub = np.array([1.0, 2, 4, 1]), np.array([0, 0, 0, 0.5]), np.array([np.inf, 9, 9, 0.5])
    mus = np.array([1e-9, 1e-3, 1, 1e4, 0, -1, 1, 1])
    sides = np.array([5, 5, 5, 5, 5, 5, 0, -1.0])

    def run(c, mu, h):
        solution = cx.lp(c, A=A, b=[2, 2], G=G, h=[h], lb=lb, ub=ub, smooth=mu)
        return solution.x_or(0), solution

    jacobians, runs = jax.jit(jax.vmap(jax.jacrev(run, has_aux=True), (None, 0, 0)))(c, mus, sides)
    failures = ["INVALID_INPUT", "NOT_CONVERGED", "INFEASIBLE"]
    assert [cx.Status(code).name for code in runs.status.tolist()] == ["SOLVED"] * 5 + failures
    assert_allclose(runs.x[4], [1.5, 0, 0, 0.5], atol=1e-14)
    assert_allclose(jacobians[4:], 0, atol=1e-14)
    for i, mu in enumerate(mus[:4]):
        x, (eq, ineq, below, above) = jax.tree.map(lambda leaf, i=i: leaf[i], (runs.x, runs.dual))
        assert_allclose(
            [*(x * below)[:3], *(5 - x[0]) * ineq, *((9 - x) * above)[1:3]], mu, rtol=1e-7
        )
        assert_allclose(c + eq @ A + ineq @ G - below + above, 0, atol=1e-8 * max(mu, 1))
        give = 1 / (mu / x[:3] ** 2 + mu / (np.array([5, 9, 9]) - x[:3]) ** 2)
        if mu > 1e-6:
            assert_allclose(
                jacobians[i][:3, :3], np.outer(give, give) / give.sum() - np.diag(give), rtol=1e-6
            )
