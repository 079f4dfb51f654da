"""CVXPY problems as JAX functions, and convexa as a CVXPY solver. They need the `cvxpy` extra."""

from convexa.cvxpy.layers import LayerSolution, layer
from convexa.cvxpy.solver import Solver

__all__ = ["LayerSolution", "Solver", "layer"]
