"""Loops and branches that also work inside `shard_map`.

`shard_map` types each array by the mesh axes that it varies over, and rejects a loop whose carry
starts from a constant and then depends on the data. These wrappers give all leaves one type.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike


def mesh_axes(tree: Any) -> frozenset[str]:
    """The mesh axes that any leaf varies over."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(each.manual_axis_type.varying for each in types))


def vary_over[T](axes: frozenset[str], tree: T) -> T:
    """Mark each leaf as varying over these mesh axes."""

    def widen(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - mesh_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(widen, tree) if axes else tree


def vary_alike[T](tree: T, *others: Any) -> T:
    """Mark each leaf as varying over every mesh axis that any leaf, here or in `others`, does."""
    return vary_over(mesh_axes((tree, others)), tree)


def while_loop[T](running: Callable[[T], jax.Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`. At least one leaf of `state` must come from the data."""
    state = vary_alike(state)
    return lax.while_loop(running, lambda old: vary_alike(step(old), old), state)


def repeat[T](times: ArrayLike, step: Callable[[jax.Array, T], T], state: T) -> T:
    """`lax.fori_loop` from zero. At least one leaf of `state` must come from the data."""
    state = vary_alike(state, times)
    times = jnp.asarray(times, jnp.int32)
    return lax.fori_loop(jnp.int32(0), times, lambda i, old: vary_alike(step(i, old), old), state)


def when[T](condition: jax.Array, compute: Callable[[], T], default: T) -> T:
    """`compute()` if the condition holds, else `default`."""
    default = vary_alike(default, condition)
    return lax.cond(condition, lambda: vary_alike(compute(), default), lambda: default)


def choose[T](condition: jax.Array, if_true: T, if_false: T) -> T:
    """`jnp.where` on a scalar condition, leaf by leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def zero_unless[T](condition: jax.Array, tree: T) -> T:
    """The tree if the condition holds, and otherwise zeros."""
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, 0), tree)


def nan_unless[T](condition: jax.Array, tree: T) -> T:
    """The tree if the condition holds, and otherwise NaN in each floating leaf."""

    def mark(leaf: jax.Array) -> jax.Array:
        floating = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return jnp.where(condition, leaf, jnp.nan) if floating else leaf

    return jax.tree.map(mark, tree)
