"""The method that `minimize` chooses."""

from convexa.core.trees import pytree
from convexa.descent.lbfgs import LBFGS
from convexa.descent.newton import Newton, UndampedNewton
from convexa.descent.problem import Method
from convexa.linalg.jacobians import DENSE_AT_NEED

_NEWTON_FIRST = 12
"""Up to this many variables, Newton's few steps cost less than L-BFGS's many."""

_PAIRS = 10


@pytree
class LBFGSThenNewton(LBFGS):
    """Once L-BFGS has cost as much as Newton's method would have, Newton's takes over."""

    def successor(self) -> Method:
        return Newton()

    def turns(self, n: int) -> int:
        return 30 + n


def method_for(n: int, unroll: bool) -> Method:
    """The fastest safe method for n variables."""
    if n <= _NEWTON_FIRST:
        return Newton() if unroll else UndampedNewton()
    return LBFGSThenNewton(_PAIRS) if n <= DENSE_AT_NEED and not unroll else LBFGS(_PAIRS)
