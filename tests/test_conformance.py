"""Compatibility with sbi's tools, on sets of different row counts.

`RestrictedPrior` and its density threshold are tested in test_sequential.py.
"""

import inspect
import math

import pytest
import torch
from problems import (
    PRIOR,
    assert_close_to,
    compute_line_posterior,
    create_line_task,
    create_trainer,
    train_posterior,
)
from sbi.analysis import conditional_corrcoeff, pairplot
from sbi.diagnostics import LC2ST, calc_misspecification_mmd, check_tarp, run_sbc, run_tarp
from sbi.inference import (
    FMPE,
    EnsemblePosterior,
    ImportanceSamplingPosterior,
    MCMCPosterior,
    simulate_for_sbi,
)
from sbi.inference.posteriors import VectorFieldPosteriorParameters
from sbi.utils import process_prior, process_simulator

from sbi_cfmtr import FMPE_Transformer, pack_sets
from sbi_cfmtr.inference.arguments import IGNORED_TRAIN_ARGUMENTS


@pytest.mark.parametrize("is_batched", [True, False])
def test_run_sbc_gives_uniform_ranks_for_all_sets(posterior, task, is_batched):
    theta, x = task.get_data(150)
    ranks, _ = run_sbc(theta, pack_sets(x), posterior, 100, use_batched_sampling=is_batched)
    assert ranks.shape == (150, 2)
    assert (ranks.sort(0).values / 100 - torch.linspace(0, 1, 150)[:, None]).abs().max() < 0.15


def test_run_tarp_gives_nominal_coverage_for_all_sets(posterior, task):
    theta, x = task.get_data(300)
    coverage, levels = run_tarp(theta, pack_sets(x), posterior, num_posterior_samples=100)
    assert len(levels) == 301
    assert check_tarp(coverage, levels, 300)[1] > 0.01


@pytest.mark.filterwarnings("ignore:Stochastic")
def test_lc2st_detects_shifted_draws(posterior, task):
    theta, x = task.get_data(600)
    packed = pack_sets(x)
    settings = {"hidden_layer_sizes": (16,), "learning_rate_init": 0.03, "max_iter": 40}
    statistics = []
    for shift in (0, 2):
        draws = posterior.sample_batched((1,), x=packed)[0] + shift
        lc2st = LC2ST(theta, packed, draws, classifier_kwargs=settings)
        lc2st.train_on_observed_data(seed=0, verbosity=0)
        assert len(lc2st.x_p) == 600
        local_draws = posterior.sample((300,), x=packed[0]) + shift
        statistics.append(lc2st.get_statistic_on_observed_data(local_draws, packed[0]))
    assert statistics[1] > 3 * statistics[0]


def test_embedding_mmd_detects_misspecified_noise(inference, task):
    x = task.get_data(400)[1]
    p_values = [
        calc_misspecification_mmd(observed, x, inference, mode="embedding", n_shuffle=100)[0]
        for observed in (task.get_data(40)[1], create_line_task(sd=5.0).get_data(40)[1])
    ]
    assert p_values[1] < 0.02 < p_values[0]


def test_pairplot_and_conditional_corrcoeff_accept_posterior(posterior, x_o):
    x = x_o[2:]
    posterior.set_default_x(x)
    assert pairplot(posterior.sample((300,)))[1].shape == (2, 2)
    exact, _ = compute_line_posterior(x)
    limits = torch.tensor([[-2.0, 3.0]] * 2)
    correlation = conditional_corrcoeff(posterior, limits, exact.mean[None])[0, 1]
    assert abs(correlation - exact.covariance_matrix[0, 1] / exact.stddev.prod()) < 0.05


def test_importance_sampling_posterior_matches_closed_form(posterior, task, x_o):
    def compute_potential(theta, x_o):
        return task.log_likelihood(theta, x_o) + PRIOR.log_prob(theta)

    proposal = posterior.set_default_x(x_o)
    sampler = ImportanceSamplingPosterior(compute_potential, proposal, method="sir")
    draws = sampler.sample((2000,), x=x_o, oversampling_factor=4)
    assert_close_to(draws, compute_line_posterior(x_o)[0], mean=0.1)


