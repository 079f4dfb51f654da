"""Operators, against SciPy's and NumPy's products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental import sparse
from numpy.testing import assert_allclose

import convexa as cx
from convexa.core.closure import hoist


def banded(rng):
    return scipy.sparse.diags_array([rng.normal(size=40)] * 3, offsets=[0, 2, 9], shape=(40, 49))


def scattered(rng):
    return scipy.sparse.random_array((60, 45), density=0.1, rng=rng, format="csc")


def with_a_full_row(rng):
    return scipy.sparse.vstack([scipy.sparse.eye_array(3000), rng.normal(size=(1, 3000))]).tocsr()


def numbered_at_random(rng):
    order = rng.permutation(300_000)
    return scipy.sparse.coo_array(
        (rng.normal(size=len(order) - 1), (order[:-1], order[1:])), shape=(len(order),) * 2
    )


def shuffled_path(rng):
    return numbered_at_random(rng) + numbered_at_random(np.random.default_rng(0)).T


def with_repeats(_):
    return scipy.sparse.coo_array(([1, 2, 3], ([0, 0, 1], [0, 0, 1])), shape=(2, 2))


def with_no_entries(_):
    return scipy.sparse.csr_array((3, 2))


@pytest.mark.parametrize(
    "make",
    [
        banded,
        scattered,
        with_a_full_row,
        numbered_at_random,
        shuffled_path,
        with_repeats,
        with_no_entries,
    ],
)
def test_sparse_products(make):
    rng = np.random.default_rng(0)
    matrix = make(rng)
    A = cx.operator(matrix)
    x = rng.normal(size=matrix.shape[1])
    Y = rng.normal(size=(matrix.shape[0], 2))
    assert_allclose(A @ x, matrix @ x, atol=1e-12)
    assert_allclose(jax.jit(lambda A: A.T @ Y)(A), matrix.T @ Y, atol=1e-12)
    stored = sum(leaf.size for leaf in jax.tree.leaves(A.bind(jax.typeof(x))))
    assert stored <= 3 * (matrix.nnz + matrix.shape[0]) + 4000


def test_jax_sparse_matrices_traced_or_not():
    matrix = scattered(np.random.default_rng(1)).toarray()[:45]
    padded = sparse.BCOO.fromdense(matrix, nse=np.count_nonzero(matrix) + 5)

    def entries(A):
        return cx.operator(A).todense(), cx.operator(A).diagonal()

    for given in (padded, sparse.BCSR.fromdense(matrix)):
        for dense, diagonal in (
            entries(given),
            jax.jit(entries)(given),
            jax.jit(lambda A=given: entries(A))(),
        ):
            assert_allclose(dense, matrix, atol=1e-15)
            assert_allclose(diagonal, matrix.diagonal())


def test_gradient_and_vmap_over_the_stored_values():
    rng = np.random.default_rng(2)
    matrix = scattered(rng).tocoo()
    A, x, y = cx.operator(matrix), rng.normal(size=45), rng.normal(size=60)
    assert_allclose(jax.grad(lambda A: y @ (A @ x))(A).values, y[matrix.row] * x[matrix.col])
    pair = jax.tree.map(lambda a, b: jnp.stack([a, 2 * b]), A, cx.operator(matrix.copy()))
    assert_allclose(jax.vmap(lambda A: A @ x)(pair), np.outer([1, 2], matrix @ x), atol=1e-14)


def test_a_function_with_a_shape_has_a_transpose():
    A = cx.operator(jnp.diff, shape=(2, 3))
    assert_allclose(jax.jit(lambda A: A.T.todense())(A), [[-1, 0], [1, -1], [0, 1]])


def test_a_function_is_read_afresh_at_each_call():
    class Scaler:
        def __call__(self, v):
            return self.finish(self.gains * v)

    scaler = Scaler()
    for scaler.gains, scaler.finish, x in [
        (jnp.array([1.0, 2]), jnp.positive, [1, 0.5]),
        (jnp.array([4.0, 2]), jnp.positive, [0.25, 0.5]),
        (jnp.array([4.0, 2]), lambda v: 2 * v, [0.125, 0.25]),
        (jnp.array([4.0, 2]), lambda v: 4 * v, [0.0625, 0.125]),
    ]:
        assert_allclose(cx.cg(scaler, [1, 1]).x, x)


def test_traces_are_equal_only_if_they_compute_the_same():
    relu = jax.jit(jax.nn.relu)

    def traced(inner):
        return jax.tree.structure(hoist(lambda v: jax.lax.map(inner, relu(v)), jnp.ones(20)))

    assert traced(lambda v: 2 * v) == traced(lambda v: 2 * v) != traced(lambda v: 3 * v)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (np.ones(3), ValueError, "A must be a matrix"),
        (np.ones((2, 2, 2)), ValueError, "jax.vmap"),
        (np.ones((0, 2)), ValueError, "A is empty"),
        ("matrix", TypeError, "numbers only"),
        (scipy.sparse.linalg.aslinearoperator(np.eye(2)), TypeError, "as a JAX function"),
    ],
)
def test_bad_matrices_are_named(given, error, message):
    with pytest.raises(error, match=message):
        cx.operator(given)


def test_a_huge_operator_is_not_made_dense():
    with pytest.raises(ValueError, match="past the limit"):
        cx.operator(scipy.sparse.eye_array(20_000)).todense()


def test_functions_that_differ_only_in_a_custom_rule_keep_their_own_gradients():
    def slope(gain):
        boost = jax.custom_jvp(lambda t: t)
        boost.defjvp(lambda primals, tangents: (primals[0], gain * tangents[0]))
        return jax.grad(lambda t: cx.cg(lambda v: boost(t) * v, [1]).x[0])(jnp.ones(1))

    assert_allclose([slope(1.0), slope(3.0)], [[-1], [-3]])
