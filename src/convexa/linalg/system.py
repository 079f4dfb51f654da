"""A Hermitian system: its test of optimality, and its differentiable solution."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core.batching import by_operator, where_needed
from convexa.core.closure import is_hoisted
from convexa.core.control import vary_alike
from convexa.core.dense import dot, epsilon, inner, length, noise, reciprocal, scaled, unit_of
from convexa.core.implicit import finite_part, implicit_root
from convexa.core.loop import Log, Recording
from convexa.core.operators import transposed
from convexa.core.solution import Solution
from convexa.core.status import Status, has_answer
from convexa.linalg import rounds
from convexa.linalg.methods import ConjugateGradient, Minres
from convexa.linalg.rounds import Check, Limits, Outcome, rounding_cap

_ENERGY_MARGIN = 16


class Hermitian(NamedTuple):
    """Ax = b. Rows times `units`, where the diagonal is known, are equilibrated."""

    A: Partial
    b: jax.Array
    units: jax.Array | None
    definite: jax.Array

    def _even(self, rows: jax.Array) -> jax.Array:
        return rows if self.units is None else scaled(self.units, rows)

    def check(self, x: jax.Array | None) -> Check:
        if x is None:
            size = length(self.b)
            return Check(
                self.b, jnp.sign(size), jnp.sign(size), jnp.zeros_like(size), jnp.sign(size)
            )
        r = self.b - self.A(x)
        relative = length(r) * reciprocal(length(self.b))
        error = jnp.maximum(relative, self._even_error(r))
        return Check(r, error, relative, -inner(x, self.b + r) / 2, error)

    def least_aim(self) -> float:
        """The residual may be all rounding error, which is not worth solving for."""
        return 1 / 16

    def _even_error(self, r: jax.Array) -> jax.Array:
        """The relative residual that no scaling of the rows and columns changes."""
        return length(self._even(r)) * reciprocal(length(self._even(self.b)))

    def rounding_error(self, x: jax.Array, check: Check) -> jax.Array:
        # Along a null vector, xᴴAx is itself rounding error.
        even_x = x if self.units is None else scaled(1 / self.units, x)
        doubt = length(even_x) * length(self._even(check.residual))
        error = self._even_error(check.residual)
        # If A is indefinite, xᴴAx may be small by chance, so it counts only against a large error.
        excused = ~self.definite & (error < rounding_cap(error.dtype) / 10)
        return jnp.where(
            excused | (2 * jnp.abs(check.value) >= _ENERGY_MARGIN * doubt), error, jnp.inf
        )

    def is_malformed(self) -> jax.Array:
        probes = vary_alike(noise(2, self.b), self)
        (u, v), (Au, Av) = probes, jax.vmap(self.A)(probes)
        asymmetry = jnp.abs(dot(u, Av) - dot(jnp.conj(Au), v))
        return asymmetry > epsilon(u) ** 0.5 * (length(Au) + length(Av))


def identity(r: jax.Array) -> jax.Array:
    """The preconditioner that does nothing."""
    return r


def solve_system(
    make_method: Callable[..., rounds.Method],
    A: Partial,
    M: Partial,
    diagonal: jax.Array | None,
    b: jax.Array,
    init: jax.Array | None,
    limits: Limits,
    recording: Recording,
) -> Solution:
    """Solve without derivatives, then attach those of the solution."""
    A, M, diagonal, b, init, limits = vary_alike((A, M, diagonal, b, init, limits))
    fixed_A, M, diagonal, fixed_b, init, limits = lax.stop_gradient(
        (A, M, diagonal, b, init, limits)
    )
    method = lax.stop_gradient(make_method(fixed_A, M))
    definite = not isinstance(method, Minres)
    diagonal = diagonal if definite else None
    log = recording.log(b)
    outcome, log = _run(method, diagonal, fixed_b, init, limits, log)
    log.close(outcome.residual)

    found = has_answer(outcome.status)
    inverse = functools.partial(_inverse, ConjugateGradient if definite else Minres)
    x = implicit_root(
        lambda x, data, _: data[0](x) - data[1],
        functools.partial(inverse, False),
        jnp.where(found, outcome.x, 0),
        (guarded(A, b), b),
        (M, diagonal, limits.for_derivative()),
        found,
        functools.partial(inverse, True),
    )
    value = -inner(finite_part(b), x) / 2
    value = outcome.value + finite_part(value - lax.stop_gradient(value))
    return report(
        Solution, jnp.where(found, x, jnp.nan), jnp.where(found, value, jnp.nan), outcome, log
    )


def report(kind: type, x: Any, value: jax.Array, outcome: Outcome, log: Log, **more: Any) -> Any:
    """The `Solution` of a Krylov method."""
    iterations = jnp.where(outcome.status == Status.INVALID_INPUT.value, 0, log.iterations)
    figures = (outcome.status, iterations, outcome.residual, outcome.x)
    return kind(x, value, None, *figures, history=log.history, **more)


def guarded(A: Partial, like: Any) -> Partial:
    """A function that gives NaN would send it back to its arrays, even from a zero cotangent.

    So where it fails, they are replaced by ones. An array larger than a vector may be shared by a
    whole batch, and is replaced only if it is at fault itself.
    """
    if not is_hoisted(A):
        return A
    works = jnp.all(jnp.isfinite(lax.stop_gradient(A)(jnp.ones(like.shape, like.dtype))))

    def guard(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return jnp.where(works if leaf.size <= like.size else ~jnp.any(jnp.isnan(leaf)), leaf, 1)

    return jax.tree.map(guard, A)


def positive(sizes: jax.Array) -> jax.Array:
    """Sizes, with the greatest in place of any that is zero."""
    return jnp.where(sizes == 0, jnp.where(jnp.max(sizes) > 0, jnp.max(sizes), 1), sizes)


def _run(
    method: Any,
    diagonal: jax.Array | None,
    b: jax.Array,
    init: jax.Array | None,
    limits: Limits,
    log: Log,
    adjoint: bool = False,
) -> tuple[Outcome, Log]:
    """Solve with A, or with Aᴴ: the steps use A's own fast product, and the adjoint judges them."""
    sizes = None if diagonal is None else positive(jnp.abs(diagonal).astype(limits.tol.dtype))
    attempt = by_operator(functools.partial(_attempt, adjoint), singly=False)
    if sizes is None or not isinstance(method, ConjugateGradient) or method.M.func is not identity:
        return attempt(method, sizes, b, init, limits, log)

    # Plain CG can fail for no reason but the units of the unknowns. Jacobi's M takes those away.
    uneven = jnp.min(sizes) < epsilon(sizes) ** 0.5 * jnp.max(sizes)
    strict = limits._replace(cap=jnp.where(uneven, limits.tol, limits.cap))
    outcome, log = attempt(method, sizes, b, init, strict, log)
    again = (method._replace(M=Partial(scaled, 1 / sizes)), sizes, b, init, limits, log)
    failed = ~has_answer(outcome.status) & (outcome.status != Status.INVALID_INPUT.value)
    return where_needed(uneven & failed, lambda args: attempt(*args), again, (outcome, log))


