"""Elliptic problems whose parameter is a field, with one value at each node of a mesh."""

from .linear import EllipticLinear
from .nonlinear import EllipticNonlinear

__all__ = ["EllipticLinear", "EllipticNonlinear"]
