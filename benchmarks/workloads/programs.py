"""Batched dense QPs and LPs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers
from benchmarks.checks import Program, solve
from benchmarks.harness import Run, compiled, race
from benchmarks.problems import dense_batch

SIZES = ("4096,4,1,8", "1024,10,2,20", "256,32,8,64", "64,100,20,200")


def solve_batch(batch: Program, **options: Any) -> Any:
    """Our solution, at default settings. A matrix with no batch axis is shared."""
    axes = {name: 0 if part.ndim == 2 + name.isupper() else None for name, part in batch.items()}
    return jax.vmap(solve, [axes])(batch, **options)


def gradient(layer: Callable[[Program], jax.Array]) -> Callable[[Program], Any]:
    """The gradient of ½‖x‖² in all of the data."""
    return jax.grad(lambda batch: jnp.sum(layer(batch) ** 2) / 2)


def make_batch(run: Run, count: int, *sizes: int) -> tuple[Program, Program]:
    """Random QPs, or LPs whose cost is a positive mix of their rows; and the same in float64."""
    batch = dense_batch(run.rng, count, sizes, run.shared)
    if run.linear:
        del batch["P"]
        batch["q"] = -(run.rng.uniform(size=(count, 1, sizes[-1])) @ batch["G"])[:, 0]
    batch = jax.tree.map(run.dtype, batch)
    return batch, jax.tree.map(np.float64, batch)


def race_solve(run: Run, *sizes: int) -> None:
    """BATCH,N,EQ,INEQ: batched programs."""
    batch, exact = make_batch(run, *sizes)
    ours = compiled("convexa", lambda batch: solve_batch(batch).x, batch)
    race(run, [ours, *peers.solvers(batch)], peers.reference(exact)[0], 1e-5, 1e-2)


def race_gradient(run: Run, *sizes: int) -> None:
    """The same, with the gradient."""
    batch, exact = make_batch(run, *sizes)
    entrants = [compiled("convexa", gradient(lambda batch: solve_batch(batch).x), batch)]
    entrants += peers.differentiators(batch, gradient)
    entrants = [e._replace(run=functools.partial(lambda e: e.run()["h"], e)) for e in entrants]
    race(run, entrants, peers.reference_gradient(exact), 1e-5, 1e-2)


def race_warm(run: Run, *sizes: int) -> None:
    """The same, started from the solution for a q that differs by 1%."""
    batch, exact = make_batch(run, *sizes)
    before = solve_batch(batch | {"q": batch["q"] + 0.01 * run.normal(*batch["q"].shape)})
    warm = compiled("convexa, warm", lambda b, init: solve_batch(b, init=init).x, batch, before)
    cold = compiled("cold", lambda batch: solve_batch(batch).x, batch)
    race(run, [warm, cold], peers.reference(exact)[0], 1e-5, 1e-2)


WORKLOADS = {
    "solve": (race_solve, SIZES),
    "gradient": (race_gradient, SIZES),
    "warm": (race_warm, SIZES),
}
