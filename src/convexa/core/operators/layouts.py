"""Ways to store a sparse matrix that XLA multiplies quickly. Its own `BCSR` is ten times slower.

A layout is planned on the host, with each entry's position among the matrix's values in place of
the entry. `filled` then looks the values up.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.csgraph
from jax import lax

from convexa.core.trees import STATIC, pytree

_MOST_DIAGONALS = 64
_MOST_DIAGONAL_FILL = 2.5
"""Slots per entry up to which diagonals, which need no gather, beat padded rows."""

_UNROLLED_WIDTH = 32
"""Rows up to this long are summed term by term, in one kernel that runs across the rows."""

_PADDING_SHARE = 0.03
_FREE_PADDING = 2000
"""One group of rows may waste that share of the entries, or this many, to save a kernel."""

_CACHED_ENTRIES = 2**15
"""About how many entries of a vector stay in a core's own cache."""


def _gather(vector: jax.Array, index: jax.Array) -> jax.Array:
    return vector.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _look_up(values: jax.Array, slots: jax.Array) -> jax.Array:
    return _gather(lax.optimization_barrier(jnp.pad(values, (0, 1))), slots)


@pytree
class Diagonals:
    """`entries[k, i]` is the matrix at (i, i + offsets[k])."""

    entries: jax.Array
    offsets: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    def filled(self, values: jax.Array) -> Self:
        return dataclasses.replace(self, entries=_look_up(values, self.entries))

    def times(self, x: jax.Array) -> jax.Array:
        rows = self.entries.shape[1]
        before, after = max(0, -self.offsets[0]), max(0, self.offsets[-1] + rows - len(x))
        padded = lax.optimization_barrier(jnp.pad(x, (before, after)))  # Fused, it adds branches.
        shifted = (padded[before + offset :][:rows] for offset in self.offsets)
        first, *rest = (entries * part for entries, part in zip(self.entries, shifted, strict=True))
        return sum(rest, first)


@pytree
class PaddedRows:
    """Rows in groups of about equal length, so that a few long ones do not pad the rest.

    Each group's `entries` and `columns` have one row per matrix row. `place` says where each row of
    the matrix is among the groups, unless that is where it was. `columns` index `x[numbering]`.
    """

    entries: tuple[jax.Array, ...]
    columns: tuple[jax.Array, ...]
    place: jax.Array | None
    numbering: jax.Array | None
    widths: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    unrolled: bool = dataclasses.field(default=True, metadata=STATIC)

    def filled(self, values: jax.Array) -> Self:
        entries = tuple(_look_up(values, slots) for slots in self.entries)
        return dataclasses.replace(self, entries=entries)

    def times(self, x: jax.Array) -> jax.Array:
        if self.numbering is not None:
            x = lax.optimization_barrier(_gather(x, self.numbering))

        def group(entries: jax.Array, columns: jax.Array, width: int) -> jax.Array:
            if width > _UNROLLED_WIDTH or not self.unrolled:
                return jnp.sum(entries * _gather(x, columns), axis=int(width > _UNROLLED_WIDTH))
            first, *rest = (entries[k] * _gather(x, columns[k]) for k in range(width))
            return sum(rest, first)

        # Without the barriers XLA fuses everything into one kernel that branches at each row.
        sums = lax.optimization_barrier(
            list(map(group, self.entries, self.columns, self.widths, strict=True))
        )
        if self.place is None:
            return sums[0]
        return _gather(lax.optimization_barrier(jnp.concatenate(sums)), self.place)


Layout = Diagonals | PaddedRows


def with_unrolling[T](tree: T, unrolled: bool) -> T:
    """Without unrolling, a product takes half as long again, and compiles four times as fast."""
    return jax.tree.map(
        lambda part: (
            dataclasses.replace(part, unrolled=unrolled) if isinstance(part, PaddedRows) else part
        ),
        tree,
        is_leaf=lambda part: isinstance(part, PaddedRows),
    )


def plan(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Layout:
    """The fastest layout for entries at these places. A slot past the last entry is padding."""
    layout = _plan_diagonals(rows, columns, shape[0]) or _plan_rows(rows, columns, shape)
    with jax.ensure_compile_time_eval():
        return jax.device_put(layout)


def _plan_diagonals(rows: np.ndarray, columns: np.ndarray, height: int) -> Diagonals | None:
    count = len(rows)
    shifted = columns - rows + height
    used = np.bincount(shifted) > 0
    offsets = np.flatnonzero(used) - height
    if not 0 < len(offsets) <= min(_MOST_DIAGONALS, _MOST_DIAGONAL_FILL * count / height):
        return None
    slots = np.full((len(offsets), height), count, np.uint32)
    slots[(np.cumsum(used) - 1)[shifted], rows] = np.arange(count, dtype=np.uint32)
    repeats = np.count_nonzero(slots < count) < count
    return None if repeats else Diagonals(slots, tuple(offsets.tolist()))  # type: ignore[arg-type]


def _plan_rows(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> PaddedRows:
    count, height = len(rows), shape[0]
    numbering = _local_numbering(rows, columns, height) if shape[1] == height else None
    in_turn = np.arange(height) if numbering is None else numbering
    columns = columns if numbering is None else _inverse(numbering)[columns]
    lengths = np.bincount(rows, minlength=height)
    starts = np.cumsum(lengths) - lengths
    by_row = np.pad(
        np.argsort(rows, kind="stable").astype(np.uint32), (0, 1), constant_values=count
    )
    columns = np.pad(columns.astype(np.uint32), (0, 1))
    widths = _group_widths(lengths)
    group_of = np.searchsorted(widths, lengths)
    groups = [in_turn[group_of[in_turn] == group] for group in range(len(widths))]

    def slots_of(members: np.ndarray, width: int) -> np.ndarray:
        along = np.arange(width)[:, None]
        slots = by_row[np.where(along < lengths[members], starts[members] + along, count)]
        return slots if width <= _UNROLLED_WIDTH else slots.T

    slots = tuple(map(slots_of, groups, widths, strict=True))
    place = None if len(groups) == 1 and numbering is None else _inverse(np.concatenate(groups))
    return PaddedRows(slots, tuple(columns[part] for part in slots), place, numbering, widths)  # type: ignore[arg-type]


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty(len(order), np.uint32)
    inverse[order] = np.arange(len(order))
    return inverse


def _local_numbering(rows: np.ndarray, columns: np.ndarray, n: int) -> np.ndarray | None:
    """An order of the unknowns that keeps each row's entries in cache, if theirs does not."""
    if n < _CACHED_ENTRIES * 8 or np.mean(np.abs(rows - columns)) < _CACHED_ENTRIES:
        return None
    graph = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (n, n))
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
    new = _inverse(order).astype(np.int32)
    return (
        order.astype(np.uint32)
        if np.mean(np.abs(new[rows] - new[columns])) < _CACHED_ENTRIES
        else None
    )


def _group_widths(lengths: np.ndarray) -> tuple[int, ...]:
    """From the longest rows down, start a new group whenever the padding has grown too large."""
    allowed = max(_FREE_PADDING, _PADDING_SHARE * lengths.sum())
    distinct, counts = np.unique(np.maximum(lengths, 1), return_counts=True)
    widths, padding = [int(distinct[-1])], 0
    for length, count in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        padding += (widths[-1] - length) * count
        if padding > allowed:
            widths, padding = [*widths, length], 0
    return tuple(reversed(widths))
