"""`sdp`. The engine solves its dual, which has one variable per constraint, not one per entry."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from convexa.core import devices, inputs
from convexa.core.control import vary_alike
from convexa.core.dense import dot, inner
from convexa.core.implicit import finite_part
from convexa.core.inputs import Array
from convexa.core.loop import Recording
from convexa.core.slopes import with_slope
from convexa.core.solution import Solution, with_dtype
from convexa.core.status import RUNNING, Status
from convexa.programs.cones.semidefinite import PSD
from convexa.programs.conic.derivative import differentiable
from convexa.programs.conic.product import Cones
from convexa.programs.conic.solve import Limits, checked_options, report, run
from convexa.programs.data import Data


class SemidefiniteDual(NamedTuple):
    """Multipliers, with C + Σ eq[i]·A[i] = psd ⪰ 0."""

    eq: jax.Array
    psd: Any


class SemidefiniteCertificate(NamedTuple):
    """`INFEASIBLE`: Σ eq[i]·A[i] ⪰ 0 and bᵀeq < 0. `UNBOUNDED`: the objective falls along `ray`."""

    eq: jax.Array
    ray: Any


class _Blocks(NamedTuple):
    """The shapes of X's blocks. The engine has the diagonal ones first, then the rest by order."""

    shapes: tuple[tuple[int, ...], ...]
    listed: bool

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shapes)), key=lambda j: (len(self.shapes[j]), self.shapes[j]))

    def cones(self) -> Cones:
        orders, counts = np.unique(
            [shape[0] for shape in self.shapes if len(shape) == 2], return_counts=True
        )
        diagonal = sum(shape[0] for shape in self.shapes if len(shape) == 1)
        return Cones(tuple(map(PSD, orders.tolist())), tuple(counts.tolist()), diagonal)

    def flatten(self, blocks: list[Any]) -> Any:
        """The entries side by side, after any leading axis. NumPy's arrays stay on the host."""
        library = np if all(isinstance(block, np.ndarray) for block in blocks) else jnp
        leading = blocks[0].shape[: blocks[0].ndim - len(self.shapes[0])]
        return library.concatenate(
            [blocks[j].reshape(*leading, np.prod(self.shapes[j])) for j in self.order], axis=-1
        )

    def restore(self, flat: jax.Array) -> Any:
        ends = np.cumsum([np.prod(self.shapes[j]) for j in self.order])[:-1]
        parts = dict(zip(self.order, jnp.split(flat, ends, axis=-1), strict=True))
        blocks = [parts[j].reshape(flat.shape[:-1] + shape) for j, shape in enumerate(self.shapes)]
        return blocks if self.listed else blocks[0]


def _dimensions(value: Any) -> int:
    return (
        1 + _dimensions(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)
    )


def _stack(name: str, value: Any) -> Any:
    """A list of matrices may hold sparse ones."""
    if not isinstance(value, list | tuple) or inputs.is_plain(value):
        return value
    return [inputs.as_array(name, part) for part in value]


def _by_block(A: Any, shapes: list[tuple[int, ...]], m: int) -> list[Any]:
    """A as one stack of m matrices per block, from that or from m lists of blocks."""
    if not isinstance(A, list | tuple):
        raise TypeError(
            "C is a list of blocks, so A must be a list too, with a stack for each block"
        )
    by_constraint = len(A) == m and all(
        isinstance(row, list | tuple) and list(map(np.shape, row)) == shapes for row in A
    )
    if by_constraint:
        return [[row[j] for row in A] for j in range(len(shapes))]
    if len(A) != len(shapes):
        raise ValueError(
            f"A must have a stack for each of C's {len(shapes)} blocks,"
            f" or a list of blocks for each of b's {m} entries"
        )
    return list(A)


