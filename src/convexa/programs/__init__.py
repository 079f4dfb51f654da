"""Convex programs: front ends, one standard form, the engines and one derivative."""
