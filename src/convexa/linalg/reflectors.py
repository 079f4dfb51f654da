"""Householder reflectors, and the QR factorisation that is a product of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from convexa.core import devices, inputs
from convexa.core.control import repeat, vary_alike
from convexa.core.dense import diagonal, dot, epsilon, norm
from convexa.core.implicit import derivative_where, shield
from convexa.core.inputs import Array

_MODES = ("reduced", "complete", "r")


class Reflector(NamedTuple):
    """H = I − 2vvᵀ, for a `v` of length one or zero. `alpha` is what H leaves at entry k."""

    v: jax.Array
    alpha: jax.Array

    def __matmul__(self, x: Array) -> jax.Array:
        """Reflect a vector, or each column of a matrix, without forming H."""
        arrays, dtype = inputs.promote({"x": x, "v": self.v}, ("x",))
        x, v = arrays["x"], arrays["v"]
        inputs.require_shape("x", x, (len(v), *x.shape[1:2]), "to match the reflector")
        return (x - 2 * jnp.tensordot(v, dot(v, x), 0, precision="highest")).astype(dtype)

    def todense(self) -> jax.Array:
        """H itself."""
        inputs.refuse_past_dense_limit("this reflector", (len(self.v),) * 2)
        return self @ jnp.eye(len(self.v), dtype=self.v.dtype)


def householder(a: Array, k: Any = 0) -> Reflector:
    """The reflector that keeps a[:k], turns a[k] into α = −sign(a[k])‖a[k:]‖, and zeroes the rest.

    sign(0) is 1. If a[k+1:] is zero already, H = I and α = a[k]. `k` may be traced.

    Example:
        >>> print(cx.householder([3, 4]).alpha)
        -5.0
    """
    arrays, dtype = inputs.promote({"a": a}, ("a",))
    n = inputs.vector_length("a", arrays["a"])
    if jnp.ndim(k) or not jnp.issubdtype(jnp.result_type(k), jnp.integer):
        raise TypeError(f"k must be one integer, but is {k!r}")
    if not isinstance(k, jax.core.Tracer) and not 0 <= k < n:
        raise ValueError(f"k must be an index of a, from 0 to {n - 1}, but is {k}")
    return Reflector(*(part.astype(dtype) for part in _reflector(arrays["a"], k)))


@devices.solver()
def _reflector(a: jax.Array, k: jax.Array) -> Reflector:
    a = derivative_where(jnp.all(jnp.isfinite(a)), a)
    index = jnp.arange(len(a), dtype=jnp.result_type(k))
    idle = jnp.all((a == 0) | (index <= k))
    part = jnp.where(idle, 1, jnp.where(index >= k, a, 0))  # Ones keep the derivative finite.
    alpha = jnp.where(a[k] >= 0, -1, 1) * norm(part)
    v = jnp.where(index == k, part - alpha, part)
    return Reflector(jnp.where(idle, 0, v / norm(v)), jnp.where(idle, a[k], alpha))


def qr(A: Array, *, mode: str = "reduced", pivoting: bool = False) -> Any:
    """A = QR by Householder reflectors, or A[:, order] = QR with pivoting.

    Args:
        A: An m × n matrix of any shape and rank.
        mode: With k = min(m, n): `"reduced"` gives an m × k Q, `"complete"` an m × m Q and an m × n
            R, and `"r"` no Q.
        pivoting: Take the largest remaining column at each step, so that |R[i, i]| falls.

    Returns:
        `(Q, R)`, or `R` alone; with pivoting, `(Q, R, order)` or `(R, order)`. Where a column
        depends on those before it, Q's column is arbitrary, and turns only to stay orthogonal.

    Example:
        >>> print(cx.qr([[3], [4]], mode="r"))
        [[-5.]]
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, but is {mode!r}")
    arrays, dtype = inputs.promote({"A": A}, ("A",))
    inputs.require_matrix("A", arrays["A"].shape)
    if mode == "complete":
        inputs.refuse_past_dense_limit("a complete Q", (len(arrays["A"]),) * 2)
    Q, R, order = _differentiable(arrays["A"], mode, bool(pivoting))
    factors = [part.astype(dtype) for part in (Q, R) if part is not None]
    return (*factors, order) if pivoting else factors[0] if Q is None else tuple(factors)


