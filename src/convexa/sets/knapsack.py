"""A box cut by one hyperplane. The projection is clip(x − τ·a), for the τ that meets the plane."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from convexa.core.control import repeat, while_loop
from convexa.core.dense import epsilon, unit_of
from convexa.core.formula import formula, one_number, spread, where_valid
from convexa.core.inputs import Array
from convexa.core.slopes import with_slope
from convexa.sets.entrywise import bounds_for, clip, has_room
from convexa.sets.simplex import flatten


@formula(trees=True)
def capped_simplex(x: Any, total: Array = 1.0, cap: Any = 1.0) -> Any:
    """The nearest point with 0 ≤ p ≤ cap and Σp = total. With total = k it is a soft top-k.

    >>> print(cx.project.capped_simplex([3, 0.5, 0.25, -1], 2))
    [1.    0.625 0.375 0.   ]
    """
    one_number(total=total)
    return box_hyperplane(x, 1.0, total, 0.0, spread("cap", cap, x))


@formula(trees=True)
def box_hyperplane(x: Any, a: Any, b: Array, lb: Any = None, ub: Any = None) -> Any:
    """The nearest point with ⟨a, p⟩ = b and lb ≤ p ≤ ub.

    >>> print(cx.project.box_hyperplane([3, 0], [1, -1], 0, 0, 1))
    [1. 1.]
    """
    one_number(b=b)
    flat, restore = flatten(x)

    def per_entry(tree: Any) -> jax.Array:
        whole = jax.tree.map(lambda part, like: jnp.broadcast_to(part, like.shape), tree, x)
        return ravel_pytree(whole)[0]

    a, lb, ub = map(per_entry, (spread("a", a, x), *bounds_for(x, lb, ub)))
    unit = unit_of(a)
    data = (flat, a / unit, b / unit, lb, ub)
    x, a, b, lb, ub = lax.stop_gradient(data)

    def shift(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step = _multiplier(state[0], a, b, lb, ub)
        return state[0] - step * a, state[1] + step

    # Later passes regain the digits that a large τ has cost the first.
    moved, tau = repeat(3, shift, (x, jnp.zeros_like(b)))
    nearest, free = clip(moved, lb, ub), (moved > lb) & (moved < ub)
    terms = jnp.sum(jnp.abs(a * nearest))
    rounding = (
        epsilon(x) * (8 + len(x) ** 0.5) * (terms + jnp.sum(jnp.where(free, jnp.abs(a * moved), 0)))
    )
    rounding += epsilon(x) ** 2 * 8 * jnp.abs(tau) * jnp.sum(jnp.where(free, a * a, 0))
    met = (jnp.abs(jnp.sum(a * nearest) - b) <= rounding) & jnp.isfinite(terms)
    # At a vertex, the entry that is nearest to leaving its bound takes up a change in the plane.
    depth = jnp.where((a != 0) & (lb < ub), jnp.abs((moved - nearest) / a), jnp.inf)
    free |= (
        ~jnp.any(free & (a != 0)) & (depth < jnp.inf) & (jnp.arange(len(x)) == jnp.argmin(depth))
    )

    def project(
        x: jax.Array, a: jax.Array, b: jax.Array, lb: jax.Array, ub: jax.Array
    ) -> jax.Array:
        held, normal = clip(with_slope(moved, x - tau * a), lb, ub), jnp.where(free, a, 0)
        weight = jnp.sum(normal**2)
        excess = (jnp.sum(a * held) - b) / jnp.where(weight > 0, weight, 1)
        return with_slope(nearest, held - excess * normal)

    return restore(where_valid(met & has_room(lb, ub), project, *data))


class _Search(NamedTuple):
    tau: jax.Array
    low: jax.Array
    high: jax.Array
    done: jax.Array


def _multiplier(
    x: jax.Array, a: jax.Array, b: jax.Array, lb: jax.Array, ub: jax.Array
) -> jax.Array:
    """The root of ⟨a, clip(x − τ·a)⟩ − b, which falls along straight pieces.

    Newton's method inside a bracket. Each step that does not end it takes a piece off the bracket.
    """
    corners = jnp.where(a == 0, jnp.inf, (x - lb) / a), jnp.where(a == 0, jnp.inf, (x - ub) / a)

    def step(now: _Search) -> _Search:
        excess = jnp.sum(a * clip(x - now.tau * a, lb, ub)) - b
        side = jnp.where(excess < 0, -1, 1).astype(x.dtype)
        here, first, second = (side * part for part in (now.tau, *corners))
        enters, leaves = jnp.minimum(first, second), jnp.maximum(first, second)
        slope = jnp.sum(jnp.where((enters <= here) & (here < leaves), a * a, 0))
        corner = jnp.min(
            jnp.where(enters > here, enters, jnp.where(leaves > here, leaves, jnp.inf))
        )
        newton = jnp.where(slope > 0, now.tau + excess / slope, side * corner)
        on_this_piece = (slope > 0) & (side * newton <= corner)
        passed = jnp.where(on_this_piece, here, corner)
        low, high = jnp.where(excess > 0, passed, now.low), jnp.where(excess < 0, -passed, now.high)
        # A step back from far away lands only to the rounding error of where it started.
        landed = on_this_piece & (jnp.abs(now.tau) <= 4 * jnp.abs(newton))
        stuck = ~(jnp.abs(excess) > 0) | ~jnp.isfinite(newton)
        inside = on_this_piece | ((low <= newton) & (newton <= high) & (slope > 0))
        halfway = jnp.where(jnp.isfinite(low + high), low / 2 + high / 2, side * corner)
        tau = jnp.where(stuck, now.tau, jnp.where(inside, newton, halfway))
        return _Search(tau, low, high, stuck | landed | ~(low < high))

    zero = jnp.zeros_like(b)
    start = _Search(zero, zero - jnp.inf, zero + jnp.inf, jnp.bool(False))
    return while_loop(lambda now: ~now.done, step, start).tau
