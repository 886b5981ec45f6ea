"""`predict` for stochastic simulators, against the closed forms of conditional distributions."""

import warnings
from pathlib import Path
from types import SimpleNamespace

import arviz as az
import numpy as np
import pandas as pd
import pytest
import torch
from cli_support import run_command
from forecast_problems import (
    DRAW_MEAN,
    MARKOV_CHAINS,
    PROCESSES,
    compute_intervals,
    create_draws,
    create_task,
    measure_restart_errors,
    simulate_geometric_brownian_motion,
    simulate_independent_rows,
    simulate_shared_effect,
    whiten_forecast,
)
from problems import PRIOR, predict_line, sample_times
from scipy import special, stats

from sbi_cfmtr import Task, predict, register_task
from sbi_cfmtr.forecasting.joint_design import JointDesign
from sbi_cfmtr.forecasting.local_checks import check_rank_scores, compute_rank_scores
from sbi_cfmtr.forecasting.mixture import OUTPUT_COUNT, Intervals, LogisticMixture
from sbi_cfmtr.numerics.errors import UnreliableForecastError
from sbi_cfmtr.numerics.random import RandomStream, seed_globals
from sbi_cfmtr.report.bands import Layout, SetBands
from sbi_cfmtr.report.predictions import draw_predictions

TIMES = np.array([0.5, 1.0, 2.0, 3.0, 4.0])
#: Unsorted, and both between and after `TIMES`.
NEW_TIMES = np.array([4.5, 1.5, 4.1, 6.0])
X_O = np.column_stack([TIMES, [1.4, 1.9, 1.5, 2.2, 2.6]])


def forecast(task, x_o, design=NEW_TIMES, draw_count=400, simulation_count=1000, **options):
    draws = create_draws(task, x_o, draw_count)
    return draws, predict(draws, design, num_simulations=simulation_count, seed=0, **options)


def assert_is_standard_normal(residuals, theta):
    """Check the moments of the residuals, and that they do not depend on their draws of θ."""
    assert abs(residuals.mean(0)).max() < 0.3
    assert abs(residuals.std(0) - 1).max() < 0.15
    assert abs(np.tril(np.corrcoef(residuals.T, theta.T), -1)).max() < 0.22


@pytest.mark.parametrize("name", PROCESSES)
def test_joint_forecast_matches_gaussian_conditional(name):
    task = create_task(PROCESSES[name].simulate)
    with seed_globals(1):
        x_o = task.simulate(DRAW_MEAN, TIMES[:, None])[0]
    draws, values = forecast(task, x_o, simulation_count=6000)
    residuals = whiten_forecast(PROCESSES[name], draws, NEW_TIMES, values)
    assert_is_standard_normal(residuals, draws.samples)
    # Independent rows need no donors, since one more simulation of each draw is exact.
    expected_count = 3400 if name == "independent rows" else 6000
    assert task.solve_count == pytest.approx(expected_count, abs=40)  # With the task's own probes.


def test_missing_cell_is_forecast_from_other_column_and_measured_cell_is_reproduced():
    def simulate(theta, design):
        price = simulate_geometric_brownian_motion(theta, design)
        return torch.stack([price, price.log() + 0.1 * torch.randn_like(price)], 2)

    task = create_task(simulate, ("price", "reading"))
    x_o = np.array([[1.0, 1.3, np.nan], [2.0, np.nan, 0.9]])
    draws, values = forecast(task, x_o, [2.0, 1.0], simulation_count=4000)
    assert (values[:, 1, 0] == torch.tensor(1.3)).all()
    drift, volatility = draws.samples.T
    precision = volatility**-2 + 100
    mean = ((np.log(1.3) + drift) / volatility**2 + 90) / precision
    residuals = [
        (values[:, 0, 0].log() - mean) * precision.sqrt(),
        (values[:, 1, 1] - np.log(1.3)) / 0.1,
    ]
    assert_is_standard_normal(np.array(residuals).T, draws.samples)
    assert torch.equal(values, forecast(task, x_o[::-1].copy(), [2.0, 1.0], 400, 4000)[1])


