"""Subclasses of torch's distributions whose density is also right where they degenerate."""

import torch
from torch import Tensor
from torch.distributions import Binomial, LogNormal, Normal
from torch.distributions.utils import lazy_property


class DegenerateNormal(Normal):
    """A normal distribution that is a point mass where `scale` is 0."""

    def log_prob(self, value: Tensor) -> Tensor:
        is_point_mass = self.scale == 0
        continuous = Normal(self.loc, self.scale.masked_fill(is_point_mass, 1), validate_args=False)
        log_prob = continuous.log_prob(value).masked_fill(is_point_mass, -torch.inf)
        return log_prob.masked_fill(is_point_mass & (value == self.loc), 0)


class DegenerateLogNormal(LogNormal):
    """A log-normal distribution that is a point mass at 0 where `loc` is -inf."""

    def log_prob(self, value: Tensor) -> Tensor:
        is_point_mass = self.loc == -torch.inf
        loc = self.loc.masked_fill(is_point_mass, 0)
        continuous = LogNormal(loc, self.scale, validate_args=False)
        log_prob = continuous.log_prob(value.where(value > 0, 1))
        log_prob = log_prob.masked_fill(is_point_mass | (value <= 0), -torch.inf)
        return log_prob.masked_fill(is_point_mass & (value == 0), 0)


class DegenerateBinomial(Binomial):
    """A binomial distribution that does not clamp `probs`, and is a point mass at 0 and at 1."""

    support = Binomial.support

    @lazy_property
    def logits(self) -> Tensor:
        """The log odds, which are finite."""
        log_success, log_failure = self._compute_log_probabilities()
        return log_success - log_failure

    def log_prob(self, value: Tensor) -> Tensor:
        failure_count = self.total_count - value
        # In float64, because the terms nearly cancel.
        log_coefficient = (
            (self.total_count.double() + 1).lgamma()
            - (value.double() + 1).lgamma()
            - (failure_count.double() + 1).lgamma()
        )
        log_success, log_failure = self._compute_log_probabilities()
        log_prob = log_coefficient.to(value) + value * log_success + failure_count * log_failure
        is_impossible = (self.probs == 0) & (value > 0) | (self.probs == 1) & (failure_count > 0)
        return log_prob.masked_fill(is_impossible, -torch.inf)

    def _compute_log_probabilities(self) -> tuple[Tensor, Tensor]:
        """Return the finite logarithms of the probabilities of a success and of a failure."""
        limits = torch.finfo(self.probs.dtype)
        log_failure = (-self.probs).clamp(min=limits.eps / 2 - 1).log1p()
        return self.probs.clamp(min=limits.tiny).log(), log_failure
