import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from convexa.core.dense import best_candidate, inverse_cholesky
from convexa.core.eigen import eigh


@pytest.mark.parametrize("order", [1, 5, 16, 17])
def test_inverse_cholesky(order):
    root = np.random.default_rng(order).normal(size=(order, 2 * order))
    factor = jax.jit(inverse_cholesky)
    assert_allclose(
        factor(root @ root.T), np.linalg.inv(np.linalg.cholesky(root @ root.T)).T, atol=1e-12
    )
    assert not np.isfinite(factor(-root @ root.T)).all()


@pytest.mark.parametrize("size", [3, 32, 33, 77])
def test_best_candidate_prefers_the_urgent(size):
    score, none = np.random.default_rng(size).permutation(size) + 1.0, np.zeros(size, bool)
    score[-1], best = 2 * size, jax.jit(best_candidate)
    assert best(score, ~none, none) == (size - 1, True, False)
    assert best(score, ~none, score == score.min()) == (score.argmin(), True, True)
    assert not best(score, none, none)[1]


@pytest.mark.parametrize("order", [2, 3, 4])
def test_eigendecompositions_of_graded_and_clustered_matrices(order):
    rng, shape = np.random.default_rng(0), (20_000, order)
    Q = np.linalg.qr(rng.normal(size=(*shape, order)))[0]
    eigenvalues = rng.choice([0, 1, -1], shape) + rng.normal(size=shape) * 10.0 ** rng.integers(
        -17, 2, shape
    )
    A = Q * eigenvalues[:, None] @ Q.mT
    A[::3] = rng.integers(-1, 2, A[::3].shape)
    A = (A + A.mT) / 2
    for scale in (1e-150, 1e150):
        found, V = jax.jit(jax.vmap(eigh))(scale * A)
        assert np.all(
            np.abs(V * found[:, None] @ V.mT / scale - A)
            <= 1e-14 * np.abs(A).max((1, 2), keepdims=True)
        )
        assert np.abs(V.mT @ V - np.eye(order)).max() < 1e-14
