"""Calls of `transport.fit` that assert whether it converged, and the smallest test task."""

import pytest
import torch

from sbi_cfmtr import GaussianNoise, Task, transport


def fit_converged(task, x_o, method, **settings):
    result = transport.fit(task, x_o, method, seed=0, show_progress_bars=False, **settings)
    assert result.converged
    return result


def fit_unconverged(task, x_o, method, reason=None, **settings):
    with pytest.warns(transport.NotConvergedWarning, match=reason):
        result = transport.fit(task, x_o, method, seed=0, show_progress_bars=False, **settings)
    assert not result.converged
    return result


def create_first_parameter_task(prior, noise_sd, function=torch.clone):
    """Create a task that measures `function` of the first parameter once."""

    def predict(theta, design):
        return function(theta[:, :1])

    return Task(prior, predict, None, GaussianNoise(noise_sd), num_rows=1)
