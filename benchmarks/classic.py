"""Moré, Garbow and Hillstrom's test functions: python -m benchmarks.classic

Each is a sum of squared residuals, from "Testing unconstrained optimization software" (1981). These
are the ones that a formula defines, with their standard starts.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import convexa as cx


class Classic(NamedTuple):
    """Residuals, the standard start, and the values of the known local minima."""

    residuals: Callable[[jax.Array], list]
    start: np.ndarray
    minima: tuple[float, ...]

    def f(self, x: jax.Array) -> jax.Array:
        """The objective."""
        return sum(jnp.sum(part**2) for part in self.residuals(x))

    def is_minimum(self, value: float) -> bool:
        """Whether this is a published value, to the six digits that were published."""
        return any(abs(value - least) <= 1e-5 * least + 1e-12 for least in self.minima)


FUNCTIONS: dict[str, Classic] = {}


def _classic(start: object, *minima: float) -> Callable[[Callable], None]:
    def register(residuals: Callable) -> None:
        FUNCTIONS[residuals.__name__[1:]] = Classic(residuals, np.array(start, float), minima)

    return register


def _upto(count: int) -> np.ndarray:
    return np.arange(1.0, count + 1)


@_classic([-1.2, 1], 0)
def _rosenbrock(x: jax.Array) -> list:
    return [10 * (x[1] - x[0] ** 2), 1 - x[0]]


@_classic([0.5, -2], 0, 48.9842)
def _freudenstein_roth(x: jax.Array) -> list:
    a, b = x
    return [a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b]


@_classic([0, 1], 0)
def _powell_badly_scaled(x: jax.Array) -> list:
    return [1e4 * x[0] * x[1] - 1, jnp.exp(-x[0]) + jnp.exp(-x[1]) - 1.0001]


@_classic([1, 1], 0)
def _brown_badly_scaled(x: jax.Array) -> list:
    return [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2]


@_classic([1, 1], 0)
def _beale(x: jax.Array) -> list:
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate((1.5, 2.25, 2.625), 1)]


@_classic([0.3, 0.4], 124.362)
def _jennrich_sampson(x: jax.Array) -> list:
    i = _upto(10)
    return [2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])]


@_classic([-1, 0, 0], 0)
def _helical_valley(x: jax.Array) -> list:
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return [10 * (x[2] - 10 * turn), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]]


@_classic([5, 2.5, 0.15], 0)
def _gulf(x: jax.Array) -> list:
    t = _upto(99) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return [jnp.exp(-(jnp.abs(y - x[1]) ** x[2]) / x[0]) - t]


@_classic([0, 10, 20], 0)
def _box_3d(x: jax.Array) -> list:
    t = _upto(10) / 10
    return [jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))]


def _powell(x: jax.Array) -> list:
    a, b, c, d = x.reshape(-1, 4).T
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


@_classic([3, -1, 0, 1], 0)
def _powell_singular(x: jax.Array) -> list:
    return _powell(x)


@_classic([-3, -1, -3, -1], 0)
def _wood(x: jax.Array) -> list:
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return [*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5]


@_classic([25, 5, -5, -1], 85822.2)
def _brown_dennis(x: jax.Array) -> list:
    t = _upto(20) / 5
    return [(x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2]


@_classic([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def _biggs_exp6(x: jax.Array) -> list:
    t = _upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return [x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y]


@_classic(np.zeros(9), 1.39976e-6)
def _watson(x: jax.Array) -> list:
    powers = np.vander(_upto(29) / 29, len(x), increasing=True)
    slope = powers[:, :-1] @ (_upto(len(x) - 1) * x[1:])
    return [slope - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1]


@_classic([-1.2, 1] * 50, 0)
def _extended_rosenbrock(x: jax.Array) -> list:
    return [10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]]


@_classic([3, -1, 0, 1] * 10, 0)
def _extended_powell(x: jax.Array) -> list:
    return _powell(x)


@_classic(_upto(10), 7.08765e-5)
def _penalty_1(x: jax.Array) -> list:
    return [1e-5**0.5 * (x - 1), jnp.sum(x**2) - 0.25]


@_classic([0.5] * 10, 2.93660e-4)
def _penalty_2(x: jax.Array) -> list:
    grown, y = jnp.exp(x / 10), np.exp(_upto(len(x)) / 10)
    small = [grown[1:] + grown[:-1] - y[1:] - y[:-1], grown[1:] - np.exp(-0.1)]
    return [x[0] - 0.2, *(1e-5**0.5 * part for part in small), _upto(len(x))[::-1] @ x**2 - 1]


@_classic(1 - _upto(30) / 30, 0)
def _variably_dimensioned(x: jax.Array) -> list:
    total = _upto(len(x)) @ (x - 1)
    return [x - 1, total, total**2]


@_classic([0.1] * 10, 0, 2.79506e-5)
def _trigonometric(x: jax.Array) -> list:
    return [len(x) - jnp.sum(jnp.cos(x)) + _upto(len(x)) * (1 - jnp.cos(x)) - jnp.sin(x)]


@_classic([0.5] * 10, 0, 1)
def _brown_almost_linear(x: jax.Array) -> list:
    return [x[:-1] + jnp.sum(x) - len(x) - 1, jnp.prod(x) - 1]


_MESH = _upto(40) / 41


@_classic(_MESH * (_MESH - 1), 0)
def _boundary_value(x: jax.Array) -> list:
    padded = jnp.pad(x, 1)
    return [2 * x - padded[:-2] - padded[2:] + _MESH[0] ** 2 * (x + _MESH + 1) ** 3 / 2]


@_classic(_MESH * (_MESH - 1), 0)
def _integral_equation(x: jax.Array) -> list:
    kernel = np.minimum.outer(_MESH, _MESH) * (1 - np.maximum.outer(_MESH, _MESH))
    return [x + _MESH[0] / 2 * kernel @ (x + _MESH + 1) ** 3]


@_classic([-1] * 30, 0)
def _broyden_tridiagonal(x: jax.Array) -> list:
    padded = jnp.pad(x, 1)
    return [(3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1]


@_classic([-1] * 30, 0)
def _broyden_banded(x: jax.Array) -> list:
    band = np.tri(len(x), k=1) - np.tri(len(x), k=-6) - np.eye(len(x))
    return [x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))]


@_classic([1] * 10, 10)
def _linear_full_rank(x: jax.Array) -> list:
    return [jnp.pad(x, (0, 10)) - jnp.sum(x) / 10 - 1]


@_classic([1] * 10, 20 * 19 / 82)
def _linear_rank_1(x: jax.Array) -> list:
    return [_upto(20) * (_upto(len(x)) @ x) - 1]


@_classic([1] * 10, (400 + 60 - 6) / 74)
def _linear_rank_1_with_zeros(x: jax.Array) -> list:
    return [np.append(np.arange(19.0), 0) * (_upto(len(x))[1:-1] @ x[1:-1]) - 1]


@_classic(_upto(8) / 9, 3.51687e-3)
def _chebyquad(x: jax.Array) -> list:
    polynomials = [jnp.ones_like(x), 2 * x - 1]
    while len(polynomials) <= len(x):
        polynomials.append(2 * (2 * x - 1) * polynomials[-1] - polynomials[-2])
    return [jnp.mean(T) - (0 if i % 2 else 1 / (1 - i**2)) for i, T in enumerate(polynomials)][1:]


def main() -> None:
    """Count the published minima that each solver reaches at its default settings."""
    parser = argparse.ArgumentParser(description=main.__doc__)
    parser.add_argument("solvers", nargs="*", default=["minimize"], help="as lbfgs or newton")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--far", type=float, default=1, help="multiply the starts by this")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", not arguments.float32)
    counts = dict.fromkeys([*arguments.solvers, "BFGS", "L-BFGS-B", "either"], 0)
    for name, classic in FUNCTIONS.items():
        start, both = arguments.far * classic.start, jax.jit(jax.value_and_grad(classic.f))
        line, reached = f"{name:26}", {}
        for solver in arguments.solvers:
            found = getattr(cx, solver)(classic.f, start)
            reached[solver] = classic.is_minimum(float(found.value))
            value, gradient = both(found.last)
            line += f"{cx.Status(found.status).name:>14}{found.iterations:6} f={value:<12.6g}"
            line += f"|g|={jnp.abs(gradient).max():.0e}{' ' if reached[solver] else '*'}"
        for peer in ("BFGS", "L-BFGS-B"):
            value = scipy.optimize.minimize(both, start, jac=True, method=peer).fun
            reached[peer] = classic.is_minimum(float(value))
            line += f"  {peer} f={value:<12.6g}"
        reached["either"] = reached["BFGS"] or reached["L-BFGS-B"]
        counts = {solver: count + reached[solver] for solver, count in counts.items()}
        print(line, flush=True)
    print(f"of {len(FUNCTIONS)}:", counts)


if __name__ == "__main__":
    main()
