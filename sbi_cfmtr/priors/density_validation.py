"""A Monte Carlo test that a prior's `log_prob` is the normalized density of its draws."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..numerics.statistics import compute_standard_log_prob
from .validation import InvalidPriorError, raise_for_columns

_CAUCHY_WEIGHT = 0.1
_MAX_STANDARD_ERRORS = 5.5
_ABSOLUTE_TOLERANCE = 2e-4
#: A column is a function of the others if they leave less than this fraction of its variance.
_MIN_RESIDUAL_VARIANCE = 1e-10
#: The intervals of each column whose mass is tested, as quantile levels.
_TESTED_INTERVALS = [(0, 0.05), (0, 0.25), (0, 0.5), (0.25, 0.75), (0.75, 1), (0.95, 1)]


class _Proposal:
    """A normal distribution fitted to points, mixed with a multivariate Cauchy for the tails."""

    def __init__(self, points: Tensor) -> None:
        self.loc = points.mean(0)
        covariance = torch.atleast_2d(points.T.cov())
        self.tril, failed_order = torch.linalg.cholesky_ex(covariance)
        is_dependent = (
            self.tril.diagonal().square() < _MIN_RESIDUAL_VARIANCE * covariance.diagonal()
        )
        if failed_order or is_dependent.any():
            raise InvalidPriorError("has no density, since other parameters determine its value.")

    def sample(self, count: int, stream: RandomStream) -> Tensor:
        generator = stream.get_generator(self.loc.device)
        noise = self.loc.new_empty(count, len(self.loc)).normal_(generator=generator)
        is_cauchy = torch.rand_like(noise[:, :1], generator=generator) < _CAUCHY_WEIGHT
        divisor = torch.randn_like(noise[:, :1], generator=generator).abs().where(is_cauchy, 1.0)
        return self.loc + (noise / divisor) @ self.tril.T

    def log_prob(self, points: Tensor) -> Tensor:
        whitened = torch.linalg.solve_triangular(self.tril, (points - self.loc).T, upper=False).T
        exponent = (len(self.loc) + 1) / 2
        log_cauchy = math.lgamma(exponent) - exponent * (
            math.log(math.pi) + whitened.square().sum(1).log1p()
        )
        log_mixture = torch.logaddexp(
            compute_standard_log_prob(whitened) + math.log(1 - _CAUCHY_WEIGHT),
            log_cauchy + math.log(_CAUCHY_WEIGHT),
        )
        return log_mixture - self.tril.diagonal().log().sum()


def validate_density(
    log_prior: Callable[[Tensor], Tensor], z: Tensor, stream: RandomStream
) -> None:
    """Raise `InvalidPriorError` unless `log_prior` is the density of the draws `z`, (M, D).

    For a proposal q and any function f, E_p[f q / (p + q)] = E_q[f p / (p + q)]. The left side is
    estimated from the prior's draws and the right from q's, for f = 1 and for indicators of
    intervals of each column. Both weights lie in [0, 1], so the standard errors are reliable.
    """
    fitting_draws, z = z.tensor_split([len(z) // 4])
    proposal = _Proposal(fitting_draws)
    log_density = log_prior(z)
    if log_density.isinf().double().mean() > _ABSOLUTE_TOLERANCE:
        raise InvalidPriorError("has a `log_prob` that is not finite at its own draws.")
    proposed = proposal.sample(len(z), stream)
    prior_weights = (proposal.log_prob(z) - log_density).sigmoid()[:, None]
    proposal_weights = (log_prior(proposed) - proposal.log_prob(proposed)).sigmoid()[:, None]
    if _flag_different_means(prior_weights, proposal_weights):
        ratio = float(proposal_weights.mean() / prior_weights.mean())
        raise InvalidPriorError(
            "has a `log_prob` that is not the normalized density of its draws: it is too "
            f"{'high' if ratio > 1 else 'low'} by about {abs(math.log(max(ratio, 1e-300))):.2g}. "
            "Include the normalizing constant, return -inf outside the support, and check `sample`."
        )
    edges = fitting_draws.quantile(z.new_tensor(_TESTED_INTERVALS).flatten(), dim=0)
    for low, high in edges.split(2):
        raise_for_columns(
            _flag_different_means(
                prior_weights * ((z > low) & (z <= high)),
                proposal_weights * ((proposed > low) & (proposed <= high)),
            ),
            "has a `log_prob` and a `sample` that describe different distributions.",
        )


def _flag_different_means(first: Tensor, second: Tensor) -> Tensor:
    """Flag the columns in which two (M, K) samples have significantly different means."""
    standard_error = ((first.var(0) + second.var(0)) / len(first)).sqrt()
    tolerance = _MAX_STANDARD_ERRORS * standard_error + _ABSOLUTE_TOLERANCE
    return (first.mean(0) - second.mean(0)).abs() > tolerance
