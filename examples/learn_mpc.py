"""Learn a model-predictive controller's cost weights by differentiating through its QP.

A cart must stop at the origin, short of a wall, with limited thrust. The controller looks only a
few steps ahead, so the weights that it should plan with are not those of the true cost. Some carts
start too fast to miss the wall. Their QPs are infeasible, they brake, and training goes on.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure
from tqdm import trange

import convexa as cx

DT, HORIZON, STEPS = 0.2, 6, 40
THRUST, WALL = 1.0, 0.5
DRIFT = jnp.array([[1, DT], [0, 1]])
PUSH = jnp.array([DT**2 / 2, DT])


def predict(state: jax.Array, thrusts: jax.Array) -> jax.Array:
    """The (position, velocity) after each thrust."""
    return jax.lax.scan(lambda s, u: (DRIFT @ s + PUSH * u,) * 2, state, thrusts)[1]


RESPONSE = jax.jacobian(predict, argnums=1)(jnp.zeros(2), jnp.zeros(HORIZON))


def plan(log_weights: jax.Array, state: jax.Array) -> cx.Solution:
    """The thrusts that minimise the weighted squares of position, velocity and thrust."""
    weights, coasting = jnp.exp(log_weights), predict(state, jnp.zeros(HORIZON))
    P = jnp.einsum("tiu,i,tiv->uv", RESPONSE, weights, RESPONSE) + jnp.eye(HORIZON)
    q = jnp.einsum("tiu,i,ti->u", RESPONSE, weights, coasting)
    return cx.qp(P, q, G=RESPONSE[:, 0], h=WALL - coasting[:, 0], lb=-THRUST, ub=THRUST)


def drive(log_weights: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Close the loop. Returns the states, the thrusts, and which plans were feasible."""

    def step(state: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        solution = plan(log_weights, state)
        thrust = solution.x_or(-THRUST)[0]
        return DRIFT @ state + PUSH * thrust, (state, thrust, solution.ok)

    return jax.lax.scan(step, start, length=STEPS)[1]


def true_cost(log_weights: jax.Array, starts: jax.Array) -> jax.Array:
    """What we care about: distance from the origin, and a little fuel."""
    states, thrusts, _ = jax.vmap(drive, (None, 0))(log_weights, starts)
    return jnp.mean(states[..., 0] ** 2 + 0.1 * thrusts**2)


def train(log_weights: jax.Array, starts: jax.Array, epochs: int) -> tuple[jax.Array, list[float]]:
    """Adam on the true cost."""
    optimiser = optax.adam(0.15)
    state, costs = optimiser.init(log_weights), []
    cost_and_slope = jax.jit(jax.value_and_grad(true_cost))
    for _ in (bar := trange(epochs, desc="training")):
        cost, slope = cost_and_slope(log_weights, starts)
        updates, state = optimiser.update(slope, state)
        log_weights = optax.apply_updates(log_weights, updates)
        costs.append(float(cost))
        bar.set_postfix(cost=f"{cost:.4f}")
    return log_weights, costs


def draw(costs: list[float], runs: dict[str, tuple[jax.Array, ...]], path: Path) -> None:
    """The learning curve, and some carts before and after."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    curve, *panels = figure.subplots(1, 3)
    curve.plot(costs)
    curve.set(title="True cost", xlabel="Adam step")
    for panel, (title, (states, _, feasible)) in zip(panels, runs.items(), strict=True):
        for cart, ok in zip(states[:60], feasible[:60].all(axis=1), strict=True):
            panel.plot(DT * jnp.arange(STEPS), cart[:, 0], "C0" if ok else "C3", linewidth=0.7)
        panel.axhline(WALL, color="black")
        panel.set(title=title, xlabel="time (red: a QP was infeasible)", ylabel="position")
    figure.savefig(path, dpi=120)


def main() -> None:
    """Train, report and plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--carts", type=int, default=256)
    parser.add_argument("--plot", type=Path, default=Path("learn_mpc.png"))
    arguments = parser.parse_args()

    low, high = jnp.array([-2.0, -1.0]), jnp.array([0.3, 1.6])
    starts = jax.random.uniform(jax.random.key(0), (arguments.carts, 2), minval=low, maxval=high)
    before = jnp.log(jnp.array([0.5, 0.5]))
    after, costs = train(before, starts, arguments.epochs)

    simulate = jax.jit(jax.vmap(drive, (None, 0)))
    runs = {"Before": simulate(before, starts), "After": simulate(after, starts)}
    doomed = int(jnp.sum(~runs["After"][2].all(axis=1)))
    print(f"cost {costs[0]:.4f} -> {costs[-1]:.4f}, with weights {jnp.exp(after)}")
    print(f"{doomed} of {arguments.carts} carts met an infeasible QP")
    draw(costs, runs, arguments.plot)
    print(f"saved {arguments.plot}")


if __name__ == "__main__":
    main()
