"""Race convexa against its peers: python -m benchmarks.speed [WORKLOAD ...]

Run it on Python 3.12 or later, under a timeout: moreau needs the first, and qpax can hang on the
JAX that Python 3.11 gets.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers
from benchmarks.checks import Program, solve
from benchmarks.harness import compiled, race
from benchmarks.problems import dense_batch

SIZES = ("4096,4,1,8", "1024,10,2,20", "256,32,8,64", "64,100,20,200")
WORKLOADS = ("solve", "gradient", "warm")


def solve_batch(batch: Program, **options: Any) -> Any:
    """Our solution, at default settings. A matrix with no batch axis is shared."""
    axes = {name: 0 if part.ndim == 2 + name.isupper() else None for name, part in batch.items()}
    return jax.vmap(solve, [axes])(batch, **options)


def gradient(layer: Callable[[Program], jax.Array]) -> Callable[[Program], Any]:
    """The gradient of ½‖x‖² in all of the data."""
    return jax.grad(lambda batch: jnp.sum(layer(batch) ** 2) / 2)


def make_batch(rng: np.random.Generator, size: str, shared: bool, linear: bool) -> Program:
    """Random QPs, or LPs whose cost is a positive mix of their rows, which keeps them bounded."""
    count, n, p, m = map(int, size.split(","))
    batch = dense_batch(rng, count, (n, p, m), shared)
    if linear:
        del batch["P"]
        batch["q"] = -(rng.uniform(size=(count, 1, m)) @ batch["G"])[:, 0]
    return batch


def run(
    workload: str, exact: Program, dtype: type, title: str, turns: int, rng: np.random.Generator
) -> None:
    """Time one workload on one batch."""
    batch = jax.tree.map(dtype, exact)
    exact = jax.tree.map(np.float64, batch)
    accuracy = 1e-5 if dtype is np.float64 else 1e-2
    if workload == "gradient":
        entrants = [compiled("convexa", gradient(lambda batch: solve_batch(batch).x), batch)]
        entrants += peers.differentiators(batch, gradient)
        entrants = [e._replace(run=functools.partial(lambda e: e.run()["h"], e)) for e in entrants]
        race(title, entrants, peers.reference_gradient(exact), turns, accuracy)
        return
    ours = compiled("convexa", lambda batch: solve_batch(batch).x, batch)
    entrants = [ours, *peers.solvers(batch)]
    if workload == "warm":
        moved = batch["q"] + dtype(0.01 * rng.normal(size=batch["q"].shape))
        before = solve_batch(batch | {"q": moved})
        warm = compiled("convexa, warm", lambda b, init: solve_batch(b, init=init).x, batch, before)
        entrants = [warm, ours._replace(name="convexa, cold")]
    race(title, entrants, peers.reference(exact)[0], turns, accuracy)


def main() -> None:
    """Run the chosen workloads at each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--sizes", nargs="+", default=SIZES, metavar="BATCH,N,EQ,INEQ")
    parser.add_argument("--shared", action="store_true", help="one P, A and G for the batch")
    parser.add_argument("--linear", action="store_true", help="LPs in place of QPs")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    jax.config.update("jax_enable_x64", True)

    rng = np.random.default_rng(arguments.seed)
    dtype = np.float32 if arguments.float32 else np.float64
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for workload in arguments.workloads:
        for size in arguments.sizes:
            batch = make_batch(rng, size, arguments.shared, arguments.linear)
            kind = f"{'LP' if arguments.linear else 'QP'}{', shared' * arguments.shared}"
            title = f"{workload}: {kind}, {dtype.__name__}, {size}"
            run(workload, batch, dtype, title, arguments.turns, rng)


if __name__ == "__main__":
    main()
