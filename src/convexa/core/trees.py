"""Pytrees: classes that are one, and arrays as flat vectors and back."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from convexa.core import inputs
from convexa.core.solution import Solution

STATIC = {"static": True}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree[C: type](cls: C) -> C:
    """Make a class a frozen dataclass that JAX can flatten."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
    return cls


class Flattening(NamedTuple):
    """The structure and the shapes of the argument called `name`."""

    name: str
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, name: str, tree: Any) -> tuple[Flattening, Any]:
        """The layout of a user's pytree, and its entries in one floating type.

        A list of numbers is one array. Numbers stay a list, to take the type of what they meet.
        """
        leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=inputs.is_list_of_numbers)
        given = {name + jax.tree_util.keystr(path): leaf for path, leaf in leaves}
        arrays, dtype = inputs.promote(given, (), real=False)
        layout = cls(name, structure, tuple(array.shape for array in arrays.values()))
        if not layout.size:
            raise ValueError(f"{name} is empty")
        if all(map(inputs.is_plain, given.values())):
            return layout, np.concatenate(list(arrays.values()), axis=None).tolist()
        return layout, inputs.cast(_join(list(arrays.values())), dtype)

    @property
    def size(self) -> int:
        """The number of entries."""
        return sum(map(math.prod, self.shapes))

    def flatten(self, what: str, tree: Any) -> jax.Array:
        """The entries of another pytree, which must have this layout."""
        try:
            leaves = self.structure.flatten_up_to(tree)
        except (TypeError, ValueError) as error:
            message = f"{what} must have the structure of {self.name}, {self.structure}"
            raise ValueError(message) from error
        parts = [inputs.as_array(what, leaf, real=False) for leaf in leaves]
        for part, shape in zip(parts, self.shapes, strict=True):
            inputs.require_shape(what, part, shape, f"like {self.name}")
        return _join(parts)

    def restore(self, flat: jax.Array) -> Any:
        """The pytree with these entries. Leading axes are kept."""
        ends = list(itertools.accumulate(map(math.prod, self.shapes)))[:-1]
        parts = jnp.split(flat, ends, axis=-1) if ends else [flat]
        return self.structure.unflatten(
            part.reshape(flat.shape[:-1] + shape)
            for part, shape in zip(parts, self.shapes, strict=True)
        )

    def restore_solution[S: Solution](self, solution: S) -> S:
        """A solution over flat vectors, as one over pytrees."""
        history = solution.history
        if history is not None and history.x is not None:
            history = history._replace(x=self.restore(history.x))
        x, last = self.restore(solution.x), self.restore(solution.last)
        return dataclasses.replace(solution, x=x, last=last, history=history)


def _join(parts: list[Any]) -> Any:
    if len(parts) == 1 and np.ndim(parts[0]) == 1:
        return parts[0]
    return jnp.concatenate([jnp.ravel(part) for part in parts])
