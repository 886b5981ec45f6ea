"""Seeded random inverse problems with exact solutions from closed forms or quadrature.

The solutions use NumPy and SciPy only, and so share no code with the samplers.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, special, stats
from torch import distributions as dist

from sbi_cfmtr import GaussianNoise, Task

DRAW_COUNT = 20_000
MAX_KS_DISTANCE = 0.06
MAX_EVIDENCE_ERROR = 0.15


@dataclass
class KnownProblem:
    """A task and a set, with the exact log evidence and independent exact draws."""

    description: str
    task: Task
    x_o: torch.Tensor
    log_evidence: float
    draws: np.ndarray

    def compute_ks_distance(self, samples):
        """Return the largest Kolmogorov-Smirnov distance from the exact draws, over the
        parameters and the misfit, which reveals errors in narrow directions."""
        design, measured = self.x_o[:, :-1], self.x_o[:, -1:]
        statistics = []
        for theta in (samples.double(), torch.from_numpy(self.draws)):
            misfit = (self.task.forward(theta, design) - measured).square().sum((1, 2))
            statistics.append(torch.column_stack([theta, misfit]).numpy())
        return float(stats.ks_2samp(*statistics, method="asymp").statistic.max())

    def is_solved_by(self, result):
        return (
            abs(result.log_evidence - self.log_evidence) < MAX_EVIDENCE_ERROR
            and self.compute_ks_distance(result.samples) < MAX_KS_DISTANCE
        )


def create_problem(description, prior, predict_outputs, noise_sd, values, log_evidence, draws):
    """Return a problem whose design indexes the result of `predict_outputs`, (B, D) -> (B, N)."""
    indices = np.arange(len(values), dtype=float)
    task = Task(
        prior,
        lambda theta, design: predict_outputs(theta).gather(1, design[..., 0].long()),
        indices,
        GaussianNoise(noise_sd),
        num_rows=len(values),
        measured_names=["y"],
    )
    x_o = torch.from_numpy(np.c_[indices, values])
    return KnownProblem(description, task, x_o, float(log_evidence), draws)


def apply_matrix(theta, matrix):
    return theta @ torch.from_numpy(matrix.T).to(theta)


def integrate_density(compute_log_density, low, high, rng, coarse_count=20_001):
    """Return the log integral of a 1-D density and draws from it, by the trapezoidal rule on a
    grid that is refined geometrically around each local maximum."""
    grid = np.linspace(low, high, coarse_count)
    distances = np.geomspace(1e-11, 200 * (grid[1] - grid[0]), 2500)
    # The second pass finds modes that the first one's spacing merges.
    for _ in range(2):
        padded = np.r_[-np.inf, compute_log_density(grid), -np.inf]
        peaks = np.flatnonzero((padded[1:-1] >= padded[:-2]) & (padded[1:-1] > padded[2:]))
        grids = [grid]
        # Rounding produces runs of adjacent maxima at one mode.
        for index in peaks[np.diff(grid[peaks], prepend=-np.inf) > 1e-6]:
            peak = grid[index]
            shift = optimize.minimize_scalar(
                lambda shift, peak=peak: -compute_log_density(np.array([peak + shift]))[0],
                bounds=grid[[max(index - 1, 0), min(index + 1, len(grid) - 1)]] - peak,
                options={"xatol": 1e-12},
            ).x
            grids += [peak + shift - distances, peak + shift + distances]
        grid = np.unique(np.concatenate(grids).clip(low, high))
    values = compute_log_density(grid)
    density = np.exp(values - values.max())
    cumulative = np.r_[0, np.cumsum(np.diff(grid) * (density[1:] + density[:-1]) / 2)]
    draws = np.interp(rng.random(DRAW_COUNT), cumulative / cumulative[-1], grid)
    return values.max() + np.log(cumulative[-1]), draws


def solve_linear_gaussian(matrix, values, noise_sd, rng):
    """Return the log evidence and draws under a standard normal prior."""
    dim = matrix.shape[1]
    stacked = np.r_[matrix / noise_sd, np.eye(dim)]
    padded = np.r_[values / noise_sd, np.zeros(dim)]
    orthogonal, root = np.linalg.qr(stacked)
    mean = np.linalg.solve(root, orthogonal.T @ padded)
    log_evidence = -np.sum((stacked @ mean - padded) ** 2) / 2 - np.linalg.slogdet(root)[1]
    log_evidence -= len(values) * math.log(noise_sd * math.sqrt(2 * math.pi))
    return log_evidence, mean + np.linalg.solve(root, rng.normal(size=(dim, DRAW_COUNT))).T


def create_linear_problem(rng, dim, noise_sd):
    """A correlated posterior under normal or log-normal priors, with fewer or more rows than
    parameters, and sometimes with large offsets or data far in the prior's tail."""
    row_count = max(1, round(dim * rng.choice([0.5, 1, 2]))) + rng.integers(3)
    matrix = rng.normal(size=(row_count, dim)) * np.geomspace(1, 0.1, dim)
    conflict = rng.choice([0, 0, 5, 12])
    truth = rng.normal(size=dim) + conflict * (np.arange(dim) == 0)
    values = matrix @ truth + noise_sd * rng.normal(size=row_count)
    log_evidence, draws = solve_linear_gaussian(matrix, values, noise_sd, rng)
    variant = rng.choice(["normal", "log-normal", "parameter offset", "data offset"])
    location = 1e6 * (variant == "parameter offset")
    level = 1e6 * (variant == "data offset")
    if variant == "log-normal":
        prior = dist.LogNormal(torch.zeros(dim), 1.0)
    else:
        prior = dist.Normal(torch.full((dim,), location), 1.0)

    def predict_outputs(theta):
        return level + apply_matrix(
            theta.log() if variant == "log-normal" else theta - location, matrix
        )

    draws = np.exp(draws) if variant == "log-normal" else draws + location
    description = f"linear, {variant}, conflict {conflict}"
    return create_problem(
        description, prior, predict_outputs, noise_sd, values + level, log_evidence, draws
    )


