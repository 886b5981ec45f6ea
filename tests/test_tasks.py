"""The public methods of `Task`, and the registry."""

import numpy as np
import pytest
import torch
from problems import (
    NOISE_SD,
    PRIOR,
    assert_close_to,
    compute_line_posterior,
    create_line_task,
    predict_line,
    sample_times,
    train_posterior,
)
from scipy import stats
from trainer_support import SHALLOW_ARCHITECTURE

from sbi_cfmtr import GaussianNoise, Task, get_task, list_tasks, register_task
from sbi_cfmtr.tasks import registry


def test_log_likelihood_omits_missing_values():
    task = get_task("seir")
    theta = torch.full((1, 6), 0.3)
    x = torch.tensor([[1.0, 10.0, torch.nan], [2.0, torch.nan, torch.nan], [3.0, 30.0, 20.0]])
    prediction = task.forward(theta, x[:, :1])[0]
    means = [prediction[0, 0], prediction[2, 0], prediction[2, 1]]
    expected = stats.norm(means, [2, 2, 1]).logpdf([10, 30, 20]).sum()
    assert float(task.log_likelihood(theta, x)) == pytest.approx(expected, rel=1e-5)


def test_numpy_simulator_trains_without_likelihood(x_o):
    def simulate(theta, design):
        mean = predict_line(theta, design).numpy()
        return mean + NOISE_SD * np.random.randn(*mean.shape)

    task = Task(PRIOR, design=sample_times, simulator=simulate, num_rows=(2, 6))
    posterior = train_posterior(task, 20_000, 400, architecture=SHALLOW_ARCHITECTURE)
    draws = posterior.sample((4000,), x=x_o)
    assert_close_to(draws, compute_line_posterior(x_o)[0], 0.25)
    assert not task.has_likelihood
    with pytest.raises(ValueError, match="no likelihood"):
        task.log_likelihood(torch.zeros(1, 2), x_o)


def test_design_table_rows_are_drawn_without_replacement():
    task = Task(PRIOR, predict_line, [0.0, 1.0, 2.0], GaussianNoise(1.0), num_rows=3)
    assert (task.get_data(20)[1][..., 0].sort().values == torch.arange(3)).all()


def test_output_shape_error_names_function():
    with pytest.raises(ValueError, match=r"`forward` returned shape \(4,\)"):
        create_line_task(lambda theta, design: theta[:, 0]).get_data(4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"forward": predict_line}, "together with `noise`"),
        ({"simulator": predict_line, "noise": GaussianNoise(1.0)}, "only `simulator`"),
        ({"simulator": predict_line, "forward": predict_line}, "only `simulator`"),
        ({"simulator": predict_line, "num_rows": (5, 2)}, r"minimum <= maximum.*got \(5, 2\)"),
        ({"simulator": predict_line, "design": [0.0, 1.0]}, "has 2 rows, but num_rows"),
    ],
)
def test_inconsistent_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        Task(PRIOR, **{"design": sample_times, "num_rows": 3} | arguments)


def test_registered_task_records_its_origin(monkeypatch):
    monkeypatch.setattr(registry, "_factories", {})
    register_task("line", create_line_task)
    assert {"seir", "darcy", "toy", "line"} <= set(list_tasks())
    assert get_task("line", sd=0.5).origin == {"name": "line", "arguments": {"sd": 0.5}}
    assert get_task("line", forward=predict_line).origin is None


def test_unknown_task_error_lists_known_tasks():
    with pytest.raises(ValueError, match="Known tasks: .*seir"):
        get_task("sier")


@pytest.mark.parametrize("name", ["seir", "darcy", "toy"])
def test_numbered_observations_are_reproducible_and_match_true_parameters(name):
    task = get_task(name)
    assert [len(task.get_observation(index)) for index in (1, 10)] == list(task.num_rows)
    x_o = task.get_observation(7)
    assert torch.equal(x_o, get_task(name).get_observation(7))
    prior_log_likelihoods = task.log_likelihood(task.get_prior().sample((50,)), x_o)
    true_log_likelihood = task.log_likelihood(task.get_true_parameters(7), x_o)
    assert true_log_likelihood > prior_log_likelihoods.quantile(0.9)
    with pytest.raises(ValueError, match="1 to 10"):
        task.get_observation(0)
