"""Train a forecaster end to end, through a portfolio whose risk is capped.

The layer maximises forecast return subject to ‖Fw‖ ≤ cap, Σw = 1 and w ≥ 0. The loss is the return
that was then realised, so the forecaster learns whatever helps the decision. The market is made up.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import optax

import convexa as cx

ASSETS, SIGNALS, DAYS, CAP = 8, 4, 128, 0.12


def allocate(forecast: jax.Array, F: jax.Array) -> jax.Array:
    """The weights. Smoothing gives a gradient to the assets that would be left out."""
    budget = {"A": jnp.ones((1, ASSETS)), "b": jnp.ones(1), "lb": 0}
    return cx.socp(-forecast, soc=[(F, 0, 0, CAP)], smooth=1e-3, **budget).x_or(1 / ASSETS)


def main() -> None:
    """Train on some days, and test on others."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps, keys = parser.parse_args().steps, jax.random.split(jax.random.key(0), 4)

    F = 0.2 * jnp.eye(ASSETS) + 0.02 * jax.random.normal(keys[0], (ASSETS, ASSETS))
    truth = 0.03 * jax.random.normal(keys[1], (SIGNALS, ASSETS))
    signals = jax.random.normal(keys[2], (2, DAYS, SIGNALS))
    returns = signals @ truth + jax.random.normal(keys[3], (2, DAYS, ASSETS)) @ F

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def loss(model: jax.Array, signals: jax.Array, returns: jax.Array) -> tuple:
        weights = jax.vmap(allocate, (0, None))(signals @ model, F)
        return -jnp.sum(weights * returns) / DAYS, jnp.linalg.norm(weights @ F.T, axis=1).max()

    optimiser, start = optax.adam(0.002), jnp.zeros((SIGNALS, ASSETS))
    model, state = start, optimiser.init(start)
    for _ in range(steps):
        change, state = optimiser.update(loss(model, signals[0], returns[0])[1], state)
        model = optax.apply_updates(model, change)

    (before, _), (after, risk) = (loss(each, signals[1], returns[1])[0] for each in (start, model))
    print(f"mean test return {-before:.2%} -> {-after:.2%}")
    print(f"greatest risk {risk:.2%} of {CAP:.2%} allowed")


if __name__ == "__main__":
    main()
