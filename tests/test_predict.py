"""`predict` and `--predict`, against the closed forms of linear Gaussian models."""

from dataclasses import replace
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import torch
from cli_support import assert_command_fails, run_command
from problems import (
    NOISE_SD,
    PRIOR,
    compute_line_posterior,
    create_line_task,
    predict_line,
)
from scipy import stats

from sbi_cfmtr import GaussianNoise, Task, get_task, predict, refine, sample_posterior, transport

X_O = torch.tensor([[-0.8, 0.1], [-0.1, 0.7], [0.4, 0.6], [0.9, 1.4]])
TIMES = [-1.0, 3.0, 0.5]
FIT = ("fit", "line", "data.csv", "--out", "out", "--predict", "new.csv")


@pytest.fixture(scope="module")
def result():
    return sample_posterior(
        create_line_task(derived={"sum": lambda theta: theta.sum(1)}), X_O, seed=0
    )


def compute_curve_moments(x_o, times):
    """Return the posterior mean and covariance of the line at `times`."""
    exact = compute_line_posterior(x_o)[0]
    basis = np.column_stack([np.ones(len(times)), times])
    return basis @ exact.mean.numpy(), basis @ exact.covariance_matrix.numpy() @ basis.T


def assert_matches_line(draws, noise_sd, tolerance):
    mean, covariance = compute_curve_moments(X_O, TIMES)
    covariance += noise_sd**2 * np.eye(len(TIMES))
    sd = np.sqrt(covariance.diagonal())
    values = draws[..., 0].numpy()
    assert np.abs((values.mean(0) - mean) / sd).max() < tolerance
    assert np.abs((np.cov(values.T) - covariance) / np.outer(sd, sd)).max() < 1.5 * tolerance


@pytest.mark.parametrize("noise", [False, True])
def test_joint_predictions_match_closed_form(result, posterior, task, noise):
    noise_sd = NOISE_SD * noise
    assert_matches_line(predict(result, TIMES, noise, seed=0), noise_sd, 0.1)
    assert_matches_line(predict(posterior, TIMES, noise, task=task, x_o=X_O, seed=0), noise_sd, 0.3)


@pytest.mark.parametrize(
    "method, settings", [("triangular", {"num_points": 300}), ("svn", {"num_particles": 64})]
)
def test_transport_predictions_match_closed_form(task, method, settings):
    fitted = transport.fit(task, X_O, method, seed=0, **settings)
    assert_matches_line(predict(fitted, TIMES, seed=0), 0, 0.2)


