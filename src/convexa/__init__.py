"""Exact, batched, differentiable convex solvers in pure JAX."""

from convexa.core.solution import History, Solution, SolverError
from convexa.core.status import Status
from convexa.programs.data import Certificate, Dual
from convexa.programs.front import lp, qp

__all__ = ["Certificate", "Dual", "History", "Solution", "SolverError", "Status", "lp", "qp"]
