"""How solvers run under `vmap`.

A vmapped loop makes every element wait for the slowest and copies all of its state through a
select at each step. A CPU is several times faster taking the problems one by one, each in cache.
An accelerator wants the whole batch at once. None of this has a reverse mode, so it belongs
beneath a derivative rule.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from convexa.core.control import choose, repeat, vary_alike, when

_CHUNK_LENGTH = 256
_CHUNK_BYTES = 2**22
"""The input taken together: enough to share among threads, and little enough to stay in cache."""

_KERNEL_BYTES = 2**17
"""A loop that fills no larger array than this compiles to one kernel, up to ten times faster."""

_TINY_OPERATOR = 200
"""With no more entries than this, a loop is faster across a chunk than within one problem."""


def by_platform[T](cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
    """Choose between two ways to compute the same thing. Each is right on every device.

    With no accelerator present only the first is traced, which saves a fifth of the first call.
    """
    if jax.default_backend() == "cpu":
        return cpu()
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def one_by_one[T](function: Callable[..., T]) -> Callable[..., T]:
    """`function`, whose `vmap` is a loop over the batch on a CPU."""
    return _with_layout(function, lambda size, batched, *args: _map(function, size, batched, args))


def in_chunks[T](
    prepare: Callable[[Any], Any], finish: Callable[[Any, Any], T]
) -> Callable[[Any, Any], T]:
    """`(matrices, rest) -> finish(prepare(matrices), rest)`, whose `vmap` goes a chunk at a time.

    If the batch shares the matrices, they are prepared once.
    """
    prepare, finish = jax.jit(prepare), jax.jit(finish)

    def whole(matrices: Any, rest: Any) -> T:
        return finish(prepare(matrices), rest)

    def layout(size: int, batched: Any, matrices: Any, rest: Any) -> T:
        if any(jax.tree.leaves(batched[0])):
            return _map_chunks(whole, size, batched, (matrices, rest))
        shared = prepare(matrices)
        return _map_chunks(lambda rest: finish(shared, rest), size, batched[1:], (rest,))

    return _with_layout(whole, layout)


def sharing[T](
    prepare: Callable[[Any], Any], finish: Callable[[Any, Any], T]
) -> Callable[[Any, Any], T]:
    """`in_chunks`, one problem at a time."""

    def whole(matrices: Any, rest: Any) -> T:
        return finish(prepare(matrices), rest)

    def layout(size: int, batched: Any, matrices: Any, rest: Any) -> T:
        if any(jax.tree.leaves(batched[0])):
            return _map(whole, size, batched, (matrices, rest))
        return _map(functools.partial(finish, prepare(matrices)), size, batched[1:], (rest,))

    return _with_layout(whole, layout)


def in_any(flags: jax.Array) -> jax.Array:
    """The flags, or under `vmap` those that any element sets. A branch on them stays a branch."""
    call = custom_vmap(lambda flags: flags)
    call.def_vmap(lambda _size, _batched, flags: (in_any(jnp.any(flags, axis=0)), False))
    return call(flags)


def by_operator[T](function: Callable[..., T], *, singly: bool) -> Callable[..., T]:
    """`function(A, ...)`, whose `vmap` on a CPU goes in chunks, or singly, unless all share A.

    Together, products with a shared matrix become one matrix product.
    """

    def layout(size: int, batched: Any, *args: Any) -> T:
        own, shared = 0, 0
        for leaf, flag in zip(jax.tree.leaves(args[0]), jax.tree.leaves(batched[0]), strict=True):
            entries = leaf.size * jnp.issubdtype(leaf.dtype, jnp.inexact)
            own, shared = own + flag * entries // size, shared + (not flag) * entries
        if own <= shared or (singly and own <= _TINY_OPERATOR):
            return jax.vmap(function, _axes(batched), axis_size=size)(*args)
        return (_map if singly else _map_chunks)(function, size, batched, args)

    return _with_layout(function, layout)


def by_data[T](function: Callable[..., T], *, singly: bool) -> Callable[..., T]:
    """`function`, whose `vmap` on a CPU goes in chunks, or singly, whatever the batch shares."""
    return _with_layout(
        function,
        lambda size, batched, *args: (_map if singly else _map_chunks)(
            function, size, batched, args
        ),
    )


def where_needed[T](
    needed: jax.Array,
    function: Callable[[Any], T],
    args: Any,
    default: T,
    *,
    together: bool = False,
) -> T:
    """`function(args)` if needed, else `default`. Unlike `lax.cond`, it stays lazy under `vmap`.

    An accelerator runs `function` on the whole batch if any element needs it, so it must end on
    every input. So does a CPU if `together`. It must not close over traced values.
    """

    @custom_vmap
    def call(needed: jax.Array, args: Any, default: T) -> T:
        return when(needed, lambda: function(args), default)

    @call.def_vmap
    def rule(size: int, batched: Any, needed: jax.Array, args: Any, default: T) -> tuple[T, Any]:
        default = jax.vmap(lambda tree: tree, [_axes(batched[2])], axis_size=size)(default)
        at_once = jax.vmap(function, [_axes(batched[1])], axis_size=size)

        def those_in_need(operands: tuple[jax.Array, Any, T]) -> T:
            needed, args, default = operands
            order = jnp.nonzero(needed, size=size)[0].astype(jnp.int32)

            def redo(k: jax.Array, results: T) -> T:
                return _store(results, function(_element(args, batched[1], order[k])), order[k])

            def all_of_them() -> T:
                return jax.vmap(choose)(needed, at_once(args), default)

            if together:
                return all_of_them()
            return by_platform(lambda: repeat(jnp.sum(needed), redo, default), all_of_them)

        if not size:
            result = default
        elif batched[0]:
            result = where_needed(jnp.any(needed), those_in_need, (needed, args, default), default)
        else:
            result = where_needed(needed, at_once, args, default)
        return result, jax.tree.map(lambda _: True, result)

    return call(needed, args, default)


def take(array: jax.Array, index: Any) -> jax.Array:
    """`array[index]` for an index in range, without the arithmetic that wraps a negative one."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: jax.Array, index: Any, entry: jax.Array) -> jax.Array:
    """`array.at[index].set(entry)` for an index in range, in place and with no scatter."""
    return lax.dynamic_update_index_in_dim(array, entry, index, 0, allow_negative_indices=False)


