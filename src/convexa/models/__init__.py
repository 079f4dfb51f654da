"""Models that are fitted by a convex program."""
