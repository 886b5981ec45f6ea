"""A narrow mode of which the proposal covers only a part, against its closed-form mass."""

import math

import pytest
import torch
from problems import PRIOR, create_line_task
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from sbi_cfmtr.exact.proposal_sampling import sample_with_proposal
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.sampling.extra_search import search_from_outliers
from sbi_cfmtr.sampling.importance import sample_importance
from sbi_cfmtr.sampling.modes import find_optima
from sbi_cfmtr.sampling.target import Target

MODE_MASS = 0.05
DRAW_COUNT = 2000


def create_mixture(weights, means, sds):
    weights, means, sds = (torch.tensor(values).double() for values in (weights, means, sds))
    return MixtureSameFamily(Categorical(weights), Independent(Normal(means, sds), 1))


POSTERIOR = create_mixture([1 - MODE_MASS, MODE_MASS], [[0, 0], [1, 0]], [[0.05, 0.3], [3e-3, 0.3]])


class PartialProposal:
    """A proposal whose draws in the narrow mode lie below that mode's mean in the second axis."""

    density = create_mixture([0.7, 0.3], [[0, 0], [1, -0.6]], [[0.2, 0.5], [4e-3, 0.1]])

    def sample_and_log_prob(self, count, stream):
        with stream.as_global():
            z = self.density.sample((count,))
        return z, self.density.log_prob(z)


def create_target(seed):
    return Target(
        create_line_task().normalizer,
        lambda theta: POSTERIOR.log_prob(theta) - PRIOR.log_prob(theta.float()),
        stream=RandomStream(seed),
        dtype=torch.float64,
    )


def test_partly_covered_mode_gets_its_mass():
    masses = []
    for seed in range(4):
        with create_target(seed) as target:
            outcome = sample_with_proposal(target, PartialProposal(), DRAW_COUNT)
        masses.append((outcome.checked.z[:, 0] > 0.5).double().mean())
    standard_error = math.sqrt(MODE_MASS * (1 - MODE_MASS) / (len(masses) * DRAW_COUNT))
    assert torch.stack(masses).mean() == pytest.approx(MODE_MASS, abs=3.5 * standard_error)


def test_search_from_outliers_finds_partly_covered_mode():
    with create_target(0) as target:
        known = find_optima(target, torch.zeros(1, 2, dtype=torch.float64), 5)
        samples = sample_importance(target, PartialProposal(), DRAW_COUNT)
        optima = search_from_outliers(target, [samples], [known])
    assert (optima.points - torch.tensor([1, 0])).norm(dim=1).min() < 0.01
