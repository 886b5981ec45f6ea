"""The workflows of sbi's tutorials, with only the name of the trainer's class changed.

The accuracy of the first tutorial and of embedding nets is tested in test_trainer.py, that of the
multi-round loop in test_sequential.py, and the diagnostics in test_conformance.py. The fixture
shrinks the default network, and `max_num_epochs` shortens each training.
"""

import pickle

import pytest
import torch
from problems import PRIOR, assert_close_to, compute_line_posterior
from sbi.analysis import conditional_potential, eval_conditional_density, pairplot
from sbi.inference import MCMCPosterior, posterior_estimator_based_potential, simulate_for_sbi
from sbi.neural_nets import FlowMatchingConfig
from sbi.neural_nets.embedding_nets import CNNEmbedding, FCEmbedding, PermutationInvariantEmbedding
from sbi.utils import BoxUniform, process_prior, process_simulator
from torch.distributions import MultivariateNormal, Normal
from trainer_support import SHALLOW_ARCHITECTURE

from sbi_cfmtr import Architecture, FMPE_Transformer

MAX_TRIAL_COUNT = 6


@pytest.fixture(autouse=True)
def shrink_network(monkeypatch):
    monkeypatch.setattr(Architecture, "from_parameter_count", lambda _: SHALLOW_ARCHITECTURE)
    monkeypatch.setattr("sbi_cfmtr.training.loop._MIN_VALIDATION_INTERVAL", 200)


def test_getting_started_and_saving():
    prior, _, returns_numpy = process_prior(BoxUniform(-2 * torch.ones(3), 2 * torch.ones(3)))
    simulator = process_simulator(
        lambda theta: theta + 1 + 0.3 * torch.randn_like(theta), prior, returns_numpy
    )
    theta, x = simulate_for_sbi(simulator, prior, 200, simulation_batch_size=200)
    inference = FMPE_Transformer(prior=prior)
    estimator = inference.append_simulations(theta, x).train(max_num_epochs=3)
    posterior = inference.build_posterior()
    x_o = torch.tensor([[1.0, 1.5, 0.5]])
    samples = posterior.sample((100,), x=x_o)
    assert samples.abs().max() <= 2
    log_prob = posterior.log_prob(samples[:5], x=x_o)
    assert pairplot(samples, points=x_o - 1, limits=[[-2, 2]] * 3)[1].shape == (3, 3)

    potential, _ = posterior_estimator_based_potential(estimator, prior)
    torch.testing.assert_close(potential.bind(x_o[0])(samples[:5]), log_prob)
    # sbi combines i.i.d. trials as the product of their posteriors.
    trials = x_o + torch.tensor([[0.2], [-0.2]])
    expected = sum(posterior.log_prob(samples[:5], x=trial) for trial in trials)
    combined = potential.bind(trials, x_is_iid=True)(samples[:5])
    torch.testing.assert_close(combined + prior.log_prob(samples[:5]), expected)
    with pytest.warns(UserWarning, match="pickled"):
        stored = pickle.dumps((posterior, inference, estimator))
    loaded_posterior, loaded_inference, loaded_estimator = pickle.loads(stored)
    for loaded in (loaded_posterior, loaded_inference.build_posterior(loaded_estimator)):
        assert loaded.log_prob(samples[:5], x=x_o).equal(log_prob)


def simulate_padded_trials(theta):
    x = theta[:, None] + torch.randn(len(theta), MAX_TRIAL_COUNT, 2)
    trial_counts = torch.randint(1, MAX_TRIAL_COUNT + 1, (len(theta), 1, 1))
    return x.masked_fill(torch.arange(MAX_TRIAL_COUNT)[:, None] >= trial_counts, torch.nan)


@pytest.mark.parametrize("has_embedding_net", [False, True])
def test_iid_trials_padded_with_nan(has_embedding_net):
    config = None
    if has_embedding_net:
        net = PermutationInvariantEmbedding(FCEmbedding(2, 10, 1, 20), 10, num_layers=1)
        config = FlowMatchingConfig(embedding_net=net, z_score_condition="none")
    theta = PRIOR.sample((4000,))
    inference = FMPE_Transformer(PRIOR, config)
    inference.append_simulations(theta, simulate_padded_trials(theta), exclude_invalid_x=False)
    inference.train(max_num_epochs=5)
    posterior = inference.build_posterior()
    theta = PRIOR.sample((300,))
    x = simulate_padded_trials(theta)
    precision = 1 + x.isfinite().sum(1)
    exact = Normal(x.nansum(1) / precision, precision.rsqrt())
    # The posterior of only the first trial would have a KL divergence of 0.7.
    assert (exact.log_prob(theta).sum(1) - posterior.log_prob_batched(theta, x)[0]).mean() < 0.15
    assert posterior.sample((10,), x=x[:1]).shape == (10, 2)


def test_convolutional_embedding_net_in_two_rounds():
    grid = torch.linspace(-2, 2, 8)

    def simulate_images(theta):
        images = theta[:, :1, None] * grid[:, None] + theta[:, 1:, None] * grid
        return (images + 4 * torch.randn_like(images)).flatten(1)

    net = CNNEmbedding(input_shape=(8, 8), num_conv_layers=1, out_channels_per_layer=[2])
    inference = FMPE_Transformer(PRIOR, FlowMatchingConfig(embedding_net=net))
    x_o = simulate_images(torch.tensor([[1.5, -1.5]]))
    proposal = PRIOR
    for _ in range(2):
        theta = proposal.sample((1000,))
        inference.append_simulations(theta, simulate_images(theta), proposal=proposal)
        with pytest.warns(UserWarning, match="num_atoms.*no effect"):
            inference.train(num_atoms=10, max_num_epochs=2)
        proposal = inference.build_posterior().set_default_x(x_o)
    assert proposal.sample((10,)).shape == (10, 2)
    assert proposal.target_observation == x_o.tolist()


@pytest.mark.analysis
def test_conditional_posterior_matches_closed_form(inference, x_o):
    x = x_o[2:]
    exact, _ = compute_line_posterior(x)
    posterior = inference.build_posterior().set_default_x(x)
    condition = exact.mean + exact.stddev * torch.tensor([0.0, 1.0])
    limits = torch.tensor([[-2.0, 3.0]] * 2)
    precision = exact.precision_matrix
    mean = exact.mean[0] - precision[0, 1] / precision[0, 0] * exact.stddev[1]
    density = eval_conditional_density(posterior, condition, limits, 0, 0, resolution=101)
    assert (torch.linspace(-2, 3, 101)[density.argmax()] - mean).abs() < 0.1

    potential, transform = posterior_estimator_based_potential(posterior.estimator, PRIOR)
    potential, transform, prior = conditional_potential(potential, transform, PRIOR, condition, [0])
    sampler = MCMCPosterior(
        potential,
        prior,
        theta_transform=transform,
        num_chains=100,
        warmup_steps=3,
        init_strategy="proposal",
    )
    padded = torch.cat([x, torch.full((6, 2), torch.nan)])[None]
    draws = sampler.sample((400,), x=padded, show_progress_bars=False)
    assert_close_to(draws, MultivariateNormal(mean[None], 1 / precision[:1, :1]), mean=0.3, sd=0.2)
