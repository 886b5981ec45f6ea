"""A common interface to the distributions from which the θ of a round may be drawn."""

import math
import warnings
from functools import cached_property
from typing import Any

import torch
from sbi.utils import RestrictedPrior
from torch import Tensor

from ..numerics.aliases import SetLike
from ..numerics.random import derive_seed, seed_globals
from ..priors import Normalizer, compute_fingerprint, matches_fingerprint, parse_prior
from ..sbi_compat.posteriors import NeuralPosterior
from ..sbi_compat.priors import get_restriction

REFERENCE_DRAW_COUNT = 2000
#: A proposal needs about the reciprocal of this as its mass in the prior's support.
_MAX_REJECTION_ROUNDS = 100


class ProposalDensity:
    """A proposal, restricted to the prior's support. Its density may be unnormalized.

    Args:
        proposal: A torch distribution, a `RestrictedPrior`, or a posterior with a default x.
        normalizer: Holds the prior.
        seed_key: Distinguishes the random numbers of `reference_draws` from those of other rounds.

    Attributes:
        x_o: The observation that `proposal` stores, if any.
        is_truncated_prior: Whether `proposal` is proportional to the prior where it is positive.

    Raises:
        TypeError: If `proposal` has no density.
        ValueError: If `proposal` is a posterior without a default x.
    """

    def __init__(self, proposal: Any, normalizer: Normalizer, seed_key: int) -> None:
        self._normalizer = normalizer
        self._seed = derive_seed(*b"proposal", seed_key)
        self._sample_arguments: dict[str, Any] = {}
        self._density_arguments: dict[str, Any] = {}
        self.x_o: SetLike | None = None
        self.is_truncated_prior = False
        if isinstance(proposal, RestrictedPrior):
            base, self.x_o = get_restriction(proposal)
            fingerprint = compute_fingerprint(normalizer.prior)
            self.is_truncated_prior = matches_fingerprint(base, fingerprint)
            self._sample_arguments = {"print_rejected_frac": False}
            self._density_arguments = {"norm_restricted_prior": False}
        elif isinstance(proposal, NeuralPosterior) and hasattr(proposal, "log_prob"):
            if proposal.default_x is None:
                raise ValueError(
                    "`proposal` is a posterior without a default x, so its density is undefined. "
                    "Call `proposal.set_default_x(x_o)` first."
                )
            # The user may change the default x after this round.
            self.x_o = proposal.default_x
            self._sample_arguments = {"x": self.x_o, "show_progress_bars": False}
            self._density_arguments = {"x": self.x_o}
        else:
            try:
                proposal = parse_prior(proposal)
            except TypeError as error:
                raise TypeError(
                    "`proposal` must have `sample` and `log_prob`, as a torch distribution or a "
                    f"posterior with a default x does; got {type(proposal).__name__}."
                ) from error
        self._proposal = proposal

    @cached_property
    def reference_draws(self) -> Tensor:
        """Draws from a fixed seed, (`REFERENCE_DRAW_COUNT`, D), which need no simulation."""
        with seed_globals(self._seed):
            return self.sample(REFERENCE_DRAW_COUNT)

    def sample(self, count: int) -> Tensor:
        """Draw `count` θ in the prior's support, with the global generators.

        Raises:
            ValueError: If the draws have another dimension, or nearly all are outside the support.
        """
        parameter_count = len(self._normalizer.low)
        accepted: list[Tensor] = []
        for _ in range(_MAX_REJECTION_ROUNDS):
            theta = self._proposal.sample(torch.Size([count]), **self._sample_arguments)
            theta = theta.detach().reshape(count, -1)
            if theta.shape[1] != parameter_count:
                raise ValueError(
                    f"`proposal` has {theta.shape[1]} parameters, but the prior has "
                    f"{parameter_count}."
                )
            accepted.append(theta[self._normalizer.is_in_support(theta)])
            if sum(map(len, accepted)) >= count:
                return torch.cat(accepted)[:count]
        raise ValueError(
            f"Less than 1/{_MAX_REJECTION_ROUNDS} of the mass of `proposal` is in the prior's "
            "support."
        )

    @torch.no_grad()
    def compute_log_ratio(self, theta: Tensor) -> Tensor:
        """Return log(proposal / prior) up to a constant, in float64 on the CPU: (B, D) -> (B,)."""
        points = theta.to(self.reference_draws)
        is_inside = self._flag_support(points)
        log_prob = torch.full((len(theta),), -math.inf, dtype=torch.float64)
        if is_inside.any():
            # sbi warns that the densities of its MCMC and rejection posteriors are unnormalized.
            with seed_globals(self._seed), warnings.catch_warnings(action="ignore"):
                values = self._proposal.log_prob(points[is_inside], **self._density_arguments)
            log_prob[is_inside.cpu()] = values.double().cpu().flatten()
        log_ratio = log_prob - self._normalizer.compute_theta_log_prior(theta).cpu()
        return log_ratio.nan_to_num(nan=-math.inf, neginf=-math.inf)

    def _flag_support(self, theta: Tensor) -> Tensor:
        """Flag the declared support, outside of which torch's `log_prob` may be finite."""
        try:
            return self._proposal.support.check(theta).reshape(len(theta), -1).all(1)
        except (AttributeError, NotImplementedError):
            return torch.ones(len(theta), dtype=torch.bool, device=theta.device)
