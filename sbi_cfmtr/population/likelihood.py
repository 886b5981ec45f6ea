"""The interface through which the chains evaluate the likelihood of each group."""

from typing import Protocol

from torch import Tensor


class Likelihood(Protocol):
    """The likelihoods of G groups, each up to a constant factor.

    Attributes:
        solve_count: The number of parameter vectors at which the model was evaluated.
    """

    solve_count: int

    def __call__(self, theta: Tensor, mask: Tensor) -> Tensor:
        """Compute the float64 log likelihoods, (C, G), at `theta`, (C, G, D).

        They are -inf where the model fails, and where `mask`, (C, G), is False.
        """
