"""`SetPosterior`: draws, densities, MAP estimates and the leakage correction."""

from unittest.mock import patch

import pytest
import torch
from problems import assert_close_to, compute_line_posterior, train_posterior
from torch.distributions import Categorical, MixtureSameFamily, Uniform
from torch.testing import assert_close

from sbi_cfmtr import GaussianNoise, SetPosterior, Task, get_task, pack_sets
from sbi_cfmtr.flow.density import Flow


def test_draws_density_and_map_match_closed_form(posterior, x_o):
    exact, _ = compute_line_posterior(x_o)
    assert_close_to(posterior.sample((5000,), x=x_o), exact)
    theta = exact.sample((1000,))
    assert abs((exact.log_prob(theta) - posterior.log_prob(theta, x=x_o)).mean()) < 0.03
    estimate = posterior.set_default_x(x_o).map()
    assert ((estimate - exact.mean) / exact.stddev).abs().max() < 0.3
    assert posterior.log_prob(estimate) >= posterior.log_prob(theta).max() - 1e-3


@pytest.mark.parametrize("solver", [None, 1])
def test_density_integrates_to_one(posterior, x_o, solver):
    axis = torch.linspace(-1, 2.5, 141)
    density = posterior.log_prob(torch.cartesian_prod(axis, axis), x=x_o, solver=solver).exp()
    assert float(density.sum() * 0.025**2) == pytest.approx(1, abs=0.01)


def test_draw_is_uncorrelated_with_true_theta_of_same_seed(posterior, task, x_o):
    pairs = [
        torch.cat([task.get_data(1, seed)[0], posterior.sample((1,), x_o, seed=seed)])[:, 1]
        for seed in range(100)
    ]
    assert torch.stack(pairs).T.corrcoef()[0, 1].abs() < 0.35


def test_results_are_bitwise_invariant_to_row_order_and_padding(posterior, x_o):
    padded = torch.cat([torch.full((3, 2), torch.nan), x_o.flip(0)])
    draws = posterior.sample((100,), x=x_o, seed=1)
    for x in (padded, padded[None], padded.numpy(), padded.tolist(), pack_sets(padded[None])):
        assert torch.equal(posterior.sample((100,), x=x, seed=1), draws)
        assert torch.equal(posterior.log_prob(draws, x=x), posterior.log_prob(draws, x=x_o))


def test_batched_calls_preserve_set_order(posterior, task):
    _, x = task.get_data(70)
    draws = posterior.sample_batched((20, 30), x=x)
    assert draws.shape == (20, 30, 70, 2)
    log_prob = posterior.log_prob_batched(draws[0], x=x)
    assert torch.allclose(posterior.log_prob_batched(draws[0, 0], x=x), log_prob[:1], atol=1e-4)
    for index in range(0, 70, 9):
        exact, _ = compute_line_posterior(x[index][~x[index].isnan().any(1)])
        assert_close_to(draws[:, :, index].flatten(0, 1), exact, mean=0.4, sd=0.25)
        expected = posterior.log_prob(draws[0, :, index], x[index])
        assert torch.allclose(log_prob[:, index], expected, atol=1e-4)


def test_sample_encodes_set_once_for_many_chunks(posterior, x_o):
    calls = []
    posterior.estimator.head.register_forward_hook(lambda *_: calls.append(1))
    posterior.sample((20_000,), x=x_o)
    assert len(calls) == 1


def test_log_prob_gradient_matches_finite_differences(posterior, x_o):
    theta = torch.tensor([[0.6, 0.7]], requires_grad=True)
    posterior.log_prob(theta, x=x_o, track_gradients=True).backward()
    step = 1e-2 * torch.eye(2)
    difference = posterior.log_prob(theta + step, x_o) - posterior.log_prob(theta - step, x_o)
    assert torch.allclose(theta.grad[0], difference / 2e-2, atol=0.02)


def test_density_is_zero_outside_prior(seir_posterior):
    theta = torch.tensor([[0.5] * 6, [1.5] + [0.5] * 5])
    log_prob = seir_posterior.log_prob(theta, x=get_task("seir").get_observation(1))
    assert log_prob[0].isfinite()
    assert log_prob[1] == -torch.inf


def test_map_ignores_density_peaks_at_prior_bounds(seir_posterior):
    estimate = seir_posterior.map(get_task("seir").get_observation(6), num_iter=20)
    assert ((estimate > 1e-3) & (estimate < 1 - 1e-3)).all()


def test_map_starts_from_best_point_of_init_tensor(posterior, x_o):
    exact, _ = compute_line_posterior(x_o)
    starts = exact.mean + torch.tensor([[1.5], [-1.0]]) * exact.stddev
    assert_close(posterior.map(x_o, num_iter=0, init_method=starts), starts[1:])
    estimate = posterior.map(x_o, init_method=starts)
    assert ((estimate - exact.mean) / exact.stddev).abs().max() < 0.3


def test_map_rejects_unknown_init_method(posterior, x_o):
    with pytest.raises(ValueError, match="init_method.*'proposal'"):
        posterior.map(x_o, init_method="proposal")


def test_find_range_violation_ignores_extrapolate(inference, x_o):
    posterior = inference.build_posterior(extrapolate=True)
    large_set = posterior.schema.parse_observation(x_o.repeat(3, 1))
    assert posterior.sample((1,), large_set).isfinite().all()
    assert "has 12 rows" in str(posterior.find_range_violation(large_set))
    assert posterior.find_range_violation(posterior.schema.parse_observation(x_o)) is None


def test_leakage_estimate_is_cached_for_same_set_and_solver():
    intervals = Uniform(torch.tensor([-2.0, 1.0]), torch.tensor([-1.0, 2.0]))
    prior = MixtureSameFamily(Categorical(torch.ones(2)), intervals)
    task = Task(prior, lambda theta, design: theta, None, GaussianNoise(2.0), num_rows=1)
    posterior = train_posterior(task, 200, 2)
    theta = torch.tensor([[1.5]])

    def count_estimates(x, **arguments):
        with patch.object(Flow, "sample", autospec=True, side_effect=Flow.sample) as sample:
            posterior.log_prob(theta, x, **arguments)
        return sample.call_count

    assert count_estimates([0.0]) == 1
    assert count_estimates([0.0]) == 0
    assert count_estimates([0.0], leakage_correction_params={"force_update": True}) == 1
    assert count_estimates([0.0], solver=1) == 1
    assert count_estimates([3.0], solver=1) == 1
    mass = posterior.leakage_correction([3.0])
    assert mass < 0.99
    assert posterior.leakage_correction([3.0]) == mass
    assert SetPosterior(posterior.estimator).leakage_correction([3.0]) == mass
