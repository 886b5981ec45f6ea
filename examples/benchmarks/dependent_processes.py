"""Stochastic processes whose rows depend on each other, with their exact posteriors on a grid.

Only NumPy and SciPy are used, so the references share no code with the package.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax


class ExactPosterior(NamedTuple):
    """The log density at the true θ, and the standard deviation of each parameter."""

    log_prob: float
    sd: np.ndarray


class Process(ABC):
    """A process with a uniform prior, observed at uniformly distributed designs."""

    #: The lower and the upper bound of each parameter.
    bounds: ClassVar[dict[str, tuple[float, float]]]
    #: The number of grid cells for each parameter. A cell is at most one conditional sd wide.
    grid_shape: ClassVar[tuple[int, ...]]
    #: The upper bound of each design column. The lower bound is 0.
    design_extent: ClassVar[tuple[float, ...]]

    @abstractmethod
    def simulate_values(
        self, theta: np.ndarray, design: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        """Return the (N,) measurements at a sorted (N, E) design."""

    @abstractmethod
    def compute_log_likelihood(self, axes: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """Return the log likelihood of sorted rows, up to a constant, on the product of `axes`."""

    def simulate_sets(self, row_counts: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return θ, (B, D), and sets that are sorted and padded with NaN, (B, N, E + 1)."""
        generator = np.random.default_rng(seed)
        low, high = np.transpose(list(self.bounds.values()))
        thetas = generator.uniform(low, high, (len(row_counts), len(low)))
        axis_count = len(self.design_extent)
        x = np.full((len(row_counts), row_counts.max(), axis_count + 1), np.nan)
        for theta, rows, row_count in zip(thetas, x, row_counts, strict=True):
            design = generator.uniform(0, self.design_extent, (row_count, axis_count))
            design = design[design[:, 0].argsort()]
            rows[:row_count, :-1] = design
            rows[:row_count, -1] = self.simulate_values(theta, design, generator)
        return thetas, x

    def compute_posterior(self, theta: np.ndarray, rows: np.ndarray) -> ExactPosterior:
        """Integrate the posterior of sorted `rows` by the midpoint rule."""
        low, high = np.transpose(list(self.bounds.values()))
        spacings = (high - low) / self.grid_shape
        axes = [
            start + spacing * (np.arange(count) + 0.5)
            for start, spacing, count in zip(low, spacings, self.grid_shape, strict=True)
        ]
        log_likelihood = self.compute_log_likelihood(axes, rows)
        log_normalizer = logsumexp(log_likelihood) + np.log(spacings).sum()
        points = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1)
        covariance = np.cov(points, aweights=softmax(log_likelihood).ravel(), ddof=0)
        true_log_likelihood = self.compute_log_likelihood(list(theta[:, None]), rows).item()
        return ExactPosterior(true_log_likelihood - log_normalizer, np.sqrt(covariance.diagonal()))


class GeometricBrownianMotion(Process):
    """A process y whose logarithm is a Brownian motion with drift, from y(0) = 1."""

    bounds = {"drift": (-0.5, 0.5), "volatility": (0.1, 1.0)}
    grid_shape = (64, 180)
    design_extent = (4.0,)

    def simulate_values(
        self, theta: np.ndarray, design: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        drift, volatility = theta
        gaps = np.diff(design[:, 0], prepend=0)
        return np.exp(generator.normal(drift * gaps, volatility * np.sqrt(gaps)).cumsum())

    def compute_log_likelihood(self, axes: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        drift, volatility = axes
        gaps = np.diff(rows[:, 0], prepend=0)
        increments = np.diff(np.log(rows[:, 1]), prepend=0)
        square_sums = ((increments - drift[:, None] * gaps) ** 2 / gaps).sum(1, keepdims=True)
        return -square_sums / (2 * volatility**2) - len(rows) * np.log(volatility)


class GaussianField(Process):
    """A centered Gaussian field in the unit square, with the covariance sd² exp(-distance / range).

    A third parameter, if there is one, is the log sd of additive measurement noise.
    """

    bounds = {"log_range": (np.log(0.05), 0.0), "log_sd": (np.log(0.5), np.log(2))}
    grid_shape = (40, 48)
    design_extent = (1.0, 1.0)

    def simulate_values(
        self, theta: np.ndarray, design: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        length, sd, *noise_sd = np.exp(theta)
        covariance = sd**2 * np.exp(-cdist(design, design) / length)
        covariance += sum(noise_sd) ** 2 * np.eye(len(design))
        return np.linalg.cholesky(covariance) @ generator.standard_normal(len(design))

    def compute_log_likelihood(self, axes: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        lengths, sds, *noise_sds = map(np.exp, axes)
        distances = cdist(rows[:, :-1], rows[:, :-1])
        eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-distances / lengths[:, None, None]))
        squares = (rows[:, -1] @ eigenvectors)[:, None] ** 2
        variances = eigenvalues[:, None] * sds[:, None] ** 2
        if noise_sds:
            squares = squares[:, :, None]
            variances = variances[:, :, None] + noise_sds[0][:, None] ** 2
        return -(squares / variances + np.log(variances)).sum(-1) / 2


class OrnsteinUhlenbeck(GaussianField):
    """A stationary Ornstein-Uhlenbeck process with measurement noise, which is not Markovian."""

    bounds = {
        "log_timescale": (np.log(0.2), np.log(5)),
        "log_sd": (np.log(0.5), np.log(2)),
        "log_noise_sd": (np.log(0.05), np.log(0.5)),
    }
    grid_shape = (28, 24, 28)
    design_extent = (10.0,)


PROCESSES: dict[str, Process] = {
    "gbm": GeometricBrownianMotion(),
    "ornstein_uhlenbeck": OrnsteinUhlenbeck(),
    "gaussian_field": GaussianField(),
}