#: Each prior in torch and in SciPy, and a value at its bound or far in its tail.
MARGINALS = [
    (dist.Uniform(-1.0, 2.0), stats.uniform(-1, 3), 2.0),
    (dist.Normal(0.5, 1.0), stats.norm(0.5, 1), 7.0),
    (dist.LogNormal(0.0, 0.5), stats.lognorm(0.5), 12.0),
    (dist.Gamma(2.0, 1.5), stats.gamma(2, scale=1 / 1.5), 15.0),
    (dist.Beta(2.0, 5.0), stats.beta(2, 5), 1.0),
    (dist.Exponential(1.0), stats.expon(), 0.0),
    (dist.HalfNormal(2.0), stats.halfnorm(scale=2), 0.0),
    (dist.StudentT(3.0), stats.t(3), 20.0),
    (dist.Cauchy(0.0, 0.5), stats.cauchy(0, 0.5), -25.0),
    (dist.Laplace(0.0, 1.0), stats.laplace(), -9.0),
]
#: Responses for torch or NumPy. All but the first give several modes.
RESPONSES = [
    lambda value, library: value,
    lambda value, library: abs(value - 0.4),
    lambda value, library: (value - 0.3) ** 2,
    lambda value, library: library.sin(3 * value) + 0.2 * value,
]


def solve_marginal(prior, response, measured, noise_sd, rng):
    """Return the log evidence and draws of one parameter with its own measurements."""

    def compute_log_density(points):
        predictions = response(points, np)[:, None]
        return prior.logpdf(points) + stats.norm.logpdf(measured, predictions, noise_sd).sum(1)

    low, high = np.clip(prior.support(), -200, 200)
    return integrate_density(compute_log_density, low + 1e-12, high - 1e-12, rng)


def create_separable_problem(rng, dim, noise_sd):
    """Independent parameters with priors of ten families, some at a bound or in a tail, and up
    to two with several modes."""
    multimodal_count = min(dim, rng.choice([0, 0, 1, 2]))
    extreme_count = min(dim - multimodal_count, rng.choice([0, 1, 3]))
    marginals = [MARGINALS[index] for index in rng.integers(len(MARGINALS), size=dim)]
    responses = [RESPONSES[rng.integers(1, 4) * (i < multimodal_count)] for i in range(dim)]
    values = []
    solutions = []
    for index, (_, prior, extreme) in enumerate(marginals):
        truth = extreme if index >= dim - extreme_count else prior.ppf(rng.uniform(0.02, 0.98))
        values.append(responses[index](truth, np) + noise_sd * rng.normal(size=2))
        solutions.append(solve_marginal(prior, responses[index], values[-1], noise_sd, rng))

    def predict_outputs(theta):
        columns = [responses[index](theta[:, index], torch) for index in range(multimodal_count)]
        return torch.column_stack([*columns, theta[:, multimodal_count:]]).repeat_interleave(2, 1)

    return create_problem(
        f"separable, {multimodal_count} multimodal, {extreme_count} extreme",
        [prior for prior, _, _ in marginals],
        predict_outputs,
        noise_sd,
        np.concatenate(values),
        sum(log_evidence for log_evidence, _ in solutions),
        np.column_stack([draws for _, draws in solutions]),
    )


