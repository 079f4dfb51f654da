"""Inner products and Euclidean norms of pytrees."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import where_needed
from convexa.core.dense import inner, norm
from convexa.core.implicit import shield


def overlap(a: Any, b: Any) -> jax.Array:
    """⟨a, b⟩."""
    each = jax.tree.map(lambda u, v: inner(u.ravel(), v.ravel()), a, b)
    return functools.reduce(operator.add, jax.tree.leaves(each))


def measure(tree: Any) -> jax.Array:
    """‖tree‖ with no derivative. One pass, unless the squares overflow or underflow."""
    tree = lax.stop_gradient(tree)
    squares = overlap(tree, tree)
    limits = jnp.finfo(squares.dtype)
    in_range = (squares > limits.tiny / limits.eps**2) & (squares < jnp.inf)
    return where_needed(~in_range, _carefully, tree, jnp.sqrt(squares), together=True)


def _carefully(tree: Any) -> jax.Array:
    return norm(jnp.stack([norm(leaf) for leaf in jax.tree.leaves(tree)]))


@jax.custom_jvp
def _norm_of(size: jax.Array, tree: Any) -> jax.Array:
    return size


@_norm_of.defjvp
def _norm_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    size = as_norm_of(*primals)
    return size, overlap(primals[1], tangents[1]) / jnp.where(size > 0, size, 1)


as_norm_of = shield(_norm_of)
"""`(measure(tree), tree) -> ‖tree‖`, with its derivatives. At zero the first is zero."""
