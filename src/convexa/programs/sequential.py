"""Sequential quadratic programming: solve the program's model at x, and search towards its answer.

If the program is convex, its model's constraints are weaker than its own, so a model that is
infeasible proves the program so. Where the steps fail without such a proof, a second run looks for
the least violation, and a positive one is the proof.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.control import choose, while_loop
from convexa.core.dense import dot, epsilon, inner, largest, noise, reciprocal, unit_of
from convexa.core.implicit import finite_part
from convexa.core.inputs import NO_BUDGET, default_tol
from convexa.core.loop import Log, Snapshot, final_status, iterate
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs import engines
from convexa.programs.data import Data, is_invalid, standard_form
from convexa.programs.nonlinear import Program
from convexa.programs.optimality import Units, judge
from convexa.programs.problem import Point
from convexa.programs.scaling import equilibrate

_STEPS = 500
_MOST_FAILURES = 24
_ARMIJO = 1e-4


class _State(NamedTuple):
    """An iterate with its multipliers.

    Attributes:
        damping: Added to the model's Hessian while that alone does not hold the step.
        prices: Of each row's violation, in the merit function.
        moved: The length of the last full step.
        failures: Models in a row that gave next to no step.
    """

    point: Point
    residual: jax.Array
    damping: jax.Array
    prices: jax.Array
    moved: jax.Array
    failures: jax.Array
    status: jax.Array


def _violations(program: Program, x: jax.Array) -> jax.Array:
    excess = program.g(x)
    rows = standard_form(
        program.with_rows(None, x, jnp.zeros((len(excess), len(x)), x.dtype), -excess)
    )
    return rows.wrong_side(rows.C.times(x) - rows.b, jnp.zeros_like(rows.b))


def _residual(model: Data, point: Point) -> jax.Array:
    """The model's optimality conditions at x are the program's own."""
    problem = standard_form(model)
    scaling = equilibrate(problem, forget_units=jnp.bool(True))
    verdict = judge(scaling.apply(problem), scaling.to_scaled(point), Units())
    # The judge may round x to zero or to a bound, where the model need not hold.
    shift = largest(verdict.point.x * scaling.column - point.x)
    rounded = shift > epsilon(point.x) ** 0.5 * largest(point.x)
    return jnp.where(rounded, jnp.inf, verdict.residual)


def _search(
    program: Program, x: jax.Array, move: jax.Array, prices: jax.Array, trusted: jax.Array
) -> jax.Array:
    """The share of the move that lowers f plus the priced violations, or zero."""

    def merit(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return program.f(x), inner(prices, _violations(program, x))

    (value, penalty), (slope, _) = jax.jvp(merit, (x,), (move,))
    rounding = 64 * epsilon(x) * (jnp.abs(value) + penalty)

    def shorten(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        t = carry[0]
        end = x + t * move
        total, gradient = jax.value_and_grad(lambda x: sum(merit(x)))(end)
        finite = jnp.isfinite(total + largest(gradient))
        fell = total - value - penalty <= _ARMIJO * t * jnp.minimum(slope - penalty, 0) + rounding
        done = finite & (fell | trusted)
        # A full step often ends on a bound where f is not defined, so the next falls just short.
        shorter = jnp.where(jnp.all(end == x), 0, t * jnp.where(~finite & (t == 1), 0.9, 0.4))
        return jnp.where(done, t, shorter), done | (shorter == 0)

    whole = (jnp.ones_like(value), largest(move) == 0)
    return while_loop(lambda carry: ~carry[1], shorten, whole)[0]


def _advance(program: Program, tol: jax.Array, state: _State) -> _State:
    x, y, tight = state.point
    model, eye = program.model(x, y), jnp.eye(len(x), dtype=x.dtype)
    residual = _residual(model, state.point)
    assert model.P is not None
    damped = model._replace(P=model.P + state.damping * eye, q=model.q - state.damping * x)
    options = engines.Options(
        None, state.point, jnp.full_like(tol, default_tol(x.dtype)), jnp.int32(NO_BUDGET)
    )
    found = engines.solve(damped, options, "auto", Log.silent())[0]
    usable = found.status == Status.SOLVED.value
    move = jnp.where(usable, found.point.x - x, 0)
    prices = jnp.where(usable, 2 * jnp.abs(found.point.y), 0)
    prices = jnp.maximum(prices, (prices + state.prices) / 2)
    # Near the answer the merit can reject good steps, but there each is far shorter than the last.
    length, extent = largest(move), largest(x)
    trusted = (length <= state.moved / 2) & (length <= extent / 64) | (
        length <= epsilon(x) ** 0.5 * extent
    )
    t = jnp.where(usable, _search(program, x, move, prices, trusted), 0)

    goal = found.point
    point = choose(t == 1, goal, Point(x + t * move, y + t * (goal.y - y), tight | goal.tight))
    pull = largest(model.q + dot(model.P, x))
    natural = jnp.maximum(
        jnp.where(pull > 0, pull, 1) * reciprocal(extent), epsilon(x) ** 0.5 * largest(model.P)
    )
    damping = jnp.where(
        t > 0,
        jnp.where(t == 1, state.damping / 8, state.damping),
        jnp.maximum(8 * state.damping, natural),
    )
    damping = jnp.where((damping < 1e-4 * largest(model.P)) & (t == 1), 0, damping)
    failures = jnp.where(t > 1e-3, 0, state.failures + 1)
    # A small residual beside a large x means little until the steps have shrunk too.
    settled = (length <= epsilon(x) ** 0.5 * extent) | (length >= state.moved) | ~usable
    solved = (residual <= tol) & settled
    status = first_status(
        (solved, Status.SOLVED),
        (found.status == Status.INFEASIBLE.value, Status.INFEASIBLE),
        (extent > jnp.finfo(x.dtype).max ** 0.25, Status.DIVERGED),
        (
            (failures > _MOST_FAILURES) | (found.status == Status.INVALID_INPUT.value),
            Status.NOT_CONVERGED,
        ),
    )
    last_gain = solved & (t == 1) & (state.damping == 0) & (length < state.moved)
    point = choose((t > 0) & ~solved | last_gain, point, state.point)
    return _State(
        point, residual, damping, prices, jnp.where(t == 1, length, jnp.inf), failures, status
    )


def _objective(
    f: Partial, g: Partial, weights: jax.Array, relaxed: jax.Array, x: jax.Array
) -> jax.Array:
    return jax.lax.cond(
        relaxed, lambda: jnp.sum(jnp.maximum(weights * finite_part(g(x)), 0) ** 2), lambda: f(x)
    )


def _rows(g: Partial, relaxed: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(relaxed, -jnp.inf, g(x))


def solve(
    program: Program, x0: jax.Array, tol: jax.Array, max_iter: jax.Array, log: Log
) -> tuple[Point, jax.Array, jax.Array, Log]:
    """The last point, its residual, the status and the log."""
    f, g, linear = program
    blank, worst = jnp.zeros_like(_violations(program, x0)), jnp.full_like(tol, jnp.inf)
    # A norm has no gradient at zero, which is a common start.
    kinked = ~jnp.isfinite(largest(jax.jacrev(g)(x0)))
    x0 += jnp.where(kinked, 1e-3 * unit_of(x0) * noise(1, x0)[0], 0)
    model = program.model(x0, blank)
    equality = standard_form(model).equality
    valid = ~is_invalid(model) & jnp.isfinite(f(x0)) & (tol >= 0) & (max_iter >= 0)

    def fresh(x: jax.Array, status: jax.Array) -> _State:
        return _State(Point(x, blank, equality), worst, 0 * tol, blank, worst, jnp.int32(0), status)

    def run(carry: tuple[_State, jax.Array, Log]) -> tuple[_State, jax.Array, Log]:
        before, runs, log = carry
        relaxed, x = runs > 0, before.point.x
        sizes = jnp.abs(g(x)) + dot(jnp.abs(jax.jacrev(g)(x)), jnp.abs(x))
        weights = reciprocal(sizes)
        asked = Program(
            Partial(_objective, f, g, weights, relaxed), Partial(_rows, g, relaxed), linear
        )
        state, log = iterate(
            lambda state: _advance(asked, tol, state),
            fresh(x, jnp.int32(RUNNING)),
            lambda state: Snapshot(f(state.point.x), state.residual, state.point.x),
            log,
            jnp.minimum(max_iter, log.iterations + _STEPS),
        )
        apart = (
            jnp.max(weights * g(state.point.x), where=weights > 0, initial=0) > epsilon(x) ** 0.25
        )
        proved = (state.status == Status.SOLVED.value) & apart
        status = jnp.where(proved, Status.INFEASIBLE.value, before.status)
        return choose(relaxed, before._replace(status=status), state), runs + 1, log

    def unfinished(carry: tuple[_State, jax.Array, Log]) -> jax.Array:
        state, runs, log = carry
        open_question = (state.status == RUNNING) | (state.status == Status.NOT_CONVERGED.value)
        return open_question & (runs < 2) & (log.iterations < max_iter)

    start = fresh(x0, first_status((~valid, Status.INVALID_INPUT)))
    state, _, log = while_loop(unfinished, run, (start, jnp.int32(0), log))
    return state.point, state.residual, final_status(state.status, log, max_iter), log
