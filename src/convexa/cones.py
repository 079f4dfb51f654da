"""The cones of `conic`."""

from convexa.programs.cones.exponential import Exponential
from convexa.programs.cones.power import Power
from convexa.programs.cones.second_order import SecondOrder
from convexa.programs.cones.semidefinite import PSD
from convexa.programs.conic.general import Nonnegative, Zero

__all__ = ["PSD", "Exponential", "Nonnegative", "Power", "SecondOrder", "Zero"]
