"""Preconditioners and log-determinants, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import convexa as cx

KEY = jax.random.key(0)
POINTS = np.linspace(0, 10, 150)
NOISE = 0.01


def kernel(width):
    return jnp.exp(-(((POINTS[:, None] - POINTS) / width) ** 2)) + NOISE * np.eye(len(POINTS))


K = np.asarray(kernel(1.0))


def test_block_jacobi_inverts_each_block():
    inverses = [np.linalg.inv(K[i : i + 8, i : i + 8]) for i in range(0, len(K), 8)]
    for A in (K, scipy.sparse.csr_array(K)):
        M = cx.precondition.block_jacobi(A, 8)
        assert_allclose(M.todense(), scipy.linalg.block_diag(*inverses), atol=1e-9)
        assert_allclose(M.log_determinant(), np.linalg.slogdet(M.todense())[1])


def test_an_indefinite_block_keeps_its_diagonal():
    M = cx.precondition.block_jacobi([[1, 5], [5, -4]], 2)
    assert_allclose(M.todense(), np.diag([1, 0.25]))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_nystrom_flattens_a_kernel_matrix(dtype):
    A, b = dtype(K), dtype(np.sin(POINTS**2))
    M = cx.precondition.nystrom(A, 40, key=KEY, shift=NOISE)
    assert np.linalg.cond(M.todense() @ K) < 1.5
    solution = cx.cg(A, b, M=M)
    assert solution.iterations < 15
    assert_allclose(K @ solution.x, b, atol=1e3 * np.finfo(dtype).eps ** 0.7)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_quadrature_is_exact_where_sampling_is(dtype):
    diagonal = np.logspace(-9, -5, 40)
    estimate = cx.logdet(scipy.sparse.diags_array(dtype(diagonal)), key=KEY, probes=2)
    assert_allclose(
        estimate.value, np.log(diagonal).sum(), rtol=1e-9 if dtype is np.float64 else 1e-5
    )


def test_estimates_and_their_gradients_are_unbiased_and_know_their_error():
    def estimate(width, key):
        A = cx.operator(lambda v: kernel(width) @ v, shape=K.shape)
        found = cx.logdet(
            A, key=key, probes=64, M=cx.precondition.nystrom(A, 15, key=KEY, shift=NOISE)
        )
        return found.value, found.standard_error

    runs = jax.jit(jax.vmap(jax.value_and_grad(estimate, has_aux=True), (None, 0)))
    (values, errors), slopes = runs(1.0, jax.random.split(KEY, 40))
    exact = jax.value_and_grad(lambda width: jnp.linalg.slogdet(kernel(width))[1])(1.0)
    for samples, wanted in zip((values, slopes), exact, strict=True):
        assert abs(samples.mean() - wanted) < 4 * samples.std() / 40**0.5 < 0.05 * abs(wanted)
    assert 0.7 < errors.mean() / values.std() < 1.4


def test_an_array_is_exact_and_must_be_definite():
    assert_allclose(cx.logdet(K).value, np.linalg.slogdet(K)[1])
    assert cx.logdet(-K).status == cx.Status.NOT_CONVEX
    assert cx.logdet(cx.operator(K - np.eye(len(K))), key=KEY).status == cx.Status.NOT_CONVEX
    assert cx.logdet(np.float32([[2, 2], [2, 2]])).status == cx.Status.NOT_CONVEX
    assert cx.logdet(cx.operator(np.diag([1, 2, 3, 0])), key=KEY).status == cx.Status.NOT_CONVEX


def test_rounding_in_the_preconditioner_is_not_taken_for_asymmetry():
    x = np.linspace(0, 5, 100)
    exact = np.exp(-((x[:, None] - x) ** 2) / 2) + 1e-4 * np.eye(100)
    A = cx.operator(np.float32(exact))

    def estimate(key):
        return cx.logdet(A, key=key, M=cx.precondition.nystrom(A, 20, key=key, shift=1e-4)).value

    assert_allclose(jax.vmap(estimate)(jax.random.split(KEY, 8)), np.linalg.slogdet(exact)[1], 1e-2)
