"""The commands `fit` and `infer` with a `Population`, and the checks in their report."""

import html
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import torch
from cli_support import assert_command_fails, run_command
from problems import NOISE_SD, compute_line_posterior, create_line_task

from sbi_cfmtr import ConvergenceError, SetPosterior
from sbi_cfmtr.data.sets import Sets
from sbi_cfmtr.report.population import page
from sbi_cfmtr.report.population.analysis import _select_shown_groups
from sbi_cfmtr.report.population.predictive_check import assign_bins, compare_with_replicates

SCRIPT = """
from problems import create_line_task
from torch.distributions import Normal
from sbi_cfmtr import Population

task = create_line_task()
population = Population(task, {"offset": 0.3}, covariates={"offset": {"age": Normal(0.0, 1.0)}})
"""
SIMULATOR_SCRIPT = """
import torch
from problems import NOISE_SD, predict_line
from torch.distributions import Normal
from sbi_cfmtr import Population, Task

task = Task(
    {"offset": Normal(0.0, 0.5), "slope": Normal(0.0, 0.5)},
    simulator=lambda theta, t: torch.normal(predict_line(theta, t), NOISE_SD),
    design_names=["t"],
    measured_names=["y"],
)
population = Population(task, {"offset": 0.3})
"""
EFFECT_SD = 0.3
#: Markup, invalid math text and a formula.
LABELS = ["<b>A</b>", "$\\x$", "=1+1"]
AGES = np.array([-0.5, 0.0, 1.5])
GROUP_INDICES = np.array([0, 0, 1, 1, 2, 2])
TIMES = np.array([-1, 0.5, -0.5, 1, -0.5, 0.5])
MEASURED = np.array([-0.6, 0.4, 0.4, 1.1, 0.5, 1.2])
FIT = ("fit", "model.py:population", "data.csv", "--out", "out")
GROUPED_FIT = (*FIT, "--group", "site")
INFER = ("infer", "model", "data.csv", "--task", "model.py:population", "--out", "out")


@pytest.fixture
def table():
    """Write the script and the data, and return the data."""
    Path("model.py").write_text(SCRIPT)
    columns = {"site": np.array(LABELS)[GROUP_INDICES], "age": AGES[GROUP_INDICES]}
    table = pd.DataFrame(columns | {"t": TIMES, "y": MEASURED})
    table.to_csv("data.csv", index=False)
    return table


def compute_joint_posterior():
    """Return the mean and the covariance of (offset, slope, coefficient, the three effects)."""
    basis = np.column_stack([np.ones(6), TIMES, AGES[GROUP_INDICES], np.eye(3)[GROUP_INDICES]])
    precision = np.diag([1, 1, 1, *[EFFECT_SD**-2] * 3]) + basis.T @ basis / NOISE_SD**2
    covariance = np.linalg.inv(precision)
    return covariance @ basis.T @ MEASURED / NOISE_SD**2, covariance


def assert_matches_combinations(estimates, weights, added_variance=0.0):
    """Compare the columns `mean` and `sd` with linear combinations of the joint posterior."""
    mean, covariance = compute_joint_posterior()
    weights = np.array(weights)
    sd = np.sqrt(np.diag(weights @ covariance @ weights.T) + added_variance)
    assert np.abs((estimates["mean"] - weights @ mean) / sd).max() < 0.15
    assert np.abs(estimates["sd"] / sd - 1).max() < 0.12


