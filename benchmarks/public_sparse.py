"""Public problems past dense size: python -m benchmarks.public_sparse FOLDER

FOLDER is that of `benchmarks.public`. With --mpax, MPAX gets each LP and QP for as long as we took.
"""

import argparse
import collections
import csv
import gzip
import time
from pathlib import Path

import jax
import numpy as np

import convexa as cx
from benchmarks.checks import solve, violation
from benchmarks.public import DENSE_SIZE, READERS
from benchmarks.public_cones import read_cbf

SETS = ("maros_meszaros", "netlib", "cblib_socp")


def main() -> None:
    """Solve at tol=1e-4. An objective is right if it is within 1e-3 of the index's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="*", default=SETS)
    parser.add_argument("--mpax", action="store_true")
    parser.add_argument("--seconds", type=float, default=10, help="that MPAX gets")
    parser.add_argument("--max-iter", type=int)
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    tally: collections.Counter[str] = collections.Counter()
    for row in csv.DictReader((arguments.folder / "index.csv").read_text("utf-8").splitlines()):
        large = sum(int(row[size]) for size in ("n", "m_eq", "m_ineq")) > DENSE_SIZE
        if not (large and row["objective"] and {row["set"], row["name"]} & {*arguments.only}):
            continue
        path = arguments.folder / row["file"]
        wanted = float(row["objective"])
        conic = row["set"] == "cblib_socp"
        program = (
            read_cbf(gzip.decompress(path.read_bytes()).decode())
            if conic
            else READERS[path.suffix](path)
        )
        options = {"method": "first_order", "tol": 1e-4}
        for budget in (0, arguments.max_iter):  # The first call compiles.
            start = time.perf_counter()
            found = (
                cx.conic(**program, **options, max_iter=budget)
                if conic
                else solve(program, **options, max_iter=budget)
            )
            error = abs(float(found.value) - wanted) / max(1, abs(wanted))
        seconds = time.perf_counter() - start
        unsolved = found.status in (cx.Status.NOT_CONVERGED, cx.Status.MAX_ITER)
        verdict = "unsolved" if unsolved else "right" if error <= 1e-3 else "WRONG"
        broken = np.nan if conic else violation(program, np.asarray(found.x))
        tally.update(
            [verdict]
            + ["in time"] * (not conic and verdict == "right" and seconds <= arguments.seconds)
        )
        peer = ""
        if arguments.mpax and not conic:
            from benchmarks.workloads.sparse import mpax_within

            solved, value = mpax_within(program, arguments.seconds)
            peer = (
                "unsolved"
                if not solved
                else "right"
                if abs(value - wanted) <= 1e-3 * max(1, abs(wanted))
                else "wrong"
            )
            tally[f"MPAX {peer}"] += 1
        print(
            f"{row['name']:20}{verdict:9} objective {error:7.1e}  violation {broken:7.1e}"
            f"  residual {found.residual:7.1e}{found.iterations:9} steps{seconds:7.2f} s  {peer}",
            flush=True,
        )
        jax.clear_caches()
    print(dict(tally))


if __name__ == "__main__":
    main()
