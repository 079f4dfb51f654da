"""Diagnostics and plots."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import convexa as cx

KEY = jax.random.key(0)


def test_curvature_of_an_array_an_operator_and_a_function():
    diagonal = np.linspace(0.5, 8, 600)
    for found in (
        cx.diagnose.curvature([[4.25, 3.75], [3.75, 4.25]]),
        cx.diagnose.curvature(scipy.sparse.diags_array(diagonal)),
        cx.diagnose.curvature(lambda x, d: d @ jnp.cosh(x - 1), np.ones(600), args=(diagonal,)),
    ):
        figures = [found.mu, found.L, found.kappa, found.stable_step, found.best_step]
        assert_allclose(figures, [0.5, 8, 16, 0.25, 2 / 8.5], rtol=1e-6)


def test_definiteness_in_any_units():
    forms = np.array(
        [
            [[2, 1], [1, 2]],
            [[1, 3], [3, 9]],
            [[-2, 1], [1, -2]],
            [[0, 0], [0, -1]],
            [[0, 1], [1, 1]],
            [[np.nan, 0], [0, 1]],
        ]
    )
    for units in ([1, 1], [1e-9, 3e7]):
        found = jax.vmap(cx.diagnose.definiteness)(forms * np.outer(units, units))
        assert list(map(cx.diagnose.Definiteness, found)) == list(cx.diagnose.Definiteness)


@pytest.mark.parametrize("condition", ["chord", "tangent", "hessian"])
def test_one_concave_direction_in_thirty_is_found(condition):
    def f(x, last):
        return jnp.sum(x[:-1] ** 2) + last * x[-1] ** 2 + 1e3

    def search(last):
        return cx.diagnose.nonconvexity(
            f, -np.ones(30), 1, key=KEY, args=(last,), condition=condition, samples=64
        )

    found, x, y, violation = search(-0.01)
    assert found
    assert max(np.abs(x).max(), np.abs(y).max()) <= 1 + 1e-12
    assert_allclose(
        violation,
        (1e3 - f(y - x, -0.01)) * {"chord": 0.25, "tangent": 1, "hessian": 2}[condition],
        rtol=1e-6,
    )
    assert not search(0.0).found

    def cancelling(x):
        return jnp.sum(jnp.log(1 + jnp.exp(x)) - x)

    low = np.full(3, 5, np.float32)
    assert not cx.diagnose.nonconvexity(cancelling, low, 20, key=KEY, condition=condition).found


def test_plots_show_the_runs_and_their_bounds():
    def f(x):
        return (x[0] - 1) ** 2 / 2 + (x[1] - 1) ** 2 / 8

    def run(step):
        return cx.gradient_descent(f, [0, 0], step=step, max_iter=9, history=9, iterates=True)

    runs, (left, right) = jax.vmap(run)(np.array([0.5, 1])), Figure().subplots(1, 2)
    bound = cx.bounds.gradient_descent(np.array([2, 1]), 2**0.5)
    assert cx.plot.convergence(runs, left, optimum=0, bound=bound, label=["short", "long"]) is left
    drawn = [line.get_ydata() for line in left.lines]
    assert_allclose(drawn, [*runs.history.value, *np.outer([8, 4], 1 / np.arange(1, 10))])
    assert cx.plot.level_sets(f, runs, right, x0=[0, 0]) is right
    assert_allclose(right.lines[1].get_xydata(), [[0, 0], *runs.history.x[1]])
    (contours,) = right.collections
    assert_allclose(jax.vmap(f)(contours.get_paths()[5].vertices), contours.levels[5], rtol=1e-2)
    with pytest.raises(ValueError, match="history=N"):
        cx.plot.convergence(cx.cg([[1]], [1]))
