"""From a program on operators to a differentiable `Solution`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.batching import one_by_one
from convexa.core.control import nan_unless, vary_alike, zero_unless
from convexa.core.dense import largest
from convexa.core.implicit import finite_part
from convexa.core.loop import Recording
from convexa.core.operators import Operator, Products, as_operator, is_operator
from convexa.core.solution import Dual, Solution, with_dtype
from convexa.core.status import Status, first_status, has_answer
from convexa.programs.conic.product import Cones
from convexa.programs.data import Certificate, Data, equalities, inequalities, is_invalid
from convexa.programs.first_order import engine
from convexa.programs.first_order.derivative import differentiable
from convexa.programs.first_order.program import Block, Pair, Program, greatest

METHOD = "first_order"
ADVICE = 'use method="first_order", which has no smooth'

_LARGE, _LOOSE = 2500, 1e-6
"""With more variables and rows than this, and a `tol` no tighter, dense engines are the slower."""


def is_chosen(method: str, given: dict[str, Any], rows: int, n: int, tol: Any, smooth: Any) -> bool:
    """Whether this engine takes a program with so many rows, bounds included."""
    if method == METHOD and smooth is not None:
        raise ValueError('smooth needs the central path: use method="auto" or "interior_point"')
    if method != "auto" or smooth is not None:
        return method == METHOD
    sparse = any(is_operator(given.get(name)) for name in "PAG")
    loose = isinstance(tol, float | np.floating) and float(tol) >= _LOOSE
    return (rows + n) * n > inputs.DENSE_LIMIT or (sparse and loose and rows + n > _LARGE)


def promote(given: dict[str, Any], required: tuple[str, ...]) -> tuple[dict[str, Any], np.dtype]:
    """`inputs.promote`, with the matrices as operators. An empty one stays an array."""
    operators = {
        name: as_operator(name, given[name])
        for name in "PAG"
        if given.get(name) is not None and (callable(given[name]) or all(np.shape(given[name])))
    }
    samples = {
        name: None if inputs.is_plain(given[name]) else each.sample()
        for name, each in operators.items()
    }
    arrays, result = inputs.promote(given | samples, required)
    return arrays | operators, result


def _both_ways(times: Partial, flipped: Partial, x: jax.Array) -> jax.Array:
    return (times(x) + flipped(x)) / 2


def symmetric_part(P: Operator | None, given: Any, dtype: Any) -> Products | None:
    """A matrix that is known to be symmetric needs one product, not two."""
    if P is None:
        return None
    if scipy.sparse.issparse(given) and not (given != given.T).nnz:
        times = P.bind(jax.ShapeDtypeStruct(given.shape[:1], dtype))
        return Products(times, times, True)
    both = Products.of(P, dtype)
    times = Partial(_both_ways, both.times, both.flipped)
    return Products(times, times, both.stored)


def run(
    program: Program,
    start: Pair | None,
    tol: jax.Array,
    max_iter: jax.Array,
    fault: jax.Array,
    recording: Recording,
) -> Solution:
    """The solution. Its `dual` and its `certificate` have the blocks' weights and the bounds'."""
    program, start, tol, max_iter, fault = vary_alike((program, start, tol, max_iter, fault))
    fixed, log = lax.stop_gradient(program), recording.log(program.q)
    blank = Pair(jnp.zeros_like(fixed.q), fixed.each(lambda block: jnp.zeros_like(block.b)))
    start = blank if start is None else jax.tree.map(finite_part, start)
    crossed = (fixed.lb > fixed.ub) | (fixed.lb == jnp.inf) | (fixed.ub == -jnp.inf)
    barred = fixed.each(lambda block: jnp.isinf(block.b).astype(block.b.dtype))
    impossible = jnp.any(crossed) | (greatest(barred, tol) > 0)
    fault = first_status(
        (fault | ~(tol > 0) | (max_iter < 0), Status.INVALID_INPUT), (impossible, Status.INFEASIBLE)
    )
    outcome, log = one_by_one(engine.solve)(
        *vary_alike(lax.stop_gradient((fixed, start, (tol, max_iter, fault), log)))
    )
    log.close(outcome.verdict.residual)

    status, (ray, weights) = outcome.status, outcome.proof
    push = jnp.where(impossible, 0, fixed.weighted_by(weights))
    sides = (
        jnp.where(jnp.isfinite(bound), jnp.maximum(sign * push, 0), 0) + crossed.astype(push.dtype)
        for bound, sign in ((fixed.lb, 1), (fixed.ub, -1))
    )
    weights = zero_unless(
        status == Status.INFEASIBLE.value, (*jax.tree.map(jnp.add, weights, barred), *sides)
    )
    size = greatest(weights, tol)
    proof = (
        tuple(part / jnp.where(size > 0, size, 1) for part in weights),
        jnp.where(status == Status.UNBOUNDED.value, ray / largest(ray), 0),
    )
    (x, y), bounds, value = differentiable(program, outcome)
    x, value, dual = nan_unless(has_answer(status), (x, value + program.offset, (*y, *bounds)))
    history = log.history and log.history._replace(value=log.history.value + fixed.offset)
    figures = (status, log.iterations, outcome.verdict.residual, finite_part(outcome.point.x))
    return Solution(x, value, dual, *figures, proof, history)


def solve_program(
    data: Any, given_P: Any, init: Any, tol: Any, max_iter: Any, recording: Recording
) -> Solution:
    """Solve a linear or quadratic program whose matrices are operators, or have no rows."""
    dtype = data.q.dtype
    rows = tuple(Products.of(C, dtype) for C in (data.A, data.G) if isinstance(C, Operator))
    vectors = data._replace(P=None, A=None, G=None)
    return _solve(
        symmetric_part(data.P, given_P, dtype), rows, vectors, init, tol, max_iter, recording
    )


@devices.solver("recording")
def _solve(
    P: Products | None,
    rows: tuple[Products, ...],
    data: Data,
    init: Any,
    tol: jax.Array,
    max_iter: jax.Array,
    recording: Recording,
) -> Solution:
    kinds = {"eq": equalities(data.b), "ineq": inequalities(data.h, data.with_full_bounds().soft)}
    kinds = {name: kind for name, kind in kinds.items() if len(kind[0])}
    far = jnp.full_like(tol, jnp.inf)
    blocks = tuple(
        Block(C, *kind, Cones((), (), 0)) for C, kind in zip(rows, kinds.values(), strict=True)
    )
    program = Program(
        P,
        data.q,
        blocks,
        -far if data.lb is None else data.lb,
        far if data.ub is None else data.ub,
        data.offset,
    )
    start = init and Pair(
        init[0],
        tuple(
            jnp.zeros_like(kind[0]) if init[1] is None else getattr(init[1], name)
            for name, kind in kinds.items()
        ),
    )
    found = run(program, start, tol, max_iter, is_invalid(data), recording)

    def named(parts: tuple[jax.Array, ...]) -> Dual:
        return Dual(
            **{"eq": data.q[:0], "ineq": data.q[:0]}
            | dict(zip((*kinds, "lb", "ub"), parts, strict=True))
        )

    weights, ray = found.certificate
    return with_dtype(
        dataclasses.replace(
            found, dual=named(found.dual), certificate=Certificate(*named(weights), ray)
        ),
        recording.dtype,
    )
