"""Darcy flow: a permeability field from a few measurements of pressure."""

from .task import Darcy

__all__ = ["Darcy"]
