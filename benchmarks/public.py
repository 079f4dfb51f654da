"""Score a folder of public problems: python -m benchmarks.public FOLDER [SET or NAME ...]

The folder holds `index.csv`, with the columns set, name, file, n, m_eq, m_ineq, status, objective
and note, and the files that it names: Maros–Mészáros `.mat`, MPC `.npz` and netlib `.mps.gz`.
"""

import argparse
import collections
import csv
import re
import time
from pathlib import Path

import highspy
import jax
import numpy as np
import scipy.io
import scipy.sparse

import convexa as cx
from benchmarks.checks import Program, objective, solve, violation

SETS = ("mpc", "maros_meszaros", "netlib", "netlib_infeasible")
DENSE_SIZE = 2500
ACCURACY = 1e-6


def from_ranges(matrix: scipy.sparse.csr_array, low: np.ndarray, high: np.ndarray) -> Program:
    """Split low ≤ matrix·x ≤ high into equalities and inequalities."""
    equal = low == high
    above, below = ~equal & np.isfinite(high), ~equal & np.isfinite(low)
    return {
        "A": matrix[equal],
        "b": high[equal],
        "G": scipy.sparse.vstack([matrix[above], -matrix[below]], "csr"),
        "h": np.concatenate([high[above], -low[below]]),
    }


def read_mat(path: Path) -> Program:
    """The last n rows of A are the bounds, and 1e20 is infinity."""
    file = scipy.io.loadmat(path, spmatrix=False)
    q, r, low, high = (file[name].ravel().astype(float) for name in "qrlu")
    low, high = np.where(low <= -1e20, -np.inf, low), np.where(high >= 1e20, np.inf, high)
    P, A = (file[name].tocsr().astype(float) for name in "PA")
    m = A.shape[0] - len(q)
    rows = from_ranges(A[:m], low[:m], high[:m])
    return {"P": P, "q": q, "offset": r[0], "lb": low[m:], "ub": high[m:], **rows}


def read_npz(path: Path) -> Program:
    """An absent block is stored as a pickled `None`, which is skipped unread."""
    program = {}
    with np.load(path) as file:
        for name in ("P", "q", "A", "b", "G", "h", "lb", "ub"):
            try:
                program[name] = file[name]
            except ValueError:
                continue
    return program


def read_mps(path: Path) -> Program:
    """Parse with HiGHS."""
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(path))
    lp = highs.getLp()
    entries = (lp.a_matrix_.value_, lp.a_matrix_.index_, lp.a_matrix_.start_)
    matrix = scipy.sparse.csc_array(entries, shape=(lp.num_row_, lp.num_col_)).tocsr()
    rows = from_ranges(matrix, np.array(lp.row_lower_), np.array(lp.row_upper_))
    bounds = {"lb": np.array(lp.col_lower_), "ub": np.array(lp.col_upper_)}
    return {"q": np.array(lp.col_cost_), "offset": lp.offset_, **bounds, **rows}


READERS = {".mat": read_mat, ".npz": read_npz, ".gz": read_mps}


def grade(entry: dict[str, str], program: Program, solution: cx.Solution) -> tuple[str, str]:
    """Whether the answer is right, wrong or missing, and the evidence."""
    status = cx.Status(int(solution.status))
    if status == cx.Status.NOT_CONVERGED:
        return "missing", f"residual {solution.residual:.1e}"
    if status != cx.Status.SOLVED:
        return "right" if status.name.lower() == entry["status"] else "wrong", ""
    x = np.asarray(solution.x)
    broken = violation(program, x)
    if not entry["objective"]:
        return "wrong", f"violation {broken:.1e}"
    reference = float(entry["objective"])
    published = re.search(r"\+-\s*([\d.e+-]*\d)", entry["objective_source"] + entry["note"])
    allowed = max(ACCURACY * max(1, abs(reference)), float(published[1]) if published else 0)
    error = abs(objective(program, x) - reference)
    right = error <= allowed and broken <= ACCURACY
    evidence = f"objective {error / max(1, abs(reference)):.1e}  violation {broken:.1e}"
    return "right" if right else "wrong", evidence


def main() -> None:
    """Solve each problem of dense size at default settings, and tally the grades."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="*", default=SETS)
    parser.add_argument("--method", default="auto")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with (arguments.folder / "index.csv").open() as index:
        entries = [e for e in csv.DictReader(index) if {e["set"], e["name"]} & {*arguments.only}]
    for entry in entries:
        if sum(int(entry[size]) for size in ("n", "m_eq", "m_ineq")) > DENSE_SIZE:
            continue
        path = arguments.folder / entry["file"]
        program = READERS[path.suffix](path)
        start = time.perf_counter()
        solution = jax.block_until_ready(solve(program, method=arguments.method))
        seconds = time.perf_counter() - start
        verdict, evidence = grade(entry, program, solution)
        tally[entry["set"]][verdict] += 1
        status = cx.Status(int(solution.status)).name
        work = f"{solution.iterations:5d} steps {seconds:6.1f} s"
        print(f"{entry['name']:12} {verdict:8} {status:14} {work}  {evidence}", flush=True)
        jax.clear_caches()
    for name, grades in tally.items():
        print(f"{name}: {grades['right']} of {grades.total()} right, {grades['wrong']} wrong")


if __name__ == "__main__":
    main()
