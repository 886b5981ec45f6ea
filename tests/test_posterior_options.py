"""A posterior under torch's global dtype and gradient modes, and with sbi's keyword arguments."""

import numpy as np
import pytest
import torch
from precision_cases import NOISE, predict_in_float32
from problems import create_line_task, sample_times, train_posterior
from torch.distributions import Categorical, MixtureSameFamily, Normal, Uniform

from sbi_cfmtr import GaussianNoise, SetTransformerEmbedding, Task, load_posterior


@pytest.fixture
def default_float64():
    original_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(original_dtype)


def test_results_follow_default_dtype_float64(default_float64):
    matrix = torch.tensor([[1.0], [2.0]])
    prior = Normal(torch.zeros(2), 1.0)
    task = Task(
        prior, lambda theta, t: (theta @ matrix)[:, None] * t, sample_times, NOISE, num_rows=3
    )
    posterior = train_posterior(task, 200, 3)
    x_o = task.get_observation(1)
    posterior.save("model.safetensors")
    loaded = load_posterior("model.safetensors")
    draws = loaded.sample((4,), x_o, seed=0)
    assert torch.equal(draws, posterior.sample((4,), x_o, seed=0))
    for result in (draws, loaded.log_prob(draws, x_o), loaded.map(x_o, num_iter=1)):
        assert result.dtype == torch.float64
        assert result.isfinite().all()
    x = task.get_data(20)[1]
    assert SetTransformerEmbedding(x)(x).isfinite().all()


@pytest.fixture(scope="module")
def small_posterior():
    return train_posterior(create_line_task(), 200, 20)


@pytest.mark.parametrize("create_context", [lambda: torch.autocast("cpu"), torch.inference_mode])
def test_results_do_not_depend_on_torch_mode(small_posterior, x_o, create_context):
    def compute_results(posterior):
        draws = posterior.sample((3,), x_o.clone(), seed=0)
        return [
            draws,
            posterior.log_prob(draws, x_o.clone()),
            posterior.log_prob(draws, x_o.clone(), solver="adaptive"),
            posterior.map(x_o.clone(), num_iter=2),
            create_line_task(predict_in_float32).log_likelihood(draws, x_o),
        ]

    small_posterior.save("model.safetensors")
    with create_context():
        actual = compute_results(load_posterior("model.safetensors"))
    torch.testing.assert_close(actual, compute_results(small_posterior))


def test_track_gradients_overrides_no_grad(small_posterior, x_o):
    potential = small_posterior.potential_fn.bind(x_o)
    theta = torch.tensor([0.3, 0.2], requires_grad=True)
    steps = 0.01 * torch.eye(2)
    expected = (potential(theta + steps) - potential(theta - steps)).detach() / 0.02
    with torch.no_grad():
        assert not potential(theta).requires_grad
        values = [
            potential(theta, track_gradients=True),
            small_posterior.log_prob(theta, x_o, track_gradients=True),
            small_posterior.log_prob_batched(theta, [x_o], track_gradients=True),
        ]
    for value in values:
        (actual,) = torch.autograd.grad(value.sum(), theta)
        torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)


def test_sbi_arguments_and_numpy_integers_are_accepted(small_posterior, x_o):
    expected = small_posterior.sample((6,), x_o, seed=0, solver=2)
    arguments = {"max_sampling_time": 600.0, "steps": 50, "predictor": "euler_maruyama"}
    actual = small_posterior.sample(np.int64(6), x_o, seed=0, solver=np.int64(2), **arguments)
    assert torch.equal(actual, expected)
    log_prob = small_posterior.log_prob(actual, x_o, ode_kwargs={}, leakage_correction_params={})
    assert torch.equal(log_prob, small_posterior.log_prob(actual, x_o))
    with pytest.raises(ValueError, match="guidance_method"):
        small_posterior.sample((1,), x_o, guidance_method="interval")
    with pytest.raises(TypeError, match="max_sampling_tim"):
        small_posterior.sample((1,), x_o, max_sampling_tim=1.0)


def test_max_sampling_time_stops_between_batches(small_posterior, x_o):
    arguments = {"max_sampling_time": -1.0, "max_sampling_batch_size": 4}
    with pytest.raises(RuntimeError, match="after 4 of 10 draws"):
        small_posterior.sample((10,), x_o, **arguments)
    with pytest.warns(UserWarning, match="after 4 of 10 draws"):
        draws = small_posterior.sample((10,), x_o, return_partial_on_timeout=True, **arguments)
    assert draws.shape == (4, 2)


def test_posterior_is_normalized_over_disconnected_support():
    intervals = Uniform(torch.tensor([-2.0, 1.0]), torch.tensor([-1.0, 2.0]))
    prior = MixtureSameFamily(Categorical(torch.ones(2)), intervals)
    task = Task(prior, lambda theta, design: theta, None, GaussianNoise(2.0), num_rows=1)
    posterior = train_posterior(task, 200, 2).set_default_x([0.0])
    assert posterior.sample((500,), seed=0).abs().min() >= 1
    assert posterior.map(num_iter=2).abs() >= 1
    grid = torch.linspace(-1.9995, 1.9995, 4000)[:, None]
    assert float(posterior.log_prob(grid).exp().sum()) * 0.001 == pytest.approx(1, abs=0.03)
    unnormalized = posterior.log_prob(grid, norm_posterior=False).exp().sum() * 0.001
    assert float(unnormalized) == pytest.approx(float(posterior.leakage_correction()), abs=0.03)
