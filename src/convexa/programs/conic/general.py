"""`conic`: a program as a list of cones."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.inputs import Array
from convexa.core.loop import Recording
from convexa.core.operators import Products
from convexa.core.solution import Solution, starting_point, with_dtype
from convexa.core.trees import STATIC, pytree
from convexa.programs.cones.exponential import Exponential
from convexa.programs.cones.power import Power
from convexa.programs.cones.second_order import SecondOrder
from convexa.programs.cones.semidefinite import PSD
from convexa.programs.conic.product import Cones
from convexa.programs.conic.solve import Limits, checked_options, solve
from convexa.programs.data import Data, equalities, inequalities, is_invalid
from convexa.programs.first_order import solve as first_order
from convexa.programs.first_order.program import Block, Pair, Program
from convexa.programs.front import sized
from convexa.programs.problem import Proof


@pytree
class Zero:
    """k equalities: s = 0."""

    k: int = dataclasses.field(metadata=STATIC)


@pytree
class Nonnegative:
    """k inequalities: s ≥ 0. An infinite b switches its row off."""

    k: int = dataclasses.field(metadata=STATIC)


class _Order(NamedTuple):
    """The engine's row i is the caller's `source[i]` times `weights[i]`. `place` leads back."""

    source: np.ndarray
    weights: np.ndarray
    place: np.ndarray


def _own_rows(cone: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a cone's block that the engine reads, and their weights."""
    if isinstance(cone, Exponential | Power):
        return np.arange(3), np.ones(3)
    if not isinstance(cone, Zero | Nonnegative | SecondOrder | PSD):
        raise TypeError(f"cones must hold cones, such as cx.cones.Nonnegative(2), but has {cone!r}")
    k = inputs.static_count("a cone's size", cone.k)
    if not isinstance(cone, PSD):
        return np.arange(k), np.ones(k)
    low, high = np.sort(np.indices((k, k)).reshape(2, -1), axis=0)
    return high * (high + 1) // 2 + low, np.where(low == high, 1, 0.5**0.5)


def _arranged(given: Sequence[Any], dtype: Any) -> tuple[_Order, int, Cones]:
    """Sort the rows: equalities, whose count is returned, inequalities, then cones by kind."""
    if not isinstance(given, list | tuple):
        raise TypeError(f"cones must be a list of cones, but is {given!r}")
    none = (None, np.zeros(0, int), np.zeros(0))
    kinds: dict[Any, list] = {Zero: [none], Nonnegative: [none]}
    total = 0
    for cone in given:
        rows, weights = _own_rows(cone)
        linear = Zero if isinstance(cone, Zero) else Nonnegative
        is_linear = isinstance(cone, Zero | Nonnegative) or len(rows) <= 1
        kinds.setdefault(linear if is_linear else (type(cone), len(rows)), []).append(
            (cone, total + rows, weights)
        )
        total += rows.max(initial=-1) + 1
    source, weights = (
        np.concatenate([entry[i] for kind in kinds.values() for entry in kind]) for i in (1, 2)
    )
    zeros, signed = (
        sum(len(entry[1]) for entry in kinds.pop(kind)) for kind in (Zero, Nonnegative)
    )
    groups = tuple(_stacked([entry[0] for entry in kind], dtype) for kind in kinds.values())
    order = _Order(source, weights.astype(dtype), np.unique(source, return_index=True)[1])
    return (
        order,
        zeros,
        Cones(groups, tuple(map(len, kinds.values())), zeros + signed),
    )


def _stacked(cones: list[Any], dtype: Any) -> Any:
    if not isinstance(cones[0], Power):
        return cones[0]
    alphas = inputs.as_array("alpha", [cone.alpha for cone in cones])
    inputs.require_shape("the power cones' alphas", alphas, (len(cones),), "one number each")
    if isinstance(alphas, np.ndarray) and not np.all((alphas > 0) & (alphas < 1)):
        raise ValueError(f"a power cone needs 0 < alpha < 1, but the alphas are {alphas}")
    return Power(inputs.cast(alphas, dtype))