def solve_linear_in_box(matrix, values, noise_sd, rng):
    """Return the log evidence and draws under a uniform prior on the unit box, by rejection."""
    dim = matrix.shape[1]
    estimate = np.linalg.lstsq(matrix, values)[0]
    root = np.linalg.qr(matrix / noise_sd).R
    accepted = []
    for _ in range(2000):
        points = estimate + np.linalg.solve(root, rng.normal(size=(dim, 100_000))).T
        accepted.append(points[((points > 0) & (points < 1)).all(1)])
        if sum(map(len, accepted)) >= 2 * DRAW_COUNT:
            break
    draws = np.concatenate(accepted)
    log_evidence = stats.norm.logpdf(values, matrix @ estimate, noise_sd).sum()
    log_evidence += dim / 2 * math.log(2 * math.pi) - np.linalg.slogdet(root)[1]
    log_evidence += math.log(len(draws) / (100_000 * len(accepted)))
    return log_evidence, draws[:DRAW_COUNT]


def create_box_problem(rng, dim, noise_sd):
    """A correlated posterior in the unit box, with up to three true values on its faces."""
    matrix = rng.normal(size=(2 * dim + 4, dim)) + rng.normal(size=(2 * dim + 4, 1))
    noise_sd = min(noise_sd, 0.3)
    truth = rng.uniform(0.2, 0.8, dim)
    truth[:3] = rng.integers(2, size=3)[:dim]
    values = matrix @ truth + noise_sd * rng.normal(size=len(matrix))
    prior = dist.Uniform(torch.zeros(dim), torch.ones(dim))
    solution = solve_linear_in_box(matrix, values, noise_sd, rng)
    return create_problem(
        "box", prior, lambda t: apply_matrix(t, matrix), noise_sd, values, *solution
    )


def create_rotated_problem(rng, dim, noise_sd):
    """Modes or a curved ridge along a random direction. In rotated coordinates u, the data are a
    response of u₀, then u₁ + u₀² / 2, then about half of the other coordinates."""
    dim = max(dim, 2)
    rotation = stats.ortho_group.rvs(dim, random_state=rng)
    is_ridge = noise_sd > 0.003 and rng.random() < 0.5
    response = (lambda value, library: 0 * value) if is_ridge else RESPONSES[rng.integers(1, 4)]
    row_count = 2 + (dim - 2) // 2

    def predict_rotated(u, library):
        first = u[:, :1]
        columns = [response(first, library), u[:, 1:2] + first**2 / 2, u[:, 2:row_count]]
        return library.hstack(columns)

    values = predict_rotated(rng.normal(size=(1, dim)), np)[0]
    values += noise_sd * rng.normal(size=row_count)
    marginal = stats.norm(0, math.hypot(1, noise_sd))

    def compute_log_density(first):
        log_likelihood = stats.norm.logpdf(values[0], response(first, np), noise_sd)
        return stats.norm.logpdf(first) + log_likelihood + marginal.logpdf(values[1] - first**2 / 2)

    log_evidence, first = integrate_density(compute_log_density, -10, 10, rng)
    u = rng.normal(size=(DRAW_COUNT, dim))
    u[:, 0] = first
    residuals = np.tile(values[1:], (DRAW_COUNT, 1))
    residuals[:, 0] -= first**2 / 2
    u[:, 1:row_count] *= noise_sd / marginal.std()
    u[:, 1:row_count] += residuals / marginal.var()
    return create_problem(
        "curved ridge" if is_ridge else "rotated modes",
        dist.Normal(torch.zeros(dim), 1.0),
        lambda theta: predict_rotated(apply_matrix(theta, rotation), torch),
        noise_sd,
        values,
        log_evidence + marginal.logpdf(values[2:]).sum(),
        u @ rotation,
    )


