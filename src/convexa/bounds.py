"""The methods' guarantees, both ways: the error after T steps, and the steps for an error.

L is the smoothness constant, mu the strong convexity constant, G a bound on the gradients' norms,
and R a bound on ‖x₀ − x*‖. Every argument may be an array.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core import inputs
from convexa.core.inputs import Array


def _numbers(**given: Any) -> list[jax.Array]:
    """Floating arrays. A negative one is NaN, which no comparison can mistake for a bound."""
    arrays = inputs.promote(given, tuple(given))[0].values()
    return [jnp.where(array >= 0, array, jnp.nan) for array in map(jnp.asarray, arrays)]


def _whole(steps: jax.Array) -> jax.Array:
    """Round up, but not for rounding error. It stays a float, since it may be 1e30."""
    return jnp.ceil(jnp.maximum(steps, 0) * (1 - 4 * jnp.finfo(steps.dtype).eps))


class Sublinear(NamedTuple):
    """The error is at most constant / (T + lead)^power."""

    constant: jax.Array
    power: float
    lead: int = 0

    def error(self, steps: Array) -> jax.Array:
        """The bound after this many steps."""
        return self.constant / jnp.maximum(_numbers(steps=steps)[0] + self.lead, 0) ** self.power

    def steps(self, error: Array) -> jax.Array:
        """The steps that make sure of this error."""
        return _whole((self.constant / _numbers(error=error)[0]) ** (1 / self.power) - self.lead)


class Linear(NamedTuple):
    """The error is at most constant·factorᵀ, where factor ≤ exp(−1/period)."""

    constant: jax.Array
    log_factor: jax.Array
    period: jax.Array

    def error(self, steps: Array) -> jax.Array:
        """The bound after this many steps."""
        (steps,) = _numbers(steps=steps)
        return self.constant * jnp.exp(jnp.where(steps == 0, 0, steps * self.log_factor))

    def steps(self, error: Array) -> jax.Array:
        """period·ln(constant / error) steps make sure of this error."""
        return _whole(self.period * jnp.log(self.constant / _numbers(error=error)[0]))


def _contracting(constant: jax.Array, period: jax.Array) -> Linear:
    """constant·(1 − 1/period)ᵀ."""
    return Linear(constant, jnp.log1p(-1 / period), jnp.where(period >= 1, period, jnp.nan))


def gradient_descent(L: Array, R: Array) -> Sublinear:
    """f − f* ≤ 2LR²/T at step 1/L, with or without a projection or a proximal operator.

    Example:
        >>> print(cx.bounds.gradient_descent(L=10, R=1).error(100))
        0.2
    """
    L, R = _numbers(L=L, R=R)
    return Sublinear(2 * L * R**2, 1)


def squared_distance(L: Array, mu: Array, R: Array) -> Linear:
    """‖x − x*‖² ≤ (1 − μ/L)ᵀR² for gradient descent at step 1/L, projected or proximal too.

    Example:
        >>> print(cx.bounds.squared_distance(L=2, mu=1, R=1).error(3))
        0.125
    """
    L, mu, R = _numbers(L=L, mu=mu, R=R)
    return _contracting(R**2, L / mu)


def quadratic_distance(L: Array, mu: Array, R: Array) -> Linear:
    """‖x − x*‖ ≤ (1 − μ/L)ᵀR for gradient descent on a quadratic at step 1/L. It is tight.

    Example:
        >>> print(cx.bounds.quadratic_distance(L=2, mu=1, R=4).error(3))
        0.5
    """
    L, mu, R = _numbers(L=L, mu=mu, R=R)
    return _contracting(R, L / mu)


def strongly_convex(L: Array, mu: Array, gap: Array) -> Linear:
    """f − f* ≤ κ·exp(−T/κ)·gap for gradient descent at step 1/L, where gap = f(x₀) − f*.

    Example:
        >>> print(cx.bounds.strongly_convex(L=10, mu=1, gap=1).steps(0.01))
        70.0
    """
    L, mu, gap = _numbers(L=L, mu=mu, gap=gap)
    return Linear(L / mu * gap, -mu / L, L / mu)


def accelerated_gradient(L: Array, R: Array, mu: Array = None) -> Sublinear | Linear:
    """f − f* ≤ 2LR²/(T + 1)², or given μ, ½(L + μ)R²(1 − √(μ/L))ᵀ. Step 1/L, no restart.

    Example:
        >>> print(cx.bounds.accelerated_gradient(L=10, R=1).error(9))
        0.2
    """
    L, R = _numbers(L=L, R=R)
    if mu is None:
        return Sublinear(2 * L * R**2, 2, 1)
    (mu,) = _numbers(mu=mu)
    return _contracting((L + mu) * R**2 / 2, jnp.sqrt(L / mu))


def subgradient(G: Array, R: Array = None, mu: Array = None) -> Sublinear:
    """f − f* ≤ RG/√T at step R/(G√T), or given μ, 2G²/(μ(T − 1)) at step 2/(μ(t + 1)).

    Example:
        >>> print(cx.bounds.subgradient(G=2, R=1).error(100))
        0.2
    """
    if (R is None) == (mu is None):
        raise ValueError("give R for a convex function, or mu for a strongly convex one")
    if mu is None:
        G, R = _numbers(G=G, R=R)
        return Sublinear(R * G, 0.5)
    G, mu = _numbers(G=G, mu=mu)
    return Sublinear(2 * G**2 / mu, 1, -1)


def online_gradient_descent(G: Array, R: Array) -> Sublinear:
    """The regret per round is at most RG/√T at step R/(G√T).

    Example:
        >>> print(cx.bounds.online_gradient_descent(G=2, R=1).steps(0.5))
        16.0
    """
    return subgradient(G, R)


def sgd(G: Array, R: Array) -> Sublinear:
    """The average's expected f − f* is at most RG/√T at step R/(G√T).

    Example:
        >>> print(cx.bounds.sgd(G=2, R=1).error(400))
        0.1
    """
    return subgradient(G, R)


def cg(L: Array, mu: Array, R: Array) -> Linear:
    """‖x − x*‖ ≤ 2((√κ − 1)/(√κ + 1))ᵀR, with both distances in A's norm. Chebyshev's too.

    Example:
        >>> print(cx.bounds.cg(L=9, mu=1, R=1).error(4))
        0.125
    """
    L, mu, R = _numbers(L=L, mu=mu, R=R)
    return _contracting(2 * R, (jnp.sqrt(L / mu) + 1) / 2)
