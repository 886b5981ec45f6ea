"""A prior that is a Gaussian mixture in the coordinates z of another prior."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..numerics.random import RandomStream
from .gaussian_mixture import GaussianMixture
from .normalizer import Normalizer


class MixturePrior(Distribution):
    """A float64 distribution with the support and the map to z of `base`.

    Args:
        base: A result of `parse_prior`, without a constraint.
        log_weights: The attribute of the `GaussianMixture` over the free coordinates of z.
        means: Its attribute.
        inverse_roots: Its attribute.
    """

    arg_constraints: dict = {}

    def __init__(
        self, base: Distribution, log_weights: Tensor, means: Tensor, inverse_roots: Tensor
    ) -> None:
        self.base = base
        self.log_weights = log_weights
        self.means = means
        self.inverse_roots = inverse_roots
        self._normalizer = Normalizer(self, validate=False)
        super().__init__(event_shape=self._normalizer.low.shape, validate_args=False)

    @property
    def mixture(self) -> GaussianMixture:
        """The distribution of the free coordinates of z."""
        return GaussianMixture(self.log_weights, self.means, self.inverse_roots)

    @property
    def support(self) -> constraints.Constraint | None:
        return self.base.support

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape)
        theta = self._normalizer.sample_theta(shape.numel(), RandomStream(None))
        return theta.view(shape + self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self._normalizer.compute_theta_log_prior(value)
        return log_prob.where(self._normalizer.is_in_support(value), -math.inf)
