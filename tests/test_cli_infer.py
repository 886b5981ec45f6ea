"""The command `infer`, from a table to the files that it writes."""

import os
import re
import runpy
from pathlib import Path

import arviz as az
import pandas as pd
import pytest
import torch
import xarray
from cli_support import (
    MEASURED_NAME,
    PARAMETER_NAMES,
    TASK_OPTION,
    TASK_SCRIPT,
    assert_command_fails,
    run_command,
    save_model,
    write_input_files,
    write_table,
)
from problems import compute_line_posterior, train_posterior

from sbi_cfmtr import BudgetExceededError, ConvergenceError, get_task, load_posterior, refine

INFER_WITHOUT_TASK = ("infer", "model", "data.csv", "--out", "out")
INFER = (*INFER_WITHOUT_TASK, *TASK_OPTION)
LARGE_OFFSET_SCRIPT = """
import torch
from sbi_cfmtr import GaussianNoise, Task

task = Task(
    [torch.distributions.Normal(torch.tensor([1e6]), torch.tensor([1.0]))],
    lambda theta, t: theta + (t[..., 0] - 2460000),
    2460000 + torch.linspace(0, 1, 9, dtype=torch.float64),
    GaussianNoise(0.04),
    num_rows=4,
    parameter_names=["level"],
    design_names=["date"],
    measured_names=["y"],
)
"""


@pytest.fixture(autouse=True)
def input_files(posterior, x_o):
    write_input_files(posterior, x_o)


def read_report():
    return Path("out/report.html").read_text()


def test_refined_outputs_match_closed_form_for_barely_trained_model(x_o):
    train_posterior(runpy.run_path("model.py")["task"](), 100, 30).save("model")
    assert "You can trust" in run_command(*INFER)

    expected, log_evidence = compute_line_posterior(x_o)
    summary = pd.read_csv("out/summary.csv")
    assert summary["parameter"].tolist() == ["<b>k</b>", "'=1+1"]
    assert summary["mean"].tolist() == pytest.approx(expected.mean.tolist(), abs=0.03)
    assert summary["sd"].tolist() == pytest.approx(expected.stddev.tolist(), rel=0.1)
    draws = az.from_netcdf("out/posterior.nc").posterior
    assert float(draws["=1+1"].mean()) == pytest.approx(summary["mean"][1], rel=1e-5)
    assert draws.attrs["log_evidence"] == pytest.approx(log_evidence, abs=0.1)
    page = read_report()
    assert "&lt;b&gt;k&lt;/b&gt;" in page and "<b>" not in page
    assert page.count('src="data:image/png') == page.count("src=") == 3

    assert_command_fails(*INFER_WITHOUT_TASK, message="--force")
    assert read_report() == page


def test_script_named_in_model_file_is_not_run(posterior):
    save_model(posterior, origin={"name": "model.py:task", "arguments": {}})
    output = run_command(*INFER_WITHOUT_TASK)
    assert "Nothing has checked" in output and "Name the task with --task" in output
    assert "derived quantities of the task are omitted" in output
    assert_command_fails("design", "model", message="--task my_model.py:name")
    predict_options = ("--predict", "data.csv", "--force")
    assert_command_fails(*INFER_WITHOUT_TASK, *predict_options, message="--task my_model.py:name")
    assert not Path("script_has_run").exists()


@pytest.mark.parametrize("refine_flag", ["--refine", "--no-refine"])
def test_data_in_wrong_units_are_not_trusted(x_o, refine_flag):
    write_table(x_o * torch.tensor([1, 10]))
    assert "Do not trust" in run_command(*INFER, refine_flag)


def test_design_outside_training_range_requires_extrapolate():
    write_table(torch.tensor([[0.0, 0.5], [3.0, 1.0]]))
    assert_command_fails(*INFER_WITHOUT_TASK, message="or pass --extrapolate")
    output = run_command(*INFER_WITHOUT_TASK, "--extrapolate")
    assert "Do not trust" in output and "column 't' is 3, but training covered" in output
    assert "extrapolate" not in output


