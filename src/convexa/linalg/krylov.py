"""Iterative solvers of Hermitian systems: the functions that users call."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from convexa.core import inputs
from convexa.core.inputs import Array
from convexa.core.operators import Function, Operator, as_operator
from convexa.core.solution import Solution, with_dtype
from convexa.linalg import methods
from convexa.linalg.columns import each_column
from convexa.linalg.rounds import Limits, Method
from convexa.linalg.spectrum import extremes
from convexa.linalg.system import Settings, identity, solve_system

_MARGIN = 1.1
"""Lanczos steps underestimate the greatest eigenvalue, and that would make a method diverge."""


def cg(
    A: Any,
    b: Any,
    *,
    M: Any = None,
    tol: Array = None,
    max_iter: Array = None,
    init: Any = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve Ax = b by conjugate gradients, for a Hermitian positive definite A.

    After k steps, ‖x − x*‖_A ≤ 2((√κ − 1)/(√κ + 1))ᵏ‖x₀ − x*‖_A, where κ is MA's condition number.

    Args:
        A: An array, a sparse matrix, a function x ↦ Ax, or an operator.
        b: A vector, or a matrix of right-hand sides. If A is a function, any pytree that it takes.
        M: A preconditioner: a positive definite approximation of A⁻¹, in any of A's forms.
        tol: The relative residual to meet: by default 1e-8, or 1e-5 in float32. Only the default
            forgives a residual that is all rounding error.
        max_iter: A budget. If it runs out, the iterate reached is returned as `MAX_ITER`.
        init: An earlier `Solution`, or an x, to start from.
        history: How many iterations' values and residuals to record.
        iterates: Record x in the history too.
        progress: Show a tqdm bar.

    Returns:
        A `Solution` whose `value` is ½xᴴAx − Re bᴴx. It is differentiable in b and in A, or in the
        arrays that A closes over.

    Example:
        >>> import convexa as cx
        >>> print((11 * cx.cg([[4, 1], [1, 3]], [1, 2]).x).round(4))
        [1. 7.]
    """
    return _solve("cg", (), A, b, M, tol, max_iter, init, history, iterates, progress)


