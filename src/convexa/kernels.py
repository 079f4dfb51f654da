"""The kernels of `svm`."""

from convexa.models.kernels import RBF, Linear, Polynomial, Precomputed

__all__ = ["RBF", "Linear", "Polynomial", "Precomputed"]
