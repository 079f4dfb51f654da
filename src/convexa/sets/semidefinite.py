"""The positive semidefinite cone.

No eigenvector is differentiated, so repeated eigenvalues need no care.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.dense import dot, epsilon, largest, quotient, reciprocal
from convexa.core.eigen import eigh
from convexa.core.formula import formula, square, where_valid
from convexa.core.implicit import implicit_root
from convexa.core.inputs import Array
from convexa.core.slopes import with_rules

Spectrum = tuple[jax.Array, jax.Array]


@formula()
def psd(X: Array) -> jax.Array:
    """The nearest symmetric matrix with no negative eigenvalue, in the Frobenius norm.

    >>> print(cx.project.psd([[0, 2], [2, 0]]))
    [[1. 1.]
     [1. 1.]]
    """
    X = square("X", X)
    eigenvalues, V = eigh(lax.stop_gradient(X))
    context = (_without_noise(eigenvalues), V)

    def project(X: jax.Array) -> jax.Array:
        nearest = with_rules(positive_part((eigenvalues, V)), _first_order, _twin, X, context)
        return nearest / 2 + nearest.T / 2

    return where_valid(jnp.all(jnp.isfinite(X)), project, X)


def slow_psd(X: jax.Array) -> jax.Array:
    """`psd` of a symmetric matrix, with every derivative by the implicit rule."""
    eigenvalues, V = eigh(lax.stop_gradient(X))
    return _twin(X, (_without_noise(eigenvalues), V))


def _without_noise(eigenvalues: jax.Array) -> jax.Array:
    """An eigenvalue that is rounding error is at the kink, whatever its sign."""
    noise = 4 * epsilon(eigenvalues) * largest(eigenvalues)
    return jnp.where(jnp.abs(eigenvalues) <= noise, 0, eigenvalues)


def positive_part(spectrum: Spectrum) -> jax.Array:
    """The matrix with its negative eigenvalues dropped."""
    eigenvalues, V = spectrum
    return dot(V * jnp.maximum(eigenvalues, 0)[None, :], V.T)


def _in_eigenbasis(gains: jax.Array, V: jax.Array, E: jax.Array) -> jax.Array:
    return dot(dot(V, gains * dot(dot(V.T, E), V)), V.T)


def _pair_sums(values: jax.Array) -> jax.Array:
    return values[:, None] + values[None, :]


def gains_of(eigenvalues: jax.Array) -> jax.Array:
    """The divided differences of max(λ, 0), in a form with no subtraction."""
    return quotient(_pair_sums(jnp.maximum(eigenvalues, 0)), _pair_sums(jnp.abs(eigenvalues)))


def _first_order(dX: jax.Array, spectrum: Spectrum) -> jax.Array:
    return _in_eigenbasis(gains_of(spectrum[0]), spectrum[1], dX)


def _twin(X: jax.Array, spectrum: Spectrum) -> jax.Array:
    """The projection P is complementary to P − X."""

    def condition(P: jax.Array, X: jax.Array, _: Any) -> jax.Array:
        return dot(P, P - X) + dot(P - X, P)

    def inverse(_: Any, __: Any, spectrum: Spectrum) -> Any:
        gains = reciprocal(_pair_sums(jnp.abs(spectrum[0])), 0)
        return lambda E: _in_eigenbasis(gains, spectrum[1], E)

    return implicit_root(condition, inverse, positive_part(spectrum), X, spectrum, jnp.bool(True))