@pytest.mark.analysis
def test_mcmc_on_potential_matches_closed_form(inference, x_o):
    posterior = inference.build_posterior(solver=1)  # One step resolves this Gaussian posterior.
    sampler = MCMCPosterior(
        posterior.potential_fn, PRIOR, num_chains=50, warmup_steps=5, init_strategy="proposal"
    )
    draws = sampler.sample((1000,), x=x_o, show_progress_bars=False)
    assert_close_to(draws, compute_line_posterior(x_o)[0], mean=0.25, sd=0.2)


def test_ensemble_posterior_is_weighted_mixture_of_members(posterior, task, x_o):
    exact, _ = compute_line_posterior(x_o)
    members = [posterior, train_posterior(task, 200, 1)]  # The second is nearly untrained.
    weights = torch.tensor([0.8, 0.2])
    ensemble = EnsemblePosterior(members, weights).set_default_x(x_o)
    draws = ensemble.sample((3000,))
    log_probs = torch.stack([member.log_prob(draws, x_o) for member in members], 1)
    expected = (log_probs + weights.log()).logsumexp(1)
    assert (expected - log_probs.logsumexp(1) + math.log(2)).abs().mean() > 0.2
    assert torch.allclose(ensemble.log_prob(draws), expected, atol=1e-5)
    # Resampling with these weights recovers the first member only if the draws follow `expected`.
    importance_weights = (log_probs[:, 0] - expected).exp()
    assert float(importance_weights.mean()) == pytest.approx(1, abs=0.03)
    assert_close_to(draws[importance_weights.multinomial(3000, replacement=True)], exact)
    assert ensemble.sample_batched((4,), x=task.get_data(7)[1]).shape == (4, 7, 2)


def test_trainer_accepts_output_of_simulate_for_sbi(task):
    prior, dim, is_numpy = process_prior(task.get_prior())
    simulator = process_simulator(task.get_simulator(), prior, is_numpy)
    theta, x = simulate_for_sbi(simulator, prior, 60, show_progress_bar=False)
    assert create_trainer(prior).append_simulations(theta, x).get_simulations()[0].shape == (
        60,
        dim,
    )


def test_trainer_accepts_every_argument_of_fmpe():
    for name in ("__init__", "train", "build_posterior", "append_simulations"):
        expected = set(inspect.signature(getattr(FMPE, name)).parameters)
        actual = set(inspect.signature(getattr(FMPE_Transformer, name)).parameters)
        assert expected <= actual | (IGNORED_TRAIN_ARGUMENTS if name == "train" else set())
    with pytest.warns(FutureWarning, match="logging_level"):
        inference = create_trainer(
            density_estimator=None, summary_writer=None, logging_level="INFO"
        )
    with pytest.raises(TypeError, match="as `vf_estimator` instead"):
        create_trainer(density_estimator="mlp")
    theta = PRIOR.sample((100,))
    inference.append_simulations(theta, theta).train(steps=1)
    parameters = VectorFieldPosteriorParameters(max_sampling_batch_size=10)
    posterior = inference.build_posterior(posterior_parameters=parameters)
    assert posterior.sample((20,), theta[0]).shape == (20, 2)
    with pytest.warns(UserWarning, match="neural_ode_kwargs.*solver="):
        inference.build_posterior(None, None, "ode", {"neural_ode_kwargs": {"atol": 1e-9}})
    with pytest.raises(TypeError, match="must be VectorFieldPosteriorParameters"):
        inference.build_posterior(posterior_parameters={})


@pytest.mark.parametrize("device", ["mps", "mps:0", torch.device("mps")])
def test_device_without_float64_is_rejected(device):
    with pytest.raises(ValueError, match="does not support float64"):
        create_trainer(device=device)


@pytest.mark.parametrize("device", ["cuda:99", "tpu"])
def test_unavailable_device_is_rejected(device):
    with pytest.raises(ValueError, match=f'The device "{device}" is not available: '):
        create_trainer(device=device)
