"""`refine` with surrogates whose errors are known, against closed forms and grids."""

import math
import time

import numpy as np
import pytest
import torch
from problems import (
    NOISE_SD,
    PRIOR,
    FunctionSurrogate,
    assert_close_to,
    attach_surrogate,
    compute_line_posterior,
    create_line_task,
    predict_line,
    sample_times,
)
from scipy import special, stats
from torch.distributions import Uniform

from sbi_cfmtr import BudgetExceededError, GaussianNoise, PoissonNoise, Task, refine, to_arviz
from sbi_cfmtr.surrogates import substitution
from sbi_cfmtr.surrogates.error import SurrogateError
from sbi_cfmtr.surrogates.substitution import is_expensive, select_model, substitute_surrogate

NAMES = {"parameter_names": ["offset", "slope"], "design_names": ["t"], "measured_names": ["y"]}


def refine_with(posterior, function, task, x_o, surrogate=True, **settings):
    posterior = attach_surrogate(posterior, FunctionSurrogate(function, **settings))
    return refine(posterior, task, x_o, 1000, seed=0, surrogate=surrogate)


def assert_matches_grid(result, forward, x_o, compute_log_prob=None):
    """Compare the evidence and both marginals with quadrature over the standard normal prior."""
    axis = np.linspace(-6, 6, 601)
    theta = torch.cartesian_prod(*[torch.from_numpy(axis)] * 2)
    predictions = forward(theta, x_o[None, :, :1].double()).numpy()
    compute_log_prob = compute_log_prob or (lambda y, mean: stats.norm.logpdf(y, mean, NOISE_SD))
    log_joint = compute_log_prob(x_o[:, 1].numpy(), predictions).sum(1)
    log_joint += stats.norm.logpdf(theta.numpy()).sum(1) + 2 * math.log(0.02)
    assert result.is_exact
    assert result.log_evidence == pytest.approx(special.logsumexp(log_joint), abs=0.1)
    masses = special.softmax(log_joint).reshape(601, 601)
    for index, draws in enumerate(result.samples.T.numpy()):
        cdf = masses.sum(1 - index).cumsum()
        assert stats.kstest(np.interp(draws, axis + 0.01, cdf), "uniform").statistic < 0.06


def predict_curved_line(theta, t):
    """The line with an error of about one noise sd, too large for uncorrected weights."""
    return predict_line(theta, t) + 0.3 * (3 * theta[:, :1] + t[..., 0]).sin()


def test_inaccurate_surrogate_is_corrected_at_about_one_solve_for_each_draw(posterior, x_o):
    task = create_line_task()
    result = refine_with(posterior, predict_curved_line, task, x_o)
    assert result.method == "surrogate"
    assert result.num_solves < task.solve_count < 1400
    assert result.ess >= 1000 == len(result.samples.unique(dim=0))
    assert_matches_grid(result, predict_line, x_o)


def test_surrogate_of_counts_is_corrected(posterior):
    def predict_counts(theta, t):
        return (3 + predict_line(theta, t)).exp()

    task = Task(PRIOR, predict_counts, sample_times, PoissonNoise(), num_rows=3, **NAMES)
    x_o = torch.tensor([[-0.8, 9.0], [0.1, 25.0], [0.9, 60.0]])
    result = refine_with(posterior, lambda *inputs: 1.1 * predict_counts(*inputs), task, x_o)
    assert result.method == "surrogate"
    assert_matches_grid(result, predict_counts, x_o, stats.poisson.logpmf)


def predict_with_jump(theta, t):
    return predict_line(theta, t) - 1.5 * (theta[:, :1] > 0.7)


def predict_with_second_mode(theta, t):
    """Offsets below -1.6, which are 5% of the prior, repeat the predictions of those above 0."""
    offset = theta[:, :1].where(theta[:, :1] > -1.6, -1.6 - theta[:, :1])
    return offset + theta[:, 1:] * t[..., 0]


