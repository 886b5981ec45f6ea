"""The command `fit`, from a table to the files that it writes, and its store of solves."""

import os
import re
from pathlib import Path

import arviz as az
import pandas as pd
import pytest
import torch
from cli_support import assert_command_fails, invoke_command, run_command
from matplotlib.figure import Figure
from problems import (
    NOISE_SD,
    PRIOR,
    compute_line_posterior,
    create_line_task,
    predict_line,
    sample_times,
)

from sbi_cfmtr import Task

FIT = ("fit", "line", "data.csv", "--out", "out")
QUICK_FIT = (*FIT, "--num-samples", 100)
OUTPUT_NAMES = ["posterior.nc", "report.html", "summary.csv"]
STORE_PATH = Path("out/fit.solves")
MAX_REPORT_SOLVE_COUNT = 400
#: Covers the solves that select the dtype, validate the model and compare it with the store.
MAX_PROBE_COUNT = 30


def write_table(x, **extra_columns):
    table = pd.DataFrame(x.numpy(), columns=["t", "y"])
    table.assign(**extra_columns).to_csv("data.csv", index=False)


@pytest.fixture
def use_task(monkeypatch, x_o):
    """Write the table, and return a function that sets the task that the command loads."""

    def set_task(task):
        monkeypatch.setattr("sbi_cfmtr.cli.task_loading.get_task", lambda _: task)
        return task

    write_table(x_o)
    return set_task


@pytest.fixture
def skip_rendering(monkeypatch):
    """Build the figures without rasterizing them, which takes most of a run's time."""
    monkeypatch.setattr("sbi_cfmtr.report.html.encode_figure", lambda _: b"")


def read_sampler_solve_count():
    return int(az.from_netcdf("out/posterior.nc").posterior.attrs["num_solves"])


def test_outputs_match_closed_form_within_solve_budget(use_task, x_o):
    task = use_task(create_line_task())
    assert "You can trust" in run_command(*FIT)
    assert sorted(os.listdir("out")) == OUTPUT_NAMES

    expected, log_evidence = compute_line_posterior(x_o)
    summary = pd.read_csv("out/summary.csv")
    assert summary["mean"].tolist() == pytest.approx(expected.mean.tolist(), abs=0.03)
    assert summary["sd"].tolist() == pytest.approx(expected.stddev.tolist(), rel=0.1)
    data = az.from_netcdf("out/posterior.nc")
    assert float(data.posterior["slope"].mean()) == pytest.approx(summary["mean"][1], rel=1e-5)
    assert data.posterior.attrs["log_evidence"] == pytest.approx(log_evidence, abs=0.1)

    solve_count = read_sampler_solve_count()
    assert task.solve_count <= solve_count + MAX_REPORT_SOLVE_COUNT + MAX_PROBE_COUNT
    page = Path("out/report.html").read_text()
    assert f"{solve_count:,} for sampling, and 400 for the checks" in page
    assert "Sequential Monte Carlo" in page
    assert page.count('src="data:image/png') == 3
    assert "network" not in re.sub(r"base64,[^\"]*", "", page)

    # xarray aligns the groups by their coordinates, so this fails if they label other draws.
    mean = data.posterior["offset"] + data.posterior["slope"] * data.constant_data["t"]
    residuals = (data.observed_data["y"] - mean) / NOISE_SD
    log_normalizer = data.log_likelihood["y"] + residuals**2 / 2
    assert dict(log_normalizer.sizes) == {"chain": 4, "draw": 100, "row": 4}
    assert float(log_normalizer.std()) < 1e-3
    noise = data.posterior_predictive["y"] - mean
    assert float(noise.std()) == pytest.approx(NOISE_SD, rel=0.1)


@pytest.mark.usefixtures("skip_rendering")
def test_misfit_is_reported_and_task_plot_shares_solve_budget(use_task):
    class PlottedTask(Task):
        def plot(self, samples, x_o):
            self.forward(samples, x_o[:, :1])
            return Figure()

    line = create_line_task()
    names = {"design_names": ["t"], "measured_names": ["y"]}
    task = use_task(PlottedTask(PRIOR, predict_line, sample_times, line.noise, num_rows=4, **names))
    t = torch.linspace(-1, 1, 40)
    write_table(torch.stack([t, 3 * t.abs()], 1))
    output = run_command(*FIT, "--num-samples", 500)
    assert "Do not trust" in output and "unlikely to have produced" in output
    assert "in long runs" in output
    assert "The solution" in Path("out/report.html").read_text()
    added_count = task.solve_count - read_sampler_solve_count()
    assert added_count <= MAX_REPORT_SOLVE_COUNT + MAX_PROBE_COUNT


