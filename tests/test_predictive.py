"""The predictive distribution, against the closed forms of a linear Gaussian model."""

import pytest
import torch
from problems import NOISE_SD, PRIOR, create_line_task, predict_line, sample_times
from scipy import stats

from sbi_cfmtr import BinomialNoise, CensoredNoise, GaussianNoise, PoissonNoise, Task
from sbi_cfmtr.numerics.random import RandomStream, seed_globals
from sbi_cfmtr.problem.predictive import create_predictive

DESIGN = torch.tensor([[-1.0], [0.0], [0.5]])


def simulate_line(theta, design):
    return predict_line(theta, design) + NOISE_SD * torch.randn(design.shape[:2])


@pytest.fixture(params=["forward", "simulator"])
def line_task(request):
    if request.param == "forward":
        return create_line_task()
    return Task(PRIOR, design=sample_times, simulator=simulate_line, num_rows=(1, 8))


def test_sample_equals_simulate_with_same_seed(line_task):
    theta = PRIOR.sample((5,))
    with seed_globals(3):
        expected = line_task.simulate(theta, DESIGN)[..., 1:]
    global_state = torch.get_rng_state()
    actual = create_predictive(line_task, theta, DESIGN, RandomStream(3)).sample()
    assert torch.equal(actual, expected)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_quantiles_match_prior_predictive(line_task):
    levels = torch.tensor([0.1, 0.5, 0.9])
    predictive = create_predictive(line_task, PRIOR.sample((50_000,)), DESIGN, RandomStream(1))
    sd = (1 + DESIGN[:, 0] ** 2 + NOISE_SD**2).sqrt()
    expected = stats.norm(0, sd).ppf(levels[:, None])
    assert predictive.compute_quantiles(levels)[..., 0].numpy() == pytest.approx(
        expected, abs=0.035
    )


def test_log_prob_and_residuals_handle_failed_solves_without_more_solves():
    task = create_line_task(lambda theta, design: predict_line(theta, design).sqrt())
    theta = torch.tensor([[1.0, 0.0], [4.0, 0.0], [9.0, 0.0], [-1.0, 0.0]])
    predictive = create_predictive(task, theta, DESIGN[:1], RandomStream(0))
    solve_count = task.solve_count
    measured = torch.tensor([[2.5]])
    expected = [*stats.norm([1, 2, 3], NOISE_SD).logpdf(2.5), -torch.inf]
    assert predictive.compute_cell_log_prob(measured).flatten().tolist() == pytest.approx(expected)
    assert 0 < float(predictive.compute_residuals(measured)) < 1
    assert task.solve_count == solve_count


@pytest.mark.parametrize(
    "noise", [CensoredNoise(GaussianNoise(0.2), 0.3, 0.6), PoissonNoise(), BinomialNoise(5)]
)
def test_residuals_of_censored_cells_and_counts_are_standard_normal_along_design(noise):
    task = Task(PRIOR, predict_line, sample_times, noise, num_rows=2, measured_names=["y"])
    theta = torch.tensor([[0.5, 0.49]]).expand(20, -1)
    design = torch.linspace(-1, 1, 900)[:, None]
    measured = task.simulate(theta[0], design)[0, :, 1:]
    residuals = create_predictive(task, theta, design, RandomStream(1)).compute_residuals(measured)
    for part in residuals.flatten().chunk(3):
        assert stats.kstest(part, "norm").pvalue > 0.001