def steepest_descent(
    A: Any,
    b: Any,
    *,
    M: Any = None,
    tol: Array = None,
    max_iter: Array = None,
    init: Any = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve Ax = b by exact steps along the residual r: x ← x + (rᴴr / rᴴAr)·r. See `cg`.

    Example:
        >>> import convexa as cx
        >>> print(cx.steepest_descent([[2, 1], [1, 2]], [3, 3]).iterations)
        1
    """
    return _solve("steepest_descent", (), A, b, M, tol, max_iter, init, history, iterates, progress)


def richardson(
    A: Any,
    b: Any,
    *,
    step: Array = None,
    M: Any = None,
    tol: Array = None,
    max_iter: Array = None,
    init: Any = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve Ax = b by fixed steps: x ← x + step·M(b − Ax). See `cg` for the other arguments.

    It converges exactly when 0 < step < 2/λmax. The default is just under the best step,
    2/(λmin + λmax), from estimates of MA's eigenvalues.

    Example:
        >>> import convexa as cx
        >>> cx.Status(cx.richardson([[4, 1], [1, 3]], [1, 2], step=0.5).status).name
        'DIVERGED'
    """
    given = () if step is None else (inputs.scalar_option("step", step, may_be_zero=False),)
    return _solve("richardson", given, A, b, M, tol, max_iter, init, history, iterates, progress)


def chebyshev(
    A: Any,
    b: Any,
    *,
    bounds: tuple[Array, Array] | None = None,
    M: Any = None,
    tol: Array = None,
    max_iter: Array = None,
    init: Any = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve Ax = b by Chebyshev's acceleration of `richardson`. See `cg` for the other arguments.

    With `bounds=(low, high)` on MA's eigenvalues it meets `cg`'s guarantee for κ = high/low. By
    default they are estimated. A `low` that is too high only slows it; a low `high` can diverge.

    Example:
        >>> import convexa as cx
        >>> print((11 * cx.chebyshev([[4, 1], [1, 3]], [1, 2], bounds=(2, 5)).x).round(3))
        [1. 7.]
    """
    if bounds is not None and (not hasattr(bounds, "__len__") or len(bounds) != 2):
        raise ValueError(f"bounds must be a pair, (low, high), but is {bounds!r}")
    ends = () if bounds is None else bounds
    given = tuple(inputs.scalar_option("bounds", end, may_be_zero=False) for end in ends)
    return _solve("chebyshev", given, A, b, M, tol, max_iter, init, history, iterates, progress)


def minres(
    A: Any,
    b: Any,
    *,
    M: Any = None,
    tol: Array = None,
    max_iter: Array = None,
    init: Any = None,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve Ax = b for a Hermitian A that may be indefinite. M must be definite. See `cg`.

    Step k minimises the residual's norm over the first k Krylov directions.

    Example:
        >>> import convexa as cx
        >>> print(cx.minres([[0, 1], [1, 0]], [1, 2]).x.round(4))
        [2. 1.]
    """
    return _solve("minres", (), A, b, M, tol, max_iter, init, history, iterates, progress)


def _solve(
    name: str,
    parameters: tuple[Any, ...],
    A: Any,
    b: Any,
    M: Any,
    tol: Array,
    max_iter: Array,
    init: Any,
    history: int,
    iterates: bool,
    progress: bool,
) -> Solution:
    if inputs.is_plain(A):  # A list of numbers takes the type of b.
        A = inputs.promote({"A": A, "b": b}, ("b",), real=False)[0]["A"]
    A, M = as_operator("A", A), None if M is None else as_operator("M", M)
    init = init.x if isinstance(init, Solution) else init
    restore = None
    if A.shape is None:
        A, M, b, init, restore = _flattened(A, M, b, init)
    b, result_dtype = A.promote("b", b)
    n = A.known_shape(name)[0]
    inputs.require_shape("A", A, (n, n), "as it is Hermitian")
    if M is not None and M.shape is not None:
        inputs.require_shape("M", M, (n, n), "like A")
    inputs.require_shape("b", b, (n, *b.shape[1:2]), f"to match the {n} rows of A")
    if b.size == 0:
        raise ValueError("b has no columns")
    if init is not None:
        init = inputs.cast(inputs.as_array("init", init, real=not jnp.iscomplexobj(b)), b.dtype)
        inputs.require_shape("init", init, b.shape, "like b")
    like = jax.ShapeDtypeStruct((n,), b.dtype)
    real = jnp.finfo(b.dtype).dtype
    length = inputs.static_count("history", history)
    solution = _solve_columns(
        tuple(inputs.cast(parameter, real) for parameter in parameters),
        A.bind(like),
        Partial(identity) if M is None else M.bind(like),
        A.diagonal(),
        b,
        init,
        Limits.given(tol, max_iter, real),
        Settings(name, length, bool(iterates), bool(progress), result_dtype),
    )
    if restore is None:
        return solution
    record = solution.history
    if record is not None and record.x is not None:
        record = record._replace(x=jax.vmap(restore)(record.x))
    return dataclasses.replace(
        solution, x=restore(solution.x), last=restore(solution.last), history=record
    )


def _flattened(A: Operator, M: Operator | None, b: Any, init: Any) -> tuple[Any, ...]:
    """Restate a system over pytrees as one over flat vectors, with the way back."""
    leaves, tree = jax.tree.flatten_with_path(
        b, is_leaf=lambda part: part is None or _is_array(part)
    )
    named = {"b" + jax.tree_util.keystr(path): leaf for path, leaf in leaves if leaf is not None}
    if not named:
        raise ValueError("b is empty")
    arrays, dtype = inputs.promote(named, (), real=False)
    b = tree.unflatten(arrays.get("b" + jax.tree_util.keystr(path)) for path, _ in leaves)
    structure, shapes = jax.tree.structure(b), [part.shape for part in arrays.values()]
    ends = np.cumsum([part.size for part in arrays.values()]).tolist()

    def flatten(what: str, vector: Any) -> jax.Array:
        try:
            parts = [
                inputs.as_array(what, part, real=False) for part in structure.flatten_up_to(vector)
            ]
        except ValueError as error:
            raise ValueError(f"{what} must have the structure of b, {structure}") from error
        for part, shape in zip(parts, shapes, strict=True):
            inputs.require_shape(what, part, shape, "like b")
        return parts[0] if shapes == [(ends[0],)] else ravel_pytree(parts)[0]

    def restore(flat: jax.Array) -> Any:
        parts = jnp.split(flat, ends[:-1]) if len(ends) > 1 else [flat]
        return structure.unflatten(map(jnp.reshape, parts, shapes))

    def on_flat(name: str, given: Any) -> Any:
        if given is None or given.shape is not None:
            return given
        return Function(
            lambda v: flatten(f"{name}'s result", given.function(restore(v))), (ends[-1],) * 2
        )

    flat = flatten("b", b)
    flat = (
        flat.tolist()
        if len(named) == 1 and all(map(inputs.is_plain, named.values()))
        else flat.astype(dtype)
    )
    return (
        on_flat("A", A),
        on_flat("M", M),
        flat,
        None if init is None else flatten("init", init),
        restore,
    )


def _is_array(part: Any) -> bool:
    """A list of numbers is one array. A tuple, or a list of arrays, is a pytree."""
    return isinstance(part, list) and inputs.is_plain(part)


@functools.partial(jax.jit, static_argnames="settings")
def _solve_columns(
    parameters: tuple[jax.Array, ...],
    A: Partial,
    M: Partial,
    diagonal: jax.Array | None,
    b: jax.Array,
    init: jax.Array | None,
    limits: Limits,
    settings: Settings,
) -> Solution:
    def solve(b: jax.Array, init: jax.Array | None) -> Solution:
        method = functools.partial(_method, settings.name, parameters, jnp.zeros(b.shape, b.dtype))
        return solve_system(method, A, M, diagonal, b, init, limits, settings)

    return with_dtype(each_column(solve, b, init), settings.dtype)


def _method(
    name: str, parameters: tuple[jax.Array, ...], like: jax.Array, A: Partial, M: Partial
) -> Method:
    if name in ("richardson", "chebyshev") and not parameters:
        low, high = map(jnp.abs, extremes(A, M, like))
        high = _MARGIN * jnp.maximum(low, high)
        low = jnp.maximum(low / _MARGIN, high * jnp.finfo(high.dtype).eps)
        parameters = (low, high) if name == "chebyshev" else (2 / (low + high),)
    return _METHODS[name](A, M, *parameters)


_METHODS = {
    "cg": methods.ConjugateGradient,
    "steepest_descent": methods.SteepestDescent,
    "richardson": methods.Richardson,
    "chebyshev": methods.Chebyshev,
    "minres": methods.Minres,
}
