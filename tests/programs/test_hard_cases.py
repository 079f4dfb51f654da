"""Small programs on which other solvers go wrong.

Each new shape costs a compile, so most are padded with empty rows to one shape.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import convexa as cx

inf, nan = np.inf, np.nan
QP0 = {"P": np.eye(2), "q": [-2, -1.5], "G": [[1, 1], [-1, 0], [0, -1]], "h": [1, 0, 0]}


def padded(P, q, A=(), b=(), G=(), h=(), lb=-inf, ub=inf, dtype=np.float64):
    def rows(matrix, count):
        return np.vstack([np.reshape(matrix, (-1, 2)), np.zeros((count - len(matrix), 2))])

    data = {"P": P, "q": q, "A": rows(A, 2), "b": np.append(b, [0] * (2 - len(b)))}
    data |= {"G": rows(G, 3), "h": np.append(h, [inf] * (3 - len(h)))}
    data |= {"lb": np.broadcast_to(lb, 2), "ub": np.broadcast_to(ub, 2)}
    return {name: np.asarray(value, dtype) for name, value in data.items()}


def solve(**data):
    return cx.qp(**padded(**data))


@jax.jit
def slopes(data):
    """The gradient of x₁."""
    return jax.grad(lambda data: cx.qp(**data).x_or(0)[0])(data)


def assert_proves_infeasible(data, certificate):
    eq, ineq, lb, ub, _ = map(np.asarray, certificate)
    assert_allclose(eq @ data["A"] + ineq @ data["G"] - lb + ub, 0, atol=1e-10)
    assert min(ineq.min(), lb.min(), ub.min()) >= 0
    sides = zip((eq, ineq, -lb, ub), (data[name] for name in ("b", "h", "lb", "ub")), strict=True)
    assert sum(y[y != 0] @ side[y != 0] for y, side in sides) < 0


def test_solution_multipliers_and_derivatives():
    solution, slope = solve(**QP0), slopes(padded(**QP0))
    assert solution.status == cx.Status.SOLVED
    assert_allclose(solution.x, [0.75, 0.25])
    assert_allclose(solution.value, -1.5625)
    assert_allclose(solution.dual.ineq, [1.25, 0, 0])
    assert_allclose(slope["q"], [-0.5, 0.5])
    assert_allclose(slope["h"], [0.5, 0, 0])
    assert_allclose(slope["G"], [[-1, 0.5], [0, 0], [0, 0]])


@pytest.mark.parametrize("name", ["P", "q", "A", "b", "G", "h", "lb", "ub"])
def test_nan_anywhere_is_invalid_input(name):
    data = padded(**QP0)
    data[name] = data[name].copy()
    data[name].flat[-1] = nan
    solution = cx.qp(**data)
    assert solution.status == cx.Status.INVALID_INPUT
    assert np.isnan(solution.x).all()
    assert np.isfinite(solution.last).all()
    assert solution.iterations <= 2
    assert not any(np.any(slope) for slope in slopes(data).values())


@pytest.mark.parametrize(
    "change",
    [
        {"q": [inf, 0]},
        {"P": np.diag([inf, 1])},
        {"A": [[1, 0]], "b": [inf]},
        {"G": [[inf, 0]], "h": [1]},
    ],
)
def test_meaningless_infinity_is_invalid_input(change):
    assert solve(**QP0 | change).status == cx.Status.INVALID_INPUT


@pytest.mark.parametrize(
    "data",
    [
        {"lb": 0, "G": [[1, 1]], "h": [-1e-4]},
        {"A": [[1, 1], [1, 1]], "b": [1, 2]},
        {"lb": [1, 0], "ub": [0, 1]},
        {"G": [[0, 0]], "h": [-1e-8]},
        {"A": [[0, 0]], "b": [1]},
        {"P": np.zeros((2, 2)), "q": [0, -1], "G": [[1, 0], [-1, 0]], "h": [0, -1]},
    ],
)
def test_infeasible_programs_come_with_a_proof(data):
    data = padded(**{"P": np.eye(2), "q": [0, 0]} | data)
    solution = cx.qp(**data)
    assert solution.status == cx.Status.INFEASIBLE
    assert np.isnan([solution.value, *solution.x, *solution.dual.ineq]).all()
    assert_proves_infeasible(data, solution.certificate)


@pytest.mark.parametrize("change", [{"h": [1, -inf, 0]}, {"lb": [0, inf]}, {"ub": -inf}])
def test_the_opposite_infinity_is_infeasible(change):
    assert solve(**QP0 | change).status == cx.Status.INFEASIBLE


@pytest.mark.parametrize("bounds", [{"lb": 0, "ub": [1, inf]}, {}])
def test_unbounded_programs_come_with_a_ray(bounds):
    solution = solve(P=np.diag([1, 0]), q=[0, -1], **bounds)
    assert solution.status == cx.Status.UNBOUNDED
    assert_allclose(solution.certificate.ray, [0, 1], atol=1e-12)


@pytest.mark.parametrize(
    "P", [np.diag([1, -1]), np.diag([1e8, -1e-6]), [[0, 1], [1, 0]], -np.eye(2)]
)
def test_a_saddle_is_not_a_solution(P):
    assert solve(P=P, q=[0, 0], lb=-1, ub=1).status == cx.Status.NOT_CONVEX


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("s", [1e-8, 1, 1e8])
@pytest.mark.parametrize("what", ["objective", "row", "column", "sides"])
def test_units_do_not_matter(what, s, dtype):
    P, q, G, h = (np.array(QP0[name], float) for name in "PqGh")
    row, column = np.array([s, 1, 1]), np.array([s, 1])
    change, x_units, q_units = {
        "objective": ({"P": s * P, "q": s * q}, 1, s),
        "row": ({"G": row[:, None] * G, "h": row * h}, 1, 1),
        "column": (
            {"P": np.diag(column**2), "q": column * q, "G": G * column},
            1 / column,
            column * s,
        ),
        "sides": ({"q": s * q, "h": s * h}, s, 1),
    }[what]
    data = padded(**QP0 | change, dtype=dtype)
    solution, rtol = cx.qp(**data), 100 * np.finfo(dtype).eps
    assert solution.x.dtype == dtype
    assert_allclose(solution.x / x_units, [0.75, 0.25], rtol=rtol)
    assert_allclose(slopes(data)["q"] * q_units, [-0.5, 0.5], rtol=rtol)


def test_a_far_solution_in_float32():
    solution = solve(P=np.eye(2), q=[0, 0], G=[[-1, -1]], h=[-2e6], dtype=np.float32)
    assert_allclose(solution.x, [1e6, 1e6], rtol=1e-6)


@pytest.mark.parametrize("s", [1e-8, 1, 1e8])
@pytest.mark.parametrize("P", [[[4, 1], [1, 3]], [[1, 1], [1, 1]], [[0, 0], [0, 0]]])
def test_a_solution_at_zero(P, s):
    solution = solve(P=P, q=[0.7 * s, 0.9 * s], G=[[-0.3, -0.1], [-0.2, -0.7]], h=[0, 0])
    assert solution.status == cx.Status.SOLVED
    assert not solution.x.any()


def test_an_optimum_where_every_term_vanishes():
    solution = solve(P=np.diag([1, 0]), q=[0, 0], A=[[0.3, 0.7]], b=[0.1], G=[[0.2, -1]], h=[1])
    assert_allclose(solution.x, [0, 1 / 7], atol=1e-14)


def test_a_stiff_variable_apart_from_the_rest():
    data = {"A": [[3, 0]], "b": [0], "G": [[1, 0], [3, 0]], "h": [0, 2]}
    assert_allclose(solve(P=np.diag([0, 4e13]), q=[-8, 0], **data).x, [0, 0])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_singular_matrix_that_rounding_makes_definite_stays_unbounded(dtype):
    for slope in np.linspace(0.1, 0.9, 17):
        root = np.array([1, slope]) / 3
        solution = solve(P=np.outer(root, root), q=[0, -1], dtype=dtype)
        assert solution.status == cx.Status.UNBOUNDED


@pytest.mark.parametrize("far", [inf, 1e12, 1e30])
def test_far_rows_change_nothing(far):
    data = padded(**QP0 | {"h": [1, far, far]})
    assert_allclose(cx.qp(**data).x, [0.75, 0.25])
    assert_allclose(slopes(data)["h"], [0.5, 0, 0])
    singular = solve(**QP0 | {"P": np.diag([1, 0]), "h": [1, far, far]})
    assert_allclose(singular.x, [0.5, 0.5])


def test_blocks_with_no_rows():
    empty = {"A": np.zeros((0, 2)), "b": [], "G": np.zeros((0, 2)), "h": []}
    assert_allclose(cx.qp(**QP0 | empty).x, [2, 1.5])
    jacobian = jax.jacrev(lambda q: cx.qp(**QP0 | empty | {"q": q}).x)(jnp.ones(2))
    assert_allclose(jacobian, -np.eye(2))


def test_dependent_equalities_have_the_minimum_norm_derivative():
    data = padded(P=QP0["P"], q=QP0["q"], A=[[1, 1], [2, 2]], b=[1, 2])
    assert_allclose(cx.qp(**data).x, [0.75, 0.25])
    assert_allclose(slopes(data)["q"], [-0.5, 0.5])
    assert_allclose(slopes(data)["b"], np.linalg.pinv(data["A"])[0])


def test_a_free_direction_has_the_minimum_norm_derivative():
    P = np.array([[1.0, 2], [2, 4]])
    assert_allclose(slopes(padded(P=P, q=[-1, -2]))["q"], -np.linalg.pinv(P)[0])


@pytest.mark.parametrize("P", [np.eye(2), np.diag([1, 1e-30])])
def test_a_weakly_active_row_is_met_exactly(P):
    solution = solve(P=P, q=[-1, 0], G=[[1, 1]], h=[2], lb=0)
    assert_allclose(solution.x, [1, 0], atol=1e-15)


def test_fixed_variables_split_their_multiplier_by_sign():
    data = padded(P=np.eye(2), q=[-2, 3], lb=1, ub=1)
    solution = cx.qp(**data)
    assert_allclose(solution.dual.ub, [1, 0])
    assert_allclose(solution.dual.lb, [0, 4])
    assert_allclose(slopes(data)["lb"] + slopes(data)["ub"], [1, 0])


def test_only_the_symmetric_part_counts():
    data = padded(P=[[4, 2], [0, 3]], q=[-1, -2])
    assert_allclose(cx.qp(**data).x, np.array([1, 7]) / 11)
    assert_allclose(slopes(data)["P"], slopes(data)["P"].T)


def test_a_shortest_path_on_a_full_incidence_matrix():
    arcs = [(0, 1), (0, 2), (1, 2), (1, 3), (2, 3), (2, 4), (3, 4)]
    incidence = np.eye(5)[:, [a for a, _ in arcs]] - np.eye(5)[:, [b for _, b in arcs]]
    lengths = jnp.array([1.0, 4, 1, 5, 1, 4, 1])

    def length(lengths):
        solution = cx.lp(lengths, A=incidence, b=[1, 0, 0, 0, -1], lb=0)
        return solution.value + solution.x[0], solution.x

    slope, path = jax.grad(length, has_aux=True)(lengths)
    assert_allclose(path, [1, 0, 1, 0, 1, 0, 1], atol=1e-14)
    assert_allclose(slope, path, atol=1e-14)


def test_two_calls_keep_their_own_tight_rows():
    def project(u):
        return cx.qp(np.eye(2), -u, G=[[1, 0]], h=[1]).x

    assert_allclose(jax.grad(lambda u: project(project(u) - 2).sum())(jnp.array([4.0, 0])), [0, 1])


def test_failures_in_a_batch_leave_a_shared_gradient_alone():
    def first(q):
        sides = jnp.array([[1, 0, 0], [-1, 0, 0], [nan, 0, 0]])
        solutions = jax.vmap(lambda h: cx.qp(**QP0 | {"q": q, "h": h}))(sides)
        return solutions.x[0, 0], solutions.status

    slope, status = jax.grad(first, has_aux=True)(jnp.array(QP0["q"]))
    assert status.tolist() == [cx.Status.SOLVED, cx.Status.INFEASIBLE, cx.Status.INVALID_INPUT]
    assert_allclose(slope, [-0.5, 0.5])


def test_curvature_that_comes_through_equalities_suits_the_active_set_method():
    """Nonnegative least squares as ‖t‖² with t = Fx − g, where P is singular."""
    rng = np.random.default_rng(0)
    F, g = rng.normal(size=(9, 4)), rng.normal(size=9)
    P, lb = np.diag(np.r_[np.zeros(4), np.ones(9)]), np.r_[np.zeros(4), np.full(9, -np.inf)]

    def fit(g):
        return cx.qp(P, np.zeros(13), A=np.c_[F, -np.eye(9)], b=g, lb=lb, method="active_set").x[:4]

    wanted = scipy.optimize.nnls(F, g)[0]
    assert 0 < np.count_nonzero(wanted) < 4
    x, slope = jax.jvp(fit, (g,), (np.ones(9),))
    assert_allclose(x, wanted, atol=1e-12)
    assert_allclose(slope, np.linalg.pinv(F * (wanted > 0)).sum(1), atol=1e-12)


def test_a_high_price_against_bounds_in_float32():
    """A safety filter deep inside its obstacle, where the thrust is at its limits."""

    def thrust(x, price):
        row = {"G": -2 * x[None], "h": 10 * (x @ x - 1)[None], "soft": price}
        return cx.qp(np.eye(2, dtype=x.dtype), x - np.float32([3, 0]), **row, lb=-1, ub=1).x

    starts = np.random.default_rng(0).uniform(-0.5, 0.5, (100, 2)).astype(np.float32)
    starts[0] = [1e-20, 0]  # Its row overflows the first choice of units.
    solve = jax.vmap(thrust, (0, None))
    for price in np.float32([1e3, 1e5, 1e7]):
        wanted = np.clip([3, 0] - starts + 2 * price * starts, -1, 1)
        found = np.asarray(solve(starts, price))
        assert_allclose(found[1:], wanted[1:], atol=1e-4)
        assert not (np.abs(found[0] - wanted[0]) > 1e-4).any()
