"""Inputs on which minimisers go wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose

import convexa as cx
from benchmarks.classic import FUNCTIONS

METHODS = {
    "minimize": cx.minimize,
    "newton-cg": functools.partial(cx.newton, hessian="cg"),
    "lbfgs": cx.lbfgs,
    "nonlinear_cg": cx.nonlinear_cg,
    "gradient_descent": cx.gradient_descent,
    "accelerated_gradient": cx.accelerated_gradient,
    "coordinate_descent": cx.coordinate_descent,
}
SPREAD = np.array([0.3, -1.1, 0.7, 0.1])

# The objective, the start, and the answer, or None if there is none.
SCALARS = [
    (lambda x: 1e-8 * (x - 5) ** 2, 0, 5),
    (lambda x: 1e8 * (x - 5) ** 2 + 1e16, 0, 5),
    (lambda x: (x - 5) ** 2, 5, 5),
    (lambda x: (x - 5) ** 2, 1e12, 5),
    (lambda x: (1e-8 * x - 5) ** 2, 0, 5e8),
    (lambda x: (1e8 * x - 5) ** 2, 1, 5e-8),
    (lambda x: jnp.exp(x) - 2 * x, 40, np.log(2)),
    (lambda x: jnp.exp(x) - 2 * x, -40, np.log(2)),
    (lambda x: 10 * x - jnp.log(x), 1, 0.1),
    (lambda x: jnp.sqrt(1 + (x - 1) ** 2), 30, 1),
    (lambda x: x**2, 3, 0),
    (lambda x: x**4, 3, 0),
    (lambda x: jnp.sum((x - SPREAD.astype(x.dtype)) ** 2), 1, 0),
    (lambda x: jnp.cosh(x - 2) + 1e3 - 1001, 0, 2),
    (lambda x: -x, 0, None),
    (lambda x: jnp.exp(-x), 0, None),
    (lambda x: jnp.log(x), -1, None),
    (lambda x: jnp.abs(x - 1 / 3) * 2 + x, 0, None),
]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", list(METHODS))
def test_scale_offset_and_start_do_not_matter(name, dtype):
    def f(x, case):
        return jax.lax.switch(case, [each[0] for each in SCALARS], x)

    for case, (_, start, answer) in enumerate(SCALARS):
        found = METHODS[name](f, dtype(start), args=(np.int32(case),))
        assert found.x.dtype == dtype
        if answer is None:
            assert not found.ok, case
            assert np.isnan(found.x)
        else:
            assert found.ok, (case, found)
            tol = 1e-8 if dtype is np.float64 else 1e-5
            assert abs(found.x - answer) <= 3 * tol * (answer or 0.1), (case, found)


@pytest.mark.parametrize("name", ["minimize", "lbfgs", "gradient_descent"])
def test_a_variable_in_odd_units_is_right_or_reported(name):
    def f(x, units):
        u = units * x - 1
        return jnp.sum(jnp.cosh(u)) + u[0] * u[-1] / 2

    for size in (2, 20) if name == "minimize" else (2,):
        for unit in (1e-8, 1e8):
            units = np.append(np.ones(size - 1), unit)
            found = METHODS[name](f, np.zeros(size), args=(units,))
            assert found.ok or name != "minimize"
            assert not found.ok or np.abs(units * found.x - 1).max() < 1e-5


@pytest.mark.parametrize(
    "name", ["powell_badly_scaled", "brown_badly_scaled", "extended_powell", "biggs_exp6"]
)
def test_classic_functions(name):
    classic = FUNCTIONS[name]
    assert cx.minimize(classic.f, classic.start).value < 1e-15


def test_newton_leaves_a_saddle_and_a_hill():
    def f(x):
        return x[0] ** 2 + (x[1] ** 2 - 1) ** 2

    for start in ([1.0, 0], [0.0, 0], [0, 1e9]):
        assert_allclose(np.abs(cx.minimize(f, start).x), [0, 1], atol=1e-8)


def test_a_start_on_a_hill_is_left_at_any_size():
    assert cx.minimize(lambda x: jnp.sum((x**2 - 1) ** 2), np.zeros(14)).value < 1e-12


@pytest.mark.parametrize("name", ["minimize", "lbfgs"])
def test_a_peak_is_fitted_at_a_large_date(name):
    t = np.linspace(-5, 5, 101)

    def f(p):
        return jnp.sum(
            (p[0] * jnp.exp(-(((t + 1.7e9 - p[1]) / p[2]) ** 2) / 2) - 3 * np.exp(-(t**2) / 2)) ** 2
        )

    assert_allclose(METHODS[name](f, [1, 1.7e9 + 0.5, 2]).x, [3, 1.7e9, 1], rtol=0, atol=1e-5)


def test_a_huge_balanced_force_hides_nothing():
    def f(x, cost):
        return cost @ x + (x[1] - 0.5) ** 2

    start, inside = np.ones(2, np.float32), functools.partial(cx.project.box, lb=0, ub=1)
    for sign, end in ((1, 0), (-1, 1)):
        found = cx.gradient_descent(f, start, args=(np.float32([sign * 1e8, 0]),), project=inside)
        assert_allclose(found.x, [end, 0.5], atol=1e-4)
    found = cx.gradient_descent(
        jnp.dot, np.ones(3, np.float32), args=(np.float32([1, 2, 1e9]),), project=cx.project.simplex
    )
    assert_allclose(found.x, [1, 0, 0])


def test_weak_curvature_keeps_its_derivative_through_a_projection():
    def argmin(a, weights, start):
        return cx.gradient_descent(
            lambda x: weights @ (x - a) ** 2, start, project=cx.project.ball
        ).x

    weights, at = np.float32([[1e7, 1], [1e-9, 1e-9]]), np.float32([0.5, 0])
    assert_allclose(
        jax.vmap(jax.jacfwd(argmin))(at, weights, np.outer(at, np.float32([1, 1]))), 1, rtol=1e-5
    )


@pytest.mark.parametrize("method", [cx.gradient_descent, cx.accelerated_gradient, cx.newton])
def test_unrolled_steps_go_on_safely_after_they_converge(method):
    def end(p, start):
        return method(lambda x: 3 * (x - p) ** 2, start, unroll=True, max_iter=40).x

    assert_allclose(jax.vmap(jax.grad(end), (None, 0))(2.0, np.array([0, 2.0])), 1, rtol=1e-6)


def logistic(w, X, y, ridge):
    return jnp.logaddexp(0, -y * (X @ w)).sum() + ridge / 2 * w @ w


@pytest.mark.parametrize("n", [4, 40])
def test_float32_regressions_are_all_solved_with_their_gradients(n):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(64, 80, n)) * 10 ** rng.uniform(-1, 1, (64, 1, n))
    y, ridge = rng.choice([-1.0, 1], (64, 80)), 10 ** rng.uniform(-2, 3, 64)

    def total(ridge, X, y):
        found = cx.minimize(logistic, np.zeros(n, np.float32), args=(X, y, ridge))
        return found.x.sum(), found

    single = (part.astype(np.float32) for part in (ridge, X, y))
    slopes, found = jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(*single)
    assert found.ok.all()
    w = np.float64(found.x)
    H = jax.vmap(jax.hessian(logistic))(w, X, y, ridge)
    error = np.linalg.solve(H, jax.vmap(jax.grad(logistic))(w, X, y, ridge)[..., None])[..., 0]
    assert (np.abs(error).max(axis=1) < 1e-3 * np.abs(w).max(axis=1)).all()
    wanted = -np.linalg.solve(H, w[..., None])[..., 0]
    assert (np.abs(slopes - wanted.sum(axis=1)) < 1e-2 * np.abs(wanted).sum(axis=1)).all()


@pytest.mark.parametrize("name", ["minimize", "newton-cg", "lbfgs"])
def test_bounds_match_scipy(name):
    rng = np.random.default_rng(1)
    A, b = rng.normal(size=(40, 14, 10)) * np.logspace(0, 2, 10), 10 * rng.normal(size=(40, 14))
    lb, ub = np.append(np.full(9, -0.1), -np.inf), np.full(10, 0.3)

    def solve(A, b):
        return METHODS[name](cx.SquaredError(A, b), np.ones(10), lb=lb, ub=ub)

    found = jax.vmap(solve)(A, b)
    wanted = [
        scipy.optimize.lsq_linear(*pair, (lb, ub), "bvls").x for pair in zip(A, b, strict=True)
    ]
    assert_allclose(found.x, wanted, atol=1e-6)
    gradients = np.einsum("kij,ki->kj", A, np.einsum("kij,kj->ki", A, found.x) - b)
    assert_allclose(gradients, found.dual.lb - found.dual.ub, atol=1e-3)
    assert min(found.dual.lb.min(), found.dual.ub.min()) == 0


def test_a_step_that_is_too_long_diverges_early():
    def run(step):
        return cx.gradient_descent(
            lambda x: jnp.sum((x - 1) ** 2 * np.array([0.5, 0.05])), [0, 0], step=step
        )

    found = jax.vmap(run)(np.array([1.9, 2.1, 10, 1e200, -1, np.nan]))
    names = ["SOLVED", *["DIVERGED"] * 3, *["INVALID_INPUT"] * 2]
    assert [cx.Status(status).name for status in found.status] == names
    assert found.iterations[1:].max() < 50
    assert np.isfinite(found.last).all()


def test_closures_pytrees_and_aux():
    def argmin(t):
        def f(x):
            return (x["a"] - t**2) ** 2 / 2 + jnp.sum((x["b"] - t) ** 2), {"twice": 2 * x["a"]}

        found, aux = cx.minimize(f, {"a": 0, "b": [0, 0]}, ub={"a": np.inf, "b": 1}, has_aux=True)
        return jnp.stack([found.x["a"], aux["twice"], found.dual.ub["b"][0], found.value])

    assert_allclose(argmin(3.0), [9, 18, 4, 8])
    for mode in (jax.jacfwd, jax.jacrev):
        assert_allclose(mode(argmin)(3.0), [6, 12, 2, 8])
    assert_allclose(jax.hessian(argmin)(3.0), [2, 4, 0, 4], atol=1e-12)


def test_the_derivative_of_a_solution_that_is_not_unique_has_least_norm():
    def argmin(b):
        return cx.minimize(lambda x: (x[0] + 100 * x[1] - b) ** 2, [0, 0]).x

    assert_allclose(jax.jacrev(argmin)(1.0), np.array([1, 100]) / 10001)


def test_large_problems_are_differentiated_without_a_matrix():
    n = 3000
    weights, target = np.linspace(1, 9, n), np.sin(np.arange(n))

    def f(x, target):
        return jnp.sum(weights * (x - target) ** 2) / 2

    def smooth(target, steps):
        return cx.minimize(f, np.zeros(n), args=(target,), max_iter=steps).x.sum()

    def sparse(target):
        return cx.accelerated_gradient(f, np.zeros(n), args=(target,), prox=cx.prox.l1).x.sum()

    program = jax.jit(jax.grad(smooth)).lower(target, 10**6).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100 * target.nbytes
    assert_allclose(program(target, 10**6), 1, atol=1e-6)
    assert_allclose(jax.grad(sparse)(target), weights * np.abs(target) > 1, atol=1e-6)


def test_a_step_size_is_learnt_through_unrolled_steps():
    def end(step, x0):
        return cx.gradient_descent(lambda x: x**2 / 2, x0, step=step, max_iter=5, unroll=True).x_or(
            0
        )

    by_step, by_start = jax.vmap(jax.grad(end, (0, 1)), (0, None))(np.array([0.5, 1e200]), 2.0)
    assert_allclose(by_step, [-10 * 0.5**4, 0])
    assert_allclose(by_start, [0.5**5, 0])


def test_arguments_as_users_have_them_compile_once(caplog):
    def f(x, A, b, ridge):
        return jnp.sum(jax.nn.relu(A @ x - b) ** 2 + (A @ x - b) ** 2) + ridge * x @ x

    A = scipy.sparse.csr_array([[2, 0], [0, 4]])
    cx.lbfgs(f, [0, 0], args=(A, [2.0, 8.0], 1.0))
    with jax.log_compiles():
        found = cx.lbfgs(f, [1, 0], args=(A, [4.0, 4.0], 0.0), tol=1e-9, max_iter=99)
    assert "Compiling" not in caplog.text
    assert_allclose(found.x, [2, 1])


def square(x, *_):
    return jnp.sum(x**2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cx.minimize(lambda x: x, [1, 2]), "single number"),
        (lambda: cx.minimize(lambda x: (x, x), 1), "has_aux"),
        (lambda: cx.minimize(square, 1, args=np.ones(2)), "tuple"),
        (lambda: cx.minimize(square, 1j), "real"),
        (lambda: cx.minimize(square, [1, 2], lb=[1, 2, 3]), "lb must have shape"),
        (lambda: cx.minimize(square, 1, unroll=True), "max_iter"),
        (lambda: cx.gradient_descent(square, [1], M=[[1]], project=cx.project.ball), "Euclidean"),
        (lambda: cx.gradient_descent(square, [1], prox=cx.prox.l1, project=abs), "not both"),
        (lambda: cx.gradient_descent(square, [1], step=-1), "step must be positive"),
        (lambda: cx.gradient_descent(square, [1, 2], project=jnp.sum), "project's result"),
        (lambda: cx.coordinate_descent(square, [1], order="uniform"), "key"),
        (
            lambda: cx.sgd(square, 1, (np.ones(3), np.ones(4)), key=jax.random.key(0), step=1),
            "one row per",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