def create_sinusoid_problem(rng, dim, noise_sd, *, row_count=None):
    """An unknown frequency from a few irregular times, which gives many narrow modes. The noise
    sd is sometimes a parameter too, so that a wide mode explains the data as noise."""
    infers_noise = row_count is None and rng.random() < 0.4
    noise_sd = max(noise_sd, 0.05)
    times = rng.uniform(
        0, 300 if row_count else rng.choice([20, 100]), row_count or rng.integers(6, 20)
    ).round(2)
    values = 1.5 * np.sin(2 * np.pi * rng.uniform(0.1, 0.9) * times + rng.uniform(0, 6))
    values += noise_sd * rng.normal(size=len(times))
    # Midpoints of a log-uniform prior; the two amplitudes are integrated in closed form.
    sds = np.geomspace(1 / 32, 2, 121)[1::2] if infers_noise else np.array([noise_sd])

    def compute_log_joint(frequencies):
        phases = 2 * np.pi * frequencies[:, None] * times
        basis = np.stack([np.sin(phases), np.cos(phases)], 2)
        eigenvalues, vectors = np.linalg.eigh(basis.mT @ basis)
        projections = (values @ basis)[:, None] @ vectors
        totals = eigenvalues[:, None] + sds[:, None] ** 2
        misfit = (values @ values - (projections**2 / totals).sum(2)) / sds**2
        log_joint = -(misfit + np.log(totals).sum(2)) / 2 - (len(times) - 2) * np.log(sds)
        return log_joint - len(times) * math.log(2 * math.pi) / 2, vectors, projections, totals

    # The 1,000 cells of highest density are divided into 25 parts each.
    coarse = (np.arange(30_000) + 0.5) / 30_000
    coarse = coarse[compute_log_joint(coarse)[0].max(1).argsort()]
    fine = coarse[-1000:, None] + (np.arange(25) - 12) / 750_000
    frequencies = np.r_[coarse[:-1000], fine.ravel()]
    widths = np.r_[np.full(29_000, 1 / 30_000), np.full(25_000, 1 / 750_000)]
    log_joint, vectors, projections, totals = compute_log_joint(frequencies)
    log_joint += np.log(widths[:, None] / len(sds))
    cells = rng.choice(log_joint.size, DRAW_COUNT, p=special.softmax(log_joint.ravel()))
    rows, columns = np.unravel_index(cells, log_joint.shape)
    sd = sds[columns, None]
    if infers_noise:
        sd = sd * (sds[1] / sds[0]) ** rng.uniform(-0.5, 0.5, sd.shape)
    rotated = projections[rows, 0] / totals[rows, columns]
    rotated += sd * rng.normal(size=rotated.shape) / np.sqrt(totals[rows, columns])
    amplitudes = (vectors[rows] @ rotated[..., None])[..., 0]
    draws = np.column_stack([frequencies[rows], amplitudes, sd])[:, : 3 + infers_noise]
    log_uniform = dist.Uniform(math.log(1 / 32), math.log(2))
    priors = [dist.Uniform(0.0, 1.0), dist.Normal(torch.zeros(2), 1.0)]
    priors += [dist.TransformedDistribution(log_uniform, dist.ExpTransform())] * infers_noise

    def predict_outputs(theta):
        phase = apply_matrix(theta[:, :1], 2 * np.pi * times[:, None])
        return theta[:, 1:2] * phase.sin() + theta[:, 2:3] * phase.cos()

    return create_problem(
        "sinusoid" + ", unknown noise" * infers_noise,
        priors,
        predict_outputs,
        (lambda theta: theta[:, 3]) if infers_noise else noise_sd,
        values,
        special.logsumexp(log_joint),
        draws,
    )


FAMILIES = [
    create_linear_problem,
    create_separable_problem,
    create_rotated_problem,
    create_box_problem,
    create_separable_problem,
    create_linear_problem,
    create_sinusoid_problem,
]


def generate_problem(seed):
    """Return a problem with log-uniform dimension (1 to 60) and noise sd (1e-5 to 1)."""
    rng = np.random.default_rng(seed)
    dim = round(60 ** rng.random())
    noise_sd = 10 ** rng.uniform(-5, 0)
    return FAMILIES[seed % len(FAMILIES)](rng, dim, noise_sd)