@pytest.mark.parametrize("observed_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("design_dtype", [torch.float32, torch.float64])
def test_measured_design_is_recognized_in_either_precision(observed_dtype, design_dtype):
    joint = JointDesign(
        create_task(simulate_independent_rows),
        torch.tensor([[0.1, 1.0], [2.2, 3.0]], dtype=observed_dtype),
        torch.tensor([[2.2], [2.21]], dtype=design_dtype),
    )
    assert joint.repeated_cells.tolist() == [1, -1]
    assert len(joint.rows.unique()) == 3


@pytest.mark.parametrize("is_cumulative", [False, True])
def test_counts_with_latent_rate_match_negative_binomial(is_cumulative):
    def simulate(theta, design):
        rate = torch.empty(len(theta), 1).exponential_()
        counts = torch.poisson(rate * compute_intervals(design))
        return counts.cumsum(1) if is_cumulative else counts

    counts = np.array([2, 3, 1, 2])
    x_o = np.column_stack([[1, 2, 3, 4], counts.cumsum() if is_cumulative else counts])
    values = forecast(create_task(simulate), x_o, [5, 6, 7], 1000, 6000)[1][..., 0].numpy()
    values = np.diff(values, prepend=counts.sum()) if is_cumulative else values
    assert (values >= 0).all() and (values == values.round()).all()
    for totals, duration in [(values[:, 0], 1), (values.sum(1), 3)]:
        exact = stats.nbinom(1 + counts.sum(), 5 / (5 + duration))
        cdf = (totals[:, None] <= np.arange(30)).mean(0)
        assert abs(cdf - exact.cdf(np.arange(30))).max() < 0.08


def test_dependence_without_correlation_is_learned():
    def simulate(theta, design):
        return torch.where(torch.rand(len(theta), 1) < 0.5, 0.1, 1.0) * torch.randn_like(
            design[..., 0]
        )

    x_o = np.column_stack([TIMES, [0.05, -0.1, 0.12, 0.0, -0.08]])
    values = forecast(create_task(simulate), x_o, simulation_count=4000)[1]
    assert float(values.std()) == pytest.approx(0.1, rel=0.2)


def test_volatile_ending_widens_forecast():
    """The variance of a GARCH process is a known function of its past."""

    def simulate(theta, design):
        variance = torch.ones(len(theta))
        values = []
        for _ in range(int(design.max()) + 1):
            values.append(variance.sqrt() * torch.randn(len(theta)))
            variance = 0.05 + 0.15 * values[-1] ** 2 + 0.8 * variance
        return torch.stack(values, 1).gather(1, design[..., 0].long())

    values = np.append(np.random.default_rng(0).normal(0, 0.8, 56), [2.0, -2.5, 2.2, -3.0])
    variance = 1.0
    for value in values:
        variance = 0.05 + 0.15 * value**2 + 0.8 * variance
    x_o = np.column_stack([np.arange(60), values])
    draws = forecast(create_task(simulate), x_o, [60], 1000, None)[1]
    assert float(draws.std()) == pytest.approx(variance**0.5, rel=0.15)


def test_extinct_population_stays_extinct_and_cannot_revive():
    def simulate(theta, design):
        counts = [torch.full((len(theta),), 2.0)]
        for _ in range(int(design.max())):
            counts.append(torch.poisson(1.1 * counts[-1]))
        return torch.stack(counts, 1).gather(1, design[..., 0].long())

    task = create_task(simulate)
    assert not forecast(task, [[1, 2], [2, 1], [3, 0]], [4, 5, 6])[1].any()
    with pytest.raises(UnreliableForecastError, match="never leaves the value 0.*observed set"):
        forecast(task, [[1, 2], [2, 0], [3, 1]], [4, 5, 6])


def test_failed_new_cells_are_nan_with_warning():
    def simulate(theta, design):
        has_failed = (design[..., 0] > 5) & (theta[:, :1] > 0.2)
        return simulate_shared_effect(theta, design).masked_fill(has_failed, torch.nan)

    with pytest.warns(UserWarning, match="The model failed for"):
        draws, values = forecast(create_task(simulate), X_O * [1, 0.3])
    assert torch.equal(values[:, 3, 0].isnan(), draws.samples[:, 0] > 0.2)
    assert values[:, :3].isfinite().all()


def test_set_outside_simulations_is_rejected():
    task = create_task(simulate_geometric_brownian_motion)
    with pytest.raises(UnreliableForecastError, match=r"'y' at t = 4 is 1e\+06.*num_simulations"):
        forecast(task, [[1.0, 1.0], [4.0, 1e6]])
    with pytest.raises(UnreliableForecastError, match=r"t = 1\.001 is 2\. Given the rows before"):
        forecast(task, [[1.0, 1.0], [1.001, 2.0]])


def test_set_from_rarely_simulated_regime_is_rejected():
    def simulate(theta, design):
        is_active = torch.rand(len(theta), 1) < 0.01
        return torch.poisson(5.0 * is_active.expand(design.shape[:2]))

    with pytest.raises(UnreliableForecastError, match="resemble the observed set"):
        forecast(
            create_task(simulate), np.column_stack([TIMES, [5, 4, 3, 5, 3]]), NEW_TIMES, 400, 4000
        )


def test_rank_check_rejects_wrong_location_and_width_also_with_ties():
    stream = RandomStream(0)
    values = torch.randn(250, 16, 5, generator=stream.generator)

    def check_draws(draws):
        scores = compute_rank_scores(torch.cat([values[:, :1], draws], 1).round(), stream)
        check_rank_scores(scores, 2000, 1, "prediction is")

    check_draws(values[:, 1:])
    for shift, factor in [(0.6, 1.0), (0.0, 0.5), (0.0, 1.6)]:
        with pytest.raises(UnreliableForecastError, match="first value is shifted"):
            check_draws(shift + factor * values[:, 1:])


@pytest.mark.analysis
@pytest.mark.parametrize(
    ("name", "observed"),
    [
        ("chaotic", [1.3, 0.56, 1.92, 0.146]),
        ("bistable", [0.05, 0.15, 0.05, 0.1]),
        ("branching", [2.0, 3.0, 6.0, 5.0]),
    ],
)
def test_nonlinear_markov_forecast_matches_restart_from_last_value(name, observed):
    mean_error, sd_error = measure_restart_errors(MARKOV_CHAINS[name], torch.tensor(observed))
    assert mean_error < 0.2
    assert sd_error < 0.15


@pytest.mark.analysis
def test_nonlinear_dependence_at_long_lag_is_learned():
    def compute_log_mean(y):
        return y.log() + 2.3 * (1 - y)

    def simulate(theta, design):
        years = [0.3 + 1.4 * torch.rand(len(theta), 12)]
        for _ in range(3):
            years.append((compute_log_mean(years[-1]) + 0.15 * torch.randn_like(years[0])).exp())
        return torch.cat(years, 1).gather(1, design[..., 0].long())

    task = create_task(simulate)
    with seed_globals(0):
        x_o = task.simulate(DRAW_MEAN, np.arange(36.0)[:, None])[0]
    values = forecast(task, x_o, np.arange(36, 48), 2000, None)[1][..., 0]
    residuals = (values.log() - compute_log_mean(x_o[-12:, 1])) / 0.15
    assert residuals.mean(0).square().mean().sqrt() < 0.25
    assert (residuals.std(0) - 1).abs().max() < 0.15


@pytest.mark.analysis
def test_random_frequency_is_identified_from_whole_course():
    times = np.arange(50)

    def simulate(theta, design):
        frequency, phase = torch.rand(2, len(theta), 1)
        signal = ((0.3 + 0.6 * frequency) * design[..., 0] + 2 * np.pi * phase).sin()
        return signal + 0.3 * torch.randn_like(signal)

    observed = np.random.default_rng(0).normal(np.sin(0.5 * times[:30] + 2), 0.3)
    frequency, phase = np.mgrid[0.3:0.9:300j, 0 : 2 * np.pi : 100j].reshape(2, -1, 1)
    curves = np.sin(frequency * times + phase)
    weights = special.softmax(stats.norm.logpdf(observed, curves[:, :30], 0.3).sum(1))
    mean = weights @ curves[:, 30:]
    sd = np.sqrt(weights @ (curves[:, 30:] - mean) ** 2 + 0.3**2)
    x_o = np.column_stack([times[:30], observed])
    values = forecast(create_task(simulate), x_o, times[30:], 2000, None)[1][..., 0].numpy()
    assert np.sqrt(np.mean(((values.mean(0) - mean) / sd) ** 2)) < 0.35
    assert abs(values.std(0) / sd - 1).max() < 0.2


def test_mixture_quantiles_and_probabilities_match_scipy():
    generator = torch.Generator().manual_seed(0)
    mixture = LogisticMixture.from_outputs(torch.randn(200, OUTPUT_COUNT, generator=generator))
    residuals = 4 * torch.randn(200, generator=generator)
    components = stats.logistic(mixture.locations.double(), mixture.scales.double())
    weights = mixture.log_weights.double().exp().numpy()
    quantiles = mixture.compute_quantiles(residuals)
    cdf, sf = ((weights * tail(quantiles)).sum(0) for tail in (components.cdf, components.sf))
    assert np.log(cdf / sf) == pytest.approx(residuals.numpy(), abs=0.02)
    losses = mixture.compute_loss(Intervals(quantiles, quantiles + 1, torch.ones(200)))
    expected = sf - (weights * components.sf(quantiles + 1)).sum(0)
    assert losses.numpy() == pytest.approx(-np.log(expected), abs=1e-3)


def test_simulator_that_reads_row_positions_is_rejected():
    task = create_task(lambda theta, design: (1 + torch.randn(design.shape[:2])).cumsum(1))
    with pytest.raises(ValueError, match="change when the new rows are added"):
        forecast(task, X_O, np.linspace(0, 3, 10), simulation_count=4000)


def test_slow_simulator_is_reported_before_simulating(monkeypatch):
    task = create_task(simulate_independent_rows)
    clock = SimpleNamespace(perf_counter=lambda: 9.0 * task.solve_count)
    monkeypatch.setattr("sbi_cfmtr.forecasting.joint_design.time", clock)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(UserWarning, match=r"1,000 simulations may take 2\.5 hours"),
    ):
        forecast(task, X_O)
    assert task.solve_count < 30


