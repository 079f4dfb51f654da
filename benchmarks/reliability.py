"""Count wrong answers on random programs: python -m benchmarks.reliability [hard | float32]"""

import argparse
import collections
from collections.abc import Iterator

import jax
import numpy as np

import convexa as cx
from benchmarks.checks import objective, solve, violation
from benchmarks.problems import Case, dense_batch, hard_case, stack

HARD_SIZES = ((2, 1, 3), (5, 2, 9), (8, 0, 30), (14, 5, 6), (24, 6, 40))
FLOAT32_SIZES = ((2, 0, 4), (5, 1, 10), (12, 3, 24), (25, 5, 50), (60, 10, 120))


def fault(case: Case, status: cx.Status, x: np.ndarray, accuracy: float = 1e-6) -> str | None:
    """What is wrong with an answer, judged in the case's natural units."""
    if status.name != case.status:
        return f"{status.name} for {case.status}"
    if status != cx.Status.SOLVED:
        return None
    x = x * case.column
    if violation(case.natural, x) > accuracy:
        return "SOLVED but infeasible"
    if abs(objective(case.natural, x) - case.value) > accuracy * max(1, abs(case.value)):
        return "SOLVED but not optimal"
    return None


def faults(cases: list[Case]) -> Iterator[tuple[int, str]]:
    """Solve cases of one shape as a batch, and name each one that came out wrong."""
    solutions = jax.vmap(solve)(stack([case.program for case in cases]))
    answers = zip(cases, np.asarray(solutions.status), np.asarray(solutions.x), strict=True)
    for index, (case, status, x) in enumerate(answers):
        if message := fault(case, cx.Status(status), x):
            yield index, message


def hard(rng: np.random.Generator, count: int) -> None:
    """Degenerate, dependent, singular, badly scaled, infeasible and unbounded QPs and LPs."""
    shapes = [
        (size, linear, k % 2 == 1) for k, size in enumerate(HARD_SIZES) for linear in (False, True)
    ]
    tally: collections.Counter[str] = collections.Counter()
    for shape in shapes:
        cases = [hard_case(rng, *shape) for _ in range(count // len(shapes))]
        tally.update(message for _, message in faults(cases))
    print(f"{count - tally.total()} of {count} right", *tally.items())


def float32(rng: np.random.Generator, count: int) -> None:
    """Well-conditioned QPs in float32, against their float64 answers."""
    for size in FLOAT32_SIZES:
        errors = []
        for _ in range(count // len(FLOAT32_SIZES) // 1000):
            single = jax.tree.map(np.float32, dense_batch(rng, 1000, size))
            x, exact = (
                jax.vmap(solve)(batch).x for batch in (single, jax.tree.map(np.float64, single))
            )
            errors.append(np.max(np.abs(np.asarray(x) - exact), axis=1))
        error = np.concatenate(errors)
        print(f"{size}: {np.sum(error <= 1e-3)} of {len(error)} solved within 1e-3,", end=" ")
        print(f"{np.isnan(error).sum()} unsolved, worst error {np.nanmax(error):.1e}", flush=True)


def main() -> None:
    """Run one of the two counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("hard", "float32"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    check, count = (hard, 10_000) if arguments.check == "hard" else (float32, 100_000)
    check(np.random.default_rng(arguments.seed), count)


if __name__ == "__main__":
    main()
