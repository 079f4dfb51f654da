"""Time entrants side by side: warmed up, interleaved, and reported by their median."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

_SECONDS_PER_TURN = 0.05
_KEEP: list[Any] = []
"""A compiled program does not keep alive the solver that its host callback calls."""


class Run(NamedTuple):
    """What the command line asks of one race."""

    title: str
    rng: np.random.Generator
    dtype: type
    turns: int
    shared: bool
    linear: bool

    @property
    def tol(self) -> float:
        """Our default tolerance, which peers are given."""
        return 1e-8 if self.dtype is np.float64 else 1e-5

    def normal(self, *shape: int) -> np.ndarray:
        """Standard normal numbers of the race's type."""
        return self.rng.normal(size=shape).astype(self.dtype)


class Entrant(NamedTuple):
    """A solver, ready to run on one workload. Memory is known only for programs that XLA runs."""

    name: str
    run: Callable[[], Any]
    compile_seconds: float | None = None
    peak_bytes: int | None = None


def compiled(name: str, function: Callable[..., Any], *args: Any) -> Entrant:
    """Compile from cold, tracing included."""
    args = jax.device_put(args)
    jax.clear_caches()
    start = time.perf_counter()
    program = jax.jit(function).lower(*args).compile()
    _KEEP.append(function)
    took = time.perf_counter() - start
    memory = program.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Entrant(name, lambda: jax.block_until_ready(program(*args)), took, peak)


def race(run: Run, entrants: list[Entrant], reference: np.ndarray, *accuracies: float) -> None:
    """Print each entrant's figures, and the first one's lead over the fastest accurate peer.

    Each run returns an array like `reference`, with one row per problem. The accuracies are for
    float64 and float32.
    """
    title, turns, accuracy = run.title, run.turns, accuracies[run.dtype is np.float32]
    # The 99th percentile, so that a peer is not ruled out by one unlucky problem.
    misses = [
        np.abs(np.asarray(entrant.run()) - reference).reshape(len(reference), -1).max(axis=1)
        for entrant in entrants
    ]
    errors = [np.quantile(np.nan_to_num(miss, nan=1e9), 0.99) for miss in misses]
    samples: list[list[float]] = [[] for _ in entrants]
    for _ in range(turns):
        for entrant, sample in zip(entrants, samples, strict=True):
            sample.append(seconds(entrant.run) / len(reference))
    medians = [statistics.median(sample) for sample in samples]

    print(f"\n{title}\n  {'':18}{'µs/problem':>11}{'error':>10}{'compile s':>11}{'peak MB':>9}")
    for entrant, median, error in zip(entrants, medians, errors, strict=True):
        wait = "-" if entrant.compile_seconds is None else f"{entrant.compile_seconds:.1f}"
        peak = "-" if entrant.peak_bytes is None else f"{entrant.peak_bytes / 1e6:.1f}"
        print(f"  {entrant.name:18}{median * 1e6:11.2f}{error:10.0e}{wait:>11}{peak:>9}")
    results = zip(medians, errors, entrants, strict=True)
    peers = [result for result in results if not result[2].name.startswith("convexa")]
    accurate = [(median, entrant.name) for median, error, entrant in peers if error <= accuracy]
    if accurate:
        median, name = min(accurate)
        print(f"  ratio {median / medians[0]:.2f}x against {name}", flush=True)


def seconds(run: Callable[[], Any]) -> float:
    """The mean time of a call, over one turn."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS_PER_TURN or not calls:
        run()
        calls += 1
    return elapsed / calls
