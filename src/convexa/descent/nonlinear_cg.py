"""Nonlinear conjugate gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import inputs
from convexa.core.dense import inner, quotient, unit_of
from convexa.core.inputs import Array
from convexa.core.trees import STATIC, pytree
from convexa.descent.line_search import first_step, search
from convexa.descent.problem import Method, Point, Problem, State
from convexa.descent.regions import Free
from convexa.descent.solve import solve
from convexa.descent.task import Task

_OVERLAP = 0.2
"""Powell's restart: successive gradients that overlap by this much have lost their conjugacy."""


@pytree
class NonlinearCG(Method):
    """Search along p, then p ← −g + βp. The memory is p."""

    formula: str = dataclasses.field(metadata=STATIC)
    search: str = dataclasses.field(metadata=STATIC)

    def start(self, problem: Problem, at: Point) -> State:
        return State.first(at, first_step(at, at.gradient), -at.gradient)

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        p, new = state.memory, search(problem, state, state.memory, self.search)
        unit = unit_of(state.at.gradient)
        before, g = state.at.gradient / unit, new.at.gradient / unit
        square, overlap = inner(g, g), inner(g, before)
        top = square if self.formula == "fletcher_reeves" else jnp.maximum(square - overlap, 0)
        beta = quotient(top, inner(before, before))
        restart = (jnp.abs(overlap) >= _OVERLAP * square) | (beta * inner(g, p / unit) >= square)
        direction = jnp.where(restart | new.stuck, 0, beta) * p - new.at.gradient
        # Expect f to fall at first as it did along the last direction.
        step = new.step * quotient(-inner(before, p / unit), -inner(g, direction / unit))
        step = jnp.where(step > 0, jnp.minimum(step, 4 * new.step), first_step(new.at, direction))
        stuck = new.stuck & jnp.all(p == direction)
        return new._replace(memory=direction, step=lax.stop_gradient(step), stuck=stuck)


def nonlinear_cg(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    formula: str = "polak_ribiere",
    step: str = "wolfe",
    has_aux: bool = False,
    tol: Array = None,
    max_iter: Array = None,
    unroll: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise f along the directions p ← −∇f + βp, with restarts. See `minimize`.

    Args:
        formula: `"polak_ribiere"`, β = max(gᵀ(g − g′), 0)/g′ᵀg′, or `"fletcher_reeves"`,
            β = gᵀg/g′ᵀg′, where g′ is the gradient before.
        step: `"wolfe"`, or `"exact"`, with which a quadratic gets the iterates of `cg`.

    Example:
        >>> print(cx.nonlinear_cg(lambda x: jnp.exp(x) - 2 * x, 0).x)
        0.6931
    """
    inputs.one_of("formula", formula, "polak_ribiere", "fletcher_reeves")
    exact = inputs.one_of("step", step, "wolfe", "exact") == "exact"
    task = Task.of(f, x0, args, has_aux)
    method = NonlinearCG(formula, "exact" if exact else "strong")
    return solve(
        "nonlinear_cg", task, method, Free(), tol, max_iter, unroll, history, iterates, progress
    )
