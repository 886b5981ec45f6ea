"""The findings of the verdict, from sets with known defects, and the predictive bands."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from problems import PRIOR, predict_line, sample_times, train_posterior
from sbi.utils import BoxUniform
from torch.distributions import Normal

from sbi_cfmtr import BinomialNoise, CensoredNoise, GaussianNoise, LogNormalNoise, Task, get_task
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.problem.predictive import create_predictive
from sbi_cfmtr.report.analysis import AnalysisSettings, analyze_sets, analyze_without_network
from sbi_cfmtr.report.bands import FittedSet, compute_fit_bands
from sbi_cfmtr.report.fitting import FitSettings
from sbi_cfmtr.report.predictions import draw_predictions
from sbi_cfmtr.report.sections import draw_sections
from sbi_cfmtr.report.sensitivity import find_sensitive_quantities
from sbi_cfmtr.report.verdict import Remedies, Severity, build_verdict
from sbi_cfmtr.report.warning_capture import CapturedWarning

REFINED = AnalysisSettings(sample_count=500, refine=True, seed=0, worker_count=1)
UNREFINED = replace(REFINED, refine=False)
REMEDIES = Remedies(missing_task="", disabled_refinement="", format_error=str)


@pytest.fixture(scope="module")
def bounded_task():
    prior = BoxUniform(-torch.ones(2), torch.ones(2))
    return Task(prior, predict_line, sample_times, GaussianNoise(0.3), num_rows=2)


@pytest.fixture(scope="module")
def bounded_posterior(bounded_task):
    return train_posterior(bounded_task, 50, 1)


@pytest.mark.parametrize(
    "curvature, offset, expected_text",
    [(0.0, 0.5, None), (1.2, 0.5, "in long runs"), (0.0, 1.03, "very edge")],
)
def test_verdict_reports_residual_runs_and_prior_edge(
    bounded_posterior, bounded_task, curvature, offset, expected_text
):
    t = torch.linspace(-1, 1, 200)[torch.randperm(200)]
    y = offset + curvature * (t.abs() - 0.5) + 0.3 * torch.randn(200)
    sets = bounded_task.schema.parse_observation(torch.stack([t, y], 1))
    analysis = analyze_sets(bounded_posterior, bounded_task, sets, None, REFINED)
    findings = build_verdict(analysis, REMEDIES).findings
    cautions = [text for severity, text in findings if severity >= Severity.CAUTION]
    if expected_text is None:
        assert not cautions
    else:
        assert any(expected_text in text for text in cautions)


def test_verdict_names_parameter_that_data_do_not_inform(posterior, task):
    sets = task.schema.parse_observation([[0.0, 0.5], [0.0, 0.3]])
    verdict = build_verdict(analyze_sets(posterior, None, sets, None, UNREFINED), REMEDIES)
    notes = " ".join(text for severity, text in verdict.findings if severity is Severity.NOTE)
    assert "little information about slope:" in notes


def test_warning_severity_follows_category_and_not_text(posterior, task, x_o):
    sets = task.schema.parse_observation(x_o * torch.tensor([1, 100]))
    analysis = analyze_sets(posterior, None, sets, None, UNREFINED)
    (warning,) = analysis.warnings
    assert (Severity.BAD, warning.message) in build_verdict(analysis, REMEDIES).findings
    generic = replace(analysis, warnings=[CapturedWarning(warning.message, UserWarning)])
    assert (Severity.CAUTION, warning.message) in build_verdict(generic, REMEDIES).findings


def test_measurement_outside_noise_support_is_named():
    def forward(theta, t):
        return predict_line(theta, t).exp()

    task = Task(PRIOR, forward, sample_times, LogNormalNoise(1.0), num_rows=2)
    sets = task.schema.parse_observation([[0, 1], [1, 0]])
    with pytest.raises(ValueError, match="row 1, column 1 .* is 0: LogNormalNoise cannot"):
        analyze_sets(train_posterior(task, 50, 1), task, sets, None, REFINED)


def test_bands_from_given_predictions_follow_each_series_without_solves():
    def forward(theta, design):
        return predict_line(theta, design) + 10 * design[..., 1]

    design = torch.tensor([[2.0, 0], [1, 1], [0, 0], [2, 0], [0, 1], [1, 0]])
    task = Task(PRIOR, forward, design, GaussianNoise(0.01), num_rows=6, measured_names=["y"])
    theta = torch.tensor([0.0, 1.0]).repeat(20, 1)
    predictive = create_predictive(task, theta, design, RandomStream(0))
    fitted = FittedSet(theta, torch.cat([design, predictive.values[0]], 1), predictive)
    expected_solve_count = task.solve_count
    (axes,) = draw_predictions(task, compute_fit_bands(task, fitted, RandomStream(0))).axes
    curves = [line.get_xydata().round().tolist() for line in axes.lines[::2]]
    assert curves == [[[0, 0], [1, 1], [2, 2]], [[0, 10], [1, 11]]]
    assert task.solve_count == expected_solve_count


def draw_line_panel(noise, rows, design_names, **options):
    """Draw `rows` with the predictions of the line 0.5 + 0.1 t, and return the figure's axes."""
    task = Task(
        PRIOR, predict_line, noise=noise, design_names=design_names, measured_names=["y"], **options
    )
    theta = torch.tensor([[0.5, 0.1]]).expand(50, -1)
    fitted = FittedSet(theta, task.schema.parse_observation(rows).rows, None)
    return draw_predictions(task, compute_fit_bands(task, fitted, RandomStream(0))).axes[0]


