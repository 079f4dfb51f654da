"""Pictures of runs. Each function takes and returns a matplotlib `Axes`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from convexa.core import inputs
from convexa.core.solution import History, Solution
from convexa.core.status import has_answer
from convexa.descent.task import Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = 200


def _axes(ax: Axes | None) -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots()[1] if ax is None else ax


def _history(solution: Solution) -> History:
    if solution.history is None:
        raise ValueError("the solution has no history: solve with history=N")
    return solution.history


def _rows(tree: Any, batch: tuple[int, ...]) -> np.ndarray:
    """A pytree's entries side by side, after these leading axes."""
    return np.concatenate([np.reshape(leaf, (*batch, -1)) for leaf in jax.tree.leaves(tree)], -1)


def _iterates(solution: Solution) -> np.ndarray:
    history = _history(solution)
    if history.x is None:
        raise ValueError("the history has no iterates: solve with iterates=True")
    return _rows(history.x, history.value.shape)


def convergence(
    solution: Solution,
    ax: Axes | None = None,
    *,
    optimum: inputs.Array = None,
    minimiser: Any = None,
    bound: Any = None,
    label: Any = None,
    **style: Any,
) -> Axes:
    """Draw a run's error against its steps on a logarithmic scale, or each run of a batch.

    Args:
        solution: One with a history.
        ax: Where to draw. By default, a new figure.
        optimum: Draw f − optimum, in place of the residual. One number, or one per run.
        minimiser: Draw ‖x − minimiser‖ instead. It needs `iterates=True`.
        bound: One of `cx.bounds`, with constants for all runs or for each. It is drawn dashed.
        label: One for all the runs, or a list with one each.
        style: Passed on to `Axes.plot`.

    Example:
        >>> run = cx.gradient_descent(lambda x: x @ x, jnp.ones(2), step=0.1, history=50)
        >>> print(cx.plot.convergence(run).get_ylabel())
        residual
    """
    history = _history(solution)
    batch, length = history.value.shape[:-1], history.value.shape[-1]
    if optimum is not None and minimiser is not None:
        raise ValueError("give optimum or minimiser, not both")
    errors, name = np.asarray(history.residual), "residual"
    if optimum is not None:
        errors, name = np.asarray(history.value) - np.asarray(optimum)[..., None], "$f - f^*$"
    if minimiser is not None:
        path = _iterates(solution)
        target = jax.tree.map(np.asarray, minimiser, is_leaf=inputs.is_list_of_numbers)
        target = _rows(target, () if _rows(target, ()).size == path.shape[-1] else batch)
        errors, name = np.linalg.norm(path - target[..., None, :], axis=-1), r"$\|x - x^*\|$"

    steps, errors = np.arange(1, length + 1), errors.reshape(-1, length)
    labels = [label, *[None] * (len(errors) - 1)] if np.ndim(label) == 0 else list(label)
    if len(labels) != len(errors):
        raise ValueError(f"label must be one string, or one for each of the {len(errors)} runs")
    ax = _axes(ax)
    lines = [
        ax.plot(steps, np.where(error > 0, error, np.nan), label=text, **style)[0]
        for error, text in zip(errors, labels, strict=True)
    ]
    if bound is not None:
        limits = np.moveaxis(np.asarray(jax.vmap(bound.error)(steps)), 0, -1)
        limits = np.broadcast_to(limits, (*batch, length)).reshape(-1, length)
        # A bound can fall far below rounding error, where it would squeeze the runs out of sight.
        floor = np.min(errors, where=errors > 0, initial=np.inf) / 10
        for line, limit in zip(lines, np.where(limits >= floor, limits, np.nan), strict=True):
            ax.plot(steps, limit, linestyle="--", linewidth=1, color=line.get_color())
    ax.set(xlabel="steps", ylabel=name, yscale="log")
    if label is not None:
        ax.legend()
    return ax


def level_sets(
    f: Callable[..., Any],
    solution: Solution,
    ax: Axes | None = None,
    *,
    args: tuple[Any, ...] = (),
    x0: Any = None,
    limits: tuple[tuple[float, float], tuple[float, float]] | None = None,
    **style: Any,
) -> Axes:
    """Draw the level sets of f(x, *args), for an x of two entries, under a run's or a batch's path.

    Args:
        f: The objective.
        solution: One with a history of iterates.
        ax: Where to draw. If it has level sets already, only the path is added.
        args: More arguments of f.
        x0: The start, which the history leaves out.
        limits: ((left, right), (bottom, top)). By default they frame the path.
        style: Passed on to `Axes.plot`.

    Example:
        >>> f = lambda x: x[0] ** 2 + 4 * x[1] ** 2
        >>> run = cx.gradient_descent(f, jnp.ones(2), step=0.1, history=20, iterates=True)
        >>> print(len(cx.plot.level_sets(f, run).lines))
        1
    """
    paths = _iterates(solution)
    if paths.shape[-1] != 2:
        raise ValueError(f"level sets need an x of two entries, but it has {paths.shape[-1]}")
    paths, first = paths.reshape(-1, *paths.shape[-2:]), (0,) * solution.status.ndim
    task = Task.of(f, jax.tree.map(lambda leaf: leaf[first], solution.last), args, False)
    if x0 is not None:
        start = np.broadcast_to(task.layout.flatten("x0", x0), (len(paths), 1, 2))
        paths = np.concatenate([start, paths], axis=1)
    ax = _axes(ax)
    if not any(each.get_gid() == "level sets" for each in ax.collections):
        frame = _frame(paths, np.asarray(solution.status).ravel()) if limits is None else limits
        grid = np.stack(
            np.meshgrid(*(np.linspace(low, high, _GRID) for low, high in frame)), axis=-1
        )
        points = grid.reshape(-1, 2).astype(task.x0.dtype)
        values = np.asarray(jax.lax.map(task.objective(), points, batch_size=_GRID)[0])
        # Levels by area, so that a narrow valley gets as many lines as the walls.
        levels = np.unique(np.quantile(values[np.isfinite(values)], np.linspace(0.04, 1, 14) ** 2))
        heights = values.reshape(_GRID, _GRID)
        ax.contour(
            *grid.transpose(2, 0, 1), heights, levels, colors="0.75", linewidths=0.8
        ).set_gid("level sets")
        ax.set(xlim=frame[0], ylim=frame[1], xlabel="$x_1$", ylabel="$x_2$")
    style = {"marker": ".", "linewidth": 1, **style}
    for number, path in enumerate(paths):
        ax.plot(*path.T, **(style if number == 0 else {**style, "label": None}))
    if "label" in style:
        ax.legend()
    return ax


def _frame(paths: np.ndarray, statuses: np.ndarray) -> Any:
    """A margin around the paths that did not diverge, if there are any."""
    sound = has_answer(statuses)  # type: ignore[arg-type]
    points = (paths[sound] if sound.any() else paths).reshape(-1, 2)
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise ValueError("the run took no step, so limits must say what to draw")
    low, high = points.min(axis=0), points.max(axis=0)
    margin = 0.2 * (np.max(high - low) or 1.0)
    return np.stack([low - margin, high + margin], axis=1)
