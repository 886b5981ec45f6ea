"""`check_calibration` accepts an accurate posterior, and detects inaccurate ones."""

import numpy as np
import pandas as pd
import pytest
import torch
from problems import NOISE_SD, PRIOR, create_line_task, predict_line, sample_times, train_posterior

from sbi_cfmtr import Task, check_calibration, get_task


def replace_sampler_with_prior(posterior):
    """Make `posterior` return prior draws, and return a list that collects its input sets."""
    recorded_sets = []

    def sample_batched(shape, x, **_):
        recorded_sets.append(x.to_padded())
        return PRIOR.sample((*shape, len(x)))

    posterior.sample_batched = sample_batched
    return recorded_sets


def test_trained_network_passes_for_each_row_count(posterior, task):
    calibration = check_calibration(posterior, task, 1200, 200)
    table = calibration.table
    assert calibration.passed
    assert list(table.index) == [str(row_count) for row_count in range(1, 9)]
    assert table["sets"].sum() == 1200
    assert table["contraction"].iloc[0] == pytest.approx(0.46, abs=0.05)
    assert table["recovery"].iloc[-1] > 0.9
    assert len(calibration.plot().axes) == 4


def test_undertrained_network_fails():
    task = get_task("toy")
    assert not check_calibration(train_posterior(task, 2000, 15), task, 1000, 200).passed


def test_overconfident_network_is_miscalibrated(posterior):
    simulations = create_line_task(sd=1.7 * NOISE_SD).get_data(1000)
    table = check_calibration(posterior, simulations, 1000, 200).table
    assert "miscalibrated" in set(table["verdict"])
    assert table["coverage_90"].mean() < 0.8


def test_prior_as_posterior_is_calibrated_but_uninformative(posterior, task):
    replace_sampler_with_prior(posterior)
    calibration = check_calibration(posterior, task, 1000, 200)
    assert set(calibration.table["verdict"]) == {"uninformative"}
    assert not calibration.passed


def test_fixed_design_detects_error_that_random_designs_miss(posterior):
    def simulator(theta, t):
        is_clustered = (t.amax(1) < -0.5).float()
        return predict_line(theta, t) + NOISE_SD * (1 + 2 * is_clustered) * torch.randn(t.shape[:2])

    names = {"parameter_names": ["offset", "slope"], "design_names": ["t"], "measured_names": ["y"]}
    task = Task(PRIOR, design=sample_times, simulator=simulator, num_rows=6, **names)
    assert check_calibration(posterior, task, 300, 100).passed
    assert check_calibration(posterior, task, 300, 100, design=torch.linspace(-1, 1, 6)).passed
    clustered = check_calibration(posterior, task, 300, 100, design=torch.linspace(-1, -0.6, 6))
    assert clustered.table["verdict"].tolist() == ["miscalibrated"]
    assert clustered.table["coverage_90"].item() < 0.8


@pytest.mark.parametrize(
    "design",
    [
        np.array([[0.5], [-0.25]]),
        pd.DataFrame({"note": ["a", "b"], "T": [0.5, -0.25]}),
        pd.DataFrame({"y": [1.0, None, 2.0], "t": [0.5, 0.0, -0.25]}),
        torch.tensor([[0.5, 1.0], [0.0, torch.nan], [-0.25, 2.0]]),
    ],
)
def test_simulations_reproduce_design_and_missing_cells(posterior, task, design):
    recorded_sets = replace_sampler_with_prior(posterior)
    check_calibration(posterior, task, np.int64(100), np.int64(100), design=design)
    (x,) = recorded_sets
    assert x[..., 0].tolist() == [[0.5, -0.25]] * 100
    assert len(x[:, 0, 1].unique()) == 100


def test_invalid_design_is_rejected(posterior, task):
    with pytest.raises(ValueError, match=r"design has shape \(4, 3\)"):
        check_calibration(posterior, task, design=torch.zeros(4, 3))
    with pytest.raises(ValueError, match="row 1.*needs its design"):
        check_calibration(posterior, task, design=[[0.0], [torch.nan]])
    with pytest.raises(ValueError, match="needs a task"):
        check_calibration(posterior, task.get_data(100), design=[[0.0]])


def test_seeded_check_is_reproducible_and_independent_of_training(posterior):
    recorded_theta = []

    def forward(theta, t):
        recorded_theta.append(theta)
        return predict_line(theta, t)

    task = create_line_task(forward)
    training_theta = task.get_data(1000, seed=0)[0]
    replace_sampler_with_prior(posterior)
    theta_by_run = []
    tables = []
    for _ in range(2):
        recorded_theta.clear()
        tables.append(check_calibration(posterior, task, 200, 100, seed=0).table)
        theta_by_run.append(torch.cat(recorded_theta))
    assert tables[0].equals(tables[1])
    assert torch.equal(*theta_by_run)
    assert len(theta_by_run[0]) >= 200
    assert not (theta_by_run[0][:, None] == training_theta).all(2).any()
