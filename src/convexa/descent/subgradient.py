"""The projected subgradient method."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.descent import budgeted
from convexa.descent.budgeted import Mover, Walk
from convexa.descent.solve import Settings
from convexa.descent.task import Task


def subgradient(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    step: Any = None,
    project: Callable[[Any], Any] | None = None,
    answer: str = "best",
    has_aux: bool = False,
    max_iter: int = 1000,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise a convex f that need not be smooth: x ← project(x − step·g). See `minimize`.

    At step R/(G√T) the average, and so the best iterate, is within RG/√T. If f is μ-strongly
    convex, at step 2/(μ(t + 1)) the best is within 2G²/(μ(T − 1)). There is no stopping test: the
    status is `COMPLETED`, and derivatives are those of the steps.

    Args:
        step: A number, or an optax schedule, which counts from zero. By default it is the greatest
            distance from x0 so far, over the root of the sum of the squared gradient norms.
        answer: `"best"` or `"average"` of the T points at which f was evaluated, or `"last"`.
        max_iter: T.

    Example:
        >>> print(cx.subgradient(lambda x: jnp.abs(x - 1), 0, step=0.25, max_iter=10).x)
        1.0
    """
    task = Task.of(f, x0, args, has_aux)
    steps = inputs.static_count("max_iter", max_iter, 1)
    settings = Settings.of("subgradient", task, steps, history, iterates, progress)
    answer = inputs.one_of("answer", answer, "best", "average", "last")
    mover = Mover.of(task, step, None, project)
    result = _run(budgeted.loss_program(task), mover, task.x0, answer, settings)
    return result if has_aux else result[0]


@devices.solver("answer", "settings")
def _run(f: Partial, mover: Mover, x0: jax.Array, answer: str, settings: Settings) -> Any:
    def walker(f: Partial, mover: Mover, walk: Walk) -> tuple[Walk, None]:
        def step(walk: Walk, _: None) -> tuple[Walk, None]:
            return walk.step(mover, lambda x: f(x)[0], answer)[0], None

        return lax.scan(step, walk, length=settings.steps)

    return budgeted.run(walker, lambda f, x, _: f(x), f, mover, x0, answer, settings)[:2]
