"""The false-alarm rate and the power of the tests for a misspecified model."""

import pytest
import torch
from problems import NOISE_SD, PRIOR, predict_line, sample_times

from sbi_cfmtr import Task, check_observation, get_task
from sbi_cfmtr.diagnostics.misspecification import has_excess_rejections


def test_p_values_are_uniform_and_detect_outlier_without_likelihood(posterior):
    def simulator(theta, t):
        return predict_line(theta, t) + NOISE_SD * torch.randn(t.shape[:2])

    task = Task(PRIOR, design=sample_times, simulator=simulator, num_rows=8)
    sets = task.get_data(100)[1]
    p_values = torch.tensor([check_observation(posterior, task, x, 39).p_value for x in sets])
    assert (p_values.sort().values - torch.linspace(0, 1, 100)).abs().max() < 0.17
    sets[0, 3, 1] += 3
    check = check_observation(posterior, task, sets[0])
    assert check.p_value <= 0.05
    assert check.residuals.abs().argmax() == 3


def test_seir_with_five_times_noise_is_rejected(seir_posterior):
    task = get_task("seir")
    sets = get_task("seir", noise_sd=(10, 5), num_rows=8).get_data(20)[1]
    assert sum(check_observation(seir_posterior, task, x, 39).p_value <= 0.05 for x in sets) >= 18


@pytest.mark.parametrize("set_count, critical_count", [(3, 2), (100, 7)])
def test_excess_rejections_begin_at_binomial_critical_value(set_count, critical_count):
    assert has_excess_rejections(critical_count, set_count, level=0.01)
    assert not has_excess_rejections(critical_count - 1, set_count, level=0.01)
