"""Least squares on operators, by Fong and Saunders' LSMR."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import DTypeLike

from convexa.core.batching import by_operator
from convexa.core.control import vary_alike
from convexa.core.dense import epsilon, inner, length, noise, norm, reciprocal, unit_of
from convexa.core.loop import Log
from convexa.core.status import RUNNING
from convexa.linalg import rounds
from convexa.linalg.methods import Rotation
from convexa.linalg.rounds import Check, Limits, Outcome

_PROBES = 4


def default_tol(dtype: DTypeLike) -> float:
    """Near the rounding error: the test squares κ, so `cg`'s default would hide much of x."""
    return 1e-12 if jnp.finfo(dtype).bits == 64 else 1e-6


class Bidiagonal(NamedTuple):
    """Golub and Kahan's vectors u and v, and two running QR factorisations of their matrix."""

    x: jax.Array
    u: jax.Array
    v: jax.Array
    alpha: jax.Array
    carried: jax.Array  # What the first rotation left of alpha.
    h: jax.Array
    direction: jax.Array
    pivots: tuple[jax.Array, jax.Array]
    rotation: Rotation
    remainder: jax.Array
    status: jax.Array

    @property
    def size(self) -> jax.Array:
        """‖Aᵀr‖, which falls at every step."""
        return jnp.abs(self.remainder)


def _normalised(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    size = length(vector)
    return vector * reciprocal(size), size


class Lsmr(NamedTuple):
    """MINRES on AᵀAx = Aᵀb, without squaring the rounding errors."""

    A: Partial
    At: Partial

    def start(self, r: jax.Array) -> Bidiagonal:
        u, beta = _normalised(r)
        v, alpha = _normalised(self.At(u))
        zero, one = jnp.zeros_like(v), jnp.ones_like(alpha)
        still = Rotation(one, 0 * one)
        return Bidiagonal(
            zero, u, v, alpha, alpha, v, zero, (one, one), still, alpha * beta, jnp.int32(RUNNING)
        )

    def step(self, old: Bidiagonal) -> Bidiagonal:
        u, beta = _normalised(self.A(old.v) - old.alpha * old.u)
        v, alpha = _normalised(self.At(u) - beta * old.v)
        first, pivot = Rotation.zeroing(old.carried, beta)
        coupling = first.sin * alpha
        second, second_pivot = Rotation.zeroing(old.rotation.cos * pivot, coupling)
        overlap = old.rotation.sin * pivot / old.pivots[0] * pivot / old.pivots[1]
        direction = old.h - overlap * old.direction
        return old._replace(
            x=old.x + second.cos * old.remainder / pivot / second_pivot * direction,
            u=u,
            v=v,
            alpha=alpha,
            carried=first.cos * alpha,
            h=v - coupling / pivot * old.h,
            direction=direction,
            pivots=(pivot, second_pivot),
            rotation=second,
            remainder=-second.sin * old.remainder,
        )


class _Fit(NamedTuple):
    """min ‖b − Ax‖². Either r is small, or it is nearly orthogonal to each column."""

    products: Lsmr
    b: jax.Array
    column_norms: jax.Array

    def check(self, x: jax.Array | None) -> Check:
        r = self.b if x is None else self.b - self.products.A(x)
        slopes = self.products.At(r) * reciprocal(self.column_norms)
        size, whole = length(r), length(self.b)
        cosine = length(slopes) / len(slopes) ** 0.5 * reciprocal(size)
        error = jnp.minimum(cosine, size * reciprocal(whole))
        return Check(r, error, error, inner(r, r), cosine)

    def least_aim(self) -> float:
        """What a small singular value leaves in r shows in Aᵀr only far below the rest."""
        return epsilon(self.b)

    def rounding_error(self, x: jax.Array, check: Check) -> jax.Array:
        return check.error

    def is_malformed(self) -> jax.Array:
        return jnp.bool(False)


@functools.partial(by_operator, singly=False)
def solve(
    products: Lsmr, b: jax.Array, init: jax.Array | None, limits: Limits, log: Log
) -> tuple[Outcome, Log]:
    """The least-squares solution nearest to `init`."""
    probes = vary_alike(noise(_PROBES, jnp.zeros(b.shape, b.dtype)), products)
    column_norms = norm(jax.vmap(products.At)(probes), axis=0) * (3 / _PROBES) ** 0.5
    unit = unit_of(b)
    return rounds.solve(products, _Fit(products, b / unit, column_norms), init, limits, log, unit)
