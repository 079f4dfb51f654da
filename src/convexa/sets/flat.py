"""Sets that linear equations, or one inequality, describe."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import inputs
from convexa.core.dense import dot, epsilon, largest, unit_of
from convexa.core.formula import formula, one_number, spread
from convexa.core.implicit import derivative_where, finite_part
from convexa.core.inputs import Array
from convexa.core.operators import Operator, as_operator, is_operator
from convexa.core.slopes import with_slope
from convexa.linalg.least_squares import lstsq
from convexa.sets.norms import as_norm_of, measure, overlap


@formula(trees=True)
def hyperplane(x: Any, a: Any, b: Array = 0.0) -> Any:
    """The nearest point with ⟨a, p⟩ = b, which is x − a·(⟨a, x⟩ − b)/‖a‖².

    >>> print(cx.project.hyperplane([0, 0], [0, 2], 4))
    [0. 2.]
    """
    return _onto_plane(x, a, b, one_sided=False)


@formula(trees=True)
def halfspace(x: Any, a: Any, b: Array = 0.0) -> Any:
    """The nearest point with ⟨a, p⟩ ≤ b.

    >>> print(cx.project.halfspace([1, 5], [0, 2], 4))
    [1. 2.]
    """
    return _onto_plane(x, a, b, one_sided=True)


def _onto_plane(x: Any, a: Any, b: jax.Array, one_sided: bool) -> Any:
    one_number(b=b)
    a = jax.tree.map(lambda a, x: jnp.broadcast_to(a, x.shape), spread("a", a, x), x)
    size, height = measure(a), lax.stop_gradient(overlap(a, x))
    met = height <= b if one_sided else height == b
    moves = (size > 0) & ((height >= b) | (not one_sided))
    valid = jnp.isfinite(size) & jnp.isfinite(height) & (met | (moves & jnp.isfinite(b)))

    # The masks sit on numbers, or in the last pass, so that no masked copy of x is ever made.
    finite_a, finite_x = jax.tree.map(finite_part, (a, x))
    per_length = 1 / jnp.where(finite_part(size) > 0, as_norm_of(finite_part(size), finite_a), 1)
    excess = jnp.where(valid & moves, with_slope(height, overlap(finite_a, finite_x)) - b, 0)
    per_length = jnp.where(valid, per_length, 0)
    step = excess * per_length * per_length
    return jax.tree.map(
        lambda x, a: jnp.where(valid, x, jnp.nan) - step * a, x, derivative_where(valid, a)
    )


def affine(x: Array, A: Any, b: Array) -> jax.Array:
    """The nearest point with Ap = b, which is x − A⁺(Ax − b). Rows may be dependent.

    A is an array or an operator.

    >>> print(cx.project.affine([0, 0], [[1, 1], [2, 2]], [2, 4]))
    [1. 1.]
    """
    return _affine_of_operator(x, as_operator("A", A), b) if is_operator(A) else _affine(x, A, b)


def null_space(x: Array, A: Any) -> jax.Array:
    """The nearest point with Ap = 0.

    >>> print(cx.project.null_space([3, 1], [[1, 1]]))
    [ 1. -1.]
    """
    return affine(x, A, 0.0)


@formula()
def _affine(x: jax.Array, A: jax.Array, b: jax.Array) -> jax.Array:
    n = inputs.vector_length("x", x)
    if not A.size:
        return x
    inputs.require_matrix("A", A.shape)
    inputs.require_shape("A", A, (len(A), n), f"to match the {n} entries of x")
    b = _per_row(b, len(A))
    units = unit_of(A, axis=1)
    return _meet_rows(x, A / units[:, None], b / units)


def _affine_of_operator(x: Array, A: Operator, b: Array) -> jax.Array:
    m, n = A.known_shape("this projection")
    x, dtype = A.promote("x", inputs.as_array("x", x))
    inputs.require_shape("x", x, (n,), "one entry per column of A")
    b = _per_row(inputs.cast(inputs.as_array("b", b), x.dtype), m)
    return _meet_rows(x, A, b).astype(dtype)


def _per_row(b: jax.Array, rows: int) -> jax.Array:
    if b.ndim:
        inputs.require_shape("b", b, (rows,), "one entry per row of A")
    return jnp.broadcast_to(b, (rows,))


def _times(A: Any, x: jax.Array) -> jax.Array:
    return A @ x if isinstance(A, Operator) else dot(finite_part(A), x)


def _meet_rows(x: jax.Array, A: Any, b: jax.Array) -> jax.Array:
    """b is fitted apart from x, so that a distant x cannot hide that the rows conflict."""
    fit = lstsq(A, jnp.stack([_times(A, finite_part(x)), b], axis=1))
    seen, nearest = fit.x_or(0).T
    fixed_A, fixed, b = lax.stop_gradient((A, nearest, b))
    allowed = (100 if isinstance(A, Operator) else 1) * inputs.default_tol(x.dtype) * largest(b)
    if not isinstance(A, Operator):
        allowed += 8 * epsilon(x) * largest(dot(jnp.abs(fixed_A), jnp.abs(fixed)))
    met = largest(_times(fixed_A, fixed) - b) <= allowed
    return jnp.where(fit.ok & met & jnp.isfinite(largest(x)), x - seen + nearest, jnp.nan)


def span(x: Array, A: Any) -> jax.Array:
    """The nearest combination of A's columns, which is AA⁺x. Columns may be dependent.

    >>> print(cx.project.span([3, 1], [[1], [1]]))
    [2. 2.]
    """
    return _combine_columns(x, as_operator("A", A)) if is_operator(A) else _span(x, A)


@formula()
def _span(x: jax.Array, A: jax.Array) -> jax.Array:
    inputs.require_matrix("A", A.shape)
    return _combine_columns(x, A) if A.shape[1] else jnp.zeros_like(x)


def _combine_columns(x: Array, A: Any) -> jax.Array:
    rows = len(A) if isinstance(A, jax.Array) else A.known_shape("span")[0]
    inputs.require_shape("x", x, (rows,), "one entry per row of A")
    fit = lstsq(A, x)
    return jnp.where(fit.ok, _times(A, fit.x_or(0)), jnp.nan)
