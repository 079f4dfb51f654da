"""Fit LIBSVM's data sets as they come: python -m benchmarks.public_svm FOLDER

FOLDER holds `index.csv`, and the files that it names.
"""

import argparse
import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import sklearn.datasets
import sklearn.svm

import convexa as cx


def _timed(fit: Callable[..., Any], *data: Any, **options: Any) -> tuple[Any, str]:
    start = time.perf_counter()
    model = jax.block_until_ready(fit(*data, **options))
    return model, f"{1e3 * (time.perf_counter() - start):8.1f} ms"


def main() -> None:
    """Print the linear objective's relative error, and the RBF decisions' gap from libsvm's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--float32", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", not arguments.float32)
    for row in csv.DictReader((arguments.folder / "index.csv").read_text("utf-8").splitlines()):
        if row["set"] != "libsvm":
            continue
        X, y = sklearn.datasets.load_svmlight_file(arguments.folder / row["file"])
        X, rbf = X.toarray(), cx.kernels.RBF(1 / X.shape[1])
        for _ in range(2):  # The first call compiles.
            (linear, linear_time), (curved, rbf_time) = (
                _timed(cx.svm, X, y, kernel=k) for k in (None, rbf)
            )
        peer, peer_time = _timed(sklearn.svm.SVC(gamma=rbf.gamma, tol=1e-6).fit, X, y)
        print(
            f"{row['name']:12} linear {linear.solution.value / float(row['objective']) - 1:9.1e}"
            f"{linear.solution.iterations:4} steps{linear_time}"
            f"   RBF {np.abs(curved.decision(X) - peer.decision_function(X)).max():8.1e}"
            f"{curved.solution.iterations:4} rounds{rbf_time}, libsvm{peer_time}",
            flush=True,
        )


if __name__ == "__main__":
    main()
