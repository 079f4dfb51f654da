"""`minimize`: a descent method, or with constraints, a sequence of programs."""

from collections.abc import Callable
from typing import Any

from convexa.core.inputs import Array
from convexa.descent.automatic import method_for
from convexa.descent.solve import solve
from convexa.descent.task import Task
from convexa.programs.constrained import solve_constrained


def minimize(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    lb: Any = None,
    ub: Any = None,
    A: Array = None,
    b: Array = None,
    ineq: Callable[..., Any] | None = None,
    has_aux: bool = False,
    tol: Array = None,
    max_iter: Array = None,
    unroll: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise a smooth function subject to lb ≤ x ≤ ub, Ax = b and ineq(x) ≤ 0, with no tuning.

    Small problems get Newton's method. Larger ones get L-BFGS, and Newton's if that is slow. With
    `A` or `ineq` it solves a sequence of quadratic programs, and x0 need not be feasible.

    Args:
        f: Called as `f(x, *args)`. JAX must be able to differentiate it twice.
        x0: The start: a number, an array or any pytree.
        args: More arguments of f.
        lb: Lower bounds: one number, or a pytree like x0.
        ub: Upper bounds.
        A: Equality rows, over the entries of x in the order of `ravel_pytree`.
        b: Their right-hand sides.
        ineq: Called as `ineq(x, *args)`. Each entry of the result, in any pytree, must be convex.
        has_aux: f returns `(value, aux)`, and the result is `(solution, aux)`.
        tol: The gradient to reach, relative to its own terms: by default 1e-8, or 1e-5 in float32.
        max_iter: A budget. If it runs out, the iterate reached is returned as `MAX_ITER`.
        unroll: Take exactly `max_iter` steps, and differentiate them in place of the solution.
        history: How many iterations' values and residuals to record.
        iterates: Record x in the history too.
        progress: Show a tqdm bar.

    Returns:
        A `Solution`, differentiable in `args`, the constraints, and the arrays that the functions
        close over. With constraints it has a `dual`.

    Example:
        >>> argmin = lambda a: cx.minimize(lambda x: a * x - jnp.log(x), 1.0).x
        >>> print(argmin(10.0), jax.grad(argmin)(10.0))
        0.1 -0.01
    """
    task = Task.of(f, x0, args, has_aux)
    region, recording = task.box(lb, ub), (history, iterates, progress)
    if A is None and b is None and ineq is None:
        return solve(
            "minimize",
            task,
            method_for(task.layout.size, unroll),
            region,
            tol,
            max_iter,
            unroll,
            *recording,
        )
    if unroll:
        raise ValueError(
            "unroll=True cannot go with A or ineq: only the solution is differentiable"
        )
    return solve_constrained(task, region, A, b, ineq, tol, max_iter, *recording)
