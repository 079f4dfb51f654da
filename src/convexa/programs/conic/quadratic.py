"""`qcqp`. It is solved over cones, and differentiated as it was written.

The square root of a singular P_i has no derivative, though the solution has one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices
from convexa.core.control import vary_alike
from convexa.core.dense import (
    diagonal,
    dot,
    epsilon,
    largest,
    quotient,
    reciprocal,
    rescale,
    unit_of,
)
from convexa.core.eigen import eigh
from convexa.core.inputs import Array
from convexa.core.loop import Recording
from convexa.core.solution import Solution, with_dtype
from convexa.core.status import Status, first_status
from convexa.programs import nonlinear
from convexa.programs.cones.second_order import Paraboloid
from convexa.programs.conic import constraints
from convexa.programs.conic.complementarity import Split
from convexa.programs.conic.constraints import ConeDual, Entry
from convexa.programs.conic.product import Cones
from convexa.programs.conic.solve import Limits, checked_options, report, run
from convexa.programs.data import Data, standard_form
from convexa.programs.engines import is_convex
from convexa.programs.problem import Point


def qcqp(
    P: Array | None,
    q: Array,
    *,
    quad: Any,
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
    """Solve a convex program with quadratic constraints. The other arguments are those of `qp`.

        minimise  ½ xᵀPx + qᵀx    subject to  ½ xᵀP_i x + q_iᵀx + r_i ≤ 0,  and the linear ones

    Args:
        P: Positive semidefinite, or `None`.
        quad: A list of (P_i, q_i, r_i), with each P_i positive semidefinite. With a leading axis on
            P_i, an entry is many constraints. q_i may be a single number.

    Returns:
        A `Solution` whose `dual.quad` has the multipliers of each entry.

    Example:
        >>> found = cx.qcqp(None, [3, 4], quad=[(jnp.eye(2), 0, -0.5)])
        >>> print(found.x, *found.dual.quad)
        [-0.6 -0.8] 5.0
    """
    given = {
        "P": P,
        "q": q,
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
        given, "q", "quad", quad, "Pqr", lambda _, n: ((n, n), (n,), ())
    )
    init = constraints.start(init, data, "quad", places, [()])
    options = checked_options(
        "qcqp", (data.q.dtype, result), smooth, method, tol, max_iter, history, iterates, progress
    )
    none = tuple(np.zeros((0, *data.q.shape * axes), data.q.dtype) for axes in (2, 1, 0))
    return _solve(data, groups[0] if groups else none, init, *options, places)


def _as_cone(P: jax.Array, q: jax.Array, r: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """G, h and u, where h − Gx = (t/u + u/2, t/u − u/2, Fx + g), for the constraint t ≥ ½‖Fx + g‖².

    The cone is best conditioned if u² is about t at the solution.
    """
    P = P / 2 + P.T / 2
    sizes = jnp.sqrt(jnp.abs(diagonal(P)))
    values, V = eigh(rescale(reciprocal(sizes, 0), P, reciprocal(sizes, 0)))
    roots = jnp.sqrt(jnp.where(values > 4 * epsilon(values) * largest(values), values, 0))
    F = rescale(roots, V.T, sizes)
    # Complete the square of a set that lies far from the origin.
    g = quotient(dot(quotient(q, sizes), V), roots)
    g = jnp.where(jnp.sum(g * g) < 4 * r, g, 0)
    q, r = q - dot(g, F), r - jnp.sum(g * g) / 2
    # A nearly flat P_i would make the last guess huge, and r would be lost beside it.
    reach = largest(quotient(q, sizes))
    u = jnp.where(
        r != 0,
        jnp.clip(reach, jnp.sqrt(jnp.abs(r)), 2 * jnp.sqrt(jnp.abs(r))),
        jnp.sqrt(largest(q)),
    )
    u = jnp.where(u > 0, u, unit_of(F))
    side = jnp.append(jnp.stack([u / 2 - r / u, -u / 2 - r / u]), g)
    return jnp.concatenate([q[None] / u, q[None] / u, -F]), side, u


def _objective(P: jax.Array | None, q: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.sum(x * (q if P is None else q + dot(P, x) / 2))


def _constraints(quad: tuple[jax.Array, ...], x: jax.Array) -> jax.Array:
    P, q, r = quad
    return jax.vmap(_objective, (0, 0, None))(P, q, x[: q.shape[1]]) + r


@devices.solver("recording", "places")
def _solve(
    given: Data,
    quad: Any,
    init: Any,
    limits: Limits,
    recording: Recording,
    places: tuple[Entry, ...],
) -> Solution:
    given, quad, limits = vary_alike((given, quad, limits))
    quad, linear = constraints.without_infinities(quad), constraints.with_soft_variables(given)
    fixed, (count, n) = lax.stop_gradient(quad), quad[1].shape
    G, h, units = jax.vmap(_as_cone)(*fixed)
    data = constraints.with_rows(linear, [G.reshape(-1, n)], [h.ravel()])
    cones = Cones(
        (Paraboloid(n + 2),) * bool(count), (count,) * bool(count), len(given.b) + len(given.h)
    )
    fault = first_status(
        (~jnp.isfinite(sum(map(largest, fixed))), Status.INVALID_INPUT),
        (~jnp.all(jax.vmap(is_convex)(fixed[0] / 2 + fixed[0].mT / 2)), Status.NOT_CONVEX),
    )

    def as_cones(x: jax.Array, dual: ConeDual) -> jax.Array:
        weights = jnp.concatenate([x[:0], *constraints.regrouped(dual.quad, places)])
        mirrored = (dot(G, x) - h).at[:, 0].multiply(-1)
        return (weights[:, None] * mirrored).ravel()

    def by_constraint(z: jax.Array) -> jax.Array:
        """The standard form's multipliers, with one for each cone."""
        own = z[cones.start : cones.end].reshape(count, n + 2)
        return jnp.concatenate([z[: cones.start], (own[:, 0] + own[:, 1]) / units, z[cones.end :]])

    warm = constraints.warm_start(init, given, data, as_cones)
    outcome, log = run(data, cones, warm, limits, recording, fault=fault)
    (x, s, z, _), (tilt, (row, column, cost)) = outcome.point, outcome.units
    # Only the sum of a cone's first two multipliers is read, and undoing the tilt would blur it.
    boost = cones.map(
        jnp.ones_like(z), lambda _, v: jnp.full_like(v, v[0] / v[1]), cones.groups, tilt
    )
    rows = standard_form(lax.stop_gradient(data))
    y = by_constraint(z * (row / cost) * lax.rsqrt(boost))
    pressed = Split.of(rows, cones, z - s).z if limits.mu is None else z
    tight = by_constraint(jnp.where(rows.equality, 1, pressed)) > 0
    program = nonlinear.Program(
        Partial(_objective, linear.P, linear.q), Partial(_constraints, quad), linear
    )
    x, y, value = nonlinear.differentiable(
        program, limits.mu, Point(x * column, y, tight), outcome.status
    )

    whole = constraints.with_rows(linear, [quad[1]], [quad[2]])
    found = report((x, value, y), given.offset, outcome, log)
    proof = by_constraint(outcome.proof.weights)
    found = constraints.named(
        found, given, whole, "quad", lambda y: tuple(place.of([y]) for place in places), proof
    )
    return with_dtype(found, recording.dtype)
