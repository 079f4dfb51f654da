"""`socp`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from convexa.core import devices
from convexa.core.inputs import Array
from convexa.core.loop import Recording
from convexa.core.solution import Solution, with_dtype
from convexa.programs.cones.second_order import SecondOrder
from convexa.programs.conic import constraints
from convexa.programs.conic.constraints import ConeDual, Entry
from convexa.programs.conic.product import Cones
from convexa.programs.conic.solve import Limits, checked_options, solve
from convexa.programs.data import Data


def socp(
    c: Array,
    *,
    soc: Any,
    P: Array | None = None,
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
    """Solve a second-order cone program. The other arguments are those of `qp`.

        minimise  ½ xᵀPx + cᵀx    subject to  ‖Fx + g‖ ≤ dᵀx + e,  and the linear constraints

    Args:
        soc: A list of (F, g, d, e). With a leading axis on F, an entry is many constraints, and its
            other parts have that axis too or are shared. g and d may be single numbers.

    Returns:
        A `Solution` whose `dual.soc` has an array for each entry: the multiplier of dᵀx + e, then
        those of Fx + g.

    Example:
        >>> print(cx.socp([3, 4], soc=[(jnp.eye(2), 0, 0, 1)]).x)
        [-0.6 -0.8]
    """
    given = {
        "P": P,
        "c": c,
        "A": A,
        "b": b,
        "G": G,
        "h": h,
        "lb": lb,
        "ub": ub,
        "soft": soft,
        "offset": offset,
    }
    data, groups, places, result = constraints.checked(
        given, "c", "soc", soc, "Fgde", lambda k, n: ((k, n), (k,), (n,), ())
    )
    if not all(F.shape[1] for F, *_ in groups):
        raise ValueError("an F in soc has no rows; write that constraint in G and h")
    init = constraints.start(init, data, "soc", places, [(F.shape[1] + 1,) for F, *_ in groups])
    options = checked_options(
        "socp", (data.q.dtype, result), smooth, method, tol, max_iter, history, iterates, progress
    )
    return _solve(data, groups, init, *options, places)


@devices.solver("recording", "places")
def _solve(
    given: Data,
    groups: Any,
    init: Any,
    limits: Limits,
    recording: Recording,
    places: tuple[Entry, ...],
) -> Solution:
    groups = list(map(constraints.without_infinities, groups))
    G = [-jnp.concatenate([d[:, None], F], axis=1) for F, _, d, _ in groups]
    h = [jnp.concatenate([e[:, None], g], axis=1) for _, g, _, e in groups]
    data = constraints.with_rows(
        constraints.with_soft_variables(given),
        [rows.reshape(-1, len(given.q)) for rows in G],
        [side.ravel() for side in h],
    )
    kinds = tuple(SecondOrder(side.shape[1]) for side in h)
    cones = Cones(kinds, tuple(map(len, h)), len(given.b) + len(given.h))

    def own(z: jax.Array) -> tuple[jax.Array, ...]:
        parts = jnp.split(z, np.cumsum([side.size for side in h], dtype=int))
        stacks = [part.reshape(side.shape) for part, side in zip(parts, h, strict=False)]
        return tuple(place.of(stacks) for place in places)

    def flat(x: jax.Array, dual: ConeDual) -> jax.Array:
        return jnp.concatenate([x[:0], *constraints.regrouped(dual.soc, places)])

    found = solve(data, cones, constraints.warm_start(init, given, data, flat), limits, recording)
    found = constraints.named(found, given, data, "soc", own, found.certificate.weights)
    return with_dtype(found, recording.dtype)
