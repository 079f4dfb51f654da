import jax
import jax.numpy as jnp
import pytest

import convexa as cx


def solution(status, x):
    status = jnp.array(status)
    return cx.Solution(x, status * 1.0, None, status, status, status * 0.0, x)


BATCH = solution([0, 5, 2], jnp.array([[1, 2], [jnp.nan] * 2, [3, 4]]))


def test_only_solved_is_ok_but_a_spent_budget_has_an_x():
    assert BATCH.ok.tolist() == [True, False, False]
    assert BATCH.x_or(jnp.array([7, 8])).tolist() == [[1, 2], [7, 8], [3, 4]]
    assert BATCH.value_or(-1).tolist() == [0, -1, 2]


def test_a_fallback_spreads_over_a_pytree():
    failed = solution(4, {"w": jnp.full(2, jnp.nan), "b": jnp.array(jnp.nan)})
    assert jax.tree.map(lambda leaf: leaf.tolist(), failed.x_or(0)) == {"w": [0, 0], "b": 0}


def test_check_says_which_failed_and_what_to_try():
    solved = solution(0, jnp.ones(2))
    assert solved.check() is solved
    with pytest.raises(cx.SolverError, match=r"INFEASIBLE in 1 of 3 problems, at \[1\]: .*soft="):
        BATCH.check()
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(cx.Solution.check)(BATCH)


def test_repr_is_short():
    assert repr(BATCH).startswith(
        "Solution(status={SOLVED: 1, MAX_ITER: 1, INFEASIBLE: 1}, x=float64[3, 2],"
    )


def test_a_status_array_names_its_member():
    assert cx.Status(BATCH.status[1]) is cx.Status.INFEASIBLE
    with pytest.raises(ValueError, match="not a valid Status"):
        cx.Status(99)
