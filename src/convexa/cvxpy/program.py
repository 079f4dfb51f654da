"""CVXPY's cone program, handed to the front end that fits it."""

from typing import Any

import jax
import jax.numpy as jnp

from convexa import cones
from convexa.core.solution import Dual, Solution
from convexa.programs.conic.general import conic
from convexa.programs.data import Certificate
from convexa.programs.front import lp, qp


def row_blocks(dims: Any, m: int) -> dict[tuple[str, str], slice]:
    """The names of each matrix and its right-hand side, and the rows that they hold."""
    if dims.zero + dims.nonneg < m:
        return {("A", "b"): slice(0, m)}
    blocks = {("A", "b"): slice(0, dims.zero), ("G", "h"): slice(dims.zero, m)}
    return {names: rows for names, rows in blocks.items() if rows.start < rows.stop}


def solve(dims: Any, data: dict[str, Any], **options: Any) -> Solution:
    """`data` has q, the `offset`, the blocks of `row_blocks`, and perhaps P."""
    curved = [
        *map(cones.SecondOrder, dims.soc),
        *map(cones.PSD, dims.psd),
        *[cones.Exponential()] * dims.exp,
        *(cones.Power(float(alpha)) for alpha in dims.p3d),
    ]
    rest = {name: part for name, part in data.items() if name not in ("P", "q")} | options
    P, q = data.get("P"), data["q"]
    if curved:
        return conic(
            P, q, cones=[cones.Zero(dims.zero), cones.Nonnegative(dims.nonneg), *curved], **rest
        )
    return lp(q, **rest) if P is None else qp(P, q, **rest)


def row_weights(named: Any) -> jax.Array:
    """A `dual` or a `certificate` as one vector, in CVXPY's order."""
    if isinstance(named, Dual | Certificate):
        return jnp.append(named.eq, named.ineq)
    return getattr(named, "weights", named)
