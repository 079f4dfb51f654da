"""`qp` and `lp`: check what the caller passed, and describe the program."""

from typing import Any

import numpy as np
from jax.typing import DTypeLike

from convexa.core import inputs
from convexa.core.inputs import Array
from convexa.core.loop import Recording
from convexa.core.operators import operator
from convexa.core.solution import Dual, Solution, starting_point
from convexa.programs.data import Data
from convexa.programs.engines import METHODS
from convexa.programs.first_order import solve as first_order
from convexa.programs.solve import solve_program


def qp(
    P: Array,
    q: Array,
    *,
    A: Array | None = None,
    b: Array | None = None,
    G: Array | None = None,
    h: Array | None = None,
    lb: Array | None = None,
    ub: Array | None = None,
    offset: Array = 0,
    soft: Array | None = None,
    smooth: Array | None = None,
    method: str = "auto",
    tol: Array | None = None,
    max_iter: Array | None = None,
    init: Solution | Array | None = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve a convex quadratic program.

        minimise  ½ xᵀPx + qᵀx + offset    subject to  Ax = b,  Gx ≤ h,  lb ≤ x ≤ ub

    At the optimum, Px + q + Aᵀ dual.eq + Gᵀ dual.ineq − dual.lb + dual.ub = 0.

    Args:
        P: Positive semidefinite, n × n. Only its symmetric part counts.
        q: The linear cost, of length n.
        A: The equality rows. They may be zero, repeated or dependent.
        b: Their right-hand sides.
        G: The inequality rows.
        h: Their right-hand sides. `inf` switches a row off.
        lb: Lower bounds, one number or n. `-inf` switches one off.
        ub: Upper bounds, one number or n. `inf` switches one off.
        offset: The objective's constant.
        soft: A price, or one per row of G: row i becomes the penalty
            soft[i]·max(0, G[i]·x − h[i]). `inf` keeps a row hard.
        smooth: Return the central-path point where slack × multiplier = `smooth` in each
            inequality, with that point's derivative.
        method: `"auto"`, or one engine alone: `"active_set"`, `"interior_point"` or the
            matrix-free `"first_order"`.
        tol: The relative optimality error to meet: by default 1e-8, or 1e-5 in float32.
        max_iter: A budget. If it runs out, the iterate reached is returned as `MAX_ITER`.
        init: An earlier `Solution`, or an x, to start from.
        history: How many iterations' values and residuals to record.
        iterates: Record x in the history too.
        progress: Show a tqdm bar.

    Returns:
        A `Solution`, whose `x`, `value` and `dual` are differentiable in all of the data.

    Example:
        >>> print(cx.qp([[1, 0], [0, 1]], [-2, -1.5], G=[[1, 1]], h=[1], lb=0).x)
        [0.75 0.25]
    """
    if P is None:
        raise TypeError("P must be a matrix; for a linear objective use lp")
    arrays = {"P": P, "q": q, "A": A, "b": b, "G": G, "h": h, "lb": lb, "ub": ub, "soft": soft}
    shown = (history, iterates, progress)
    return _program(arrays | {"offset": offset}, "q", smooth, method, tol, max_iter, init, shown)


def lp(
    c: Array,
    *,
    A: Array | None = None,
    b: Array | None = None,
    G: Array | None = None,
    h: Array | None = None,
    lb: Array | None = None,
    ub: Array | None = None,
    offset: Array = 0,
    soft: Array | None = None,
    smooth: Array | None = None,
    method: str = "auto",
    tol: Array | None = None,
    max_iter: Array | None = None,
    init: Solution | Array | None = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve a linear program. The arguments are those of `qp`; x is free unless `lb` says not.

        minimise  cᵀx + offset    subject to  Ax = b,  Gx ≤ h,  lb ≤ x ≤ ub

    The solution is piecewise constant in c, so that derivative is zero; `smooth` mends this.

    Example:
        >>> print(cx.lp([-1, -2], G=[[1, 1]], h=[1], lb=0).x)
        [0. 1.]
    """
    arrays = {"c": c, "A": A, "b": b, "G": G, "h": h, "lb": lb, "ub": ub, "soft": soft}
    shown = (history, iterates, progress)
    return _program(arrays | {"offset": offset}, "c", smooth, method, tol, max_iter, init, shown)


def _program(
    given: dict[str, Any],
    cost: str,
    smooth: Any,
    method: str,
    tol: Any,
    max_iter: Any,
    init: Any,
    shown: tuple[int, bool, bool],
) -> Solution:
    inputs.one_of("method", method, *METHODS, first_order.METHOD)
    given, n, rows = sized(given, cost)
    by_products = first_order.is_chosen(
        method, given, rows, n, tol, inputs.smoothing(smooth, float)
    )
    if not by_products:
        inputs.refuse_past_dense_limit("this program", (rows + n, n), first_order.ADVICE)
    arrays, result = (first_order.promote if by_products else inputs.promote)(
        given, (cost, "offset")
    )
    data = checked_data(arrays, cost)
    recording = Recording.of("lp" if cost == "c" else "qp", *shown, result)
    dtype = data.q.dtype
    options = (_start(init, data, dtype), inputs.tolerance(tol, dtype), inputs.budget(max_iter))
    if by_products:
        return first_order.solve_program(data, given.get("P"), *options, recording)
    mu = inputs.smoothing(smooth, dtype)
    if mu is not None and method == "active_set":
        raise ValueError('smooth needs the central path: use method="auto" or "interior_point"')
    return solve_program(data, mu, *options, method, recording)


def sized(given: dict[str, Any], cost: str) -> tuple[dict[str, Any], int, int]:
    """The arguments, with functions as operators; the variables; the rows, bounds included."""
    n, *heights = (
        np.size(inputs.as_array(name, given[name])) if given.get(name) is not None else 0
        for name in (cost, "b", "h")
    )
    shapes = {"P": (n, n), "A": (heights[0], n), "G": (heights[1], n)}
    functions = {
        name: operator(given[name], shape=shapes[name])
        for name in shapes
        if callable(given.get(name))
    }
    return (
        given | functions,
        n,
        sum(heights) + n * sum(given.get(name) is not None for name in ("lb", "ub")),
    )


def checked_data(arrays: dict[str, Any], cost: str) -> Data:
    """Check the shapes of promoted arrays. `cost` names the linear term."""
    q = arrays[cost]
    n = inputs.vector_length(cost, q)
    if n == 0:
        raise ValueError(f"{cost} is empty: a program needs at least one variable")
    per_variable = f"to match the {n} entries of {cost}"
    if "P" in arrays:
        inputs.require_shape("P", arrays["P"], (n, n), per_variable)
    A, b = _block(arrays, "A", "b", q, per_variable)
    G, h = _block(arrays, "G", "h", q, per_variable)
    for name in ("lb", "ub"):
        if name in arrays and arrays[name].ndim:
            inputs.require_shape(name, arrays[name], (n,), f"{per_variable} (or be one number)")
    if "soft" in arrays and "G" not in arrays:
        raise ValueError("soft prices the rows of G, but there is no G; write the bounds as rows")
    if "soft" in arrays and arrays["soft"].ndim:
        inputs.require_shape(
            "soft", arrays["soft"], h.shape, "one price per row of G (or be one number)"
        )
    inputs.require_shape("offset", arrays["offset"], (), "a single number")
    P, lb, ub, soft = (arrays.get(name) for name in ("P", "lb", "ub", "soft"))
    return Data(P, q, A, b, G, h, lb, ub, soft, arrays["offset"])


def _block(arrays: dict[str, Any], matrix: str, side: str, q: Any, why: str) -> tuple[Any, Any]:
    """One block of rows with its right-hand side. An absent block has no rows."""
    if (matrix in arrays) != (side in arrays):
        missing = side if matrix in arrays else matrix
        raise ValueError(f"{matrix} and {side} go together, but {missing} is missing")
    if matrix not in arrays or not (arrays[side].size or all(np.shape(arrays[matrix]))):
        return np.zeros((0, len(q)), q.dtype), np.zeros(0, q.dtype)
    m = inputs.vector_length(side, arrays[side])
    inputs.require_shape(matrix, arrays[matrix], (m, len(q)), f"{why} and the {m} of {side}")
    return arrays[matrix], arrays[side]


def _start(init: Any, data: Data, dtype: DTypeLike) -> tuple[Any, Dual | None] | None:
    if init is None:
        return None
    x = starting_point(init, data.q.shape, dtype, "one entry per variable")
    dual = getattr(init, "dual", None)
    if not isinstance(dual, Dual) or (dual.eq.shape, dual.ineq.shape) != (
        data.b.shape,
        data.h.shape,
    ):
        return x, None  # A solution to a program with other rows is still a good x.
    return x, Dual(*(inputs.cast(part, dtype) for part in dual))
