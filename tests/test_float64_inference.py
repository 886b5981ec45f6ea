"""Training, sampling and diagnostics on a problem that float32 does not resolve."""

import numpy as np
import pytest
import torch
from precision_cases import NOISE, UNIX_TIME, create_time_sampler
from problems import create_line_task, create_trainer, predict_line, sample_times, train_posterior
from scipy import stats
from torch.distributions import Normal

from sbi_cfmtr import (
    Task,
    check_calibration,
    check_observation,
    load_posterior,
    rank_designs,
    to_arviz,
)
from sbi_cfmtr.data.parsing import parse_sets
from sbi_cfmtr.diagnostics.data_tree import build_data_tree
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.problem.observed_problem import ObservedProblem
from sbi_cfmtr.surrogates.row_emulator import RowEmulator


def predict_offset_level(theta, design):
    return theta + (design[..., 0] - UNIX_TIME) / 20


def create_offset_task():
    """Create a task with θ and y near 1e6, a prior sd of 0.2, and Unix times within 20 seconds."""
    prior = Normal(torch.tensor(1e6, dtype=torch.float64), 0.2)
    design = create_time_sampler(UNIX_TIME, 20)
    return Task(prior, predict_offset_level, design, NOISE, num_rows=(3, 5))


@pytest.fixture(scope="module")
def offset_problem(cached_model):
    """The task, its trained posterior, an observation, and the exact posterior of that."""
    task = create_offset_task()
    posterior = cached_model("offset", lambda: train_posterior(task, 4000, 200))
    seconds = np.array([1.5, 6.25, 11.1, 19.3])
    x_o = np.c_[UNIX_TIME + seconds, 1e6 + seconds / 20 + [0.12, 0.31, 0.2, 0.17]]
    exact = stats.norm(1e6 + 0.8 * 100 / 425, 425**-0.5)
    return task, posterior, x_o, exact


def test_network_resolves_offset_parameters_times_and_values(offset_problem):
    _, posterior, x_o, exact = offset_problem
    draws = posterior.sample((2000,), x_o, seed=0)
    assert len(draws.unique()) > 1990
    assert float(draws.mean()) == pytest.approx(exact.mean(), abs=0.25 * exact.std())
    assert float(draws.std()) == pytest.approx(exact.std(), rel=0.15)
    points = exact.ppf([[0.2], [0.5], [0.8]])
    actual = posterior.log_prob(points, x_o).numpy()
    assert actual == pytest.approx(exact.logpdf(points[:, 0]), abs=0.3)
    mode = posterior.map(x_o, num_iter=10)
    assert float(mode) == pytest.approx(exact.mean(), abs=0.3 * exact.std())


def test_offset_model_is_saved_checked_and_exported(offset_problem):
    task, posterior, x_o, exact = offset_problem
    posterior.save("model.safetensors")
    loaded = load_posterior("model.safetensors")
    assert torch.equal(loaded.sample((5,), x_o, seed=0), posterior.sample((5,), x_o, seed=0))
    assert check_observation(loaded, task, x_o, 19, seed=0).p_value > 0.1
    misspecified = x_o + np.c_[np.zeros(4), [0.3, -0.3, 0.3, -0.3]]
    assert check_observation(loaded, task, misspecified, 19, seed=0).p_value == 0.05
    tree = to_arviz(loaded, x_o, task, num_samples=8)
    assert tree["observed_data"]["x_0"].values.tolist() == x_o[:, 1].tolist()
    mean = tree["posterior"]["theta_0"].values[..., None] + (x_o[:, 0] - UNIX_TIME) / 20
    expected = stats.norm(mean, 0.1).logpdf(x_o[:, 1])
    assert tree["log_likelihood"]["x_0"].values == pytest.approx(expected)


def test_set_that_float32_has_rounded_is_rejected(offset_problem):
    task, posterior, x_o, _ = offset_problem
    rounded = torch.tensor(x_o, dtype=torch.float32)
    with pytest.raises(ValueError, match="Pass the original values as float64"):
        posterior.sample((1,), rounded)
    with pytest.raises(ValueError, match="Pass the original values as float64"):
        task.log_likelihood([[1e6]], rounded)
    with pytest.raises(ValueError, match="is 1700000101.5, but training covered 1700000000"):
        posterior.sample((1,), x_o + [100, 0])


def test_design_that_float32_has_rounded_is_rejected(offset_problem):
    task, posterior, x_o, _ = offset_problem
    rounded = torch.tensor(x_o[:, :1], dtype=torch.float32)
    message = "design column 'design_0'.*Pass the original values as float64"
    with pytest.raises(ValueError, match=message):
        task.simulate([[1e6]], rounded[:1])
    with pytest.raises(ValueError, match=message):
        check_calibration(posterior, task, design=rounded)
    with pytest.raises(ValueError, match=message):
        rank_designs(posterior, task, None, rounded)


def test_arviz_prior_is_not_on_float32_grid():
    task = Task(Normal(torch.full((2,), 1e6), 1.0), predict_line, sample_times, NOISE, num_rows=1)
    problem = ObservedProblem(torch.zeros(1, 2), task.get_prior(), task.schema, None)
    tree = build_data_tree(torch.zeros(1000, 2), problem, {}, RandomStream(None))
    draws = tree["prior"]["theta_0"].values.ravel()
    assert len(np.unique(draws)) == 1000
    assert stats.kstest(draws - 1e6, "norm").pvalue > 1e-3


def test_appended_simulations_are_float64_only_if_needed(offset_problem):
    task, _, x_o, _ = offset_problem
    theta, x = task.get_data(200)
    inference = create_trainer(task.get_prior(), design_columns=1).append_simulations(
        theta, x.numpy()
    )
    assert torch.equal(inference.get_simulations()[0], theta)
    inference.train(steps=2)
    assert inference.build_posterior().sample((1,), x_o).dtype == torch.float64
    theta, x = (part.double().numpy() for part in create_line_task().get_data(50))
    stored = create_trainer(design_columns=1).append_simulations(theta, x).get_simulations()
    assert (stored[0].dtype, stored[1].dtype) == (torch.float32, torch.float32)


def test_emulator_resolves_offset_values():
    task = create_offset_task()
    theta, x = task.get_data(2000)
    z = task.normalizer.to_normal(theta)
    model = RowEmulator(z, parse_sets(x), 1)
    model.apply_scale(0.0)  # Only the linear regression on z, which needs no training.
    emulated = model.sample_sets(z, x, RandomStream(None))
    assert torch.equal(emulated[..., 0].nan_to_num(), x[..., 0].nan_to_num())
    residuals = (emulated[..., 1] - theta)[~x[..., 1].isnan()]
    assert len(residuals.unique()) > 0.99 * len(residuals)
    assert float(residuals.mean()) == pytest.approx(0.5, abs=0.02)
    assert float(residuals.std()) == pytest.approx(np.sqrt(1 / 12 + 0.01), rel=0.05)
