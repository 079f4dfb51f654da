"""The ends of a spectrum, from a few Lanczos steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core.control import vary_alike
from convexa.core.dense import dot, epsilon, inner, noise, reciprocal, scaled
from convexa.core.eigen import eigh

_STEPS = 40


def extremes(
    A: Partial, M: Partial, like: jax.Array, steps: int = _STEPS
) -> tuple[jax.Array, jax.Array]:
    """Estimates, from the inside, of the least and greatest eigenvalues of MA."""
    eigenvalues, _ = eigh(_lanczos(A, M, noise(1, like)[0], steps)[0])
    return jnp.min(eigenvalues), jnp.max(eigenvalues)


def lowest_direction(A: Callable[[jax.Array], jax.Array], start: jax.Array) -> jax.Array:
    """About the eigenvector of A's least eigenvalue."""
    matrix, basis = _lanczos(Partial(A), Partial(lambda v: v), start, _STEPS // 2)
    eigenvalues, vectors = eigh(matrix)
    return dot(vectors[:, jnp.argmin(eigenvalues)], basis)


def _lanczos(A: Partial, M: Partial, start: jax.Array, steps: int) -> tuple[jax.Array, jax.Array]:
    """The lower triangle of MA in a Krylov basis, and that basis."""

    def normalised(v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        z = M(v)
        size = jnp.sqrt(jnp.abs(inner(v, z)))
        return scaled(reciprocal(size), v), scaled(reciprocal(size), z), size

    def step(state: tuple[jax.Array, ...], _: None) -> tuple[tuple[jax.Array, ...], Any]:
        before, v, z, coupling = state
        Az = A(z) - scaled(coupling, before)
        diagonal = inner(z, Az)
        state = (v, *normalised(Az - scaled(diagonal, v)))
        return state, (diagonal, state[-1], z)

    v, z, size = normalised(start)
    first: tuple[jax.Array, ...] = vary_alike((jnp.zeros_like(v), v, z, jnp.zeros_like(size)), A, M)
    diagonal, coupling, basis = lax.scan(step, first, length=min(steps, len(start)))[1]
    # Once the Krylov space is exhausted the steps mean nothing, so repeat a harmless value.
    broken = coupling <= 16 * epsilon(start) * jnp.abs(diagonal)
    live = jnp.cumsum(broken[:-1].astype(jnp.int32)) == 0
    diagonal = diagonal.at[1:].set(jnp.where(live, diagonal[1:], diagonal[0]))
    return jnp.diag(diagonal) + jnp.diag(jnp.where(live, coupling[:-1], 0), -1), basis
