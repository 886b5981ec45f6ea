"""Truncated proposals, which concentrate an expensive simulator's calls near one observation."""

import torch
from sbi.utils import RestrictedPrior
from torch import Tensor

from ..numerics.aliases import SetLike
from ..numerics.threads import use_worker_threads
from .set_posterior import SetPosterior

_MAX_QUANTILE = 0.01
_MIN_ACCEPTANCE_RATE = 1e-4
_POSTERIOR_DRAW_COUNT = 20_000
_PRIOR_DRAW_COUNT = 200_000
_RADIUS_FACTOR = 1.15


class _EllipsoidFilter:
    """A test of whether θ lies in an ellipsoid, in z, that is fitted to the posterior of `x_o`.

    Attributes:
        x_o: The observation, which the trainer reads through `get_restriction`.
    """

    def __init__(self, posterior: SetPosterior, x_o: SetLike, quantile: float) -> None:
        self.x_o = posterior.schema.parse_observation(x_o)
        self._normalizer = posterior.normalizer
        theta = posterior.sample(
            (_POSTERIOR_DRAW_COUNT,), self.x_o, show_progress_bars=False, seed=0
        )
        z = self._to_normal(theta)
        self._center = z.mean(0)
        self._precision_root = torch.linalg.cholesky(torch.atleast_2d(z.T.cov()).inverse())
        self._radius = _RADIUS_FACTOR * self._compute_distance(z).quantile(1 - quantile)

    def __call__(self, theta: Tensor) -> Tensor:
        return (self._compute_distance(self._to_normal(theta)) <= self._radius).to(theta.device)

    def _to_normal(self, theta: Tensor) -> Tensor:
        z = self._normalizer.to_normal(theta).double().cpu()
        return self._normalizer.select_free_coordinates(z)

    def _compute_distance(self, z: Tensor) -> Tensor:
        """Compute the Mahalanobis distance from the center."""
        return ((z - self._center) @ self._precision_root).norm(dim=-1)


@use_worker_threads()
def truncate_prior(
    posterior: SetPosterior, x_o: SetLike, quantile: float = 1e-4
) -> RestrictedPrior:
    """Truncate the prior to an ellipsoid around the posterior of one set, as a training proposal.

    The ellipsoid is 15% wider than the one that contains all but `quantile` of the posterior. The
    proposal is proportional to the prior inside it, so training needs no correction. Unlike sbi's
    density threshold, it needs no ODE solve for a rejected draw, and does not exclude small
    regions where the network underestimates the density.

    Args:
        posterior: A posterior from `FMPE_Transformer.build_posterior`.
        x_o: The observed set, (N, F).
        quantile: The posterior mass outside the ellipsoid before it is widened, from 0 to 0.01.

    Returns:
        A proposal for `FMPE_Transformer.simulate` or `append_simulations`. A network that is
            trained on it is valid only for `x_o`.

    Raises:
        ValueError: If `quantile` is out of range, if the network is not valid for `x_o`, or if the
            ellipsoid contains less than 1e-4 of the prior's mass.

    Examples:
        >>> from sbi_cfmtr import truncate_prior
        >>> proposal = truncate_prior(posterior, x_o)
        >>> type(proposal).__name__
        'RestrictedPrior'
    """
    if not 0 <= quantile <= _MAX_QUANTILE:
        raise ValueError(
            f"quantile must be from 0 to {_MAX_QUANTILE}, since larger values truncate the "
            f"posterior's tails; got {quantile}."
        )
    is_inside = _EllipsoidFilter(posterior, x_o, quantile)
    # sbi's rejection loop has no iteration limit, so a low acceptance rate would hang it.
    prior_draws = posterior.prior.sample(torch.Size([_PRIOR_DRAW_COUNT]))
    acceptance_rate = float(is_inside(prior_draws).double().mean())
    if acceptance_rate < _MIN_ACCEPTANCE_RATE:
        raise ValueError(
            f"The truncation region contains {acceptance_rate:.2g} of the prior's mass, but "
            f"rejection sampling needs at least {_MIN_ACCEPTANCE_RATE:g}. Narrow the prior, or use "
            "`refine`."
        )
    return RestrictedPrior(posterior.prior, is_inside)
