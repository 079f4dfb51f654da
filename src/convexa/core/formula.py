"""The front of a function that is a formula on arrays, such as a projection.

These can take microseconds, so the checks and the promotion run inside `jit`, once per shape.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from convexa.core import devices, inputs
from convexa.core.control import vary_alike
from convexa.core.implicit import derivative_where


class _Untyped(NamedTuple):
    """Numbers that take the type of the arrays beside them."""

    array: np.ndarray


def formula[F: Callable[..., Any]](
    *, trees: bool = False, static: tuple[str, ...] = ()
) -> Callable[[F], F]:
    """Jit a function, and hand it each argument as arrays of one floating type.

    With `trees`, the first argument may be a pytree, and then so may the others.
    """

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        names = (*signature.parameters, "an extra argument")

        @devices.solver(*static)
        @functools.wraps(function)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = {name: part for name, part in bound.arguments.items() if name not in static}
            arrays, dtype = _promoted(given)
            return _typed(function(**bound.arguments | arrays), given[names[0]], dtype)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            split = trees and _is_tree(args[0] if args else kwargs.get(names[0]))
            for name in kwargs.keys() - static:
                kwargs[name] = _passable(name, kwargs[name], split)
            return compiled(
                *(_passable(*pair, split) for pair in zip(names, args, strict=False)), **kwargs
            )

        return call

    return decorate


def _is_tree(x: Any) -> bool:
    return not (isinstance(x, jax.Array) or inputs.is_plain(x) or jax.tree_util.all_leaves([x]))


def _passable(name: str, value: Any, split: bool) -> Any:
    """What `jit` can take without losing digits."""
    if value is None or type(value) is float or isinstance(value, jax.Array):
        return value
    if split:
        return jax.tree.map(
            lambda leaf: _passable(name, leaf, False), value, is_leaf=inputs.is_list_of_numbers
        )
    array = inputs.as_array(name, value)
    if isinstance(array, np.ndarray) and (inputs.is_plain(value) or array.dtype.kind in "biu"):
        return _Untyped(array.astype(float))
    return array


def _is_untyped(node: Any) -> bool:
    return isinstance(node, _Untyped)


def _promoted(given: dict[str, Any]) -> tuple[dict[str, Any], np.dtype]:
    typed = [
        inputs.as_array(name, leaf)
        for name, part in given.items()
        for leaf in jax.tree.leaves(part, is_leaf=_is_untyped)
        if not _is_untyped(leaf)
    ]
    working, result = inputs.working_types(float, typed)

    def cast(leaf: Any) -> jax.Array:
        return jnp.asarray(leaf.array if _is_untyped(leaf) else leaf).astype(working)

    return vary_alike(jax.tree.map(cast, given, is_leaf=_is_untyped)), result


def _typed(result: Any, x: Any, dtype: np.dtype) -> Any:
    """Each leaf of a pytree keeps its own precision."""

    def cast(leaf: jax.Array, like: Any = None) -> jax.Array:
        own = (
            isinstance(like, jax.Array)
            and jnp.issubdtype(like, jnp.floating)
            and not like.weak_type
        )
        return (
            leaf.astype(like.dtype if own else dtype)
            if jnp.issubdtype(leaf, jnp.floating)
            else leaf
        )

    return (
        jax.tree.map(cast, result, x)
        if _is_tree(x) and not _is_untyped(x)
        else jax.tree.map(cast, result)
    )


def where_valid(valid: jax.Array, compute: Callable[..., Any], *args: Any) -> Any:
    """`compute(*args)` if valid. Otherwise NaN, with exactly zero derivative."""
    result = compute(*derivative_where(valid, args))
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan), result)


def spread(name: str, parameter: Any, x: Any) -> Any:
    """A parameter with the structure of x, each leaf of which broadcasts to that of x."""
    try:
        leaves = jax.tree.broadcast(parameter, x)
    except ValueError as error:
        wanted = jax.tree.structure(x)
        raise ValueError(
            f"{name} must be one number or have the structure of x, {wanted}"
        ) from error

    def aligned(leaf: jax.Array, like: jax.Array) -> jax.Array:
        sizes = zip(leaf.shape[::-1], like.shape[::-1], strict=False)
        if leaf.ndim > like.ndim or any(own not in (1, wanted) for own, wanted in sizes):
            inputs.require_shape(name, leaf, like.shape, "like x (or be one number)")
        return jax.lax.broadcast_to_rank(leaf, like.ndim) if leaf.ndim else leaf

    return jax.tree.map(aligned, leaves, x)


def one_number(**parameters: Any) -> None:
    """Raise unless each is a scalar."""
    for name, value in parameters.items():
        if not isinstance(value, jax.Array):
            raise TypeError(f"{name} must be a single number, but is a {type(value).__name__}")
        inputs.require_shape(name, value, (), "a single number")


def square(name: str, matrix: jax.Array) -> jax.Array:
    """The symmetric part of what must be a square matrix."""
    inputs.require_matrix(name, matrix.shape)
    inputs.require_shape(name, matrix, (max(len(matrix), 1),) * 2, "as it is symmetric")
    return matrix / 2 + matrix.T / 2
