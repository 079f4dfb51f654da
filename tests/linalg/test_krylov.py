"""The guarantees and the hard cases of the methods for Hermitian systems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import convexa as cx
from convexa import Status

S = np.array([[4.0, 1], [1, 3]])
N, STEPS = 30, 25
RECORD = {"max_iter": STEPS, "history": STEPS, "iterates": True}


def system(eigenvalues, dtype=float):
    """A, b, x*, and A's eigenvectors."""
    rng, n = np.random.default_rng(0), len(eigenvalues)
    turn = rng.normal(size=(n, n)) + (1j * rng.normal(size=(n, n)) if dtype is complex else 0)
    Q = np.linalg.qr(turn)[0]
    A, x = (Q * eigenvalues) @ Q.conj().T, turn[0]
    return A, A @ x, x, Q


def energy_errors(A, iterates, x):
    """‖x_k − x*‖_A / ‖x*‖_A."""
    errors = np.asarray(iterates) - x
    return np.sqrt(np.sum(errors @ A * errors, axis=1) / (x @ A @ x))


@pytest.mark.parametrize("condition", [30, 1e4])
def test_cg_and_chebyshev_meet_their_bound(condition):
    A, b, x, _ = system(np.linspace(1, condition, N))
    rate = (condition**0.5 - 1) / (condition**0.5 + 1)
    for solution in (cx.cg(A, b, **RECORD), cx.chebyshev(A, b, bounds=(1, condition), **RECORD)):
        assert solution.iterations == STEPS
        assert np.all(
            energy_errors(A, solution.history.x, x) <= 2 * rate ** np.arange(1, STEPS + 1)
        )


def test_cg_takes_the_gram_schmidt_directions():
    A, b, *_ = system(np.linspace(1, 100, N))
    history = cx.cg(A, b, **RECORD).history
    x, directions = np.zeros(N), []
    for k in range(10):
        r = b - A @ x
        directions.append(p := r - sum((r @ A @ d) / (d @ A @ d) * d for d in directions))
        x = x + (r @ p) / (p @ A @ p) * p
        assert_allclose(history.x[k], x, atol=1e-10)
        assert_allclose(history.value[k], x @ A @ x / 2 - b @ x)
        assert_allclose(history.residual[k], np.linalg.norm(b - A @ x) / np.linalg.norm(b))


