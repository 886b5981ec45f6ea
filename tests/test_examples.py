"""The scripts in examples/, at small sizes."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from problems import SMALL_ARCHITECTURE
from scipy.integrate import solve_ivp
from scipy.special import exp1, logsumexp
from scipy.stats import norm

from sbi_cfmtr import Architecture, FMPE_Transformer

ROOT = Path(__file__).parents[1]
# The example's fixed-step solver fails at extreme rates, and LOO has one observation for each day.
ignore_influenza_warnings = pytest.mark.filterwarnings(
    r"ignore:\d of 2,?000 simulations", "ignore:Estimated shape parameter of Pareto"
)

pytestmark = pytest.mark.analysis


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs a script with a small network, and returns what it printed."""
    monkeypatch.setattr(Architecture, "from_parameter_count", lambda count: SMALL_ARCHITECTURE)
    monkeypatch.setattr("sbi_cfmtr.training.loop._MIN_VALIDATION_INTERVAL", 200)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def parse_number(output, label):
    return float(re.search(rf"{label} (\S+)", output)[1])


def predict_drawdown(conductivity, storage, distance, minutes):
    """Return the Theis solution for a discharge of 788 m³/day and a thickness of 7 m."""
    argument = distance**2 * storage / (4 * conductivity * minutes / 1440)
    return 788 / (4 * np.pi * conductivity * 7) * exp1(argument)


def test_pumping_test_matches_quadrature_on_synthetic_data(run_example):
    noise_sd = 0.05
    distance = np.tile([30.0, 90.0], 5)
    minutes = np.geomspace(1, 800, 10)
    drawdown = predict_drawdown(50, 5e-5, distance, minutes)
    drawdown += np.random.default_rng(0).normal(0, noise_sd, len(drawdown))
    table = pd.DataFrame({"distance_m": distance, "time_min": minutes, "drawdown_m": drawdown})
    table.to_csv("drawdowns.csv", index=False)
    # The prior is log-uniform, so all points of this grid have the same prior mass.
    conductivity, storage = np.meshgrid(np.geomspace(10, 300, 200), np.geomspace(1e-6, 1e-3, 200))
    predictions = predict_drawdown(conductivity[..., None], storage[..., None], distance, minutes)
    log_likelihood = norm.logpdf(drawdown, predictions, noise_sd).sum(-1)
    log_evidence = logsumexp(log_likelihood) - np.log(log_likelihood.size)
    mean = np.average(conductivity, weights=np.exp(log_likelihood))

    output = run_example("pumping_test.py", "drawdowns.csv", "--max-rows", 10, "--steps", 40)
    assert parse_number(output, "log evidence:") == pytest.approx(log_evidence, abs=0.05)
    assert parse_number(output, "refined: k =") == pytest.approx(mean, abs=0.15)
    assert "network: k =" in output


def test_pumping_test_refines_real_data_beyond_trained_size(run_example, find_real_data):
    path = find_real_data("oude_korendijk_pumping_test.csv")
    output = run_example("pumping_test.py", path, "--max-rows", 20, "--steps", 200)
    assert parse_number(output, "log evidence:") == pytest.approx(100.62, abs=0.05)
    assert parse_number(output, "refined: k =") == pytest.approx(66.15, abs=0.1)


def compare_influenza_models(run_example, path):
    """Return the log Bayes factor of "infectious before bed" against "infectious in bed"."""
    options = ["--num-simulations", 2000, "--steps", 40, "--num-samples", 500]
    output = run_example("influenza.py", path, *options)
    assert Path("influenza.png").exists()
    before_bed = parse_number(output, "infectious before bed: log evidence")
    return before_bed - parse_number(output, "infectious in bed: log evidence")


@ignore_influenza_warnings
def test_influenza_selects_the_model_that_produced_synthetic_data(run_example):
    def compute_derivative(day, state):
        susceptible, infected, in_bed, convalescent = state
        infections = 2.5 * susceptible * infected / 763
        return [
            -infections,
            infections - infected,
            infected - in_bed / 2,
            (in_bed - convalescent) / 2,
        ]

    days = np.arange(1, 9)
    counts = solve_ivp(compute_derivative, (0, days[-1]), [762, 1, 0, 0], t_eval=days).y.round()
    dates = pd.date_range("1978-01-22", periods=len(days))
    table = pd.DataFrame({"date": dates, "in_bed": counts[2], "convalescent": counts[3]})
    table.to_csv("outbreak.csv", index=False)
    assert compare_influenza_models(run_example, "outbreak.csv") > 1


@ignore_influenza_warnings
def test_influenza_selects_infection_in_bed_on_real_data(run_example, find_real_data):
    path = find_real_data("influenza_england_1978_school.csv")
    assert compare_influenza_models(run_example, path) < -1


def test_darcy_reports_errors_and_saves_figure(run_example):
    assert "pressure: relative" in run_example("darcy.py", "--num-simulations", 300, "--steps", 5)
    assert Path("darcy.png").exists()


def test_stein_convergence_reports_small_mean_error(run_example):
    output = run_example("stein_convergence.py", "--num-nodes", 17, "--iterations", 3, "--seeds", 1)
    assert parse_number(output, "projected SVN: mean") < 0.2
    assert Path("stein_convergence.png").exists()


def test_stein_scaling_reports_ranks_and_saves_figure(run_example):
    options = ["--num-nodes", 81, "--particles", 128, "--workers", 1, "--seeds", 1]
    assert "81 parameters: ranks" in run_example("stein_scaling.py", *options)
    assert Path("stein_scaling.png").exists()


def test_accuracy_benchmark_scores_runs_and_resumes(run_example, monkeypatch):
    monkeypatch.setattr("accuracy.EFFICIENCY_DRAWS", 100)
    options = ["toy", "--methods", "task", "--budgets", 2000, "--steps", 3, 150, "--sets", 64]
    first_output = run_example("benchmarks/compare.py", "accuracy", *options)
    table = sys.modules["accuracy"].load_result_table(Path("out/benchmarks/results/toy"))
    short_run_kl, long_run_kl = table.sort_values("steps").kl
    assert -0.2 < long_run_kl < short_run_kl - 0.5
    monkeypatch.setattr(FMPE_Transformer, "train", None)
    assert run_example("benchmarks/compare.py", "accuracy", *options) == first_output
