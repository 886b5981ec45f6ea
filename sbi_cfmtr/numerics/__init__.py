"""Numerical and validation utilities that depend on no other package."""
