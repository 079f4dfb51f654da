"""Kinks, empty sets, extreme scales, pytrees and mistakes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose

import convexa as cx
from convexa import project, prox


def jacobian(function, x):
    return jax.jit(jax.jacrev(function))(np.array(x, float))


def test_simplex_far_from_the_origin():
    x = np.float32([0, 0.125, 0.5]) + np.float32(1e5)
    for function in (project.simplex, project.capped_simplex, project.l1_ball):
        assert_allclose(function(x), [0.125, 0.25, 0.625], atol=1e-7)


@pytest.mark.parametrize("function", [project.simplex, project.capped_simplex])
def test_minus_infinity_is_masked_out(function):
    x = [0.5, -np.inf, 0.1]
    assert_allclose(function(x), [0.7, 0, 0.3])
    assert_allclose(jacobian(function, x), [[0.5, 0, -0.5], [0, 0, 0], [-0.5, 0, 0.5]])


def test_psd_at_a_repeated_eigenvalue():
    slope = jax.jvp(project.psd, (np.diag([2.0, 2, -1]),), (np.ones((3, 3)),))[1]
    assert_allclose(slope, [[1, 1, 2 / 3], [1, 1, 2 / 3], [2 / 3, 2 / 3, 0]])


@pytest.mark.parametrize(
    ("function", "X"),
    [
        (project.psd, np.diag([2.0, 2, -1, -1])),
        (prox.nuclear, np.eye(5, 4) * [2, 2, 0, 0]),
        (project.spectral_ball, np.eye(3, 4) * [3, 3, 0, 0]),
        (project.nuclear_ball, np.eye(4) * [2, 2, 0.5, 0.5]),
        (lambda X: project.ellipsoid(np.array([3.0, 1, -2]), X), np.eye(3)),
        (lambda X: cx.trust_region(X, np.array([1.0, 2, 2])).x, -np.eye(3)),
    ],
)
def test_second_derivatives_at_repeated_values(function, X):
    move, h = np.random.default_rng(0).normal(size=X.shape), 1e-4

    def line(t):
        return function(X + t * move)

    def first(t):
        return (jax.jacrev(line)(t),) * 2

    second, slope = jax.jit(jax.jacrev(first, has_aux=True))(0.0)
    assert_allclose(slope, (line(h) - line(-h)) / (2 * h), atol=1e-6)
    assert_allclose(second, (line(h) - 2 * line(0) + line(-h)) / h**2, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [project.ball, project.l1_ball, lambda x: prox.l1(x, 0), lambda x: prox.group_l2(x, 0)],
)
def test_the_identity_at_zero(function):
    assert_allclose(jacobian(function, [0, 0]), np.eye(2))
    assert not jacobian(jax.jacfwd(function), [0, 0]).any()


@pytest.mark.parametrize(
    ("function", "x", "rows"),
    [
        (lambda x: project.box(x, 0, 1), [0, 0.5, 1], {"lb": 0, "ub": 1}),
        (project.nonnegative, [0, 1, -1], {"lb": 0}),
        (project.simplex, [0.5, 0.5, 0], {"A": [[1, 1, 1]], "b": [1], "lb": 0}),
        (project.capped_simplex, [0.5, 0.5, 0], {"A": [[1, 1, 1]], "b": [1], "lb": 0}),
        (project.l1_ball, [0.5, 0.25, 0.25], {"G": [[1, 1, 1]], "h": [1]}),
        (project.ball, [1, 0, 0], {"G": [[1, 0, 0]], "h": [1]}),
        (lambda x: project.ellipsoid(x, np.eye(3)), [1, 0, 0], {"G": [[1, 0, 0]], "h": [1]}),
        (project.soc, [1, 1, 0], {"G": [[-1, 1, 0]], "h": [0]}),
        (lambda x: project.halfspace(x, [1, 2, 0], 3), [1, 1, 5], {"G": [[1, 2, 0]], "h": [3]}),
        (project.monotone, [1, 1, 2], {"G": [[1, -1, 0]], "h": [0]}),
        (lambda x: project.psd(jnp.diag(x)).diagonal(), [0, 1, -1], {"lb": 0}),
    ],
)
def test_a_kink_holds_its_constraint_tight(function, x, rows):
    """The Jacobian projects on the tight rows' null space, as `qp`'s does."""
    x = np.array(x, float)
    on_bound = [np.eye(3)[(x <= rows.get("lb", -9)) | (x >= rows.get("ub", 9))]]
    tight = np.vstack(on_bound + [rows[name] for name in "AG" if name in rows])
    assert_allclose(jacobian(function, x), np.eye(3) - np.linalg.pinv(tight) @ tight, atol=1e-14)


def test_qp_shares_the_convention():
    found = jacobian(lambda x: project.polyhedron(x, lb=0, ub=1), [0, 0.5, 1])
    assert_allclose(found, np.diag([0, 1, 0]), atol=1e-14)


@pytest.mark.parametrize(
    "empty",
    [
        lambda x, t: project.box(x, jnp.array([0, 2 * t]), 1),
        lambda x, t: project.ball(x, -t),
        lambda x, t: project.l1_ball(x, -t),
        lambda x, t: project.simplex(x, -t),
        lambda x, t: project.simplex(x - np.inf, t),
        lambda x, t: project.capped_simplex(x, 2.001 * t),
        lambda x, t: project.hyperplane(x, [0, 0], t),
        lambda x, t: project.halfspace(x, [0, 0], -t),
        lambda x, t: project.affine(1e9 * x, [[1, 1], [1, 1]], [1, 1.001 * t]),
        lambda x, t: project.ellipsoid(x, jnp.diag(jnp.array([1, -t]))),
        lambda x, t: project.spectral_ball(x[None], -t),
        lambda x, t: project.intersection(
            x, [project.ball, lambda p: project.box(p, t)], max_iter=500
        ),
        lambda x, t: prox.l1(x, -t),
    ],
)
def test_an_empty_set_gives_nan_with_no_derivative(empty):
    def total(x, t):
        return empty(x, t).sum(), empty(x, t)

    slopes, found = jax.jit(jax.grad(total, (0, 1), has_aux=True))(np.array([1.0, 2]), 1.0)
    assert np.isnan(found).all()
    assert not any(slope.any() for slope in slopes)


def test_sets_of_one_point_and_of_all_points():
    x = np.array([3.0, -1, 2])
    for function in (
        project.ball,
        project.l1_ball,
        lambda x, size: project.nuclear_ball(x[None], size)[0],
    ):
        for size, gain in ((0.0, 0), (np.inf, 1)):
            found, pull = jax.vjp(function, x, size)
            assert_allclose((found, pull(x)[0]), (gain * x, gain * x), atol=1e-14)
            assert np.isfinite(pull(x)[1])
    assert_allclose(project.capped_simplex(np.arange(10), 1, 0.1), np.full(10, 0.1))
    assert_allclose(project.halfspace(x, x, np.inf), x)
    assert_allclose(project.hyperplane(x, 0 * x, 0), x)
    assert_allclose(project.ellipsoid(x, np.diag([1, 0, 0])), [1, -1, 2])


@pytest.mark.parametrize("scale", [1e-22, 1e-8, 1e8, 1e22])
def test_float32_at_any_scale(scale):
    s, x = np.float32(scale), np.float32([3, -4, 0])
    assert_allclose(project.ball(s * x, s) / s, x / 5, rtol=1e-6)
    assert_allclose(project.soc(s * x[::-1]) / s, [2.5, -2, 1.5], rtol=1e-6)
    assert_allclose(project.simplex(s * x, 5 * s) / s, [4, 0, 1], rtol=1e-6)
    assert_allclose(project.capped_simplex(s * x, 5 * s, 3 * s) / s, [3, 0, 2], rtol=1e-6)
    assert_allclose(project.hyperplane(x, s * np.float32([1, 0, 0]), s), [1, -4, 0], rtol=1e-6)
    assert_allclose(
        project.affine(x, np.float32([[s, 0, 0], [0, 1, 0], [0, 2, 0]]), np.float32([s, 1, 2])),
        [1, 1, 0],
        atol=1e-5,
    )
    root = np.sqrt(s)
    assert_allclose(project.ellipsoid(root * x, np.eye(3, dtype="f") / s) / root, x / 5, rtol=1e-6)


@pytest.mark.parametrize("n", [16, 49])
def test_each_search_for_the_threshold(n):
    x = np.round(
        np.random.default_rng(n).normal(size=(200, n)) * np.logspace(-3, 1, 200)[:, None], 2
    )
    thresholds = np.max(
        (np.cumsum(-np.sort(-np.abs(x)), axis=1) - 1) / np.arange(1, n + 1), axis=1, keepdims=True
    )
    assert_allclose(
        jax.vmap(project.simplex)(np.abs(x)), np.maximum(np.abs(x) - thresholds, 0), atol=1e-14
    )
    shrunk = np.maximum(np.abs(x) - np.maximum(thresholds, 0), 0)
    assert_allclose(jax.vmap(project.l1_ball)(x), np.sign(x) * shrunk, atol=1e-14)


def test_long_vectors():
    x = np.random.default_rng(0).uniform(size=100_000)
    ordered = np.sort(x)[::-1]
    threshold = np.max((np.cumsum(ordered) - 50) / np.arange(1, len(x) + 1))
    assert_allclose(project.simplex(x, 50), np.maximum(x - threshold, 0), atol=1e-13)
    tau = scipy.optimize.brentq(lambda tau: np.clip(x - tau, 0, 0.01).sum() - 50, 0, 1, xtol=1e-15)
    assert_allclose(project.capped_simplex(x, 50, 0.01), np.clip(x - tau, 0, 0.01), atol=1e-13)
    rising = x + np.linspace(0, 30, len(x))
    assert_allclose(project.monotone(rising), scipy.optimize.isotonic_regression(rising).x)


def test_sparse_rows():
    A = scipy.sparse.csr_array([[1, 1, 0], [0, 1, 1], [1, 2, 1]])
    assert_allclose(project.affine([0, 0, 0], A, [3, 3, 6]), [1, 2, 1])
    assert_allclose(project.span([3, 0, 0], A), [2, -1, 1])
    assert np.isnan(project.affine([0, 0, 0], A, [3, 3, 7])).all()


def test_pytrees_in_an_optax_loop():
    target = {"w": jnp.array([[3.0, -1], [0, 2]], "float32"), "b": jnp.array(4, "bfloat16")}
    flat = np.array([4.0, 3, -1, 0, 2])
    for function in (
        project.ball,
        project.l1_ball,
        project.simplex,
        project.capped_simplex,
        project.nonnegative,
        prox.l1,
    ):
        stepped = optax.apply_updates(jax.tree.map(jnp.zeros_like, target), target)
        found = function(stepped)
        assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, target)
        assert_allclose([float(found["b"]), *found["w"].ravel()], function(flat), atol=3e-3)
    clipped = project.box(target, {"w": [0, -5], "b": 5}, 9)
    assert (clipped["w"].tolist(), clipped["b"]) == ([[3, -1], [0, 2]], 5)


def test_result_types():
    assert project.ball(np.float32([3, 4]), 1, center=[0, 1]).dtype == np.float32
    assert project.ball(np.float16([300, 400])).tolist() == np.float16([0.6, 0.8]).tolist()
    assert_allclose(project.simplex((2**40, 2**40 + 1, 0), total=np.int64(3)), [1, 2, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: project.box([1, 2], [0, 0, 0]), ValueError, r"lb must have shape \(2,\)"),
        (lambda: project.box({"a": [1]}, {"b": 0}), ValueError, "lb must be one number or have"),
        (lambda: project.ball([1, 2], [1, 2]), ValueError, "radius must have shape"),
        (lambda: project.simplex([]), ValueError, "x is empty"),
        (lambda: project.simplex(np.array([1j])), TypeError, "x must be real"),
        (lambda: project.simplex("text"), TypeError, "x must hold numbers"),
        (lambda: project.psd(np.ones((2, 3))), ValueError, r"X must have shape \(2, 2\)"),
        (lambda: project.psd(np.ones((2, 2, 2))), ValueError, "jax.vmap"),
        (lambda: project.affine([1, 2], [[1, 2, 3]], [1]), ValueError, "A must have shape"),
        (lambda: project.intersection([1], project.ball), TypeError, "list of functions"),
        (lambda: cx.trust_region(np.eye(3), [1, 2]), ValueError, "P must have shape"),
        (lambda: cx.gaussian_kl([1, 2], np.eye(3), 0, 1), ValueError, "cov1 must have shape"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_distant_point_excuses_no_disagreement():
    def lens(x, center):
        return project.intersection(
            x, [project.ball, lambda p: project.ball(p, 1, center)], max_iter=3000
        )

    assert np.isnan(lens(np.float32([1e5, 0]), np.float32([2.1, 0]))).all()
    assert (
        not np.abs(lens(np.float32([0, 1e6]), np.float32([1, 0])) - np.array([0.5, 0.866])).max()
        > 0.01
    )


def test_top_k_keeps_its_total_in_the_derivative():
    by_total, by_cap = jax.jacfwd(project.capped_simplex, (1, 2))(
        np.array([3.0, 2, 0, -1]), 2.0, 1.0
    )
    assert (by_total.tolist(), by_cap.tolist()) in [
        ([0, 1, 0, 0], [1, -1, 0, 0]),
        ([0, 0, 1, 0], [1, 1, -2, 0]),
    ]


def test_every_feasible_plane_is_met():
    rng, shape = np.random.default_rng(0), (20_000, 3)
    a = rng.normal(size=shape) * 10 ** rng.uniform(-3, 3, shape)
    x, lb = rng.normal(size=shape) * rng.choice([1, 1e4], shape), rng.normal(size=shape)
    b = np.sum(a * (lb + rng.uniform(0.1, 0.9, shape)), axis=1)
    data = (x, a, b, lb, lb + rng.choice([1, np.inf], shape))
    assert np.isfinite(jax.vmap(project.box_hyperplane)(*map(np.float32, data))).all()


def test_projections_of_projections_inside_shard_map():
    mesh = jax.make_mesh(
        (2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )

    def total(X):
        return (
            project.correlation(X)[0, 1]
            + project.intersection(X[0], [project.ball, project.nonnegative])[0]
        )

    X = np.array([[[3.0, 4], [4, 1]], [[-1, 0.5], [0.5, 1]]])
    slopes = jax.shard_map(
        jax.vmap(jax.grad(total)), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
    )
    assert_allclose(
        jax.jit(slopes)(X), [[[0.128, -0.096], [0, 0]], [[0, 0.5], [0.5, 0]]], atol=1e-7
    )


def test_a_small_intersection_of_unbounded_sets_is_right_or_nan_from_afar():
    scales = np.float32([1, 1e2, 1e4, 1e5, 1e6, 1e7])
    points = np.random.default_rng(0).normal(size=(6, 20)).astype(np.float32) * scales[:, None]
    sets = [cx.project.nonnegative, lambda x: cx.project.halfspace(x, jnp.ones_like(x), 1)]
    found = jax.vmap(lambda x: cx.project.intersection(x, sets))(points)
    errors = np.abs(found - jax.vmap(cx.project.simplex)(np.float64(points))).max(axis=1)
    assert (errors[:2] < 1e-3).all()
    assert not (errors > 2e-2).any()


def test_isotonic_pools_that_cross_many_windows():
    rising, noise = np.arange(9000.0), np.random.default_rng(0).normal(size=9000)
    rows = np.stack([rising, -rising, noise, np.append(rising[:-1], -3e7), rising % 5000])
    wanted = [scipy.optimize.isotonic_regression(row).x for row in rows]
    assert_allclose(jax.vmap(project.monotone)(rows), wanted, atol=1e-8)
