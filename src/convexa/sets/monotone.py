"""Isotonic regression, by pooling adjacent violators."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core import inputs
from convexa.core.batching import one_by_one, put, take
from convexa.core.control import while_loop
from convexa.core.formula import formula, where_valid
from convexa.core.inputs import Array
from convexa.core.slopes import with_slope

_WINDOW = 2048
"""A loop over arrays this short compiles to one kernel on a CPU."""


@formula()
def monotone(x: Array) -> jax.Array:
    """The nearest point with p[0] ≤ p[1] ≤ …. For the falling order, use `-monotone(-x)`.

    >>> print(cx.project.monotone([1, 3, 2, 4]))
    [1.  2.5 2.5 4. ]
    """
    n = inputs.vector_length("x", x)
    if n < 2:
        return x
    means, starts = _pool(lax.stop_gradient(x))
    pool = jnp.cumsum(jnp.zeros(n, jnp.int32).at[starts].set(1, mode="drop")) - 1

    def project(x: jax.Array) -> jax.Array:
        sums, sizes = (jax.ops.segment_sum(part, pool, n)[pool] for part in (x, jnp.ones_like(x)))
        return with_slope(means[pool], sums / sizes)

    return where_valid(jnp.all(jnp.isfinite(x)), project, x)


class _Pools(NamedTuple):
    """A stack of `depth` closed pools with rising means, and the open one, x[start:end]."""

    means: jax.Array
    starts: jax.Array
    depth: jax.Array
    mean: jax.Array
    start: jax.Array
    end: jax.Array


def _step(now: _Pools, following: jax.Array) -> _Pools:
    """Merge the open pool with the one below, or close it and open one for the following entry."""
    means, starts = put(now.means, now.depth, now.mean), put(now.starts, now.depth, now.start)
    below = jnp.maximum(now.depth - 1, 0)
    mean, start = take(means, below), take(starts, below)
    merge = (now.depth > 0) & (mean >= now.mean)
    share = (now.end - now.start).astype(mean.dtype) / (now.end - start).astype(mean.dtype)
    return _Pools(
        means,
        starts,
        depth=jnp.where(merge, below, now.depth + 1),
        mean=jnp.where(merge, mean + share * (now.mean - mean), following),
        start=jnp.where(merge, start, now.end),
        end=jnp.where(merge, now.end, now.end + 1),
    )


@one_by_one
def _pool(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each pool's mean and first index. Unused places start past the end."""
    n, width = len(x), min(len(x), _WINDOW)
    cut = functools.partial(lax.dynamic_slice_in_dim, slice_size=width)
    paste = functools.partial(lax.dynamic_update_slice_in_dim, axis=0)

    def stretch(old: _Pools) -> _Pools:
        """Step for as long as a window on the stack, and one on x, hold what is needed."""
        floor, first = (jnp.clip(at, 0, n - width) for at in (old.depth - width // 2, old.end))
        entries = cut(x, first)

        def place(now: _Pools) -> jax.Array:
            return jnp.minimum(now.end, n - 1) - first

        def inside(now: _Pools) -> jax.Array:
            on_stack = ((now.depth > 0) | (floor == 0)) & (now.depth < width)
            return (now.start < n) & on_stack & (place(now) < width)

        window = _Pools(cut(old.means, floor), cut(old.starts, floor), old.depth - floor, *old[3:])
        new = while_loop(inside, lambda now: _step(now, take(entries, place(now))), window)
        stack = paste(old.means, new.means, floor), paste(old.starts, new.starts, floor)
        return _Pools(*stack, new.depth + floor, *new[3:])

    zero = jnp.int32(0)
    empty = _Pools(x, jnp.zeros(n, jnp.int32), zero, x[0], zero, zero + 1)
    last = while_loop(lambda now: now.start < n, stretch, empty)
    return last.means, jnp.where(jnp.arange(n, dtype=jnp.int32) < last.depth, last.starts, n)
