"""Trained networks compared with closed forms and quadrature."""

import math
from dataclasses import replace

import pytest
import torch
from problems import (
    assert_close_to,
    compute_line_posterior,
    create_trainer,
    create_trainer_from_task,
    train_posterior,
    train_with_few_validations,
)
from torch.distributions import (
    ExpTransform,
    Gamma,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    TransformedDistribution,
    Uniform,
)
from trainer_support import SHALLOW_ARCHITECTURE

from sbi_cfmtr import Architecture, GaussianNoise, PoissonNoise, Task


def predict_theta(theta, design):
    return theta[:, None].expand(-1, design.shape[1], -1)


def predict_squared_theta(theta, design):
    return predict_theta(theta, design) ** 2


def create_count_noise(mean, theta):
    return NegativeBinomial(20.0, logits=(mean / 20).log())


def train_conjugate_posterior():
    prior = Normal(torch.zeros(2), 1.0)
    task = Task(prior, predict_theta, None, GaussianNoise(1.0), num_rows=(1, 64))
    inference = create_trainer_from_task(task, 100_000, seed=0, architecture=SHALLOW_ARCHITECTURE)
    train_with_few_validations(
        inference, training_batch_size=256, steps=2000, seed=0, emulate=False
    )
    return inference.build_posterior()


@pytest.fixture(scope="module")
def conjugate_posterior(cached_model):
    return cached_model("conjugate", train_conjugate_posterior)


@pytest.mark.parametrize("row_count", [1, 4, 16, 64])
def test_network_matches_conjugate_posterior_at_each_row_count(conjugate_posterior, row_count):
    for _ in range(3):
        x = torch.randn(2) + torch.randn(row_count, 2)
        exact = MultivariateNormal(x.sum(0) / (row_count + 1), torch.eye(2) / (row_count + 1))
        assert_close_to(conjugate_posterior.sample((4000,), x=x), exact, mean=0.2, sd=0.1)


def test_missing_cells_add_no_information(conjugate_posterior):
    x = torch.tensor([[1.0, torch.nan]]).repeat(8, 1)
    x[0, 1] = -1.0
    exact = MultivariateNormal(torch.tensor([8 / 9, -1 / 2]), torch.tensor([1 / 9, 1 / 2]).diag())
    assert_close_to(conjugate_posterior.sample((4000,), x=x), exact, mean=0.3, sd=0.2)


@pytest.mark.analysis
def test_unscaled_counts_over_six_decades_match_quadrature():
    prior = TransformedDistribution(Uniform(0.0, math.log(1e6)), ExpTransform())
    task = Task(prior, predict_theta, None, create_count_noise, num_rows=(2, 6))
    posterior = train_posterior(task, 20_000, 600, architecture=SHALLOW_ARCHITECTURE)
    log_rates = torch.linspace(0, math.log(1e6), 20_000)[:, None]
    for rate in (3.0, 30.0, 1e3, 3e4, 5e5):
        x = task.simulate(torch.tensor([rate]), torch.empty(4, 0))[0]
        weights = task.log_likelihood(log_rates.exp(), x).softmax(0)
        mean = weights @ log_rates
        exact = MultivariateNormal(mean, (weights @ (log_rates - mean) ** 2)[None])
        assert_close_to(posterior.sample((4000,), x=x).log(), exact, mean=0.35, sd=0.25)


@pytest.mark.analysis
def test_single_large_count_matches_gamma_posterior():
    prior = TransformedDistribution(Uniform(0.0, math.log(1e6)), ExpTransform())
    theta = prior.sample((10_000, 1))
    inference = create_trainer(prior, architecture=None)
    inference.append_simulations(theta, torch.poisson(theta))
    train_with_few_validations(inference, steps=1500, seed=0, emulate=False)
    posterior = inference.build_posterior()
    # The training has a quarter of the default steps. In log θ, the last two posteriors are 1,300
    # and 2,800 times narrower than the prior.
    for count, max_kl in ((30.0, 0.02), (3e3, 0.02), (1e5, 0.06), (5e5, 0.3)):
        exact = Gamma(torch.tensor(count, dtype=torch.float64), 1.0)
        draws = exact.sample((2000, 1))
        log_prob = posterior.log_prob(draws, x=torch.tensor([count]))
        assert (exact.log_prob(draws[:, 0]) - log_prob).mean().abs() < max_kl


def test_poisson_counts_match_gamma_posterior():
    task = Task(Gamma(2.0, 0.5), predict_theta, None, PoissonNoise(), num_rows=(1, 6))
    posterior = train_posterior(task, 10_000, 400, architecture=SHALLOW_ARCHITECTURE)
    x = torch.tensor([0.0, 2.0, 1.0])
    exact = Gamma(2.0 + x.sum(), 0.5 + len(x))
    theta = exact.sample((2000, 1))
    kl = (exact.log_prob(theta[:, 0]) - posterior.log_prob(theta, x=x)).mean()
    assert abs(kl) < 0.03


@pytest.mark.analysis
def test_appended_sets_of_different_row_counts_match_exact_posterior(task, x_o):
    inference = create_trainer(design_columns=1, architecture=SHALLOW_ARCHITECTURE)
    for row_count in (2, 4, 7):
        theta = task.get_prior().sample((6000,))
        x = task.simulate(theta, task.sample_design(6000, row_count))
        inference.append_simulations(theta.numpy(), list(x.numpy()) if row_count == 4 else x)
    train_with_few_validations(inference, steps=500)
    draws = inference.build_posterior().sample((4000,), x=x_o)
    assert_close_to(draws, compute_line_posterior(x_o)[0], mean=0.25)


@pytest.mark.analysis
def test_bimodal_posterior_has_equal_modes_and_unit_mass():
    task = Task(Uniform(-2.0, 2.0), predict_squared_theta, None, GaussianNoise(0.1), num_rows=1)
    # The default velocity field, with a small encoder because each set has one row.
    architecture = replace(Architecture.from_parameter_count(1), row_width=32, row_depth=1)
    posterior = train_posterior(task, 10_000, 300, architecture=architecture)
    x = torch.tensor([1.0])
    draws = posterior.sample((4000,), x=x)
    assert float((draws > 0).float().mean()) == pytest.approx(0.5, abs=0.07)
    assert ((draws.abs() - 1).abs() < 0.2).float().mean() > 0.93
    grid = torch.linspace(-2, 2, 4001)[:, None]
    grid_spacing = 0.001
    for solver in (None, "adaptive"):
        mass = posterior.log_prob(grid, x=x, solver=solver).exp().sum() * grid_spacing
        assert float(mass) == pytest.approx(1, abs=0.01)
