"""Sparse matrices as operators."""

import dataclasses
import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from convexa.core import inputs
from convexa.core.operators import layouts
from convexa.core.operators.base import Operator
from convexa.core.trees import STATIC, pytree


class Pattern:
    """Where a sparse matrix's values go. It is static, so `grad` and optax see only the values."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> None:
        self.rows, self.columns, self.shape = rows, columns, shape

    @functools.cached_property
    def layout(self) -> layouts.Layout:
        return layouts.plan(self.rows, self.columns, self.shape)

    @functools.cached_property
    def transpose(self) -> Pattern:
        return Pattern(self.columns, self.rows, self.shape[::-1])

    @functools.cached_property
    def on_diagonal(self) -> np.ndarray:
        return np.flatnonzero(self.rows == self.columns)

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        parts = (np.ascontiguousarray(part, np.int32) for part in (self.rows, self.columns))
        return self.shape, *(hashlib.sha256(part.data).digest() for part in parts)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, entries={len(self.rows)})"


@pytree
class Sparse(Operator):
    """A sparse matrix whose pattern is known while tracing. Repeated entries add up."""

    values: jax.Array
    pattern: Pattern = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def T(self) -> Sparse:
        return Sparse(self.values, self.pattern.transpose)

    def bind(self, like: jax.ShapeDtypeStruct) -> Partial:
        filled = _fill(self.pattern.layout, inputs.cast(self.values, like.dtype))
        return Partial(type(filled).times, filled)

    def blocks(self, size: int) -> jax.Array:
        rows, columns = self.pattern.rows, self.pattern.columns
        kept = (
            self.pattern.on_diagonal
            if size == 1
            else np.flatnonzero(rows // size == columns // size)
        )
        return _blocks(self.values[kept], rows[kept], columns[kept], size, self.shape[0])


@jax.jit
def _fill(layout: layouts.Layout, values: jax.Array) -> layouts.Layout:
    # Under a caller's jit the pattern is a constant, which XLA would take minutes to fold.
    return jax.lax.optimization_barrier(layout).filled(values)


@pytree
class Scattered(Operator):
    """A sparse matrix whose pattern is traced or sharded. Products scatter, which is slower."""

    values: jax.Array
    rows: jax.Array
    columns: jax.Array
    size: tuple[int, int] = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def T(self) -> Scattered:
        return Scattered(self.values, self.columns, self.rows, self.size[::-1])

    def bind(self, like: jax.ShapeDtypeStruct) -> Partial:
        cast = dataclasses.replace(self, values=inputs.cast(self.values, like.dtype))
        return Partial(Scattered._times, cast)

    def _times(self, x: jax.Array) -> jax.Array:
        terms = self.values * x.at[self.columns].get(mode="fill", fill_value=0)
        return jax.ops.segment_sum(terms, self.rows, self.size[0])

    def blocks(self, size: int) -> jax.Array:
        return _blocks(self.values, self.rows, self.columns, size, self.size[0])


@functools.partial(jax.jit, static_argnames=("size", "order"))
def _blocks(
    values: jax.Array, rows: jax.Array, columns: jax.Array, size: int, order: int
) -> jax.Array:
    values, rows, columns = jax.lax.optimization_barrier((values, rows, columns))
    inside = (rows // size == columns // size) & (rows < order) & (columns < order)
    blank = jnp.zeros((-(-order // size), size, size), values.dtype)
    where = (rows // size, rows % size, columns % size)
    return blank.at[where].add(jnp.where(inside, values, 0), mode="drop")