@pytest.mark.parametrize("refine_flag", ["--refine", "--no-refine"])
def test_groups_are_fitted_separately(x_o, refine_flag):
    sets = {"=a": x_o, "007": x_o[:2] * torch.tensor([1, -1]), "<i>": x_o * torch.tensor([0, 5])}
    order = torch.randperm(10)
    subjects = [name for name, x in sets.items() for _ in x]
    write_table(torch.cat(list(sets.values()))[order], Subject=[subjects[i] for i in order])
    output = run_command(*INFER, "--group", "subject", refine_flag)
    assert "fits 1 of 3 groups badly" in output
    assert "<i>" not in read_report()
    summary = pd.read_csv("out/summary.csv", index_col="subject")
    draws = az.from_netcdf("out/posterior.nc").posterior["=1+1"]
    for name, escaped_name in [("=a", "'=a"), ("007", "007")]:
        if refine_flag == "--refine":
            expected = compute_line_posterior(sets[name])[0].mean.tolist()
        else:
            expected = load_posterior("model").sample((10_000,), sets[name]).mean(0).tolist()
        assert summary["mean"][escaped_name].tolist() == pytest.approx(expected, abs=0.05)
        assert float(draws.sel(group=name).mean()) == pytest.approx(expected[1], abs=0.05)


def test_failed_group_is_named_and_other_groups_are_kept(x_o, monkeypatch):
    def reject_small_sets(posterior, task, observed, *arguments, **options):
        if len(observed.rows) == 1:
            raise BudgetExceededError("The budget is spent.")
        if len(observed.rows) < 4:
            raise ConvergenceError("The replicates disagree.")
        return refine(posterior, task, observed, *arguments, **options)

    monkeypatch.setattr("sbi_cfmtr.report.refinement.refine", reject_small_sets)
    write_table(x_o[:2])
    assert_command_fails(*INFER, message="data.csv: The replicates disagree.")
    write_table(x_o, site=list("abbb"))
    assert_command_fails(
        *(*INFER, "--group", "site"),
        message="all 2 groups. The first: data.csv, site 'a': The budget is spent. Check the data",
    )
    assert not Path("out").exists()

    write_table(torch.cat([x_o[:2], x_o]), site=["north"] * 2 + ["south"] * 4)
    output = run_command(*INFER, "--group", "site")
    for text in (output, read_report()):
        assert "Do not trust" in text and "empty: north" in text and "replicates disagree" in text
        assert "exact" not in text.split("base64")[0]
    summary = pd.read_csv("out/summary.csv", index_col="site")
    assert summary.index.tolist() == ["north", "north", "south", "south"]
    assert summary.loc["north"].drop(columns="parameter").isna().all(axis=None)
    expected = compute_line_posterior(x_o)[0].mean.tolist()
    assert summary["mean"]["south"].tolist() == pytest.approx(expected, abs=0.05)
    draws = az.from_netcdf("out/posterior.nc").posterior["=1+1"]
    assert draws.sel(group="north").isnull().all()
    assert float(draws.sel(group="south").mean()) == pytest.approx(expected[1], abs=0.05)


def test_unrefined_verdict_follows_coverage_at_design():
    infer = (*INFER, "--no-refine", "--force")
    output = run_command(*infer)
    assert "with care" in output and "1,000 simulations at this table's design" in output
    # With this noise, the network's 90% intervals cover about 76%.
    output = run_command(*infer, "--set", "sd=0.42")
    assert "Do not trust" in output and "Omit --no-refine" in output
    assert 72 <= int(re.search(r"true value (\d+)%", output)[1]) <= 81


def test_reordered_parameters_are_rejected():
    reordered_names = repr(PARAMETER_NAMES[::-1])
    Path("model.py").write_text(TASK_SCRIPT.replace(repr(PARAMETER_NAMES), reordered_names))
    assert_command_fails(*INFER, message=reordered_names)
    assert not Path("out").exists()


def test_names_that_stdout_and_netcdf4_cannot_encode_are_written(posterior):
    save_model(posterior, ("β", "slope"), "[Ca]")
    Path("data.csv").write_text("t,[Ca]\n0,1\n")
    # As when netCDF4 is installed, the default engine cannot write this file.
    with xarray.set_options(netcdf_engine_order=["scipy"]):
        output = run_command(*INFER_WITHOUT_TASK, encoding="cp1252")
    assert "\\u03b2" in output
    assert pd.read_csv("out/summary.csv")["parameter"].tolist() == ["β", "slope"]
    assert az.from_netcdf("out/posterior.nc").observed_data["[Ca]"].values.tolist() == [1]
    assert sorted(os.listdir("out")) == ["posterior.nc", "report.html", "summary.csv"]


