"""Rounds of simulations that are focused on one observation."""

import pytest
import torch
from problems import (
    PRIOR,
    assert_close_to,
    compute_line_posterior,
    create_trainer,
    create_trainer_from_task,
    have_equal_weights,
    train_with_few_validations,
)
from sbi.utils import RestrictedPrior, get_density_thresholder
from torch.distributions import MultivariateNormal
from trainer_support import MINIMAL_ARCHITECTURE, SHALLOW_ARCHITECTURE

from sbi_cfmtr import load_posterior, refine, truncate_prior
from sbi_cfmtr.inference.proposal_correction import ProposalCorrection
from sbi_cfmtr.inference.proposals import ProposalDensity


@pytest.fixture
def half_plane_prior():
    return RestrictedPrior(PRIOR, lambda theta: theta[:, 0] > 0)


@pytest.mark.analysis
def test_truncated_rounds_match_exact_posterior(task, x_o):
    exact, log_evidence = compute_line_posterior(x_o)
    inference = create_trainer_from_task(task, 300, architecture=SHALLOW_ARCHITECTURE)
    inference.train(steps=150)
    proposal = truncate_prior(inference.build_posterior(), x_o)
    assert proposal.log_prob(exact.sample((2000,)), norm_restricted_prior=False).isfinite().all()
    assert proposal.prior_acceptance() < 0.6
    train_with_few_validations(inference.simulate(3000, proposal), steps=400)
    inference.build_posterior().save("model")
    posterior = load_posterior("model")
    assert_close_to(posterior.sample((4000,), x=x_o.flip(0)), exact)
    assert refine(posterior, task, x_o).log_evidence == pytest.approx(log_evidence, abs=0.05)
    with pytest.raises(ValueError, match="truncated around"):
        posterior.sample((1,), x=x_o[:3])
    with pytest.raises(ValueError, match="another observation"):
        inference.simulate(10, proposal, x_o=x_o[:3])


def test_rounds_with_posterior_as_proposal_match_conjugate_gaussian():
    x_o = torch.tensor([1.0, -0.5])
    inference = create_trainer(architecture=SHALLOW_ARCHITECTURE)
    proposal = PRIOR
    for _ in range(3):
        theta = proposal.sample((2000,))
        inference.append_simulations(
            theta, theta + 0.2 * torch.randn_like(theta), proposal=proposal
        )
        estimator = train_with_few_validations(inference, steps=120)
        proposal = inference.build_posterior(estimator).set_default_x(x_o)
    # Without weights, the widths would be about 0.71 of the exact ones.
    exact = MultivariateNormal(x_o / 1.04, torch.eye(2) * 0.04 / 1.04)
    assert_close_to(proposal.sample((4000,)), exact, mean=0.25, sd=0.12)
    assert inference._correction.is_clipped
    with pytest.raises(ValueError, match="valid only for it"):
        proposal.sample((1,), x=-x_o)


@pytest.mark.parametrize(("offset", "extra_sd"), [(0.5, 0), (0, 0.55)])
def test_posterior_that_leaves_covered_region_is_rejected(posterior, task, x_o, offset, extra_sd):
    proposal = posterior.set_default_x(x_o)
    theta = proposal.sample((2000,))
    x = task.simulate(theta, x_o[:, :1])
    # The simulator differs from that of the pretrained model.
    x[..., 1] += offset + extra_sd * torch.randn(x.shape[:2])
    inference = create_trainer(pretrained=posterior).append_simulations(theta, x, proposal)
    with (
        pytest.warns(UserWarning, match="outside the region.*repeated for the entire prior"),
        pytest.raises(ValueError, match="Add simulations from the prior"),
    ):
        train_with_few_validations(inference, steps=30)
    assert have_equal_weights(inference.build_posterior().estimator, posterior.estimator)


def test_shifted_posterior_is_rejected_although_clipping_thins_its_tail():
    def create_normal(shift, sd):
        return MultivariateNormal(torch.tensor([0.1 * shift, 0]), (0.1 * sd) ** 2 * torch.eye(2))

    proposal = create_normal(0, 1)
    theta = proposal.sample((2000,))
    dataset = create_trainer().append_simulations(theta, theta, proposal, x_o=theta[0])._dataset
    density = ProposalDensity(proposal, dataset.normalizer, 1)
    previous = ProposalDensity(proposal, dataset.normalizer, 0)
    correction = ProposalCorrection(dataset, 0, {1: density}, previous)
    # The first has 1.5% of its mass in the clipped region. The last is a sharper, later round.
    for shift, sd, is_rejected in ((1.0, 0.77, True), (0.2, 0.95, False), (1.3, 0.45, False)):
        posterior = ProposalDensity(create_normal(shift, sd), dataset.normalizer, 2)
        assert (correction.find_uncovered_fraction(posterior) is not None) == is_rejected


