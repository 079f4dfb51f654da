"""How a solve ended."""

import enum

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """The code in `Solution.status`, one per problem."""

    SOLVED = 0
    COMPLETED = 1
    MAX_ITER = 2
    NOT_CONVERGED = 3
    DIVERGED = 4
    INFEASIBLE = 5
    UNBOUNDED = 6
    NOT_CONVEX = 7
    INVALID_INPUT = 8

    @classmethod
    def _missing_(cls, value: object) -> Status | None:
        """Let `Status(solution.status)` work: an enum does not look up an array by equality."""
        return next((status for status in cls if status == value), None)


RUNNING = -1
"""The code of a problem that has no verdict yet. It never reaches the caller."""

ADVICE = {
    Status.MAX_ITER: "the budget ran out; raise max_iter or leave it unset",
    Status.NOT_CONVERGED: (
        "the optimality conditions could not be met to tol;"
        " try float64, a larger tol, or data of like sizes"
    ),
    Status.DIVERGED: "the iterates grew without bound; shorten the step, or check the problem",
    Status.INFEASIBLE: (
        "no point meets the constraints; in a program `certificate` weights the rows that"
        " conflict and soft= turns them into penalties, and an SVM needs a finite C"
    ),
    Status.UNBOUNDED: (
        "the objective falls for ever along `certificate.ray`; add a bound or some curvature"
    ),
    Status.NOT_CONVEX: (
        "the matrix has a negative eigenvalue, or a zero one where it must be definite;"
        " check its sign, or shift it"
    ),
    Status.INVALID_INPUT: (
        "the data hold a NaN, an infinity that means nothing, a negative option, or a matrix that"
        " should be symmetric and is not, or f or its gradient is not finite at x0; check what"
        " computes them"
    ),
}


def first_status(*cases: tuple[ArrayLike, ArrayLike], otherwise: ArrayLike = RUNNING) -> jax.Array:
    """The status of the first (condition, status) pair whose condition holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status


def has_answer(status: jax.Array) -> jax.Array:
    """Whether a solve with this status returns numbers, not NaN."""
    return status <= Status.MAX_ITER