@pytest.mark.parametrize(
    "forward",
    [predict_with_jump, predict_with_second_mode, lambda theta, t: predict_line(theta, -t)],
    ids=["jump", "mode missing from surrogate", "edited forward"],
)
def test_wrong_surrogate_falls_back_to_model(posterior, x_o, forward):
    result = refine_with(posterior, predict_line, create_line_task(forward), x_o)
    assert result.method != "surrogate"
    assert_matches_grid(result, forward, x_o)


def test_rare_large_training_error_excludes_surrogate(posterior, task, x_o):
    error = SurrogateError(rms=0.2, maximum=20.0, kl_bound=0.1, solve_count=500)
    assert refine_with(posterior, predict_line, task, x_o, error=error).method == "importance"


def test_mode_that_small_error_suppresses_is_not_lost(posterior, x_o, caplog):
    def predict_symmetric_line(theta, t):
        return predict_line(torch.stack([theta[:, 0], theta[:, 1].abs()], 1), t)

    def predict_with_curvature(theta, t):
        """Negative slopes get an error of 3.5 noise sds, which no parameter can absorb."""
        error = 1.6 * (t[..., 0] ** 2 - 0.4) * (theta[:, 1:] < 0)
        return predict_symmetric_line(theta, t) - error

    with caplog.at_level("INFO", "sbi_cfmtr"):
        task = create_line_task(predict_symmetric_line)
        result = refine_with(posterior, predict_with_curvature, task, x_o)
    assert "underestimates the log likelihood" in caplog.text
    assert_matches_grid(result, predict_symmetric_line, x_o)


def test_narrow_mode_at_local_optimum_of_surrogate_is_not_lost(posterior):
    """The surrogate is exact except within 0.005 of (-0.6, 0.7), where it is 40 noise sds off."""

    def predict_values(theta, t, radius=0.0):
        is_outside = (theta - theta.new_tensor([-0.6, 0.7])).norm(dim=1, keepdim=True) >= radius
        curvature = 0.05 * (t[..., 0] ** 2 - 2 / 3) * (theta[:, :1] < 0) * is_outside
        return theta[:, :1].abs() + theta[:, 1:] * t[..., 0] + curvature

    task = create_line_task(lambda theta, t: predict_values(theta, t, 0.005), sd=0.001)
    x_o = torch.tensor([[-1.0, -0.1], [0.0, 0.6], [1.0, 1.3]])
    result = refine_with(posterior, predict_values, task, x_o)
    assert (result.samples[:, 0] < 0).double().mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("y", "reason"), [([4.5] * 4, "prior's tail"), ([2.0, -2.0, 2.0, -2.0], "beyond the predic")]
)
def test_surrogate_is_distrusted_beyond_its_training(posterior, task, x_o, y, reason):
    x_o[:, 1] = torch.tensor(y)
    with pytest.warns(UserWarning, match=reason):
        assert refine_with(posterior, predict_line, task, x_o, "only").kl_bound == math.inf
    assert refine_with(posterior, predict_line, task, x_o).method != "surrogate"


def test_surrogate_is_not_used_with_bounded_noise(posterior, x_o):
    def create_noise(prediction, theta):
        return Uniform(prediction - 0.6, prediction + 0.6)

    task = Task(PRIOR, predict_line, sample_times, create_noise, num_rows=4, **NAMES)
    assert refine_with(posterior, predict_line, task, x_o).method != "surrogate"


def test_unused_surrogate_leaves_draws_unchanged(posterior, task, x_o):
    expected = refine(attach_surrogate(posterior, None), task, x_o, 1000, seed=0, surrogate=True)
    for settings in ({"surrogate": None}, {"surrogate": False}, {"max_design": 0.5}):
        result = refine_with(posterior, predict_line, task, x_o, **settings)
        assert torch.equal(result.samples, expected.samples)
        assert result.num_solves == expected.num_solves


