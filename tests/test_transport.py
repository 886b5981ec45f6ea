"""`transport.fit`: each method against closed forms and grids, and the validation of arguments."""

import random

import numpy as np
import pytest
import torch
from problems import assert_close_to, compute_line_posterior, create_line_task, predict_line
from torch.distributions import Categorical, Gamma, MixtureSameFamily, Normal, Uniform
from transport_problems import sample_grid_posterior
from transport_support import create_first_parameter_task, fit_converged, fit_unconverged

from sbi_cfmtr import PoissonNoise, Task, get_task, to_arviz, transport


@pytest.mark.parametrize("method", transport.METHODS)
def test_fit_matches_gaussian_posterior_and_exports_to_arviz(method, task, x_o):
    data = to_arviz(fit_converged(task, x_o, method)).posterior
    draws = torch.stack(
        [torch.tensor(data[name].values).flatten() for name in task.parameter_names], 1
    )
    expected, _ = compute_line_posterior(x_o)
    assert_close_to(draws.float(), expected, mean=0.1, sd=0.12)
    assert data.attrs["converged"] and data.attrs["method"] == method
    data.to_netcdf("posterior.nc", engine="h5netcdf")


@pytest.mark.parametrize(("method", "draw_count"), [("svn", 500), ("triangular", 5000)])
def test_fit_matches_gamma_poisson_posterior(method, draw_count):
    def predict_rate(theta, design):
        return theta.expand(-1, 3)

    task = Task(Gamma(2.0, 0.5), predict_rate, None, PoissonNoise(), num_rows=3)
    draws = fit_converged(task, [0.0, 2.0, 1.0], method).sample((draw_count,))  # Gamma(5, 3.5)
    assert draws.mean() == pytest.approx(5 / 3.5, rel=0.05)
    assert draws.std() == pytest.approx(5**0.5 / 3.5, rel=0.12)


@pytest.mark.parametrize("method", ["svn", "triangular"])
def test_double_banana_mode_weights_match_grid(method):
    def compute_ridge_offsets(draws):
        return draws[:, 1] - draws[:, 0] ** 2

    task = get_task("double_banana")
    result = fit_converged(task, task.x_o, method, tolerance=0.05)
    actual = compute_ridge_offsets(result.sample((500,)))
    expected = compute_ridge_offsets(sample_grid_posterior(task, task.x_o, 5000, grid_size=600))
    assert abs((actual > 0).float().mean() - (expected > 0).float().mean()) < 0.06
    assert abs(actual.abs().std() - expected.abs().std()) < 0.02


@pytest.mark.parametrize(
    ("method", "settings"), [("psvn", {}), ("triangular", {"num_points": np.int64(300)})]
)
@pytest.mark.parametrize(
    ("prior_mean", "offset", "noise_sd"), [(0.0, 20.0, 0.5), (1e6, 0.5, 0.02)], ids=["far", "1e6"]
)
def test_fit_matches_conjugate_posterior_at_extreme_values(
    method, settings, prior_mean, offset, noise_sd
):
    task = create_first_parameter_task(Normal(prior_mean, 1.0), noise_sd)
    result = fit_converged(task, [prior_mean + offset], method, **settings)
    draws = result.sample((np.int64(128),)).double() - prior_mean
    expected_sd = noise_sd / (1 + noise_sd**2) ** 0.5
    assert len(draws.unique()) > 120
    assert draws.mean() == pytest.approx(offset / (1 + noise_sd**2), abs=0.3 * expected_sd)
    assert draws.std() == pytest.approx(expected_sd, rel=0.2)


def test_seeded_fit_is_reproducible_and_preserves_global_generators():
    task = create_first_parameter_task(Normal(0.0, 1.0), 0.5, torch.sinh)
    histories = []
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        torch_state = torch.get_rng_state()
        python_state = random.getstate()
        result = fit_unconverged(
            task, [1.0], "triangular", num_points=300, max_iterations=2, tolerance=0
        )
        assert torch.equal(torch.get_rng_state(), torch_state)
        assert random.getstate() == python_state
        histories.append([*result.history, result.missed_mass, result.num_solves])
    assert histories[0] == histories[1]


@pytest.mark.parametrize("create_prior", [lambda: Normal(0.0, 9.0), lambda: Uniform(-9.0, 9.0)])
def test_task_created_in_inference_mode_is_differentiable(create_prior):
    with torch.inference_mode():
        task = create_first_parameter_task(create_prior(), torch.tensor([0.1]))
    assert fit_converged(task, [1.0], "psvn").samples.mean() == pytest.approx(1.0, abs=0.02)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda theta, t: predict_line(theta.numpy(), t.numpy()), "torch can differentiate"),
        (lambda theta, t: predict_line(theta.detach(), t), "torch can differentiate"),
        (lambda theta, t: theta[:, :1] + theta[:, 1:].detach() * t[..., 0], "finite differences"),
        (lambda theta, t: theta[:, :1] + theta[:, 1:].detach() * t[..., 0] / 20, "differences"),
        (lambda theta, t: predict_line(theta, t) * torch.nan, "zero at nearly every"),
    ],
)
def test_fit_rejects_model_without_correct_gradients(forward, message, x_o):
    with pytest.raises(ValueError, match=message):
        transport.fit(create_line_task(forward), x_o, "svn", seed=0)


def test_fit_rejects_prior_with_disconnected_support():
    intervals = Uniform(torch.tensor([0.0, 2.0]), torch.tensor([1.0, 3.0]))
    prior = MixtureSameFamily(Categorical(torch.ones(2)), intervals)
    with pytest.raises(ValueError, match="disconnected"):
        transport.fit(create_first_parameter_task(prior, 1.0), [1.0], "svn")


@pytest.mark.parametrize(
    ("method", "settings", "error_type", "message"),
    [
        ("hmc", {}, ValueError, "one of svgd"),
        ("svn", {"rank": 2}, TypeError, "svn takes num_particles"),
        ("svn", {"num_particles": 10**6}, ValueError, "2 to 10,000"),
        ("psvn", {"subspace": -1}, ValueError, "subspace must be"),
        ("lazy", {"tolerance": float("nan")}, ValueError, "tolerance"),
        ("lazy", {"rank": 32, "order": 4}, ValueError, "full basis"),
        ("lazy", {"num_points": 10**6}, ValueError, "num_points may be at most 389105"),
        ("triangular", {}, ValueError, "up to 128"),
    ],
)
def test_fit_rejects_invalid_settings(method, settings, error_type, message):
    task = create_first_parameter_task(Normal(torch.zeros(257), 1.0), 1.0)
    with pytest.raises(error_type, match=message):
        transport.fit(task, [1.0], method, **settings)
