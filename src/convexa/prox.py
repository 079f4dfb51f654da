"""Proximal operators: each returns argmin ½‖p − x‖² + weight·penalty(p).

A negative weight, or a NaN in the data, gives NaN, with zero derivative.
"""

from convexa.sets.entrywise import elastic_net, group_l2, l1
from convexa.sets.singular import nuclear

__all__ = ["elastic_net", "group_l2", "l1", "nuclear"]
