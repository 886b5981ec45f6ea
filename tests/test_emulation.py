"""Training on emulated sets, and the validation that accepts or rejects its weights."""

import pytest
import torch
from problems import PRIOR, compute_line_posterior, create_trainer, have_equal_weights
from torch.distributions import Normal
from trainer_support import SHALLOW_ARCHITECTURE, InterruptingTracker

from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.surrogates import row_emulator
from sbi_cfmtr.training import stages


@pytest.fixture(autouse=True)
def shorten_emulation(monkeypatch):
    monkeypatch.setattr(stages, "_MIN_FULL_STEP_COUNT", 0)
    monkeypatch.setattr(stages, "_MAX_EMULATOR_STEP_COUNT", 150)
    monkeypatch.setattr(row_emulator, "_DEPTH", 1)


def train_on_sets(theta, x, prior=PRIOR, design_columns=0, **arguments):
    inference = create_trainer(
        prior, design_columns=design_columns, architecture=SHALLOW_ARCHITECTURE
    )
    inference.append_simulations(theta, x)
    inference.train(**{"steps": 400, "seed": 0, "validation_fraction": 0.2} | arguments)
    return inference


def sample_emulation_parameters(theta, x, **arguments):
    dataset = create_trainer().append_simulations(theta, x, **arguments)._dataset
    (source,) = dataset.create_batch_sources()
    return dataset.create_coordinate_sampler(source)(2000, RandomStream(None))


@pytest.mark.analysis
def test_emulation_reduces_kl_on_small_dataset(task):
    training_data = task.get_data(200, seed=0)
    theta, x = task.get_data(300, seed=1)
    exact_log_prob = torch.stack(
        [
            compute_line_posterior(rows[~rows.isnan().any(1)])[0].log_prob(parameters)
            for parameters, rows in zip(theta, x, strict=True)
        ]
    )
    kl = {}
    for emulate in (False, True):
        inference = train_on_sets(*training_data, design_columns=1, emulate=emulate, steps=600)
        assert inference.summary["emulated"] == [emulate]
        log_prob = inference.build_posterior(extrapolate=True).log_prob_batched(theta, x)
        kl[emulate] = (exact_log_prob - log_prob).mean()
    assert kl[True] < 0.7 * kl[False]


@pytest.mark.analysis
def test_emulation_is_rejected_for_correlated_rows():
    theta = PRIOR.sample((3000,))
    x = theta[:, None] + torch.randn(3000, 1, 2) + 0.1 * torch.randn(3000, 6, 2)
    inference = train_on_sets(theta, x)
    assert inference.summary["emulated"] == [False]
    assert inference._training.step < 300
    draws = inference.build_posterior().sample((2000,), 0.1 * torch.randn(6, 2))
    assert torch.allclose(draws.std(0), torch.tensor(0.5).sqrt(), rtol=0.15)


@pytest.mark.analysis
def test_emulation_preserves_information_in_row_count():
    theta = torch.randn(3000, 1)
    x = [torch.randn(2 if value < 0 else 3, 1) for value in theta]
    posterior = train_on_sets(theta, x, Normal(0.0, 1.0)).build_posterior()
    assert (posterior.sample((1000,), torch.randn(3, 1)) > 0).float().mean() > 0.9


def test_emulation_parameters_are_new_prior_draws():
    theta = PRIOR.sample((500,))
    z = sample_emulation_parameters(theta, theta)
    assert len(z.unique(dim=0)) == 2000
    assert z.std() == pytest.approx(1, abs=0.05)


def test_emulation_parameters_avoid_region_of_failures():
    theta = PRIOR.sample((500,))
    with pytest.warns(UserWarning, match="of 500 simulations.*excluded"):
        z = sample_emulation_parameters(theta, theta.where(theta[:, :1] < 0.5, torch.nan))
    assert z[:, 0].max() < 0.5


def test_emulation_parameters_are_resampled_without_prior_check():
    theta = 0.3 * PRIOR.sample((500,))
    z = sample_emulation_parameters(theta, theta, check_prior=False)
    assert z.std() == pytest.approx(0.3, abs=0.05)


def test_interrupted_training_on_emulated_sets_resumes(task):
    theta, x = task.get_data(500, seed=0)
    settings = {"design_columns": 1, "architecture": SHALLOW_ARCHITECTURE}
    expected = create_trainer(**settings).append_simulations(theta, x).train(steps=104, seed=0)
    # The first stage has 52 steps, and the third stage first validates after 25.
    inference = create_trainer(tracker=InterruptingTracker(52 + 25), **settings)
    with pytest.warns(UserWarning, match="interrupted.*at step 77"):
        inference.append_simulations(theta, x).train(steps=104, seed=0)
    assert have_equal_weights(inference.train(resume_training=True), expected)


def test_overfitting_first_stage_passes_its_steps_to_emulated_sets(task):
    inference = train_on_sets(
        *task.get_data(130, seed=0), design_columns=1, steps=240, stop_after_epochs=1000
    )
    training = inference._training
    assert training._simulation_loop.step < 100
    assert training.step == training.step_count == 240
