"""Random programs over mixed cones, against Clarabel: python -m benchmarks.random_cones"""

import argparse
import collections
from typing import Any, NamedTuple

import clarabel
import jax
import numpy as np
import scipy.sparse

import convexa as cx
from convexa import Status, cones

MIXES = {
    "second-order": (6, [cones.Zero(1), cones.Nonnegative(3), *[cones.SecondOrder(4)] * 3]),
    "semidefinite": (7, [cones.PSD(4), cones.Nonnegative(2), cones.PSD(2), cones.Zero(2)]),
    "curved": (5, [cones.Exponential(), cones.Power(0.3), cones.Exponential(), cones.Power(0.8)]),
    "all": (
        9,
        [
            cones.Power(0.4),
            cones.SecondOrder(3),
            cones.Zero(2),
            cones.PSD(3),
            cones.Exponential(),
            cones.Nonnegative(4),
            cones.SecondOrder(5),
        ],
    ),
}


class Program(NamedTuple):
    """The arguments of `conic`, less the cones."""

    P: np.ndarray
    q: np.ndarray
    A: np.ndarray
    b: np.ndarray


def interior(rng: np.random.Generator, cone: Any, dual: bool) -> np.ndarray:
    """A point well inside a cone, or inside its dual."""
    if isinstance(cone, cones.Zero):
        return rng.normal(size=cone.k) * dual
    if isinstance(cone, cones.Nonnegative):
        return rng.uniform(0.1, 2, cone.k)
    if isinstance(cone, cones.SecondOrder):
        tail = rng.normal(size=cone.k - 1)
        return np.append(np.linalg.norm(tail) + rng.uniform(0.1, 1), tail)
    if isinstance(cone, cones.PSD):
        root, (rows, columns) = rng.normal(size=(cone.k, 2 * cone.k)), np.tril_indices(cone.k)
        return (root @ root.T)[rows, columns] * np.where(rows == columns, 1, 2**0.5) / cone.k
    a, b, c = rng.uniform(0.3, 2), rng.uniform(0.3, 2), rng.uniform(-0.9, 0.9)
    if isinstance(cone, cones.Exponential):
        return np.array(
            [-a, a * c, a * np.exp(-c - 1) + b] if dual else [a * c, a, a * np.exp(c) + b]
        )
    return np.array([a, b, c * a**cone.alpha * b ** (1 - cone.alpha)])


def draw(rng: np.random.Generator, mix: str, kind: str, rank: int | None = None) -> Program:
    """A program that is `"solvable"`, `"infeasible"` or `"unbounded"`. `rank` is P's."""
    n, parts = MIXES[mix]
    s, z, slope = (
        np.concatenate([interior(rng, cone, dual) for cone in parts])
        for dual in (False, True, False)
    )
    root = rng.normal(size=(rng.choice([0, 0, 2, n]) if rank is None else rank, n))
    A, x, ray = rng.normal(size=(len(s), n)), rng.normal(size=n), rng.normal(size=n)
    if kind == "infeasible":
        A -= np.outer(z, z @ A) / (z @ z)
    if kind == "unbounded":
        A -= np.outer(A @ ray + slope, ray) / (ray @ ray)
        root -= np.outer(root @ ray, ray) / (ray @ ray)
    q, b = -A.T @ np.concatenate([interior(rng, cone, True) for cone in parts]), A @ x + s
    b -= (kind == "infeasible") * z * (b @ z + rng.uniform(0.1, 1)) / (z @ z)
    q -= (kind == "unbounded") * ray * (q @ ray + rng.uniform(0.1, 1)) / (ray @ ray)
    return Program(root.T @ root, q, A, b)


def for_clarabel(cone: Any) -> Any:
    """The same cone."""
    if isinstance(cone, cones.Exponential | cones.Power):
        return (
            clarabel.PowerConeT(cone.alpha)
            if hasattr(cone, "alpha")
            else clarabel.ExponentialConeT()
        )
    name = "PSDTriangle" if isinstance(cone, cones.PSD) else type(cone).__name__
    return getattr(clarabel, f"{name}ConeT")(cone.k)


def by_clarabel(program: Program, parts: list[Any]) -> tuple[Status, float, np.ndarray]:
    """Clarabel's status, value and x."""
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    P, A = scipy.sparse.csc_matrix(np.triu(program.P)), scipy.sparse.csc_matrix(program.A)
    found = clarabel.DefaultSolver(
        P, program.q, A, program.b, list(map(for_clarabel, parts)), settings
    ).solve()
    names = {
        "Solved": Status.SOLVED,
        "PrimalInfeasible": Status.INFEASIBLE,
        "DualInfeasible": Status.UNBOUNDED,
    }
    return (
        names.get(str(found.status).removeprefix("Almost"), Status.NOT_CONVERGED),
        found.obj_val,
        np.array(found.x),
    )


def compare(
    mix: str, count: int, seed: int, dtype: type = np.float64, decades: int = 0
) -> collections.Counter:
    """Tally the outcomes. We get rows, columns and objective rescaled by up to 10^decades."""
    rng, (n, parts) = np.random.default_rng(seed), MIXES[mix]
    kinds = rng.choice(["solvable", "infeasible", "unbounded"], count, p=[0.7, 0.15, 0.15])
    programs = [draw(rng, mix, kind) for kind in kinds]
    P, q, A, b = map(np.stack, zip(*programs, strict=True))
    cost, column, row = (
        10 ** rng.uniform(-decades, decades, (count, k)) for k in (1, n, len(parts))
    )
    row = np.repeat(row, [len(interior(rng, cone, False)) for cone in parts], axis=1)
    scaled = (
        P * (cost * column)[:, None] * column[..., None],
        cost * column * q,
        row[..., None] * A * column[:, None],
        row * b,
    )
    found = jax.vmap(lambda *data: cx.conic(*data, parts))(*(part.astype(dtype) for part in scaled))
    tally, allowed = collections.Counter(), 1e-6 if dtype is np.float64 else 1e-3
    for program, ours, value in zip(
        programs, np.asarray(found.status), np.asarray(found.value) / cost[:, 0], strict=True
    ):
        status, wanted, _ = by_clarabel(program, parts)
        close = not abs(value - wanted) > allowed * max(1, abs(wanted))
        same = f"agreed {status.name}" if close else "another value"
        tally[same if ours == status else f"{Status(ours).name} for {status.name}"] += 1
    return tally


def main() -> None:
    """Print a tally for each mix of cones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mixes", nargs="*", default=list(MIXES))
    parser.add_argument("--count", type=int, default=500, help="programs per mix")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--decades", type=int, nargs="+", default=[0], help="of random units")
    parser.add_argument("--float32", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    dtype = np.float32 if arguments.float32 else np.float64
    for mix in arguments.mixes:
        for decades in arguments.decades:
            print(
                mix,
                decades,
                dict(compare(mix, arguments.count, arguments.seed, dtype, decades)),
                flush=True,
            )


if __name__ == "__main__":
    main()
