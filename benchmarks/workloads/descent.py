"""Descent methods."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import optimistix
import scipy.optimize
import scipy.special
from jax import lax

import convexa as cx
from benchmarks.harness import Entrant, Run, compiled, race

Solver = Callable[..., jax.Array]


def _logistic(w: jax.Array, X: jax.Array, y: jax.Array, ridge: jax.Array) -> jax.Array:
    return jnp.mean(jnp.logaddexp(0, -y * (X @ w))) + ridge / 2 * w @ w


def _classification(run: Run, count: int, m: int, n: int) -> tuple[np.ndarray, ...]:
    X = run.normal(1 if run.shared else count, m, n)
    scores = (X @ run.normal(count, n, 1))[..., 0] * 2 / n**0.5
    y = np.sign(scores + run.rng.logistic(size=scores.shape)).astype(run.dtype)
    return X[0] if run.shared else X, y, (10 ** run.rng.uniform(-3, -1, count)).astype(run.dtype)


def _by_newton(X: np.ndarray, y: np.ndarray, ridge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The solutions, and the derivatives of their sums in ln(ridge)."""
    Z, w = np.float64(y[..., None] * X), np.zeros((len(y), X.shape[-1], 1))
    for _ in range(12):
        p = scipy.special.expit(-Z @ w)
        H = Z.mT @ (p * (1 - p) * Z) / y.shape[1] + ridge[:, None, None] * np.eye(X.shape[-1])
        w -= np.linalg.solve(H, ridge[:, None, None] * w - Z.mT @ p / y.shape[1])
    return w[..., 0], -ridge * np.linalg.solve(H, w).sum(axis=(1, 2))


def _by_optax(tol: float, w0: jax.Array, *data: jax.Array) -> jax.Array:
    optimiser = optax.lbfgs()

    def f(w: jax.Array) -> jax.Array:
        return _logistic(w, *data)

    def step(carry: tuple) -> tuple:
        w, state = carry
        value, g = optax.value_and_grad_from_state(f)(w, state=state)
        update, state = optimiser.update(g, state, w, value=value, grad=g, value_fn=f)
        return w + update, state

    def unfinished(carry: tuple) -> jax.Array:
        count, g = optax.tree.get(carry[1], "count"), optax.tree.get(carry[1], "grad")
        return (count == 0) | (count < 500) & (jnp.linalg.norm(g) > tol)

    return lax.while_loop(unfinished, step, (w0, optimiser.init(w0)))[0]


def _by_optimistix(method: Any, w0: jax.Array, *data: jax.Array) -> jax.Array:
    found = optimistix.minimise(
        lambda w, data: _logistic(w, *data), method, w0, data, max_steps=1000, throw=False
    )
    return found.value


def _by_scipy(X: np.ndarray, y: np.ndarray, ridge: float, tol: float) -> np.ndarray:
    def both(w: np.ndarray) -> tuple[float, np.ndarray]:
        margins = y * (X @ w.astype(X.dtype))
        slope = ridge * w - (y * scipy.special.expit(-margins)) @ X / len(y)
        return np.logaddexp(0, -margins).mean() + ridge / 2 * w @ w, slope

    options = {"ftol": 0, "gtol": tol}
    return scipy.optimize.minimize(
        both, np.zeros(X.shape[1]), (), "L-BFGS-B", True, options=options
    ).x


def minimize(run: Run, count: int, n: int, m: int) -> None:
    """BATCH,VARIABLES,SAMPLES: logistic regressions, alone and with the gradient in the ridge."""
    data, tol = _classification(run, count, m, n), run.tol
    # The peers' tolerances are those at which their errors come nearest to ours.
    solvers: dict[str, Solver] = {
        "convexa": lambda w0, *data: cx.minimize(_logistic, w0, args=data).x,
        "jaxopt L-BFGS": lambda *args: jaxopt.LBFGS(_logistic, tol=tol / 5).run(*args).params,
        "optimistix L-BFGS": functools.partial(_by_optimistix, optimistix.LBFGS(tol, tol)),
    }
    if n <= 100:
        solvers["jaxopt BFGS"] = lambda *args: jaxopt.BFGS(_logistic, tol=tol / 5).run(*args).params
        solvers["optimistix BFGS"] = functools.partial(_by_optimistix, optimistix.BFGS(tol, tol))

    def batched(solve: Solver, *data: jax.Array) -> jax.Array:
        from_zero = functools.partial(solve, jnp.zeros(n, run.dtype))
        return jax.vmap(from_zero, (None if run.shared else 0, 0, 0))(*data)

    def gradient(solve: Solver, X: jax.Array, y: jax.Array, ridge: jax.Array) -> jax.Array:
        return ridge * jax.grad(lambda ridge: batched(solve, X, y, ridge).sum())(ridge)

    def one_by_one() -> np.ndarray:
        matrices = np.broadcast_to(data[0], (count, m, n))
        return np.array(
            [_by_scipy(*each, tol / 5) for each in zip(matrices, *data[1:], strict=True)]
        )

    solution, slope = _by_newton(*data)
    alone = solvers | {"optax L-BFGS": functools.partial(_by_optax, tol / 5)}
    entrants = [compiled(name, functools.partial(batched, f), *data) for name, f in alone.items()]
    race(run, [*entrants, Entrant("SciPy L-BFGS-B", one_by_one)], solution, 1e-5, 1e-2)
    entrants = [
        compiled(name, functools.partial(gradient, f), *data) for name, f in solvers.items()
    ]
    race(run._replace(title=f"{run.title}, gradient"), entrants, slope, 1e-4, 1e-1)


