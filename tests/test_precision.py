"""The selection of a task's dtype, and the rejection of inputs that float32 has rounded."""

import numpy as np
import pandas as pd
import pytest
import torch
from precision_cases import JULIAN_DATE, NOISE, UNIX_TIME, create_time_sampler, predict_in_float32
from problems import PRIOR, create_line_task, create_trainer, predict_line, sample_times
from scipy import stats
from torch.distributions import Normal, Pareto, Uniform

from sbi_cfmtr import FMPE_Transformer, Task


def predict_wave(theta, design):
    return torch.sin(2 * torch.pi * (design[..., 0] + theta[:, :1]))


@pytest.mark.parametrize("convert", [torch.tensor, np.array, np.ndarray.tolist, pd.DataFrame])
def test_float64_sets_are_parsed_losslessly(convert):
    rows = np.array([[JULIAN_DATE + 0.1, 1e6 + 0.01], [JULIAN_DATE + 0.2, 0.1]])
    assert create_line_task().schema.parse_observation(convert(rows)).rows.tolist() == rows.tolist()
    assert (
        create_line_task().schema.parse_observation(rows.astype("float32")).rows.dtype
        == torch.float32
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("origin", "span"), [(JULIAN_DATE, 60), (UNIX_TIME, 60), (0, 1e7)])
def test_log_likelihood_resolves_large_times(origin, span, dtype):
    task = Task(PRIOR, predict_wave, create_time_sampler(origin, span), NOISE, num_rows=8)
    days = origin + span * np.random.default_rng(0).random(8)
    x_o = np.c_[days, np.sin(2 * np.pi * days)]
    expected = stats.norm(np.sin(2 * np.pi * (days % 1 + 0.125)), 0.1).logpdf(x_o[:, 1]).sum()
    actual = task.log_likelihood(torch.tensor([[0.125, 0.0]], dtype=dtype), x_o)
    assert float(actual) == pytest.approx(expected, rel=1e-4)


def test_log_likelihood_computes_in_dtype_of_theta():
    dtypes = []

    def predict(theta, design):
        dtypes.append({theta.dtype, design.dtype})
        return predict_line(theta, design).numpy()

    task = create_line_task(predict)
    expected = stats.norm(0.1 + 0.7 * 0.3, 0.3).logpdf(0.9)
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.float64, 1e-13)]:
        actual = task.log_likelihood(torch.tensor([[0.1, 0.7]], dtype=dtype), [[0.3, 0.9]])
        assert (actual.dtype, dtypes[-1]) == (dtype, {dtype})
        assert float(actual) == pytest.approx(expected, abs=tolerance)
    assert {part.dtype for part in task.get_data(3)} == {torch.float32}


def read_bytes_as_float32(theta, design):
    """Read theta as compiled code does through a `float *`."""
    return predict_line(theta.contiguous().view(torch.float32)[:, :2], design)


@pytest.mark.parametrize(
    ("predict", "expected_mean"), [(predict_in_float32, 1.5), (read_bytes_as_float32, 0.31)]
)
def test_float32_only_model_accepts_float64_theta(predict, expected_mean):
    task = create_line_task(predict)
    actual = task.log_likelihood(np.array([[0.1, 0.7]]), [[0.3, 0.9]])
    assert (task.dtype, task.accepts_float64, actual.dtype) == (torch.float32, False, torch.float64)
    assert float(actual) == pytest.approx(stats.norm(expected_mean, 0.3).logpdf(0.9), abs=1e-5)


def test_failures_are_not_attributed_to_float64():
    generator = np.random.default_rng(0)

    def predict(theta, design):
        if (theta[:, 0] < 0).any() or generator.random() < 0.4:
            raise RuntimeError("The solver diverged.")
        return predict_line(theta, design)

    assert all(create_line_task(predict).accepts_float64 for _ in range(10))


@pytest.mark.parametrize(
    ("prior", "predict", "design", "message"),
    [
        (
            PRIOR,
            predict_in_float32,
            create_time_sampler(JULIAN_DATE, 60),
            "design column 'design_0'",
        ),
        (
            Normal(torch.full((2,), 1e6), 10.0),
            predict_in_float32,
            sample_times,
            "prior of 'theta_0'",
        ),
        (
            PRIOR,
            lambda *args: 1e6 + predict_in_float32(*args),
            sample_times,
            "predictions.*cannot take",
        ),
        (
            PRIOR,
            lambda *args: (1e6 + predict_line(*args)).float(),
            sample_times,
            "predictions.*returns float32",
        ),
    ],
)
def test_unresolved_task_with_float32_model_is_rejected(prior, predict, design, message):
    with pytest.raises(ValueError, match=f"does not resolve the {message}"):
        Task(prior, predict, design, NOISE, num_rows=4).get_data(2)


