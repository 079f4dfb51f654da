"""`layer`."""

from collections.abc import Callable, Sequence
from typing import Any

import cvxpy
import jax
import jax.numpy as jnp

from convexa.core import devices, inputs
from convexa.core.solution import Solution, extends_solution, with_dtype
from convexa.cvxpy import program
from convexa.cvxpy.maps import Lowered


@extends_solution
class LayerSolution(Solution):
    """`x` has the variables, and `dual` CVXPY's dual value for each of the problem's constraints.

    Attributes:
        lowered: The solution of the cone program, with its certificate and history.
    """

    lowered: Solution


def layer(
    problem: Any, parameters: Sequence[Any], variables: Sequence[Any]
) -> Callable[..., LayerSolution]:
    """Turn a CVXPY problem into a pure JAX function of its parameters.

    Args:
        problem: A real, continuous problem that follows the DPP rules.
        parameters: All of its parameters, in the order of the function's arguments.
        variables: Those to return, in the order of the solution's `x`.

    Returns:
        A function of one value per parameter, which also takes the options of `conic` by keyword.
        A value of the wrong sign for its parameter gives `INVALID_INPUT`.

    Example:
        >>> import cvxpy as cp
        >>> from convexa.cvxpy import layer
        >>> x, y = cp.Variable(2), cp.Parameter(2)
        >>> nearest = layer(cp.Problem(cp.Minimize(cp.sum_squares(x - y)), [x >= 0]), [y], [x])
        >>> print(nearest([3, -1]).x[0])
        [3. 0.]
    """
    _check(problem, parameters, variables)
    try:
        lowered = Lowered(problem, parameters)
    except cvxpy.error.DPPError as error:
        raise ValueError(
            "problem is not DPP: its data must be affine in the parameters. Give a product or a"
            " function of parameters a parameter of its own, and compute its value in JAX"
        ) from error
    maps, primal, dual = lowered.data(), lowered.variables(variables), lowered.duals()
    names = [f"the value of {each.name()}" for each in parameters]
    sign = -1 if isinstance(problem.objective, cvxpy.Maximize) else 1

    @devices.solver("dtype")
    def to_data(values: list[jax.Array], dtype: Any) -> dict[str, Any]:
        flat = [_as_declared(*pair).ravel() for pair in zip(parameters, values, strict=True)]
        return {name: affine(flat, dtype) for name, affine in maps.items()}

    @devices.solver("dtype")
    def from_solution(found: Solution, dtype: Any) -> LayerSolution:
        x, last = (tuple(select(vector) for select in primal) for vector in (found.x, found.last))
        duals = tuple(select and select(program.row_weights(found.dual)) for select in dual)
        figures = (found.status, found.iterations, found.residual, last)
        return with_dtype(
            LayerSolution(x, sign * found.value, duals, *figures, lowered=found), dtype
        )

    def call(*values: Any, init: LayerSolution | None = None, **options: Any) -> LayerSolution:
        if len(values) != len(parameters):
            wanted = [each.name() for each in parameters]
            raise TypeError(f"the layer takes values for {wanted}, but got {len(values)}")
        if not isinstance(init, LayerSolution | None):
            raise TypeError("init must be an earlier solution of this layer")
        given = {
            f"{name} (argument {i})": value
            for i, (name, value) in enumerate(zip(names, values, strict=True))
        }
        arrays, result = inputs.promote(given, tuple(given))
        for (name, array), parameter in zip(arrays.items(), parameters, strict=True):
            inputs.require_shape(name, array, parameter.shape, "like its parameter")
        data = to_data(list(arrays.values()), jnp.promote_types(result, "float32"))
        found = program.solve(lowered.dims, data, init=init and init.lowered, **options)
        return from_solution(found, result)

    return call


def _check(problem: Any, parameters: Sequence[Any], variables: Sequence[Any]) -> None:
    if not isinstance(problem, cvxpy.Problem):
        raise TypeError(f"problem must be a cvxpy.Problem, but is {problem!r}")
    for name, given, own in (
        ("parameters", parameters, problem.parameters()),
        ("variables", variables, problem.variables()),
    ):
        if not isinstance(given, list | tuple):
            raise TypeError(f"{name} must be a list, but is {given!r}")
        if strangers := [each for each in given if id(each) not in map(id, own)]:
            raise ValueError(f"{name} holds {strangers}, but the problem's {name} are {own}")
    if sorted(map(id, parameters)) != sorted(map(id, problem.parameters())):
        raise ValueError(f"parameters must list each of {problem.parameters()} once")
    if problem.is_mixed_integer():
        raise ValueError("problem has integer or boolean variables; relax them to an interval")
    if any(each.is_complex() for each in (*problem.variables(), *parameters, *problem.constants())):
        raise ValueError("problem is complex; split it into its real and imaginary parts")


def _as_declared(parameter: Any, value: jax.Array) -> jax.Array:
    """The lowering relies on a parameter's sign, and reads one triangle of a symmetric one."""
    if any(parameter.attributes[kind] for kind in ("symmetric", "PSD", "NSD")):
        value = value / 2 + value.mT / 2
    if parameter.is_nonneg():
        value = jnp.where(value < 0, jnp.nan, value)
    return jnp.where(value > 0, jnp.nan, value) if parameter.is_nonpos() else value
