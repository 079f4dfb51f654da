"""The one derivative rule: the implicit function theorem on a solver's optimality condition."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from convexa.core.control import vary_alike, zero_unless


def implicit_root[Root](
    condition: Callable[[Root, Any, Any], Root],
    inverse: Callable[[Root, Any, Any], Callable[[Root], Root]],
    root: Root,
    data: Any,
    context: Any,
    found: jax.Array,
    transposed_inverse: Callable[[Root, Any, Any], Callable[[Root], Root]] | None = None,
    *,
    recompute: bool = False,
) -> Root:
    """Give `root`, found without derivatives, those of the solution of `condition = 0` in `data`.

    Args:
        condition: `(root, data, context) -> residual`.
        inverse: `(root, data, context) -> solve`, where `solve` applies the inverse of the
            condition's Jacobian in the root. It is never differentiated.
        root: The solution. Finite, even where none was found.
        data: What the root depends on. Finite, even where no root was found.
        context: Whatever else the two functions need; it has no derivative.
        found: Where false, every derivative is exactly zero.
        transposed_inverse: `inverse` for the Jacobian's transpose, unless that is symmetric.
        recompute: Keep nothing for reverse mode.
    """

    @jax.custom_jvp
    def identity(root: Root, data: Any, context: Any, found: jax.Array) -> Root:
        return root

    def rule(primals: Any, tangents: Any) -> tuple[Root, Root]:
        _, data, context, found = primals
        root = attach(*primals)
        push = _jvp(lambda data: condition(root, data, context), data, tangents[1])[1]
        flat, unravel = ravel_pytree(zero_unless(found, push))

        def times(v: jax.Array) -> jax.Array:
            moved = jax.jvp(lambda root: condition(root, data, context), (root,), (unravel(v),))[1]
            return ravel_pytree(moved)[0]

        def flat_solve(inverse: Callable[..., Any]) -> Callable[..., jax.Array]:
            solve = inverse(*lax.stop_gradient((root, data, context)))
            return lambda _, v: ravel_pytree(solve(unravel(v)))[0]

        backward = None if transposed_inverse is None else flat_solve(transposed_inverse)
        shift = lax.custom_linear_solve(times, flat, flat_solve(inverse), backward, not backward)
        return root, zero_unless(found, unravel(-shift))

    identity.defjvp(rule, symbolic_zeros=True)
    attach = shield(identity, recompute)
    return attach(*vary_alike((lax.stop_gradient(root), data, lax.stop_gradient(context), found)))


def optimal_value[Root](
    lagrangian: Callable[[Root, Any, Any], jax.Array],
    value: jax.Array,
    root: Root,
    data: Any,
    context: Any,
    *,
    recompute: bool = False,
) -> jax.Array:
    """Give `value` its derivative by the envelope theorem, which needs no linear solve.

    `root` must come from `implicit_root`: higher derivatives pass through it.
    """

    @jax.custom_jvp
    def identity(value: jax.Array, root: Root, data: Any, context: Any) -> jax.Array:
        return value

    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        _, root, data, context = primals
        slope = _jvp(lambda data: lagrangian(root, data, context), data, tangents[2])[1]
        return attach(*primals), slope

    identity.defjvp(rule, symbolic_zeros=True)
    attach = shield(identity, recompute)
    return attach(lax.stop_gradient(value), root, data, lax.stop_gradient(context))


@jax.custom_jvp
def finite_part(array: jax.Array) -> jax.Array:
    """Zero for NaN and infinity. Tangents pass as they are, which saves reading the array again."""
    return jnp.where(jnp.isfinite(array), array, 0)


finite_part.defjvp(lambda primals, tangents: (finite_part(*primals), tangents[0]))


def finite_leaves[Root](tree: Root) -> Root:
    """`finite_part` of each leaf that is not an index."""
    return jax.tree.map(
        lambda leaf: finite_part(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf, tree
    )


def derivative_where[Root](live: jax.Array, tree: Root) -> Root:
    """The same values, with zero derivative unless `live`, even if NaN flows back to them.

    Under `vmap` they take on `live`'s batch axis, so keep shared matrices out of it.
    """
    return jax.tree.map(lambda leaf: jnp.where(live, leaf, lax.stop_gradient(leaf)), tree)


def guard_failures[Root](function: Callable[[Any], tuple[Root, jax.Array]], data: Any) -> Root:
    """`function(data)` gives a result and whether it is sound. If not, derivatives are zero.

    For a user's function, which would turn a zero cotangent into NaN. Only the leaves that are
    being differentiated are masked, so under `vmap` the other shared ones stay shared.
    """

    def result(data: Any) -> Root:
        value, sound = function(data)
        return jax.tree.map(lambda leaf: jnp.where(sound, leaf, leaf), value)  # Batched as `sound`.

    def rule(primals: Any, tangents: Any) -> tuple[Root, Root]:
        sound = function(lax.stop_gradient(primals[0]))[1]
        return _jvp(result, primals[0], tangents[0], functools.partial(derivative_where, sound))

    guarded = jax.custom_jvp(result)
    guarded.defjvp(rule, symbolic_zeros=True)
    return guarded(vary_alike(data))


def guarded[Root](function: Callable[[Any, Any, Any], Root]) -> Callable[[Any, Any, Any], Root]:
    """`guard_failures` for a function of (root, data, context), where the context has `found`."""
    return lambda *args: guard_failures(lambda args: (function(*args), args[2].found), args)


def shield(rule: Callable[..., Any], recompute: bool = False) -> Callable[..., Any]:
    """Guard a `custom_jvp` that returns its first argument.

    Under `vmap`, JAX needs the result to be batched if its tangent is.
    """
    rule = jax.checkpoint(rule) if recompute else rule

    def call(value: Any, *rest: Any) -> Any:
        # XLA drops a choice between equals, and with it the test.
        tests = [jnp.ravel(leaf)[:1].astype(bool) for leaf in jax.tree.leaves(rest)]
        test = jnp.any(jnp.concatenate(tests))
        return rule(jax.tree.map(lambda leaf: jnp.where(test, leaf, leaf), value), *rest)

    return call


def _jvp[Root](
    function: Callable[[Any], Root], data: Any, tangent: Any, gate: Any = lambda leaves: leaves
) -> tuple[Root, Root]:
    """`jax.jvp` that spends nothing on the leaves that do not move. The others pass `gate`."""
    leaves, tree = jax.tree.flatten(data)
    moves = {i: t for i, t in enumerate(jax.tree.leaves(tangent)) if type(t) is not SymbolicZero}

    def of_moving(moving: dict[int, jax.Array]) -> Root:
        moving = gate(moving)
        return function(
            jax.tree.unflatten(tree, [moving.get(i, old) for i, old in enumerate(leaves)])
        )

    return jax.jvp(of_moving, ({i: leaves[i] for i in moves},), (moves,))
