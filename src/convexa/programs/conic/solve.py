"""From a checked cone program to a differentiable `Solution` over its standard form."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import inputs
from convexa.core.control import nan_unless, vary_alike
from convexa.core.loop import Log, Recording
from convexa.core.solution import Solution
from convexa.core.status import RUNNING, Status, first_status, has_answer
from convexa.programs.conic import engine
from convexa.programs.conic.derivative import differentiable
from convexa.programs.conic.product import Cones
from convexa.programs.data import Data


class Limits(NamedTuple):
    """The traced options that every front end has."""

    mu: jax.Array | None
    tol: jax.Array
    max_iter: jax.Array


def checked_options(
    name: str,
    dtypes: tuple[Any, Any],
    smooth: Any,
    method: str,
    tol: Any,
    max_iter: Any,
    *shown: Any,
) -> tuple[Limits, Recording]:
    """`dtypes` are the working one and the result's. The rest say what to record."""
    (dtype, result), (history, iterates, progress) = dtypes, shown
    inputs.one_of("method", method, "auto", "interior_point")
    limits = Limits(
        inputs.smoothing(smooth, dtype), inputs.tolerance(tol, dtype), inputs.budget(max_iter)
    )
    return limits, Recording.of(name, history, iterates, progress, result)


def run(
    data: Data,
    cones: Cones,
    warm: Any,
    limits: Limits,
    recording: Recording,
    *,
    dualised: bool = False,
    fault: Any = RUNNING,
) -> tuple[engine.Outcome, Log]:
    """The engine's outcome, with no derivative. `warm` is x and the multipliers."""
    for alpha in jax.tree.leaves(cones):
        fault = first_status(
            (~jnp.all((alpha > 0) & (alpha < 1)), Status.INVALID_INPUT), otherwise=fault
        )
    options = engine.Options(
        limits.mu, warm, limits.tol, limits.max_iter, jnp.asarray(fault, jnp.int32)
    )
    log = recording.log(data.h if dualised else data.q)
    outcome, log = engine.solve(
        *vary_alike(lax.stop_gradient((data, cones, options, log))), dualised
    )
    log.close(outcome.point.residual)
    return outcome, log


def report(
    answer: tuple[jax.Array, jax.Array, Any], offset: jax.Array, outcome: engine.Outcome, log: Log
) -> Solution:
    """The `Solution` with this x, value and dual, and the proof by rows."""
    x, value, dual = answer
    x, value, dual = nan_unless(has_answer(outcome.status), (x, value + offset, dual))
    history = log.history and log.history._replace(
        value=log.history.value + lax.stop_gradient(offset)
    )
    last = outcome.point.x * outcome.units.scaling.column
    figures = (outcome.status, log.iterations, outcome.point.residual, last, outcome.proof, history)
    return Solution(x, value, dual, *figures)


def solve(data: Data, cones: Cones, warm: Any, limits: Limits, recording: Recording) -> Solution:
    """The solution, whose `dual` has one entry for each row of the standard form."""
    data, cones, limits = vary_alike((data, cones, limits))
    outcome, log = run(data, cones, warm, limits, recording)
    x, z, value = differentiable(data, cones, limits.mu, outcome)
    return report((x, value, z), data.offset, outcome, log)
