"""Nesterov's accelerated gradient method, which with a proximal operator is FISTA."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from convexa.core import inputs
from convexa.core.control import choose
from convexa.core.dense import inner
from convexa.core.inputs import Array
from convexa.core.trees import STATIC, pytree
from convexa.descent.gradient import GradientDescent
from convexa.descent.problem import Point, Problem, State
from convexa.descent.regions import Proximal
from convexa.descent.solve import solve
from convexa.descent.step_rules import Scheduled, gradient_only, step_rule
from convexa.descent.task import Task


@pytree
class Accelerated(GradientDescent):
    """x ← a gradient step from y, then y ← x + β(x − the x before). The memory is Nesterov's θ."""

    mu: jax.Array | None
    restart: bool = dataclasses.field(metadata=STATIC)

    def start(self, problem: Problem, at: Point) -> State:
        return GradientDescent.start(self, problem, at)._replace(memory=jnp.ones_like(at.value))

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        new = GradientDescent.advance(self, problem, state, count)
        y, momentum, theta = state.at, new.x - state.x, state.memory
        next_theta = (1 + jnp.sqrt(1 + 4 * theta**2)) / 2
        beta = (theta - 1) / next_theta
        if self.mu is not None:
            rate = jnp.sqrt(jnp.minimum(self.mu * new.step, 1))
            beta = (1 - rate) / (1 + rate)
        if self.restart:
            uphill = y.x - new.x if isinstance(problem.region, Proximal) else y.gradient
            overshot = inner(uphill, momentum) > 0
            beta, next_theta = jnp.where(overshot, 0, beta), jnp.where(overshot, 1, next_theta)
        if isinstance(self.rule, Scheduled):
            return new._replace(
                at=gradient_only(problem, new.x + beta * momentum), memory=next_theta
            )
        ahead = problem.at(new.x + beta * momentum)
        at, theta = choose(ahead.is_finite(), (ahead, next_theta), (new.at, jnp.ones_like(theta)))
        # Under momentum the last step hides the stiff directions, so t grows only at a restart.
        step = jnp.where(
            beta > 0,
            jnp.minimum(new.step, state.step * _growth(count).astype(beta.dtype)),
            new.step,
        )
        return new._replace(at=at, memory=theta, step=step)

    def is_valid(self) -> jax.Array:
        valid = GradientDescent.is_valid(self)
        return valid if self.mu is None else valid & (self.mu > 0)


def _growth(count: jax.Array) -> jax.Array:
    return jnp.where(count < 16, 16, jnp.where(count % 8 == 0, 2, 1))


def accelerated_gradient(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    step: Any = None,
    project: Callable[[Any], Any] | None = None,
    prox: Callable[[Any, jax.Array], Any] | None = None,
    M: Any = None,
    mu: Array = None,
    restart: bool = True,
    has_aux: bool = False,
    tol: Array = None,
    max_iter: Array = None,
    unroll: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise f by gradient steps with Nesterov's momentum. See `gradient_descent`.

    At step 1/L with no restart, f − f* ≤ 2LR²/(T + 1)², and given μ, ½(L + μ)R²(1 − √(μ/L))ᵀ.

    Args:
        step: A number, an optax schedule, or `"backtracking"` (the default).
        mu: The strong convexity constant, which fixes the momentum.
        restart: Drop the momentum whenever it points uphill.

    Example:
        >>> f = lambda x: (x[0] - 2) ** 2 + 100 * (x[1] - 1) ** 2
        >>> print(cx.accelerated_gradient(f, [0, 0], project=cx.project.simplex).x)
        [0.0198 0.9802]
    """
    task = Task.of(f, x0, args, has_aux)
    region, rule = task.proximal(project, prox), step_rule(step, task.x0.dtype, "backtracking")
    if mu is not None:
        mu = inputs.cast(inputs.scalar_option("mu", mu, may_be_zero=False), task.x0.dtype)
    method = Accelerated.checked(region, rule, task.metric(M), mu, bool(restart))
    return solve(
        "accelerated_gradient",
        task,
        method,
        region,
        tol,
        max_iter,
        unroll,
        history,
        iterates,
        progress,
    )
