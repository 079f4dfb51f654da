"""What a caller passes to any method, checked, and the user's functions as cacheable programs."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from convexa.core import inputs
from convexa.core.closure import hoist, vector_like
from convexa.core.formula import spread
from convexa.core.operators import as_operator
from convexa.core.trees import Flattening
from convexa.descent.regions import Box, Free, Proximal, Region


def as_arguments(name: str, tree: Any, dtype: Any) -> Any:
    """Data as JAX arrays, so that new values compile nothing. Integers and the rest stay static."""

    def convert(leaf: Any) -> Any:
        if inputs.is_sparse(leaf) and not hasattr(leaf, "tree_flatten"):
            return as_operator(name, leaf)
        if isinstance(leaf, jax.Array):
            return leaf
        if hasattr(leaf, "__array__") or inputs.is_list_of_numbers(leaf):
            array = jax.device_put(inputs.as_array(name, leaf, real=False))
            untyped = isinstance(leaf, list) and jnp.issubdtype(array.dtype, jnp.floating)
            return array.astype(dtype) if untyped else array
        return jnp.asarray(leaf) if type(leaf) is float else leaf

    return jax.tree.map(
        convert, tree, is_leaf=lambda node: inputs.is_list_of_numbers(node) and len(node) > 0
    )


class Task(NamedTuple):
    """An objective of a pytree, and the start as a flat vector of the type to compute in."""

    f: Callable[..., Any]
    args: tuple[Any, ...]
    has_aux: bool
    layout: Flattening
    x0: Any
    dtype: np.dtype  # The result's.

    @classmethod
    def of(cls, f: Callable[..., Any], x0: Any, args: Any, has_aux: bool, *data: Any) -> Self:
        """A start with no floating type of its own takes that of `args` and `data`."""
        if not callable(f):
            raise TypeError(f"f must be a function, called as f(x, *args), but is {f!r}")
        if not isinstance(args, tuple):
            raise TypeError("args must be a tuple; for one argument write args=(a,)")
        layout, flat = Flattening.of("x0", x0)
        if np.iscomplexobj(flat):
            raise TypeError("x0 must be real: split it into its real and imaginary parts")
        typed = _typed_leaves(x0) or _typed_leaves((args, data))
        working, result = inputs.working_types(float, typed)
        flat = inputs.cast(inputs.as_array("x0", flat), working)
        return cls(f, as_arguments("args", args, working), bool(has_aux), layout, flat, result)

    def call(self, x: Any, *items: Any) -> tuple[jax.Array, Any]:
        """The value and the aux of f(x, *items, *args), for a pytree x."""
        result = self.f(x, *items, *self.args)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if is_pair != self.has_aux:
            advice = "a pair (value, aux)" if self.has_aux else "one number, or has_aux be set"
            raise TypeError(f"with has_aux={self.has_aux}, f must return {advice}")
        value, aux = result if self.has_aux else (result, None)
        value = jnp.asarray(inputs.as_array("f's value", value))
        if value.shape:
            raise ValueError(f"f must return a single number, but gives shape {value.shape}")
        return value.astype(self.x0.dtype), aux

    def objective(self) -> Partial:
        """x ↦ (value, aux), on flat vectors."""
        return hoist(lambda x: self.call(self.layout.restore(x)), vector_like(self.x0))

    def on_flat(self, name: str, function: Callable[..., Any], x: jax.Array, *more: Any) -> Any:
        """Apply a function from pytrees to pytrees to a flat vector."""
        if not callable(function):
            raise TypeError(f"{name} must be a function, but is {function!r}")
        image = function(self.layout.restore(x), *more)
        return self.layout.flatten(f"{name}'s result", image).astype(x.dtype)

    def per_entry(self, name: str, value: Any) -> jax.Array:
        """A number, or a pytree like x0, as a flat vector."""
        like = self.layout.restore(inputs.on_device(self.x0))

        def array(leaf: Any) -> jax.Array:
            return inputs.on_device(inputs.cast(inputs.as_array(name, leaf), self.x0.dtype))

        if isinstance(like, jax.Array):
            value = array(value)
        parts = spread(name, jax.tree.map(array, value, is_leaf=inputs.is_list_of_numbers), like)
        whole = jax.tree.map(lambda part, leaf: jnp.broadcast_to(part, leaf.shape), parts, like)
        return self.layout.flatten(name, whole)

    def box(self, lb: Any, ub: Any) -> Region:
        """The region that `lb` and `ub` describe."""
        if lb is None and ub is None:
            return Free()
        return Box(
            self.per_entry("lb", -np.inf if lb is None else lb),
            self.per_entry("ub", np.inf if ub is None else ub),
        )

    def proximal(self, project: Any, prox: Any) -> Region:
        """The region that `project` or `prox` describes."""
        if project is not None and prox is not None:
            raise ValueError(
                "give project or prox, not both: one after the other is not the prox of their sum"
            )
        if project is None and prox is None:
            return Free()

        def operator(x: jax.Array, step: jax.Array) -> jax.Array:
            if prox is None:
                return self.on_flat("project", project, x)
            return self.on_flat("prox", prox, x, step)

        step = jax.ShapeDtypeStruct((), self.x0.dtype)
        return Proximal(hoist(operator, vector_like(self.x0), step))

    def metric(self, M: Any) -> Partial | None:
        """The product with a preconditioner."""
        if M is None:
            return None
        operator, like = as_operator("M", M), vector_like(self.x0)
        if operator.shape is None:
            return hoist(lambda v: self.on_flat("M", operator.__matmul__, v), like)
        inputs.require_shape("M", operator, (self.layout.size,) * 2, "to match the entries of x0")
        return operator.bind(like)


def _typed_leaves(tree: Any) -> list[Any]:
    return [
        np.zeros(0, leaf.dtype)
        for leaf in jax.tree.leaves(tree)
        if hasattr(leaf, "dtype")
        and jnp.issubdtype(leaf.dtype, jnp.floating)
        and not getattr(leaf, "weak_type", False)
    ]
