"""The mixture of the proposals of several rounds, and the importance weights of its draws.

Pooled simulations are draws from the mixture p̃ of their proposals, and have the weights w = p / p̃
toward the prior p (the balance heuristic). The normalizing constants of the proposals are unknown
in general, so they are estimated from reference draws by reverse logistic regression.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ..numerics.random import RandomStream, derive_seed
from ..priors import Normalizer
from .proposals import REFERENCE_DRAW_COUNT, ProposalDensity

_GRADIENT_TOLERANCE = 1e-7


class ProposalMixture:
    """A mixture of the prior and other proposals.

    Args:
        normalizer: Holds the prior.
        prior_count: The number of simulations that were drawn from the prior.
        draw_counts: The number that was drawn from each other proposal. A proposal with a count of
            0 only contributes its reference draws.

    Attributes:
        draw_count: The total number of simulations.
        reference_draws: Those of the prior and then of each proposal, (M, D), on the CPU.
        reference_log_masses: The prior mass that each of `reference_draws` represents, (M,).
        reference_log_weights: log w at `reference_draws`, (M,); +inf where p̃ is 0.
    """

    def __init__(
        self, normalizer: Normalizer, prior_count: int, draw_counts: Mapping[ProposalDensity, int]
    ) -> None:
        self._proposals = list(draw_counts)
        counts = torch.tensor([prior_count, *draw_counts.values()], dtype=torch.float64)
        self.draw_count = int(counts.sum())
        stream = RandomStream(derive_seed(*b"prior"))
        draws = [normalizer.sample_theta(REFERENCE_DRAW_COUNT, stream)]
        draws += [proposal.reference_draws for proposal in self._proposals]
        self.reference_draws = torch.cat([theta.double().cpu() for theta in draws])
        log_ratios = self._compute_log_ratios(self.reference_draws)
        log_normalizers = estimate_log_normalizers(log_ratios)[:, None]
        self._log_coefficients = (counts / counts.sum()).log()[:, None] - log_normalizers
        self.reference_log_masses = (-(log_ratios - log_normalizers).logsumexp(0)).log_softmax(0)
        self.reference_log_weights = -(log_ratios + self._log_coefficients).logsumexp(0)

    def compute_log_weights(self, theta: Tensor) -> Tensor:
        """Return log w, in float64 on the CPU: (B, D) -> (B,)."""
        return -(self._compute_log_ratios(theta) + self._log_coefficients).logsumexp(0)

    def get_weight_quantile(self, proposal: ProposalDensity | None, level: float) -> float:
        """Return a quantile of log w over the reference draws of `proposal`, or of the prior."""
        index = 0 if proposal is None else 1 + self._proposals.index(proposal)
        log_weights = self.reference_log_weights.view(-1, REFERENCE_DRAW_COUNT)[index]
        return float(log_weights.quantile(level, interpolation="higher"))

    def count_equivalent_draws(self, log_limit: float) -> float:
        """Return the number of prior draws that match the simulations where log w ≤ `log_limit`.

        That many draws from the prior, truncated to this region, are nowhere in it denser than the
        simulations.
        """
        is_inside = self.reference_log_weights <= log_limit
        log_mass = float(self.reference_log_masses[is_inside].logsumexp(0))
        return self.draw_count * math.exp(log_mass - log_limit)

    def _compute_log_ratios(self, theta: Tensor) -> Tensor:
        """Return the unnormalized log ratio of each component to the prior, (K, B)."""
        ratios = [proposal.compute_log_ratio(theta) for proposal in self._proposals]
        return torch.stack([torch.zeros(len(theta), dtype=torch.float64), *ratios])


def estimate_log_normalizers(log_densities: Tensor) -> Tensor:
    """Estimate the log normalizing constants of K densities, relative to that of the first, (K,).

    They maximize the likelihood of which density each draw came from, a convex problem.

    Args:
        log_densities: Each unnormalized density at M draws from each in turn, (K, K M).
    """
    component_count = len(log_densities)
    own_densities = log_densities.view(component_count, component_count, -1).diagonal()
    initial = own_densities.median(0).values

    def compute_loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        logits = log_densities - (initial + torch.from_numpy(offsets))[:, None]
        loss = float(logits.logsumexp(0).mean()) + offsets.mean()
        return loss, (1 / component_count - logits.softmax(0).mean(1)).numpy()

    start = np.zeros(component_count)
    result = minimize(compute_loss, start, jac=True, options={"gtol": _GRADIENT_TOLERANCE})
    log_normalizers = initial + torch.from_numpy(result.x)
    return log_normalizers - log_normalizers[0]