def test_invalid_requests_are_rejected():
    def simulate_first_days(theta, design):
        return torch.randn(len(theta), 5).gather(1, design[..., 0].long())

    task = create_task(simulate_independent_rows)
    with pytest.raises(ValueError, match="for 600 draws, must be an integer from 1,200"):
        forecast(task, X_O, draw_count=600)
    with pytest.raises(ValueError, match="Use fewer rows or draws"):
        forecast(task, X_O, np.arange(4000.0), 4000, None)
    with pytest.raises(ValueError, match="at most 5,000 values in all; got 5 observed and 40,000"):
        forecast(task, X_O, np.arange(40_000.0))
    with pytest.raises(ValueError, match=r"exception for a design of 9 rows.*out of bounds"):
        forecast(create_task(simulate_first_days), X_O)
    constant = create_task(simulate_independent_rows, constant_design=["t"])
    with pytest.raises(ValueError, match="constant column 't' must have one value"):
        forecast(constant, X_O[:1], [[2.0]])


def test_forecast_band_is_interrupted_at_measurements():
    design = torch.tensor([[1.2], [1.8], [4.5], [5.0]])
    quantiles = torch.arange(3.0)[:, None, None].expand(3, 4, 1)
    bands = SetBands(
        torch.tensor(X_O), Layout(0, []), design, quantiles, quantiles, is_forecast=True
    )
    (axes,) = draw_predictions(create_task(simulate_independent_rows), bands).axes
    curves = [line.get_xdata() for line in axes.lines if line.get_linestyle() == "-"]
    assert np.array(curves) == pytest.approx(design.view(2, 2).numpy())


