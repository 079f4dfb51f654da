"""Exact, batched, differentiable convex solvers in pure JAX."""

from convexa import bounds, cones, diagnose, kernels, plot, project, prox
from convexa.core.operators import Operator, operator
from convexa.core.solution import Dual, History, Solution, SolverError
from convexa.core.status import Status
from convexa.descent.accelerated import accelerated_gradient
from convexa.descent.coordinate import SquaredError, coordinate_descent
from convexa.descent.gradient import gradient_descent
from convexa.descent.lbfgs import lbfgs
from convexa.descent.newton import newton
from convexa.descent.nonlinear_cg import nonlinear_cg
from convexa.descent.online import online_gradient_descent, online_step
from convexa.descent.stochastic import sgd
from convexa.descent.subgradient import subgradient
from convexa.gaussian import gaussian_kl
from convexa.linalg import precondition
from convexa.linalg.krylov import cg, chebyshev, minres, richardson, steepest_descent
from convexa.linalg.least_squares import lstsq
from convexa.linalg.logdet import logdet
from convexa.linalg.reflectors import householder, qr
from convexa.linalg.subspaces import null_space, range_space, rank
from convexa.minimization import minimize
from convexa.models.lasso import lasso, lasso_path
from convexa.models.perceptron import Perceptron, perceptron
from convexa.models.svm import SVM, svm
from convexa.programs.ball import enclosing_ball
from convexa.programs.conic.general import conic
from convexa.programs.conic.quadratic import qcqp
from convexa.programs.conic.second_order import socp
from convexa.programs.conic.semidefinite import sdp
from convexa.programs.data import Certificate
from convexa.programs.front import lp, qp
from convexa.sets.quadric import linear_over_ellipsoid, trust_region

__all__ = [
    "SVM",
    "Certificate",
    "Dual",
    "History",
    "Operator",
    "Perceptron",
    "Solution",
    "SolverError",
    "SquaredError",
    "Status",
    "accelerated_gradient",
    "bounds",
    "cg",
    "chebyshev",
    "cones",
    "conic",
    "coordinate_descent",
    "diagnose",
    "enclosing_ball",
    "gaussian_kl",
    "gradient_descent",
    "householder",
    "kernels",
    "lasso",
    "lasso_path",
    "lbfgs",
    "linear_over_ellipsoid",
    "logdet",
    "lp",
    "lstsq",
    "minimize",
    "minres",
    "newton",
    "nonlinear_cg",
    "null_space",
    "online_gradient_descent",
    "online_step",
    "operator",
    "perceptron",
    "plot",
    "precondition",
    "project",
    "prox",
    "qcqp",
    "qp",
    "qr",
    "range_space",
    "rank",
    "richardson",
    "sdp",
    "sgd",
    "socp",
    "steepest_descent",
    "subgradient",
    "svm",
    "trust_region",
]
