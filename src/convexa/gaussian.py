"""The Kullback–Leibler divergence between two Gaussians."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from convexa.core import inputs
from convexa.core.batching import where_needed
from convexa.core.dense import (
    diagonal,
    dot,
    epsilon,
    inverse_cholesky,
    largest,
    reciprocal,
    rescale,
)
from convexa.core.eigen import eigh
from convexa.core.formula import formula, square
from convexa.core.implicit import derivative_where, finite_part, optimal_value
from convexa.core.inputs import Array
from convexa.core.slopes import with_slope
from convexa.linalg.definite import invert_definite, is_invertible


@formula(static=("cholesky",))
def gaussian_kl(
    mean1: Array, cov1: Array, mean2: Array, cov2: Array, *, cholesky: bool = False
) -> jax.Array:
    """KL(N(mean1, cov1) ‖ N(mean2, cov2)), to full relative accuracy even when it is tiny.

        ½[ln(det Σ₂/det Σ₁) − n + tr(Σ₂⁻¹Σ₁) + (m₂ − m₁)ᵀΣ₂⁻¹(m₂ − m₁)]

    Args:
        mean1: A vector, or one number for every entry.
        cov1: A matrix, a vector of variances, or one variance.
        mean2: Like `mean1`.
        cov2: Like `cov1`.
        cholesky: The covariances are given as lower Cholesky factors, or standard deviations.

    Returns:
        A number that is never negative. It is +∞ if the two have different supports, and NaN if a
        covariance has a negative eigenvalue, or if two Cholesky factors are both singular. Neither
        has a derivative.

    Example:
        >>> print(cx.gaussian_kl([1, 0], [[1, 0], [0, 1]], 0, 1))
        0.5
    """
    given = {"mean1": mean1, "cov1": cov1, "mean2": mean2, "cov2": cov2}
    n = next((len(part) for part in given.values() if part.ndim), 1)
    for name, part in given.items():
        rank = min(part.ndim, 2 if name.startswith("cov") else 1)
        inputs.require_shape(name, part, (n,) * rank, f"to match the dimension, {n}")
    shift = jnp.broadcast_to(mean1 - mean2, (n,))
    cov1, cov2 = (part if part.ndim else jnp.full(n, part) for part in (cov1, cov2))
    if cov1.ndim == cov2.ndim == 1:
        return _of_diagonals(shift, cov1, cov2, cholesky)
    first, second = (part if part.ndim == 2 else jnp.diag(part) for part in (cov1, cov2))
    if cholesky:
        return _of_factors(shift, jnp.tril(first), jnp.tril(second))
    return _of_matrices(shift, square("cov1", first), square("cov2", second))


def _above_log(excess: jax.Array, log: jax.Array) -> jax.Array:
    """u − ln(1 + u), given both. Near zero they cancel, so there it is a series in u/(2 + u)."""
    small = jnp.abs(excess) < 0.25
    u = jnp.where(small, excess, 0)
    z = u / (2 + u)
    tail = jnp.zeros_like(z)
    for power in range(21 if z.dtype == np.float64 else 9, 1, -2):
        tail = z * z * (1 / power + tail)
    return jnp.where(small, z * (u - 2 * tail), excess - log)


def _log_ratio(first: jax.Array, second: jax.Array) -> jax.Array:
    """The difference of the logarithms cannot overflow; the ratio's logarithm is more exact."""
    difference = jnp.log(first) - jnp.log(second)
    return with_slope(
        jnp.where(jnp.abs(difference) < 50, jnp.log(first / second), difference), difference
    )


def _of_scales(first: jax.Array, second: jax.Array) -> jax.Array:
    """Twice the divergence of centred normals with these positive standard deviations."""
    excess = (first - second) / second
    return 2 * _above_log(excess, _log_ratio(first, second)) + excess**2


def _of_diagonals(shift: jax.Array, first: jax.Array, second: jax.Array, roots: bool) -> jax.Array:
    first, second = (jnp.abs(part) if roots else part for part in (first, second))
    sound = jnp.all((first >= 0) & (second >= 0) & jnp.isfinite(first + second + shift))
    regular = (first > 0) & (second > 0)
    finite = sound & jnp.all(regular | ((first == second) & (shift == 0)))
    shift = jnp.where(finite & regular, shift, 0)
    first, second = (jnp.where(finite & regular, part, 1) for part in (first, second))
    if roots:
        terms = _of_scales(first, second) + (shift / second) ** 2
    else:
        terms = _above_log((first - second) / second, _log_ratio(first, second)) + shift**2 / second
    return jnp.where(finite, jnp.sum(terms) / 2, jnp.where(sound, jnp.inf, jnp.nan))