def test_training_is_repeated_without_clipping_if_posterior_leaves_region(
    posterior, task, x_o, monkeypatch
):
    monkeypatch.setattr("sbi_cfmtr.inference.proposal_correction._MAX_CLIPPED_FRACTION", 0)
    inference = create_trainer(pretrained=posterior)
    for proposal in (PRIOR, posterior.set_default_x(x_o)):
        theta = proposal.sample((500,))
        inference.append_simulations(theta, task.simulate(theta, x_o[:, :1]), proposal)
    with pytest.warns(UserWarning, match="repeated for the entire prior"):
        inference.train(steps=1)
    assert inference.finished
    assert not inference._correction.is_clipped


def test_proposal_that_misses_posterior_leaves_prior_unchanged(posterior, x_o):
    inference = create_trainer(pretrained=posterior)
    for proposal in (PRIOR, MultivariateNormal(-torch.ones(2), 0.01 * torch.eye(2))):
        inference.append_simulations(
            proposal.sample((500,)), x_o.expand(500, -1, -1), proposal, x_o=x_o
        )
    (weights,) = inference._rounds.create_correction(
        inference._dataset, 0, posterior.estimator
    ).weights
    theta = inference.get_simulations()[0][weights.simulations.multinomial(4000, replacement=True)]
    assert_close_to(theta, PRIOR, mean=0.15, sd=0.12)


@pytest.mark.analysis
def test_sbi_density_threshold_is_valid_proposal(posterior, task, x_o):
    accept = get_density_thresholder(posterior.set_default_x(x_o), 1e-3, 5000)
    proposal = RestrictedPrior(PRIOR, accept)
    theta = proposal.sample((8000,), print_rejected_frac=False)
    assert theta.std(0).max() < 0.6
    inference = create_trainer(design_columns=1, architecture=SHALLOW_ARCHITECTURE)
    inference.append_simulations(theta, task.simulate(theta, x_o[:, :1]), proposal)
    train_with_few_validations(inference, steps=400)
    draws = inference.build_posterior().sample((4000,), x=x_o)
    assert_close_to(draws, compute_line_posterior(x_o)[0], mean=0.25, sd=0.2)


def test_restricted_prior_requires_observation(half_plane_prior):
    with pytest.raises(ValueError, match="x_o="):
        create_trainer().append_simulations(torch.ones(5, 2), torch.ones(5, 2), half_plane_prior)


def test_discard_prior_samples_uses_only_truncated_rounds(half_plane_prior):
    inference = create_trainer(design_columns=0, architecture=MINIMAL_ARCHITECTURE)

    def train_for_row_counts(**arguments):
        inference.train(steps=1, **arguments)
        return inference.build_posterior().training_range.row_count_range

    inference.append_simulations(PRIOR.sample((30,)), torch.randn(30, 2, 1))
    assert train_for_row_counts(discard_prior_samples=True) == (2, 2)
    theta = PRIOR.sample((20,)).abs()
    x = torch.randn(20, 5, 1)
    inference.append_simulations(theta, x, half_plane_prior, x_o=x[0])
    assert train_for_row_counts(discard_prior_samples=True) == (5, 5)
    assert train_for_row_counts() == (2, 5)
    assert inference.get_simulations()[2][:, 0].tolist() == [True] * 30 + [False] * 20
    assert torch.equal(inference.get_simulations(starting_round=1)[0], theta)


@pytest.mark.parametrize("quantile", [-0.001, 0.02])
def test_truncate_prior_rejects_quantile_out_of_range(posterior, x_o, quantile):
    with pytest.raises(ValueError, match="quantile must be"):
        truncate_prior(posterior, x_o, quantile)


def test_truncate_prior_rejects_low_acceptance_rate(posterior, x_o, monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.posteriors.truncation._MIN_ACCEPTANCE_RATE", 0.9)
    with pytest.raises(ValueError, match=r"at least 0\.9.*`refine`"):
        truncate_prior(posterior, x_o)
