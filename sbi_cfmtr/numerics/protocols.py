"""Interfaces between packages that do not import each other."""

from typing import Protocol

from torch import Tensor

from .random import RandomStream


class Proposal(Protocol):
    """A normalized density in z, for importance sampling."""

    def sample_and_log_prob(self, count: int, stream: RandomStream) -> tuple[Tensor, Tensor]:
        """Return float64 draws, (count, D), and their log densities, (count,)."""
