"""The simplex and the ℓ1 ball: lower every entry by one threshold, and stop at zero."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from convexa.core.batching import one_by_one
from convexa.core.control import while_loop
from convexa.core.formula import formula, one_number, where_valid
from convexa.core.inputs import Array
from convexa.core.slopes import with_slope

_SHORT = 48
"""Up to this length, a batch is faster together than one vector at a time."""

_FOLDS = 16
"""Adding this many slices first fuses the masks into a sum; XLA would write them out."""


class Level(NamedTuple):
    """The threshold, measured from the greatest entry so that a large offset costs no digits."""

    top: jax.Array
    threshold: jax.Array
    reached: jax.Array  # False if the entries fall short of the total even at the floor.


def find_level(x: jax.Array, total: jax.Array, floor: float) -> Level:
    """Solve Σ max(x − τ, 0) = total for τ ≥ floor. XLA's sort is too slow to help."""
    x, total = lax.stop_gradient((x, total))
    top = jnp.max(x)
    search = _by_newton if len(x) <= _SHORT else one_by_one(_by_newton)
    return Level(top, *search(x, top, total, floor - top))


def _by_newton(
    x: jax.Array, top: jax.Array, total: jax.Array, floor: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """From below, each step drops entries for good, so a few passes end it exactly."""
    count = len(x) if len(x) <= _SHORT else _FOLDS
    folds = jnp.pad(x - top, (0, -len(x) % count), constant_values=-jnp.inf).reshape(count, -1)

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        threshold, before, *_ = state
        parts = (
            sum(jnp.where(fold > threshold, fold - threshold, 0) for fold in folds),
            sum(jnp.where(fold > threshold, 1, 0).astype(x.dtype) for fold in folds),
        )
        mass, kept = map(jnp.sum, lax.optimization_barrier(parts))
        rise = jnp.where(mass > total, (mass - total) / kept, 0)
        return threshold + rise, kept, mass, (kept != before) & (rise > 0)

    first: tuple[jax.Array, ...] = (jnp.maximum(-total, floor), 0 * top, total, jnp.bool(True))
    threshold, _, mass, _ = while_loop(lambda state: state[-1], step, first)
    return threshold, (mass >= total) | (threshold > floor)


def lowered(x: jax.Array, total: jax.Array, level: Level) -> jax.Array:
    """max(x − τ, 0), where τ moves with the total and with the entries above it."""
    above = lax.stop_gradient(x) - level.top - level.threshold
    kept = (above > 0) | (x == level.top)
    count = jnp.sum(kept.astype(x.dtype))
    x = jnp.where(kept & (total > 0), x, 0)
    return with_slope(
        jnp.where(above > 0, above, 0), jnp.where(kept, x - (jnp.sum(x) - total) / count, 0)
    )


def flatten(x: Any) -> tuple[jax.Array, Any]:
    """All the entries of a pytree that must have some, and the way back."""
    flat, restore = ravel_pytree(x)
    if not flat.size:
        raise ValueError("x is empty")
    return flat, restore


@formula(trees=True)
def simplex(x: Any, total: Array = 1.0) -> Any:
    """The nearest point with p ≥ 0 and Σp = total, over all the entries of x together.

    An entry of −∞ is masked out. For each row of a matrix, use `jax.vmap`.

    >>> print(cx.project.simplex([0.5, -1, 0.1]))
    [0.7 0.  0.3]
    """
    one_number(total=total)
    flat, restore = flatten(x)
    level = find_level(flat, total, -jnp.inf)
    valid = (total >= 0) & jnp.isfinite(total + level.top)
    return restore(where_valid(valid, functools.partial(lowered, level=level), flat, total))


@formula(trees=True)
def l1_ball(x: Any, radius: Array = 1.0) -> Any:
    """The nearest point with Σ|p| ≤ radius, over all the entries of x together.

    >>> print(cx.project.l1_ball([-3, 0.5, 2], 2))
    [-1.5  0.   0.5]
    """
    one_number(radius=radius)
    flat, restore = flatten(x)
    level = find_level(jnp.abs(flat), radius, 0.0)

    def project(x: jax.Array, radius: jax.Array) -> jax.Array:
        signs = jnp.where(x < 0, -1, 1).astype(x.dtype)
        return jnp.where(level.reached, signs * lowered(signs * x, radius, level), x)

    return restore(where_valid((radius >= 0) & jnp.isfinite(level.top), project, flat, radius))
