"""Solve SDPLIB's and CBLIB's problems: python -m benchmarks.public_cones FOLDER [NAME ...]

FOLDER holds `index.csv`, and the files that it names.
"""

import argparse
import csv
import gzip
import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse

import convexa as cx
from convexa import Status

_DENSE_SIZE = 6000


def solve_sdpa(text: str) -> tuple[cx.Solution, str, float]:
    """The file's problem, min cᵀx with Σ xᵢFᵢ ⪰ F₀, is the dual of what `sdp` solves."""
    lines = [line for line in text.splitlines() if not line.startswith(('"', "*"))]
    sizes, b = (np.array(re.findall(r"[-+.\deE]+", line), float) for line in lines[2:4])
    blocks = [np.zeros((len(b) + 1, *[abs(int(k))] * (1 + int(k > 0)))) for k in sizes]
    for line in lines[4:]:
        *place, value = line.split()
        matrix, block, i, j = map(int, place)
        target = blocks[block - 1][matrix]
        target[(i - 1, j - 1)[: target.ndim]] = target[(j - 1, i - 1)[: target.ndim]] = float(value)
    found = cx.sdp([-block[0] for block in blocks], [block[1:] for block in blocks], b)
    swapped = {Status.INFEASIBLE: "unbounded", Status.UNBOUNDED: "infeasible"}
    return found, swapped.get(Status(found.status), "optimal"), -float(found.value)


def read_cbf(text: str) -> dict[str, Any]:
    """The arguments of `conic`, from linear and second-order cones on x and on Ax + b."""
    clean = "\n".join(line for line in text.splitlines() if not line.startswith("#"))
    parts = [part.strip().splitlines() for part in clean.split("\n\n") if part.strip()]
    head = {part[0]: part[1].split() for part in parts}
    body = {part[0]: [line.split() for line in part[2:]] for part in parts}
    n, m = int(head["VAR"][0]), int(head["CON"][0])

    def array(name: str, *shape: int) -> Any:
        entries = np.array(body.get(name, []), float).reshape(-1, len(shape) + 1).T
        found = scipy.sparse.coo_array((entries[-1], entries[:-1].astype(int)), shape)
        return found if len(shape) == 2 else found.toarray()

    rows = scipy.sparse.vstack([array("ACOORD", m, n), scipy.sparse.eye_array(n)])
    side = np.append(array("BCOORD", m), np.zeros(n))
    kinds = {"L=": cx.cones.Zero, "L+": cx.cones.Nonnegative, "L-": cx.cones.Nonnegative}
    listed = [(kind, int(size)) for kind, size in body["CON"] + body["VAR"]]
    signs = np.concatenate([[{"F": 0, "L-": -1}.get(kind, 1)] * size for kind, size in listed])
    cones = [kinds.get(kind, cx.cones.SecondOrder)(k) for kind, k in listed if kind != "F"]
    turn = scipy.sparse.eye_array(m + n, format="lil")
    starts = np.cumsum([0, *(k for _, k in listed)])
    for (kind, _), first in zip(listed, starts, strict=False):
        if kind == "QR":  # A rotated cone.
            turn[first : first + 2, first : first + 2] = np.array([[1, 1], [1, -1]]) / 2**0.5
    rows, side = turn @ rows, turn @ side
    A, b = -(signs[:, None] * rows).tocsr()[signs != 0], (signs * side)[signs != 0]
    offset = float(head.get("OBJBCOORD", [0])[0])
    return {"P": None, "q": array("OBJACOORD", n), "A": A, "b": b, "cones": cones, "offset": offset}


def solve_cbf(text: str) -> tuple[cx.Solution, str, float]:
    """The solution, the status in the index's words, and the value."""
    found = cx.conic(**read_cbf(text))
    return found, "optimal" if found.ok else Status(found.status).name.lower(), float(found.value)


def main() -> None:
    """Print each problem's outcome against the index's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="prefixes of the problems to run")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    readers = {"sdplib": solve_sdpa, "cblib_socp": solve_cbf}
    for row in csv.DictReader((arguments.folder / "index.csv").read_text("utf-8").splitlines()):
        if row["set"] not in readers or not row["name"].startswith((*arguments.names,) or ""):
            continue
        if (
            row["set"] == "cblib_socp"
            and sum(int(row[key]) for key in ("n", "m_eq", "m_ineq")) > _DENSE_SIZE
        ):
            continue
        start = time.perf_counter()
        text = gzip.decompress((arguments.folder / row["file"]).read_bytes()).decode()
        found, status, value = readers[row["set"]](text)
        wanted = float(row["objective"] or "nan")
        precision = re.search(r"\+-(\S+)", row["objective_source"])
        allowed = max(1e-6 * max(1, abs(wanted)), float(precision[1]) if precision else 0)
        right = status == row["status"] and not abs(value - wanted) > allowed
        verdict = (
            "unsolved" if found.status == Status.NOT_CONVERGED else "right" if right else "WRONG"
        )
        print(
            f"{row['name']:13}{verdict:9}{value:16.8g}{wanted:16.8g}{found.iterations:5} steps"
            f"{found.residual:9.1e}{time.perf_counter() - start:7.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
