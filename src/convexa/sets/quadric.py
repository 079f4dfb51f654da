"""Ellipsoids and trust regions. Each is solved in an eigenbasis or, failing that, by factoring."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import inputs
from convexa.core.batching import where_needed
from convexa.core.control import zero_unless
from convexa.core.dense import (
    diagonal,
    dot,
    epsilon,
    inverse_cholesky,
    largest,
    norm,
    reciprocal,
    unit_of,
)
from convexa.core.formula import formula, one_number, spread, square, where_valid
from convexa.core.implicit import finite_part, implicit_root
from convexa.core.inputs import Array
from convexa.core.solution import Solution
from convexa.core.status import Status, first_status, has_answer
from convexa.linalg.definite import is_invertible, solve_definite
from convexa.linalg.rounds import rounding_cap
from convexa.sets.secular import (
    Basis,
    Point,
    by_factoring,
    diagonalise,
    invert_bordered,
    relative_error,
    secular,
)


class Multiplier(NamedTuple):
    """The multiplier of a problem's one inequality."""

    ineq: jax.Array


@formula()
def ellipsoid(x: Array, A: Array, center: Array = None) -> jax.Array:
    """The nearest point with (p − center)ᵀA(p − center) ≤ 1. A must be positive semidefinite.

    >>> print(cx.project.ellipsoid([5, 0], [[0.25, 0], [0, 1]]))
    [2. 0.]
    """
    A = _matrix_for("A", A, "x", x)
    center = jnp.zeros_like(x) if center is None else spread("center", center, x)
    fixed_A, offset = lax.stop_gradient((A, x - center))
    eigenvalues, V, v, _ = diagonalise(fixed_A, offset)
    unit = unit_of(eigenvalues)  # In units of it and of its root, A is of about unit size.
    scale, bends = jnp.sqrt(unit), jnp.maximum(eigenvalues, 0) / unit
    problem = (fixed_A / unit, scale * offset)
    g = scale * v * jnp.sqrt(reciprocal(bends, 0))
    multiplier, _ = secular(g, reciprocal(bends), jnp.zeros_like(unit))
    curvatures = 1 + multiplier * bends
    y = scale * v / curvatures
    tight = (multiplier > 0) | (jnp.sum(bends * y * y) >= 1)
    point = Point(dot(V, y), multiplier, Basis(V, curvatures, bends * y, tight))
    convex = jnp.min(eigenvalues) >= -inputs.default_tol(x.dtype) / 10 * unit
    sound = convex & jnp.isfinite(largest(fixed_A) + largest(offset))
    point = where_needed(
        sound & ~_is_nearest(point, *problem),
        lambda it: by_factoring(jnp.eye(len(x), dtype=unit.dtype), *it),
        problem,
        point,
    )
    valid = sound & _is_nearest(point, *problem)

    def condition(root: Any, data: Any, basis: Basis) -> Any:
        (y, multiplier), (A, v) = root, data
        normal = dot(A, y)
        return y - v + multiplier * normal, jnp.where(
            basis.tight, (dot(y, normal) - 1) / 2, multiplier
        )

    def project(x: jax.Array, center: jax.Array) -> jax.Array:
        root, data = zero_unless(valid, point[:2]), (A / unit, scale * (x - center))
        offset, _ = implicit_root(condition, invert_bordered, root, data, point.basis, valid)
        return jnp.where(point.basis.tight, center + offset / scale, x)

    return where_valid(valid, project, x, center)


def _is_nearest(point: Point, A: jax.Array, v: jax.Array) -> jax.Array:
    (y, multiplier, basis), tol = point, inputs.default_tol(v.dtype)
    normal, terms = dot(A, y), dot(jnp.abs(A), jnp.abs(y))
    sizes = jnp.abs(y) + jnp.abs(v) + multiplier * terms
    error = relative_error(
        y - v + multiplier * normal, sizes, 1 + multiplier * jnp.abs(diagonal(A))
    )
    excess = dot(y, normal) - 1
    rounding = jnp.minimum(2 * epsilon(y) * dot(jnp.abs(y), terms), rounding_cap(y.dtype))
    return (error <= tol) & (jnp.where(basis.tight, jnp.abs(excess), excess) <= tol + rounding)


def _matrix_for(name: str, matrix: jax.Array, vector_name: str, vector: jax.Array) -> jax.Array:
    n = inputs.vector_length(vector_name, vector)
    inputs.require_shape(name, matrix, (n, n), f"to match the {n} entries of {vector_name}")
    return square(name, matrix)


def _report(answer: Any, status: jax.Array, steps: jax.Array, residual: jax.Array) -> Solution:
    x, value, multiplier = answer
    last = finite_part(lax.stop_gradient(x))
    return Solution(x, value, Multiplier(multiplier), status, steps, residual, last)