def _of_factors(shift: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """A sum of squares of L₂⁻¹(L₁ − L₂), and of terms like those of diagonal covariances."""
    singular = [jnp.any(diagonal(part) == 0) for part in (first, second)]
    sound, placed = jnp.isfinite(largest(first) + largest(second)), jnp.all(jnp.isfinite(shift))
    regular = sound & ~singular[0] & ~singular[1]
    otherwise = jnp.where(sound & placed & (singular[0] != singular[1]), jnp.inf, jnp.nan)
    first, second = (
        jnp.where(
            regular, part * jnp.sign(diagonal(part))[None, :], jnp.eye(len(part), dtype=part.dtype)
        )
        for part in derivative_where(regular, (first, second))
    )
    whiten = functools.partial(jax.scipy.linalg.solve_triangular, second, lower=True)
    squares = jnp.sum(jnp.tril(whiten(first - second), -1) ** 2) + jnp.sum(
        whiten(finite_part(shift)) ** 2
    )
    value = (squares + jnp.sum(_of_scales(diagonal(first), diagonal(second)))) / 2
    return jnp.where(regular & placed, value, otherwise)


class _Pair(NamedTuple):
    """What two covariances give. `spread` is twice the divergence at equal means."""

    spread: jax.Array
    regular: jax.Array
    close: jax.Array
    roots: tuple[jax.Array, jax.Array]  # Their inverse Cholesky factors.


def _of_matrices(shift: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    fixed_shift, *fixed = lax.stop_gradient((shift, first, second))
    pair = _measure(*fixed)
    singular = ~pair.regular
    spread, regular, close, (T1, T2) = where_needed(
        singular, lambda it: _degenerate(*it), fixed, pair
    )
    whitened = dot(fixed_shift, T2)
    value = jnp.where(regular, spread + jnp.sum(whitened**2), spread) / 2
    outside = where_needed(
        singular, _leaves_support, (fixed[1], T2, whitened), jnp.zeros_like(value, bool)
    )
    value = jnp.where(regular & outside, jnp.inf, value)

    data = shift, first, second = (finite_part(shift), *derivative_where(regular, (first, second)))
    inverse1, inverse2 = invert_definite(first, T1, regular), invert_definite(second, T2, regular)
    gap = inverse2 - inverse1
    # That difference cancels when the two are close. A product with Σ₁ − Σ₂ does not.
    change = dot(inverse2, jnp.where(regular, first - second, 0))
    exact = where_needed(
        close, lambda it: dot(*it), *lax.stop_gradient(((change, inverse1), gap)), together=True
    )
    slopes = (dot(inverse2, shift), with_slope(exact, gap), dot(change, inverse2))
    moved = optimal_value(_linearised, value, slopes, data, None)
    placed = jnp.all(jnp.isfinite(fixed_shift))
    return jnp.where(placed, jnp.where(jnp.isfinite(value), moved, value), jnp.nan)


def _linearised(slopes: Any, data: Any, _: None) -> jax.Array:
    """A function that is linear in the data, with the divergence's gradient."""
    (pull, by_first, by_second), (shift, first, second) = slopes, data
    return (
        dot(pull, shift - dot(second, pull) / 2)
        + jnp.sum(by_first * first - by_second * second) / 2
    )


def _measure(first: jax.Array, second: jax.Array) -> _Pair:
    T1, T2 = inverse_cholesky(first), inverse_cholesky(second)
    logs = jnp.log(diagonal(T1) / diagonal(T2))
    spread = jnp.sum(dot(T2, T2.T) * (first - second)) + 2 * jnp.sum(logs)
    regular = is_invertible(first, T1) & is_invertible(second, T2)
    cancels = regular & (spread < len(first) * epsilon(first) ** (1 / 3))
    spread = where_needed(cancels, _close_spread, (first - second, T2), spread, together=True)
    return _Pair(spread, regular, cancels, (T1, T2))


def _close_spread(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
    """tr E − ln det(I + E) for E = T₂ᵀ(Σ₁ − Σ₂)T₂, as terms ≥ 0 from the factor of I + E."""
    difference, T = operands
    E = dot(T.T, dot(difference, T))
    factor = jnp.linalg.cholesky(jnp.eye(len(E), dtype=E.dtype) + E)
    squares = jnp.sum(jnp.tril(factor, -1) ** 2, axis=1)
    excess = diagonal(E) - squares
    return jnp.sum(squares + _above_log(excess, jnp.log1p(excess)))


def _degenerate(first: jax.Array, second: jax.Array) -> _Pair:
    """Where both covariances vanish, give both unit variance. If one is still singular, +∞."""
    units = jnp.sqrt(reciprocal(jnp.abs(diagonal(first)) + jnp.abs(diagonal(second))))
    first, second = rescale(units, first, units), rescale(units, second, units)
    eigenvalues, vectors = jax.vmap(eigh)(jnp.stack([first, second, first + second]))
    noise = 8 * epsilon(first) * len(first) ** 0.5 * largest(eigenvalues, axis=1)[:, None]
    sound = jnp.all(eigenvalues >= -noise) & jnp.isfinite(largest(first + second))
    null = vectors[2] * (eigenvalues <= noise)[2].astype(first.dtype)[None, :]
    spread, regular, close, (T1, T2) = _measure(
        *(part + dot(null, null.T) for part in (first, second))
    )
    spread = jnp.where(sound, jnp.where(regular, spread, jnp.inf), jnp.nan)
    return _Pair(spread, regular & sound, close, (units[:, None] * T1, units[:, None] * T2))


def _leaves_support(operands: tuple[jax.Array, ...]) -> jax.Array:
    """Whitened, the covariance is a projector on its support."""
    covariance, T, whitened = operands
    kept = dot(dot(covariance, dot(T, whitened)), T)
    return largest(kept - whitened) > 4 * epsilon(T) ** 0.5 * largest(whitened)
