"""Every projection and proximal operator, with an independent statement of it for Clarabel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import clarabel
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from clarabel import NonnegativeConeT as Positive
from clarabel import PSDTriangleConeT as Semidefinite
from clarabel import SecondOrderConeT as Lorentz
from clarabel import ZeroConeT as Zero

from convexa import project, prox


class Case(NamedTuple):
    """`function` minimises ½‖p − x‖² + ½·ridge·‖p‖² + cost(w), with `cones(p, w)` in their cones.

    A case with no cost is a projection. `violation` is for sets whose cones need the spare w.
    """

    name: str
    function: Callable[..., Any]
    shape: tuple[int, ...]
    parameters: dict[str, Any]
    cones: Callable[..., list]
    spare: int = 0
    cost: Callable[..., float] | None = None
    violation: Callable[..., float] | None = None
    ridge: float = 0


def triangle(matrix):
    rows, columns = np.tril_indices(len(matrix))
    return Semidefinite, matrix[rows, columns] * np.where(rows == columns, 1, 2**0.5)


def exponential(_):
    return clarabel.ExponentialConeT()


def power(_):
    return clarabel.PowerConeT(0.3)


def symmetric(p):
    return [(Zero, (p - p.T)[np.triu_indices(len(p), 1)]), triangle(p)]


def above_nuclear_norm(p, w):
    """w holds a 3×3 and a 2×2 block, and half of their traces is at least ‖p‖_*."""
    left, right = np.zeros((3, 3)), np.zeros((2, 2))
    left[np.tril_indices(3)], right[np.tril_indices(2)] = w[:6], w[6:]
    return triangle(np.block([[left, p], [p.T, right]]))


def half_trace(w):
    return w[[0, 2, 5, 6, 8]].sum() / 2


def within(p, lb, ub):
    return [(Positive, p - lb), (Positive, (ub - p)[np.isfinite(ub + 0 * p)])]


def ball_and_plane(x, radius, a, tol=None):
    sets = [lambda p: project.ball(p, radius), lambda p: project.halfspace(p, a, 0.3)]
    return project.intersection(x, [*sets, project.nonnegative], tol=tol)


def dependent(rows):
    return jnp.concatenate([rows, rows[:1] - 2 * rows[1:]])


NORMAL = np.array([1, -2, 0.5, 0])
ROWS = np.array([[1, 1, 0, 2], [0.5, -1, 1, 0]])
SHAPE = np.array([[2, 0.5, 0, 0], [0.5, 1, 0.2, 0], [0, 0.2, 3, 0.1], [0, 0, 0.1, 0.5]])
LOW, HIGH = np.array([-1, 0, -0.5, 0.2]), np.array([1, np.inf, 0.5, 0.7])

CASES = [
    Case("exponential", project.exponential, (3,), {}, lambda p, w: [(exponential, p)]),
    Case("power", project.power, (3,), {"alpha": 0.3}, lambda p, w, alpha: [(power, p)]),
    Case("box", project.box, (4,), {"lb": LOW, "ub": HIGH}, lambda p, w, lb, ub: within(p, lb, ub)),
    Case("nonnegative", project.nonnegative, (4,), {}, lambda p, w: [(Positive, p)]),
    Case(
        "ball",
        project.ball,
        (4,),
        {"radius": 1.5, "center": LOW},
        lambda p, w, radius, center: [(Lorentz, [radius, *(p - center)])],
    ),
    Case(
        "l1_ball",
        project.l1_ball,
        (4,),
        {"radius": 2.0},
        lambda p, w, radius: [(Positive, [*(w - p), *(w + p), radius - w.sum()])],
        4,
        violation=lambda p: np.abs(p).sum() - 2,
    ),
    Case(
        "ellipsoid",
        project.ellipsoid,
        (4,),
        {"A": SHAPE, "center": LOW},
        lambda p, w, A, center: [(Lorentz, [1, *((p - center) @ np.linalg.cholesky(A))])],
    ),
    Case(
        "nuclear_ball",
        project.nuclear_ball,
        (3, 2),
        {"radius": 2.0},
        lambda p, w, radius: [above_nuclear_norm(p, w), (Positive, [radius - half_trace(w)])],
        9,
        violation=lambda p: np.linalg.norm(p, "nuc") - 2,
    ),
    Case(
        "spectral_ball",
        project.spectral_ball,
        (2, 3),
        {"radius": 1.0},
        lambda p, w, radius: [
            triangle(np.block([[radius * np.eye(2), p], [p.T, radius * np.eye(3)]]))
        ],
        violation=lambda p: np.linalg.norm(p, 2) - 1,
    ),
    Case(
        "hyperplane",
        project.hyperplane,
        (4,),
        {"a": NORMAL, "b": 1.0},
        lambda p, w, a, b: [(Zero, [a @ p - b])],
    ),
    Case(
        "halfspace",
        project.halfspace,
        (4,),
        {"a": NORMAL, "b": 0.5},
        lambda p, w, a, b: [(Positive, [b - a @ p])],
    ),
    Case(
        "affine",
        lambda x, A, b: project.affine(x, dependent(A), dependent(b)),
        (4,),
        {"A": ROWS, "b": [1.0, -1]},
        lambda p, w, A, b: [(Zero, A @ p - b)],
    ),
    Case("null_space", project.null_space, (4,), {"A": ROWS}, lambda p, w, A: [(Zero, A @ p)]),
    Case(
        "span",
        lambda x, A: project.span(x, dependent(A).T),
        (4,),
        {"A": ROWS},
        lambda p, w, A: [(Zero, p - w @ A)],
        2,
        violation=lambda p: np.linalg.svd([*ROWS, p])[1][-1],
    ),
    Case(
        "simplex",
        project.simplex,
        (5,),
        {"total": 1.5},
        lambda p, w, total: [(Positive, p), (Zero, [p.sum() - total])],
    ),
    Case(
        "capped_simplex",
        project.capped_simplex,
        (5,),
        {"total": 2.2, "cap": 1.0},
        lambda p, w, total, cap: [*within(p, 0, cap), (Zero, [p.sum() - total])],
    ),
    Case(
        "box_hyperplane",
        project.box_hyperplane,
        (4,),
        {"a": NORMAL, "b": -0.4, "lb": LOW, "ub": HIGH},
        lambda p, w, a, b, lb, ub: [*within(p, lb, ub), (Zero, [a @ p - b])],
    ),
    Case("monotone", project.monotone, (6,), {}, lambda p, w: [(Positive, np.diff(p))]),
    Case("soc", project.soc, (3,), {}, lambda p, w: [(Lorentz, p)]),
    Case(
        "psd",
        project.psd,
        (3, 3),
        {},
        lambda p, w: symmetric(p),
        violation=lambda p: -np.linalg.eigvalsh(p)[0] + np.abs(p - p.T).max(),
    ),
    Case(
        "polyhedron",
        project.polyhedron,
        (4,),
        {"G": ROWS, "h": [1.0, 0.5], "lb": LOW},
        lambda p, w, G, h, lb: [(Positive, h - G @ p), (Positive, p - lb)],
    ),
    Case(
        "intersection",
        ball_and_plane,
        (4,),
        {"radius": 1.2, "a": NORMAL + 0.1},
        lambda p, w, radius, a: [(Lorentz, [radius, *p]), (Positive, [0.3 - a @ p, *p])],
    ),
    Case(
        "correlation",
        project.correlation,
        (3, 3),
        {},
        lambda p, w: [*symmetric(p), (Zero, p.diagonal() - 1)],
        violation=lambda p: np.abs(p.diagonal() - 1).max() - np.linalg.eigvalsh(p)[0],
    ),
    Case(
        "l1",
        prox.l1,
        (4,),
        {"weight": [0.5, 1, 0.1, 2]},
        lambda p, w, weight: [(Positive, [*(w - p), *(w + p)])],
        4,
        lambda w, weight: weight @ w,
    ),
    Case(
        "elastic_net",
        prox.elastic_net,
        (4,),
        {"weight": 0.8, "l1_ratio": 0.6},
        lambda p, w, **_: [(Positive, [*(w - p), *(w + p)])],
        4,
        lambda w, **_: 0.8 * 0.6 * w.sum(),
        ridge=0.8 * 0.4,
    ),
    Case(
        "group_l2",
        prox.group_l2,
        (2, 3),
        {"weight": [1.0, 2]},
        lambda p, w, weight: [(Lorentz, [bound, *row]) for bound, row in zip(w, p, strict=True)],
        2,
        lambda w, weight: weight @ w,
    ),
    Case(
        "nuclear",
        prox.nuclear,
        (3, 2),
        {"weight": 1.0},
        lambda p, w, weight: [above_nuclear_norm(p, w)],
        9,
        lambda w, weight: weight * half_trace(w),
    ),
]
CASES = [
    case._replace(parameters={k: np.array(v) for k, v in case.parameters.items()}) for case in CASES
]


def outside_exponential(v):
    """The least of three ways to move v into the cone."""
    x, y, z = v
    to_face = max(x, abs(y), -z)
    if min(y, z) <= 0:
        return to_face
    return min(to_face, x - y * np.log(z / y), y * np.exp(min(x / y, 700)) - z)


def violation(case, p):
    """How far p is from meeting its set's conditions."""
    if case.violation:
        return case.violation(p)
    measures = {
        exponential: outside_exponential,
        power: lambda v: max(-v[:2].min(), abs(v[2]) - np.prod(abs(v[:2]) ** [0.3, 0.7])),
        Zero: lambda rows: np.abs(rows).max(),
        Positive: lambda rows: -np.min(rows),
        Lorentz: lambda rows: np.linalg.norm(rows[1:]) - rows[0],
    }
    return max(measures[cone](rows) for cone, rows in case.cones(p, None, **case.parameters))


def by_clarabel(case, points):
    """The minimiser for each point."""
    n = np.prod(case.shape)

    def blocks(z):
        return case.cones(z[:n].reshape(case.shape), z[n:], **case.parameters)

    zero, units = np.zeros(n + case.spare), np.eye(n + case.spare)
    rows = np.array([np.concatenate([rows for _, rows in blocks(z)]) for z in (zero, *units)])
    cones = [
        cone(int((2 * len(rows)) ** 0.5) if cone is Semidefinite else len(rows))
        for cone, rows in blocks(zero)
    ]
    cost = [case.cost(z[n:], **case.parameters) if case.cost else 0 for z in units[n:]]
    P, A = (
        scipy.sparse.csc_matrix(part)
        for part in ((1 + case.ridge) * units[:, :n] @ units[:n], (rows[0] - rows[1:]).T)
    )
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.max_step_fraction = 0.9  # With longer steps it cycles on a few of the points.
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-12
    solve = (
        clarabel.DefaultSolver(P, np.append(-x.ravel(), cost), A, rows[0], cones, settings).solve()
        for x in points
    )
    return np.reshape([solution.x[:n] for solution in solve], points.shape)
