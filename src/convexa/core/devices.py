"""Solvers on a mesh of devices.

On explicit axes each operation must say how its result is sharded, and loops and indexing cannot.
So a solver runs on automatic axes, and only the user's own functions go back to explicit ones.
"""

import collections
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec


def _mesh_of(types: list[Any]) -> AbstractMesh:
    meshes = (each.sharding.mesh for each in types)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def shards(tree: Any) -> int:
    """The most devices that these arrays may be split over, outside `shard_map`."""
    mesh = _mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves(tree)])
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def solver[F: Callable[..., Any]](*static: str) -> Callable[[F], F]:
    """`jax.jit` with these static arguments, on any mesh.

    A result is sharded like the first argument of its shape, if there is one.
    """

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)

        @functools.partial(jax.jit, static_argnames=static)
        @functools.wraps(function)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs).arguments
            traced = {name: part for name, part in bound.items() if name not in static}
            leaves, tree = jax.tree.flatten(collections.OrderedDict(traced))
            return _on_automatic_axes(
                lambda leaves: function(**bound | jax.tree.unflatten(tree, leaves)), leaves
            )

        return compiled

    return decorate


def _on_automatic_axes(function: Callable[[Any], Any], args: Any) -> Any:
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(args)]
    mesh = _mesh_of(types)
    if not mesh.explicit_axes:
        return function(args)
    specs = {each.shape: each.sharding.spec for each in reversed(types)}
    call = jax.sharding.auto_axes(jax.jit(function), axes=mesh.explicit_axes)
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.eval_shape(functools.partial(call, out_sharding=PartitionSpec()), args)
        wanted = jax.tree.map(lambda leaf: specs.get(leaf.shape, PartitionSpec()), results)
        return call(args, out_sharding=wanted)


def as_traced(types: list[Any], function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, on the explicit axes that its arguments had when it was traced."""
    mesh = _mesh_of(types)
    axes = tuple(set(mesh.explicit_axes) & set(jax.sharding.get_abstract_mesh().auto_axes))
    if not axes:
        return function(*args)
    specs = tuple(each.sharding.spec for each in types)
    return jax.sharding.explicit_axes(function, axes=axes, in_sharding=specs)(*args)
