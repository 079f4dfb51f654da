"""From a task and a method to a differentiable `Solution`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import devices, inputs
from convexa.core.control import nan_unless, vary_alike, zero_unless
from convexa.core.implicit import guard_failures
from convexa.core.loop import Recording
from convexa.core.solution import Dual, Solution, with_dtype
from convexa.core.status import Status, first_status, has_answer
from convexa.core.trees import Flattening
from convexa.descent import derivative, driver
from convexa.descent.problem import Method, Problem
from convexa.descent.regions import Box, Proximal, Region
from convexa.descent.task import Task
from convexa.sets.entrywise import has_room


class Settings(NamedTuple):
    """The options that shape the compiled program."""

    recording: Recording
    layout: Flattening
    steps: int | None  # Known only where the steps are differentiated.

    @classmethod
    def of(cls, name: str, task: Task, steps: int | None, *shown: Any) -> Settings:
        """From the options `history`, `iterates` and `progress`."""
        history, iterates, progress = shown
        return cls(Recording.of(name, history, iterates, progress, task.dtype), task.layout, steps)


def solve(
    name: str,
    task: Task,
    method: Method,
    region: Region,
    tol: Any,
    max_iter: Any,
    unroll: bool,
    *recording: Any,
) -> Any:
    """The `Solution`, and the aux if the task has one."""
    if unroll and max_iter is None:
        raise ValueError("unroll=True differentiates the steps, so max_iter must say how many")
    steps = inputs.static_count("max_iter", max_iter) if unroll else None
    problem = Problem(task.objective(), region, bool(unroll))
    limits = (inputs.tolerance(tol, task.x0.dtype, may_be_zero=True), inputs.budget(max_iter))
    result = _solve(problem, method, task.x0, *limits, Settings.of(name, task, steps, *recording))
    return result if task.has_aux else result[0]


@devices.solver("settings")
def _solve(
    problem: Problem,
    method: Method,
    x0: jax.Array,
    tol: jax.Array,
    max_iter: jax.Array,
    settings: Settings,
) -> tuple[Solution, Any]:
    problem, method, x0, tol, max_iter = vary_alike((problem, method, x0, tol, max_iter))
    tol, log = lax.stop_gradient(tol), vary_alike(settings.recording.log(x0), x0)
    if (steps := settings.steps) is None:
        fixed, method, x0 = lax.stop_gradient((problem, method, x0))
        outcome, log = driver.descend(fixed, method, _inside(fixed, x0), tol, max_iter, log)
        x = derivative.of_solution(problem, outcome, tol)
    else:

        def run(data: Any) -> tuple[Any, jax.Array]:
            problem, method, x0, tol, log = data
            ended = driver.unroll(problem, method, _inside(problem, x0), tol, steps, log)
            return ended, has_answer(ended[0].status)

        outcome, log = guard_failures(run, (problem, method, x0, tol, log))
        x, (outcome, log) = outcome.x, lax.stop_gradient((outcome, log))
    log.close(outcome.verdict.residual)

    status, found = outcome.status, has_answer(outcome.status)
    value, aux, dual = guard_failures(_readings, (problem, x, outcome.verdict.gradient, found))
    if settings.steps is None and not isinstance(problem.region, Proximal):
        value = derivative.of_value(problem, x, outcome)
    if isinstance(problem.region, Box):
        lb, ub = problem.region
        status = first_status(
            (jnp.any(jnp.isnan(lb) | jnp.isnan(ub)), Status.INVALID_INPUT),
            (~has_room(lb, ub), Status.INFEASIBLE),
            otherwise=status,
        )
    x, value, dual, aux = nan_unless(found, (x, value, dual, aux))
    if dual is not None:
        dual = Dual(x[:0], x[:0], *map(settings.layout.restore, dual))
    figures = (status, log.iterations, outcome.verdict.residual, outcome.x)
    solution = Solution(x, value, dual, *figures, history=log.history)
    return with_dtype(settings.layout.restore_solution(solution), settings.recording.dtype), aux


def _inside(problem: Problem, x0: jax.Array) -> jax.Array:
    """The start, moved into the region. It is NaN if there is no room."""
    region = problem.region
    x0 = region.nearest(x0, jnp.zeros((), x0.dtype))
    return jnp.where(has_room(*region), x0, jnp.nan) if isinstance(region, Box) else x0


def _readings(data: tuple[Problem, jax.Array, jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
    """The value, the aux and the bounds' multipliers at x."""
    problem, x, gradient, found = data
    dual = None
    if isinstance(problem.region, Box):
        force = problem.gradient(x)
        held = ~problem.region.movable(lax.stop_gradient(x), gradient)
        low = derivative.sits_low(problem.region, lax.stop_gradient(x), gradient)
        dual = zero_unless(held & low, force), zero_unless(held & ~low, -force)
    return (*problem.f(x), dual), found