def get_points(axes, marker):
    points = [line.get_xydata() for line in axes.lines if line.get_marker() == marker]
    return np.concatenate(points).round(3).tolist()


def test_figure_marks_censored_values_and_draws_error_bars_along_time():
    rows = [[0, 0.1, 0.2], [0, 0.2, 0.5], [1, 0.3, 0.7], [1, 0.4, 0.9]]
    axes = draw_line_panel(CensoredNoise(GaussianNoise("error"), 0.2, 0.9), rows, ["t", "error"])
    assert axes.get_xlabel() == "t"
    assert get_points(axes, "v") == [[0, 0.2]] and get_points(axes, "^") == [[1, 0.9]]
    assert get_points(axes, "o") == [[0, 0.5], [1, 0.7]]
    error_bars = np.array(axes.collections[-1].get_segments())
    assert error_bars[..., 1] == pytest.approx(np.array([[0.3, 0.7], [0.4, 1.0]]))


def test_figure_shows_binomial_counts_as_proportions():
    axes = draw_line_panel(BinomialNoise("n"), [[0, 1000, 500], [2, 4000, 3000]], ["t", "n"])
    assert get_points(axes, "o") == [[0, 0.5], [2, 0.75]]
    x, median = axes.lines[0].get_xydata().T
    assert median == pytest.approx(0.5 + 0.1 * x, abs=0.01)


@pytest.mark.parametrize("times", [[0, 0, 1, 1], [0, 0, 0, 0]])
def test_figure_names_categories_by_label(times):
    rows = [[t, well, index] for index, (t, well) in enumerate(zip(times, "baba", strict=True))]
    axes = draw_line_panel(GaussianNoise(1.0), rows, ["t", "well"], categories={"well": ["a", "b"]})
    if any(times):
        assert [text.get_text() for text in axes.get_legend().texts] == ["well = a", "well = b"]
    else:
        assert [text.get_text() for text in axes.get_xticklabels()] == ["a", "b"]
        assert axes.get_xticks().tolist() == [1.5, 3.5]
        assert get_points(axes, "o") == [[1, 1], [2, 3], [3, 0], [4, 2]]


def test_figures_omit_fixed_parameters_and_conditions(x_o, tmp_path):
    derived = {
        "is_rising": lambda theta: theta[:, 1] > 0.7,
        "doubled": lambda theta: 2 * theta[:, 2],
        "inverse": lambda theta: 1 / (theta[:, 1] - 0.7).relu(),
    }
    prior = {"offset": Normal(0.0, 1.0), "slope": Normal(0.0, 1.0), "fixed": 0.1}
    task = Task(
        prior,
        lambda theta, t: predict_line(theta[:, :2], t),
        sample_times,
        GaussianNoise(0.3),
        measured_names=["y"],
        derived=derived,
    )
    settings = FitSettings(
        sample_count=100,
        seed=0,
        worker_count=1,
        surrogate=None,
        max_solve_count=10**6,
        store_path=tmp_path,
    )
    analysis = analyze_without_network(task, task.schema.parse_observation(x_o), None, settings)
    labels = {
        title: [axes.get_xlabel() for axes in figure.axes]
        for title, _, figure in draw_sections(analysis, RandomStream(0))
    }
    assert labels["Each parameter"] == ["offset", "slope"]
    assert labels["Pairs of parameters"] == ["offset"]
    assert labels["Derived quantities"] == ["inverse"]
    assert "inverse is infinite in" in build_verdict(analysis, REMEDIES).findings[0].text


@pytest.mark.parametrize("parameter_count, draw_count", [(2, 1000), (40, 200)])
def test_prior_sensitivity_spares_well_determined_parameters(parameter_count, draw_count):
    """The prior dominates all parameters but the first. The first two have derived multiples."""
    prior = torch.distributions.Independent(Normal(torch.zeros(parameter_count), 1.0), 1)
    task = Task(prior, lambda theta, _: theta[:, :1], None, GaussianNoise(0.01), num_rows=1)
    samples = torch.randn(draw_count, 1, parameter_count)
    samples[..., 0] *= 0.01
    sensitivities = find_sensitive_quantities(task.normalizer, samples, 2 * samples[..., :2])
    is_sensitive = sensitivities[0].isfinite().tolist()
    assert not is_sensitive[0] and not is_sensitive[-2]
    if parameter_count == 2:
        assert is_sensitive == [False, True, False, True]
    else:
        assert sum(is_sensitive) < parameter_count / 2


def test_verdict_names_changed_noise_and_reason_for_not_using_surrogate(surrogate_posterior):
    task = get_task("toy", noise_sd=0.03)
    sets = task.schema.parse_observation([[0.5, 0.4], [1.5, 0.41]])
    settings = replace(REFINED, sample_count=100, surrogate=True)
    verdict = build_verdict(analyze_sets(surrogate_posterior, task, sets, None, settings), REMEDIES)
    text = " ".join(finding.text for finding in verdict.findings)
    assert "The task's noise differs" in text
    assert "No surrogate is used: it was not trained at the design" in text
