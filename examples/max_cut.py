"""Bound a graph's heaviest cut by Goemans and Williamson's relaxation, and differentiate the bound.

maximise ¼ Σ weights[i, j]·(1 − X[i, j])    subject to  diag(X) = 1,  X ⪰ 0
"""

import argparse

import jax
import jax.numpy as jnp

import convexa as cx


def relaxation(edges: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bound and X, for the weights above the diagonal."""
    weights, eye = jnp.triu(edges, 1) + jnp.triu(edges, 1).T, jnp.eye(len(edges))
    found = cx.sdp(weights / 4, eye[:, :, None] * eye[:, None, :], jnp.ones(len(edges)))
    return weights.sum() / 4 - found.value, found.x


def main() -> None:
    """Round the relaxation to a cut, and test the gradient on the edge that matters most."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=40)
    nodes, keys = parser.parse_args().nodes, jax.random.split(jax.random.key(0))
    edges = jnp.triu(jax.random.uniform(keys[0], (nodes, nodes)) ** 4, 1)

    both = jax.jit(jax.value_and_grad(relaxation, has_aux=True))
    (bound, X), gradient = both(edges)
    values, vectors = jnp.linalg.eigh(X)
    sides = jnp.sign(jax.random.normal(keys[1], (200, nodes)) * values.clip(0) ** 0.5 @ vectors.T)
    cuts = (edges.sum() - jnp.sum(sides @ edges * sides, axis=1)) / 2
    print(f"bound {bound:.4f}, best rounded cut {cuts.max():.4f}")

    i, j = jnp.unravel_index(gradient.argmax(), gradient.shape)
    rise = both(edges.at[i, j].add(0.05))[0][0] - bound
    print(f"edge ({i}, {j}): slope {gradient[i, j]:.3f}, by a finite difference {rise / 0.05:.3f}")


if __name__ == "__main__":
    main()
