"""What the two-class models share: their data, their labels, and how a fitted one is used."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from convexa.core import devices, inputs
from convexa.core.dense import dot
from convexa.core.implicit import finite_part
from convexa.core.inputs import Array
from convexa.core.solution import Solution
from convexa.core.status import has_answer
from convexa.core.trees import STATIC, pytree


def checked_labels(y: Any, X: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """Labels as numbers. Those that JAX cannot hold become 0 and 1, and are returned as names."""
    inputs.require_matrix("X", np.shape(X))
    if not X.size:
        raise ValueError(f"X is empty: it has shape {X.shape}")
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(y))
    labels = jnp.asarray(y) if traced else np.asarray(y)
    inputs.vector_length("y", labels)
    inputs.require_shape("y", labels, X.shape[:1], "one label per row of X")
    if traced:
        return labels, None
    if np.any(labels != labels):
        raise ValueError("y has a NaN; drop that sample, or give it a label and a C of zero")
    try:
        classes, codes = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise TypeError(
            f"y's labels must be of one kind, so that they can be sorted: {error}"
        ) from error
    if len(classes) != 2:
        hint = "; convexa.sklearn takes more" if len(classes) > 2 else ""
        raise ValueError(
            f"y must hold two different labels, but has {len(classes)}: {classes[:5]}{hint}"
        )
    if labels.dtype.kind in "biuf":
        held = inputs.cast(labels, jax.dtypes.canonicalize_dtype(labels.dtype))
        if np.array_equal(held, labels):
            return held, None
    return codes.astype(np.int32), tuple(classes.tolist())


def signs(labels: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """±1, with + for the greater label; the two labels; and whether there are just two."""
    low, high = jnp.min(labels), jnp.max(labels)
    two = jnp.all((labels == low) ^ (labels == high))
    return jnp.where(labels == high, 1, -1).astype(dtype), jnp.stack([low, high]), two


@pytree
class Classifier:
    """A fitted model, or a batch of them.

    Attributes:
        solution: The status of the fit, and its figures.
        weights: w, where the decision is wᵀx + bias. `None` for other kernels.
        bias: The decision's constant.
    """

    solution: Solution
    weights: jax.Array | None
    bias: jax.Array
    labels: jax.Array
    names: tuple[Any, ...] | None = dataclasses.field(metadata=STATIC)

    @property
    def classes(self) -> Any:
        """The two labels. A positive decision means the second, which is the greater."""
        return self.labels if self.names is None else np.array(self.names)

    @property
    def features(self) -> int:
        """The length of a sample."""
        assert self.weights is not None
        return self.weights.shape[-1]

    def scores(self, X: jax.Array) -> jax.Array:
        """The decisions of one model on finite samples, less the bias."""
        assert self.weights is not None
        return dot(X, finite_part(self.weights))

    def decision(self, X: Array) -> jax.Array:
        """The signed score of each row of X, or of one sample. It is NaN if the fit failed."""
        X = inputs.promote({"X": X, "": self.bias}, ("X",))[0]["X"]
        if np.ndim(X) not in (1, 2) or X.shape[-1] != self.features:
            raise ValueError(
                f"X must have rows of length {self.features}, but has shape {np.shape(X)}"
            )
        return _decision(self, X)

    def predict(self, X: Array) -> Any:
        """The label of each row of X. Where the decision is NaN that is the first label."""
        positive = self.decision(X) > 0
        if self.names is not None:
            if isinstance(positive, jax.core.Tracer):
                raise TypeError(
                    f"JAX cannot hold the labels {self.names}: use decision(X) > 0 here"
                )
            return self.classes[np.asarray(positive, int)]
        own_axes = range(self.bias.ndim, positive.ndim)
        return jnp.where(
            positive, *(jnp.expand_dims(self.labels[..., k], own_axes) for k in (1, 0))
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.solution!r})"


@devices.solver()
def _decision(model: Classifier, X: jax.Array) -> jax.Array:
    if model.bias.ndim:
        return jax.vmap(_decision, (0, None))(model, X)
    model = jax.tree.map(
        lambda leaf: leaf.astype(X.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf,
        model,
    )
    scores = model.scores(finite_part(jnp.atleast_2d(X))).reshape(X.shape[:-1]) + model.bias
    return jnp.where(
        has_answer(model.solution.status) & jnp.all(jnp.isfinite(X), axis=-1), scores, jnp.nan
    )