def _with_layout[T](function: Callable[..., T], cpu_layout: Callable[..., T]) -> Callable[..., T]:
    call = custom_vmap(function)

    @call.def_vmap
    def rule(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        batched = tuple(batched)
        at_once = jax.vmap(function, _axes(batched), axis_size=size)

        def batch(*args: Any) -> T:
            return by_platform(lambda: cpu_layout(size, batched, *args), lambda: at_once(*args))

        # An outer vmap must loop too, or it would vectorise the loops that were just laid out.
        result = one_by_one(batch)(*args) if size else at_once(*args)
        return result, jax.tree.map(lambda _: True, result)

    return call


def _map[T](function: Callable[..., T], size: int, batched: Any, args: tuple[Any, ...]) -> T:
    def solve_one(i: jax.Array, results: T) -> T:
        return _store(results, function(*_element(args, batched, i)), i)

    return repeat(size, solve_one, _blank(function, size, batched, args))


def _map_chunks[T](function: Callable[..., T], size: int, batched: Any, args: tuple[Any, ...]) -> T:
    leaves = zip(jax.tree.leaves(args), jax.tree.leaves(batched), strict=True)
    read = sum(leaf.size * leaf.dtype.itemsize for leaf, flag in leaves if flag)
    blank = _blank(function, size, batched, args)
    written = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(blank))
    chunks = max(size / _CHUNK_LENGTH, read / _CHUNK_BYTES, written / _KERNEL_BYTES)
    length = math.ceil(size / math.ceil(chunks))
    at_once = jax.vmap(function, _axes(batched), axis_size=length)
    if length == size:
        return at_once(*args)

    def solve_chunk(chunk: jax.Array, results: T) -> T:
        start = jnp.minimum(chunk * length, size - length)  # The last chunk overlaps.
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
        paste = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(paste, results, at_once(*_on_batched(cut, args, batched)))

    return repeat(math.ceil(size / length), solve_chunk, blank)


def _blank[T](function: Callable[..., T], size: int, batched: Any, args: tuple[Any, ...]) -> T:
    one = jax.eval_shape(lambda: function(*_element(args, batched, 0)))
    blank = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), one)
    return vary_alike(blank, args)


def _axes(batched: Any) -> Any:
    return jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)


def _on_batched[T](function: Callable[[jax.Array], jax.Array], tree: T, batched: Any) -> T:
    return jax.tree.map(lambda leaf, flag: function(leaf) if flag else leaf, tree, batched)


def _element[T](tree: T, batched: Any, index: Any) -> T:
    return _on_batched(lambda leaf: take(leaf, index), tree, batched)


def _store[T](results: T, result: T, index: jax.Array) -> T:
    return jax.tree.map(lambda stack, leaf: put(stack, index, leaf), results, result)
