"""The validation split, early stopping, interruption and divergence."""

import pytest
import torch
from problems import create_trainer, create_trainer_from_task, have_equal_weights
from trainer_support import SHALLOW_ARCHITECTURE, InterruptingTracker, reduce_validation_sets

from sbi_cfmtr.data.parsing import parse_sets
from sbi_cfmtr.training.loop import TrainingLoop, compress_outliers
from sbi_cfmtr.training.set_source import SetSource


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_validation_split_is_independent_of_user_seed(seed):
    torch.manual_seed(seed)
    theta = torch.rand(4000, 1)
    split = SetSource(theta, parse_sets(theta)).split_validation(0.1)
    assert split.validation.z.mean() == pytest.approx(0.5, abs=0.05)


@reduce_validation_sets()
def test_interrupted_training_keeps_best_weights_and_resumes(task, x_o):
    settings = {"seed": 0, "architecture": SHALLOW_ARCHITECTURE}
    expected = create_trainer_from_task(task, 500, **settings).train(steps=100, seed=0)
    inference = create_trainer_from_task(task, 500, tracker=InterruptingTracker(50), **settings)
    with pytest.warns(UserWarning, match="interrupted.*best weights so far, of step 50"):
        inference.train(steps=100, seed=0)
    assert not inference.finished
    assert inference.build_posterior().sample((500,), x=x_o).std(0).max() < 0.8
    assert have_equal_weights(inference.train(resume_training=True), expected)
    assert inference.summary["converged"] == [False, True]


@reduce_validation_sets()
def test_non_finite_loss_keeps_best_weights(task, x_o, monkeypatch):
    take_step = TrainingLoop._take_step

    def take_step_with_nan_weights(loop):
        if loop.step == 60:
            loop.model.net.readout.data.fill_(torch.nan)
        take_step(loop)

    monkeypatch.setattr(TrainingLoop, "_take_step", take_step_with_nan_weights)
    inference = create_trainer_from_task(task, 500, architecture=SHALLOW_ARCHITECTURE)
    with pytest.warns(UserWarning, match="non-finite.*best weights so far, of step 50"):
        inference.train(steps=200)
    assert inference.build_posterior().sample((500,), x=x_o).std(0).max() < 0.8


def test_overfitting_stops_early_with_best_weights(task):
    inference = create_trainer().append_simulations(*task.get_data(120))
    inference.train(steps=1000, validation_fraction=0.3, stop_after_epochs=3)
    losses = inference.summary["validation_loss"]
    assert len(losses) < 40
    assert inference.summary["best_validation_loss"] == [min(losses)]
    assert losses[-1] > min(losses)


def test_robust_mean_ignores_single_outlier():
    losses = torch.randn(2000, 1) + torch.tensor([0.0, 0.1])
    assert torch.equal(compress_outliers(losses), losses)
    losses[0, 0] = 16_000
    assert compress_outliers(losses).mean(0).argmin() == 0
    losses[:20, 0] = 16_000
    assert compress_outliers(losses).mean(0).argmin() == 1
