"""The interface of `FMPE_Transformer`."""

import math
import os
import random

import numpy as np
import pytest
import torch
from problems import (
    PRIOR,
    assert_close_to,
    create_trainer,
    create_trainer_from_task,
    have_equal_weights,
    predict_line,
    sample_times,
)
from sbi.inference import FMPE
from sbi.neural_nets import FlowMatchingConfig, posterior_flow_nn
from torch import nn
from torch.distributions import MultivariateNormal, Normal
from trainer_support import MINIMAL_ARCHITECTURE, SHALLOW_ARCHITECTURE, reduce_validation_sets

from sbi_cfmtr import Task, load_posterior


def create_vector_trainer(**settings):
    theta = torch.randn(60, 2, generator=torch.Generator().manual_seed(1))
    trainer = create_trainer(architecture=MINIMAL_ARCHITECTURE, **settings)
    return trainer.append_simulations(theta, theta.flip(1))


def get_global_random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def test_sbi_script_learns_gaussian_posterior_and_writes_no_files():
    theta = PRIOR.sample((8000,))
    inference = create_trainer()
    assert isinstance(inference, FMPE)
    estimator = inference.append_simulations(theta, theta + torch.randn_like(theta)).train(
        training_batch_size=200, max_num_epochs=8, show_train_summary=True
    )
    posterior = inference.build_posterior(estimator).set_default_x(torch.ones(1, 2))
    expected = MultivariateNormal(torch.ones(2) / 2, torch.eye(2) / 2)
    assert_close_to(posterior.sample((4000,)), expected)
    assert torch.equal(inference.get_simulations()[0], theta)
    assert inference.get_simulations()[1].shape == (8000, 2)
    # The loss estimates the posterior's entropy, 0.69 nats below the prior's, from 400 sets.
    (best_loss,) = inference.summary["best_validation_loss"]
    assert best_loss == pytest.approx(float(expected.entropy()), abs=3 / math.sqrt(400))
    assert os.listdir() == []


def test_sets_of_equal_length_require_design_columns():
    theta = PRIOR.sample((50,))
    x = torch.randn(50, 10, 1)
    # Neither a failed simulation nor a single truncated one makes the lengths variable.
    x[3] = torch.nan
    x[4, 6:] = torch.nan
    with pytest.raises(ValueError, match="time column.*design_columns=1"):
        create_trainer().append_simulations(theta, x)
    with pytest.warns(UserWarning, match="1 of 50"):
        create_trainer(design_columns=0).append_simulations(theta, x)


def test_builder_and_config_give_same_network_for_embedding_net():
    net = nn.Linear(2, 8)
    estimators = [
        create_vector_trainer(vf_estimator=create_config(embedding_net=net)).train(steps=2, seed=0)
        for create_config in (FlowMatchingConfig, posterior_flow_nn)
    ]
    assert estimators[0].schema.input_shape == (2,)
    assert have_equal_weights(*estimators)


def test_user_embedding_net_preserves_row_order():
    theta = PRIOR.sample((5000,))
    x = (theta + 0.3 * torch.randn_like(theta))[..., None]
    net = nn.Sequential(nn.Flatten(), nn.Linear(2, 8))
    inference = create_trainer(
        vf_estimator=FlowMatchingConfig(embedding_net=net), architecture=SHALLOW_ARCHITECTURE
    )
    inference.append_simulations(theta, x).train(steps=300)
    posterior = inference.build_posterior()
    x_o = torch.tensor([[1.0], [-1.0]])
    draws = posterior.sample((2000,), x=x_o, seed=0)
    expected = MultivariateNormal(x_o[:, 0] / 1.09, torch.eye(2) * 0.09 / 1.09)
    assert_close_to(draws, expected, mean=0.3, sd=0.2)
    posterior.save("model")
    with pytest.raises(ValueError, match="embedding_net=net"):
        load_posterior("model")
    loaded = load_posterior("model", embedding_net=net)
    assert torch.equal(loaded.sample((2000,), x_o, seed=0), draws)


@reduce_validation_sets()
def test_seed_reproduces_training_and_preserves_global_generators():
    def create_jittered_noise(prediction, theta):
        return Normal(prediction, 0.3 + 0.01 * (np.random.rand() + random.random()))

    task = Task(PRIOR, predict_line, sample_times, create_jittered_noise, num_rows=(1, 8))

    def train_estimator(seed):
        trainer = create_trainer_from_task(task, 200, seed=seed, architecture=MINIMAL_ARCHITECTURE)
        return trainer.train(steps=8, seed=seed)

    states = get_global_random_states()
    estimator = train_estimator(1)
    assert get_global_random_states() == states
    assert have_equal_weights(train_estimator(1), estimator)
    assert not have_equal_weights(train_estimator(2), estimator)


@reduce_validation_sets()
def test_global_seed_reproduces_unseeded_training(task):
    estimators = []
    for _ in range(2):
        torch.manual_seed(5)
        trainer = create_trainer_from_task(task, 200, architecture=MINIMAL_ARCHITECTURE)
        estimators.append(trainer.train(steps=8))
    assert have_equal_weights(*estimators)


def test_seed_reproduces_dropout_in_user_embedding_net():
    config = FlowMatchingConfig(embedding_net=nn.Sequential(nn.Linear(2, 8), nn.Dropout()))
    trainers = [create_vector_trainer(vf_estimator=config) for _ in range(2)]
    states = get_global_random_states()
    assert have_equal_weights(*(trainer.train(steps=4, seed=0) for trainer in trainers))
    assert get_global_random_states() == states


def test_retrain_from_scratch_discards_previous_weights():
    inference = create_vector_trainer()
    first = inference.train(steps=4, seed=0)
    assert not have_equal_weights(inference.train(steps=4, seed=0), first)
    assert have_equal_weights(inference.train(steps=4, seed=0, retrain_from_scratch=True), first)


def test_training_settings_hold_resolved_step_count_and_seed():
    inference = create_vector_trainer()
    assert inference.training_settings is None
    estimator = inference.train(training_batch_size=30, max_num_epochs=2)
    settings = inference.training_settings
    assert settings.step_count == 4
    repeated = create_vector_trainer().train(training_batch_size=30, steps=4, seed=settings.seed)
    assert have_equal_weights(repeated, estimator)


def test_first_data_device_holds_all_simulations():
    theta = PRIOR.sample((10,))
    inference = create_trainer().append_simulations(theta, theta, data_device="meta")
    inference.append_simulations(theta, theta, data_device="cpu")
    parts = inference._dataset.set_parts
    assert [(part.theta.is_meta, part.sets.rows.is_meta) for part in parts] == [(True, True)] * 2


def test_check_prior_false_accepts_theta_from_another_distribution():
    theta = 0.3 * PRIOR.sample((300,))
    with pytest.raises(ValueError, match="does not look drawn from the prior.*check_prior=False"):
        create_trainer().append_simulations(theta, theta)
    inference = create_trainer().append_simulations(theta, theta, check_prior=False)
    assert torch.equal(inference.get_simulations()[0], theta)


def test_build_posterior_rejects_another_prior(inference):
    inference.build_posterior(prior=PRIOR)
    with pytest.raises(ValueError, match="not the prior.*omit `prior`"):
        inference.build_posterior(prior=MultivariateNormal(torch.ones(2), torch.eye(2)))
