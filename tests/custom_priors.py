"""Priors as users implement them, outside torch's own classes."""

import math

import numpy as np
import torch
from scipy import stats
from torch import distributions, tensor


class ScipyPrior(distributions.Distribution):
    """A scalar prior with neither `support` nor `expand`."""

    def __init__(self, reference, log_offset=0.0, density=None):
        super().__init__(validate_args=False)
        self.reference = reference
        self.log_offset = log_offset
        self.density = density or reference

    def sample(self, sample_shape=()):
        return torch.as_tensor(self.reference.rvs(tuple(sample_shape))).float()

    def log_prob(self, value):
        return torch.as_tensor(self.density.logpdf(value.detach().numpy())) + self.log_offset


class NumpyPrior:
    """sbi's duck-typed prior."""

    def sample(self, sample_shape=()):
        return np.random.uniform(2, 5, (*sample_shape, 1))

    def log_prob(self, value):
        return stats.uniform(2, 3).logpdf(value)[:, 0]


class OrderedPairPrior(distributions.Distribution):
    """Uniform on 0 < a < b < 1, with a float32 matrix in a closure."""

    support = distributions.constraints.independent(distributions.constraints.unit_interval, 1)

    def __init__(self):
        super().__init__(event_shape=torch.Size([2]), validate_args=False)

    def sample(self, sample_shape=()):
        return torch.rand(*sample_shape, 2).sort(-1).values

    def log_prob(self, value):
        return torch.where(value @ tensor([-1.0, 1.0]) >= 0, math.log(2), -math.inf)


def transform_prior(base, *transforms):
    return distributions.TransformedDistribution(base, list(transforms))