@formula()
def trust_region(P: Array, q: Array, radius: Array = 1.0) -> Solution:
    """The global minimum of ½xᵀPx + qᵀx over ‖x‖ ≤ radius, for any symmetric P.

    `dual.ineq` is the μ ≥ 0 with (P + μI)x = −q and P + μI ⪰ 0. If there are several minima, it
    returns the one of least norm, or one of them.

    >>> print(abs(cx.trust_region([[-1, 0], [0, 1]], [0, 1.2]).x))
    [0.8 0.6]
    """
    one_number(radius=radius)
    P = _matrix_for("P", P, "q", q)
    fixed_P, fixed_q, given = lax.stop_gradient((P, q, radius))
    eigenvalues, V, g, flat = diagonalise(fixed_P, fixed_q)
    g = jnp.where(flat & (jnp.abs(g) <= 64 * epsilon(g) * dot(jnp.abs(fixed_q), jnp.abs(V))), 0, g)
    # An infinite radius is one that a finite minimum would not reach.
    reach = 4 * unit_of(norm(g * reciprocal(eigenvalues, 0))[None])
    unlimited = given == jnp.inf
    size = jnp.where(unlimited, reach, given)

    # With x = size·u and the objective in units of `scale`, everything is of about unit size.
    scale = unit_of(jnp.append(size * eigenvalues, g))
    eigenvalues, g = size * eigenvalues / scale, g / scale
    least = jnp.min(eigenvalues)
    gaps = eigenvalues - least
    s, steps = secular(g, gaps, jnp.maximum(least, 0))
    multiplier, u = s - least, -g * reciprocal(gaps + s, 0)
    # The hard case: q has no part along the most negative curvature, which takes up the slack.
    slack = jnp.sqrt(jnp.maximum(1 - jnp.sum(u**2), 0))
    u = u.at[jnp.argmin(eigenvalues)].add(jnp.where((s == 0) & (least < 0), slack, 0))
    tight = (multiplier > 0) | (jnp.sum(u**2) >= 1)
    curvatures = jnp.where(gaps + s > 8 * epsilon(s) * -least, gaps + s, 0)
    point = Point(
        dot(V, u / jnp.where(tight, norm(u), 1)), multiplier, Basis(V, curvatures, u, tight)
    )
    problem = (fixed_P, size / scale, fixed_q / scale)
    sound = jnp.isfinite(largest(fixed_P) + largest(fixed_q)) & ~jnp.isnan(given)
    escapes = unlimited & tight
    doubted = escapes | ~(_step_error(point, *problem) <= inputs.default_tol(q.dtype))
    point = where_needed(
        sound & (given > 0) & doubted, _step_by_factoring, (*problem, unlimited), point
    )
    root, basis, residual = point[:2], point.basis, _step_error(point, *problem)

    def condition(root: Any, data: Any, basis: Basis) -> Any:
        (u, multiplier), (P, gain, q) = root, data
        return gain * dot(P, u) + multiplier * u + q, jnp.where(
            basis.tight, (dot(u, u) - 1) / 2, multiplier
        )

    status = first_status(
        (~sound, Status.INVALID_INPUT),
        (given < 0, Status.INFEASIBLE),
        ((residual <= inputs.default_tol(q.dtype)) & ~(unlimited & basis.tight), Status.SOLVED),
        (escapes, Status.UNBOUNDED),
        otherwise=Status.NOT_CONVERGED,
    )
    found = has_answer(status)

    def answer(q: jax.Array, radius: jax.Array) -> Any:
        radius = jnp.where(found, jnp.where(unlimited, reach, radius), 1)
        unit, start = jnp.where(found, scale, 1), zero_unless(found, root)
        u, pull = implicit_root(
            condition, invert_bordered, start, (P, radius / unit, q / unit), basis, found
        )
        x = radius * u
        multiplier = jnp.where(radius > 0, pull * unit / jnp.where(radius > 0, radius, 1), jnp.inf)
        return x, dot(x, dot(P, x) / 2 + q), multiplier

    return _report(where_valid(found, answer, q, radius), status, steps, residual)


def _step_error(point: Point, P: jax.Array, gain: jax.Array, q: jax.Array) -> jax.Array:
    u, multiplier, _ = point
    terms = gain * dot(jnp.abs(P), jnp.abs(u)) + multiplier * jnp.abs(u) + jnp.abs(q)
    return relative_error(
        gain * dot(P, u) + multiplier * u + q, terms, gain * jnp.abs(diagonal(P)) + multiplier
    )


def _step_by_factoring(operands: tuple[jax.Array, ...]) -> Point:
    P, gain, q, unlimited = operands
    return by_factoring(gain * P, jnp.where(unlimited, 0, jnp.eye(len(q), dtype=q.dtype)), -q)


@formula()
def linear_over_ellipsoid(c: Array, A: Array, center: Array = None) -> Solution:
    """Minimise cᵀx over (x − center)ᵀA(x − center) ≤ 1: x = center − A⁻¹c/√(cᵀA⁻¹c).

    A must be positive definite. c = 0 gives the centre. `dual.ineq` is the μ with
    c + μ·A(x − center) = 0.

    >>> print(cx.linear_over_ellipsoid([1, 0], [[0.25, 0], [0, 1]]).value)
    -2.0
    """
    A = _matrix_for("A", A, "c", c)
    center = jnp.zeros_like(c) + (0 if center is None else spread("center", center, c))
    T = inverse_cholesky(lax.stop_gradient(A))
    status = first_status(
        (~jnp.isfinite(largest(A) + largest(c) + largest(center)), Status.INVALID_INPUT),
        (~is_invertible(lax.stop_gradient(A), T), Status.NOT_CONVEX),
        otherwise=Status.SOLVED,
    )
    found, unit, moves = has_answer(status), unit_of(c), jnp.any(c != 0)

    def answer(c: jax.Array, center: jax.Array) -> Any:
        direction = solve_definite(A, T, c / unit, found)
        size = jnp.sqrt(jnp.where(moves, dot(c / unit, direction), 1))
        multiplier = jnp.where(moves, unit * size, 0)
        return (
            center - jnp.where(moves, direction / size, 0),
            dot(c, center) - multiplier,
            multiplier,
        )

    x, *_ = result = where_valid(found, answer, c, center)
    fixed_A, offset, pull, fixed_c = lax.stop_gradient((A, x - center, result[2], c))
    residual = largest(pull * dot(fixed_A, offset) + fixed_c) * reciprocal(
        largest(pull * dot(jnp.abs(fixed_A), jnp.abs(offset)))
    )
    return _report(result, status, jnp.int32(0), residual)
