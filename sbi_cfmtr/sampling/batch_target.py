"""The unnormalized posteriors of several sets, which share each call of the model."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..priors import Normalizer
from .target import Target

#: Maps θ, (B, D), and the index of each one's set, (B,), to the log likelihoods, (B,).
type IndexedLogLikelihood = Callable[[Tensor, Tensor], Tensor]


class BatchTarget(Target):
    """A `Target` for G sets. The first axis of z consists of G equal parts, one for each set.

    Its dtype never changes, so the caller must test whether that dtype resolves each posterior.

    Args:
        normalizer: The map between z and θ, with the prior.
        log_likelihood: The log likelihood of each set.
        set_count: G.
        stream: The source of random numbers.
        dtype: The dtype in which θ is passed.

    Attributes:
        set_indices: The index of each of the G sets in `log_likelihood`.
        solve_counts: The number of solves for each of those indices. All selections share it.
    """

    def __init__(
        self,
        normalizer: Normalizer,
        log_likelihood: IndexedLogLikelihood,
        set_count: int,
        *,
        stream: RandomStream,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(
            normalizer, self._evaluate_sets, stream=stream, num_workers=None, dtype=dtype
        )
        self._log_likelihood = log_likelihood
        self.set_indices = torch.arange(set_count)
        self.solve_counts = torch.zeros(set_count, dtype=torch.long)

    @property
    def set_count(self) -> int:
        """G."""
        return len(self.set_indices)

    def select_parts(self, indices: Tensor, length: int | None = None) -> Self:
        """Return the target of `z[indices]`, for a `z` of `length`, which by default is G."""
        selection = copy.copy(self)
        selection.set_indices = self._expand_set_indices(length or self.set_count)[indices]
        return selection

    def compute_log_likelihood(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        values = z.new_full(z.shape[:-1], -torch.inf)
        is_allowed = self.normalizer.flag_allowed(z)
        mask = is_allowed if mask is None else mask & is_allowed
        if mask.any():
            set_indices = self._expand_set_indices(mask.numel())[mask.flatten()]
            values[mask] = self._evaluate_sets(self.to_theta(z[mask], self.dtype), set_indices)
        return values

    def evaluate_theta(self, theta: Tensor) -> Tensor:
        return self._evaluate_sets(theta)

    def update_precision(self, z: Tensor, log_likelihood: Tensor, beta: float = 1.0) -> bool:
        return False

    def _expand_set_indices(self, length: int) -> Tensor:
        return self.set_indices.repeat_interleave(length // self.set_count)

    def _evaluate_sets(self, theta: Tensor, set_indices: Tensor | None = None) -> Tensor:
        if set_indices is None:
            set_indices = self._expand_set_indices(len(theta))
        self.solve_counts += set_indices.bincount(minlength=len(self.solve_counts))
        with self.stream.as_global():
            values = self._log_likelihood(theta, set_indices).double()
        if (values == torch.inf).any():
            raise ValueError("The log likelihood must be below +inf.")
        return values.where(~values.isnan(), -torch.inf)
