"""Random programs. The hard ones are built around a known answer."""

from typing import NamedTuple

import numpy as np

from benchmarks.checks import Program, objective

KINDS = ("plain", "degenerate", "dependent", "singular", "at_zero", "infeasible", "unbounded")


def dense_batch(
    rng: np.random.Generator, batch: int, size: tuple[int, int, int], shared: bool = False
) -> Program:
    """Feasible, strictly convex QPs of size (variables, equalities, inequalities)."""
    n, p, m = size
    lead = () if shared else (batch,)
    root = rng.normal(size=(*lead, n, n))
    A, G = rng.normal(size=(*lead, p, n)), rng.normal(size=(*lead, m, n))
    inside = rng.normal(size=(batch, n, 1))
    return {
        "P": root @ root.mT / n + 0.1 * np.eye(n),
        "q": rng.normal(size=(batch, n)),
        "A": A,
        "b": (A @ inside)[..., 0],
        "G": G,
        "h": (G @ inside)[..., 0] + rng.uniform(size=(batch, m)),
    }


class Case(NamedTuple):
    """A program in awkward units, the same in natural ones, and what is true of it."""

    program: Program
    natural: Program
    column: np.ndarray
    kind: str
    status: str
    value: float


def hard_case(
    rng: np.random.Generator,
    size: tuple[int, int, int],
    linear: bool,
    soft: bool = False,
    decades: float = 8,
) -> Case:
    """A program of a random kind. Half have their rows, columns and objective badly scaled."""
    n, p, m = size
    kind = str(rng.choice(KINDS))
    whole = rng.random() < 0.5  # Small integers make ties, zeros and dependence exact.

    def draw(*shape: int) -> np.ndarray:
        values = rng.integers(-3, 4, shape).astype(float) if whole else rng.normal(size=shape)
        return values * (rng.random(shape) < rng.choice([0.4, 1, 1]))

    def positive(count: int) -> np.ndarray:
        return rng.integers(1, 4, count).astype(float) if whole else rng.uniform(0.1, 2, count)

    root, A, G = draw(n + 2, n), draw(p, n), draw(m, n)
    x = np.zeros(n) if kind == "at_zero" else draw(n)
    if kind in ("singular", "unbounded") or rng.random() < 0.2:
        root[rng.integers(n) :] = 0
    if kind == "dependent":
        for rows in (A, G):
            for i in range(1, len(rows)):
                if rng.random() < 0.5:
                    rows[i] = rng.integers(-1, 3, i) * (rng.random(i) < 2 / i) @ rows[:i]
    ray = np.zeros(n)
    if kind == "unbounded":
        ray = np.append(1.0, draw(n - 1))
        root[:, 0], A[:, 0] = -root[:, 1:] @ ray[1:], -A[:, 1:] @ ray[1:]
        G[:, 0] = -G[:, 1:] @ ray[1:] - positive(m) * (rng.random(m) < 0.7)

    # Rows of G, then lower bounds, then upper bounds: tight or not, with a multiplier or not.
    share = 0.7 if kind in ("degenerate", "at_zero") else min(0.4, (n - p) / (2 * m + 1))
    tight = rng.random(m + 2 * n) < np.repeat([share, share / 2], [m, 2 * n])
    slack = np.where(tight, 0, positive(m + 2 * n))
    y = tight * positive(m + 2 * n) * (rng.random(m + 2 * n) < (1 if kind == "plain" else 0.7))
    off = rng.random(m + 2 * n) < np.repeat([0.1, rng.choice([0.3, 0.9, 1])], [m, 2 * n])
    off[m:] |= np.append(ray < 0, ray > 0)
    slack[off], y[off] = np.inf, 0
    prices = np.full(m, np.inf)
    if soft and kind not in ("infeasible", "unbounded"):
        broken = ~off[:m] & (rng.random(m) < 0.2)
        slack[:m][broken], y[:m][broken] = -positive(m)[broken], positive(m)[broken]
        prices = np.where(broken, y[:m], np.where(rng.random(m) < 0.3, np.inf, y[:m] + positive(m)))

    P = np.zeros((n, n)) if linear else root.T @ root
    q = -P @ x - A.T @ draw(p) - G.T @ y[:m] + y[m : m + n] - y[m + n :]
    natural = {"q": q, "A": A, "b": A @ x, "G": G, "h": G @ x + slack[:m]}
    natural |= {"lb": x - slack[m : m + n], "ub": x + slack[m + n :]}
    natural |= ({} if linear else {"P": P}) | ({"soft": prices} if soft else {})
    status, value = "SOLVED", objective(natural, x)
    if kind == "unbounded":
        q[0] -= q @ ray + positive(1)[0]
        status = "UNBOUNDED"
    if kind == "infeasible":
        weights, signed = positive(m - 1) * (rng.random(m - 1) < 0.5) * ~off[1:m], draw(p)
        gap = 10.0 ** rng.integers(-3, 1)
        G[0] = -weights @ G[1:] - signed @ A
        natural["h"][0] = (
            -weights @ np.where(off[1:m], 0, natural["h"][1:]) - signed @ natural["b"] - gap
        )
        status = "INFEASIBLE"

    spread = decades * (rng.random() < 0.5)

    def units(count: int) -> np.ndarray:
        return 10.0 ** (rng.uniform(-spread, spread, count) * (rng.random(count) < 0.5))

    column = units(n) * units(1)
    program = rescale(natural, units(1)[0], units(p), units(m), column)
    return Case(program, natural, column, kind, status, value)


def rescale(
    program: Program, cost: float, eq: np.ndarray, ineq: np.ndarray, column: np.ndarray
) -> Program:
    """The same program in other units. Its solution, times `column`, is the original's."""
    factors = {
        "P": cost * np.outer(column, column),
        "q": cost * column,
        "A": np.outer(eq, column),
        "b": eq,
        "G": np.outer(ineq, column),
        "h": ineq,
        "soft": cost / ineq,
        "lb": 1 / column,
        "ub": 1 / column,
    }
    return {name: value * factors[name] for name, value in program.items()}


def stack(programs: list[Program]) -> Program:
    """One batch from programs of one shape."""
    return {name: np.stack([program[name] for program in programs]) for name in programs[0]}
