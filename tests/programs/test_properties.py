"""Seeded random programs, against their known answers and against other solvers."""

import jax
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import convexa as cx
from benchmarks.checks import clarabel_solution, solve
from benchmarks.problems import dense_batch, hard_case, rescale
from benchmarks.reliability import faults

SIZE = N, EQ, INEQ = 6, 2, 10
generators = st.integers(0, 2**32).map(np.random.default_rng)
qp_and_lp = pytest.mark.parametrize("linear", [False, True])


def unique(rng, linear):
    """A program with one solution and, almost surely, one set of multipliers."""
    program = {name: value[0] for name, value in dense_batch(rng, 1, SIZE).items()}
    program |= {"lb": np.full(N, -6.0), "ub": np.full(N, 6.0)}
    return {name: value for name, value in program.items() if not (linear and name == "P")}


@pytest.mark.parametrize(
    ("size", "linear", "soft"),
    [((5, 2, 9), False, True), ((14, 5, 6), True, False), ((20, 3, 90), False, False)],
)
def test_hard_programs_get_the_right_status_and_value(size, linear, soft):
    rng = np.random.default_rng(0)
    cases = [hard_case(rng, size, linear, soft) for _ in range(301)]
    assert {case.status for case in cases} == {"SOLVED", "INFEASIBLE", "UNBOUNDED"}
    assert list(faults(cases)) == []


@qp_and_lp
@given(generators)
def test_kkt_conditions_or_a_certificate(linear, rng):
    case = hard_case(rng, SIZE, linear, decades=0)
    data, solution = case.program, jax.device_get(solve(case.program))
    P, q, A, G = data.get("P", np.zeros((N, N))), data["q"], data["A"], data["G"]
    assert cx.Status(solution.status).name == case.status
    x, sides = solution.x, np.concatenate([data["h"], -data["lb"], data["ub"]])
    rows, live = np.vstack([G, -np.eye(N), np.eye(N)]), np.isfinite(sides)
    if case.status == "UNBOUNDED":
        ray = solution.certificate.ray
        assert_allclose(np.vstack([P, A]) @ ray, 0, atol=1e-8)
        assert np.max(rows[live] @ ray, initial=0) < 1e-8 < -q @ ray
        return
    eq, *signed = solution.dual if case.status == "SOLVED" else solution.certificate[:4]
    y = np.concatenate(signed)
    assert y.min() >= 0
    assert not y[~live].any()
    if case.status == "INFEASIBLE":
        assert_allclose(eq @ A + y @ rows, 0, atol=1e-10)
        assert eq @ data["b"] + y[live] @ sides[live] < -1e-7
        return
    slack = (sides - rows @ x)[live]
    assert_allclose(P @ x + q + eq @ A + y @ rows, 0, atol=1e-8)
    assert_allclose(A @ x, data["b"], atol=1e-9)
    assert np.min(slack, initial=0) > -1e-9
    assert_allclose(y[live] * slack, 0, atol=1e-8)


@given(generators)
def test_qp_agrees_with_clarabel(rng):
    program = unique(rng, linear=False)
    solution, reference = solve(program), clarabel_solution(program)
    assert_allclose(solution.value, reference.obj_val, atol=1e-8)
    assert_allclose(solution.x, reference.x, atol=1e-5)
    assert_allclose(np.concatenate(solution.dual), reference.z, atol=1e-5)


@given(generators)
def test_lp_agrees_with_highs(rng):
    data = unique(rng, linear=True)
    solution = solve(data)
    reference = scipy.optimize.linprog(
        data["q"], data["G"], data["h"], data["A"], data["b"], (-6, 6), method="highs"
    )
    assert_allclose(solution.x, reference.x, atol=1e-8)
    assert_allclose(solution.dual.ineq, -reference.ineqlin.marginals, atol=1e-8)


@qp_and_lp
@given(generators)
def test_units_and_order_do_not_matter(linear, rng):
    program = unique(rng, linear)
    cost, eq, ineq, column = (10.0 ** rng.uniform(-8, 8, shape) for shape in ((), EQ, INEQ, N))
    other = rescale(program, cost, eq, ineq, column)
    rows, columns = rng.permutation(INEQ), rng.permutation(N)
    other |= {"G": other["G"][rows], "h": other["h"][rows]} | (
        {} if linear else {"P": other["P"][columns]}
    )
    other = {name: v if name in "bh" else v[..., columns] for name, v in other.items()}
    solution, moved = solve(program), solve(other)
    assert_allclose(moved.x * column[columns], solution.x[columns], atol=1e-8, equal_nan=False)
    assert_allclose(moved.dual.ineq * ineq[rows] / cost, solution.dual.ineq[rows], atol=1e-7)


@pytest.mark.parametrize("shared", [False, True])
def test_a_batch_of_float32_problems_in_several_chunks(shared):
    batch = dense_batch(np.random.default_rng(1), 601, (20, 4, 40), shared)
    axes = {name: None if shared and name.isupper() else 0 for name in batch}
    solutions = jax.vmap(solve, [axes])(jax.tree.map(np.float32, batch))
    assert solutions.ok.all()
    for i in (0, 200, 201, 400, 600):
        one = {name: value if axes[name] is None else value[i] for name, value in batch.items()}
        assert_allclose(solutions.x[i], clarabel_solution(one).x, atol=1e-3)


def test_degenerate_derivatives_are_those_of_the_pseudo_inverse():
    rng = np.random.default_rng(2)
    cases = [hard_case(rng, SIZE, linear=False, decades=0) for _ in range(80)]
    jacobian = jax.jit(jax.jacfwd(lambda q, data: (solve(data | {"q": q}).x,) * 2, has_aux=True))
    for data in (case.program for case in cases if case.status == "SOLVED"):
        found, x = jacobian(data["q"], data)
        rows = np.vstack([data["A"], data["G"], -np.eye(N), np.eye(N)])
        sides = np.concatenate([data["b"], data["h"], -data["lb"], data["ub"]])
        rows = rows[abs(rows @ x - sides) < 1e-11]
        kkt = np.block([[data["P"], rows.T], [rows, np.zeros((len(rows), len(rows)))]])
        assert_allclose(found, -np.linalg.pinv(kkt, 1e-12)[:N, :N], atol=1e-7, rtol=1e-6)
