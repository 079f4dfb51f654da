"""The CVXPY solver on CVXPY's own tests, and layers against CVXPY with Clarabel."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cvxpy.tests import solver_test_helpers as standard
from numpy.testing import assert_allclose

from convexa import Status
from convexa.cvxpy import Solver, layer, maps

FAMILIES = ("LPs", "QPs", "SOCPs", "SDPs", "ECPs", "PCPs", "MixedCPs", "InfeasibleProblems")
CASES = [
    pytest.param(
        getattr(family, name), id=name, marks=[] if name == "test_lp_1" else [pytest.mark.slow]
    )
    for family in (getattr(standard, f"StandardTest{kind}") for kind in FAMILIES)
    for name in vars(family)
    if name.startswith("test_") and not any(part in name for part in ("_mi_", "_attr", "lp_7"))
]


@pytest.mark.parametrize("case", CASES)
def test_standard_case(case):
    """Those left out need integers or the sdpap package, or check how bounds reach the solver."""
    with jax.enable_x64(False):
        case(solver=Solver())


def by_clarabel(problem, parameters, values):
    for parameter, value in zip(parameters, values, strict=True):
        parameter.value = value
    return problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)


def assert_agrees(problem, parameters, variables, values):
    solve = layer(problem, parameters, variables)
    moves = [np.abs(value) ** 1.5 for value in values]
    found, slopes = jax.jvp(
        lambda *values: (lambda s: (s.x, s.value, s.dual))(solve(*values)), values, moves
    )

    def wanted(step):
        value = by_clarabel(
            problem, parameters, [v + step * m for v, m in zip(values, moves, strict=True)]
        )
        x = [each.value.toarray() if each.attributes["diag"] else each.value for each in variables]
        return [*x, value, *(each.dual_value for each in problem.constraints)]

    for ours, slope, *theirs in zip(
        *map(jax.tree.leaves, (found, slopes)), *map(wanted, (0, 1e-3, -1e-3)), strict=True
    ):
        assert np.shape(ours) == np.shape(theirs[0])
        assert_allclose(ours, theirs[0], atol=2e-5)
        assert_allclose(slope, (theirs[1] - theirs[2]) / 2e-3, 1e-2, 5e-3)


@pytest.mark.parametrize("dense", [2**20, 0])
def test_a_matrix_least_squares_layer(dense, monkeypatch):
    monkeypatch.setattr(maps, "_DENSE", dense)
    rng = np.random.default_rng(0)
    X = cp.Variable((3, 2), nonneg=True)
    A = cp.Parameter((5, 3))
    B = cp.Parameter((5, 2))
    penalty = cp.Parameter(nonneg=True)
    cost = cp.sum_squares(A @ X - B) + penalty * cp.sum(X) + 3
    problem = cp.Problem(cp.Minimize(cost), [X <= 0.6, cp.sum(X, axis=0) == 1])
    assert_agrees(
        problem,
        [penalty, B, A],
        [X],
        [np.array(0.3), rng.normal(size=(5, 2)), rng.normal(size=(5, 3))],
    )


@pytest.mark.slow
def test_a_maximisation_over_structured_variables():
    X, D, x = cp.Variable((3, 3), symmetric=True), cp.Variable((3, 3), diag=True), cp.Variable(2)
    S, c = cp.Parameter((3, 3), symmetric=True), cp.Parameter(2)
    gain = -cp.sum_squares(X - S) - cp.sum_squares(D - X) + c @ x + cp.sum(cp.entr(x))
    problem = cp.Problem(cp.Maximize(gain), [X >> 0, cp.norm(x) <= 0.5])
    values = [np.array([[1, 2, 0.3], [2, 0.5, -1], [0.3, -1, 2]]), np.array([1.0, 0.4])]
    assert_agrees(problem, [S, c], [x, D, X], values)


def test_a_float32_batch_with_failures():
    x, y, total = cp.Variable(3), cp.Parameter(3), cp.Parameter(nonneg=True)
    problem = cp.Problem(
        cp.Minimize(cp.sum_squares(x) / 2 - y @ x), [cp.sum(x) == total, cp.abs(x) <= 2]
    )
    solve, point = layer(problem, [y, total], [x]), np.float32([0.5, 0, 1])

    def first(y, total):
        found = solve(y, total)
        return found.x_or(0)[0][0], found

    slopes, found = jax.vmap(jax.grad(first, has_aux=True), (None, 0))(
        point, np.float32([3, 9, -1])
    )
    assert list(found.status) == [Status.SOLVED, Status.INFEASIBLE, Status.INVALID_INPUT]
    assert found.x[0].dtype == jnp.float32
    assert_allclose(slopes, [[2 / 3, -1 / 3, -1 / 3], [0] * 3, [0] * 3], atol=1e-4)
    warm = solve(point, 3, init=jax.tree.map(lambda leaf: leaf[0], found))
    assert_allclose(warm.x[0], point + 0.5, 1e-4)


def test_mistakes_are_named():
    x, whole, a = cp.Variable(2), cp.Variable(integer=True), cp.Parameter(2, name="a")
    plain = cp.Problem(cp.Minimize(cp.sum_squares(x - a)))
    for call, message in [
        (
            lambda: layer(cp.Problem(cp.Minimize(cp.sum_squares(x - cp.exp(a)))), [a], [x]),
            "not DPP",
        ),
        (lambda: layer(cp.Problem(cp.Minimize(whole), [whole >= a]), [a], [whole]), "integer"),
        (lambda: layer(plain, [], [x]), "each of"),
        (lambda: layer(plain, [a], [whole]), "the problem's variables"),
        (lambda: layer(plain, a, [x]), "must be a list"),
        (lambda: layer(plain, [a], [x])(np.ones((4, 2))), "value of a .* jax.vmap"),
        (lambda: layer(plain, [a], [x])(), "takes values for"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
