"""The calibration scores of one range of set sizes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .prior_conflict import compute_contraction

_SETS_PER_DECOMPOSITION = 64


@dataclass(frozen=True)
class SizeScores:
    """The calibration scores of B simulated sets with similar row counts.

    They are an element of `Calibration.groups`. All parameter values are in the coordinates
    where the prior is standard normal, or logits for a simplex. D excludes fixed parameters.

    Attributes:
        row_count_range: The minimum and maximum row count of the sets.
        theta: The true parameters, (B, D).
        mean: The posterior means, (B, D).
        variance: The posterior variances, (B, D).
        prior_variance: The prior's variances, (D,).
        quantiles: The rank of the true value among the posterior draws, scaled to (0, 1), of
            shape (B, D + 1). The last column ranks the Mahalanobis distance from the draws' mean.
        sbc_p: The smallest p-value of the D + 1 tests for uniform ranks, times D + 1, and at
            most 1.
        tarp: TARP's credibility levels and the coverage at each, (2, K).
        tarp_p: The p-value of the hypothesis that TARP's coverage equals its levels.

    Examples:
        >>> from sbi_cfmtr import check_calibration
        >>> (scores,) = check_calibration(posterior, task, 100, 100, seed=0).groups
        >>> len(scores.theta), scores.contraction.shape == scores.theta.shape[1:]
        (100, True)
        >>> scores.compute_coverage(1.0)
        1.0
    """

    row_count_range: tuple[int, int]
    theta: Tensor
    mean: Tensor
    variance: Tensor
    prior_variance: Tensor
    quantiles: Tensor
    sbc_p: float
    tarp: Tensor
    tarp_p: float

    @property
    def label(self) -> str:
        """The row counts as text, such as "4" or "4-6"."""
        return "-".join(map(str, sorted(set(self.row_count_range))))

    @property
    def contraction(self) -> Tensor:
        """The fraction of the prior's variance that the data remove on average, (D,)."""
        return compute_contraction(self.variance.mean(0), self.prior_variance)

    @property
    def recovery(self) -> Tensor:
        """The fraction of the true values' variance that the posterior mean explains, (D,)."""
        return 1 - (self.mean - self.theta).square().mean(0) / self.theta.var(0)

    def compute_coverage(self, level: float) -> float:
        """Compute how often a central posterior interval contains the true value.

        Args:
            level: The posterior probability of the interval, from 0 to 1.

        Returns:
            The fraction of intervals, over all sets and parameters. It is about `level` for a
            calibrated posterior.
        """
        return float(((self.quantiles[:, :-1] - 0.5).abs() <= level / 2).float().mean())


def compute_radius_ranks(z: Tensor, draws: Tensor) -> Tensor:
    """Rank the true `z`, (B, D), among its `draws`, (M, B, D), by Mahalanobis distance.

    The mean and covariance include the true value, so that the ranks of an exact posterior are
    uniform.
    """
    ranks = []
    for points in torch.cat([z[None], draws]).transpose(0, 1).split(_SETS_PER_DECOMPOSITION):
        centered = points.double() - points.double().mean(1, keepdim=True)
        leverage = torch.linalg.qr(centered).Q.square().sum(2)
        ranks.append((leverage[:, 1:] < leverage[:, :1]).sum(1))
    return torch.cat(ranks)
