"""Tune an RBF machine's C and gamma by gradient on the breast-cancer data, beside a grid search."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import convexa as cx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--side", type=int, default=12, help="of the grid")
arguments = parser.parse_args()

X, y = load_breast_cancer(return_X_y=True)
X = (X - X.mean(axis=0)) / X.std(axis=0)
folds = np.arange(len(y)) % 4 == np.arange(4)[:, None]


def held_out_loss(logs: jax.Array, held_out: jax.Array) -> jax.Array:
    C, gamma = 10**logs
    model = cx.svm(X, y, C=C * ~held_out, kernel=cx.kernels.RBF(gamma))  # C = 0 drops a sample.
    return jnp.mean(jax.nn.softplus(3 * (1 - 2 * y) * model.decision(X)), where=held_out)


def loss(logs: jax.Array) -> jax.Array:
    return jax.vmap(held_out_loss, (None, 0))(logs, folds).mean()


grid = np.stack(
    np.meshgrid(np.linspace(-1, 3, arguments.side), np.linspace(-4, 0, arguments.side)), axis=-1
)
losses = jax.jit(jax.vmap(loss))(grid.reshape(-1, 2)).reshape(grid.shape[:2])

optimizer = optax.adam(optax.cosine_decay_schedule(0.3, arguments.steps), 0.5, 0.5)
slope = jax.jit(jax.value_and_grad(loss))
path = [jnp.array([-0.5, -3.5])]
state = optimizer.init(path[0])
for _ in range(arguments.steps):
    value, gradient = slope(path[-1])
    update, state = optimizer.update(gradient, state)
    path.append(path[-1] + update)

print(f"grid of {losses.size} points: loss {losses.min():.4f}")
print(f"{arguments.steps} gradient steps: loss {value:.4f}, at C and gamma {10 ** path[-1]}")
plt.colorbar(
    plt.contourf(grid[..., 0], grid[..., 1], jnp.log10(losses), 20), label="log₁₀ held-out loss"
)
plt.plot(*np.array(path).T, "w.-", label="gradient steps")
plt.plot(*grid.reshape(-1, 2)[losses.argmin()], "r*", label="best of the grid")
plt.gca().set(xlabel="log₁₀ C", ylabel="log₁₀ gamma")
plt.legend()
plt.savefig("tune_svm.png")
