"""Noise that reads the row or names a parameter, censoring, and one model for each column."""

from functools import partial

import numpy as np
import pytest
import torch
from noise_problems import (
    DESIGN_NAMES,
    PROBLEMS,
    Cells,
    create_task,
    integrate_posterior,
    measure_errors,
    sample_design,
)
from scipy import special, stats
from torch import distributions as dist

from sbi_cfmtr import (
    BinomialNoise,
    CensoredNoise,
    GaussianNoise,
    LogNormalNoise,
    NegativeBinomialNoise,
    PoissonNoise,
    StudentTNoise,
    Task,
    sample_posterior,
)
from sbi_cfmtr.data.censoring import Limits
from sbi_cfmtr.observation.inspection import find_error_bars, find_trial_counts
from sbi_cfmtr.problem.measurements import check_measurement_support

#: A row of the columns `DESIGN_NAMES`.
DESIGN = [0.5, 0.25, 10.0, 0.7]
THETA = np.array([[0.4, 0.3]])


def create_level_task(noise, column_count=1, **settings):
    """Create a task whose prediction in each column is its first parameter."""
    settings = {
        "prior": [dist.Uniform(0.0, 1.0), dist.LogNormal(0.0, 0.5)],
        "design": sample_design,
        "parameter_names": ["level", "sigma"],
        "design_names": DESIGN_NAMES,
        "measured_names": ["y", "z"][:column_count],
    } | settings

    def predict(theta, design):
        return theta[:, None, :1].expand(-1, design.shape[1], column_count)

    return Task(forward=predict, noise=noise, num_rows=(1, 8), **settings)


