"""The proposals for the population's parameters."""

import torch
from torch import Tensor

from ..sampling.mixture import create_standard_mixture, fit_mixture
from .chains import Chains, Point
from .straightening import Straightening

#: The number of independent draws that one call of the model tests for each chain.
_CANDIDATE_COUNT = 3
#: Those are prepared for up to this many calls, within this many groups in total.
_MAX_PREPARED_CALLS = 16
_MAX_PREPARED_GROUPS = 1 << 16
_MAX_COMPONENTS = 4
_POINTS_PER_COMPONENT_DIMENSION = 40
_DIFFERENTIAL_FRACTION = 0.1


class PopulationProposal:
    """A Student-t mixture in the coordinates `straightening`, for `chains`.

    Args:
        chains: The chains.
        z: The points to which the mixture is fitted, (n, P). None covers the prior.
        straightening: The coordinates of the mixture.
    """

    def __init__(self, chains: Chains, z: Tensor | None, straightening: Straightening) -> None:
        self._chains = chains
        self._straightening = straightening
        self._candidates: list[tuple[Point, Tensor]] = []
        self._points = straightening.to_straight(chains.z if z is None else z)
        if z is None:
            self._mixture = create_standard_mixture(chains.hierarchy.dim)
        else:
            count = min(len(z) // (_POINTS_PER_COMPONENT_DIMENSION * z.shape[1]), _MAX_COMPONENTS)
            self._mixture = fit_mixture(self._points[None], count, chains.stream)

    def propose_independent(self) -> tuple[Point, Tensor]:
        """Return several proposals for each chain, and their log proposal ratios."""
        z = self._chains.z
        if not self._candidates:
            self._prepare_candidates(_CANDIDATE_COUNT * len(z))
        point, log_prob = self._candidates.pop()
        current = self._mixture.log_prob(self._straightening.to_straight(z)[None])[0]
        current -= self._straightening.compute_log_jacobian(z)
        return point, current.repeat(_CANDIDATE_COUNT) - log_prob

    def _prepare_candidates(self, size: int) -> None:
        count = _MAX_PREPARED_GROUPS // (size * self._chains.groups.values.shape[2])
        count = min(max(count, 1), _MAX_PREPARED_CALLS)
        y = self._mixture.sample(count * size, self._chains.stream)
        z, log_jacobian = self._straightening.from_straight(y[0])
        log_prob = self._mixture.log_prob(y)[0] - log_jacobian
        blocks = zip(
            *(field.split(size, -2) for field in self._chains.create_point(z)), strict=True
        )
        self._candidates = list(zip(map(Point._make, blocks), log_prob.split(size), strict=True))

    def propose_local(self, step_size: float) -> tuple[Point, Tensor, Tensor]:
        """Return a proposal for each chain, its log ratio, and whether it is a difference."""
        chains = self._chains
        y = self._straightening.to_straight(chains.z)
        step_sizes = step_size * chains.sample_step_factors().T
        proposed, log_prob = self._mixture.propose(y[None], step_sizes, chains.stream)
        log_ratio = (log_prob - self._mixture.log_prob(proposed))[0]
        levels = torch.rand(len(y), generator=chains.stream.generator)
        is_differential = levels < _DIFFERENTIAL_FRACTION
        steps = chains.sample_differences(self._points.T[..., None], len(y))[..., 0].T
        z, log_jacobian = self._straightening.from_straight(
            (y + steps).where(is_differential[:, None], proposed[0])
        )
        log_jacobian -= self._straightening.compute_log_jacobian(chains.z)
        log_ratio = log_ratio.masked_fill(is_differential, 0) + log_jacobian
        return chains.create_point(z), log_ratio, is_differential
