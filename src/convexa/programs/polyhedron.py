"""Projection on a polyhedron, as a quadratic program."""

import jax
import jax.numpy as jnp

from convexa.core import inputs
from convexa.core.formula import formula
from convexa.core.inputs import Array
from convexa.programs.front import qp


@formula()
def polyhedron(
    x: Array,
    *,
    A: Array = None,
    b: Array = None,
    G: Array = None,
    h: Array = None,
    lb: Array = None,
    ub: Array = None,
) -> jax.Array:
    """The nearest point with Ap = b, Gp ≤ h and lb ≤ p ≤ ub, or NaN if `qp` does not certify one.

    >>> print(cx.project.polyhedron([2, 1.5], G=[[1, 1]], h=[1], lb=0))
    [0.75 0.25]
    """
    n = inputs.vector_length("x", x)
    return qp(jnp.eye(n, dtype=x.dtype), -x, A=A, b=b, G=G, h=h, lb=lb, ub=ub).x