def test_cg_needs_a_step_per_distinct_eigenvalue():
    A, b, x, _ = system(np.repeat([1.0, 4, 9], N // 3))
    solution = cx.cg(A, b, **RECORD)
    assert (solution.status, solution.iterations) == (Status.SOLVED, 3)
    assert_allclose(solution.x, x)
    assert np.isnan(solution.history.value[3:]).all()


def test_steepest_descent_removes_an_eigenvector_in_one_step():
    A, b, x, Q = system(np.linspace(1, 100, N))
    solution = cx.steepest_descent(A, b, init=x + Q[:, 7])
    assert (solution.status, solution.iterations) == (Status.SOLVED, 1)


def test_richardson_follows_its_formula_and_its_stability_limit():
    A, b, x, _ = system(np.linspace(1, 10, N))
    steps = np.array([0.05, 0.199, 0.201, -0.1])
    sweep = jax.vmap(lambda step: cx.richardson(A, b, step=step, history=9, iterates=True))(steps)
    assert sweep.status.tolist() == [Status.SOLVED] * 2 + [Status.DIVERGED, Status.INVALID_INPUT]
    for step, iterates in zip(steps[:3], sweep.history.x, strict=False):
        assert_allclose(x - iterates[8], np.linalg.matrix_power(np.eye(N) - step * A, 9) @ x)
    assert np.isfinite(sweep.last).all()


@pytest.mark.parametrize(
    "solver", [cx.cg, cx.steepest_descent, cx.richardson, cx.chebyshev, cx.minres]
)
def test_complex_systems_at_default_settings(solver):
    eigenvalues = np.linspace(1, 50, 60) * (np.resize([1, -1], 60) if solver is cx.minres else 1)
    A, b, x, _ = system(eigenvalues, complex)
    with jax.numpy_dtype_promotion("strict"):
        solution = solver(A, b, M=cx.precondition.jacobi(A + 50 * np.eye(60)))
    assert_allclose(solution.x, x, atol=1e-5)
    assert solution.value.dtype == float


def test_complex_gradients():
    A, b, *_ = system(np.linspace(1, 5, 4), complex)

    def slopes(solve):
        return jax.jit(jax.grad(lambda A, b: jnp.abs(solve(A, b) + 1j).sum(), (0, 1)))(A, b)

    for found, wanted in zip(
        slopes(lambda A, b: cx.cg(A, b).x), slopes(jnp.linalg.solve), strict=True
    ):
        assert_allclose(found, wanted, atol=1e-9)


def test_minres_has_the_least_residual_in_each_krylov_space():
    A, b, *_ = system(np.linspace(-3, 5, N))
    krylov = np.column_stack([np.linalg.matrix_power(A, k) @ b for k in range(6)])
    best = [krylov[:, :k] @ np.linalg.lstsq(A @ krylov[:, :k], b)[0] for k in range(1, 7)]
    assert_allclose(cx.minres(A, b, **RECORD).history.x[:6], best, atol=1e-8)


def test_a_budget_returns_the_iterate_with_the_implicit_derivative():
    A = np.diag([1.0, 10, 100, 1000])
    solution, pull = jax.vjp(lambda b: cx.cg(A, b, max_iter=2).x, np.ones(4))
    stopped = cx.cg(A, np.ones(4), max_iter=2)
    assert (stopped.status, stopped.iterations) == (Status.MAX_ITER, 2)
    assert_allclose(stopped.residual, np.linalg.norm(1 - A @ solution) / 2)
    assert_allclose(pull(np.ones(4))[0], 1 / A.diagonal())


@pytest.mark.parametrize(
    ("A", "b", "status"),
    [
        (np.diag([1.0, -1]), [1, 1], Status.NOT_CONVEX),
        (np.diag([1.0, 0]), [1, 1], Status.NOT_CONVEX),
        (S * [1, np.nan], [1, 2], Status.INVALID_INPUT),
        (S * [1, np.inf], [0, 0], Status.INVALID_INPUT),
        (S, [1, np.nan], Status.INVALID_INPUT),
    ],
)
def test_failures(A, b, status):
    solution = cx.cg(A, b)
    assert solution.status == status
    assert solution.iterations <= (0 if status == Status.INVALID_INPUT else 2)
    assert np.isnan(solution.x).all()
    assert np.isfinite(solution.last).all()


def test_an_unsymmetric_matrix_is_refused_promptly():
    A = scipy.sparse.diags_array([-1, 2.1, -0.5], offsets=[-1, 0, 1], shape=(5000, 5000))
    solution = cx.cg(A, np.random.default_rng(0).normal(size=5000))
    assert solution.status == Status.INVALID_INPUT


def test_singular_float32_systems_are_solved_only_if_they_have_a_solution():
    rng = np.random.default_rng(0)
    root, b = rng.normal(size=(300, 10, 9)), rng.normal(size=(300, 10))
    A, solve = np.float32(root @ root.mT), jax.vmap(cx.cg)
    assert not solve(A, np.float32(b)).ok.any()
    assert not jax.vmap(cx.minres)(A, np.float32(b)).ok.any()
    assert solve(A, np.float32(np.einsum("kij,kj->ki", A, b))).ok.all()


@pytest.mark.parametrize(("matrix", "side"), [(1, 1e-25), (1, 1e20), (1e-8, 1), (1e8, 1), (1, 0)])
def test_float32_at_any_scale(matrix, side):
    solution = cx.cg(np.float32(matrix * S), np.float32([side, 2 * side]))
    assert solution.x.dtype == np.float32
    assert_allclose(solution.x, side / matrix * np.array([1, 7]) / 11, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "spread", "error"), [(np.float64, 1e8, 1e-4), (np.float32, 1e4, 1e-3)]
)
def test_the_units_of_the_unknowns_do_not_matter(dtype, spread, error):
    A, b, x, _ = system(np.linspace(1, 10, 10))
    units = spread ** np.random.default_rng(0).integers(-1, 2, size=(300, 10))
    solutions = jax.vmap(cx.cg)(dtype(units[:, :, None] * A * units[:, None]), dtype(units * b))
    assert_allclose(solutions.x * units, np.tile(x, (300, 1)), atol=error)


def test_float32_kernel_matrix_is_solved_as_well_as_lu_does():
    rng = np.random.default_rng(0)
    t, b = rng.normal(size=200), np.float32(rng.normal(size=200))
    K = np.float32(np.exp(-((t[:, None] - t) ** 2)) + 1e-3 * np.eye(200))
    x = np.linalg.solve(np.float64(K), b)
    by_lu = scipy.linalg.lu_solve(scipy.linalg.lu_factor(K), b)
    assert np.linalg.norm(cx.cg(K, b).x - x) <= 3 * np.linalg.norm(by_lu - x)
    assert cx.cg(K, b, tol=1e-5).status == Status.NOT_CONVERGED


def test_warm_starts_and_cotangents_of_any_size_change_nothing():
    @jax.jit
    def solve(init, size):
        x, pull = jax.vjp(lambda b: cx.cg(S, b, init=init).x, jnp.array([1.0, 2]))
        return x, pull(jnp.full(2, size))[0] / size

    for init, size in [
        ([0.25, 0.5], 1.0),
        ([1 / 11, 7 / 11], 1e-200),
        ([1e200, 0], 1e200),
        ([np.nan, 0], 1.0),
    ]:
        assert_allclose(solve(np.array(init), size), np.array([[1, 7], [2, 3]]) / 11)


def test_several_right_sides_fail_together():
    A, *_ = system(np.linspace(1, 5, 6))
    B = np.column_stack([np.eye(6), np.zeros(6)])
    solution = cx.cg(A, B, history=8, iterates=True)
    assert_allclose(solution.x, np.linalg.solve(A, B), atol=1e-9)
    assert_allclose(solution.history.x[solution.iterations - 1], solution.x)
    assert_allclose(solution.history.value[solution.iterations - 1], solution.value)
    B[0, 0] = np.nan
    assert np.isnan(cx.cg(A, B, history=8, iterates=True).x).all()


def test_pytrees_and_closed_over_integers():
    def total(t, counts):
        def A(v):
            return {"w": t * counts * v["w"], "pair": (v["pair"][0], 2 * v["pair"][1])}

        b = {"w": [1, 2], "pair": (3, np.ones((2, 2), int))}
        M = cx.precondition.jacobi({"w": t * counts, "pair": (1.0, jnp.full((2, 2), 2.0))})
        solution = cx.cg(A, b, M=M)
        return solution.x["w"].sum(), solution

    slope, solution = jax.grad(jax.jit(total), has_aux=True)(2.0, jnp.array([1, 4]))
    assert_allclose(slope, -1.5 / 4)
    assert solution.iterations == 1
    assert_allclose(solution.x["pair"][1], np.full((2, 2), 0.5))


def test_a_shared_function_inside_shard_map():
    mesh = jax.make_mesh(
        (2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    split, whole = jax.P("i"), jax.P()

    @jax.shard_map(mesh=mesh, in_specs=(whole, split), out_specs=split)
    def solve(A, shift):
        def times(v):
            rows = jax.lax.map(jax.checkpoint(lambda row: jnp.where(row > 0, row, 0) @ v), A)
            return rows + shift * v

        return cx.cg(times, jnp.ones(2)).x

    def by_lu(A):
        return sum(jnp.linalg.solve(A + shift * np.eye(2), np.ones(2)).sum() for shift in (1, 2))

    found = jax.jit(jax.grad(lambda A: solve(A, np.array([1.0, 2])).sum()))(S)
    assert_allclose(found, jax.jit(jax.grad(by_lu))(S))


def test_result_types():
    assert cx.cg([[4, 1], [1, 3]], np.float32([1, 2])).x.dtype == np.float32
    assert cx.cg(S.astype(int), np.array([1, 2])).x.dtype == np.float64
    assert cx.cg(lambda v: np.float32(S) @ v, [1, 2]).x.dtype == np.float32
    assert cx.cg(np.float16(S), np.float16([1, 2])).x.dtype == np.float16


def test_cg_and_its_gradient_hold_a_few_vectors():
    def total(shift, b):
        return cx.cg(lambda v: (2 + shift) * v - jnp.roll(v, 1) - jnp.roll(v, -1), b).x.sum()

    b = jax.ShapeDtypeStruct((10**6,), float)
    memory = jax.jit(jax.grad(total, (0, 1))).lower(1.0, b).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * 8 * 10**6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cx.cg(np.ones((2, 3)), [1, 2]), ValueError, r"A must have shape \(2, 2\)"),
        (lambda: cx.cg(S, [1, 2, 3]), ValueError, "b must have shape"),
        (lambda: cx.cg(S, [1, 2], M=np.eye(3)), ValueError, "M must have shape"),
        (lambda: cx.cg(S, [1, 2], init=[1]), ValueError, "init must have shape"),
        (lambda: cx.cg(S, [1, 2], tol=-1), ValueError, "tol must be positive"),
        (lambda: cx.cg(lambda v: v[:1], [1, 2]), ValueError, "A's result must have shape"),
        (lambda: cx.cg(lambda v: v["a"], {"a": [1]}), ValueError, "structure of b"),
        (lambda: cx.chebyshev(S, [1, 2], bounds=3), ValueError, "bounds must be a pair"),
        (lambda: cx.precondition.jacobi(jnp.cumsum), TypeError, "pass its diagonal"),
        (lambda: cx.logdet(cx.operator(S)), ValueError, "pass key="),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_failed_parameter_does_not_spoil_a_shared_matrix():
    def total(A, gains):
        solve = jax.vmap(lambda gain: cx.cg(lambda v: jnp.sqrt(gain) * (A @ v), [1, 2]).x_or(0))
        return solve(gains).sum()

    by_matrix, by_gain = jax.jit(jax.grad(total, (0, 1)))(S, np.array([1.0, -1]))
    assert_allclose(by_matrix, -np.outer([2, 3], [1, 7]) / 121)
    assert_allclose(by_gain, [-4 / 11, 0])


def test_minres_recovers_from_its_drift_in_float32():
    A = scipy.sparse.diags_array([-1, 2, -1], offsets=[-1, 0, 1], shape=(1000, 1000), dtype="f")
    i = np.arange(1, 1001)
    assert_allclose(cx.minres(A, np.ones(1000, "f")).x, i * (1001 - i) / 2, rtol=1e-2)
