"""Which engine solves a program, and in what order. Nothing here is differentiated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.batching import in_chunks, one_by_one, where_needed
from convexa.core.control import choose
from convexa.core.dense import diagonal, epsilon, is_positive_definite, largest, reciprocal, rescale
from convexa.core.loop import Log, final_status
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs import active_set, central_path, certificates, interior_point
from convexa.programs.data import Data, is_invalid, standard_form, standard_matrices
from convexa.programs.problem import Outcome, Point, Problem, Proof

METHODS = ("auto", "active_set", "interior_point")

_SMALL_LP = 200
"""Past this many variables, pivots on a linear program take longer than interior-point steps."""


class Options(NamedTuple):
    """The traced options."""

    mu: jax.Array | None
    warm: Point | None
    tol: jax.Array
    max_iter: jax.Array


Result = tuple[Outcome, Proof, Log]


def solve(data: Data, options: Options, method: str, log: Log) -> Result:
    """Try the quick route, and pay for the careful one only where that gives no answer."""
    if options.mu is not None:
        result = one_by_one(_centre)(data, options, log)
    elif method == "active_set" or (
        method == "auto" and (data.P is not None or len(data.q) <= _SMALL_LP)
    ):
        result = _search(data, options, log)
    else:
        result = _nothing(standard_form(data), log)

    def careful(args: tuple[Data, Options, Result]) -> Result:
        return _decide(*args, use_interior_point=method != "active_set")

    unsolved = (result[0].status == RUNNING) | ~jnp.isfinite(data.offset)
    return where_needed(unsolved, careful, (data, options, result), result)


def _nothing(problem: Problem, log: Log) -> Result:
    x, y = jnp.zeros_like(problem.q), jnp.zeros_like(problem.b)
    worst = jnp.full((), jnp.inf, x.dtype)
    return Outcome(Point(x, y, y > 0), worst, worst, jnp.int32(RUNNING)), Proof(y, x), log


def _search(data: Data, options: Options, log: Log) -> Result:
    signs = data.signs()

    def prepare(matrices: Any) -> Any:
        P, C = standard_matrices(matrices, signs)
        return (P, C), active_set.prepare(P, C, len(matrices[1]))

    def finish(ready: Any, rest: tuple[Data, Options, Log]) -> Result:
        (matrices, prepared), (data, options, log) = ready, rest
        problem = standard_form(data, matrices).decide_empty_rows(prepared.empty_rows)
        guess = None if options.warm is None else options.warm.tight
        outcome, weights, log = active_set.solve(
            problem, prepared, guess, options.tol, options.max_iter, log
        )
        return outcome, Proof(weights, jnp.zeros_like(problem.q)), log

    vectors = data._replace(P=None, A=None, G=None)  # type: ignore[arg-type]
    return in_chunks(prepare, finish)(data.matrices(), (vectors, options, log))


def _with_empty_rows_decided(data: Data) -> Problem:
    problem = standard_form(data)
    return problem.decide_empty_rows(problem.C.sizes(jnp.ones_like(data.q)) == 0)


def _centre(data: Data, options: Options, log: Log) -> Result:
    problem = _with_empty_rows_decided(data)
    assert options.mu is not None
    mu = jnp.where(is_invalid(data) | ~is_convex(problem.P), jnp.nan, options.mu)
    outcome, log = central_path.solve(
        problem, data.soft is not None, mu, options.tol, options.max_iter, log
    )
    return outcome, _nothing(problem, log)[1], log


def _decide(data: Data, options: Options, known: Result, use_interior_point: bool) -> Result:
    """Give a final status to a program that has none."""
    (outcome, proof, log), (mu, warm, tol, max_iter) = known, options
    problem = _with_empty_rows_decided(data)
    invalid = is_invalid(data) | ~(tol > 0) | (max_iter < 0)
    if mu is not None:
        invalid |= ~(jnp.isfinite(mu) & (mu >= 0))

    impossible = jnp.isinf(problem.b)
    weights = jnp.where(impossible, -jnp.sign(problem.b), 0)
    weights, proved = jnp.where(impossible.any(), weights, proof.weights), impossible.any()
    proved |= certificates.is_infeasible_in_any_units(problem, weights)
    status = first_status(
        (invalid, Status.INVALID_INPUT),
        (~is_convex(problem.P), Status.NOT_CONVEX),
        (proved, Status.INFEASIBLE),
    )
    known = (outcome._replace(status=status), proof._replace(weights=weights), log)
    if use_interior_point:
        known = interior_point.solve(problem, data.soft is not None, warm, tol, max_iter, known)
    outcome, proof, log = known

    status = final_status(outcome.status, log, max_iter)
    if mu is not None:  # The program has a solution, but it is not the one that was asked for.
        status = jnp.where((status == Status.SOLVED) & (mu > 0), Status.NOT_CONVERGED, status)
    finite = jnp.isfinite(jnp.sum(outcome.point.x) + jnp.sum(outcome.point.y))
    status = jnp.where((status == Status.MAX_ITER) & ~finite, Status.NOT_CONVERGED, status)
    point = choose(finite, outcome.point, jax.tree.map(jnp.zeros_like, outcome.point))
    proof = Proof(
        jnp.where(status == Status.INFEASIBLE, proof.weights / largest(proof.weights), 0),
        jnp.where(status == Status.UNBOUNDED, proof.ray / largest(proof.ray), 0),
    )
    return outcome._replace(point=point, status=status), proof, log


def is_convex(P: jax.Array | None) -> jax.Array:
    """Whether P, scaled to a unit diagonal, is semidefinite but for rounding error."""
    if P is None:
        return jnp.bool(True)
    sizes, eps = jnp.abs(diagonal(P)), epsilon(P)
    scale = jnp.sqrt(reciprocal(jnp.maximum(sizes, eps * largest(sizes))))
    unit = rescale(scale, P, scale)
    shift = max(1e-9, 16 * eps) * jnp.maximum(largest(jnp.sum(jnp.abs(unit), axis=1)), 1)
    return is_positive_definite(unit + shift * jnp.eye(len(unit), dtype=unit.dtype))
