"""Fit a Gaussian process's hyper-parameters by marginal likelihood, without storing its kernel.

Preconditioned CG gives yᵀK⁻¹y, and `logdet` estimates ln det K. The same fit by dense Cholesky
factors is run beside it as a check.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import convexa as cx

TRUTH = {"length": 0.6, "amplitude": 1.5, "noise": 0.3}
RANK, PROBES, ROWS_AT_ONCE = 60, 16, 128

Parameters = dict[str, jax.Array]
"""The logarithms of the hyper-parameters."""


def kernel_row(theta: Parameters, X: jax.Array, x: jax.Array) -> jax.Array:
    """The squared-exponential covariance of x with each point."""
    squares = jnp.sum((X - x) ** 2, axis=1)
    return jnp.exp(2 * theta["amplitude"] - squares / 2 * jnp.exp(-2 * theta["length"]))


def dense_covariance(theta: Parameters, X: jax.Array) -> jax.Array:
    """K, noise included."""
    signal = jax.vmap(functools.partial(kernel_row, theta, X))(X)
    return signal + jnp.exp(2 * theta["noise"]) * jnp.eye(len(X))


def dense_loss(theta: Parameters, X: jax.Array, y: jax.Array, _: jax.Array) -> jax.Array:
    """The negative log marginal likelihood per point, less its constant."""
    factor = jnp.linalg.cholesky(dense_covariance(theta, X))
    whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
    return jnp.mean(whitened**2 / 2 + jnp.log(jnp.diagonal(factor)))


def matrix_free_loss(theta: Parameters, X: jax.Array, y: jax.Array, key: jax.Array) -> jax.Array:
    """The same, from products with K."""
    variance = jnp.exp(2 * theta["noise"])

    def times(v: jax.Array) -> jax.Array:
        # The checkpoint keeps the gradient from storing the rows that it has used.
        row = jax.checkpoint(lambda x: kernel_row(theta, X, x) @ v)
        return jax.lax.map(row, X, batch_size=ROWS_AT_ONCE) + variance * v

    K = cx.operator(times, shape=(len(X), len(X)))
    sketch_key, probe_key = jax.random.split(key)
    M = cx.precondition.nystrom(K, RANK, key=sketch_key, shift=variance)
    fit = y @ cx.cg(K, y, M=M).x
    return (fit + cx.logdet(K, key=probe_key, probes=PROBES, M=M).value) / (2 * len(X))


def train(loss: Callable[..., jax.Array], X: jax.Array, y: jax.Array, steps: int) -> Parameters:
    """Adam, from ones."""
    optimiser = optax.adam(optax.cosine_decay_schedule(0.15, steps), b1=0.7, b2=0.9)

    @jax.jit
    def step(theta: Parameters, state: optax.OptState, key: jax.Array) -> tuple:
        change, state = optimiser.update(jax.grad(loss)(theta, X, y, key), state)
        return optax.apply_updates(theta, change), state

    theta = {name: jnp.float32(0) for name in TRUTH}
    state = optimiser.init(theta)
    for key in jax.random.split(jax.random.key(1), steps):
        theta, state = step(theta, state, key)
    return theta


def main() -> None:
    """Draw data from a known process, and fit it both ways."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=512)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()

    place_key, value_key = jax.random.split(jax.random.key(0))
    X = jax.random.uniform(place_key, (arguments.points, 2), maxval=4)
    truth = jax.tree.map(jnp.log, TRUTH)
    y = jax.random.multivariate_normal(value_key, 0 * X[:, 0], dense_covariance(truth, X))

    fits = {"truth": truth}
    for name, loss in (("matrix-free", matrix_free_loss), ("dense", dense_loss)):
        fits[name] = train(loss, X, y, arguments.steps)
    print(f"{'':12}" + "".join(f"{name:>10}" for name in (*TRUTH, "loss")))
    for name, theta in fits.items():
        figures = [*(jnp.exp(theta[each]) for each in TRUTH), dense_loss(theta, X, y, value_key)]
        print(f"{name:12}" + "".join(f"{figure:10.4f}" for figure in figures))


if __name__ == "__main__":
    main()