@pytest.mark.usefixtures("skip_rendering")
def test_interrupted_run_continues_without_repeating_solves(use_task):
    solved_rows = []

    def record_solves(theta, t):
        solved_rows.extend(map(tuple, theta.tolist()))
        return predict_line(theta, t)

    def interrupt_solves(theta, t):
        if len(solved_rows) > 3000:
            raise KeyboardInterrupt
        return record_solves(theta, t)

    use_task(create_line_task(interrupt_solves))
    assert invoke_command(*QUICK_FIT, "--no-surrogate").exit_code == 130
    assert os.listdir("out") == [STORE_PATH.name]
    earlier_rows = set(solved_rows)
    solved_rows.clear()

    use_task(create_line_task(record_solves))
    run_command(*QUICK_FIT, "--no-surrogate")
    assert len(earlier_rows) > 3000
    assert len(earlier_rows.intersection(solved_rows)) <= MAX_PROBE_COUNT
    assert sorted(os.listdir("out")) == OUTPUT_NAMES


@pytest.mark.usefixtures("skip_rendering")
def test_surrogate_is_used_on_request_and_named_in_report(use_task):
    use_task(create_line_task())
    run_command(*QUICK_FIT, "--surrogate")
    assert "A surrogate, corrected" in Path("out/report.html").read_text()


def test_edited_model_or_design_requires_force(use_task, x_o):
    limited_fit = (*QUICK_FIT, "--max-solves", 350)
    budget_remedy = "or raise --max-solves to continue"
    use_task(create_line_task())
    assert_command_fails(*limited_fit, message=budget_remedy)

    use_task(create_line_task(lambda theta, t: 2 * predict_line(theta, t)))
    assert_command_fails(*limited_fit, message="does not reproduce them. Restore the task")
    assert_command_fails(*limited_fit, "--force", message=budget_remedy)

    write_table(x_o[:3], site=list("aab"))
    assert_command_fails(*limited_fit, "--group", "site", message="another design. Restore")

    write_table(x_o)
    names = {"design_names": ["t"], "measured_names": ["y"]}
    prior = torch.distributions.Normal(0.0, 1.0)
    noise = create_line_task().noise
    use_task(
        Task(prior, lambda theta, t: theta * t[..., 0], sample_times, noise, num_rows=4, **names)
    )
    assert_command_fails(*limited_fit, message="another number of parameters. Restore")


@pytest.mark.usefixtures("skip_rendering")
def test_failed_group_keeps_other_groups_and_store(use_task, x_o):
    def fail_at_late_times(theta, t):
        return predict_line(theta, t).masked_fill(t[..., 0] > 5, torch.nan)

    use_task(create_line_task(fail_at_late_times))
    write_table(torch.cat([torch.tensor([[9.0, 0.0]]), x_o]), site=["north"] + ["south"] * 4)
    grouped_fit = (*FIT, "--num-samples", 500, "--group", "site")
    output = run_command(*grouped_fit)
    assert "1 of 2 groups could not be sampled" in output
    assert "site 'north': The likelihood is zero" in output
    assert "or narrow the prior." in output and "refine" not in output
    summary = pd.read_csv("out/summary.csv", index_col="site")
    assert summary["mean"]["north"].isna().all()
    expected = compute_line_posterior(x_o)[0].mean.tolist()
    assert summary["mean"]["south"].tolist() == pytest.approx(expected, abs=0.05)
    assert sorted(os.listdir(STORE_PATH)) == ["set-0", "set-1"]
    assert_command_fails(*grouped_fit, message="To continue it, first remove summary.csv")


def test_task_without_likelihood_is_referred_to_train(use_task):
    use_task(Task(PRIOR, design=sample_times, simulator=predict_line, num_rows=4))
    assert_command_fails(*FIT, message="Train a network with `sbi-cfmtr train`")
    assert not Path("out").exists()
