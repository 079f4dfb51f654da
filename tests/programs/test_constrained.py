"""`minimize` with constraints, and `enclosing_ball`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import convexa as cx
from convexa import Status


def names(solution):
    return [Status(status).name for status in solution.status]


def test_minimize_with_constraints_from_any_start():
    def solve(scale, gap, x0):
        def discs(x):
            return [x @ x - 1, scale * ((x[0] - gap) ** 2 + x[1] ** 2 - 1)]

        return cx.minimize(lambda x: (3 * x[0] + 4 * x[1]) / scale, x0, ineq=discs)

    starts = np.array([[0, 0], [30, 40], [-1e3, 5], [1, 1], [np.nan, 0]])
    found = jax.vmap(solve)(np.array([1, 1e8, 1e-8, 1, 1]), np.array([1, 1, 1, 2.5, 1]), starts)
    assert names(found) == ["SOLVED"] * 3 + ["INFEASIBLE", "INVALID_INPUT"]
    assert_allclose(found.x[:3], [[0.4, -0.8]] * 3)
    assert_allclose([part[0] for part in found.dual.ineq], [0, 2.5])


def test_entropy_over_the_simplex_is_a_softmax_in_float32():
    def argmin(scores):
        def f(x):
            return jnp.sum(x * jnp.log(x)) - scores @ x

        return cx.minimize(f, jnp.ones(5, scores.dtype), A=np.ones((1, 5)), b=[1], lb=0).x

    scores = np.float32(2 * np.random.default_rng(1).normal(size=(20, 5)))
    found, slope = jax.jit(lambda s: jax.jvp(jax.vmap(argmin), (s,), (s,)))(scores)
    wanted = jax.jvp(jax.nn.softmax, (scores,), (scores,))
    assert_allclose([found, slope], wanted, atol=2e-5)


def test_enclosing_balls_of_awkward_sets():
    line, circle = np.linspace(-1, 1, 500), np.linspace(0, 2 * np.pi, 500)
    cloud = np.random.default_rng(2).normal(size=(500, 2))
    sets = [
        np.ones((500, 2)),
        np.outer(line, [3, 4]) + 1e6,
        np.stack([np.cos(circle), np.sin(circle)], 1) * 1e-8,
        cloud,
    ]
    found = jax.vmap(cx.enclosing_ball)(np.array(sets))
    assert_allclose(found.value[:3], [0, 5, 1e-8])
    assert_allclose(found.x[:3], [[1, 1], [1e6, 1e6], [0, 0]], atol=1e-16)
    holders = cloud[found.dual[3] > 0]
    assert np.linalg.norm(cloud - found.x[3], axis=1).max() <= found.value[3] * (1 + 1e-12)
    assert_allclose(np.linalg.norm(holders - found.x[3], axis=1), found.value[3])
    assert_allclose(found.dual[3] @ np.column_stack([cloud, np.ones(500)]), [*found.x[3], 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cx.minimize(jnp.sum, [1, 2], A=[[1, 1]]), "b is missing"),
        (lambda: cx.enclosing_ball([1, 2]), "points must be a matrix"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_start_at_the_kink_of_a_norm():
    found = cx.minimize(
        lambda x: 3 * x[0] + 4 * x[1], [0, 0], ineq=lambda x: jnp.linalg.norm(x) - 1
    )
    assert_allclose(found.x, [-0.6, -0.8])
