"""A quadratic minimised over a quadratic constraint, where one basis makes both diagonal."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import inputs
from convexa.core.control import while_loop, zero_unless
from convexa.core.dense import (
    dot,
    epsilon,
    inverse_cholesky,
    largest,
    norm,
    reciprocal,
    unit_of,
)
from convexa.core.eigen import eigh
from convexa.core.formula import formula, one_number, spread, square, where_valid
from convexa.core.implicit import finite_part, implicit_root
from convexa.core.inputs import Array
from convexa.core.solution import Solution
from convexa.core.status import Status, first_status, has_answer
from convexa.linalg.definite import is_invertible, solve_definite

_MOST_STEPS = 200


class Multiplier(NamedTuple):
    """The multiplier of a problem's one inequality."""

    ineq: jax.Array


class _Basis(NamedTuple):
    """The Lagrangian's Hessian, which is diagonal in V, and the constraint's gradient there."""

    V: jax.Array
    curvatures: jax.Array
    normal: jax.Array
    tight: jax.Array


def _secular(g: jax.Array, d: jax.Array, least: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least s ≥ least with ‖g/(d + s)‖ ≤ 1, and the steps taken.

    1/‖g/(d + s)‖ is concave and nearly straight, so Newton's method climbs to it from below.
    """

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        s, steps, _ = state
        per_gap = reciprocal(d + s, 0)
        squares = (g * per_gap) ** 2
        size = jnp.sqrt(jnp.sum(squares))
        rise = jnp.where(size > 1, (size - 1) * size**2 / jnp.sum(squares * per_gap), 0)
        return (
            s + rise,
            steps + 1,
            (size > 1 + 2 * epsilon(s)) & (s + rise > s) & (steps < _MOST_STEPS),
        )

    start: tuple[jax.Array, ...] = (
        jnp.maximum(least, jnp.max(jnp.abs(g) - d)),
        jnp.int32(0),
        jnp.bool(True),
    )
    s, steps, _ = while_loop(lambda state: state[-1], step, start)
    return s, steps


def _invert_bordered(_: Any, __: Any, basis: _Basis) -> Any:
    """Solve [[D, n], [nᵀ, 0]]. The flattest direction goes last, as D may be zero there."""
    V, curvatures, normal, tight = basis
    pivot = jnp.argmax(normal**2 / (curvatures + jnp.finfo(V.dtype).tiny ** 0.5))
    is_pivot = jnp.arange(len(V), dtype=pivot.dtype) == pivot
    others = jnp.where(is_pivot, 0, reciprocal(curvatures, 0))
    D, n, rest = curvatures[pivot], normal[pivot], jnp.sum(normal**2 * others)
    per_determinant = reciprocal(D * rest + n**2, 0)

    def solve(rhs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        f = dot(rhs[0], V)
        g = rhs[1] - jnp.sum(normal * f * others)
        multiplier = (n * f[pivot] - D * g) * per_determinant
        held = jnp.where(
            is_pivot,
            (rest * f[pivot] + n * g) * per_determinant,
            (f - normal * multiplier) * others,
        )
        return dot(V, jnp.where(tight, held, f * reciprocal(curvatures, 0))), jnp.where(
            tight, multiplier, rhs[1]
        )

    return solve


def _diagonalise(P: jax.Array, q: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """P's eigenvalues and eigenvectors, q in that basis, and which eigenvalues are noise."""
    eigenvalues, V = eigh(P)
    noise = 4 * epsilon(P) * len(P) ** 0.5
    # Against its own terms, so that a small entry of a diagonal matrix is not noise.
    terms = jnp.sum(jnp.abs(V) * dot(jnp.abs(P), jnp.abs(V)), axis=0) + noise * largest(eigenvalues)
    flat = jnp.abs(jnp.sum(V * dot(P, V), axis=0)) <= noise * terms
    return jnp.where(flat, 0, eigenvalues), V, dot(q, V), flat


@formula()
def ellipsoid(x: Array, A: Array, center: Array = 0.0) -> jax.Array:
    """The nearest point with (p − center)ᵀA(p − center) ≤ 1. A must be positive semidefinite.

    >>> print(cx.project.ellipsoid([5, 0], [[0.25, 0], [0, 1]]))
    [2. 0.]
    """
    A = _matrix_for("A", A, "x", x)
    center = spread("center", center, x)
    eigenvalues, V, v, _ = _diagonalise(*lax.stop_gradient((A, x - center)))
    unit = unit_of(eigenvalues)  # The multiplier is in units of its reciprocal.
    bends = jnp.maximum(eigenvalues, 0) / unit
    g = v * jnp.sqrt(unit * reciprocal(bends, 0))
    multiplier, _ = _secular(g, reciprocal(bends), jnp.zeros_like(unit))
    curvatures = 1 + multiplier * bends
    y = v / curvatures
    tight = (multiplier > 0) | (jnp.sum(eigenvalues * y * y) >= 1)
    convex = jnp.min(eigenvalues) >= -inputs.default_tol(x.dtype) / 10 * unit
    valid = convex & jnp.isfinite(largest(A) + largest(v) + multiplier)
    scale = jnp.sqrt(unit)

    def condition(root: Any, data: Any, basis: _Basis) -> Any:
        (y, multiplier), (A, v) = root, data
        normal = dot(A, y)
        return y - v + multiplier * normal, jnp.where(
            basis.tight, (dot(y, normal) - 1) / 2, multiplier
        )

    def project(x: jax.Array, center: jax.Array) -> jax.Array:
        root = zero_unless(valid, (scale * dot(V, y), multiplier))
        basis, data = (
            _Basis(V, curvatures, bends * y * scale, tight),
            (A / unit, scale * (x - center)),
        )
        offset, _ = implicit_root(condition, _invert_bordered, root, data, basis, valid)
        return jnp.where(tight, center + offset / scale, x)

    return where_valid(valid, project, x, center)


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
    eigenvalues, V, g, flat = _diagonalise(fixed_P, fixed_q)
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
    s, steps = _secular(g, gaps, jnp.maximum(least, 0))
    multiplier, u = s - least, -g * reciprocal(gaps + s, 0)
    # The hard case: q has no part along the most negative curvature, which takes up the slack.
    slack = jnp.sqrt(jnp.maximum(1 - jnp.sum(u**2), 0))
    u = u.at[jnp.argmin(eigenvalues)].add(jnp.where((s == 0) & (least < 0), slack, 0))
    tight = (multiplier > 0) | (jnp.sum(u**2) >= 1)
    curvatures = jnp.where(gaps + s > 8 * epsilon(s) * -least, gaps + s, 0)
    basis, root = _Basis(V, curvatures, u, tight), (dot(V, u), multiplier)
    root = (root[0] / jnp.where(tight, norm(root[0]), 1), multiplier)

    def condition(root: Any, data: Any, basis: _Basis) -> Any:
        (u, multiplier), (P, gain, q) = root, data
        return gain * dot(P, u) + multiplier * u + q, jnp.where(
            basis.tight, (dot(u, u) - 1) / 2, multiplier
        )

    scaled = (fixed_P, size / scale, fixed_q / scale)
    terms = (largest(eigenvalues) + multiplier) * norm(u) + norm(g)
    residual = norm(condition(root, scaled, basis)[0]) * reciprocal(terms)
    status = first_status(
        (~jnp.isfinite(largest(P) + largest(q)) | jnp.isnan(given), Status.INVALID_INPUT),
        (given < 0, Status.INFEASIBLE),
        (unlimited & tight, Status.UNBOUNDED),
        (residual <= inputs.default_tol(q.dtype), Status.SOLVED),
        otherwise=Status.NOT_CONVERGED,
    )
    found = has_answer(status)

    def answer(q: jax.Array, radius: jax.Array) -> Any:
        radius = jnp.where(found, jnp.where(unlimited, reach, radius), 1)
        unit, start = jnp.where(found, scale, 1), zero_unless(found, root)
        u, pull = implicit_root(
            condition, _invert_bordered, start, (P, radius / unit, q / unit), basis, found
        )
        x = radius * u
        multiplier = jnp.where(radius > 0, pull * unit / jnp.where(radius > 0, radius, 1), jnp.inf)
        return x, dot(x, dot(P, x) / 2 + q), multiplier

    return _report(where_valid(found, answer, q, radius), status, steps, residual)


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
