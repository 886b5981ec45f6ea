"""Replicated populations of particles: resampling, Markov moves and their diagnostics."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..numerics.statistics import compute_effective_size
from .hamiltonian import GradientSchedule
from .kernels import Kernel
from .target import Target

_MOVES_PER_FIT = 12
#: A change of a feature's mean by this many standard errors is a drift toward equilibrium.
_DRIFT_THRESHOLD = 5.0


@dataclass
class Particles:
    """R replicates of N equally weighted particles for prior × likelihood^β.

    Attributes:
        target: The prior and the likelihood.
        z: The positions, (R, N, D).
        log_prior: The log prior at each, (R, N).
        log_likelihood: The log likelihood at each, (R, N).
        beta: The inverse temperature.
        excess_variance: The relative amount by which the variance of a mean exceeds that of as
            many independent draws. Resampling increases it, and moves decrease it.
    """

    target: Target
    z: Tensor
    log_prior: Tensor
    log_likelihood: Tensor
    beta: float = 1.0
    excess_variance: float = 0.0

    @property
    def log_density(self) -> Tensor:
        """The unnormalized log density at `beta`, (R, N)."""
        return self.log_prior + self.beta * self.log_likelihood

    def resample(self, log_weights: Tensor, count: int) -> "Particles":
        """Return `count` particles for each replicate, by systematic resampling in a random
        order. Copies are adjacent, so that the two halves of a replicate share no parent."""
        generator = self.target.stream.generator
        order = torch.rand_like(log_weights, generator=generator).argsort(1)
        cumulative = log_weights.gather(1, order).softmax(1).cumsum(1)
        offsets = torch.rand_like(cumulative[:, :1], generator=generator)
        quantiles = (torch.arange(1, count + 1) - offsets) / count
        parents = order.gather(1, torch.searchsorted(cumulative / cumulative[:, -1:], quantiles))
        effective_size = compute_effective_size(log_weights) / (1 + self.excess_variance)
        return replace(
            self,
            z=self.z.take_along_dim(parents[..., None], 1),
            log_prior=self.log_prior.gather(1, parents),
            log_likelihood=self.log_likelihood.gather(1, parents),
            excess_variance=min(count / effective_size, count),
        )

    def inflate_variance(self, min_excess_variance: float) -> None:
        """Set `excess_variance` to at least `min_excess_variance`, to prolong `decorrelate`."""
        self.excess_variance = max(self.excess_variance, min_excess_variance)

    def cap_variance(self, max_excess_variance: float) -> None:
        """Set `excess_variance` to at most `max_excess_variance`."""
        self.excess_variance = min(self.excess_variance, max_excess_variance)

    def interleave(self) -> "Particles":
        """Return one replicate, whose particle i comes from replicate i mod R."""
        return replace(
            self,
            z=self.z.transpose(0, 1).flatten(0, 1)[None],
            log_prior=self.log_prior.T.flatten()[None],
            log_likelihood=self.log_likelihood.T.flatten()[None],
        )

    def select_replicate(self, index: int) -> "Particles":
        """Return the replicate at `index`."""
        return replace(
            self,
            z=self.z[index, None],
            log_prior=self.log_prior[index, None],
            log_likelihood=self.log_likelihood[index, None],
        )

    def move(self, kernel: Kernel, scale: float = 1.0, mask: Tensor | None = None) -> Tensor:
        """Take one Metropolis-Hastings step with all particles, or those in an (R, N) `mask`,
        and return the acceptance mask, (R, N)."""
        z, log_ratio = kernel.propose(self.z, scale)
        log_prior, log_likelihood = self.target.evaluate(z, self.log_prior, mask)
        log_ratio = log_ratio + log_prior + self.beta * log_likelihood - self.log_density
        uniform = torch.rand_like(log_ratio, generator=self.target.stream.generator)
        accepted = uniform.log() < log_ratio
        self.z = z.where(accepted[..., None], self.z)
        self.log_prior = log_prior.where(accepted, self.log_prior)
        self.log_likelihood = log_likelihood.where(accepted, self.log_likelihood)
        return accepted

    def decorrelate(self, kernel: Kernel, max_excess_variance: float, max_moves: int) -> int:
        """Take up to `max_moves` steps, and return their number.

        It stops once `excess_variance` is at most `max_excess_variance` and the means of the
        features no longer drift. If that is slow, `GradientSchedule` may add Hamiltonian moves.
        """
        initial = self.compute_features()
        initial_scores = compute_z_scores(initial)
        initial_excess = self.excess_variance
        schedule = GradientSchedule(self.target, self.beta)
        for move_count in range(1, max_moves + 1):
            if move_count % _MOVES_PER_FIT == 5 or move_count == 1:
                kernel.fit(self.z)
            kernel.adapt(self.move(kernel))
            if hamiltonian := schedule.prepare_kernel(self.z):
                hamiltonian.adapt(self.move(hamiltonian))
            previous_excess = self.excess_variance
            features = self.compute_features()
            correlation = (initial_scores * compute_z_scores(features)).mean((0, 1))
            self.excess_variance = initial_excess * float(correlation.square().max())
            schedule.record_move(previous_excess, self.excess_variance)
            if self.excess_variance > max_excess_variance or move_count < 2:
                continue
            if not has_drifted(initial, features, initial_excess):
                break
            initial = features
            initial_scores = compute_z_scores(initial)
            initial_excess = max(initial_excess, 1.0)
            self.excess_variance = initial_excess
        return move_count

    def compute_features(self) -> Tensor:
        """Return the quantities whose mixing is monitored, (R, N, rank + 1): the coordinates in
        the basis, and the log likelihood, with its lower tail compressed."""
        deficit = self.log_likelihood.max() - self.log_likelihood
        return torch.cat([self.target.projection.project(self.z), deficit.sqrt()[..., None]], 2)


def compute_z_scores(features: Tensor) -> Tensor:
    """Return (R, N, F) features with mean 0 and variance 1 in each replicate, and with outliers
    clipped, so that a few particles in a long tail do not dominate a correlation."""
    return _standardize_features(_standardize_features(features).clamp_(-2, 2))


def _standardize_features(features: Tensor) -> Tensor:
    centered = features - features.mean(1, keepdim=True)
    return centered / centered.square().mean(1, keepdim=True).sqrt().clamp(min=1e-300)


def flag_duplicates(z: Tensor) -> Tensor:
    """Flag all but one copy of each point within a replicate: (R, N, D) -> (R, N)."""
    values, order = z[..., 0].sort()
    is_duplicate = torch.zeros_like(values, dtype=torch.bool)
    return is_duplicate.scatter_(1, order[:, 1:], values[:, 1:] == values[:, :-1])


def has_drifted(before: Tensor, after: Tensor, excess_variance: float) -> bool:
    """Return whether the mean of a feature has changed by more than Monte Carlo error."""
    return compute_drift(before, after) >= _DRIFT_THRESHOLD * math.sqrt(2 + excess_variance)


def compute_drift(before: Tensor, after: Tensor) -> float:
    """Return the largest change of a feature's mean, in standard errors of independent draws."""
    variance = (before.var(1) + after.var(1)).mean(0) / 2
    change = (after - before).mean((0, 1)).abs()
    return float((change / (variance / before.shape[:2].numel()).sqrt()).nan_to_num(0.0).max())