def conic(
    P: Array | None,
    q: Array,
    A: Array,
    b: Array,
    cones: Sequence[Any],
    *,
    offset: Array = 0,
    smooth: Array | None = None,
    method: str = "auto",
    tol: Array | None = None,
    max_iter: Array | None = None,
    init: Solution | Array | None = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve a cone program. The options are those of `qp`.

        minimise  ½ xᵀPx + qᵀx + offset    subject to  Ax + s = b,  s in the product of the cones

    Args:
        P: Positive semidefinite, or `None`.
        cones: `cx.cones.Zero(k)`, `Nonnegative(k)`, `SecondOrder(k)`, `PSD(k)`, `Exponential()` and
            `Power(alpha)`, in the order of their rows.

    Returns:
        A `Solution` whose `dual` is the vector z in the dual cones with Px + q + Aᵀz = 0. Its
        `certificate` has `weights`, such a z with Aᵀz = 0 and bᵀz < 0, or a `ray`.

    Example:
        >>> A, b = [[0], [0], [-1]], [1, 1, 0]  # The least x with (1, 1, x) in the cone.
        >>> print(cx.conic(None, [1], A, b, [cx.cones.Exponential()]).x)
        [2.7183]
    """
    inputs.one_of("method", method, "auto", "interior_point", first_order.METHOD)
    given, n, m = sized({"P": P, "q": q, "A": A, "b": b, "offset": offset}, "q")
    by_products = first_order.is_chosen(method, given, m, n, tol, inputs.smoothing(smooth, float))
    if not by_products:
        inputs.refuse_past_dense_limit("this program", (m + n, n), first_order.ADVICE)
    arrays, result = (first_order.promote if by_products else inputs.promote)(
        given, ("q", "A", "b", "offset")
    )
    q, A, b = arrays["q"], arrays["A"], arrays["b"]
    n, m = inputs.vector_length("q", q), inputs.vector_length("b", b)
    if not (n and m):
        raise ValueError("q or b is empty: a cone program needs a variable and a row")
    inputs.require_shape("A", A, (m, n), f"to match the {m} entries of b and the {n} of q")
    inputs.require_shape("offset", arrays["offset"], (), "a single number")
    if P is not None:
        inputs.require_shape("P", arrays["P"], (n, n), f"to match the {n} entries of q")
    order, zeros, product = _arranged(cones, q.dtype)
    if len(order.place) != m:
        raise ValueError(
            f"the cones have {len(order.place)} rows, but b has {m}; PSD(k) takes k(k + 1)/2"
        )
    warm = None
    if init is not None:
        x = starting_point(init, (n,), q.dtype, "one entry per variable")
        z = getattr(init, "dual", None)
        warm = x, inputs.cast(z if getattr(z, "shape", None) == (m,) else np.zeros(m), q.dtype)
    limits, recording = checked_options(
        "conic", (q.dtype, result), smooth, "auto", tol, max_iter, history, iterates, progress
    )
    if by_products:
        arrays |= {
            "P": first_order.symmetric_part(arrays.get("P"), P, q.dtype),
            "A": Products.of(A, q.dtype),
        }
    in_order = np.array_equal(order.source, np.arange(m))
    return _solve(arrays, None if in_order else order, product, warm, limits, recording, zeros)


def _taken(times: Partial, order: _Order, x: jax.Array) -> jax.Array:
    return order.weights * times(x)[order.source]


def _spread(flipped: Partial, order: _Order, y: jax.Array) -> jax.Array:
    return flipped(jax.ops.segment_sum(order.weights * y, order.source, len(order.place)))


def _by_products(
    C: Products, data: Data, cones: Cones, warm: Any, limits: Limits, recording: Recording
) -> Solution:
    """C has the rows of both `data.b` and `data.h`."""
    P = typing.cast(Products, data.P)
    b, lower, upper = map(jnp.append, equalities(data.b), inequalities(data.h), strict=True)
    far, block = jnp.full_like(limits.tol, jnp.inf), Block(C, b, lower, upper, cones)
    fault = is_invalid(data._replace(P=None, G=data.q)) | jnp.any(
        cones.on_curved(upper == 0, b > far)
    )
    for alpha in jax.tree.leaves(cones):
        fault |= ~jnp.all((alpha > 0) & (alpha < 1))
    program = Program(P, data.q, (block,), -far, far, data.offset)
    found = first_order.run(
        program, warm and Pair(warm[0], warm[1:]), *limits[1:], fault, recording
    )
    (weights, *_), ray = found.certificate
    return dataclasses.replace(found, dual=found.dual[0], certificate=Proof(weights, ray))


@devices.solver("recording", "zeros")
def _solve(
    arrays: dict[str, Any],
    order: _Order | None,
    cones: Cones,
    warm: Any,
    limits: Limits,
    recording: Recording,
    zeros: int,
) -> Solution:
    def sort(rows: jax.Array) -> jax.Array:
        return rows if order is None else jax.vmap(jnp.multiply)(order.weights, rows[order.source])

    def restore(y: jax.Array) -> jax.Array:
        return y if order is None else (y / order.weights)[order.place]

    C = arrays["A"]
    b, h = jnp.split(sort(arrays["b"]), [zeros])
    warm = warm and (warm[0], sort(warm[1]))
    data = Data(arrays.get("P"), arrays["q"], b, b, C, h, None, None, None, arrays["offset"])
    if isinstance(C, Products):
        if order is not None:
            C = Products(
                Partial(_taken, C.times, order), Partial(_spread, C.flipped, order), C.stored
            )
        found = _by_products(C, data, cones, warm, limits, recording)
    else:
        A, G = jnp.split(sort(C), [zeros])
        found = solve(data._replace(A=A, G=G), cones, warm, limits, recording)
    proof = found.certificate._replace(weights=restore(found.certificate.weights))
    return with_dtype(
        dataclasses.replace(found, dual=restore(found.dual), certificate=proof), recording.dtype
    )