@pytest.mark.parametrize("is_stochastic", [False, True])
def test_simulated_noise_is_resolved_near_1e9(is_stochastic):
    def predict(theta, design):
        return (
            1e9
            + predict_line(theta, design)
            + 0.1 * is_stochastic * torch.randn_like(design[..., 0])
        )

    model = {"simulator": predict} if is_stochastic else {"forward": predict, "noise": NOISE}
    theta, x = Task(PRIOR, design=sample_times, num_rows=4, **model).get_data(500)
    residuals = x[..., 1] - 1e9 - predict_line(theta, x[..., :1])
    assert float(residuals.std()) == pytest.approx(0.1, rel=0.06)


def create_offset_simulator(offset, dtype=None):
    def simulate(theta, design):
        return (theta[:, :1] + offset + torch.randn(design.shape[:2])).to(dtype or theta.dtype)

    return simulate


def simulate_for_training(simulator):
    task = Task(PRIOR, simulator=simulator, num_rows=4)
    return task, FMPE_Transformer.from_task(task, 100, seed=0, show_progress_bars=False)


def test_from_task_resolves_noise_of_offset_simulator():
    task, inference = simulate_for_training(create_offset_simulator(1e8))
    theta, x, _ = inference.get_simulations()
    assert task.dtype == torch.float64
    residuals = (x[..., 0] - 1e8 - theta[:, :1]).flatten()
    assert stats.kstest(residuals, "norm").pvalue > 1e-3


@pytest.mark.parametrize("offset", [1e8, 1e12])
def test_offset_measurements_in_float32_are_rejected(offset):
    simulate = create_offset_simulator(offset, torch.float32)
    with pytest.raises(ValueError, match="Single precision does not resolve"):
        simulate_for_training(simulate)
    theta = PRIOR.sample((100,))
    with pytest.raises(ValueError, match="does not resolve the simulated column 'x_0'"):
        create_trainer().append_simulations(theta, simulate(theta, torch.empty(100, 1)))


@pytest.mark.parametrize(
    "create_column",
    [
        lambda x: 4e6 + x.round(),
        lambda x: torch.full_like(x, 1e8),
        lambda x: x.sigmoid() + (-x).sigmoid(),
        lambda x: 1e8 * x,
    ],
    ids=["counts", "constant", "sum_of_proportions", "large_scale"],
)
def test_resolved_simulator_columns_stay_float32(create_column):
    def simulate(theta, design):
        x = theta[:, :1].float() + torch.randn(design.shape[:2])
        return torch.stack([x, create_column(x)], 2)

    task, inference = simulate_for_training(simulate)
    theta, x, _ = inference.get_simulations()
    stored = create_trainer(design_columns=0).append_simulations(theta, x).get_simulations()[1]
    assert (task.dtype, stored.dtype) == (torch.float32, torch.float32)


def test_float32_design_that_is_exact_or_resolved_is_accepted():
    for origin, value in [(JULIAN_DATE, JULIAN_DATE + 3), (0.0, 0.3)]:
        prior = Normal(torch.full((2,), 1e6), 1.0)
        task = Task(prior, predict_wave, create_time_sampler(origin, 10), NOISE, num_rows=1)
        x = task.simulate([[1e6, 1e6]], torch.tensor([[value]]))
        assert x.dtype == torch.float64
        assert float(x[0, 0, 0]) == pytest.approx(value, abs=1e-7)


@pytest.mark.parametrize("other_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("marginal", [Uniform(2460004.9, 2460010.0), Pareto(2460004.9, 5e5)])
def test_prior_with_rounded_float32_bound_is_rejected(marginal, other_dtype):
    prior = [Normal(torch.zeros(1, dtype=other_dtype), 1.0), marginal]
    with pytest.raises(ValueError, match=r"\('peak'\) has the float32 bound 2460005,.*float64"):
        Task(
            prior, predict_line, sample_times, NOISE, num_rows=4, parameter_names=["level", "peak"]
        )


def test_prior_with_float64_or_resolved_bounds_is_accepted():
    peak = Uniform(*torch.tensor([2460005.0, 2460010.0], dtype=torch.float64))
    task = Task(
        [peak, Uniform(2460000.0, 2460100.0)], predict_line, sample_times, NOISE, num_rows=4
    )
    assert task.normalizer.low.tolist() == [2460005.0, 2460000.0]
