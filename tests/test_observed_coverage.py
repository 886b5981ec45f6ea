"""The coverage test of `infer`, on posteriors whose errors are known in closed form."""

from types import SimpleNamespace

import pytest
import torch
from problems import NOISE_SD, PRIOR, create_line_task, predict_line, sample_times

from sbi_cfmtr import Task
from sbi_cfmtr.diagnostics.observed_coverage import evaluate_coverage, measure_coverage
from sbi_cfmtr.numerics.random import RandomStream

#: The factor on a normal posterior's sd with which its 90% interval covers 76%.
OVERCONFIDENT_SCALE = 1.175 / 1.645
GLOBAL_STREAM = RandomStream(None)


def create_posterior(task, get_scale):
    """Return the line's conjugate posterior, with its sd multiplied by `get_scale(t)`."""

    def sample_batched(shape, sets, **_):
        x = sets.to_padded().float()
        t, y = x.nan_to_num().unbind(2)
        basis = torch.stack([torch.ones_like(t), t], 2) * ~x[..., 1:].isnan()
        covariance = (torch.eye(2) + basis.mT @ basis / NOISE_SD**2).inverse()
        mean = covariance @ basis.mT @ y[..., None] / NOISE_SD**2
        errors = torch.linalg.cholesky(covariance) @ torch.randn(*shape, len(x), 2, 1)
        return mean[..., 0] + get_scale(t)[:, None] * errors[..., 0]

    return SimpleNamespace(sample_batched=sample_batched, normalizer=task.normalizer)


def count_failures(scale, shift, parameter_count):
    """Count in how many of 100 runs an error in the first parameter is reported."""
    names = tuple(map(str, range(parameter_count)))
    errors = torch.randn(100, 1000, parameter_count)
    errors[..., 0] = (errors[..., 0] + shift) / scale
    quantiles = torch.special.ndtr(errors)
    return sum(evaluate_coverage(run, names, 0.01).failure is not None for run in quantiles)


@pytest.mark.parametrize("parameter_count", [1, 40])
def test_only_errors_beyond_tolerance_are_reported(parameter_count):
    for scale, shift in [(OVERCONFIDENT_SCALE, 0), (1.8, 0), (1.2, 0.7)]:
        assert count_failures(scale, shift, parameter_count) >= 98
    for scale, shift in [(1, 0), (0.92, 0), (1.15, 0), (1, 0.2)]:
        assert count_failures(scale, shift, parameter_count) <= 1


def test_single_miscalibrated_design_is_found_at_bounded_cost():
    task = create_line_task()
    x = torch.cat([sample_times(40, 4) * 0.9, torch.zeros(40, 4, 1)], 2)
    x[17, 0, 0] = 1
    x[:10, 3] = torch.nan
    sets = task.schema.parse_observations(x)
    posterior = create_posterior(
        task, lambda t: torch.where(t.amax(1) == 1, OVERCONFIDENT_SCALE, 1.0)
    )
    tests = measure_coverage(posterior, task, sets, GLOBAL_STREAM)
    (failed_test,) = [test for test in tests if test.failure]
    assert failed_test.set_indices == (17,)
    assert failed_test.failure[1] == pytest.approx(0.76, abs=0.045)
    assert task.solve_count < 7100
    exact = create_posterior(task, lambda t: torch.ones(len(t)))
    assert not any(test.failure for test in measure_coverage(exact, task, sets, GLOBAL_STREAM))


def test_sets_with_equal_design_get_single_test(task, x_o):
    sets = task.schema.parse_observations([x_o, x_o.flip(0) * torch.tensor([1, 2]), x_o[:2]])
    posterior = create_posterior(task, lambda t: torch.ones(len(t)))
    tests = measure_coverage(posterior, task, sets, GLOBAL_STREAM)
    assert [(test.set_indices, test.set_count) for test in tests] == [((0, 1), 1000), ((2,), 1000)]


def test_failed_simulations_are_replaced(x_o):
    def simulator(theta, t):
        y = predict_line(theta, t) + NOISE_SD * torch.randn(t.shape[:2])
        return y.masked_fill(torch.rand(y.shape) < 0.3, torch.nan)

    task = Task(PRIOR, design=sample_times, simulator=simulator, num_rows=4)
    posterior = create_posterior(task, lambda t: torch.full((len(t),), OVERCONFIDENT_SCALE))
    (test,) = measure_coverage(posterior, task, task.schema.parse_observation(x_o), GLOBAL_STREAM)
    assert test.set_count >= 500 and test.failure is not None
