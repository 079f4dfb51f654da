"""The intersection of convex sets that are known by their projections.

y is the projection of x when x − y = Σ zᵢ, with each zᵢ normal to its set at y. With uᵢ = y + zᵢ
that reads Pᵢ(uᵢ) = y, whose Jacobian in the uᵢ is symmetric.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.closure import hoist, vector_like
from convexa.core.control import vary_alike, while_loop
from convexa.core.dense import diagonal, epsilon, largest, reciprocal
from convexa.core.formula import formula, square, where_valid
from convexa.core.implicit import implicit_root
from convexa.core.inputs import Array
from convexa.core.trees import Flattening
from convexa.linalg.krylov import minres
from convexa.sets.semidefinite import psd

_MOST_STEPS = 20_000


def intersection(
    x: Any,
    projections: Sequence[Callable[[Any], Any]],
    *,
    tol: Array = None,
    max_iter: Array = None,
) -> Any:
    """The nearest point that is in every set, by Dykstra's method with momentum.

    Args:
        x: An array or a pytree.
        projections: For each convex set, the function that projects on it. The result is
            differentiable in the arrays that they close over.
        tol: How nearly the sets must agree, relative to the point: 1e-8, or 1e-5 in float32.
        max_iter: The most steps: 20,000 by default.

    Returns:
        The point, or NaN if it was not certified, as when the sets do not meet. Sets that meet at
        a small angle θ pin it down only to tol/θ.

    Example:
        >>> print(cx.project.intersection([3, -4], [cx.project.ball, cx.project.nonnegative]))
        [1. 0.]
    """
    if callable(projections) or not projections or not all(map(callable, projections)):
        raise TypeError("projections must be a list of functions, one for each set")
    layout, flat = Flattening.of("x", x)
    arrays, dtype = inputs.promote({"x": flat}, ("x",))
    flat = arrays["x"]

    def on_flat(project: Callable[[Any], Any], flat: jax.Array) -> jax.Array:
        return layout.flatten("a projection's result", project(layout.restore(flat))).astype(
            flat.dtype
        )

    like = vector_like(flat)
    sets = tuple(hoist(functools.partial(on_flat, project), like) for project in projections)
    limits = (
        inputs.tolerance(tol, flat.dtype),
        inputs.budget(_MOST_STEPS if max_iter is None else max_iter),
    )
    nearest = _intersect(flat, sets if len(sets) > 1 else (*sets, Partial(jnp.positive)), *limits)
    return layout.restore(nearest.astype(dtype))


class _Dual(NamedTuple):
    """The normals of all sets but the first, where momentum takes them, and two errors."""

    normals: jax.Array
    ahead: jax.Array
    run: jax.Array
    error: jax.Array
    before: jax.Array
    steps: jax.Array


def _each(sets: tuple[Partial, ...], points: jax.Array) -> jax.Array:
    return jnp.stack([project(point) for project, point in zip(sets, points, strict=True)])


def _common(points: jax.Array, x: jax.Array) -> jax.Array:
    """y, from the uᵢ."""
    return (jnp.sum(points, axis=0) - x) / (len(points) - 1)


def _disagreement(points: jax.Array, data: Any, _: Any) -> jax.Array:
    x, sets = data
    return _each(sets, points) - _common(points, x)[None]


def _sizes(project: Partial, x: jax.Array) -> jax.Array:
    """Of the nearest point, and of the set's own offset from a cone, which may be far smaller."""
    whole, half = lax.map(project, jnp.stack([x, -x, x / 2, -x / 2])).reshape(2, 2, -1)
    return jnp.stack([largest(whole[0]), largest(2 * half - whole)])


@devices.solver()
def _intersect(
    x: jax.Array, sets: tuple[Partial, ...], tol: jax.Array, max_iter: jax.Array
) -> jax.Array:
    x, sets, tol, max_iter = vary_alike((x, sets, tol, max_iter))
    fixed_x, (first, *rest), tol = lax.stop_gradient((x, sets, tol))
    rate = 1 / len(rest)
    # The smallest set's size caps what rounding may excuse, however far away x is.
    extents = jnp.concatenate([_sizes(project, fixed_x) for project in (first, *rest)])
    extent = jnp.min(jnp.where(extents > 0, extents, jnp.max(extents)))

    def relative(gaps: jax.Array, y: jax.Array) -> jax.Array:
        rounding = jnp.minimum(
            16 * epsilon(x) * largest(fixed_x), 256 * tol * jnp.maximum(largest(y), extent)
        )
        allowed = tol * largest(y) + rounding
        return jnp.where(largest(gaps) == 0, 0, largest(gaps) / allowed)

    def step(now: _Dual) -> _Dual:
        y = first(fixed_x - jnp.sum(now.ahead, axis=0))
        gaps = y[None] - _each(tuple(rest), y[None] + now.ahead / rate)
        normals = now.ahead + rate * gaps
        run = jnp.where(jnp.sum(gaps * (normals - now.normals)) < 0, 0, now.run + 1)
        ahead = normals + run / (run + 3) * (normals - now.normals)
        return _Dual(normals, ahead, run, relative(gaps, y), now.error, now.steps + 1)

    def unfinished(now: _Dual) -> jax.Array:
        # Aim well below tol, but not into the rounding error.
        gaining = (now.error > 1e-3) & (now.error < now.before)
        return ((now.error > 0.25) | gaining) & (now.steps < max_iter)

    zeros, far = jnp.zeros((len(rest), len(x)), x.dtype), jnp.full_like(tol, jnp.inf)
    normals = while_loop(
        unfinished, step, _Dual(zeros, zeros, 0 * tol, far, far, jnp.int32(0))
    ).normals
    start = fixed_x - jnp.sum(normals, axis=0)
    y = first(start)
    points = jnp.concatenate([start[None], y[None] + normals])
    # Huge normals can agree by rounding alone. Shortened, they must still be normals.
    share = jnp.minimum(jnp.maximum(largest(y), extent) * reciprocal(largest(normals)), 1)
    images = lax.map(
        lambda share: _each(tuple(rest), y[None] + share * normals),
        jnp.stack([jnp.ones_like(share), share]),
    )
    found = relative(y[None, None] - images, y) <= 1

    def project(x: jax.Array, sets: tuple[Partial, ...]) -> jax.Array:
        moved = implicit_root(_disagreement, _invert, points, (x, sets), None, found)
        return sets[0](moved[0])

    return where_valid(found, project, x, sets)


def _invert(points: jax.Array, data: Any, _: Any) -> Callable[[jax.Array], jax.Array]:
    _, jacobian = jax.linearize(lambda points: _disagreement(points, data, None), points)
    return lambda rhs: minres(lambda v: jacobian(vary_alike(v, points)), rhs).x


@formula()
def correlation(X: Array) -> jax.Array:
    """The nearest positive semidefinite matrix with ones on its diagonal, or NaN if not certified.

    >>> print(cx.project.correlation([[1, 3], [3, 1]]))
    [[1. 1.]
     [1. 1.]]
    """
    X = square("X", X)
    on_diagonal = jnp.eye(len(X), dtype=bool)

    def unit_diagonal(X: jax.Array) -> jax.Array:
        return jnp.where(on_diagonal, 1, X)

    nearest = intersection(unit_diagonal(X), [psd, unit_diagonal])

    def normalise(nearest: jax.Array) -> jax.Array:
        """The diagonal is one only to `tol`. This makes it exact, within the cone."""
        units = lax.rsqrt(diagonal(nearest))
        return unit_diagonal(jnp.outer(units, units) * nearest)

    return where_valid(jnp.isfinite(largest(nearest) + largest(X)), normalise, nearest)
