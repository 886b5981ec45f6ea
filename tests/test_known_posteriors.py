"""Hard posteriors with known answers: bounds, conflicts, modes, supports and offsets."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from problem_generator import (
    DRAW_COUNT,
    KnownProblem,
    apply_matrix,
    create_problem,
    create_sinusoid_problem,
    generate_problem,
    integrate_density,
    solve_linear_gaussian,
    solve_linear_in_box,
)
from problems import train_posterior
from scipy import special, stats
from torch import distributions as dist

from sbi_cfmtr import GaussianNoise, LogNormalNoise, Task, refine, sample_reference


def create_line_matrix(row_count):
    return np.vander(np.linspace(0.05, 0.95, row_count), 2, increasing=True)


def create_linear_case(prior, matrix, noise_sd, values, solution):
    return create_problem("", prior, lambda t: apply_matrix(t, matrix), noise_sd, values, *solution)


def create_slope_at_bound(rng, noise_sd):
    matrix = create_line_matrix(8)
    values = rng.normal(0.3, noise_sd, 8)
    solution = solve_linear_in_box(matrix, values, noise_sd, rng)
    return create_linear_case([dist.Uniform(0.0, 1.0)] * 2, matrix, noise_sd, values, solution)


def create_prior_conflict(rng, level):
    matrix = create_line_matrix(10)
    values = np.full(10, level)
    solution = solve_linear_gaussian(matrix, values, 0.3, rng)
    return create_linear_case(dist.Normal(torch.zeros(2), 1.0), matrix, 0.3, values, solution)


def create_cosine_series(rng):
    matrix = np.cos(np.pi * np.outer(rng.random(20), np.arange(1, 41)))
    values = rng.normal(matrix @ rng.normal(size=40), 0.5)
    solution = solve_linear_gaussian(matrix, values, 0.5, rng)
    return create_linear_case(dist.Normal(torch.zeros(40), 1.0), matrix, 0.5, values, solution)


def create_sum_in_box(rng):
    """Only a + b is measured, so the ridge is straight in θ and curved in z."""
    first = rng.uniform(0, 0.6, DRAW_COUNT)
    draws = np.c_[first, rng.normal(0.6, 1e-5, DRAW_COUNT) - first]
    prior = [dist.Uniform(0.0, 1.0)] * 2
    return create_linear_case(prior, np.ones((1, 2)), 1e-5, np.array([0.6]), (math.log(0.6), draws))


def create_scalar_case(prior, forward, noise, times, values, solution):
    task = Task(prior, forward, times, noise, num_rows=len(times), measured_names=["y"])
    x_o = torch.tensor(np.c_[times, values])
    return KnownProblem("", task, x_o, solution[0], solution[1][:, None])


def predict_constant(theta, design):
    return theta.expand(-1, design.shape[1])


def create_circular_prior(rng):
    times = np.array([0.1, 0.5, 0.9])
    values = np.array([-0.2, -0.5, -0.7])

    def compute_log_density(angles):
        log_likelihood = stats.norm.logpdf(values, np.sin(angles[:, None] + times), 0.3).sum(1)
        return stats.vonmises.logpdf(angles, 1, 3) + log_likelihood

    def forward(theta, design):
        return (theta + design[..., 0]).sin()

    prior = dist.VonMises(torch.tensor(3.0), torch.tensor(1.0))
    solution = integrate_density(compute_log_density, -np.pi, np.pi, rng)
    return create_scalar_case(prior, forward, GaussianNoise(0.3), times, values, solution)


def create_mass_beside_bound(rng):
    """Twelve successes under Beta(0.1, 0.1). A fifth of the posterior rounds to 1 in float32."""

    def create_noise(prediction, theta):
        return dist.Binomial(4, prediction.clamp(0, 1))

    log_evidence = special.betaln(12.1, 0.1) - special.betaln(0.1, 0.1)
    solution = log_evidence, rng.beta(12.1, 0.1, DRAW_COUNT)
    times = np.arange(3.0)
    return create_scalar_case(
        dist.Beta(0.1, 0.1), predict_constant, create_noise, times, [4] * 3, solution
    )


def create_one_sided_noise(rng):
    def create_noise(prediction, theta):
        delay = dist.Exponential(torch.full_like(prediction, 2.0))
        return dist.TransformedDistribution(delay, dist.AffineTransform(prediction, 1.0))

    def compute_log_density(points):
        return stats.norm.logpdf(points) + stats.expon.logpdf(values, points[:, None], 0.5).sum(1)

    values = np.array([0.4, 0.6, 0.5])
    solution = integrate_density(compute_log_density, -8, 0.4, rng)
    times = np.arange(3.0)
    return create_scalar_case(
        dist.Normal(0.0, 1.0), predict_constant, create_noise, times, values, solution
    )


def create_parameter_offset(rng):
    deviations = rng.normal(3, 0.1, 20)
    log_evidence, draws = solve_linear_gaussian(np.full((20, 1), 10.0), deviations, 0.1, rng)
    prior = dist.Normal(torch.tensor(1e6, dtype=torch.float64), 10.0)
    solution = log_evidence, 1e6 + 10 * draws[:, 0]
    noise = GaussianNoise(0.1)
    return create_scalar_case(
        prior, predict_constant, noise, rng.random(20), 1e6 + deviations, solution
    )


def create_julian_dates(rng):
    epoch = 2_460_000.0
    days = rng.uniform(0, 60, 20)
    values = rng.normal(np.sin(2 * np.pi * days), 0.1)

    def compute_log_density(shifts):
        predictions = np.sin(2 * np.pi * (days + shifts[:, None]))
        return stats.norm.logpdf(values, predictions, 0.1).sum(1) - math.log(0.8)

    def forward(theta, design):
        return (2 * math.pi * (design[..., 0] - epoch + theta)).sin()

    solution = integrate_density(compute_log_density, -0.4, 0.4, rng)
    prior = dist.Uniform(-0.4, 0.4)
    return create_scalar_case(prior, forward, GaussianNoise(0.1), epoch + days, values, solution)


CASES = {
    "slope at bound, sd 1e-3": lambda rng: create_slope_at_bound(rng, 1e-3),
    "slope at bound, sd 1e-4": lambda rng: create_slope_at_bound(rng, 1e-4),
    "data at 6 prior sd": lambda rng: create_prior_conflict(rng, 6.0),
    "data at 15 prior sd": lambda rng: create_prior_conflict(rng, 15.0),
    "40 parameters": create_cosine_series,
    "thin ridge in a box": create_sum_in_box,
    "aliased sinusoid": lambda rng: create_sinusoid_problem(rng, 3, 0.3, row_count=7),
    "circular prior": create_circular_prior,
    "mass beside a bound": create_mass_beside_bound,
    "one-sided noise": create_one_sided_noise,
    "parameter offset": create_parameter_offset,
    "Julian dates": create_julian_dates,
}


def assert_solved(problem, result):
    samples = result.samples.double().numpy()
    sd = problem.draws.std(0)
    assert np.abs((samples.mean(0) - problem.draws.mean(0)) / sd).max() < 0.15
    assert np.abs(np.log(samples.std(0) / sd)).max() < 0.2
    error = abs(result.log_evidence - problem.log_evidence)
    assert error < min(0.15, 4 * result.log_evidence_se + 0.01)


@pytest.mark.parametrize("name", CASES)
def test_reference_matches_known_posterior(name):
    problem = CASES[name](np.random.default_rng(0))
    assert_solved(problem, sample_reference(problem.task, problem.x_o, 2000, seed=0))


@pytest.mark.analysis
@pytest.mark.parametrize("name", CASES)
def test_refine_from_untrained_network_matches_known_posterior(name):
    problem = CASES[name](np.random.default_rng(1))
    assert_solved(
        problem, refine(train_posterior(problem.task, 100, 2), problem.task, problem.x_o, seed=1)
    )


@pytest.mark.parametrize("seed", [2, 3, 8, 11, 12, 16, 18, 20, 1094])
def test_generated_problem_is_solved(seed):
    problem = generate_problem(seed)
    result = sample_reference(problem.task, problem.x_o, 2000, seed=seed)
    assert problem.is_solved_by(result)
    assert abs(result.log_evidence - problem.log_evidence) < 4 * result.log_evidence_se


def test_generator_rejects_shifted_draws():
    problem = generate_problem(19)
    draws = torch.from_numpy(problem.draws[:2000])
    assert problem.compute_ks_distance(draws) < 0.04
    assert problem.compute_ks_distance(draws + 0.25 * draws.std(0)) > 0.06


def solve_predator_prey(theta, design):
    """Lotka-Volterra by Runge-Kutta on the log populations, at whole years."""
    parameters = theta.double().numpy().T
    growth = parameters[[0, 2]] * [[1], [-1]]
    coupling = parameters[[1, 3]] * [[-1], [1]]
    state = np.log(parameters[4:6])
    states = [state]
    step = 0.5

    def compute_slope(state):
        return growth + coupling * np.exp(state[::-1].clip(max=20))

    for _ in range(2 * int(design.max())):
        first = compute_slope(state)
        second = compute_slope(state + step / 2 * first)
        third = compute_slope(state + step / 2 * second)
        state = state + step / 6 * (
            first + 2 * (second + third) + compute_slope(state + step * third)
        )
        states.append(state)
    populations = torch.from_numpy(np.stack(states[::2])).permute(2, 0, 1).clamp(-30, 30).exp()
    return populations.take_along_dim(design.long(), 1)


class PositiveNormal(dist.Distribution):
    arg_constraints = {}
    support = dist.constraints.positive

    def __init__(self, loc, scale):
        self.normal = dist.Normal(loc, scale)
        self.excluded_mass = float(self.normal.cdf(torch.tensor(0.0)))
        super().__init__(validate_args=False)

    def sample(self, sample_shape=()):
        return self.normal.icdf(torch.empty(sample_shape).uniform_(self.excluded_mass, 1))

    def log_prob(self, value):
        return self.normal.log_prob(value) - math.log(1 - self.excluded_mass)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.analysis
def test_lynx_and_hare_match_posteriordb(find_real_data, seed):
    table = pd.read_csv(find_real_data("lynx_hare.csv"))
    table["year"] -= 1900
    rates = [PositiveNormal(1.0, 0.5), PositiveNormal(0.05, 0.05)] * 2
    task = Task(
        [*rates, dist.LogNormal(torch.tensor([math.log(10)] * 2 + [-1.0] * 2), 1.0)],
        solve_predator_prey,
        np.arange(21.0),
        LogNormalNoise(lambda theta: theta[:, 6:]),
        num_rows=21,
        design_names=["year"],
        measured_names=["hare", "lynx"],
    )
    mean = torch.tensor([0.547, 0.02775, 0.800, 0.02409, 34.04, 5.936, 0.248, 0.251])
    sd = torch.tensor([0.063, 0.00415, 0.089, 0.00353, 2.92, 0.531, 0.043, 0.044])
    samples = sample_reference(task, table, 4000, seed=seed).samples
    assert ((samples.mean(0) - mean) / sd).abs().max() < 0.1
    assert (samples.std(0) / sd - 1).abs().max() < 0.1


def test_plain_function_gets_unrounded_dates():
    problem = create_julian_dates(np.random.default_rng(2))
    posterior = train_posterior(problem.task, 100, 2)
    assert_solved(problem, refine(posterior, problem.task.log_likelihood, problem.x_o, seed=0))
