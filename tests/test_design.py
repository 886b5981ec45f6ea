"""Expected information gain against closed forms and quadrature."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from problems import (
    NOISE_SD,
    PRIOR,
    compute_line_posterior,
    create_line_task,
    predict_line,
    sample_times,
    train_posterior,
)
from scipy import stats

from sbi_cfmtr import (
    GaussianNoise,
    PoissonNoise,
    Ranking,
    Task,
    choose_designs,
    get_task,
    rank_designs,
)

TIMES = torch.tensor([-1.0, 0.0, 0.3, 1.0])


def compute_line_gain(covariance, t, sd=NOISE_SD):
    basis = torch.stack([torch.ones_like(t), t], 1)
    return ((basis @ covariance * basis).sum(1) / sd**2).log1p() / 2


def create_untrained_posterior(task):
    return train_posterior(task, 50, 1)


def test_toy_gain_matches_quadrature():
    toy = get_task("toy")
    ranking = rank_designs(
        create_untrained_posterior(toy), toy, None, [0, 0.2, 0.5, 0.8, 1], seed=0
    )
    assert ranking.gain.tolist() == pytest.approx([3.008, 3.242, 3.171, 3.265, 3.377], abs=0.03)
    assert ranking.best.tolist() == [1.0]


def test_standard_error_matches_variation_over_seeds(posterior, task):
    runs = [
        rank_designs(posterior, task, None, TIMES, num_samples=2048, seed=seed)
        for seed in range(30)
    ]
    errors = torch.stack([run.gain for run in runs]) - compute_line_gain(torch.eye(2), TIMES)
    standard_errors = torch.stack([run.standard_error for run in runs])
    assert 0.6 < (errors / standard_errors).square().mean().sqrt() < 1.4


@pytest.mark.parametrize(
    ("repeat_count", "exact", "tolerance"), [(1, False, 0.06), (1, True, 0.02), (5, False, 0.01)]
)
def test_conditional_gain_matches_closed_form_within_and_beyond_training_range(
    posterior, task, x_o, repeat_count, exact, tolerance
):
    x_o = x_o.repeat(repeat_count, 1)
    gain = rank_designs(posterior, task, x_o, TIMES, exact=exact, seed=0).gain
    expected = compute_line_gain(compute_line_posterior(x_o)[0].covariance_matrix, TIMES)
    assert (gain - expected).abs().max() < tolerance


@pytest.fixture(scope="module")
def untrained_posterior(task):
    return create_untrained_posterior(task)


def test_default_gain_is_independent_of_network(untrained_posterior, task, x_o):
    count = np.int64(4096)
    gain = rank_designs(untrained_posterior, task, x_o, TIMES, num_samples=count, seed=0).gain
    expected = compute_line_gain(compute_line_posterior(x_o)[0].covariance_matrix, TIMES)
    assert (gain - expected).abs().max() < 0.03


def test_later_choices_are_independent_of_network(untrained_posterior, task, x_o):
    rows = x_o[1:2]
    chosen = choose_designs(
        untrained_posterior, task, rows, [-3.0, 2.0, 5.0], np.int64(3), num_samples=2048, seed=0
    )
    assert chosen.standard_error[1:].max() < 0.02
    for design, gain, error in zip(chosen.designs, chosen.gain, chosen.standard_error, strict=True):
        expected = compute_line_gain(compute_line_posterior(rows)[0].covariance_matrix, design)
        assert float(gain) == pytest.approx(float(expected), abs=0.01 + 3 * float(error))
        rows = torch.cat([rows, torch.tensor([[float(design), 0.0]])])


def test_saturated_conditional_gain_is_reported_as_lower_bound(untrained_posterior):
    task = create_line_task(sd=1e-3)
    x_o = [[0.0, 0.5]]
    with pytest.warns(UserWarning, match="lower bounds"):
        ranking = rank_designs(untrained_posterior, task, x_o, [0.9], num_samples=512, seed=0)
    assert math.log(512) - 1 < ranking.gain < math.log(0.9 / 1e-3)


def test_one_sided_noise_gain_matches_quadrature():
    def create_exponential_noise(prediction, theta):
        shift = torch.distributions.AffineTransform(prediction, 1.0)
        base = torch.distributions.Exponential(torch.ones_like(prediction))
        return torch.distributions.TransformedDistribution(base, shift)

    task = Task(PRIOR, predict_line, sample_times, create_exponential_noise, num_rows=1)
    expected = stats.exponnorm(1).entropy() - stats.expon().entropy()
    posterior = create_untrained_posterior(task)
    gain = rank_designs(posterior, task, None, [0.0], num_samples=4096, seed=0).gain
    assert float(gain) == pytest.approx(expected, abs=0.04)


def test_gain_resolves_julian_dates_and_parameter_near_1e6():
    epoch = 2_460_000.5

    def predict(theta, dates):
        return theta[:, :1] + theta[:, 1:] * (dates[..., 0] - epoch)

    prior = torch.distributions.Normal(torch.tensor([1e6, 0.0]), 1.0)
    dates = epoch + np.linspace(-1, 1, 21)
    task = Task(prior, predict, dates, GaussianNoise(0.02), num_rows=(1, 3))
    offsets = torch.tensor([0.01, 0.05, 0.1], dtype=torch.float64)
    posterior = create_untrained_posterior(task)
    x_o = [[epoch, 1e6]]
    ranking = rank_designs(posterior, task, x_o, epoch + offsets, num_samples=2048, seed=0)
    covariance = compute_line_posterior(torch.zeros(1, 2), sd=0.02)[0].covariance_matrix
    expected = compute_line_gain(covariance, offsets.float(), sd=0.02)
    assert torch.equal(ranking.designs[:, 0], epoch + offsets)
    assert ranking.gain.tolist() == pytest.approx(expected.tolist(), abs=0.07)


def test_gain_of_two_count_columns_matches_sum_over_outcomes():
    def predict_rates(theta, exposure):
        return (theta[:, None] * exposure).expand(-1, -1, 2)

    def sample_exposures(set_count, row_count):
        return 1 + torch.rand(set_count, row_count, 1)

    prior = torch.distributions.Gamma(3.0, 1.0)
    task = Task(prior, predict_rates, sample_exposures, PoissonNoise(), num_rows=(1, 2))
    total = torch.arange(200).numpy()  # The sum of both counts is a sufficient statistic.
    posterior_entropy = stats.gamma(3 + total, scale=1 / 5).entropy()
    expected = stats.gamma(3).entropy() - stats.nbinom(3, 1 / 5).pmf(total) @ posterior_entropy
    gain = rank_designs(create_untrained_posterior(task), task, None, [2.0], seed=0).gain
    assert float(gain) == pytest.approx(expected, abs=0.04)


def create_simulator_task(*, has_common_noise):
    def simulate_line(theta, t):
        noise = torch.randn(len(t), 1 if has_common_noise else t.shape[1])
        return predict_line(theta, t) + NOISE_SD * noise

    return Task(PRIOR, design=sample_times, simulator=simulate_line, num_rows=(1, 8))


def test_density_gain_matches_closed_form_without_likelihood(posterior, x_o):
    task = create_simulator_task(has_common_noise=False)
    for rows, covariance in [
        (None, torch.eye(2)),
        (x_o[:1], compute_line_posterior(x_o[:1])[0].covariance_matrix),
    ]:
        ranking = rank_designs(posterior, task, rows, TIMES, seed=0)
        error = (ranking.gain - compute_line_gain(covariance, TIMES)).abs()
        assert (error < 0.05 + 3 * ranking.standard_error).all()
    with pytest.raises(ValueError, match="has 9 rows"):
        rank_designs(posterior, task, x_o.repeat(2, 1), TIMES)
    with pytest.raises(ValueError, match="not independent given theta"):
        rank_designs(posterior, create_simulator_task(has_common_noise=True), x_o, TIMES)


def test_saturated_prior_gain_is_reported_as_lower_bound(posterior):
    with pytest.warns(UserWarning, match="lower bounds"):
        gain = rank_designs(posterior, create_line_task(sd=1e-6), None, [0.0], num_samples=512).gain
    assert math.log(512) - 1 < gain < math.log(1e6)


def test_greedy_gains_sum_to_joint_gain(posterior, task):
    chosen = choose_designs(posterior, task, None, [0.9, 1.0, 1.0, -0.8, 0.0], 2, seed=0)
    assert chosen.designs[:, 0].tolist() == pytest.approx([1.0, -0.8])
    x = torch.cat([chosen.designs, torch.zeros(2, 1)], 1)
    joint = -compute_line_posterior(x)[0].covariance_matrix.logdet() / 2
    assert float(chosen.gain.sum()) == pytest.approx(float(joint), abs=0.1)


def test_plot_draws_gain_curve_and_marks_best_and_measured_designs():
    ranking = Ranking(
        designs=torch.tensor([[3.0], [1.0], [2.0]]),
        gain=torch.tensor([math.nan, 0.25, 0.5]),
        standard_error=torch.full((3,), 0.1),
        names=("t",),
        measured=torch.tensor([[1.5]]),
    )
    curve, measured, best = ranking.plot().axes[0].lines
    np.testing.assert_equal(curve.get_xydata(), [[1, 0.25], [2, 0.5], [3, math.nan]])
    assert measured.get_xydata()[:, 0].tolist() == [1.5]
    assert best.get_xydata().tolist() == [[2, 0.5]]


def test_candidates_inherit_constant_columns_and_fail_independently():
    def predict_scaled_line(theta, design):
        return (design[..., 1] * predict_line(theta, design)).where(design[..., 0] < 2, torch.nan)

    def sample_designs(*shape):
        return torch.cat([sample_times(*shape), torch.rand(shape[0], 1, 1).expand(*shape, 1)], -1)

    names = {"design_names": ["t", "dose"], "constant_design": ["dose"]}
    task = Task(
        PRIOR,
        predict_scaled_line,
        sample_designs,
        GaussianNoise(NOISE_SD),
        num_rows=(1, 3),
        **names,
    )
    posterior = create_untrained_posterior(task)
    x_o = [[0.5, 0.25, 1.0]]
    for candidates in ([0.0, 3.0], pd.DataFrame({"T": [0, 3]}), [[0, math.nan], [3, 0.25]]):
        ranking = rank_designs(posterior, task, x_o, candidates, num_samples=512)
        assert ranking.designs.tolist() == [[0, 0.25], [3, 0.25]]
        assert ranking.gain.isnan().tolist() == [False, True]
    with pytest.raises(ValueError, match="Candidate 0 needs a finite value for 'dose'"):
        rank_designs(posterior, task, None, [0.0])
    with pytest.raises(ValueError, match="1 to 100,000 rows"):
        rank_designs(posterior, task, x_o, torch.zeros(100_001, 2))
    grid = torch.cartesian_prod(torch.linspace(-1, 1, 6), torch.linspace(0, 1, 6))
    figure = rank_designs(posterior, task, None, grid, num_samples=512).plot()
    assert [figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()] == ["t", "dose"]
