"""convexa behind `problem.solve`."""

import time
from typing import Any, ClassVar

import cvxpy
import jax
import numpy as np
from cvxpy import settings
from cvxpy.constraints import SOC, ExpCone, PowCone3D, SvecPSD
from cvxpy.reductions.solution import Solution, failure_solution
from cvxpy.reductions.solvers import utilities
from cvxpy.reductions.solvers.conic_solvers.conic_solver import ConicSolver
from cvxpy.utilities.psd_utils import TriangleKind

from convexa.core.status import Status
from convexa.cvxpy import program

_STATUSES = {
    Status.SOLVED: cvxpy.OPTIMAL,
    Status.MAX_ITER: cvxpy.USER_LIMIT,
    Status.INFEASIBLE: cvxpy.INFEASIBLE,
    Status.UNBOUNDED: cvxpy.UNBOUNDED,
}


class Solver(ConicSolver):
    """A solver for `problem.solve`, which passes on options such as `tol` and `method`.

    It works in float64, as CVXPY does, whatever JAX's default is. An infeasible problem's dual
    values are its certificate.

    Example:
        >>> import cvxpy as cp
        >>> from convexa.cvxpy import Solver
        >>> x = cp.Variable()
        >>> print(cp.Problem(cp.Minimize(x), [x >= 2]).solve(solver=Solver()))
        2.0
    """

    SUPPORTED_CONSTRAINTS: ClassVar = [
        *ConicSolver.SUPPORTED_CONSTRAINTS,
        SOC,
        ExpCone,
        PowCone3D,
        SvecPSD,
    ]
    EXP_CONE_ORDER: ClassVar = [0, 1, 2]
    PSD_TRIANGLE_KIND = TriangleKind.UPPER
    PSD_SQRT2_SCALING = True

    def name(self) -> str:
        return "CONVEXA"

    def import_solver(self) -> None:
        """It is imported already."""

    def cite(self, data: Any) -> str:
        return "@misc{convexa, title={convexa: differentiable convex solvers in JAX}}"

    def supports_quad_obj(self) -> bool:
        return True

    def solve_via_data(
        self, data: Any, warm_start: bool, verbose: bool, solver_opts: Any, solver_cache: Any = None
    ) -> dict[str, Any]:
        dims, A, b = data[self.DIMS], data[settings.A].tocsr(), data[settings.B]
        arrays = {"P": data.get(settings.P), "q": data[settings.C]}
        for (matrix, side), rows in program.row_blocks(dims, A.shape[0]).items():
            arrays |= {matrix: A[rows], side: b[rows]}
        options = {name: value for name, value in solver_opts.items() if name != "use_quad_obj"}
        cache, start = {} if solver_cache is None else solver_cache, time.perf_counter()
        if warm_start and self.name() in cache:
            options.setdefault("init", cache[self.name()])
        with jax.enable_x64(True):
            found = cache[self.name()] = program.solve(dims, arrays, **options)
            status = Status(int(found.status))
            z = program.row_weights(
                found.certificate if status == Status.INFEASIBLE else found.dual
            )
        if verbose:
            print(found)
        return {
            "status": _STATUSES.get(status, cvxpy.SOLVER_ERROR),
            "x": np.array(found.x),
            "z": np.array(z),
            "value": float(np.asarray(found.value)),
            "figures": {
                settings.SOLVE_TIME: time.perf_counter() - start,
                settings.NUM_ITERS: int(found.iterations),
                settings.EXTRA_STATS: found,
            },
        }

    def invert(self, solution: dict[str, Any], inverse_data: Any) -> Solution:
        status, figures = solution["status"], solution["figures"]
        rows = inverse_data[self.EQ_CONSTR] + inverse_data[self.NEQ_CONSTR]
        duals = utilities.get_dual_values(solution["z"], utilities.extract_dual_value, rows)
        if status not in settings.SOLUTION_PRESENT:
            return failure_solution(status, figures, duals if status == cvxpy.INFEASIBLE else {})
        value = solution["value"] + inverse_data[settings.OFFSET]
        return Solution(status, value, {inverse_data[self.VAR_ID]: solution["x"]}, duals, figures)