@pytest.fixture(scope="module")
def combined_task():
    return create_task(list(PROBLEMS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cell_log_likelihood_matches_scipy(combined_task, dtype):
    torch.manual_seed(0)
    theta = combined_task.sample_prior(20)
    rows = combined_task.simulate(theta[:1].to(dtype), sample_design(1, 60).to(dtype))[0]
    design, measured = combined_task.schema.split_rows(rows)
    measured[torch.rand(measured.shape) < 0.1] = torch.nan
    actual = combined_task.compute_cell_log_likelihood(theta.double(), rows)
    t, *columns = design.double().numpy().T
    for index, problem in enumerate(PROBLEMS.values()):
        curve = np.exp(theta[:, index, None].double().numpy() - 2 * t)
        y = measured[:, index].double().numpy()
        cells = Cells(y, curve, theta[:, -1:].double().numpy(), *columns)
        expected = np.where(np.isnan(y), 0, problem.compute_log_likelihood(cells))
        assert actual[..., index].numpy() == pytest.approx(expected, rel=1e-6, abs=1e-6)


def test_exact_sampler_matches_grid_for_each_kind(combined_task):
    x_o = combined_task.get_observation(8)
    x_o[0, -3:] = torch.nan
    result = sample_posterior(combined_task, x_o, seed=0)
    for name in PROBLEMS:
        assert measure_errors(combined_task, x_o, name, result.samples).max() < 0.1, name
    expected = sum(integrate_posterior(combined_task, x_o, name).log_evidence for name in PROBLEMS)
    assert result.log_evidence == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("noise", "reference"),
    [
        (GaussianNoise("error"), stats.norm(0.4, 0.25)),
        (GaussianNoise("sigma", relative_sd=1.0), stats.norm(0.4, 0.5)),
        (GaussianNoise(relative_sd="error"), stats.norm(0.4, 0.1)),
        (LogNormalNoise("sigma"), stats.lognorm(0.3, scale=0.4)),
        (StudentTNoise("error", "trials"), stats.t(10, 0.4, 0.25)),
        (NegativeBinomialNoise("sigma"), stats.nbinom(0.3, 0.3 / 0.7)),
        (BinomialNoise("trials"), stats.binom(10, 0.4)),
    ],
)
def test_censored_simulations_follow_the_clamped_distribution(noise, reference):
    torch.manual_seed(0)
    task = create_level_task(CensoredNoise(noise, lower="t", upper=5))
    design = torch.tensor([DESIGN]).expand(20_000, -1)
    values = task.simulate(THETA, design)[0, :, -1].numpy()
    assert values.min() == 0.5 and values.max() <= 5
    points = np.array([0.5, 0.7, 1, 3, 4.9])
    assert (values[:, None] <= points).mean(0) == pytest.approx(reference.cdf(points), abs=0.012)


def sum_count_tail(reference, limit, side):
    counts = np.arange(limit + 1) if side == "lower" else np.arange(limit, limit + 3000)
    return special.logsumexp(reference.logpmf(counts))


def compute_tail_reference(kind, side, limit, mean, shape):
    """Compute a tail's log probability by a method that does not underflow."""
    sign = 1 if side == "lower" else -1
    if kind == "gaussian":
        return special.log_ndtr(sign * (limit - mean) / shape)
    if kind == "log_normal":
        return special.log_ndtr(sign * np.log(limit / mean) / shape)
    if kind == "student_t":
        return stats.t(shape).logcdf(sign * (limit - mean))
    if kind == "negative_binomial" and shape < 1:  # Its sum converges too slowly.
        reference = stats.nbinom(shape, shape / (shape + mean))
        return reference.logcdf(limit) if side == "lower" else reference.logsf(limit - 1)
    references = {
        "poisson": stats.poisson(mean),
        "negative_binomial": stats.nbinom(shape, shape / (shape + mean)),
        "binomial": stats.binom(500, mean),
    }
    return sum_count_tail(references[kind], limit, side)


def select_shape(theta):
    return theta[:, 1]


TAIL_MODELS = {
    "gaussian": GaussianNoise(select_shape),
    "log_normal": LogNormalNoise(select_shape),
    "student_t": StudentTNoise(1.0, select_shape),
    "poisson": PoissonNoise(),
    "negative_binomial": NegativeBinomialNoise(select_shape),
    "binomial": BinomialNoise(500),
}


@pytest.mark.parametrize("side", ["lower", "upper"])
@pytest.mark.parametrize(
    ("kind", "limit", "means", "shape"),
    [
        ("gaussian", 1.0, [-1e3, 0.99, 1.0, 1.2, 1e9], 0.01),
        ("log_normal", 0.1, [1e-20, 0.1, 0.2, 1e20], 0.05),
        ("student_t", 0.0, [-1e12, -3.0, 0.0, 0.1, 40.0], 0.5),
        ("student_t", 0.0, [-1e6, -3.0, 0.0, 0.1, 40.0], 4.0),
        ("student_t", 0.0, [-30.0, 0.0, 1.0], 1e4),
        ("poisson", 1, [1e-12, 0.5, 2.0, 1500.0], 1.0),
        ("poisson", 300, [0.01, 290.0, 301.0, 2000.0], 1.0),
        ("negative_binomial", 4, [1e-9, 4.0, 5.0, 1e6], 1e-3),
        ("negative_binomial", 30, [1e-3, 30.0, 200.0], 20.0),
        ("binomial", 3, [1e-30, 0.005, 0.3, 0.999], 1.0),
        ("binomial", 500, [0.01, 0.999], 1.0),
    ],
)
def test_tail_probability_and_its_gradient_match_scipy(kind, limit, means, shape, side):
    noise = CensoredNoise(TAIL_MODELS[kind], **{side: limit})
    points = np.array([[mean, shape] for mean in means])
    theta = torch.tensor(points, requires_grad=True)
    actual = noise(theta[:, :1, None], theta).log_prob(torch.tensor(limit, dtype=torch.float64))
    (gradient,) = torch.autograd.grad(actual.sum(), theta)
    compute_reference = partial(compute_tail_reference, kind, side, limit)
    for point, value, slopes in zip(points, actual.detach().flatten(), gradient, strict=True):
        assert float(value) == pytest.approx(compute_reference(*point), rel=1e-5, abs=1e-6)
        scales = np.where(point == 0, 1, np.abs(point))
        for step, scale, slope in zip(1e-6 * np.diag(scales), scales, slopes, strict=True):
            change = compute_reference(*(point + step)) - compute_reference(*(point - step))
            assert float(slope) * scale == pytest.approx(change / 2e-6, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("noise", "reference"),
    [
        (lambda prediction, theta: dist.Laplace(prediction, 0.5), stats.laplace(0.4, 0.5)),
        (lambda prediction, theta: dist.Weibull(prediction, 2.0), stats.weibull_min(2, scale=0.4)),
    ],
)
@pytest.mark.parametrize("limit", [-1.0, 0.7])
def test_censoring_uses_the_cdf_of_a_user_distribution(noise, reference, limit):
    task = create_level_task(CensoredNoise(noise, upper=limit))
    assert float(task.log_likelihood(THETA, [[*DESIGN, limit]])) == pytest.approx(
        reference.logsf(limit)
    )


def test_limit_that_float32_rounds_still_censors():
    task = create_level_task(CensoredNoise(GaussianNoise(0.3), lower=0.1, upper="limit"))
    x_o = torch.tensor([[*DESIGN, 0.1], [*DESIGN, 0.7]], dtype=torch.float64)
    expected = stats.norm(0.4, 0.3).logcdf(0.1) + stats.norm(0.4, 0.3).logsf(0.7)
    for rows in (x_o, x_o.float(), x_o.float().double()):
        assert float(task.log_likelihood(THETA, rows)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("noise", "level", "value"),
    [
        (CensoredNoise(LogNormalNoise("sigma"), lower=0.5), 0.0, 0.5),
        (CensoredNoise(GaussianNoise(relative_sd="sigma"), lower=0.5), 0.0, 0.5),
        (CensoredNoise(PoissonNoise(), lower=2.5), 0.0, 2.5),
        (CensoredNoise(BinomialNoise("trials"), lower=12), 0.5, 12.0),
        (GaussianNoise(relative_sd="sigma"), 0.0, 0.0),
        (BinomialNoise("trials"), 0.0, 0.0),
        (BinomialNoise("trials"), 1.0, 10.0),
    ],
)
def test_certain_measurement_has_likelihood_one_and_finite_gradient(noise, level, value):
    theta = torch.tensor([[level, 0.3]], requires_grad=True)
    log_likelihood = create_level_task(noise).log_likelihood(theta, [[*DESIGN, value]])
    assert log_likelihood.item() == pytest.approx(0, abs=1e-6)
    assert torch.autograd.grad(log_likelihood, theta)[0].isfinite().all()


def test_probability_outside_the_unit_interval_is_a_failure():
    task = create_level_task({"y": BinomialNoise(10), "z": GaussianNoise(1.0)}, 2)
    theta = np.c_[[-0.5, -1e-7, 1 + 1e-7, 1.5], np.ones(4)]
    measured = task.simulate(theta, [DESIGN])[:, 0, -2:]
    assert measured[:, 0].tolist() == pytest.approx([np.nan, 0, 10, np.nan], nan_ok=True)
    assert measured[:, 1].isfinite().all()


def test_list_mixes_numbers_parameters_and_design_columns():
    task = create_level_task(GaussianNoise(["error", "sigma"], relative_sd=[0, 1.0]), 2)
    expected = stats.norm(0.4, [0.25, 0.5]).logpdf([1.0, 2.0]).sum()
    assert float(task.log_likelihood(THETA, [[*DESIGN, 1.0, 2.0]])) == pytest.approx(expected)
    error_bars = find_error_bars(task.observation_model, torch.tensor([DESIGN]), 2)
    assert error_bars[0].tolist() == pytest.approx([0.25, np.nan], nan_ok=True)


def test_schema_and_inspection_describe_each_column():
    noise = {
        "z": CensoredNoise(BinomialNoise("trials"), upper=np.int64(9)),
        "y": CensoredNoise(lambda prediction, theta: dist.Normal(prediction, 1.0), lower="limit"),
    }
    task = create_level_task(noise, 2)
    assert task.schema.limits == {"y": Limits("limit"), "z": Limits(None, 9.0, is_discrete=True)}
    trial_counts = find_trial_counts(task.observation_model, torch.tensor([DESIGN]), 2)
    assert trial_counts[0].tolist() == pytest.approx([np.nan, 10], nan_ok=True)


def test_third_parameter_with_a_default_does_not_receive_the_design():
    task = create_level_task(lambda prediction, theta, sd=2.0: dist.Normal(prediction, sd))
    expected = stats.norm(0.4, 2).logpdf(1)
    assert float(task.log_likelihood(THETA, [[*DESIGN, 1.0]])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("noise", "settings", "message"),
    [
        (GaussianNoise("eror"), {}, r"sd='eror' is in neither .*'sigma'.*'error'"),
        (GaussianNoise("t"), {"parameter_names": ["level", "t"]}, "sd='t' is ambiguous"),
        (BinomialNoise("sigma"), {}, "trials='sigma' names a parameter"),
        (CensoredNoise(PoissonNoise(), "sigma"), {}, "lower='sigma' names a parameter"),
        (BinomialNoise("error"), {}, "'error', must be a non-negative integer"),
        (CensoredNoise(PoissonNoise(), "limit", "error"), {}, "must be below its upper limit"),
        (GaussianNoise("sigma"), {"prior": [dist.Normal(0.0, 1.0)] * 2}, "prior that keeps it"),
        (
            lambda prediction, theta: GaussianNoise("sigma")(prediction, theta),
            {},
            "passed to `Task`",
        ),
        ({"y": PoissonNoise(), "w": PoissonNoise()}, {}, r"keys \['w'\] of noise are not in"),
        ({"y": PoissonNoise()}, {"column_count": 2}, r"no model for .* \['z'\]"),
        ({"y": PoissonNoise()}, {"measured_names": None}, "needs measured_names"),
        (CensoredNoise(lambda prediction, _: dist.Geometric(prediction), 1), {}, "Geometric lacks"),
    ],
)
def test_task_rejects_invalid_noise(noise, settings, message):
    with pytest.raises(ValueError, match=message):
        create_level_task(noise, **settings)


@pytest.mark.parametrize(
    ("create_noise", "error", "message"),
    [
        (GaussianNoise, TypeError, "needs sd, relative_sd or both"),
        (partial(GaussianNoise, ["error", 0.0]), ValueError, "sd must be positive"),
        (partial(GaussianNoise, [1, 0], 0), ValueError, "must not both be 0"),
        (partial(GaussianNoise, {"y": 1}), TypeError, "sd must be a number"),
        (partial(StudentTNoise, 1, np.nan), ValueError, "df must be positive"),
        (partial(BinomialNoise, 2.5), ValueError, "trials must be a non-negative integer"),
        (partial(CensoredNoise, PoissonNoise()), ValueError, "needs a limit"),
        (partial(CensoredNoise, PoissonNoise, 1), TypeError, "must be a noise model"),
        (partial(CensoredNoise, PoissonNoise(), 2, 2), ValueError, "lower must be below upper"),
        (partial(CensoredNoise, PoissonNoise(), [1, 2]), TypeError, "dict of noise models"),
        (partial(CensoredNoise, {"y": PoissonNoise()}, 1), TypeError, "wraps one model"),
    ],
)
def test_noise_rejects_invalid_arguments(create_noise, error, message):
    with pytest.raises(error, match=message):
        create_noise()


@pytest.mark.parametrize(
    ("noise", "cells", "message"),
    [
        (GaussianNoise("error"), {1: 0.0}, "'error', must be positive and finite"),
        (GaussianNoise("error", 0.1), {1: -1.0}, "'error', must be non-negative"),
        (BinomialNoise("trials"), {2: 2.5}, "'trials', must be a non-negative integer"),
        (BinomialNoise("trials"), {5: 11.0}, r"row 1, column 5 \('z'\) is 11: .* number of trials"),
        (CensoredNoise(BinomialNoise(10), upper=12), {5: 12.0}, "is 12: .* number of trials"),
        (CensoredNoise(PoissonNoise(), lower=1), {5: 2.5}, "is 2.5: PoissonNoise cannot give"),
        (CensoredNoise(LogNormalNoise(1), lower=0), {5: 0.0}, "is 0: LogNormalNoise cannot give"),
    ],
)
def test_invalid_cell_is_reported(noise, cells, message):
    task = create_level_task({"y": GaussianNoise(1.0), "z": noise}, 2)
    x_o = torch.tensor([[*DESIGN, -0.5, 2.0]] * 2)
    x_o[1, list(cells)] = torch.tensor(list(cells.values()))
    with pytest.raises(ValueError, match=message):
        task.log_likelihood(THETA, x_o)
    with pytest.raises(ValueError, match="row 1, column"):
        check_measurement_support(
            task.schema, task.observation_model, task.schema.parse_observation(x_o)
        )
