"""Exact, batched, differentiable convex solvers in pure JAX."""

from convexa.core.operators import Operator, operator
from convexa.core.solution import History, Solution, SolverError
from convexa.core.status import Status
from convexa.linalg import precondition
from convexa.linalg.krylov import cg, chebyshev, minres, richardson, steepest_descent
from convexa.linalg.least_squares import lstsq
from convexa.linalg.logdet import logdet
from convexa.linalg.reflectors import householder, qr
from convexa.linalg.subspaces import null_space, range_space, rank
from convexa.programs.data import Certificate, Dual
from convexa.programs.front import lp, qp

__all__ = [
    "Certificate",
    "Dual",
    "History",
    "Operator",
    "Solution",
    "SolverError",
    "Status",
    "cg",
    "chebyshev",
    "householder",
    "logdet",
    "lp",
    "lstsq",
    "minres",
    "null_space",
    "operator",
    "precondition",
    "qp",
    "qr",
    "range_space",
    "rank",
    "richardson",
    "steepest_descent",
]
