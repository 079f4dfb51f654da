"""The operator interface, with its dense and function forms."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.closure import hoist
from convexa.core.control import vary_alike
from convexa.core.dense import diagonal, dot
from convexa.core.trees import STATIC, pytree


class Operator(abc.ABC):
    """A linear map, as a pytree whose leaves are its stored values. `cx.operator` makes one."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int] | None:
        """Rows and columns, if they are known."""

    @property
    @abc.abstractmethod
    def T(self) -> Operator:
        """The transpose."""

    @abc.abstractmethod
    def bind(self, like: jax.ShapeDtypeStruct) -> Partial:
        """The product with vectors like this one. All that it reads are its leaves."""

    def blocks(self, size: int) -> jax.Array | None:
        """The diagonal blocks of this order, the last padded with zeros, if entries are stored."""
        return None

    def diagonal(self) -> jax.Array | None:
        """The diagonal, if entries are stored."""
        blocks = self.blocks(1)
        return None if blocks is None else blocks.ravel()

    def sample(self, like: jax.ShapeDtypeStruct | None = None) -> Any:
        """An array of the operator's number type. A function's depends on what it is given."""
        return np.zeros(0, jax.tree.leaves(self)[0].dtype)

    def __matmul__(self, x: inputs.Array) -> jax.Array:
        """The product with a vector, or with each column of a matrix."""
        x, _ = self.promote("x", x)
        shape = self.known_shape("a product")
        wanted = (shape[1], *x.shape[1:2])
        inputs.require_shape("x", x, wanted, f"to match an operator of shape {shape}")
        return _apply(self.bind(jax.ShapeDtypeStruct(x.shape[:1], x.dtype)), x)

    def promote(self, name: str, x: inputs.Array) -> tuple[Any, np.dtype]:
        """x in the type that it is multiplied in, and the result's type."""
        alone = inputs.promote({name: x}, (name,), real=False)[0][name]
        shape = alone.shape if self.shape is None else self.shape[1:]
        like = jax.ShapeDtypeStruct(shape, alone.dtype, weak_type=inputs.is_plain(x))
        arrays, result = inputs.promote({name: x, "": self.sample(like)}, (name,), real=False)
        return arrays[name], result

    def todense(self) -> jax.Array:
        """The matrix itself."""
        shape = self.known_shape("todense")
        inputs.refuse_past_dense_limit("this operator", (max(shape), shape[1]))
        return self @ jnp.eye(shape[1], dtype=bool)

    def known_shape(self, user: str) -> tuple[int, int]:
        """`shape`, or an error that says how to give it."""
        if self.shape is None:
            raise ValueError(f"{user} needs the function's size: use cx.operator(f, shape=(m, n))")
        return self.shape


@devices.solver()
def _apply(times: Partial, x: jax.Array) -> jax.Array:
    return times(x) if x.ndim == 1 else jax.vmap(times, 1, 1)(x)


@pytree
class Dense(Operator):
    """A matrix with every entry stored."""

    values: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-2], self.values.shape[-1]

    @property
    def T(self) -> Dense:
        return Dense(self.values.T)

    def bind(self, like: jax.ShapeDtypeStruct) -> Partial:
        return Partial(dot, inputs.cast(self.values, like.dtype))

    def blocks(self, size: int) -> jax.Array:
        return _dense_blocks(self.values, size)

    def todense(self) -> jax.Array:
        return self.values


@devices.solver("size")
def _dense_blocks(matrix: jax.Array, size: int) -> jax.Array:
    if size == 1:
        return diagonal(matrix)[:, None, None]
    index = jnp.arange(-(-len(matrix) // size) * size).reshape(-1, size)
    return matrix.at[index[:, :, None], index[:, None, :]].get(mode="fill", fill_value=0)


@pytree
class Function(Operator):
    """A linear function. It has leaves only if it is a pytree itself, such as a `Partial`."""

    function: Callable[[Any], Any]
    size: tuple[int, int] | None = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> tuple[int, int] | None:
        return self.size

    @property
    def T(self) -> Function:
        rows, columns = self.known_shape("a transpose")
        flip = functools.partial(transposed, columns=columns)
        return Function(Partial(flip, self.function), (columns, rows))

    def __matmul__(self, x: inputs.Array) -> Any:
        if self.size is not None:
            return Operator.__matmul__(self, x)
        return self.function(jnp.asarray(x) if inputs.is_plain(x) else x)

    def bind(self, like: jax.ShapeDtypeStruct) -> Partial:
        def checked(x: jax.Array) -> jax.Array:
            image = jnp.asarray(self.function(x))
            wanted = like.shape if self.size is None else self.size[:1]
            inputs.require_shape("the function's result", image, wanted, "like its operator's rows")
            return image.astype(like.dtype)

        return hoist(checked, like)

    def sample(self, like: jax.ShapeDtypeStruct | None = None) -> Any:
        if like is None:
            columns = self.known_shape("this method")[1:]
            like = jax.ShapeDtypeStruct(columns, jnp.result_type(float), weak_type=True)
        image = jax.eval_shape(lambda x: jnp.asarray(self.function(x)), like)
        return np.zeros(0, image.dtype)


def transposed(times: Callable[[jax.Array], jax.Array], y: jax.Array, columns: int) -> jax.Array:
    """Aᵀy, from the product with A."""
    image, pull = jax.vjp(times, vary_alike(jnp.zeros(columns, y.dtype), times, y))
    return pull(vary_alike(y.astype(image.dtype), image))[0]
