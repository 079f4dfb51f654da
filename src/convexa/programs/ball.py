"""The smallest ball around a set of points.

With w = r² − ‖c‖² it is a quadratic program: minimise ‖c‖² + w subject to ‖p‖² − 2pᵀc ≤ w. At most
d + 1 points hold the ball, so that program is solved on a few, and the farthest are swapped in.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import devices, inputs
from convexa.core.control import nan_unless, vary_alike, zero_unless
from convexa.core.dense import epsilon, unit_of
from convexa.core.implicit import finite_part
from convexa.core.inputs import NO_BUDGET, Array
from convexa.core.loop import Log, Recording, Snapshot, final_status, iterate
from convexa.core.solution import Solution, starting_point, with_dtype
from convexa.core.status import RUNNING, Status, first_status, has_answer
from convexa.programs import engines
from convexa.programs.data import Data
from convexa.programs.derivative import differentiable
from convexa.programs.problem import Outcome, Point

_ROUNDS = 1000
_LEAST_NEWCOMERS = 16


def enclosing_ball(
    points: Array,
    *,
    tol: Array = None,
    max_iter: Array = None,
    init: Solution | Array = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Minimise r subject to ‖c − points[i]‖ ≤ r. The options are those of `qp`.

    Each iteration reads the points once, and about five suffice in low dimension.

    Returns:
        A `Solution` whose `x` is the centre and whose `value` is the radius. Its `dual` weights
        each point: they sum to one, and average the points to the centre.

    Example:
        >>> ball = cx.enclosing_ball([[0, 0], [6, 8], [3, 5]])
        >>> print(ball.x, ball.value, ball.dual)
        [3. 4.] 5.0 [0.5 0.5 0. ]
    """
    arrays, result = inputs.promote({"points": points}, ("points",))
    points = arrays["points"]
    inputs.require_matrix("points", points.shape)
    if not points.size:
        raise ValueError(f"points is empty: it has shape {points.shape}")
    dimension = points.shape[1]
    inputs.refuse_past_dense_limit("this ball", (3 * dimension, dimension))
    init = starting_point(init, (dimension,), points.dtype, "like a point")
    recording = Recording.of("enclosing_ball", history, iterates, progress, result)
    return _solve(
        points, init, inputs.tolerance(tol, points.dtype), inputs.budget(max_iter), recording
    )


class _Round(NamedTuple):
    """The program's outcome on the `members`, and the points that are next to join them."""

    members: jax.Array
    outcome: Outcome
    newcomers: jax.Array
    farthest: jax.Array  # The greatest squared distance from the centre.
    status: jax.Array


def _program(points: jax.Array, members: jax.Array) -> Data:
    """A member that is listed twice counts once."""
    chosen, d = points[members], points.shape[1]
    repeated = jnp.any(jnp.tril(members[:, None] == members[None, :], -1), axis=1)
    last = jnp.eye(d + 1, dtype=points.dtype)[d]
    G = jnp.pad(-2 * chosen, ((0, 0), (0, 1)), constant_values=-1)
    h = jnp.where(repeated, jnp.inf, -jnp.sum(chosen**2, axis=1))
    return vary_alike(
        Data(jnp.diag(2 - 2 * last), last, G[:0], h[:0], G, h, None, None, None, 0 * last[0])
    )


def _farthest(points: jax.Array, centre: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The farthest point of each of `count` stretches, and the greatest squared distance."""
    distances = jnp.sum((points - centre[None, :]) ** 2, axis=1)
    length = -(-len(points) // count)
    padded = jnp.pad(distances, (0, length * count - len(points)), constant_values=-1)
    within = jnp.argmax(padded.reshape(count, -1), axis=1).astype(jnp.int32)
    found = jnp.minimum(within + length * jnp.arange(count, dtype=jnp.int32), len(points) - 1)
    return found, jnp.max(distances[found])


@devices.solver("recording")
def _solve(
    points: jax.Array,
    init: jax.Array | None,
    tol: jax.Array,
    max_iter: jax.Array,
    recording: Recording,
) -> Solution:
    points, init, tol, max_iter = vary_alike((points, init, tol, max_iter))
    (total, d), tol = points.shape, lax.stop_gradient(tol)
    valid = jnp.all(jnp.isfinite(points)) & (tol > 0) & (max_iter >= 0)
    origin = lax.stop_gradient(finite_part(points[0]))
    unit = unit_of(finite_part(points) - origin[None, :])
    moving = (finite_part(points) - origin[None, :]) / unit
    fixed = lax.stop_gradient(moving)
    kept = min(d + 1, total)
    joining = min(max(d + 1, _LEAST_NEWCOMERS), total)

    def swap(old: _Round) -> _Round:
        heaviest = lax.top_k(old.outcome.point.y, kept)[1]
        members = jnp.concatenate([old.members[heaviest], old.newcomers])
        options = engines.Options(None, None, tol, jnp.int32(NO_BUDGET))
        outcome = engines.solve(_program(fixed, members), options, "auto", Log.silent())[0]
        newcomers, farthest = _farthest(fixed, outcome.point.x[:d], joining)
        inside = jnp.max(jnp.sum((fixed[members] - outcome.point.x[None, :d]) ** 2, axis=1))
        # A point that is outside by ε can move the centre by √ε, so only rounding is let pass.
        excess = jnp.where(farthest > 0, 1 - inside / farthest, 0)
        close = (excess <= 4 * epsilon(tol)) | (excess <= tol) & (
            outcome.value <= old.outcome.value
        )
        status = first_status(
            (outcome.status != Status.SOLVED.value, Status.NOT_CONVERGED), (close, Status.SOLVED)
        )
        outcome = outcome._replace(residual=jnp.maximum(outcome.residual, excess))
        return _Round(members, outcome, newcomers, farthest, status)

    def observe(now: _Round) -> Snapshot:
        return Snapshot(
            unit * jnp.sqrt(now.farthest),
            now.outcome.residual,
            origin + unit * now.outcome.point.x[:d],
        )

    centre = fixed[0] if init is None else finite_part(lax.stop_gradient(init) - origin) / unit
    y, worst = jnp.zeros(kept + joining, points.dtype), jnp.full_like(tol, jnp.inf)
    blank = Outcome(Point(jnp.pad(centre, (0, 1)), y, y > 0), -worst, worst, jnp.int32(RUNNING))
    status = first_status((~valid, Status.INVALID_INPUT))
    first = _Round(y.astype(jnp.int32), blank, *_farthest(fixed, centre, joining), status)
    log = recording.log(origin)
    end, log = iterate(swap, first, observe, log, jnp.minimum(max_iter, _ROUNDS))
    log.close(end.outcome.residual)

    status = final_status(end.status, log, max_iter)
    found = has_answer(status)
    x, y, square = differentiable(
        _program(moving, end.members), None, end.outcome._replace(status=status)
    )
    # The radius covers every point, even if the budget ran out.
    square = square - lax.stop_gradient(square) + zero_unless(found, end.farthest)
    radius = jnp.where(square > 0, unit * jnp.sqrt(jnp.where(square > 0, square, 1)), 0)
    answer = (origin + unit * x[:d], radius, jnp.zeros(total, y.dtype).at[end.members].add(y))
    centre, radius, weights = nan_unless(found, answer)
    figures = (status, log.iterations, end.outcome.residual, observe(end).x)
    return with_dtype(
        Solution(centre, radius, weights, *figures, history=log.history), recording.dtype
    )
