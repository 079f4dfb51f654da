"""Online gradient descent."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.solution import Solution, extends_solution
from convexa.descent import budgeted
from convexa.descent.budgeted import Mover, Walk
from convexa.descent.solve import Settings
from convexa.descent.task import Task


@extends_solution
class OnlineSolution(Solution):
    """A `Solution` whose `value` is the sum of `losses`, one for each round before its step."""

    losses: jax.Array


def online_gradient_descent(
    f: Callable[..., Any],
    x0: Any,
    rounds: Any,
    *,
    args: tuple[Any, ...] = (),
    step: Any = None,
    project: Callable[[Any], Any] | None = None,
    answer: str = "last",
    has_aux: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Play x, suffer f(x, round), and step: x ← project(x − step·g). See `subgradient`.

    At step R/(G√T) the regret, `value` less that of the best fixed x, is at most RG√T.

    Args:
        f: Called as `f(x, round, *args)`.
        rounds: Arrays with one row per round. For a stream, see `online_step`.
        answer: `"last"`, the point to play next, or the `"average"` of those played.
        has_aux: f returns `(value, aux)`, and the result is `(solution, every round's aux)`.

    Example:
        >>> run = cx.online_gradient_descent(lambda x, y: (x - y) ** 2, 0, [2, 2], step=0.25)
        >>> print(run.losses, run.x)
        [4. 1.] 1.5
    """
    task = Task.of(f, x0, args, has_aux, rounds)
    rounds, count = budgeted.examples(task, "rounds", rounds)
    settings = Settings.of("online_gradient_descent", task, count, history, iterates, progress)
    loss = budgeted.loss_program(task, jax.tree.map(lambda leaf: leaf[0], rounds))
    answer = inputs.one_of("answer", answer, "last", "average")
    mover = Mover.of(task, step, None, project)
    result = _run((loss, rounds), mover, task.x0, answer, settings)
    return result if has_aux else result[0]


def online_step(
    f: Callable[..., Any],
    x: Any,
    *args: Any,
    step: Any,
    project: Callable[[Any], Any] | None = None,
) -> tuple[Any, jax.Array]:
    """One round of `online_gradient_descent`: the next x, and the loss f(x, *args).

    Example:
        >>> print(*cx.online_step(lambda x, y: (x - y) ** 2, 0, 2.0, step=0.25))
        1.0 4.0
    """
    step = inputs.scalar_option("step", step, may_be_zero=False)
    run = online_gradient_descent(
        lambda x, _, *args: f(x, *args),
        x,
        jnp.zeros(1, bool),
        args=args,
        step=step,
        project=project,
    )
    return run.x, run.value


@devices.solver("answer", "settings")
def _run(
    data: tuple[Partial, Any], mover: Mover, x0: jax.Array, answer: str, settings: Settings
) -> Any:
    def walker(data: tuple[Partial, Any], mover: Mover, walk: Walk) -> tuple[Walk, Any]:
        f, rounds = data

        def step(walk: Walk, item: Any) -> tuple[Walk, Any]:
            new, loss = walk.step(mover, lambda x: f(x, item)[0], answer)
            return new, (loss, f(walk.x, item)[1])

        return lax.scan(step, walk, rounds)

    def evaluate(data: tuple[Partial, Any], x: Any, record: Any) -> tuple[jax.Array, Any]:
        if record is None:  # Before any step.
            return jnp.sum(lax.map(lambda item: data[0](x, item)[0], data[1])), None
        return jnp.sum(record[0]), record[1]

    solution, aux, (losses, _) = budgeted.run(walker, evaluate, data, mover, x0, answer, settings)
    fields = {field.name: getattr(solution, field.name) for field in dataclasses.fields(solution)}
    return OnlineSolution(**fields, losses=losses.astype(settings.recording.dtype)), aux
