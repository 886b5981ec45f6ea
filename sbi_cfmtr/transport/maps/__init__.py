"""Triangular and lazy transport maps: their representation, and the algorithm that fits them."""
