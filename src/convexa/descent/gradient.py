"""Gradient descent: plain, projected, proximal or preconditioned."""

from collections.abc import Callable
from typing import Any, Self

import jax
from jax.tree_util import Partial

from convexa.core.inputs import Array
from convexa.core.trees import pytree
from convexa.descent.line_search import first_step
from convexa.descent.problem import Method, Point, Problem, State
from convexa.descent.regions import Free, Region
from convexa.descent.solve import solve
from convexa.descent.step_rules import Exact, Rule, Scheduled, step_rule
from convexa.descent.task import Task


@pytree
class GradientDescent(Method):
    """x ← prox(x − t·Mg)."""

    rule: Rule
    M: Partial | None

    @classmethod
    def checked(cls, region: Region, rule: Rule, M: Partial | None, *more: Any) -> Self:
        """The method, unless its options clash with the region."""
        if M is not None and not isinstance(region, Free):
            raise ValueError(
                "M cannot go with project or prox, which are Euclidean: the steps would settle at"
                " the wrong point. Change variables instead"
            )
        if isinstance(rule, Exact) and not isinstance(region, Free):
            raise ValueError('step="exact" cannot go with project or prox; leave step unset')
        return cls(rule, M, *more)

    def downhill(self, at: Point) -> jax.Array:
        """−Mg."""
        return -at.gradient if self.M is None else -self.M(at.gradient)

    def start(self, problem: Problem, at: Point) -> State:
        return State.first(at, first_step(at, self.downhill(at)))

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        return self.rule.take(problem, state, self.downhill(state.at), count)

    def tolerated_growth(self) -> float:
        if not isinstance(self.rule, Scheduled):
            return super().tolerated_growth()
        return 30 if self.rule.is_constant else 1e6  # Good schedules overshoot on purpose.

    def is_valid(self) -> jax.Array:
        return self.rule.is_valid() if isinstance(self.rule, Scheduled) else super().is_valid()


def gradient_descent(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    step: Any = None,
    project: Callable[[Any], Any] | None = None,
    prox: Callable[[Any, jax.Array], Any] | None = None,
    M: Any = None,
    has_aux: bool = False,
    tol: Array = None,
    max_iter: Array = None,
    unroll: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise f by steps against its gradient: x ← prox(x − step·M∇f(x)).

    At step 1/L, f − f* ≤ 2LR²/T, and ‖x − x*‖² ≤ (1 − μ/L)ᵀR². See `minimize` for the rest.

    Args:
        step: A number, an optax schedule, `"backtracking"` (the default) or `"exact"`.
        project: x ↦ the nearest point of a convex set.
        prox: (x, step) ↦ argmin ½‖p − x‖² + step·penalty(p). `value` leaves the penalty out.
        M: A preconditioner, as in `cg`: it approximates the inverse of the Hessian.

    Example:
        >>> f = lambda x: ((x - jnp.array([3.0, 0.5])) ** 2).sum() / 2
        >>> print(cx.gradient_descent(f, [0, 0], prox=cx.prox.l1).x)
        [2. 0.]
    """
    task = Task.of(f, x0, args, has_aux)
    region = task.proximal(project, prox)
    rule = step_rule(step, task.x0.dtype, "backtracking", "exact")
    method = GradientDescent.checked(region, rule, task.metric(M))
    return solve(
        "gradient_descent", task, method, region, tol, max_iter, unroll, history, iterates, progress
    )
