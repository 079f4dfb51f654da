"""From `minimize`'s constraints to a differentiable `Solution`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.batching import one_by_one
from convexa.core.closure import hoist, vector_like
from convexa.core.control import nan_unless, vary_alike
from convexa.core.implicit import guard_failures
from convexa.core.solution import Dual, Solution, with_dtype
from convexa.core.status import has_answer
from convexa.descent.regions import Box, Region
from convexa.descent.solve import Settings
from convexa.descent.task import Task
from convexa.programs import nonlinear, sequential
from convexa.programs.data import Data, name_rows
from convexa.programs.front import checked_data


def solve_constrained(
    task: Task, region: Region, A: Any, b: Any, ineq: Any, tol: Any, max_iter: Any, *recording: Any
) -> Any:
    """The `Solution`, and the aux if the task has one."""
    if ineq is not None and not callable(ineq):
        raise TypeError(f"ineq must be a function, called as ineq(x, *args), but is {ineq!r}")
    dtype, n = task.x0.dtype, task.layout.size
    given = {"A": A, "b": b, "offset": 0, "x0": np.zeros(n)} | (
        region._asdict() if isinstance(region, Box) else {}
    )
    arrays = {
        name: inputs.cast(inputs.as_array(name, part), dtype)
        for name, part in given.items()
        if part is not None
    }

    def rows(x: jax.Array) -> Any:
        result = x[:0] if ineq is None else ineq(task.layout.restore(x), *task.args)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), result)

    g = hoist(rows, vector_like(task.x0))
    count = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(g, task.x0)))
    inputs.refuse_past_dense_limit(
        "this program", (count + np.size(arrays.get("b", [])) + 3 * n, n)
    )
    limits = (inputs.tolerance(tol, dtype, may_be_zero=True), inputs.budget(max_iter))
    settings = Settings.of("minimize", task, None, *recording)
    result = _solve(task.objective(), g, checked_data(arrays, "x0"), task.x0, *limits, settings)
    return result if task.has_aux else result[0]


def _value(f: Partial, x: jax.Array) -> jax.Array:
    return f(x)[0]


def _flat(g: Partial, x: jax.Array) -> jax.Array:
    """The last row is idle, since the engines need one."""
    return jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(g(x))), jnp.full(1, -jnp.inf, x.dtype)])


@devices.solver("settings")
def _solve(
    f: Partial,
    g: Partial,
    linear: Data,
    x0: jax.Array,
    tol: jax.Array,
    max_iter: jax.Array,
    settings: Settings,
) -> tuple[Solution, Any]:
    f, g, linear, x0, tol, max_iter = vary_alike((f, g, linear, x0, tol, max_iter))
    program = nonlinear.Program(Partial(_value, f), Partial(_flat, g), linear)
    if linear.lb is not None and linear.ub is not None:
        x0 = jnp.where(linear.lb <= linear.ub, jnp.clip(x0, linear.lb, linear.ub), x0)
    fixed = lax.stop_gradient(
        (program, x0, tol, max_iter, vary_alike(settings.recording.log(x0), x0))
    )
    point, residual, status, log = one_by_one(sequential.solve)(*fixed)
    log.close(residual)

    found = has_answer(status)
    x, y, value = nonlinear.differentiable(program, None, point, status)
    aux = guard_failures(lambda data: (data[0](data[1])[1], data[2]), (f, x, found))
    weights = program.weights(y)
    eq, ineq, lb, ub = name_rows(linear._replace(h=weights), y)
    by_row = ravel_pytree(lax.stop_gradient(g)(point.x))[1](ineq[:-1])
    dual = Dual(eq, by_row, settings.layout.restore(lb), settings.layout.restore(ub))
    x, value, dual, aux = nan_unless(found, (x, value, dual, aux))
    solution = Solution(
        x, value, dual, status, log.iterations, residual, point.x, history=log.history
    )
    return with_dtype(settings.layout.restore_solution(solution), settings.recording.dtype), aux
