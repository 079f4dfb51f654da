"""`minimize`, and its choice of method."""

from collections.abc import Callable
from typing import Any

from convexa.core.inputs import Array
from convexa.core.trees import pytree
from convexa.descent.lbfgs import LBFGS
from convexa.descent.newton import Newton, UndampedNewton
from convexa.descent.problem import Method
from convexa.descent.solve import solve
from convexa.descent.task import Task
from convexa.linalg.jacobians import DENSE_AT_NEED

_NEWTON_FIRST = 12
"""Up to this many variables, Newton's few steps cost less than L-BFGS's many."""

_PAIRS = 10


@pytree
class LBFGSThenNewton(LBFGS):
    """Once L-BFGS has cost as much as Newton's method would have, Newton's takes over."""

    def successor(self) -> Method:
        return Newton()

    def turns(self, n: int) -> int:
        return 30 + n


def _method_for(n: int, unroll: bool) -> Method:
    if n <= _NEWTON_FIRST:
        return Newton() if unroll else UndampedNewton()
    return LBFGSThenNewton(_PAIRS) if n <= DENSE_AT_NEED and not unroll else LBFGS(_PAIRS)


def minimize(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    lb: Any = None,
    ub: Any = None,
    has_aux: bool = False,
    tol: Array = None,
    max_iter: Array = None,
    unroll: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise a smooth function subject to lb ≤ x ≤ ub, with no tuning.

    Small problems get Newton's method. Larger ones get L-BFGS, and Newton's if that is slow.

    Args:
        f: Called as `f(x, *args)`. JAX must be able to differentiate it twice.
        x0: The start: a number, an array or any pytree.
        args: More arguments of f.
        lb: Lower bounds: one number, or a pytree like x0.
        ub: Upper bounds.
        has_aux: f returns `(value, aux)`, and the result is `(solution, aux)`.
        tol: The gradient to reach, relative to its own terms: by default 1e-8, or 1e-5 in float32.
        max_iter: A budget. If it runs out, the iterate reached is returned as `MAX_ITER`.
        unroll: Take exactly `max_iter` steps, and differentiate them in place of the solution.
        history: How many iterations' values and residuals to record.
        iterates: Record x in the history too.
        progress: Show a tqdm bar.

    Returns:
        A `Solution`, differentiable in `args`, the bounds, and the arrays that f closes over.

    Example:
        >>> argmin = lambda a: cx.minimize(lambda x: a * x - jnp.log(x), 1.0).x
        >>> print(argmin(10.0), jax.grad(argmin)(10.0))
        0.1 -0.01
    """
    task = Task.of(f, x0, args, has_aux)
    method, region = _method_for(task.layout.size, unroll), task.box(lb, ub)
    return solve(
        "minimize", task, method, region, tol, max_iter, unroll, history, iterates, progress
    )
