"""Classify scikit-learn's digits with attention that is exactly sparse.

Each head scores the image's sixteen patches, and projects the scores on the simplex in place of a
softmax, so most patches get a weight of exactly zero. A second projection keeps the parameters in
a ball.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import convexa as cx

HEADS, WIDTH, RADIUS = 8, 16, 25.0

Parameters = dict[str, jax.Array]


def initial(key: jax.Array) -> Parameters:
    """Small random weights."""
    shapes = {
        "embedding": (4, WIDTH),
        "places": (16, WIDTH),
        "queries": (HEADS, WIDTH),
        "classes": (10, HEADS * WIDTH),
    }
    keys = jax.random.split(key, len(shapes))
    return {
        name: 0.3 * jax.random.normal(k, shapes[name]) for name, k in zip(shapes, keys, strict=True)
    }


def classify(parameters: Parameters, image: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The logits, and each head's weights."""
    patches = image.reshape(4, 2, 4, 2).swapaxes(1, 2).reshape(16, 4)
    tokens = jax.nn.gelu(patches @ parameters["embedding"] + parameters["places"])
    weights = jax.vmap(cx.project.simplex)(parameters["queries"] @ tokens.T / WIDTH**0.5)
    return parameters["classes"] @ (weights @ tokens).ravel(), weights


def main() -> None:
    """Train on three quarters of the images, and test on the rest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps

    images, labels = load_digits(return_X_y=True)
    seen, unseen, seen_labels, unseen_labels = train_test_split(images / 16, labels, random_state=0)
    classify_all = jax.vmap(classify, (None, 0))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.03, steps))

    def loss(parameters: Parameters) -> jax.Array:
        logits, _ = classify_all(parameters, seen)
        return optax.softmax_cross_entropy_with_integer_labels(logits, seen_labels).mean()

    @jax.jit
    def step(parameters: Parameters, state: optax.OptState) -> tuple:
        change, state = optimiser.update(jax.grad(loss)(parameters), state)
        return cx.project.ball(optax.apply_updates(parameters, change), RADIUS), state

    parameters = initial(jax.random.key(0))
    state = optimiser.init(parameters)
    for _ in range(steps):
        parameters, state = step(parameters, state)

    logits, weights = classify_all(parameters, unseen)
    print(f"test accuracy {jnp.mean(logits.argmax(axis=1) == unseen_labels):.1%}")
    print(f"attention weights that are exactly zero: {jnp.mean(weights == 0):.1%}")


if __name__ == "__main__":
    main()
