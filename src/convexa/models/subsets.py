"""Dense work on a subset of the variables whose size is known only at run time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core.batching import take
from convexa.core.control import repeat, vary_alike, when, while_loop
from convexa.core.dense import diagonal, dot, epsilon, inverse_cholesky, reciprocal, rescale
from convexa.core.eigen import eigh
from convexa.core.inputs import NO_BUDGET, default_tol
from convexa.linalg.methods import ConjugateGradient
from convexa.linalg.rounds import Limits, rounding_cap
from convexa.linalg.system import identity, solve_plainly

LARGEST = 4096
"""The order of the largest matrix that is factored."""

_SIZES = (64, 96, 160, 256, 512, 1024, 2048)


def members(mask: jax.Array, length: int | None = None) -> tuple[jax.Array, jax.Array]:
    """The true entries' indices, padded with zeros, and their count."""
    length = len(mask) if length is None else length
    counts = jnp.cumsum(mask, dtype=jnp.int32)
    index = jnp.arange(len(mask), dtype=jnp.int32)
    places = jnp.where(mask, counts - 1, length + index)
    return jnp.zeros(length, jnp.int32).at[places].set(index, mode="drop"), counts[-1]


def is_among(count: jax.Array, size: int) -> jax.Array:
    """True for the first `count` of `size` places."""
    return jnp.arange(size, dtype=jnp.int32) < count


def sum_over(
    mask: jax.Array, block: int, term: Callable[[jax.Array, jax.Array], jax.Array], start: jax.Array
) -> jax.Array:
    """start + Σ term(indices, which of them are real), over the true entries a block at a time."""
    order, count = members(mask, -(-len(mask) // block) * block)

    def add(k: jax.Array, total: jax.Array) -> jax.Array:
        return total + term(take(order.reshape(-1, block), k), is_among(count - k * block, block))

    return repeat((count + block - 1) // block, add, vary_alike(start, mask))


def by_size[T](count: jax.Array, most: int, work: Callable[[int], T]) -> T:
    """`work(size)`, for the least size that holds `count`. Each size is compiled, up to `most`."""
    most = min(most, LARGEST)
    sizes = [size for size in _SIZES if 1.25 * size < most]
    branches = [functools.partial(work, size) for size in (*sizes, most)]
    return lax.switch(jnp.sum(count > jnp.array(sizes, jnp.int32), dtype=jnp.int32), branches)


def _padded(H: jax.Array, live: jax.Array) -> jax.Array:
    return jnp.where(live[:, None] & live[None, :], H, jnp.eye(len(H), dtype=H.dtype))


def damped_inverse(H: jax.Array, live: jax.Array) -> jax.Array:
    """The inverse of a semidefinite H's live part, shifted by its rounding error."""
    H = _padded(H, live)
    T = inverse_cholesky(H + jnp.diag(diagonal(H) * (8 + len(H) ** 0.5) * 2 * epsilon(H)))
    return jnp.where(live[:, None] & live[None, :], dot(T, T.T), 0)


def descend_face(
    inverse: jax.Array, pull: jax.Array, x: jax.Array, lower: jax.Array, upper: jax.Array
) -> jax.Array:
    """Take Newton's step, inverse·pull, and go on without each variable that meets its bound."""
    index = jnp.arange(len(x), dtype=jnp.int32)

    def advance(carry: tuple) -> tuple:
        inverse, x, move, _ = carry
        wall = jnp.where(move > 0, upper, lower)
        reach = jnp.where(move != 0, (wall - x) / move, jnp.inf)
        j = lax.argmin(reach, 0, jnp.int32)
        t, column, blocked = jnp.minimum(take(reach, j), 1), take(inverse, j), index == j
        x = jnp.where(blocked & (t < 1), wall, jnp.clip(x + t * move, lower, upper))
        share = column / take(column, j)
        move = jnp.where(blocked, 0, (1 - t) * (move - take(move, j) * share))
        inverse = jnp.where(
            blocked[:, None] | blocked[None, :], 0, inverse - jnp.outer(share, column)
        )
        return inverse, x, move, (t < 1) & (take(column, j) > 0)

    move = dot(inverse, pull)
    return while_loop(
        lambda carry: carry[-1], advance, (inverse, x, move, jnp.isfinite(jnp.sum(move)))
    )[1]


def least_norm(H: jax.Array, live: jax.Array, rhs: jax.Array) -> jax.Array:
    """H⁺·rhs on the live part of a semidefinite H, with the rank decided at a unit diagonal."""
    H, rhs = _padded(H, live), jnp.where(live, rhs, 0)
    units = jnp.sqrt(reciprocal(diagonal(H)))
    H, noise = rescale(units, H, units), 16 * epsilon(H)
    T = inverse_cholesky(H)

    def by_eigenvalues() -> jax.Array:
        values, V = eigh(H)
        return dot(
            V, jnp.where(values > noise * jnp.max(values) / 4, dot(units * rhs, V) / values, 0)
        )

    singular = ~(jnp.sum(T * T) * noise * len(H) ** 0.5 < 1)
    return units * when(singular, by_eigenvalues, dot(T, dot(units * rhs, T)))


def solve_on(
    mask: jax.Array,
    block: Callable[[jax.Array, jax.Array], jax.Array],
    times: Partial,
    rhs: jax.Array,
) -> jax.Array:
    """H⁺·rhs on the masked variables. H is known by `block(indices, live)` and by its product."""
    order, count = members(mask)

    def factored(size: int) -> jax.Array:
        chosen, live = order[:size], is_among(count, size)
        return (
            jnp.zeros_like(rhs).at[chosen].add(least_norm(block(chosen, live), live, rhs[chosen]))
        )

    def iterated() -> jax.Array:
        tol, cap = (jnp.asarray(rule(rhs.dtype), rhs.dtype) for rule in (default_tol, rounding_cap))
        method = ConjugateGradient(times, Partial(identity))
        limits = Limits(tol, cap, jnp.int32(NO_BUDGET))
        return solve_plainly(method, None, jnp.where(mask, rhs, 0), limits)

    if len(mask) <= LARGEST:
        return by_size(count, len(mask), factored)
    return lax.cond(count > LARGEST, iterated, lambda: by_size(count, len(mask), factored))
