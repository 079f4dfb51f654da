"""Sweep gradient descent, acceleration and CG with `vmap`, and draw them beside their guarantees.

Each quadratic ½xᵀAx − bᵀx has eigenvalues from 1/κ to L = 1. The picture is `sweep_rates.png`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from matplotlib import pyplot

import convexa as cx

STEPS, SIZE = 120, 400
KAPPAS, STEP_SIZES = jnp.array([10.0, 100, 1000]), jnp.array([0.5, 1, 1.9, 2.1])
ANSWER = jnp.ones(SIZE).at[0].set(100) / (100**2 + SIZE - 1) ** 0.5  # Mostly the slowest mode.
RECORD = {"max_iter": STEPS, "history": STEPS, "iterates": True, "tol": 1e-6}


def spectrum(kappa: jax.Array) -> jax.Array:
    """The diagonal of A."""
    return jnp.linspace(1 / kappa, 1, SIZE)


def gap(x: jax.Array, kappa: jax.Array) -> jax.Array:
    """f(x) − f*."""
    return jnp.sum(spectrum(kappa) * (x - ANSWER) ** 2) / 2


def plain(kappa: jax.Array, step: jax.Array) -> cx.Solution:
    """Gradient descent from zero, where R = 1."""
    return cx.gradient_descent(gap, 0 * ANSWER, args=(kappa,), step=step, **RECORD)


def accelerated(kappa: jax.Array) -> cx.Solution:
    """Nesterov's method as the textbook has it."""
    textbook = {"step": 1.0, "mu": 1 / kappa, "restart": False}
    return cx.accelerated_gradient(gap, 0 * ANSWER, args=(kappa,), **textbook, **RECORD)


def conjugate(kappa: jax.Array) -> cx.Solution:
    """CG, with its error in A's norm in place of its value."""
    run = cx.cg(lambda v: spectrum(kappa) * v, spectrum(kappa) * ANSWER, **RECORD)
    errors = jnp.sqrt(2 * jax.vmap(gap, (0, None))(run.history.x, kappa))
    return dataclasses.replace(run, history=run.history._replace(value=errors))


def main() -> None:
    """Run the sweeps, and report how near each method comes to its bound."""
    figure, axes = pyplot.subplots(2, 2, figsize=(11, 8), layout="constrained")
    by_kappa = [f"κ = {kappa:g}" for kappa in KAPPAS]

    runs = jax.vmap(plain, (None, 0))(KAPPAS[0], STEP_SIZES)
    labels = [
        f"step {step:g}: {cx.Status(status).name}"
        for step, status in zip(STEP_SIZES, runs.status, strict=True)
    ]
    cx.plot.convergence(runs, axes[0, 0], minimiser=ANSWER, label=labels)
    axes[0, 0].set_title("Gradient descent at κ = 10")

    def show(ax: pyplot.Axes, name: str, runs: cx.Solution, bound: Any, **measure: Any) -> None:
        cx.plot.convergence(runs, ax, bound=bound, label=by_kappa, **measure)
        ax.set_title(f"{name}, and its bound (dashed)")
        errors = runs.history.value
        if "minimiser" in measure:
            errors = jnp.linalg.norm(runs.history.x - ANSWER, axis=-1)
        limits = jax.vmap(bound.error, out_axes=1)(jnp.arange(1, STEPS + 1))
        print(f"{name} reaches {jnp.nanmax((errors / limits)[limits > 1e-3]):.3f} of its bound")

    mus = 1 / KAPPAS
    runs, bound = jax.vmap(plain, (0, None))(KAPPAS, 1.0), cx.bounds.quadratic_distance(1, mus, 1)
    show(axes[0, 1], "Gradient descent at step 1/L", runs, bound, minimiser=ANSWER)
    runs, bound = jax.vmap(accelerated)(KAPPAS), cx.bounds.accelerated_gradient(1, 1, mus)
    show(axes[1, 0], "Acceleration", runs, bound, optimum=0)
    first_errors = jnp.sqrt(2 * jax.vmap(gap, (None, 0))(0 * ANSWER, KAPPAS))
    runs, bound = jax.vmap(conjugate)(KAPPAS), cx.bounds.cg(1, mus, first_errors)
    show(axes[1, 1], "CG", runs, bound, optimum=0)
    axes[1, 1].set_ylabel(r"$\|x - x^*\|_A$")
    figure.savefig("sweep_rates.png", dpi=100)


if __name__ == "__main__":
    main()
