"""Iterative solvers of Hermitian systems: the functions that users call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core import devices, inputs
from convexa.core.closure import vector_like
from convexa.core.inputs import Array
from convexa.core.loop import Recording
from convexa.core.operators import Function, Operator, as_operator
from convexa.core.solution import Solution, with_dtype
from convexa.core.trees import Flattening
from convexa.linalg import methods
from convexa.linalg.columns import each_column
from convexa.linalg.rounds import Limits, Method
from convexa.linalg.spectrum import extremes
from convexa.linalg.system import identity, solve_system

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
        >>> print(11 * cx.cg([[4, 1], [1, 3]], [1, 2]).x)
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
        >>> print(11 * cx.chebyshev([[4, 1], [1, 3]], [1, 2], bounds=(2, 5)).x)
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
        >>> print(cx.minres([[0, 1], [1, 0]], [1, 2]).x)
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
    layout = None
    if A.shape is None:  # A function of pytrees becomes one of flat vectors.
        layout, b = Flattening.of("b", b)
        A, M = _on_flat(layout, "A", A), None if M is None else _on_flat(layout, "M", M)
        init = None if init is None else layout.flatten("init", init)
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
    real = jnp.finfo(b.dtype).dtype
    parameters = tuple(inputs.cast(parameter, real) for parameter in parameters)
    limits = Limits.given(tol, max_iter, real)
    recording = Recording.of(name, history, iterates, progress, result_dtype)
    like = vector_like(b)
    products = (A.bind(like), Partial(identity) if M is None else M.bind(like))
    solution = _solve_columns(parameters, *products, A.diagonal(), b, init, limits, recording)
    return solution if layout is None else layout.restore_solution(solution)


def _on_flat(layout: Flattening, name: str, A: Operator) -> Operator:
    if not isinstance(A, Function) or A.shape is not None:
        return A
    return Function(
        lambda flat: layout.flatten(f"{name}'s result", A.function(layout.restore(flat))),
        (layout.size, layout.size),
    )


@devices.solver("recording")
def _solve_columns(
    parameters: tuple[jax.Array, ...],
    A: Partial,
    M: Partial,
    diagonal: jax.Array | None,
    b: jax.Array,
    init: jax.Array | None,
    limits: Limits,
    recording: Recording,
) -> Solution:
    def solve(b: jax.Array, init: jax.Array | None) -> Solution:
        method = functools.partial(_method, recording.name, parameters, jnp.zeros(b.shape, b.dtype))
        return solve_system(method, A, M, diagonal, b, init, limits, recording)

    return with_dtype(each_column(solve, b, init), recording.dtype)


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
