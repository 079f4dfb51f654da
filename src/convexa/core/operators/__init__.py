"""Matrices that are known by their products."""

from convexa.core.operators.base import Dense, Function, Operator, transposed
from convexa.core.operators.convert import as_operator, is_operator, operator

__all__ = [
    "Dense",
    "Function",
    "Operator",
    "as_operator",
    "is_operator",
    "operator",
    "transposed",
]
