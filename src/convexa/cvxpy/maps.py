"""CVXPY's lowering as sparse maps: from parameters to data, and from a solution to variables.

Its reductions only copy and scale entries, so numbered entries sent through them reveal the maps.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import cvxpy
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from cvxpy import settings

from convexa.core import inputs
from convexa.core.operators import Operator, operator
from convexa.cvxpy.program import row_blocks
from convexa.cvxpy.solver import Solver

_COMPARISONS = (cvxpy.constraints.Equality, cvxpy.constraints.Inequality)

_DENSE = 2**20
"""A matrix with more entries than this stays sparse."""


class _ParametricSolver(Solver):
    REQUIRES_PARAM_TENSORS = True

    def apply(self, problem: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters need have no values."""
        _, data, inverse = self._prepare_data_and_inv_data(problem)
        return data, inverse | {settings.OFFSET: 0.0}


class Affine(NamedTuple):
    """An array, or the entries of a sparse `pattern`, as a function of flat parameters.

    It reads only those that it depends on, so under `vmap` a shared matrix stays shared.
    """

    constant: np.ndarray
    terms: dict[int, Operator]
    pattern: Any

    def __call__(self, parameters: Sequence[jax.Array], dtype: Any) -> Any:
        parts = (
            jax.tree.map(lambda leaf: leaf.astype(dtype), term) @ parameters[i]
            for i, term in self.terms.items()
        )
        values = sum(
            (part.reshape(self.constant.shape) for part in parts), inputs.cast(self.constant, dtype)
        )
        return values if self.pattern is None else dataclasses.replace(self.pattern, values=values)


class Selection(NamedTuple):
    """An array whose entries are multiples of a vector's."""

    places: np.ndarray
    scale: np.ndarray

    def __call__(self, vector: jax.Array) -> jax.Array:
        return inputs.cast(self.scale, vector.dtype) * jnp.take(vector, self.places, axis=-1)


def _dense(value: Any) -> np.ndarray:
    return value.toarray() if scipy.sparse.issparse(value) else np.asarray(value)


class Lowered:
    """A problem's cone program, for any values of the parameters."""

    def __init__(self, problem: Any, parameters: Sequence[Any]) -> None:
        data, self._chain, self._inverse = problem.get_problem_data(
            _ParametricSolver(), enforce_dpp=True
        )
        self._program = data[settings.PARAM_PROB]
        self._problem = problem
        self._parameters = parameters
        self.dims, self._n = self._program.cone_dims, self._program.x.size
        self._m = 0 if self._program.A is None else self._program.A.shape[0] // (self._n + 1)
        self._owner, self._entry = self._sources()

    def _sources(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column of CVXPY's tensors, the parameter and its entry. The constant's is −1."""
        starts = np.cumsum([0, *(each.size for each in self._parameters)])
        numbers = {
            each.id: start + np.arange(each.size).reshape(each.shape)
            for each, start in zip(self._parameters, starts, strict=False)
        }
        for reduction in self._chain.reductions:
            numbers = reduction.param_forward(numbers)
        source = np.full(self._program.total_param_size + 1, -1)
        for key, column in self._program.param_id_to_col.items():
            if key in numbers:
                source[column : column + np.size(numbers[key])] = np.ravel(numbers[key], order="F")
        owner = np.searchsorted(starts, source, side="right") - 1
        return owner, source - starts[owner]

    def _affine(
        self, shape: tuple[int, ...], place: np.ndarray, column: np.ndarray, weight: np.ndarray
    ) -> Affine:
        size, pattern, owner = int(np.prod(shape)), None, self._owner[column]
        if len(shape) == 2 and size > _DENSE:
            stored, place = np.unique(place, return_inverse=True)
            pattern = operator(
                scipy.sparse.coo_array(
                    (np.ones(len(stored)), np.unravel_index(stored, shape)), shape
                )
            )
            size, shape = len(stored), stored.shape
        terms = {}
        for i in np.unique(owner[owner >= 0]).tolist():
            entries = (weight[owner == i], (place[owner == i], self._entry[column[owner == i]]))
            terms[i] = operator(scipy.sparse.coo_array(entries, (size, self._parameters[i].size)))
        constant = np.bincount(place[owner < 0], weight[owner < 0], size)
        return Affine(constant.reshape(shape), terms, pattern)

    def data(self) -> dict[str, Affine]:
        """`program.solve`'s data. The tensors hold (q, offset), P and [−A, b], by columns."""
        n, maps = self._n, {}

        def add(
            name: str, shape: tuple[int, ...], tensor: Any, place: Any, kept: Any, sign: int = 1
        ) -> None:
            maps[name] = self._affine(
                shape, place[kept], tensor.col[kept], sign * tensor.data[kept]
            )

        cost = self._program.q.tocoo()
        add("q", (n,), cost, cost.row, cost.row < n)
        add("offset", (), cost, cost.row - n, cost.row == n)
        if self._program.P is not None:
            P = self._program.P.tocoo()
            add("P", (n, n), P, P.row, P.data != 0)
        for (matrix, side), rows in row_blocks(self.dims, self._m).items():
            both, height = self._program.A.tocoo(), rows.stop - rows.start
            column, row = np.divmod(both.row.astype(np.int64), self._m)
            inside, row = (rows.start <= row) & (row < rows.stop), row - rows.start
            add(matrix, (height, n), both, row * n + column, inside & (column < n), -1)
            add(side, (height,), both, row, inside & (column == n))
        return maps

    def variables(self, variables: Sequence[Any]) -> tuple[Selection, ...]:
        """Each variable, from x."""
        numbers = self._program.split_solution(np.arange(1.0, self._n + 1))
        for reduction in reversed(self._chain.reductions):
            numbers = reduction.var_forward(numbers)
        found = [_dense(numbers[each.id]).reshape(each.shape, order="F") for each in variables]
        return tuple(
            Selection(np.maximum(each - 1, 0).astype(np.int32), each > 0) for each in found
        )

    def duals(self) -> tuple[Selection | None, ...]:
        """Each constraint's dual value, if it is a selection of the rows' multipliers."""
        numbers = np.arange(1.0, self._m + 1)

        def inverted(z: np.ndarray) -> dict[int, Any]:
            made = {
                "status": cvxpy.OPTIMAL,
                "x": np.zeros(self._n),
                "z": z,
                "value": 0.0,
                "figures": {},
            }
            return self._chain.invert(made, self._inverse).dual_vars

        probes = [inverted(numbers**power) for power in range(3)]

        def selection(constraint: Any) -> Selection | None:
            if constraint.id not in probes[0]:
                return None
            shape = (
                constraint.shape
                if len(constraint.args) == 1 or isinstance(constraint, _COMPARISONS)
                else -1
            )
            scale, first, second = (
                np.reshape(probe[constraint.id], shape, order="F") for probe in probes
            )
            number = np.rint(first / np.where(scale == 0, np.inf, scale))
            is_selection = np.allclose(second, scale * number**2, rtol=1e-12)
            return (
                Selection(np.maximum(number - 1, 0).astype(np.int32), scale)
                if is_selection
                else None
            )

        return tuple(map(selection, self._problem.constraints))
