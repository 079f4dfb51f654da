"""Newton's method, on the Hessian or on its products."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import inputs
from convexa.core.batching import where_needed
from convexa.core.control import choose, while_loop
from convexa.core.dense import (
    clamp,
    diagonal,
    dot,
    epsilon,
    inner,
    inverse_cholesky,
    largest,
    power_of_two,
    quotient,
    reciprocal,
    rescale,
    unit_of,
)
from convexa.core.eigen import eigh
from convexa.core.implicit import finite_part
from convexa.core.inputs import Array
from convexa.core.status import RUNNING
from convexa.core.trees import pytree
from convexa.descent.face import Face
from convexa.descent.line_search import first_step, search
from convexa.descent.problem import Method, Point, Problem, State
from convexa.descent.regions import Region
from convexa.descent.solve import solve
from convexa.descent.task import Task
from convexa.linalg import jacobians
from convexa.linalg.definite import is_invertible, solve_definite
from convexa.linalg.methods import ConjugateGradient, Descent
from convexa.linalg.system import identity


def _newton_system(region: Region, at: Point, times: Partial) -> tuple[Face, jax.Array, jax.Array]:
    """The free entries, with the Hessian and the gradient on them."""
    H = finite_part(jacobians.materialise(times, at.x))
    face = Face.near(region, at, lax.stop_gradient(reciprocal(diagonal(H), 0)))
    return face, face.restrict_matrix(H), face.restrict(at.gradient)


def _dense_direction(problem: Problem, at: Point) -> tuple[jax.Array, jax.Array]:
    """−H⁻¹g, with H shifted if it is not definite, and whether H has a negative eigenvalue."""
    face, H, g = _newton_system(problem.region, at, problem.curvature(at.x))
    fixed = lax.stop_gradient((H, at._replace(gradient=g)))
    T = inverse_cholesky(fixed[0])
    unshifted = (T, jnp.zeros_like(g), jnp.zeros_like(g), jnp.bool(False))
    T, shift, escape, saddle = where_needed(~is_invertible(fixed[0], T), _mend, fixed, unshifted)
    if problem.unrolled:
        step = solve_definite(H + jnp.diag(shift), T, g, jnp.bool(True))
        return face.complete(escape - step), saddle
    return face.complete(escape - dot(T, dot(g, T))), saddle


def _mend(args: tuple[jax.Array, Point]) -> tuple:
    """A shift that makes H definite, with its factor, and a way off a saddle where g gives none."""
    H, at = args
    eps, units = epsilon(H), jacobians.units_of(H)
    values, V = eigh(rescale(units, H, units))
    least, most, lowest = jnp.min(values), largest(values), V[:, jnp.argmin(values)]
    flat = 1 / (first_step(at, at.gradient) / units[0] ** 2)
    shift = jnp.maximum(power_of_two(jnp.abs(least)) * 4, power_of_two(most) * eps**0.75)
    shift = jnp.where(most > 0, shift, flat)
    T = units[:, None] * V * lax.rsqrt(values + shift)[None, :]

    saddle = least < -(eps**0.5) * most
    pull, reach = largest(units * at.gradient), largest(at.x / units)
    slope = inner(units * at.gradient, lowest)
    nudge = power_of_two(
        jnp.maximum(jnp.where(reach > 0, reach, 1 / units[0]) * eps**0.25, pull / shift)
    )
    hidden = saddle & (jnp.abs(slope) <= 1e-3 * jnp.maximum(pull, nudge * shift))
    escape = jnp.where(hidden, jnp.where(slope > 0, -nudge, nudge), 0) * units * lowest
    return T, shift / units**2, escape, saddle


def _truncated_direction(problem: Problem, at: Point, accuracy: jax.Array) -> jax.Array:
    """−H⁻¹g by CG, which stops early at a direction of no curvature."""
    times, unit = problem.curvature(at.x), unit_of(at.gradient)
    pull = problem.region.unbalanced(at.x, at.gradient, unit) / unit
    scale = quotient(inner(pull, pull), inner(pull, finite_part(times(pull))))
    face = Face.near(problem.region, at, scale)
    method = ConjugateGradient(
        Partial(lambda v: face.restrict(finite_part(times(v)))), Partial(identity)
    )
    first = method.start(-face.restrict(pull))

    def unfinished(carry: tuple[Descent, jax.Array]) -> jax.Array:
        state, count = carry
        inexact = state.rMr > accuracy**2 * first.rMr
        return (state.status == RUNNING) & inexact & (count < 10 + 2 * len(pull))

    end = while_loop(unfinished, lambda c: (method.step(c[0]), c[1] + 1), (first, jnp.int32(0)))[0]
    downhill = first.r * first_step(at, first.r)
    return face.complete(jnp.where(largest(end.x) > 0, unit * end.x, downhill))


@pytree
class Newton(Method):
    """Search along −H⁻¹g."""

    patience: ClassVar[int] = 1
    stamina: ClassVar[int] = 1000

    def start(self, problem: Problem, at: Point) -> State:
        return State.first(at, jnp.ones_like(at.value))

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        direction, saddle = _dense_direction(problem, state.at)
        new = search(problem, state, direction, "wolfe", at_rest=1.0)
        return new._replace(step=state.step, saddle=saddle & ~new.stuck)

    def remaining(self, old: State, new: State, span: jax.Array) -> jax.Array:
        """The error shrinks as the gradient did, but no faster than quadratically."""
        shrinkage = jnp.maximum(new.size / old.size, new.moved / largest(new.x))
        return jnp.where(shrinkage < 1, shrinkage * new.moved, new.moved)


@pytree
class UndampedNewton(Newton):
    """Full steps, with no value of f and no search, for as long as they are plainly converging.

    The memory is Newton's decrement, gᵀH⁻¹g. A step that does not lower it is taken back.
    """

    def start(self, problem: Problem, at: Point) -> State:
        return Newton.start(self, problem, at)._replace(memory=jnp.full_like(at.value, jnp.inf))

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        gradient, times = jax.linearize(problem.gradient, state.x)
        at = Point(state.x, state.at.value, gradient)
        face, H, g = _newton_system(problem.region, at, times)
        T = inverse_cholesky(H)
        direction = face.complete(-dot(T, dot(g, T)))
        decrement = -inner(gradient, direction)
        x = problem.region.nearest(at.x + direction, state.step)
        size = largest(problem.region.unbalanced(at.x, gradient, state.step))
        new = state._replace(x=x, at=at, size=size, moved=largest(x - at.x), memory=decrement)
        back = state._replace(x=state.at.x, stuck=jnp.bool(True), saddle=count == 0)
        return choose(is_invertible(H, T) & (decrement < 0.8 * state.memory), new, back)

    def remaining(self, old: State, new: State, span: jax.Array) -> jax.Array:
        """If the steps shrink quadratically, this is the next."""
        return jnp.where(new.moved < old.moved, new.moved * (new.moved / old.moved) ** 2, new.moved)

    def successor(self) -> Method:
        return Newton()

    def turns(self, n: int) -> int:
        return 30

    def marches_in_step(self, n: int) -> bool:
        return n <= 8


@pytree
class NewtonCG(Newton):
    """The memory is the accuracy that CG is next asked for, which follows the rate of progress."""

    def start(self, problem: Problem, at: Point) -> State:
        return Newton.start(self, problem, at)._replace(memory=jnp.full_like(at.value, 0.25))

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        direction = _truncated_direction(
            problem, state.at, jnp.where(state.step > 0, state.memory, 1)
        )
        new = search(problem, state, direction, "wolfe")
        accuracy = clamp(quotient(new.size, state.size), epsilon(new.size) ** 0.5, 0.25)
        return new._replace(step=state.step, memory=accuracy)


def newton(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    lb: Any = None,
    ub: Any = None,
    hessian: str = "auto",
    has_aux: bool = False,
    tol: Array = None,
    max_iter: Array = None,
    unroll: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise f by damped Newton steps: x ← x − t·∇²f(x)⁻¹∇f(x). See `minimize`.

    Args:
        hessian: `"dense"` factors the Hessian, shifts it where it is indefinite, and steps off
            saddles. `"cg"` uses only its products. `"auto"` is dense up to 256 variables.

    Example:
        >>> rosenbrock = lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        >>> print(cx.newton(rosenbrock, [-1.2, 1]).x)
        [1. 1.]
    """
    inputs.one_of("hessian", hessian, "auto", "dense", "cg")
    task = Task.of(f, x0, args, has_aux)
    n = task.layout.size
    dense = hessian == "dense" or (hessian == "auto" and (n <= 256 or unroll))
    if dense:
        inputs.refuse_past_dense_limit("the Hessian", (n, n))
    elif unroll:
        raise ValueError('unroll=True cannot differentiate truncated CG: use hessian="dense"')
    region = task.box(lb, ub)
    return solve(
        "newton",
        task,
        Newton() if dense else NewtonCG(),
        region,
        tol,
        max_iter,
        unroll,
        history,
        iterates,
        progress,
    )