def test_fit_outputs_match_closed_form(table, monkeypatch):
    table.assign(age=table["age"].mask(table["site"].duplicated())).rename(
        columns={"age": "Age (decades)"}
    ).to_csv("data.csv", sep=";", decimal=",", index=False)
    Path("new.csv").write_text("t,age\n0,2\n1,2\n0,-1\n")
    analyses = []
    draw_sections = page._draw_sections
    monkeypatch.setattr(
        page,
        "_draw_sections",
        lambda analysis: analyses.append(analysis) or draw_sections(analysis),
    )
    output = run_command(*GROUPED_FIT, "--predict", "new.csv", "--num-samples", 2000)
    assert "You can trust" in output and "The posterior is exact" in output
    assert "apply to a group with age = 0." in output

    summary = pd.read_csv("out/summary.csv", index_col="parameter")
    estimates = summary.loc[["offset", "slope", "coefficient(offset, age)"]]
    assert_matches_combinations(estimates, np.eye(6)[:3])
    groups = pd.read_csv("out/groups.csv")
    assert groups["site"].tolist() == [*LABELS[:2], "'=1+1"]
    assert_matches_combinations(groups, np.column_stack([np.ones(3), np.zeros(3), AGES, np.eye(3)]))
    assert groups["fit_p_value"].between(0.2, 1).all() and groups["pareto_k"].notna().all()
    predictions = pd.read_csv("out/predictions.csv")
    weights = [[1, 0, 2, 0, 0, 0], [1, 1, 2, 0, 0, 0], [1, 0, -1, 0, 0, 0]]
    assert_matches_combinations(predictions, weights, EFFECT_SD**2)
    data = az.from_netcdf("out/posterior.nc")
    assert data.log_likelihood["group"].to_numpy().tolist() == LABELS
    assert data.predictions.sizes["chain"] == data.posterior.sizes["chain"]

    (analysis,) = analyses
    for index, draws in enumerate(analysis.separate.samples.unbind(1)):
        rows = torch.tensor(np.column_stack([TIMES, MEASURED])[index == GROUP_INDICES])
        exact = compute_line_posterior(rows)[0]
        assert ((draws.mean(0) - exact.mean) / exact.stddev).abs().max() < 0.2
    mean, covariance = compute_joint_posterior()
    within = np.trace((np.eye(3) - 1 / 3) @ covariance[3:, 3:]) / 3
    shrinkage = 1 - np.sqrt(mean[3:].var() / (mean[3:].var() + within))
    assert float(analysis.shrinkage) == pytest.approx(shrinkage, abs=0.04)
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert LABELS[0] not in report and html.escape(LABELS[0]) in report
    assert report.count("<img") == 4


