"""The ends of a spectrum, from a few Lanczos steps."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core.control import vary_alike
from convexa.core.dense import epsilon, inner, noise, reciprocal, scaled
from convexa.core.eigen import eigh

_STEPS = 40


def extremes(A: Partial, M: Partial, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Estimates, from the inside, of the least and greatest eigenvalues of MA."""

    def normalised(v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        z = M(v)
        size = jnp.sqrt(jnp.abs(inner(v, z)))
        return scaled(reciprocal(size), v), scaled(reciprocal(size), z), size

    def step(state: tuple[jax.Array, ...], _: None) -> tuple[tuple[jax.Array, ...], jax.Array]:
        before, v, z, coupling = state
        Az = A(z) - scaled(coupling, before)
        diagonal = inner(z, Az)
        state = (v, *normalised(Az - scaled(diagonal, v)))
        return state, jnp.stack([diagonal, state[-1]])

    v, z, size = normalised(noise(1, like)[0])
    start: tuple[jax.Array, ...] = vary_alike((jnp.zeros_like(v), v, z, jnp.zeros_like(size)), A, M)
    diagonal, coupling = lax.scan(step, start, length=min(_STEPS, len(like)))[1].T
    # Once the Krylov space is exhausted the steps mean nothing, so repeat a harmless value.
    broken = coupling <= 16 * epsilon(like) * jnp.abs(diagonal)
    live = jnp.cumsum(broken[:-1].astype(jnp.int32)) == 0
    diagonal = diagonal.at[1:].set(jnp.where(live, diagonal[1:], diagonal[0]))
    matrix = jnp.diag(diagonal) + jnp.diag(jnp.where(live, coupling[:-1], 0), -1)
    eigenvalues, _ = eigh(matrix)
    return jnp.min(eigenvalues), jnp.max(eigenvalues)
