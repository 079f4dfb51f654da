"""Give a value that was found without derivatives those of a formula that agrees with it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from convexa.core.control import vary_alike
from convexa.core.implicit import shield


@jax.custom_jvp
def _sloped(value: jax.Array, twin: jax.Array) -> jax.Array:
    return value


_attach = shield(_sloped)
_sloped.defjvp(lambda primals, tangents: (_attach(*primals), tangents[1]))


def with_slope(value: jax.Array, twin: jax.Array) -> jax.Array:
    """`value`, with every derivative of `twin`, which is computed only as far as they need."""
    return _attach(lax.stop_gradient(value), twin)


def with_rules(
    value: jax.Array,
    first_order: Callable[[Any, Any], jax.Array],
    twin: Callable[[Any, Any], jax.Array],
    data: Any,
    context: Any,
) -> jax.Array:
    """`value`, with a fast first derivative in `data`, and higher ones from a slow twin.

    Args:
        value: The result.
        first_order: `(tangent, context) -> tangent of value`. It is never differentiated.
        twin: `(data, context) -> value`, differentiable to every order. Only higher orders run it.
        data: What the value depends on.
        context: Whatever else the two need; it has no derivative.
    """

    @jax.custom_jvp
    def identity(value: jax.Array, data: Any, context: Any) -> jax.Array:
        return value

    @identity.defjvp
    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        value, data, context = primals
        context = lax.stop_gradient(context)
        moves, unravel = ravel_pytree(tangents[1])
        count = len(moves)

        def fast(u: jax.Array) -> jax.Array:
            return first_order(unravel(u), context).ravel()

        # A linear solve is the one linear map whose value and derivative can be stated apart. This
        # one is u = moves, w − J·u = 0.
        def times(z: jax.Array) -> jax.Array:
            slow = jax.jvp(lambda data: twin(data, context), (data,), (unravel(z[:count]),))[1]
            return jnp.concatenate([z[:count], z[count:] - slow.ravel()])

        def solve(_: Any, z: jax.Array) -> jax.Array:
            return jnp.concatenate([z[:count], z[count:] + fast(z[:count])])

        def solve_transposed(_: Any, z: jax.Array) -> jax.Array:
            (pulled,) = jax.linear_transpose(fast, z[:count])(z[count:])
            return jnp.concatenate([z[:count] + pulled, z[count:]])

        rhs = jnp.pad(moves, (0, value.size))
        moved = lax.custom_linear_solve(times, rhs, solve, solve_transposed)[count:]
        return attach(*primals), moved.reshape(value.shape)

    attach = shield(identity)
    return attach(*vary_alike((lax.stop_gradient(value), data, lax.stop_gradient(context))))
