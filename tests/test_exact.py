"""`refine` and `sample_reference` against closed forms and quadrature."""

import math

import pytest
import torch
from problems import (
    NOISE_SD,
    assert_close_to,
    compute_line_posterior,
    create_line_task,
    predict_line,
    train_posterior,
)
from torch import distributions as dist

from sbi_cfmtr import (
    BudgetExceededError,
    GaussianNoise,
    PoissonNoise,
    Task,
    get_task,
    refine,
    sample_reference,
)
from sbi_cfmtr.exact.reference_cache import load_or_sample_reference


def assert_exact(result, x, sd=NOISE_SD):
    exact, evidence = compute_line_posterior(x, sd)
    assert_close_to(result.samples, exact, mean=0.1, sd=0.07)
    assert abs(result.log_evidence - evidence) < min(0.06, 4 * result.log_evidence_se + 0.005)
    assert len(result.samples.unique(dim=0)) == len(result.samples) == 2000


def test_refine_uses_importance_sampling_with_accurate_network(posterior, task, x_o):
    result = refine(posterior, task, x_o)
    assert_exact(result, x_o)
    assert (result.method, result.pareto_k < 0.7, result.ess >= 2000) == ("importance", True, True)
    assert torch.equal(*(refine(posterior, task, x_o, 10, seed=1).samples for _ in range(2)))


def test_refine_accepts_log_likelihood_function(posterior, x_o):
    def compute_log_likelihood(theta, x):
        return (
            dist.Normal(predict_line(theta, x[None, :, :1]), NOISE_SD)
            .log_prob(x[:, 1])
            .sum(1)
            .numpy()
        )

    assert_exact(refine(posterior, compute_log_likelihood, x_o), x_o)


@pytest.mark.parametrize(("row_count", "shift"), [(3000, 0.0), (5, 10.0)], ids=["large", "far"])
def test_refine_is_exact_outside_training_range(posterior, task, row_count, shift):
    x = task.simulate(torch.tensor([0.5, -1.0]), task.sample_design(1, row_count) + shift)[0]
    result = refine(posterior, task, x)
    assert result.method == "smc"
    assert_exact(result, x)


def test_refine_corrects_underdispersed_network(posterior, x_o):
    result = refine(posterior, create_line_task(sd=2.0), x_o)
    assert result.method == "smc"
    assert_exact(result, x_o, sd=2.0)


def test_refine_finds_mode_missing_from_proposal():
    def create_task(forward):
        return Task(
            dist.Normal(torch.zeros(2), 1.0), forward, None, GaussianNoise(0.05), num_rows=1
        )

    posterior = train_posterior(create_task(lambda theta, e: theta[:, None]), 20_000, 400)
    symmetric_task = create_task(
        lambda theta, e: torch.stack([theta[:, :1].abs(), theta[:, 1:]], -1)
    )
    x = torch.tensor([1.5, 0.3])
    result = refine(posterior, symmetric_task, x)
    assert float((result.samples[:, 0] < 0).float().mean()) == pytest.approx(0.5, abs=0.05)
    evidence = math.log(2) + float(dist.Normal(0, math.hypot(1, 0.05)).log_prob(x).sum())
    assert result.log_evidence == pytest.approx(evidence, abs=0.05)


@pytest.mark.analysis
def test_refine_accepts_varying_constant_column():
    task = get_task("darcy", num_modes=3, noise_sd=0.05)
    x = task.simulate(torch.randn(3), torch.rand(3, 4))[0]
    log_weights = task.log_likelihood(torch.randn(40_000, 3), x)
    result = refine(train_posterior(task, 1000, 30), task, x, 500)
    assert result.log_evidence == pytest.approx(float(log_weights.exp().mean().log()), abs=0.15)


def test_refine_respects_max_solves(posterior, task, x_o):
    batch_sizes = []

    def record_log_likelihood(theta, x):
        batch_sizes.append(len(theta))
        return task.log_likelihood(theta, x)

    assert refine(posterior, record_log_likelihood, x_o).num_solves == sum(batch_sizes)
    batch_sizes.clear()
    with pytest.raises(BudgetExceededError, match="budget of 3,000 solves.*max_solves"):
        refine(posterior, record_log_likelihood, x_o, max_solves=3000)
    assert sum(batch_sizes) <= 3000


def test_refine_rejects_invalid_likelihood(posterior, x_o):
    with pytest.raises(ValueError, match="names"):
        refine(posterior, get_task("toy"), x_o)
    with pytest.raises(ValueError, match="likelihood is zero at every"):
        refine(posterior, lambda theta, x: torch.full((len(theta),), -torch.inf), x_o)
    with pytest.raises(ValueError, match="one value"):
        refine(posterior, lambda theta, x: theta, x_o)


@pytest.mark.parametrize("seed", range(4))
def test_reference_matches_linear_posterior(task, seed):
    x = task.get_observation(3 * seed + 1)
    assert_exact(sample_reference(task, x, 2000, seed=seed), x)


def test_reference_matches_conjugate_gamma_posterior():
    task = Task(
        dist.Gamma(2.0, 0.5), lambda t, e: t.expand(-1, 3), None, PoissonNoise(), num_rows=3
    )
    result = sample_reference(task, [0.0, 2.0, 1.0], 4000)  # The posterior is Gamma(5, 3.5).
    assert float(result.samples.mean()) == pytest.approx(5 / 3.5, rel=0.03)
    evidence = math.log(0.5**2 * math.gamma(5) / 3.5**5 / 2)
    assert result.log_evidence == pytest.approx(evidence, abs=0.02)


def test_references_match_quadrature_and_are_cached(monkeypatch):
    task = get_task("toy")
    grid = torch.linspace(0, 1, 50_001)[:, None]
    x = task.get_observation(3)
    samples = task.get_reference_posterior_samples(3)
    weights = task.log_likelihood(grid, x).softmax(0)
    mean = weights @ grid
    exact = dist.MultivariateNormal(mean, (weights @ (grid - mean) ** 2)[None])
    assert_close_to(samples, exact, mean=0.05, sd=0.03)
    noisier_samples = load_or_sample_reference(get_task("toy", noise_sd=0.03), x).samples
    assert float(noisier_samples.std() / samples.std()) == pytest.approx(3, rel=0.1)
    monkeypatch.setattr("sbi_cfmtr.exact.reference_cache.sample_reference", None)
    assert torch.equal(
        load_or_sample_reference(get_task("toy", noise_sd=0.03), x).samples, noisier_samples
    )


@pytest.mark.usefixtures("forked_workers")
def test_refine_does_not_depend_on_worker_count(posterior, task, x_o):
    expected = refine(posterior, task, x_o, 100, seed=1).samples
    assert torch.equal(refine(posterior, task, x_o, 100, seed=1, num_workers=2).samples, expected)
