"""Boxes, and the proximal operators that act on each entry or group alone."""

from typing import Any

import jax
import jax.numpy as jnp

from convexa.core.formula import formula, spread, where_valid
from convexa.core.inputs import Array
from convexa.sets.norms import as_norm_of, measure


def clip(x: jax.Array, lb: jax.Array, ub: jax.Array) -> jax.Array:
    """An entry that is on a bound follows the bound."""
    return jnp.where(x <= lb, lb, jnp.where(x >= ub, ub, x))


def has_room(lb: Any, ub: Any) -> jax.Array:
    """Whether the box holds a point."""
    each = jax.tree.map(
        lambda low, high: jnp.all((low <= high) & (low < jnp.inf) & (high > -jnp.inf)), lb, ub
    )
    return jax.tree.reduce(jnp.logical_and, each, jnp.bool(True))


def bounds_for(x: Any, lb: Any, ub: Any) -> tuple[Any, Any]:
    """Both bounds with the structure of x. `None` is no bound."""
    infinity = jnp.array(jnp.inf, jnp.result_type(*jax.tree.leaves(x)))
    lb, ub = -infinity if lb is None else lb, infinity if ub is None else ub
    return spread("lb", lb, x), spread("ub", ub, x)


@formula(trees=True)
def box(x: Any, lb: Any = None, ub: Any = None) -> Any:
    """The nearest point with lb ≤ p ≤ ub. Bounds may be infinite, numbers, or pytrees like x.

    >>> print(cx.project.box([-1, 0.5, 2], 0, 1))
    [0.  0.5 1. ]
    """
    lb, ub = bounds_for(x, lb, ub)
    valid = has_room(lb, ub)
    return jax.tree.map(lambda *parts: jnp.where(valid, clip(*parts), jnp.nan), x, lb, ub)


@formula(trees=True)
def nonnegative(x: Any) -> Any:
    """max(x, 0).

    >>> print(cx.project.nonnegative([-1, 2]))
    [0. 2.]
    """
    return jax.tree.map(lambda leaf: jnp.where(leaf <= 0, 0, leaf), x)


def _soften(x: jax.Array, weight: jax.Array) -> jax.Array:
    dropped = (jnp.abs(x) <= weight) & (weight > 0)
    return jnp.where(
        weight >= 0, jnp.where(dropped, 0, jnp.where(x < 0, x + weight, x - weight)), jnp.nan
    )


@formula(trees=True)
def l1(x: Any, weight: Any = 1.0) -> Any:
    """argmin ½‖p − x‖² + Σ weight·|p|, which is sign(x)·max(|x| − weight, 0).

    >>> print(cx.prox.l1([-3, 0.5, 2], 1))
    [-2.  0.  1.]
    """

    def leaf(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(x), jnp.nan, _soften(x, weight))

    return jax.tree.map(leaf, x, spread("weight", weight, x))


@formula(trees=True)
def elastic_net(x: Any, weight: Any = 1.0, l1_ratio: Array = 0.5) -> Any:
    """argmin ½‖p − x‖² + weight·(l1_ratio·‖p‖₁ + ½(1 − l1_ratio)·‖p‖²).

    >>> print(cx.prox.elastic_net([-3, 0.5], 2, 0.5))
    [-1.  0.]
    """

    def leaf(x: jax.Array, weight: jax.Array, ratio: jax.Array) -> jax.Array:
        valid = (weight >= 0) & (weight < jnp.inf) & (ratio >= 0) & (ratio <= 1) & jnp.isfinite(x)
        x, weight, ratio = (jnp.where(valid, part, 0) for part in (x, weight, ratio))
        return jnp.where(valid, _soften(x, weight * ratio) / (1 + weight * (1 - ratio)), jnp.nan)

    return jax.tree.map(leaf, x, spread("weight", weight, x), spread("l1_ratio", l1_ratio, x))


@formula(trees=True)
def group_l2(x: Any, weight: Any = 1.0) -> Any:
    """argmin ½‖p − x‖² + Σ weight·‖group‖, where each vector along a leaf's last axis is a group.

    `weight` is a number, or one per group. Groups of different sizes go in different leaves.

    >>> print(cx.prox.group_l2([[6, 8], [1, 1]], 5))
    [[3. 4.]
     [0. 0.]]
    """

    def leaf(x: jax.Array, weight: jax.Array) -> jax.Array:
        groups = jnp.atleast_1d(x)
        weight = jnp.broadcast_to(weight, groups.shape[:-1])
        return jnp.vectorize(_shrink_group, signature="(n),()->(n)")(groups, weight).reshape(
            x.shape
        )

    per_group = jax.tree.map(lambda part: jnp.zeros(part.shape[:-1]), x)
    return jax.tree.map(leaf, x, spread("weight", weight, per_group))


def _shrink_group(group: jax.Array, weight: jax.Array) -> jax.Array:
    size = measure(group)
    kept = size > weight

    def shrink(group: jax.Array, weight: jax.Array) -> jax.Array:
        loss = jnp.where(kept, weight, 0) / jnp.where(kept, as_norm_of(size, group), 1)
        return jnp.where(kept | (weight == 0), group - loss * group, 0)

    return where_valid((weight >= 0) & jnp.isfinite(size), shrink, group, weight)
