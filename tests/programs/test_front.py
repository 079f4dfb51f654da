"""Input as users have it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import convexa as cx

PLAIN = {"P": [[2, 0], [0, 2]], "q": [-4, -3], "G": [[1, 1]], "h": [1], "lb": 0}


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        ({}, np.float64),
        ({name: np.array(value) for name, value in PLAIN.items()}, np.float64),
        (
            {"P": scipy.sparse.csr_array(PLAIN["P"]), "G": scipy.sparse.coo_matrix(PLAIN["G"])},
            np.float64,
        ),
        ({"P": BCOO.fromdense(2 * jnp.eye(2)), "G": np.ones((1, 2), bool)}, np.float64),
        ({"q": (jnp.float64(-4), -3), "A": [], "b": []}, np.float64),
        ({"q": np.float32(PLAIN["q"])}, np.float32),
        ({"q": jnp.array(PLAIN["q"], jnp.bfloat16)}, jnp.bfloat16),
    ],
)
def test_any_array_like_gives_the_same_answer(change, dtype):
    solution = cx.qp(**PLAIN | change)
    assert solution.x.dtype == solution.value.dtype == solution.dual.ineq.dtype == dtype
    assert_allclose(np.float64(solution.x), [0.75, 0.25], rtol=1e-6)


def test_float64_input_with_x64_off_gives_float32():
    with jax.enable_x64(False):
        solution = cx.qp(**{name: np.array(value, float) for name, value in PLAIN.items()})
    assert solution.x.dtype == np.float32
    assert_allclose(solution.x, [0.75, 0.25], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"P": np.eye(3)}, ValueError, r"P must have shape \(2, 2\)"),
        ({"P": np.ones((5, 2, 2))}, ValueError, "P must .* use jax.vmap"),
        ({"P": None}, TypeError, "use lp"),
        ({"q": [[1], [2]]}, ValueError, "q must be a vector"),
        ({"q": None}, TypeError, "q must hold numbers"),
        ({"q": ["a", "b"]}, TypeError, "q must hold numbers"),
        ({"q": [1j, 0]}, TypeError, "q must be real"),
        ({"q": np.ma.array([1, 2], mask=[0, 1])}, ValueError, "q has masked entries"),
        ({"G": [[1, 1], [1]]}, TypeError, "G must be a rectangular array"),
        ({"h": None}, ValueError, "h is missing"),
        ({"b": [1]}, ValueError, "A is missing"),
        ({"h": [1, 2]}, ValueError, r"G must have shape \(2, 2\)"),
        ({"lb": [0, 0, 0]}, ValueError, "lb must have shape"),
        ({"soft": [1, 1]}, ValueError, "soft must have shape"),
        ({"offset": [1, 1]}, ValueError, "offset must have shape"),
        ({"init": [1, 1, 1]}, ValueError, "init must have shape"),
        ({"method": "simplex"}, ValueError, "method must be one of"),
        ({"tol": 0}, ValueError, "tol must be positive"),
        ({"max_iter": -1}, ValueError, "max_iter must be zero or more"),
        ({"smooth": -1}, ValueError, "smooth must be zero or more"),
        ({"smooth": 1, "method": "active_set"}, ValueError, "smooth needs"),
        ({"history": True}, TypeError, "history must be a Python int"),
        ({"P": scipy.sparse.eye_array(10**5)}, ValueError, "past the limit"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        cx.qp(**PLAIN | change)


def test_a_program_too_large_to_factor_is_refused_at_once():
    with pytest.raises(ValueError, match="past the limit"):
        cx.lp(np.ones(10**5), lb=0, method="interior_point")


def test_an_empty_batch():
    slopes = jax.vmap(jax.grad(lambda q: cx.qp(**PLAIN | {"q": q}).x.sum()))
    assert jax.eval_shape(slopes, np.ones((0, 2))).shape == (0, 2)
