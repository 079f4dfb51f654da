"""Batched CVXPY layers, with the gradient of ½‖x‖² in the parameters."""

from collections.abc import Callable
from typing import Any

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
from cvxpylayers.jax import CvxpyLayer

from benchmarks.harness import Entrant, Run, compiled, race
from convexa.cvxpy import layer


def _race(run: Run, problem: Any, x: Any, values: dict[Any, np.ndarray]) -> None:
    parameters, data = list(values), [jnp.asarray(value) for value in values.values()]

    def gradient(solve: Callable[..., Any]) -> Callable[..., jax.Array]:
        slopes = jax.grad(lambda data: jnp.sum(solve(*data)[0] ** 2) / 2)
        return lambda data: slopes(data)[0]

    def theirs(solver: str, **options: float) -> Callable[..., jax.Array]:
        made = CvxpyLayer(problem, parameters, [x], solver=solver)
        return gradient(lambda *data: made(*data, solver_args=options))

    ours = layer(problem, parameters, [x])
    by_diffcp = theirs("DIFFCP", eps=1e-7)
    entrants = [
        compiled("convexa", gradient(jax.vmap(lambda *data: ours(*data).x)), data),
        Entrant("with diffcp", lambda: jax.block_until_ready(by_diffcp(data))),
        compiled("with moreau", theirs("MOREAU"), data),
    ]
    race(
        run._replace(turns=3),
        entrants,
        np.asarray(theirs("DIFFCP", eps=1e-11, mode="dense")(data)),
        1e-2,
        1e-1,
    )


def qp_layer(run: Run, count: int, n: int) -> None:
    """BATCH,N: least squares over a simplex, with twice as many rows."""
    x, A, b = cp.Variable(n), cp.Parameter((2 * n, n)), cp.Parameter(2 * n)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(A @ x - b)), [x >= 0, cp.sum(x) == 1])
    _race(run, problem, x, {b: run.normal(count, 2 * n), A: run.normal(count, 2 * n, n)})


def socp_layer(run: Run, count: int, n: int) -> None:
    """BATCH,N: portfolios under a cap on risk."""
    x, F, gain = cp.Variable(n), cp.Parameter((n, n)), cp.Parameter(n)
    rules = [x >= 0, cp.sum(x) == 1, cp.norm(F @ x) <= 2]
    values = {gain: run.normal(count, n), F: run.normal(count, n, n)}
    _race(run, cp.Problem(cp.Maximize(gain @ x), rules), x, values)


WORKLOADS = {
    "qp-layer": (qp_layer, ("128,10", "32,40")),
    "socp-layer": (socp_layer, ("128,10", "32,40")),
}
