"""Score public linear systems: python -m benchmarks.public_linear FOLDER

The folder holds `index.csv`, as for `benchmarks.public`, and the sets `nist_strd` (NIST's text
files), `spd` and `sparse_lsq` (Matrix Market, each right-hand side in NAME_b.mtx).
"""

import argparse
import csv
import re
from pathlib import Path

import jax
import numpy as np
import scipy.io
import scipy.linalg

import convexa as cx

SHUFFLES = 101


def certified_digits(path: Path, _: dict[str, str]) -> str:
    """The median, over row orders, of the least accurate coefficient's digits."""
    text = path.read_text()
    certified = np.array(re.findall(r"^\s*B\d+\s+(\S+)", text, re.M), float)
    y, *predictors = np.loadtxt(text.rsplit("Data:", 1)[1].splitlines()[1:]).T
    if len(predictors) == 1:
        A = np.vander(predictors[0], len(certified), increasing=True)
    else:
        A = np.column_stack([np.ones_like(y), *predictors])

    def householder(A: np.ndarray, y: np.ndarray) -> np.ndarray:
        rotated, R = scipy.linalg.qr_multiply(A, y)
        return scipy.linalg.solve_triangular(R, rotated)

    orders = np.random.default_rng(0).permuted(np.tile(np.arange(len(y)), (SHUFFLES, 1)), axis=1)
    solvers = {"convexa": lambda A, y: cx.lstsq(A, y).x, "LAPACK's QR": householder}
    scores = []
    for name, solve in solvers.items():
        answers = np.array([solve(A[order], y[order]) for order in orders])
        errors = np.abs(answers / certified - 1).max(axis=1).clip(1e-16)
        scores.append(f"{name} {np.median(-np.log10(errors)):.1f}")
    return "digits: " + ", ".join(scores)


def _verdict(solution: cx.Solution, label: str, error: float) -> str:
    return f"{cx.Status(solution.status).name} in {solution.iterations}, {label} {error:.0e}"


def definite_system(path: Path, _: dict[str, str]) -> str:
    """Jacobi-preconditioned CG, with a right side of ones, and with a random one."""
    A = scipy.io.mmread(path, spmatrix=False)
    verdicts = []
    for b in (np.ones(A.shape[0]), np.random.default_rng(0).normal(size=A.shape[0])):
        solution = cx.cg(A, b, M=cx.precondition.jacobi(A))
        residual = np.linalg.norm(b - A @ np.asarray(solution.x)) / np.linalg.norm(b)
        verdicts.append(_verdict(solution, "residual", residual))
    return "; ".join(verdicts)


def sparse_fit(path: Path, entry: dict[str, str]) -> str:
    """As an array and as an operator, against the index's objective and the SVD's x."""
    A = scipy.io.mmread(path, spmatrix=False)
    b = scipy.io.mmread(path.with_name(f"{entry['name']}_b.mtx")).ravel()
    least_norm = np.linalg.lstsq(A.toarray(), b)[0]
    verdicts = []
    for solution in (cx.lstsq(A.toarray(), b), cx.lstsq(A, b)):
        x = np.asarray(solution.x)
        excess = abs(np.sum((A @ x - b) ** 2) / float(entry["objective"]) - 1)
        error = np.linalg.norm(x - least_norm) / np.linalg.norm(least_norm)
        verdicts.append(f"{_verdict(solution, 'objective', excess)}, x {error:.0e}")
    return "; ".join(verdicts)


SCORERS = {"nist_strd": certified_digits, "spd": definite_system, "sparse_lsq": sparse_fit}


def main() -> None:
    """Solve each problem at default settings, in float64."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    jax.config.update("jax_enable_x64", True)
    with (folder / "index.csv").open() as index:
        for entry in csv.DictReader(index):
            if score := SCORERS.get(entry["set"]):
                print(f"{entry['name']:10} {score(folder / entry['file'], entry)}", flush=True)


if __name__ == "__main__":
    main()
