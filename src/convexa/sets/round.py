"""The Euclidean ball and the second-order cone."""

from typing import Any

import jax
import jax.numpy as jnp

from convexa.core import inputs
from convexa.core.formula import formula, one_number, spread, where_valid
from convexa.core.implicit import derivative_where
from convexa.core.inputs import Array
from convexa.sets.norms import as_norm_of, measure


@formula(trees=True)
def ball(x: Any, radius: Array = 1.0, center: Any = None) -> Any:
    """The nearest point with ‖p − center‖ ≤ radius, over all the entries of x together.

    >>> print(cx.project.ball([3, 4], 2.5))
    [1.5 2. ]
    """
    one_number(radius=radius)
    center = spread("center", jnp.zeros_like(radius) if center is None else center, x)
    distance = measure(jax.tree.map(jnp.subtract, x, center))
    tight = distance >= radius
    valid = (radius >= 0) & jnp.isfinite(distance)
    x, center = derivative_where(valid, (x, center))
    offset = jax.tree.map(jnp.subtract, x, center)
    size = jnp.where(valid & tight & (distance > 0), as_norm_of(distance, offset), 1)
    share = jnp.where(valid, jnp.where(valid & tight, radius, 0) / size, jnp.nan)
    # One factor for every case, so that the gradient's sum needs no masked copy of its terms.
    kept = jnp.where(valid & ~tight, 1, 0).astype(share.dtype)
    return jax.tree.map(lambda x, c, v: kept * x + (1 - kept) * c + share * v, x, center, offset)


@formula()
def soc(x: Array) -> jax.Array:
    """The nearest point with ‖p[1:]‖ ≤ p[0].

    >>> print(cx.project.soc([0, 6, 8]))
    [5. 3. 4.]
    """
    if not inputs.vector_length("x", x):
        raise ValueError("x is empty: its first entry is the cone's height")
    width = measure(x[1:])
    inside, polar = width < x[0], width <= -x[0]

    def project(x: jax.Array) -> jax.Array:
        size = jnp.where(inside | polar, 1, as_norm_of(width, x[1:]))
        height = x[0] / 2 + size / 2
        nearest = jnp.concatenate([height[None], height / size * x[1:]])
        return jnp.where(inside, x, jnp.where(polar, 0, nearest))

    return where_valid(jnp.isfinite(width) & jnp.isfinite(x[0]), project, x)
