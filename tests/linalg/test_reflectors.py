"""Reflectors, QR and subspaces, against their definitions and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import convexa as cx
from convexa.linalg.reflectors import pivot_order


@given(
    st.lists(st.integers(-2, 2), min_size=4, max_size=4),
    st.integers(0, 3),
    st.sampled_from([1, 1e-200, 1e200]),
)
def test_a_reflector_zeroes_the_tail(entries, k, scale):
    a = np.array(entries, float)
    H = cx.householder(scale * a, k)
    alpha = -(1 if a[k] >= 0 else -1) * np.linalg.norm(a[k:]) if a[k + 1 :].any() else a[k]
    assert_allclose(H.alpha / scale, alpha)
    assert_allclose(H @ a, [*a[:k], alpha, *np.zeros(3 - k)], atol=1e-14)
    assert_allclose(H @ H.todense(), np.eye(4), atol=1e-14)
    assert H.v.any() == a[k + 1 :].any()


def of_rank(m, n, rank):
    rng = np.random.default_rng(0)
    return rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n))


SHAPES = pytest.mark.parametrize("shape", [(6, 4, 4), (3, 5, 3), (6, 4, 2), (3, 5, 0)], ids=str)


@SHAPES
def test_every_mode_agrees_with_lapack(shape):
    A = of_rank(*shape)
    for mode, theirs in (("reduced", "economic"), ("complete", "full")):
        Q, R = cx.qr(A, mode=mode)
        assert (Q.shape, R.shape) == tuple(map(np.shape, scipy.linalg.qr(A, mode=theirs)))
        assert_allclose(Q @ R, A, atol=1e-13)
        assert_allclose(Q.T @ Q, np.eye(Q.shape[1]), atol=1e-13)
        assert not np.tril(R, -1).any()
    assert_allclose(cx.qr(A, mode="r"), R[: min(A.shape)], atol=1e-13)
    R, order = cx.qr(A, mode="r", pivoting=True)
    assert_allclose(R.T @ R, A[:, order].T @ A[:, order], atol=1e-12)
    wanted = scipy.linalg.qr(A, pivoting=True)[2][: shape[2]].tolist()
    portable = jax.jit(pivot_order)(A).tolist()
    assert order.tolist()[: shape[2]] == portable[: shape[2]] == wanted
    assert sorted(portable) == list(range(A.shape[1]))


@pytest.mark.parametrize("A", [of_rank(5, 3, 2), np.eye(5, 3)], ids=["deficient", "triangular"])
def test_derivatives_keep_the_factorisation_where_jax_has_none(A):
    dA = of_rank(5, 5, 5) @ A
    slopes = jax.jit(lambda A: jax.jvp(lambda A: cx.qr(A, mode="complete"), (A,), (dA,)))
    (Q, R), (dQ, dR) = slopes(A)
    assert_allclose(dQ @ R + Q @ dR, dA, atol=1e-12)
    assert_allclose(Q.T @ dQ, -dQ.T @ Q, atol=1e-12)


def test_pivoting_lowers_for_accelerators():
    program = jax.jit(jax.grad(lambda A: cx.qr(A, pivoting=True)[1].sum()))
    exported = jax.export.export(program, platforms=["cuda", "tpu"])(jnp.ones((4, 3), "float32"))
    assert "geqp3" not in exported.mlir_module()


@SHAPES
def test_subspaces(shape):
    A, rank = of_rank(*shape), shape[2]
    assert cx.rank(A) == cx.rank(A * np.logspace(-9, 9, A.shape[1])) == rank
    for ours, theirs in (
        (cx.range_space, scipy.linalg.orth),
        (cx.null_space, scipy.linalg.null_space),
    ):
        (basis, dimension), wanted = ours(A), theirs(A)
        assert dimension == wanted.shape[1]
        assert not basis[:, dimension:].any()
        assert_allclose(basis @ basis.T, wanted @ wanted.T, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cx.qr(np.eye(2), mode="raw"), ValueError, "mode must be one of"),
        (lambda: cx.qr([1, 2]), ValueError, "A must be a matrix"),
        (lambda: cx.qr(np.ones((20_000, 1)), mode="complete"), ValueError, "past the limit"),
        (lambda: cx.householder([1, 2], 2), ValueError, "k must be an index"),
        (lambda: cx.householder([1, 2], 0.5), TypeError, "k must be one integer"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