def sdp(
    C: Any,
    A: Any,
    b: Array,
    *,
    offset: Array = 0,
    smooth: Array | None = None,
    method: str = "auto",
    tol: Array | None = None,
    max_iter: Array | None = None,
    init: Any = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve a semidefinite program. The options are those of `qp`.

        minimise  ⟨C, X⟩ + offset    subject to  ⟨A[i], X⟩ = b[i],  X ⪰ 0

    Args:
        C: k × k. Only symmetric parts count. A list of blocks gives a block-diagonal X, and a
            vector among them is a diagonal block.
        A: m × k × k. With blocks, a list with one such array for each, or m lists of blocks.
        b: Of length m.

    Returns:
        A `Solution` whose `x` is X, or its blocks, and whose `dual` has `eq` and `psd`.

    Example:
        >>> print(cx.sdp([[2, 1], [1, 2]], [[[1, 0], [0, 1]]], [1]).x)
        [[ 0.5 -0.5]
         [-0.5  0.5]]
    """
    listed = isinstance(C, list | tuple) and any(_dimensions(block) == 2 for block in C)
    m = inputs.vector_length("b", inputs.as_array("b", b))
    costs = list(C) if listed else [C]
    shapes = [np.shape(inputs.as_array("C", block)) for block in costs]
    names = [f"[{j}]" if listed else "" for j in range(len(costs))]
    stacks = _by_block(A, shapes, m) if listed else [A]
    given = {f"C{name}": block for name, block in zip(names, costs, strict=True)}
    given |= {f"A{name}": _stack("A", stack) for name, stack in zip(names, stacks, strict=True)}
    given |= {"b": b, "offset": offset}
    arrays, result = inputs.promote(given, tuple(given))
    for name, shape in zip(names, shapes, strict=True):
        wanted = (max((*shape[:1], 1)),) * (1 if listed and len(shape) == 1 else 2)
        inputs.require_shape(f"C{name}", arrays[f"C{name}"], wanted, "as it is symmetric")
        if not m and not arrays[f"A{name}"].size:
            arrays[f"A{name}"] = arrays[f"A{name}"].reshape(0, *shape)
        inputs.require_shape(
            f"A{name}", arrays[f"A{name}"], (m, *shape), f"to match C and the {m} entries of b"
        )
    inputs.require_shape("offset", arrays["offset"], (), "a single number")
    blocks, dtype = _Blocks(tuple(shapes), listed), arrays["b"].dtype
    inputs.refuse_past_dense_limit("this program", (sum(map(np.prod, shapes)) + m, m))
    C, A = (blocks.flatten([arrays[letter + name] for name in names]) for letter in "CA")
    options = checked_options(
        "sdp", (dtype, result), smooth, method, tol, max_iter, history, iterates, progress
    )
    return _solve(
        C, A, arrays["b"], arrays["offset"], _start(init, blocks, m, dtype), *options, blocks
    )


def _start(init: Any, blocks: _Blocks, m: int, dtype: Any) -> tuple[Any, Any] | None:
    if init is None:
        return None
    X, y = (init.x, getattr(init.dual, "eq", None)) if isinstance(init, Solution) else (init, None)
    parts = [
        inputs.cast(inputs.as_array("init", part), dtype) for part in (X if blocks.listed else [X])
    ]
    if tuple(part.shape for part in parts) != blocks.shapes:
        raise ValueError(f"init must have C's shapes, {blocks.shapes}")
    y = y if getattr(y, "shape", None) == (m,) else np.zeros(m)
    return inputs.cast(y, dtype), blocks.flatten(parts)


@devices.solver("recording", "blocks")
def _solve(
    C: jax.Array,
    A: jax.Array,
    b: jax.Array,
    offset: jax.Array,
    warm: Any,
    limits: Limits,
    recording: Recording,
    blocks: _Blocks,
) -> Solution:
    cones, m = blocks.cones(), len(b)

    def symmetric(rows: jax.Array) -> jax.Array:
        def fold(cone: PSD, block: jax.Array) -> jax.Array:
            square = block.reshape(cone.k, cone.k, -1)
            return square / 2 + square.swapaxes(0, 1) / 2

        return cones.map(rows, fold, cones.groups, rows)

    if not m:  # The engine needs a variable, even one that nothing reads.
        A, b, warm = jnp.zeros_like(C)[None], jnp.zeros(1, C.dtype), None
    C, G = symmetric(C), symmetric(-A.T)
    data, limits = vary_alike((Data(None, b, G[:0], b[:0], G, C, None, None, None, offset), limits))
    fault = jnp.where(jnp.all(jnp.isfinite(C)), RUNNING, Status.INVALID_INPUT.value)
    outcome, log = run(data, cones, warm, limits, recording, dualised=True, fault=fault)
    y, X, negated = differentiable(data, cones, limits.mu, outcome)
    value = inner(finite_part(C), X)
    value = with_slope(value, -negated) if limits.mu is None else value
    found = report((X, value, (y, finite_part(C) - dot(finite_part(G), y))), offset, outcome, log)

    (weights, ray), history = found.certificate, found.history
    if history is not None and history.x is not None:
        history = history._replace(x=blocks.restore(history.x))
    found = dataclasses.replace(
        found,
        x=blocks.restore(found.x),
        dual=SemidefiniteDual(found.dual[0][:m], blocks.restore(found.dual[1])),
        last=blocks.restore(outcome.units.to_original(cones, outcome.point.z)),
        certificate=SemidefiniteCertificate(ray[:m], blocks.restore(weights)),
        history=history,
    )
    return with_dtype(found, recording.dtype)