def test_default_uses_surrogate_for_expensive_model_within_budget(posterior, x_o, monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.exact.refinement.is_expensive", lambda task, design: True)
    posterior = attach_surrogate(posterior, FunctionSurrogate(predict_line))
    task = create_line_task()
    with pytest.raises(BudgetExceededError):
        refine(posterior, task, x_o, 1000, seed=0, max_solves=500)
    assert 100 < task.solve_count <= 500  # Without the surrogate, the first round is too large.


def test_surrogate_only_solves_nothing_and_records_its_error(posterior, x_o):
    task = create_line_task(measured_names=None)
    error = SurrogateError(rms=0.5, maximum=0.5, kl_bound=0.6, solve_count=100)
    result = refine_with(
        posterior, lambda *inputs: predict_line(*inputs) + 0.15, task, x_o, "only", error=error
    )
    data = to_arviz(result)
    assert task.solve_count == result.num_solves == 0
    assert_close_to(result.samples, compute_line_posterior(x_o - torch.tensor([0, 0.15]))[0])
    assert result.kl_bound == pytest.approx(4 * 0.5**2 / 2)
    assert "is_exact=False" in repr(result)
    assert data["posterior"].attrs.items() >= {"is_exact": 0, "surrogate_rms": 0.5}.items()
    assert data["log_likelihood"].attrs["model"] == "surrogate"


def test_surrogate_only_names_why_it_is_impossible(posterior, task, x_o):
    with pytest.raises(ValueError, match="has no surrogate"):
        refine(attach_surrogate(posterior, None), task, x_o, surrogate="only")
    with pytest.raises(ValueError, match="outside the range of the training designs"):
        refine_with(posterior, predict_line, task, x_o, "only", max_design=0.5)
    with pytest.raises(ValueError, match="Pass the Task"):
        refine_with(posterior, predict_line, task.log_likelihood, x_o, "only")
    with pytest.raises(ValueError, match="got 'always'"):
        refine(posterior, task, x_o, surrogate="always")


def test_substitute_of_subclass_never_calls_its_model(x_o):
    class SolverTask(Task):
        def __init__(self):
            super().__init__(PRIOR, self.forward, sample_times, GaussianNoise(1.0), num_rows=4)

        def forward(self, theta, design):
            pytest.fail("The true model was called.")

    substitute = substitute_surrogate(SolverTask(), FunctionSurrogate(predict_line))
    expected = stats.norm.logpdf(x_o[:, 1]).sum()
    assert float(substitute.log_likelihood([0.0, 0.0], x_o)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call_seconds", "solve_seconds", "expected"),
    [(0.0, 0.001, False), (0.05, 0.0001, False), (0.0, 0.004, True), (0.05, 0.004, True)],
)
def test_cost_rule_ignores_fixed_cost_of_call(monkeypatch, call_seconds, solve_seconds, expected):
    durations = []

    def forward(theta, t):
        durations.append(call_seconds + solve_seconds * len(theta))
        return predict_line(theta, t)

    monkeypatch.setattr(time, "perf_counter", lambda: sum(durations))
    assert is_expensive(create_line_task(forward), torch.zeros(4, 1)) == expected


@pytest.mark.parametrize(
    ("compute_error", "is_accepted"),
    [
        (lambda t: 0.01 + 0 * t, True),
        (lambda t: 0.2 + 0 * t, False),
        (lambda t: 0.5 * (t == 1), False),
        (lambda t: (t - 1).div(t - 1) - 1, False),
    ],
    ids=["small", "large", "one row", "failure"],
)
def test_select_model_confirms_surrogate_by_true_solves(task, compute_error, is_accepted):
    surrogate = FunctionSurrogate(
        lambda theta, t: predict_line(theta, t) + compute_error(t[..., 0])
    )
    arguments = (task, surrogate, PRIOR.sample((100,)), torch.linspace(-1, 1, 400)[:, None])
    assert substitution.is_substitute(select_model(*arguments, force=True)) == is_accepted
    assert select_model(*arguments) is task
