"""From checked data to a differentiable `Solution`."""

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import devices
from convexa.core.control import nan_unless, vary_alike
from convexa.core.dense import epsilon, largest
from convexa.core.loop import Recording
from convexa.core.solution import Dual, Solution, with_dtype
from convexa.core.status import has_answer
from convexa.programs import engines
from convexa.programs.data import Certificate, Data, name_rows, stack_rows, standard_form
from convexa.programs.derivative import differentiable
from convexa.programs.problem import Point


@devices.solver("method", "recording")
def solve_program(
    data: Data,
    mu: jax.Array | None,
    init: tuple[jax.Array, Dual | None] | None,
    tol: jax.Array,
    max_iter: jax.Array,
    method: str,
    recording: Recording,
) -> Solution:
    """Solve without derivatives, then attach those of the solution."""
    data, mu, init, tol, max_iter = vary_alike((data, mu, init, tol, max_iter))
    given = data = data.with_full_bounds()
    if not (len(data.b) or len(data.h) or data.signs()):
        data, init = _with_an_idle_row(data), None
    fixed, fixed_mu, init, tol = lax.stop_gradient((data, mu, init, tol))
    log = recording.log(fixed.q)
    warm = None if init is None else warm_start(fixed, *init)
    options = engines.Options(fixed_mu, warm, tol, max_iter)
    outcome, proof, log = engines.solve(fixed, options, method, log)
    log.close(outcome.residual)

    x, y, value = differentiable(data, mu, outcome)
    answer = (x, value + data.offset, name_rows(given, y))
    x, value, dual = nan_unless(has_answer(outcome.status), answer)
    history = log.history
    solution = Solution(
        x,
        value,
        dual,
        status=outcome.status,
        iterations=log.iterations,
        residual=outcome.residual,
        last=outcome.point.x,
        certificate=Certificate(*name_rows(given, proof.weights), proof.ray),
        history=history and history._replace(value=history.value + fixed.offset),
    )
    return with_dtype(solution, recording.dtype)


def _with_an_idle_row(data: Data) -> Data:
    """The engines need a row to index, even if it is switched off."""
    off = jnp.full(1, jnp.inf, data.q.dtype)
    return vary_alike(data._replace(G=jnp.zeros_like(data.q)[None], h=off, soft=None))


def warm_start(data: Data, x: jax.Array, dual: Dual | None) -> Point:
    """Read the tight rows off the multipliers or, if there are none, off x."""
    problem = standard_form(data)
    if dual is None:
        y, slack = jnp.zeros_like(problem.b), problem.b - problem.C.times(x)
        size = problem.C.row_terms(x) + jnp.abs(problem.b)
        tight = slack <= epsilon(x) ** 0.5 * size
    else:
        y = stack_rows(data, dual)
        tight = (y > 0) & (y < problem.upper)
    x, y = (jnp.where(jnp.isfinite(largest(part)), part, 0) for part in (x, y))
    return Point(x, y, problem.equality | (tight & problem.live))
