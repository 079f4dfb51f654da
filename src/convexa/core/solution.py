"""The result that every solver returns."""

import dataclasses
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from convexa.core import inputs
from convexa.core.status import ADVICE, Status, has_answer

_INDICES_SHOWN = 5


class SolverError(RuntimeError):
    """Raised by `Solution.check` when a problem was not solved."""


class Dual(NamedTuple):
    """Multipliers, with ∇objective + Aᵀeq + Gᵀineq − lb + ub = 0 and the last three ≥ 0."""

    eq: jax.Array
    ineq: jax.Array
    lb: Any
    ub: Any


class History(NamedTuple):
    """One entry per iteration, NaN past the last. `x` is `None` unless `iterates=True`."""

    value: jax.Array
    residual: jax.Array
    x: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """The answer to one problem, or to a batch under `vmap`.

    Attributes:
        x: The solution. NaN on failure.
        value: The objective at `x`. NaN on failure.
        dual: The multipliers, named after the constraints. NaN on failure.
        status: A `Status` code.
        iterations: The steps taken.
        residual: The relative optimality error that was compared with `tol`.
        last: The last finite iterate, whatever the status. It has no derivative.
        certificate: For programs, the proof of `INFEASIBLE` or `UNBOUNDED`.
        history: With `history=N`, the first N values and residuals.
    """

    x: Any
    value: jax.Array
    dual: Any
    status: jax.Array
    iterations: jax.Array
    residual: jax.Array
    last: Any
    certificate: Any = None
    history: History | None = None

    @property
    def ok(self) -> jax.Array:
        """True for `SOLVED` and `COMPLETED`."""
        return self.status <= Status.COMPLETED

    def x_or(self, fallback: Any) -> Any:
        """`x` where there is one, else `fallback`. Safe under `grad`."""
        if isinstance(self.x, jax.Array | np.ndarray):
            return self._or(self.x, fallback)
        return jax.tree.map(self._or, self.x, jax.tree.broadcast(fallback, self.x))

    def value_or(self, fallback: ArrayLike) -> jax.Array:
        """`value` where there is one, else `fallback`. Safe under `grad`."""
        return self._or(self.value, fallback)

    def _or(self, answer: Any, fallback: ArrayLike) -> jax.Array:
        own_axes = range(self.status.ndim, answer.ndim)
        found = jnp.expand_dims(has_answer(self.status), own_axes)
        fallback = jnp.broadcast_to(jnp.asarray(fallback, answer.dtype), answer.shape)
        return jnp.where(found, answer, fallback)

    def check(self) -> Self:
        """Return this solution, or raise `SolverError` saying which problems failed and why."""
        if isinstance(self.status, jax.core.Tracer):
            raise TypeError(
                "check() needs concrete values: call it outside jit and vmap,"
                " and use .ok or .x_or(...) inside"
            )
        codes = np.asarray(self.status)
        failures = [
            f"{status.name}{_locate(codes == status)}: {advice}."
            for status, advice in ADVICE.items()
            if (codes == status).any()
        ]
        if failures:
            raise SolverError("\n".join(failures))
        return self

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("x", "value", "iterations", "residual")}
        shown = ", ".join(f"{name}={_brief(field)}" for name, field in fields.items())
        return f"Solution(status={_tally(self.status)}, {shown})"


@dataclass_transform(frozen_default=True, kw_only_default=True)
def extends_solution[S: Solution](cls: type[S]) -> type[S]:
    """Declare a `Solution` with more fields."""
    declare = dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
    return jax.tree_util.register_dataclass(declare(cls))


def with_dtype[S: Solution](solution: S, dtype: np.dtype) -> S:
    """Round what was computed in float32 to the half precision that the caller gave."""
    if dtype.itemsize >= 4:
        return solution
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if leaf.dtype == np.float32 else leaf, solution
    )


def starting_point(init: Any, shape: tuple[int, ...], dtype: DTypeLike, why: str) -> Any:
    """The x of the `init` option, which is an earlier solution or an array."""
    if init is None:
        return None
    x = inputs.as_array("init", init.x if isinstance(init, Solution) else init)
    inputs.require_shape("init", x, shape, why)
    return inputs.cast(x, dtype)


def _is_concrete(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)


def _locate(failed: np.ndarray) -> str:
    if failed.ndim == 0:
        return ""
    indices = np.argwhere(failed)
    shown = ", ".join(str(index.tolist()) for index in indices[:_INDICES_SHOWN])
    more = ", ..." if len(indices) > _INDICES_SHOWN else ""
    return f" in {len(indices)} of {failed.size} problems, at {shown}{more}"


def _tally(status: Any) -> str:
    if not _is_concrete(status):
        return repr(status)
    if status.ndim == 0:
        return Status(int(status)).name
    counted = zip(*np.unique(np.asarray(status), return_counts=True), strict=True)
    return "{" + ", ".join(f"{Status(code).name}: {count}" for code, count in counted) + "}"


def _brief(field: Any) -> str:
    if not _is_concrete(field):
        return repr(field)
    if field.ndim > 1 or field.size > 8:
        return f"{field.dtype}{list(field.shape)}"
    return np.array2string(np.asarray(field), precision=6, separator=", ", max_line_width=200)
