"""Each method stays under its textbook bound, on problems whose constants are known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_less

import convexa as cx

N, T = 12, 60
KAPPAS = np.array([2.0, 30, 1e3, 1e6])
L, STEPS = 3.0, np.arange(1, T + 1)
RNG = np.random.default_rng(0)
ROTATION = np.linalg.qr(RNG.normal(size=(N, N)))[0]
CENTRE, START = RNG.normal(size=(2, N))
R = np.linalg.norm(START - CENTRE)
RECORD = {"max_iter": T, "history": T, "iterates": True, "tol": 0}
ROUNDING = 1e-13


def spectrum(kappa):
    return L * kappa ** -jnp.linspace(0, 1, N)


def bowl(x, kappa, softness=0.0):
    """μ = L/κ and L exactly. With softness, the curvature falls to μ away from the centre."""
    u, mu = ROTATION @ (x - CENTRE), L / kappa
    bent = jnp.where(softness > 0, jnp.sqrt(1 + u**2) - 1, u**2 / 2)
    return jnp.sum(mu * u**2 / 2 + (spectrum(kappa) - mu) * bent)


def hessian(kappa):
    return ROTATION.T @ np.diag(spectrum(kappa)) @ ROTATION


def sweep(method, start=START, **options):
    """Runs by softness and κ."""

    def run(softness, kappa):
        given = {
            name: option(kappa) if name == "mu" else option for name, option in options.items()
        }
        return method(bowl, start, args=(kappa, softness), **RECORD | given)

    return jax.vmap(jax.vmap(run, (None, 0)), (0, None))(np.array([0.0, 1]), KAPPAS)


def under(errors, bound):
    limits = np.broadcast_to(jax.vmap(bound.error, out_axes=-1)(STEPS), errors.shape)
    assert np.isfinite(errors[..., :20]).all()
    assert_array_less(np.nan_to_num(errors), limits * (1 + 1e-9) + ROUNDING)


def distances(runs, centre=CENTRE):
    return np.linalg.norm(runs.history.x - centre[..., None, :], axis=-1)


def test_gradient_descent_at_one_over_l():
    runs = sweep(cx.gradient_descent, step=1 / L)
    first = np.array([[bowl(START, kappa, soft) for kappa in KAPPAS] for soft in (0.0, 1.0)])
    under(runs.history.value, cx.bounds.gradient_descent(L, R))
    under(runs.history.value, cx.bounds.strongly_convex(L, L / KAPPAS, first))
    under(distances(runs) ** 2, cx.bounds.squared_distance(L, L / KAPPAS, R))
    under(distances(runs)[0], cx.bounds.quadratic_distance(L, L / KAPPAS, R))
    for soft, (values, path) in enumerate(
        zip(runs.history.value[:, 2], runs.history.x[:, 2], strict=True)
    ):
        slopes = jax.vmap(jax.grad(bowl), (0, None, None))(path[:-1], KAPPAS[2], float(soft))
        assert_array_less(np.sum(slopes**2, axis=1) / (2 * L), -np.diff(values) + ROUNDING)
    errors = [
        np.linalg.matrix_power(np.eye(N) - hessian(30.0) / L, k) @ (START - CENTRE) for k in STEPS
    ]
    assert_allclose(runs.history.x[0, 1], CENTRE + errors, atol=ROUNDING)

    slowest = sweep(cx.gradient_descent, CENTRE + ROTATION[-1], step=1 / L)
    tight = jax.vmap(cx.bounds.quadratic_distance(L, L / KAPPAS[1:], 1).error, out_axes=-1)(STEPS)
    assert_allclose(distances(slowest)[0, 1:], tight, rtol=1e-10)


def test_backtracking_loses_at_most_a_factor_of_two():
    runs = sweep(cx.gradient_descent)
    under(runs.history.value[:, 1:], cx.bounds.gradient_descent(2 * L, R))
    assert np.nanmax(np.diff(runs.history.value)) < ROUNDING


@pytest.mark.parametrize("mu", [None, lambda kappa: L / kappa], ids=["convex", "strongly convex"])
def test_acceleration(mu):
    runs = sweep(cx.accelerated_gradient, step=1 / L, restart=False, **({"mu": mu} if mu else {}))
    under(runs.history.value, cx.bounds.accelerated_gradient(L, R, mu and mu(KAPPAS)))


def test_restarts_give_a_linear_rate_without_mu():
    steps = [
        cx.accelerated_gradient(bowl, START, args=(1e4,), step=1 / L, restart=restart).iterations
        for restart in (True, False)
    ]
    assert steps[0] < 40 * 1e4**0.5 < steps[1]


@pytest.mark.parametrize("method", [cx.gradient_descent, cx.accelerated_gradient])
def test_proximal_steps_keep_the_rates(method):
    """The penalty is Σx on x ≥ 0, so that non-negative least squares knows the answer."""
    start, plain = np.abs(START), method is cx.gradient_descent
    options = {"prox": lambda x, step: jnp.maximum(x - step / 10, 0)} | (
        {} if plain else {"restart": False}
    )
    runs = jax.tree.map(lambda leaf: leaf[0], sweep(method, start, step=1 / L, **options))
    best = []
    for kappa in KAPPAS:
        root = np.linalg.cholesky(hessian(kappa)).T
        best.append(
            scipy.optimize.nnls(root, root @ CENTRE - np.linalg.solve(root.T, np.full(N, 0.1)))[0]
        )
    best = np.array(best)
    least = jax.vmap(bowl)(best, KAPPAS) + best.sum(1) / 10
    radii = np.linalg.norm(start - best, axis=1)
    gaps = runs.history.value + runs.history.x.sum(-1) / 10 - least[:, None]
    under(gaps, (cx.bounds.gradient_descent if plain else cx.bounds.accelerated_gradient)(L, radii))
    if plain:
        under(distances(runs, best) ** 2, cx.bounds.squared_distance(L, L / KAPPAS, radii))


def test_exact_searches_reproduce_the_linear_methods():
    A, record = hessian(30.0), RECORD | {"max_iter": 8, "history": 8, "tol": 1e-14}
    for ours, linear, options in [
        (cx.gradient_descent, cx.steepest_descent, {}),
        (cx.nonlinear_cg, cx.cg, {"formula": "fletcher_reeves"}),
        (cx.nonlinear_cg, cx.cg, {"formula": "polak_ribiere"}),
    ]:
        found = ours(bowl, np.zeros(N), args=(30.0,), step="exact", **options, **record)
        assert_allclose(found.history.x, linear(A, A @ CENTRE, **record).history.x, atol=1e-9)


def test_a_schedule_and_a_metric_give_their_textbook_iterates():
    schedule, M = optax.linear_schedule(0, 0.2, 5), np.diag(np.linspace(0.5, 1, N))
    found = cx.gradient_descent(bowl, START, args=(30.0,), step=schedule, M=M, **RECORD)
    x = START
    for k in range(T):
        x = x - float(schedule(k)) * M @ hessian(30.0) @ (x - CENTRE)
    assert found.status == cx.Status.MAX_ITER
    assert_allclose(found.x, x, atol=1e-6)
    whitened = cx.accelerated_gradient(
        bowl, START, args=(1e6,), step=1, M=np.linalg.inv(hessian(1e6))
    )
    assert whitened.iterations < 6
    assert_allclose(whitened.x, CENTRE, atol=1e-7)


def test_coordinate_descent():
    A = np.random.default_rng(1).normal(size=(30, N)) * np.logspace(0, 1, N)
    b = np.random.default_rng(2).normal(size=30)
    H, f = A.T @ A, cx.SquaredError(A, b)
    gauss_seidel = np.linalg.solve(np.tril(H), A.T @ b)
    for objective, options in ((f, {}), (f.__call__, {}), (f.__call__, {"smoothness": np.diag(H)})):
        assert_allclose(
            cx.coordinate_descent(objective, np.zeros(N), max_iter=1, **options).x, gauss_seidel
        )
    for order in ("uniform", "weighted"):
        found = cx.coordinate_descent(f, np.zeros(N), lb=0, order=order, key=jax.random.key(0))
        assert_allclose(found.x, scipy.optimize.nnls(A, b)[0], atol=1e-7)


def kinked(x, mu=0.0):
    return jnp.max(jnp.abs(x - CENTRE)) + mu / 2 * jnp.sum((x - CENTRE) ** 2)


def in_reach(x):
    return cx.project.ball(x, R, CENTRE)


@pytest.mark.parametrize("steps", [10, 2000])
def test_subgradient(steps):
    common = {"project": in_reach, "max_iter": steps}
    mean = cx.subgradient(kinked, START, step=R / steps**0.5, answer="average", **common)
    assert mean.status == cx.Status.COMPLETED
    assert_allclose(mean.value, kinked(mean.x))
    assert mean.value <= cx.bounds.subgradient(1, R).error(steps)
    best = cx.subgradient(
        kinked, START, args=(0.5,), step=lambda t: 4 / (t + 1), history=steps, **common
    )
    assert best.value == best.history.value.min()
    assert best.value <= cx.bounds.subgradient(1 + R / 2, mu=0.5).error(steps)


def test_the_default_step_needs_no_constants():
    runs = jax.vmap(lambda s: cx.subgradient(lambda x: s * kinked(x), START, max_iter=4000).x)(
        np.array([1e-8, 1, 1e8])
    )
    assert np.abs(runs - CENTRE).max() < 0.05


def test_regret():
    rounds = 400
    costs = np.random.default_rng(3).normal(size=(rounds, N)) + 0.3
    costs /= np.linalg.norm(costs, axis=1, keepdims=True)
    options = {"step": rounds**-0.5, "project": cx.project.ball}
    run = cx.online_gradient_descent(jnp.dot, np.zeros(N), costs, **options)
    regret = run.value + np.linalg.norm(costs.sum(axis=0))
    assert 0 < regret <= rounds * cx.bounds.online_gradient_descent(1, 1).error(rounds)
    x = np.zeros(N)
    for cost, wanted in zip(costs[:4], run.losses, strict=False):
        x, loss = cx.online_step(jnp.dot, x, cost, **options)
        assert_allclose(loss, wanted, atol=ROUNDING)


@pytest.mark.parametrize("by_importance", [False, True])
def test_sgd_in_expectation(by_importance):
    """A weighted median, with one heavy example that importance sampling sees for what it is."""
    points, weights = np.linspace(-1, 1, 21), np.append(np.ones(20), 12)
    G, steps = weights.mean() if by_importance else weights.max(), 900

    def f(x, batch):
        return jnp.mean(batch[1] * jnp.abs(x - batch[0]))

    def run(key):
        options = {"importance": weights} if by_importance else {"replace": True}
        options |= {"step": 2 / (G * steps**0.5), "batch_size": 1, "max_iter": steps}
        return cx.sgd(f, -1.0, (points, weights), key=key, answer="average", **options).value

    least = min(f(x, (points, weights)) for x in points)
    gaps = jax.vmap(run)(jax.random.split(jax.random.key(0), 32)) - least
    assert 0 < gaps.mean() <= cx.bounds.sgd(G, 2).error(steps)


def test_sgd_sees_each_example_once_an_epoch_and_matches_optax():
    seen = cx.sgd(
        lambda x, rows: -x[rows].sum(),
        np.zeros(8),
        np.arange(8),
        key=jax.random.key(0),
        step=1,
        batch_size=2,
        max_iter=13,
    )
    assert sorted(seen.x) == [3] * 6 + [4] * 2

    optimiser, start = optax.adam(0.1), {"w": jnp.ones(2), "b": jnp.zeros(())}

    def f(x, rows):
        return jnp.mean((rows @ x["w"] + x["b"] - 1) ** 2)

    rows, x, state = np.random.default_rng(4).normal(size=(5, 2)), start, optimiser.init(start)
    for _ in range(7):
        change, state = optimiser.update(jax.grad(f)(x, rows), state)
        x = optax.apply_updates(x, change)
    found = cx.sgd(f, start, rows, key=jax.random.key(0), optimizer=optimiser, epochs=7)
    jax.tree.map(assert_allclose, found.x, x)


@pytest.mark.parametrize(
    ("bound", "steps"),
    [
        (cx.bounds.subgradient(G=2, R=3), 3600),
        (cx.bounds.subgradient(G=2, mu=0.5), 161),
        (cx.bounds.gradient_descent(L=2, R=3), 360),
        (cx.bounds.squared_distance(L=20, mu=0.5, R=3), np.ceil(40 * np.log(90))),
        (cx.bounds.accelerated_gradient(L=2, R=3), 18),
        (cx.bounds.cg(L=9, mu=1, R=5), np.ceil(2 * np.log(100))),
    ],
)
def test_steps_for_an_error(bound, steps):
    assert bound.steps(0.1) == steps
    assert bound.error(steps) <= 0.1 + ROUNDING
