"""Matrices that are known by their products."""

from convexa.core.operators.base import Dense, Function, Operator, transposed
from convexa.core.operators.convert import as_operator, is_operator, operator
from convexa.core.operators.products import Products

__all__ = [
    "Dense",
    "Function",
    "Operator",
    "Products",
    "as_operator",
    "is_operator",
    "operator",
    "transposed",
]
