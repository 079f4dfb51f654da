"""Several right-hand sides as one problem."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from convexa.core.solution import History, Solution
from convexa.core.status import has_answer


def each_column[S: Solution](
    solve: Callable[[jax.Array, Any], S], b: jax.Array, init: jax.Array | None
) -> S:
    """`solve(b, init)` for a vector. For a matrix, values add up and the worst column decides."""
    if b.ndim == 1:
        return solve(b, init)
    each = jax.vmap(solve, 1, -1)(b, init)
    status, iterations = jnp.max(each.status), jnp.max(each.iterations)
    found = has_answer(status)
    return dataclasses.replace(
        each,
        x=jnp.where(found, each.x, jnp.nan),
        value=jnp.where(found, jnp.sum(each.value), jnp.nan),
        status=status,
        iterations=iterations,
        residual=jnp.max(each.residual),
        history=each.history and _merge(each.history, each),
    )


def _merge(history: History, each: Solution) -> History:
    """Columns that finish early stand still."""
    steps = jnp.arange(len(history.value), dtype=jnp.int32)
    going = steps[:, None] < each.iterations[None, :]
    anyone = jnp.any(going, axis=1, keepdims=True)

    def held(record: jax.Array, final: jax.Array) -> jax.Array:
        middle = range(1, final.ndim)
        filled = jnp.where(
            jnp.expand_dims(going, middle), record, jax.lax.stop_gradient(final)[None]
        )
        return jnp.where(jnp.expand_dims(anyone, middle), filled, jnp.nan)

    return History(
        held(history.value, each.value).sum(axis=1),
        held(history.residual, each.residual).max(axis=1),
        None if history.x is None else held(history.x, each.last),
    )
