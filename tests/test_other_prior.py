"""A network that was trained with a standard normal prior, used with another prior or noise."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from cli_support import assert_command_fails, run_command
from prior_cases import (
    assert_result_matches_grid,
    compute_grid_weights,
    create_box_grid,
    create_constrained_case,
    create_fixed_grid,
    create_task,
)
from problems import FunctionSurrogate, attach_surrogate, create_line_task, predict_line
from scipy import stats
from torch.distributions import MultivariateNormal, Normal, Uniform

from sbi_cfmtr import check_calibration, rank_designs, refine, to_arviz
from sbi_cfmtr.priors import Normalizer, PriorRelation, compare_priors, parse_prior

STANDARD = Normal(0.0, 1.0)
NARROWER_MARGINALS = [stats.norm(0.3, 0.2), stats.uniform(0.5, 1)]
NARROWER_GRID = create_box_grid(*NARROWER_MARGINALS, (-1, 1.6), (0.5, 1.5))
NARROWER_SCRIPT = """
from prior_cases import create_task
from scipy import stats

task = create_task(
    {"offset": stats.norm(0.3, 0.2), "slope": stats.uniform(0.5, 1)},
    noise_sd=0.4,
    design_names=["t"],
    measured_names=["y"],
)
"""


def create_correlated_prior(correlation):
    return MultivariateNormal(torch.zeros(2), torch.eye(2).lerp(torch.ones(2, 2), correlation))


@pytest.mark.parametrize(
    ("training", "other", "expected"),
    [
        ([STANDARD], [stats.norm()], PriorRelation.SAME),
        ([STANDARD], [Normal(0.5, 0.5)], PriorRelation.COVERED),
        ([STANDARD], [Normal(0.0, 3.0)], PriorRelation.UNCOVERED),
        ([Uniform(0.0, 1.0)], [Uniform(0.001, 1.001)], PriorRelation.UNCOVERED),
        ([STANDARD, STANDARD], [STANDARD, 0.5], PriorRelation.COVERED),
        ([STANDARD, 0.5], [STANDARD, 0.6], PriorRelation.UNCOVERED),
        ([STANDARD, 0.5], [STANDARD, STANDARD], PriorRelation.UNCOVERED),
        (create_correlated_prior(0.99), create_correlated_prior(0.0), PriorRelation.UNCOVERED),
    ],
)
def test_prior_relation(training, other, expected):
    normalizers = (Normalizer(parse_prior(prior)) for prior in (training, other))
    assert compare_priors(*normalizers) is expected


def test_network_is_proposal_for_new_constraint(posterior, x_o):
    task, grid = create_constrained_case()
    result = refine(posterior, task, x_o, seed=0)
    assert result.method == "importance"
    assert_result_matches_grid(result, grid, x_o)


def test_network_is_proposal_for_narrower_prior(posterior, x_o):
    result = refine(posterior, create_task(NARROWER_MARGINALS), x_o, seed=0)
    assert result.method == "importance"
    assert_result_matches_grid(result, NARROWER_GRID, x_o)


def test_surrogate_is_used_within_its_range(posterior, x_o):
    posterior = attach_surrogate(posterior, FunctionSurrogate(predict_line))
    result = refine(posterior, create_task([STANDARD, 0.7]), x_o, surrogate=True, seed=0)
    assert result.method == "surrogate"
    assert_result_matches_grid(result, create_fixed_grid(stats.norm(), 0.7, (-6, 6)), x_o)


def test_network_and_surrogate_are_not_used_beyond_their_range(posterior, x_o):
    def fail_prediction(theta, design):
        raise AssertionError("The surrogate must not run.")

    posterior = attach_surrogate(posterior, FunctionSurrogate(fail_prediction))
    marginals = [stats.uniform(20, 2), stats.norm(0, 3)]
    task = create_task(marginals)
    x_o = x_o + torch.tensor([0.0, 20.0])
    result = refine(posterior, task, x_o, seed=0)
    assert_result_matches_grid(result, create_box_grid(*marginals, (20, 22), (-15, 15)), x_o)
    assert result.problem.prior is task.get_prior()
    with pytest.raises(ValueError, match="prior extends beyond"):
        refine(posterior, task, x_o, surrogate="only")


def test_unrefined_draws_are_not_presented_for_other_task(posterior, x_o):
    task = create_task(NARROWER_MARGINALS)
    for use_network in [
        lambda: check_calibration(posterior, task),
        lambda: rank_designs(posterior, task, x_o, exact=False),
        lambda: to_arviz(posterior, x_o, task=task),
    ]:
        with pytest.raises(ValueError, match="prior is not the one.*refined"):
            use_network()
    with pytest.warns(UserWarning, match="noise differs"):
        to_arviz(posterior, x_o, task=create_line_task(sd=0.31))
    assert posterior.compare_task(create_line_task()).description is None


def test_design_gain_is_for_new_prior(posterior):
    task = create_task([Normal(0.0, 0.3), Normal(0.0, 4.0)])
    ranking = rank_designs(posterior, task, candidates=[[0.0], [0.1]], seed=0)
    variances = torch.tensor([0.3**2, 0.3**2 + 0.4**2])
    assert ranking.gain.tolist() == pytest.approx((variances / 0.3**2).log1p() / 2, abs=0.05)


def test_infer_reports_other_prior_and_noise(posterior, x_o):
    posterior.save("model")
    Path("model.py").write_text(NARROWER_SCRIPT)
    pd.DataFrame(x_o.numpy(), columns=["t", "y"]).to_csv("data.csv", index=False)
    command = ("infer", "model", "data.csv", "--task", "model.py:task", "--out", "out")
    assert_command_fails(*command, "--no-refine", message="prior is not the one")
    assert "prior and noise differ" in run_command(*command)
    assert "prior and noise differ" in Path("out/report.html").read_text()
    expected = compute_grid_weights(NARROWER_GRID, x_o, 0.4)[0] @ NARROWER_GRID.theta
    assert pd.read_csv("out/summary.csv")["mean"].tolist() == pytest.approx(expected, abs=0.015)
