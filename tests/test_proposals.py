"""The weights of simulations from proposals, and the cases in which they are refused."""

import math
from contextlib import nullcontext

import pytest
import torch
from problems import PRIOR, assert_close_to, create_line_task, create_trainer
from sbi.inference import NPE, RejectionPosterior
from sbi.neural_nets import MDNConfig
from sbi.utils import BoxUniform
from torch.distributions import Exponential, MultivariateNormal, Normal
from trainer_support import MINIMAL_ARCHITECTURE

from sbi_cfmtr import FMPE_Transformer
from sbi_cfmtr.inference.proposal_mixture import estimate_log_normalizers
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.training.progress import NullTracker

NARROW_PROPOSAL = MultivariateNormal(torch.tensor([0.8, -0.5]), 0.25 * torch.eye(2))


def append_draws(inference, proposal, count, row_count=1, **arguments):
    theta = proposal.sample((count,))
    return inference.append_simulations(
        theta, torch.randn(count, row_count, 1), proposal, **arguments
    )


def create_weighted_source(inference):
    dataset = inference._dataset
    weights = inference._rounds.create_correction(dataset, 0, None).weights
    return dataset.create_batch_sources(0, weights)[0], weights[0]


def sample_batches(source):
    return [source.sample_batch(step, 256, 0, RandomStream(step)) for step in range(30)]


def assert_standard_normal(z):
    assert_close_to(z, PRIOR, mean=0.1, sd=0.08)


def test_log_normalizers_match_closed_form():
    scales = torch.tensor([1.0, 0.5, 0.1], dtype=torch.float64)
    offsets = torch.tensor([0.0, 500.0, -40.0], dtype=torch.float64)
    draws = (scales[:, None] * torch.randn(3, 4000)).flatten()
    estimate = estimate_log_normalizers(offsets[:, None] - (draws / scales[:, None]) ** 2 / 2)
    torch.testing.assert_close(estimate, offsets + scales.log(), atol=0.05, rtol=0)


def create_unnormalized_posterior():
    def compute_potential(theta, x_o):
        return NARROW_PROPOSAL.log_prob(theta) + 30

    posterior = RejectionPosterior(
        compute_potential, PRIOR, num_samples_to_find_max=1000, num_iter_to_find_max=1
    )
    return posterior.set_default_x(torch.zeros(1, 1))


