"""The table of solvers that the transform grid runs over. A new solver adds a row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import convexa as cx


class Solver(NamedTuple):
    """A solver on a problem whose solution is smooth in every entry of `data`.

    `spoil` makes the problem fail. Rows that are `whole` get the whole grid: one per derivative
    rule. The others get one composite check.
    """

    name: str
    solve: Callable[[Any], cx.Solution]
    data: dict[str, np.ndarray]
    spoil: Callable[[Any], Any]
    whole: bool = False


def _arrays(**values):
    return {name: np.array(value, float) for name, value in values.items()}


_ROWS = {"A": [[1, 1, 1, 0.5]], "b": [1], "G": [[1, -1, 0.3, 0], [-1, 0.2, 2, 1]], "h": [0.2, 3]}
_BOUNDS = {"lb": [-1, -2, -0.1, -3], "ub": [2, 2.5, 3, 0.4], "offset": 0.5}
_P = [[2, 0.5, 0, 0.1], [0.3, 1, 0.2, 0], [0, 0.1, 1.5, 0.3], [0.2, 0, 0.1, 1]]
_QP = _arrays(P=_P, q=[-2, 0.5, 2, -0.2], **_ROWS, **_BOUNDS)
_LP = _arrays(c=[-2, 0.5, 2, -1], **_ROWS, **_BOUNDS)


def _infeasible(data):
    return data | {"b": data["b"] + 100}


SOLVERS = [
    Solver("qp", lambda data: cx.qp(**data), _QP, _infeasible, whole=True),
    Solver("qp-soft", lambda data: cx.qp(**data), _QP | _arrays(soft=[0.3, 2]), _infeasible),
    Solver(
        "qp-soft-interior",
        lambda data: cx.qp(**data, method="interior_point"),
        _QP | _arrays(soft=[0.3, 2]),
        _infeasible,
    ),
    Solver("lp", lambda data: cx.lp(**data), _LP, _infeasible),
    Solver(
        "lp-smooth",
        lambda data: cx.lp(**data),
        _LP | _arrays(smooth=0.1, soft=[0.3, 2]),
        _infeasible,
    ),
]
