"""A minimiser's optimality condition, stated for the implicit rule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core.implicit import guarded, implicit_root, optimal_value
from convexa.core.operators import transposed
from convexa.core.status import has_answer
from convexa.descent.driver import Outcome
from convexa.descent.problem import Problem
from convexa.descent.regions import Box, Proximal
from convexa.linalg import jacobians


class _Piece(NamedTuple):
    """Which piece of the solution map we are on."""

    movable: jax.Array | None
    low: jax.Array | None
    step: jax.Array
    tol: jax.Array
    found: jax.Array


def sits_low(box: Box, x: jax.Array, gradient: jax.Array) -> jax.Array:
    """The entries that the lower bound holds. A fixed one belongs to the side that pushes."""
    return (x <= box.lb) & ((gradient > 0) | (x < box.ub))


def _piece(problem: Problem, outcome: Outcome, tol: jax.Array) -> _Piece:
    region, (x, verdict, status) = lax.stop_gradient(problem.region), outcome
    movable = low = None
    if isinstance(region, Box):
        movable, low = region.movable(x, verdict.gradient), sits_low(region, x, verdict.gradient)
    return _Piece(movable, low, verdict.step, tol, has_answer(status))


def _following_bounds(x: jax.Array, problem: Problem, piece: _Piece) -> jax.Array:
    if not isinstance(problem.region, Box):
        return x
    return jnp.where(piece.movable, x, jnp.where(piece.low, *problem.region))  # type: ignore[arg-type]


def _condition(x: jax.Array, problem: Problem, piece: _Piece) -> jax.Array:
    gradient = problem.gradient(_following_bounds(x, problem, piece))
    if isinstance(problem.region, Proximal):
        return x - problem.region.nearest(x - piece.step * gradient, piece.step)
    return gradient if piece.movable is None else jnp.where(piece.movable, gradient, x)


def _apart(H: Partial, J: Partial, step: jax.Array, v: jax.Array) -> jax.Array:
    """v − J(v − step·Hv), summed so that a weak curvature is not lost beside v."""
    return (v - J(v)) + step * J(H(v))


def _jacobian(transpose: bool, x: jax.Array, problem: Problem, piece: _Piece) -> Partial:
    if isinstance(problem.region, Proximal):
        gradient, H = jax.linearize(problem.gradient, x)
        J = jax.linearize(
            lambda y: problem.region.nearest(y, piece.step), x - piece.step * gradient
        )[1]
        times: Any = Partial(_apart, H, J, piece.step)
    else:
        times = jax.linearize(lambda x: _condition(x, problem, piece), x)[1]
    return Partial(functools.partial(transposed, columns=len(x)), times) if transpose else times


def _inverse(
    transpose: bool, x: jax.Array, problem: Problem, piece: _Piece
) -> Callable[[jax.Array], jax.Array]:
    symmetric = not isinstance(problem.region, Proximal)
    make = Partial(functools.partial(_jacobian, transpose), x, problem, piece)
    return lambda v: jacobians.solve(make, v, piece.tol, piece.found, symmetric=symmetric)


def of_solution(problem: Problem, outcome: Outcome, tol: jax.Array) -> jax.Array:
    """The outcome's x as a function of the problem."""
    piece = _piece(problem, outcome, tol)
    forward, backward = (functools.partial(_inverse, flag) for flag in (False, True))
    lopsided = isinstance(problem.region, Proximal)
    root = implicit_root(
        guarded(_condition),
        forward,
        outcome.x,
        problem,
        piece,
        piece.found,
        backward if lopsided else None,
    )
    return _following_bounds(root, problem, piece)


def of_value(problem: Problem, x: jax.Array, outcome: Outcome) -> jax.Array:
    """The least value, whose first derivative needs no linear solve."""

    def lagrangian(x: jax.Array, problem: Problem, piece: _Piece) -> jax.Array:
        return problem.value(_following_bounds(x, problem, piece))

    piece = _piece(problem, outcome, outcome.verdict.residual)
    return optimal_value(guarded(lagrangian), outcome.verdict.value, x, problem, piece)