def test_infer_predicts_fitted_groups(table, posterior, monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.report.html.encode_figure", lambda _: b"")
    monkeypatch.setattr("sbi_cfmtr.report.population.analysis._MAX_SHOWN_GROUP_COUNT", 2)
    monkeypatch.setattr("sbi_cfmtr.report.population.analysis._WORST_GROUP_COUNT", 1)
    monkeypatch.setattr("sbi_cfmtr.report.population.analysis._MAX_SEPARATE_SOLVE_COUNT", 10)
    SetPosterior(posterior.estimator).save("model")
    pd.DataFrame({"site": [LABELS[1], LABELS[2]], "t": [1, -1]}).to_csv("new.csv", index=False)
    run_command(*INFER, "--group", "site", "--predict", "new.csv", "--num-samples", 1000)
    weights = [[1, 1, AGES[1], 0, 1, 0], [1, -1, AGES[2], 0, 0, 1]]
    assert_matches_combinations(pd.read_csv("out/predictions.csv"), weights)
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert "This shows 2 of 3 groups" in report and "separate fit failed for 2" in report
    assert len(pd.read_csv("out/groups.csv")) == 3
    assert_command_fails(*INFER, "--force", "--no-refine", message="not take --no-refine.")
    assert_command_fails(*INFER, "--force", "--surrogate-only", message="not take --surrogate-only")


def test_infer_without_likelihood_is_reported_as_approximate(table, posterior, monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.report.html.encode_figure", lambda _: b"")
    Path("model.py").write_text(SIMULATOR_SCRIPT)
    SetPosterior(posterior.estimator).save("model")
    assert_command_fails(*GROUPED_FIT, message="`fit` needs a likelihood")
    output = run_command(*INFER, "--group", "site", "--num-samples", 1000)
    assert "Use this result with care" in output and "The posterior is approximate" in output
    assert "pareto_k" not in pd.read_csv("out/groups.csv")


@pytest.mark.parametrize(
    "columns, arguments, message",
    [
        ({}, FIT, "needs --group COLUMN"),
        ({}, (*GROUPED_FIT, "--surrogate", "--max-solves", 9), "--surrogate or --max-solves"),
        ({}, (*GROUPED_FIT, "--num-samples", 500), "--num-samples of at least 1,000"),
        ({}, (*GROUPED_FIT, "--set", "sd=1"), "population is a Population"),
        ({}, ("fit", "model.py", *FIT[2:]), "['task', 'population']"),
        ({"site": "A"}, GROUPED_FIT, "data.csv has only one group"),
        ({"age": range(6)}, GROUPED_FIT, "the covariate 'age' varies from 0 to 1"),
        ({"age": [None, None, 1, 1, 2, 2]}, GROUPED_FIT, "no finite value of the covariate 'age'"),
        ({"age": None}, GROUPED_FIT, "no column for the covariate 'age'"),
        ({"age": list("MMFFMM")}, GROUPED_FIT, "Row 2, column 'age' holds 'M', but the covariate"),
    ],
)
def test_invalid_input_is_rejected(table, columns, arguments, message):
    table.assign(**columns).dropna(axis=1, how="all").to_csv("data.csv", index=False)
    assert_command_fails(*arguments, message=message)
    assert not Path("out").exists()


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    "content, message",
    [
        ("t\n1\n", "Row 2 needs a value of the covariate 'age'"),
        ("site,t\nZ,1\n", "To predict a new group, omit the column 'site'"),
        ("site,t,age\n<b>A</b>,1,3\n", "Row 2 has another 'age'"),
    ],
)
def test_invalid_prediction_table_is_rejected(content, message):
    Path("new.csv").write_text(content)
    assert_command_fails(*GROUPED_FIT, "--predict", "new.csv", message=message)


@pytest.mark.usefixtures("table")
def test_group_file_replaces_no_file_by_default_and_never_the_data():
    Path("out").mkdir()
    Path("out/groups.csv").write_text(Path("data.csv").read_text())
    assert_command_fails(*GROUPED_FIT, message="groups.csv exists")
    arguments = ("fit", FIT[1], "out/groups.csv", *GROUPED_FIT[3:], "--force")
    assert_command_fails(*arguments, message="would replace out/groups.csv")


@pytest.mark.usefixtures("table")
def test_convergence_failure_writes_nothing(monkeypatch):
    def fail_to_converge(*_, **__):
        raise ConvergenceError("The chains did not converge.")

    monkeypatch.setattr("sbi_cfmtr.cli.population_commands.fit_population", fail_to_converge)
    assert_command_fails(*GROUPED_FIT, message="The chains did not converge.")
    assert not Path("out").exists()


@pytest.mark.usefixtures("table", "in_process_store")
def test_other_commands_use_task_of_population():
    output = run_command("tasks", "model.py:population")
    assert "Varying between groups: offset" in output and "Covariate columns: age" in output
    arguments = ("model.py:population", "--out", "store", "--num-simulations", 3)
    assert "holds 3 simulations" in run_command("simulate", *arguments)


def test_shown_groups_include_worst_fits_and_smallest_groups():
    p_values = torch.ones(100).index_fill(0, torch.tensor([41]), 0.001)
    row_counts = torch.full((100,), 8).index_fill(0, torch.tensor([52, 53]), 1)
    indices = _select_shown_groups(p_values, row_counts)
    assert len(set(indices)) == 12 and {41, 52, 53} <= set(indices)


def test_bins_keep_ties_together_and_are_ordered():
    x = torch.cat([torch.zeros(60), torch.linspace(1, 2, 60)])
    bins = assign_bins(x)
    assert bins[:60].eq(0).all() and bins[60:].gt(0).all()
    assert bins[60:].bincount()[1:].tolist() == [12] * 5
    assert bins.diff().ge(0).all()


def test_predictive_check_is_calibrated_and_detects_local_misfit():
    generator = torch.Generator().manual_seed(0)
    times = torch.arange(4.0).repeat(30)
    effects = torch.randn(240, 30, generator=generator).repeat_interleave(4, 1)
    studies = times + effects + torch.randn(240, 120, generator=generator)
    task = create_line_task()

    def check_study(measured):
        sets = Sets(torch.stack([times, measured], 1), torch.full((30,), 4), torch.arange(120))
        return compare_with_replicates(task, sets, studies[40:, :, None])

    checks = [check_study(measured) for measured in studies[:40]]
    assert 0.35 < np.mean([check.p_value for check in checks]) < 0.65
    outside_counts = [check.columns[0].outside_count for check in checks]
    assert np.mean(outside_counts) / 120 == pytest.approx(0.1, abs=0.03)
    expected = np.quantile(studies[0].view(30, 4), [0.05, 0.5, 0.95], axis=0)
    np.testing.assert_allclose(checks[0].columns[0].observed, expected, atol=1e-5)
    assert check_study(studies[0] + 2.5 * (times == 3)).p_value <= 0.01
