"""Tune one ridge penalty per feature, by the gradient of a validation loss through `minimize`.

The task is to tell odd from even in scikit-learn's digits, with a column of noise beside each of
the 64 pixels. No grid could search 128 penalties; one gradient costs about as much as one fit.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import convexa as cx

Model = dict[str, jax.Array]


def loss(model: Model, X: jax.Array, y: jax.Array) -> jax.Array:
    """The mean logistic loss."""
    return optax.sigmoid_binary_cross_entropy(X @ model["weights"] + model["bias"], y).mean()


def fit(log_penalties: jax.Array, X: jax.Array, y: jax.Array) -> Model:
    """A logistic regression, as a differentiable function of its penalties."""

    def penalised(model: Model) -> jax.Array:
        return loss(model, X, y) + jnp.exp(log_penalties) @ model["weights"] ** 2 / 2

    return cx.minimize(penalised, {"weights": jnp.zeros(X.shape[1]), "bias": 0.0}).x


def main() -> None:
    """Tune by five-fold cross-validation, all folds in one `vmap`, and test on the rest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps, rng = parser.parse_args().steps, np.random.default_rng(0)

    X, y = load_digits(return_X_y=True)
    X = jnp.hstack([(X - X.mean(axis=0)) / X.std(), rng.normal(size=X.shape)])
    y, (seen, unseen) = jnp.asarray(y % 2, float), np.split(rng.permutation(len(y)), [1000])
    folds = jnp.stack([np.roll(seen, 200 * fold) for fold in range(5)])

    def validation_loss(log_penalties: jax.Array) -> jax.Array:
        def on_fold(rows: jax.Array) -> jax.Array:
            model = fit(log_penalties, X[rows[200:]], y[rows[200:]])
            return loss(model, X[rows[:200]], y[rows[:200]])

        return jax.vmap(on_fold)(folds).mean()

    optimiser = optax.adam(0.1)

    @jax.jit
    def step(log_penalties: jax.Array, state: optax.OptState) -> tuple:
        value, gradient = jax.value_and_grad(validation_loss)(log_penalties)
        change, state = optimiser.update(gradient, state)
        return log_penalties + change, state, value

    start = tuned = jnp.full(X.shape[1], jnp.log(0.01), X.dtype)
    state, values = optimiser.init(tuned), []
    for _ in range(steps):
        tuned, state, value = step(tuned, state)
        values.append(value)

    print(f"validation loss {values[0]:.4f} -> {values[-1]:.4f}")
    before, after = (
        loss(fit(each, X[seen], y[seen]), X[unseen], y[unseen]) for each in (start, tuned)
    )
    print(f"test loss {before:.4f} -> {after:.4f}")
    real, noise = np.exp(np.median(tuned.reshape(2, -1), axis=1))
    print(f"median penalty: real features {real:.4f}, noise {noise:.4f}")


if __name__ == "__main__":
    main()
