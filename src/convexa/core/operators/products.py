"""An operator and its transpose, ready to multiply."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from convexa.core.control import vary_alike
from convexa.core.dense import noise
from convexa.core.operators.base import Function, Operator
from convexa.core.trees import STATIC, pytree

_PROBES = 8


@pytree
class Products:
    """v ↦ Av and v ↦ Aᵀv. If `stored`, their floating leaves are A's entries."""

    times: Partial
    flipped: Partial
    stored: bool = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, A: Operator, dtype: DTypeLike) -> Self:
        """For vectors of this type."""
        m, n = A.known_shape("this solver")
        times, flipped = (
            each.bind(jax.ShapeDtypeStruct((k,), dtype)) for each, k in ((A, n), (A.T, m))
        )
        return cls(times, flipped, not isinstance(A, Function))

    @property
    def T(self) -> Self:
        """The transpose."""
        return dataclasses.replace(self, times=self.flipped, flipped=self.times)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        """The matrix with this function of each stored entry. It must keep zero at zero."""
        return jax.tree.map(
            lambda leaf: function(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf, self
        )

    def squares(self, v: jax.Array) -> jax.Array:
        """Σ_j (A_ij·v_j)² for each row i. For a function this is an estimate."""
        if self.stored:
            return self.map(jnp.square).times(v * v)
        probes = vary_alike(noise(_PROBES, v), self, v)
        return 3 * jnp.mean(lax.map(lambda probe: self.times(probe * v) ** 2, probes), axis=0)

    def terms(self, v: jax.Array) -> jax.Array:
        """|A||v|: Av with no cancellation. For a function this is an underestimate."""
        return self.map(jnp.abs).times(jnp.abs(v)) if self.stored else jnp.sqrt(self.squares(v))
