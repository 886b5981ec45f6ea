"""One small problem for each kind of noise, with its exact posterior from SciPy on a grid.

In each, a curve exp(level - 2 t) is measured at random times t. The problems have separate
parameters, so the posterior of a task with one column for each is the product of theirs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor
from torch.distributions import Laplace, LogNormal, Normal

from sbi_cfmtr import (
    BinomialNoise,
    CensoredNoise,
    GaussianNoise,
    LogNormalNoise,
    NegativeBinomialNoise,
    StudentTNoise,
    Task,
)

DESIGN_NAMES = ("t", "error", "trials", "limit")
LEVEL_PRIOR = (1.0, 0.7)
LOG_SIGMA_PRIOR = (-1.0, 0.5)


class Cells(NamedTuple):
    """The inputs of SciPy's likelihood, which broadcast to (levels, sigmas, rows)."""

    y: np.ndarray
    curve: np.ndarray
    sigma: np.ndarray
    error: np.ndarray
    trials: np.ndarray
    limit: np.ndarray


class NoiseProblem(NamedTuple):
    """A noise model, SciPy's log likelihood of its cells, and the map of the curve to its input."""

    noise: Any
    compute_log_likelihood: Callable[[Cells], np.ndarray]
    link: Callable[[Tensor], Tensor] = torch.clone
    has_sigma: bool = False


class GridPosterior(NamedTuple):
    """The means and sds of the parameters, and the log evidence."""

    mean: np.ndarray
    sd: np.ndarray
    log_evidence: float


def compute_censored(
    distribution: Any, y: np.ndarray, lower: Any = -np.inf, upper: Any = np.inf
) -> np.ndarray:
    """Compute the log likelihood of `y` under a frozen SciPy distribution with limits."""
    is_discrete = hasattr(distribution.dist, "pmf")
    log_density = distribution.logpmf(y) if is_discrete else distribution.logpdf(y)
    log_density = np.where(y >= upper, distribution.logsf(y - is_discrete), log_density)
    return np.where(y <= lower, distribution.logcdf(y), log_density)


PROBLEMS = {
    "error_column": NoiseProblem(
        GaussianNoise("error"), lambda cells: stats.norm(cells.curve, cells.error).logpdf(cells.y)
    ),
    "combined": NoiseProblem(
        GaussianNoise(sd="sigma", relative_sd=0.1),
        lambda cells: stats.norm(cells.curve, np.hypot(cells.sigma, 0.1 * cells.curve)).logpdf(
            cells.y
        ),
        has_sigma=True,
    ),
    "student_t": NoiseProblem(
        StudentTNoise(0.3, 3), lambda cells: stats.t(3, cells.curve, 0.3).logpdf(cells.y)
    ),
    "binomial": NoiseProblem(
        BinomialNoise("trials"),
        lambda cells: stats.binom(cells.trials, cells.curve / (1 + cells.curve)).logpmf(cells.y),
        link=lambda curve: curve / (1 + curve),
    ),
    "fixed_limits": NoiseProblem(
        CensoredNoise(GaussianNoise(0.3), lower=0.75, upper=2),
        lambda cells: compute_censored(stats.norm(cells.curve, 0.3), cells.y, 0.75, 2),
    ),
    "row_limit": NoiseProblem(
        CensoredNoise(LogNormalNoise(0.3), lower="limit"),
        lambda cells: compute_censored(stats.lognorm(0.3, scale=cells.curve), cells.y, cells.limit),
    ),
    "censored_count": NoiseProblem(
        CensoredNoise(NegativeBinomialNoise(5), lower=4, upper=20),
        lambda cells: compute_censored(stats.nbinom(5, 5 / (5 + 10 * cells.curve)), cells.y, 4, 20),
        link=lambda curve: 10 * curve,
    ),
    "censored_student_t": NoiseProblem(
        CensoredNoise(StudentTNoise("error", 4), upper=1.5),
        lambda cells: compute_censored(stats.t(4, cells.curve, cells.error), cells.y, upper=1.5),
    ),
    "function": NoiseProblem(
        lambda prediction, theta, design: Laplace(prediction, design[..., 1:2]),
        lambda cells: stats.laplace(cells.curve, cells.error).logpdf(cells.y),
    ),
}


def sample_design(set_count: int, row_count: int) -> Tensor:
    """Sample times, error bars from 0.1 to 1, 1 to 30 trials, and limits from 0.5 to 2."""
    t, error, trials, limit = torch.rand(4, set_count, row_count)
    return torch.stack([t, 0.1**error, (30 * trials).floor() + 1, 0.5 * 4**limit], -1)


def create_task(names: Sequence[str]) -> Task:
    """Create the task with one measured column and one level for each of the problems `names`."""
    problems = [PROBLEMS[name] for name in names]

    def predict(theta: Tensor, design: Tensor) -> Tensor:
        curves = (theta[:, None, : len(names)] - 2 * design[..., :1]).exp().unbind(-1)
        pairs = zip(problems, curves, strict=True)
        return torch.stack([problem.link(curve) for problem, curve in pairs], -1)

    sigma_count = sum(problem.has_sigma for problem in problems)
    return Task(
        [Normal(*LEVEL_PRIOR)] * len(names) + [LogNormal(*LOG_SIGMA_PRIOR)] * sigma_count,
        predict,
        sample_design,
        {name: PROBLEMS[name].noise for name in names} if len(names) > 1 else problems[0].noise,
        num_rows=(2, 10),
        parameter_names=[f"level_{name}" for name in names] + ["sigma"] * sigma_count,
        design_names=DESIGN_NAMES,
        measured_names=names,
    )


def integrate_posterior(task: Task, x_o: Tensor, name: str) -> GridPosterior:
    """Integrate the posterior of the problem `name`, given its column of `x_o`, (N, F)."""
    problem = PROBLEMS[name]
    column = x_o[:, task.schema.columns.index(name)]
    t, *design = x_o[~column.isnan(), : len(DESIGN_NAMES)].double().numpy().T
    level_z = np.linspace(-6, 6, 1201)[:, None]
    sigma_z = np.linspace(-6, 6, 61) if problem.has_sigma else np.zeros(1)
    level = LEVEL_PRIOR[0] + LEVEL_PRIOR[1] * level_z
    sigma = np.exp(LOG_SIGMA_PRIOR[0] + LOG_SIGMA_PRIOR[1] * sigma_z)
    y = column[~column.isnan()].double().numpy()
    cells = Cells(y, np.exp(level[..., None] - 2 * t), sigma[:, None], *design)
    log_prior = special.log_softmax(-(level_z**2 + sigma_z**2) / 2)
    log_joint = log_prior + problem.compute_log_likelihood(cells).sum(-1)
    weights = special.softmax(log_joint)
    parameters = [level, sigma] if problem.has_sigma else [level]
    mean = np.array([(weights * values).sum() for values in parameters])
    variance = np.array([(weights * values**2).sum() for values in parameters]) - mean**2
    return GridPosterior(mean, np.sqrt(variance), float(special.logsumexp(log_joint)))


def measure_errors(task: Task, x_o: Tensor, name: str, samples: Tensor) -> np.ndarray:
    """Return the largest errors of a mean and of an sd of the problem `name`, in exact sds."""
    exact = integrate_posterior(task, x_o, name)
    indices = [task.parameter_names.index(f"level_{name}"), -1][: len(exact.mean)]
    draws = samples[:, indices].double().numpy()
    errors = np.stack([draws.mean(0) - exact.mean, draws.std(0) - exact.sd]) / exact.sd
    return np.abs(errors).max(1)