def _squares(x: jax.Array, A: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum((A @ x - b) ** 2) / 2


def _race_first_order(
    run: Run, count: int, n: int, m: int, option: dict, peer: Any, parameter: Any
) -> None:
    """Each library's default search, without momentum and with it."""
    A, b = run.normal(count, m, n) / m**0.5, run.normal(count, m) / n**0.5
    x0 = jnp.zeros(n, run.dtype)

    def ours(method: Any, A: jax.Array, b: jax.Array) -> jax.Array:
        return method(_squares, x0.astype(A.dtype), args=(A, b), **option).x

    def theirs(accelerated: bool, tol: float, A: jax.Array, b: jax.Array) -> jax.Array:
        solver = peer(acceleration=accelerated, tol=tol, maxiter=5000)
        return solver.run(x0.astype(A.dtype), parameter, A, b).params

    reference = jax.vmap(functools.partial(theirs, True, 1e-13))(np.float64(A), np.float64(b))
    for method, accelerated in ((cx.gradient_descent, False), (cx.accelerated_gradient, True)):
        entrants = [
            compiled("convexa", jax.vmap(functools.partial(ours, method)), A, b),
            compiled("jaxopt", jax.vmap(functools.partial(theirs, accelerated, run.tol)), A, b),
        ]
        race(
            run._replace(title=f"{run.title}, {method.__name__}"),
            entrants,
            np.asarray(reference),
            1e-6,
            1e-3,
        )


def projected(run: Run, count: int, n: int, m: int) -> None:
    """BATCH,VARIABLES,ROWS: least squares over the simplex, and over x ≥ 0."""
    for ours, theirs, parameter in (
        (cx.project.simplex, jaxopt.projection.projection_simplex, 1.0),
        (cx.project.nonnegative, jaxopt.projection.projection_non_negative, None),
    ):
        peer = functools.partial(jaxopt.ProjectedGradient, _squares, theirs)
        named = run._replace(title=f"{run.title}, {ours.__name__}")
        _race_first_order(named, count, n, m, {"project": ours}, peer, parameter)


def proximal(run: Run, count: int, n: int, m: int) -> None:
    """BATCH,VARIABLES,ROWS: the lasso."""
    weight = 0.5 / n**0.5
    peer = functools.partial(jaxopt.ProximalGradient, _squares, jaxopt.prox.prox_lasso)
    option = {"prox": lambda x, step: cx.prox.l1(x, step * weight)}
    _race_first_order(run, count, n, m, option, peer, weight)


def sgd(run: Run, samples: int, width: int, batch: int) -> None:
    """SAMPLES,WIDTH,BATCH: ten epochs of Adam on a two-layer network, against a scan over optax."""
    data = (run.normal(samples, 20), run.normal(samples))
    start = {"hidden": run.normal(20, width) / 5, "output": run.normal(width) / width}
    optimiser, key, epochs = optax.adam(1e-3), jax.random.key(0), 10

    def loss(weights: Any, batch: Any) -> jax.Array:
        return jnp.mean(
            (jnp.tanh(batch[0] @ weights["hidden"]) @ weights["output"] - batch[1]) ** 2
        )

    def ours(start: Any, data: Any) -> jax.Array:
        options = {"optimizer": optimiser, "batch_size": batch, "epochs": epochs}
        return cx.sgd(loss, start, data, key=key, **options).x["output"][None]

    def by_hand(start: Any, data: Any) -> jax.Array:
        def step(carry: tuple, rows: jax.Array) -> tuple:
            gradient = jax.grad(loss)(carry[0], (data[0][rows], data[1][rows]))
            update, state = optimiser.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], update), state), None

        def epoch(carry: tuple, number: jax.Array) -> tuple:
            order = jax.random.permutation(jax.random.fold_in(key, number), samples)
            return lax.scan(step, carry, order[: samples // batch * batch].reshape(-1, batch))

        weights = lax.scan(epoch, (start, optimiser.init(start)), jnp.arange(epochs))[0][0]
        return weights["output"][None]

    entrants = [
        compiled("convexa", ours, start, data),
        compiled("scan over optax", by_hand, start, data),
    ]
    race(run, entrants, np.asarray(entrants[1].run()), 1e-9, 1e-3)


_FIRST_ORDER = ("256,10,30", "32,100,200", "1,1000,2000")
WORKLOADS = {
    "minimize": (minimize, ("512,5,100", "128,20,200", "32,100,500", "4,1000,2000")),
    "projected": (projected, _FIRST_ORDER),
    "proximal": (proximal, _FIRST_ORDER),
    "sgd": (sgd, ("4000,8,8", "10000,64,32", "20000,512,256")),
}
