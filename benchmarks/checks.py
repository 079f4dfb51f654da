"""Programs as dictionaries: solve one, and judge an answer without convexa."""

from typing import Any

import clarabel
import numpy as np
from scipy.sparse import csc_matrix

import convexa as cx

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


def clarabel_solution(program: Program) -> Any:
    """Clarabel's result, tightly converged, for a program with no soft rows."""
    n = len(program["q"])
    empty, free = np.zeros((0, n)), np.full(n, np.inf)
    A, b = program.get("A", empty), program.get("b", [])
    G = np.vstack([program.get("G", empty), -np.eye(n), np.eye(n)])
    h = np.concatenate([program.get("h", []), -program.get("lb", -free), program.get("ub", free)])
    G, h = G[h < np.inf], h[h < np.inf]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-11
    cones = [clarabel.ZeroConeT(len(b)), clarabel.NonnegativeConeT(len(h))]
    P, rows = csc_matrix(np.triu(program.get("P", np.zeros((n, n))))), csc_matrix(np.vstack([A, G]))
    return clarabel.DefaultSolver(P, program["q"], rows, np.append(b, h), cones, settings).solve()


def solve(program: Program, **options: Any) -> Any:
    """Call `qp` or `lp`, as fits."""
    rest = {name: value for name, value in program.items() if name not in ("P", "q")} | options
    if "P" in program:
        return cx.qp(program["P"], program["q"], **rest)
    return cx.lp(program["q"], **rest)