def test_command_forecasts_each_group_and_reports_rejected_one(posterior):
    def simulate(theta, design):
        effect = 0.3 * torch.randn(len(theta), 1)
        return predict_line(theta, design).reshape(design.shape[:2]) + effect

    names = {"parameter_names": ["offset", "slope"], "design_names": ["t"], "measured_names": ["y"]}
    register_task(
        "shifted_line", lambda: Task(PRIOR, None, sample_times, simulator=simulate, **names)
    )
    posterior.save("model")
    rows = [[-0.5, 0.1], [0.5, 0.9], [0.2, 0.0], [0.2, 0.9]]
    pd.DataFrame(rows, columns=["t", "y"]).assign(site=list("aabb")).to_csv("data.csv", index=False)
    Path("new.csv").write_text("t\n0.5\n0.8\n")
    output = run_command(
        *("infer", "model", "data.csv", "--task", "shifted_line", "--group", "site"),
        *("--predict", "new.csv", "--num-samples", 200, "--out", "out"),
    )
    assert "There is no forecast for" in output
    table = pd.read_csv("out/predictions.csv")
    assert table.loc[0, ["q05", "measurement_q95"]].tolist() == pytest.approx([0.9, 0.9])
    assert table["failed_fraction"].tolist() == [0, 0, 1, 1]
    tree = az.from_netcdf("out/posterior.nc")
    assert "predictions_noise_free" not in tree
    assert tree.predictions["y"].shape == (4, 50, 4)
