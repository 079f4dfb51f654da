"""The matrix-free engine."""
