"""Find the smallest circle around a cloud of points, and the pull that would shrink it fastest.

The picture is `enclose_points.png`.
"""

import argparse

import jax
import jax.numpy as jnp
from matplotlib import pyplot

import convexa as cx


def main() -> None:
    """Draw the circle, and an arrow against the radius's gradient at each point that holds it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    cloud = jax.random.normal(jax.random.key(3), (parser.parse_args().points, 2))
    points = jnp.tanh(cloud / 2) + 0.1 * cloud[:, ::-1] ** 2

    def radius(points: jax.Array) -> tuple[jax.Array, cx.Solution]:
        ball = cx.enclosing_ball(points)
        return ball.value, ball

    both = jax.jit(jax.grad(radius, has_aux=True))
    gradient, ball = both(points)
    holders = jnp.flatnonzero(ball.dual > 0)
    print(f"{len(holders)} points hold the circle, found in {ball.iterations} passes")
    print(
        f"radius {ball.value:.4f} -> {both(points - 0.05 * gradient)[1].value:.4f} after one step"
    )

    figure, ax = pyplot.subplots(figsize=(6, 6), layout="constrained")
    ax.plot(*points.T, ".", markersize=2, color="0.6")
    ax.add_patch(pyplot.Circle(ball.x, ball.value, fill=False, color="C0"))
    ax.plot(*points[holders].T, "o", color="C3")
    ax.quiver(*points[holders].T, *-gradient[holders].T, color="C3", scale=4)
    ax.set_aspect("equal")
    figure.savefig("enclose_points.png", dpi=100)


if __name__ == "__main__":
    main()