def test_predictions_follow_sample_order_and_seed(result):
    frame = pd.DataFrame({"note": ["a"], "T (h)": [1]})
    assert torch.allclose(
        predict(result, frame).flatten(), result.derived["sum"].float(), atol=1e-6
    )
    global_state = torch.get_rng_state()
    first, second, third = (predict(result, TIMES, noise=True, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, second) and not torch.equal(first, third)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_failed_draws_are_nan_and_counted(result):
    task = create_line_task(lambda theta, t: predict_line(theta, t).sqrt())
    is_negative = result.samples[:, 0] < result.samples[:, 1]
    with pytest.warns(UserWarning, match=f"failed for {is_negative.sum():,} of 2,000 draws"):
        values = predict(result, [-1.0], noise=True, task=task)
    assert torch.equal(values.isnan().flatten(), is_negative)


def create_dose_task(forward=predict_line, **overrides):
    """Create a line whose values are multiplied by the dose, which it reads from the first row."""
    settings = {
        "parameter_names": ["offset", "slope"],
        "design_names": ["t", "dose", "well"],
        "measured_names": ["y"],
        "constant_design": ["dose"],
        "categories": {"well": ["=north", "7"]},
        "noise": GaussianNoise(NOISE_SD),
    }
    return Task(
        PRIOR,
        lambda theta, x: forward(theta, x) * x[:, :1, 1] + 10 * x[..., 2],
        **settings | overrides,
    )


def test_constant_columns_are_inherited_or_solved_separately(result):
    task = create_dose_task()
    problem = result.problem.from_task(task, [[0.0, 2.0, 0.0, 1.0]])
    dosed = replace(result, samples=torch.tensor([[1.0, 1.0]]), problem=problem)
    assert predict(dosed, [[1, "7"], [2, "=north"]]).flatten().tolist() == [14, 6]
    frame = pd.DataFrame({"well": 7, "dose": [5, None, 3, 5], "t": [1, 1, 1, 2]})
    assert predict(dosed, frame).flatten().tolist() == [20, 14, 16, 25]


def test_invalid_arguments_are_rejected(result, posterior):
    names = {"parameter_names": ["offset", "slope"], "design_names": ["t"], "measured_names": ["y"]}
    with_errors = Task(PRIOR, predict_line, noise=GaussianNoise("t"), **names)
    for source, design, options, message in [
        (posterior, TIMES, {"x_o": X_O}, "Pass `task`"),
        (result, TIMES, {"num_simulations": 5000}, "only to a task with a stochastic"),
        (result, TIMES, {"task": get_task("toy")}, "but the result's are"),
        (result, TIMES, {"task": with_errors}, "design, row 0, column 't' is -1"),
        (result, TIMES, {"x_o": X_O + 1}, "another set"),
        (result, TIMES, {"noise": GaussianNoise(1.0)}, "True or False"),
        (result, [0.0, np.nan], {}, "Row 1 needs a finite value for 't'"),
        (result, np.zeros((3, 2)), {}, r"shape \(3, 2\)"),
        (result, pd.DataFrame({"time": TIMES}), {}, "0 columns named 't'"),
        (result.samples, TIMES, {}, "not Tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            predict(source, design, **options)


def test_surrogate_only_result_predicts_only_within_training_designs(surrogate_posterior):
    task = get_task("toy")
    x_o = task.get_observation(2)
    approximate = refine(surrogate_posterior, task, x_o, 100, surrogate="only", seed=0)
    solve_count = task.solve_count
    values = predict(approximate, [0.5])
    with pytest.raises(ValueError, match="outside the range of its training designs"):
        predict(approximate, [0.5, 1.5])
    assert task.solve_count == solve_count
    assert torch.allclose(values, task.forward(approximate.samples, [[0.5]]), atol=0.02)
    assert predict(approximate, [1.5], task=task).isfinite().all()


@pytest.fixture
def use_task(monkeypatch):
    """Write a table of two sites, and return a function that sets the task of the command."""

    def set_task(task):
        monkeypatch.setattr("sbi_cfmtr.cli.task_loading.get_task", lambda _: task)
        return task

    monkeypatch.setattr("sbi_cfmtr.report.html.encode_figure", lambda _: b"")
    table = pd.DataFrame(X_O.numpy(), columns=["t", "y"]).assign(well="=north")
    sites = [table.assign(site="a", dose=1), table.assign(site="b", dose=2, y=2 * table["y"])]
    pd.concat(sites).to_csv("data.csv", index=False)
    return set_task


def test_grouped_command_writes_bands_joint_draws_and_derived_quantities(use_task):
    derived = {
        "is_steep": lambda theta: theta[:, 1] > 0.8,
        "root": lambda theta: (theta[:, 1] - 0.6).sqrt(),
    }

    def predict_until_limit(theta, design):
        is_failed = (design[..., 0] > 8) & (theta[:, 1:] > 0.8)
        return predict_line(theta, design).masked_fill(is_failed, torch.nan)

    use_task(create_dose_task(predict_until_limit, derived=derived))
    Path("new.csv").write_text("well,t\n7,3\n=north,0.1\n=north,9\n")
    output = run_command(*FIT, "--group", "site", "--num-samples", 1000)

    summary = pd.read_csv("out/summary.csv", index_col=["site", "parameter"])
    exact = compute_line_posterior(X_O)[0]
    slope = stats.norm(exact.mean[1], exact.stddev[1])
    assert summary["mean"]["a", "is_steep"] == pytest.approx(slope.sf(0.8), abs=0.05)
    assert summary.loc[("a", "is_steep"), "sd":"q95"].isna().all()
    assert summary["nan_fraction"]["a", "root"] == pytest.approx(slope.cdf(0.6), abs=0.05)
    assert "root is NaN in" in output and "is_steep" in output

    table = pd.read_csv("out/predictions.csv")
    assert table.iloc[:, :4].to_numpy().tolist() == [
        [site, t, dose, well]
        for site, dose in (("a", 1), ("b", 2))
        for t, well in ((3, "7"), (0.1, "'=north"), (9, "'=north"))
    ]
    for rows, dose in ((table[:2], 1), (table[3:5], 2)):
        line = compute_line_posterior(X_O, NOISE_SD / dose)[0]
        basis = np.array([[1, 3], [1, 0.1]]) * dose
        mean = basis @ line.mean.numpy() + [10, 0]
        variance = (basis @ line.covariance_matrix.numpy() @ basis.T).diagonal()
        for prefix, sd in (("", variance**0.5), ("measurement_", (variance + NOISE_SD**2) ** 0.5)):
            scores = (rows[[f"{prefix}q05", f"{prefix}q95"]].T - mean) / sd
            assert np.abs(scores.T - [-1.645, 1.645]).max(axis=None) < 0.25
    failed_fractions = summary["mean"][:, "is_steep"].to_numpy()
    assert table["failed_fraction"].tolist() == pytest.approx(np.kron(failed_fractions, [0, 0, 1]))
    assert f"failed for {round(1000 * failed_fractions.sum())} of 2,000 draws of a, b" in output

    data = az.from_netcdf("out/posterior.nc")
    draws = data.posterior.sel(group="b")
    curve = data.predictions_noise_free["y"].sel(row=4)
    assert curve["group"] == "b" and data.predictions_constant_data["well"][4] == "=north"
    assert np.allclose(curve, 2 * (draws["offset"] + 0.1 * draws["slope"]), atol=1e-5)
    noise = data.predictions["y"].sel(row=4) - curve
    assert float(noise.std()) == pytest.approx(NOISE_SD, rel=0.1)
    assert (draws["is_steep"] == (draws["slope"] > 0.8)).all()
    assert "Predictions at new designs" in Path("out/report.html").read_text()


def test_group_column_selects_rows_and_failed_group_has_empty_predictions(use_task):
    def fail_at_high_dose(theta, design):
        return predict_line(theta, design).masked_fill(design[..., 1] > 1, torch.nan)

    use_task(create_dose_task(fail_at_high_dose, derived={"sum": lambda theta: theta.sum(1)}))
    Path("new.csv").write_text("site,well,t,dose\nb,7,1,1\na,7,1,\na,7,1,0.5\n")
    run_command(*FIT, "--group", "site", "--num-samples", 100)
    total = pd.read_csv("out/summary.csv", index_col=["site", "parameter"])["mean"]["a", "sum"]
    table = pd.read_csv("out/predictions.csv")
    assert table[["site", "dose"]].to_numpy().tolist() == [["a", 1], ["a", 0.5], ["b", 1]]
    assert table["mean"].tolist() == pytest.approx(
        [10 + total, 10 + total / 2, np.nan], nan_ok=True
    )


def test_invalid_table_or_derived_quantity_is_rejected_before_sampling(use_task):
    def reject_negative_times(theta, design):
        if (design[..., 0] < -1).any():
            raise ValueError("The time precedes the start.")
        return predict_line(theta, design)

    task = use_task(
        create_dose_task(reject_negative_times, derived={"row": lambda theta: theta[0]})
    )
    grouped_fit = (*FIT, "--group", "site")
    for text, arguments, message in [
        ("t\n1\n", grouped_fit, "'well'"),
        ("t,well\n1,7\n,7\n", grouped_fit, "new.csv: Row 3 needs a finite value for 't'"),
        ("t,well,site\n1,7,c\n", grouped_fit, "Row 2 names the site 'c', which is not in the data"),
        ("t,well\n1,7\n", FIT, "'dose' varies among the observed rows"),
        ("t,well\n-2,7\n", grouped_fit, "new.csv: The time precedes the start"),
        ("t,well\n1,7\n", (*FIT[:-1], "out/predictions.csv"), "would replace"),
        ("t,well\n1,7\n", grouped_fit, "derived['row'] returned shape (2,)"),
    ]:
        Path("new.csv").write_text(text)
        assert_command_fails(*arguments, message=message)
    assert task.solve_count < 100
    assert not Path("out").exists()