def test_large_offsets_keep_their_digits_from_table_to_report():
    Path("model.py").write_text(LARGE_OFFSET_SCRIPT)
    train_posterior(runpy.run_path("model.py")["task"], 100, 1).save("model")
    rows = [(2460000 + t, 1000000.29 + t) for t in (0.12, 0.37, 0.62, 0.87)]
    pd.DataFrame(rows, columns=["date", "y"]).to_csv("data.csv", index=False)
    output = run_command(*INFER)
    summary = pd.read_csv("out/summary.csv").iloc[0]
    assert summary["mean"] == pytest.approx(1000000.29, abs=0.003, rel=0)
    assert summary["q95"] - summary["q05"] == pytest.approx(2 * 1.645 * 0.02, rel=0.1)
    for text in (output, read_report()):
        assert all(f"{summary[name]:,.3f}" in text for name in ("mean", "q05", "q95"))


def test_errors_name_their_location_in_one_line():
    Path("data.csv").write_text(f"Title\n\nt,{MEASURED_NAME},id\n0,1,a\n7,1,b\n")
    for options, message in [
        (("--group", "id"), "data.csv, id 'b', row 5, column 't' is 7, but training"),
        (("--task", "toy"), "but the posterior was trained on"),
        (("--refine",), "--task"),
        (("--device", "tpu"), "--device tpu"),
        (("--task", "model.py:nothing"), "no Task"),
        (("--num-samples", "x"), "--num-samples"),
        (("--num-samples", 10**9), "Lower --num-samples"),
    ]:
        assert_command_fails(*INFER_WITHOUT_TASK, *options, message=message)
    assert_command_fails(
        "infer", "data.csv", "data.csv", "--out", "out", message="not an sbi_cfmtr model"
    )
    Path("model.py").write_text("\n1 / 0")
    assert_command_fails(*INFER, message="model.py, line 2: ZeroDivisionError")
    assert not Path("out").exists()


def test_registered_task_is_rebuilt_with_its_arguments():
    task = get_task("seir", noise_sd=30.0)
    train_posterior(task, 100, 1).save("model")
    table = pd.DataFrame(task.get_observation(10).numpy(), columns=task.schema.columns)
    table.to_excel("data.xlsx")
    output = run_command("infer", "model", "data.xlsx", "--out", "out", "--num-samples", 100)
    assert "fits these data about as well" in output
    assert "The solution" in read_report()


@pytest.fixture
def toy_task(surrogate_posterior, monkeypatch):
    """The task that `infer` loads for a model file with a surrogate, and a table of two sites."""
    task = get_task("toy")
    monkeypatch.setattr("sbi_cfmtr.cli.inputs.load_definition", lambda *_: task)
    monkeypatch.setattr("sbi_cfmtr.report.html.encode_figure", lambda _: b"")
    surrogate_posterior.save("model")
    rows = get_task("toy").simulate([0.5], [[0.1], [0.3], [0.6], [0.9]])[0]
    table = pd.DataFrame(rows.numpy(), columns=task.schema.columns)
    table.assign(site=list("abab")).to_csv("data.csv", index=False)
    return task


@pytest.mark.parametrize("options", [(), ("--group", "site")])
def test_surrogate_only_solves_nothing_and_all_outputs_give_its_error(toy_task, options):
    options += ("--num-samples", 200, "--predict", "data.csv")
    output = run_command(*INFER_WITHOUT_TASK, "--surrogate-only", *options)
    assert toy_task.solve_count == 0
    assert az.from_netcdf("out/posterior.nc").predictions.attrs["model"] == "surrogate"
    attributes = az.from_netcdf("out/posterior.nc").posterior.attrs
    assert attributes["is_exact"] == 0 < attributes["kl_bound"]
    kl_bounds = pd.read_csv("out/summary.csv")["surrogate_kl_bound"]
    assert kl_bounds.max() == pytest.approx(attributes["kl_bound"])
    for text in (output, read_report()):
        assert "is approximate" in text and f"at most {attributes['kl_bound']:.2g} nats" in text
        assert "You can trust" not in text and "is exact" not in text


def test_surrogate_gives_exact_report_from_few_solves(toy_task):
    assert "is exact" in run_command(*INFER_WITHOUT_TASK, "--surrogate", "--num-samples", 1000)
    assert toy_task.solve_count < 2000
    assert "A surrogate of the model computed the bands" in read_report()
    data = az.from_netcdf("out/posterior.nc")
    assert data.posterior.attrs["method"] == "surrogate"
    assert "model" not in data.log_likelihood.attrs


def test_surrogate_only_needs_surrogate_and_refinement():
    assert_command_fails(*INFER, "--surrogate-only", message="has no surrogate")
    assert_command_fails(*INFER, "--surrogate-only", "--no-refine", message="cannot be combined")
