"""Exact, batched, differentiable convex solvers in pure JAX."""

from convexa import project, prox
from convexa.core.operators import Operator, operator
from convexa.core.solution import History, Solution, SolverError
from convexa.core.status import Status
from convexa.gaussian import gaussian_kl
from convexa.linalg import precondition
from convexa.linalg.krylov import cg, chebyshev, minres, richardson, steepest_descent
from convexa.linalg.least_squares import lstsq
from convexa.linalg.logdet import logdet
from convexa.linalg.reflectors import householder, qr
from convexa.linalg.subspaces import null_space, range_space, rank
from convexa.programs.data import Certificate, Dual
from convexa.programs.front import lp, qp
from convexa.sets.quadric import linear_over_ellipsoid, trust_region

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
    "gaussian_kl",
    "householder",
    "linear_over_ellipsoid",
    "logdet",
    "lp",
    "lstsq",
    "minres",
    "null_space",
    "operator",
    "precondition",
    "project",
    "prox",
    "qp",
    "qr",
    "range_space",
    "rank",
    "richardson",
    "steepest_descent",
    "trust_region",
]