def create_npe_posterior():
    theta = NARROW_PROPOSAL.sample((100,))
    npe = NPE(PRIOR, MDNConfig(), tracker=NullTracker(), show_progress_bars=False)
    npe.append_simulations(theta, torch.randn(100, 1)).train(max_num_epochs=1)
    return npe.build_posterior().set_default_x(torch.zeros(1, 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "create_proposal",
    [
        lambda: NARROW_PROPOSAL,
        lambda: Exponential(torch.ones(2)),  # Its `log_prob` is finite outside its support.
        lambda: BoxUniform(torch.zeros(2), torch.ones(2)),
        create_unnormalized_posterior,
        create_npe_posterior,
    ],
)
def test_weighted_batches_and_emulated_parameters_follow_prior(create_proposal):
    inference = append_draws(create_trainer(), PRIOR, 2000)
    source, weights = create_weighted_source(append_draws(inference, create_proposal(), 3000))
    assert source.z.mean(0).abs().max() > 0.2
    training, validation = source.split_validation(0.4)
    assert_standard_normal(torch.cat([batch.z for batch in sample_batches(training)]))
    batches = validation.create_validation_batches(256, RandomStream(0))
    assert_standard_normal(torch.cat([batch.z for batch in batches]))
    sample_coordinates = inference._dataset.create_coordinate_sampler(source, weights)
    assert_standard_normal(sample_coordinates(5000, RandomStream(0)))


def test_weighted_pools_of_task_follow_prior():
    inference = FMPE_Transformer.from_task(create_line_task(), 2000, show_progress_bars=False)
    source, _ = create_weighted_source(inference.simulate(3000, NARROW_PROPOSAL))
    training, validation = source.split_validation(0.4)
    for batches in (
        sample_batches(training),
        validation.create_validation_batches(256, RandomStream(0)),
    ):
        assert_standard_normal(torch.cat([batch.z for batch in batches]))


def test_rounds_with_different_set_sizes_each_follow_prior():
    inference = append_draws(create_trainer(design_columns=0), PRIOR, 2000)
    wide_proposal = MultivariateNormal(torch.ones(2) / 2, 4 * torch.eye(2))
    source, _ = create_weighted_source(append_draws(inference, wide_proposal, 5000, row_count=3))
    batches = sample_batches(source)
    z = torch.cat([batch.z for batch in batches])
    row_counts = torch.cat([batch.x[..., 0].isfinite().sum(1) for batch in batches])
    assert_standard_normal(z[row_counts == 1])
    assert_standard_normal(z[row_counts == 3])


@pytest.mark.parametrize("times", [(1.0, 0.0, 1.0, 0.0), (0.0, 0.5, 0.5, 1.0)])
def test_rounds_are_pooled_only_if_designs_are_equal(times):
    inference = create_trainer(design_columns=1)
    for proposal, design in ((PRIOR, (0.0, 0.0, 1.0, 1.0)), (NARROW_PROPOSAL, times)):
        x = torch.stack([torch.tensor(design).expand(500, -1), torch.randn(500, 4)], -1)
        inference.append_simulations(proposal.sample((500,)), x, proposal)
    with pytest.raises(ValueError, match="same designs") if 0.5 in times else nullcontext():
        create_weighted_source(inference)


def test_rounds_are_pooled_if_row_counts_depend_on_theta():
    inference = create_trainer(design_columns=0)
    for proposal in (PRIOR, NARROW_PROPOSAL):
        theta = proposal.sample((2000,))
        row_counts = 1 + torch.poisson(10 * theta[:, 0].sigmoid())
        inference.append_simulations(theta, [torch.rand(int(n), 1) for n in row_counts], proposal)
    source, _ = create_weighted_source(inference)
    assert_standard_normal(torch.cat([batch.z for batch in sample_batches(source)]))


def test_draws_outside_bounded_prior_are_dropped():
    prior = BoxUniform(-torch.ones(2), torch.ones(2))
    inference = append_draws(create_trainer(prior), Normal(torch.zeros(2), 0.7), 6000)
    source, _ = create_weighted_source(inference)
    assert len(source) == pytest.approx(6000 * math.erf(1 / 0.7 / math.sqrt(2)) ** 2, rel=0.03)
    assert_standard_normal(torch.cat([batch.z for batch in sample_batches(source)]))


@pytest.mark.parametrize("x_o", [None, torch.zeros(1, 1)])
@pytest.mark.parametrize("proposal", [NARROW_PROPOSAL, BoxUniform(-torch.ones(2), torch.ones(2))])
def test_proposal_that_does_not_cover_prior_needs_prior_round(proposal, x_o):
    inference = create_trainer(architecture=MINIMAL_ARCHITECTURE)
    append_draws(inference, proposal, 2000, x_o=x_o)
    with pytest.raises(ValueError, match="too noisy.*Add simulations from the prior"):
        inference.train(steps=1)
    append_draws(inference, PRIOR, 100)
    with pytest.raises(ValueError, match="too noisy"):
        inference.train(steps=1, discard_prior_samples=True)
    assert create_weighted_source(inference)[1].simulations.min() > 0


@pytest.mark.parametrize(
    "actual",
    [PRIOR, MultivariateNormal(NARROW_PROPOSAL.mean, torch.tensor([[0.25, 0.245], [0.245, 0.25]]))],
)
def test_theta_from_another_distribution_than_proposal_is_rejected(actual):
    theta = actual.sample((3000,))
    with pytest.raises(ValueError, match="does not look drawn from `proposal`"):
        create_trainer().append_simulations(theta, theta, NARROW_PROPOSAL)


def test_proposal_of_other_dimension_is_rejected():
    with pytest.raises(ValueError, match="`proposal` has 3 parameters, but the prior has 2"):
        create_trainer().append_simulations(
            torch.ones(5, 2), torch.ones(5), Normal(torch.zeros(3), 1)
        )
