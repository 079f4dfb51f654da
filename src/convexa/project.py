"""Euclidean projections: each returns the point of a convex set that is nearest to x.

An empty set, or a NaN in the data, gives NaN, with zero derivative.
"""

from convexa.programs.polyhedron import polyhedron
from convexa.sets.curved import exponential, power
from convexa.sets.entrywise import box, nonnegative
from convexa.sets.flat import affine, halfspace, hyperplane, null_space, span
from convexa.sets.intersection import correlation, intersection
from convexa.sets.knapsack import box_hyperplane, capped_simplex
from convexa.sets.monotone import monotone
from convexa.sets.quadric import ellipsoid
from convexa.sets.round import ball, soc
from convexa.sets.semidefinite import psd
from convexa.sets.simplex import l1_ball, simplex
from convexa.sets.singular import nuclear_ball, spectral_ball

__all__ = [
    "affine",
    "ball",
    "box",
    "box_hyperplane",
    "capped_simplex",
    "correlation",
    "ellipsoid",
    "exponential",
    "halfspace",
    "hyperplane",
    "intersection",
    "l1_ball",
    "monotone",
    "nonnegative",
    "nuclear_ball",
    "null_space",
    "polyhedron",
    "power",
    "psd",
    "simplex",
    "soc",
    "span",
    "spectral_ball",
]
