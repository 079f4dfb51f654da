"""The interior-point engine for programs with curved cones, and their front ends."""
