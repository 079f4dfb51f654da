"""Judge an answer with NumPy alone, from the caller's data."""

from typing import Any

import numpy as np

Program = dict[str, Any]
"""The keyword arguments of `qp`. A linear program has no "P"."""


def objective(program: Program, x: np.ndarray) -> float:
    """The objective at x, penalties included."""
    value = program["q"] @ x + program.get("offset", 0)
    if "P" in program:
        value += x @ program["P"] @ x / 2
    if "soft" in program:
        prices = np.where(np.isfinite(program["soft"]), program["soft"], 0)
        value += prices @ np.maximum(program["G"] @ x - program["h"], 0)
    return float(value)


def violation(program: Program, x: np.ndarray) -> float:
    """The worst hard constraint's violation, relative to the larger of its terms and one."""
    errors = [program.get("lb", -np.inf) - x, x - program.get("ub", np.inf)]
    if "A" in program:
        A, b = program["A"], program["b"]
        errors.append(abs(A @ x - b) / np.maximum(abs(A) @ abs(x), 1))
    if "G" in program:
        G, hard = program["G"], np.isinf(program.get("soft", np.inf))
        errors.append(np.where(hard, G @ x - program["h"], 0) / np.maximum(abs(G) @ abs(x), 1))
    return float(np.max(np.concatenate(errors), initial=0))


def solve(program: Program, **options: Any) -> Any:
    """Call `qp` or `lp`, as fits."""
    import convexa as cx

    rest = {name: value for name, value in program.items() if name not in ("P", "q")} | options
    if "P" in program:
        return cx.qp(program["P"], program["q"], **rest)
    return cx.lp(program["q"], **rest)