def _attempt(
    adjoint: bool,
    method: Any,
    sizes: jax.Array | None,
    b: jax.Array,
    init: jax.Array | None,
    limits: Limits,
    log: Log,
) -> tuple[Outcome, Log]:
    A, unit = Partial(_adjoint, method.A) if adjoint else method.A, unit_of(b)
    units = None if sizes is None else lax.rsqrt(sizes)
    system = Hermitian(A, scaled(1 / unit, b), units, jnp.bool(not isinstance(method, Minres)))
    return rounds.solve(method, system, init, limits, log, unit)


def _adjoint(A: Partial, y: jax.Array) -> jax.Array:
    return jnp.conj(transposed(A, jnp.conj(y), len(y)))


def _inverse(
    method: type, transpose: bool, _: jax.Array, data: Any, context: Any
) -> Callable[[jax.Array], jax.Array]:
    """A⁻¹, or A⁻ᵀ, by one more solve with the same preconditioner."""
    A, (M, diagonal, limits) = data[0], context
    flip = jnp.conj if transpose else identity
    return lambda v: flip(solve_plainly(method(A, M), diagonal, flip(v), limits, transpose))


def solve_plainly(
    method: Any, diagonal: jax.Array | None, b: jax.Array, limits: Limits, adjoint: bool = False
) -> jax.Array:
    """x, or NaN, with no derivative."""
    outcome, _ = _run(method, diagonal, b, None, limits, Log.silent(), adjoint)
    return jnp.where(outcome.status == Status.SOLVED.value, outcome.x, jnp.nan)