def triangle(A: jax.Array) -> jax.Array:
    """R alone. On a mesh each device first reduces its own rows to a triangle."""
    (m, n), parts = A.shape, devices.shards(A)
    if parts > 1 and m % parts == 0 and m > parts * n:
        A = jnp.linalg.qr(A.reshape(parts, -1, n), mode="r").reshape(-1, n)
    return jnp.linalg.qr(A, mode="r")


def factor(A: jax.Array, complete: bool, pivoting: bool) -> tuple[jax.Array, ...]:
    """Q, R and the columns' order, with no derivative."""

    def plain(A: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(lax.linalg.qr(A, full_matrices=complete))

    def in_library(A: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(lax.linalg.qr(A, full_matrices=complete, pivoting=True))

    def portable(A: jax.Array) -> tuple[jax.Array, ...]:
        order = vary_alike(pivot_order(A), A)
        return *plain(A[:, order]), order

    if not (pivoting and A.size):
        return *plain(A), jnp.arange(A.shape[1], dtype=jnp.int32)
    return lax.platform_dependent(A, cpu=in_library, default=portable)


def pivot_order(A: jax.Array) -> jax.Array:
    """The order that pivoting takes the columns in. JAX's own pivoting lowers only for a CPU."""

    def step(k: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rest, turn = state
        column = jnp.argmax(jnp.where(turn < k, -1, norm(rest, axis=0)))
        v = _reflector(rest[:, column], k).v
        rest -= 2 * jnp.outer(v, dot(v, rest))
        return rest.at[k].set(0), turn.at[column].set(k)

    never = jnp.full(A.shape[1], A.shape[1], jnp.int32)
    return jnp.argsort(repeat(min(A.shape), step, (A, never))[1]).astype(jnp.int32)


@devices.solver("mode", "pivoting")
def _differentiable(A: jax.Array, mode: str, pivoting: bool) -> tuple[Any, jax.Array, jax.Array]:
    Q, R, order = factor(lax.stop_gradient(A), mode == "complete", pivoting)
    if A.size:
        A = derivative_where(jnp.all(jnp.isfinite(A)), A)
        Q, R = _attach(Q, R, A[:, order] if pivoting else A)
    return None if mode == "r" else Q, R, order


@jax.custom_jvp
def _factors_of(Q: jax.Array, R: jax.Array, A: jax.Array) -> tuple[jax.Array, jax.Array]:
    return Q, R


_attach = shield(_factors_of)


@_factors_of.defjvp
def _factors_tangent(primals: Any, tangents: Any) -> Any:
    """From dA = dQ·R + Q·dR, where QᵀdQ is skew and dR is upper triangular."""
    A, dA = primals[2], tangents[2]
    whole_Q, whole_R = _attach(*primals)
    k = min(A.shape)
    Q, R = whole_Q[:, :k], whole_R[:k]
    fixed = lax.stop_gradient(R[:, :k])
    live = jnp.abs(diagonal(fixed)) > 8 * epsilon(R) * len(A) ** 0.5 * norm(fixed, axis=0)
    pivots = jnp.where(live[None, :], R[:, :k], jnp.eye(k, dtype=R.dtype))
    B = solve_triangular(pivots, jnp.where(live[None, :], dA[:, :k], 0).T, trans="T").T
    C = dot(Q.T, B)
    skew = jnp.tril(C, -1) - jnp.tril(C, -1).T
    dQ = B + dot(Q, skew - C)
    dR = jnp.triu(dot(Q.T, dA) - dot(skew, R))
    if len(whole_R) > k:
        dQ = jnp.hstack([dQ, _complement_tangent(Q, dQ, lax.stop_gradient(A))])
        dR = jnp.pad(dR, ((0, len(A) - k), (0, 0)))
    return (whole_Q, whole_R), (dQ, dR)


def _complement_tangent(Q: jax.Array, dQ: jax.Array, A: jax.Array) -> jax.Array:
    """The reflectors span V = I[:, :k] − Q, so the rest is I[:, k:] + V·Z, orthogonal to Q."""
    k = Q.shape[1]
    skipped = jnp.linalg.qr(A, mode="raw")[1] == 0
    Q, dQ = (jnp.where(skipped[None, :], -part, part) for part in (Q, dQ))  # As reflected nearby.
    V = jnp.eye(len(Q), k, dtype=Q.dtype) - Q
    Z = jnp.linalg.solve(V[:k].T, Q[k:].T)
    dZ = jnp.linalg.solve(V[:k].T, dQ[k:].T + dot(dQ[:k].T, Z))
    return dot(V, dZ) - dot(dQ, Z)
