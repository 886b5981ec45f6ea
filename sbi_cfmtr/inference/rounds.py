"""The rounds of a trainer: their proposals, and the observation that they are focused on."""

from typing import NamedTuple

from torch import Tensor

from ..data.parsing import parse_theta
from ..data.schema import Schema
from ..data.sets import Sets
from ..flow.estimator import SetFlowEstimator
from ..numerics.aliases import ArrayLike, SetLike
from ..numerics.errors import emit_warning
from ..posteriors.set_posterior import SetPosterior
from ..priors import Normalizer, compute_fingerprint, matches_fingerprint
from ..training.dataset import TrainingDataset
from ..training.dataset_checks import check_proposal_draws
from .proposal_correction import ProposalCorrection
from .proposals import ProposalDensity

#: The seed key of a network's reference draws. Those of proposals are their round indices.
_POSTERIOR_SEED_KEY = 0


class Round(NamedTuple):
    """A round of simulations. Round 0 samples the prior, and has no `proposal`."""

    round_index: int
    proposal: ProposalDensity | None
    target_observation: Sets | None

    def screen_draws(
        self, theta: ArrayLike, sets: Sets, dataset: TrainingDataset, *, check_draws: bool
    ) -> tuple[ArrayLike, Sets]:
        """Drop the pairs whose weight is 0, as their θ is outside the prior's support.

        Raises:
            ValueError: If `check_draws` is set and `theta` does not follow the proposal.
        """
        if (proposal := self.proposal) is None:
            return theta, sets
        points: Tensor = parse_theta(theta, dataset.parameter_names, layout="batch").detach()
        is_inside = dataset.normalizer.is_in_support(points)
        if len(points) != len(sets) or not (is_inside.any() and points.isfinite().all()):
            return theta, sets  # The dataset raises the error.
        points = points[is_inside]
        if check_draws:
            check_proposal_draws(
                points,
                proposal.reference_draws,
                proposal.compute_log_ratio,
                dataset.normalizer,
                dataset.parameter_names,
            )
        return points, sets.select_sets(is_inside.to(sets.rows.device))


class Rounds:
    """The rounds that a trainer's simulations were added in.

    Attributes:
        target_observation: The only set for which the network will be valid, if there is one.
    """

    def __init__(self) -> None:
        self.target_observation: Sets | None = None
        self._proposals: dict[int, ProposalDensity] = {}
        self._allows_clipping = True

    @property
    def last_index(self) -> int:
        """The index of the latest round."""
        return len(self._proposals)

    def resolve_round(
        self, proposal: object, x_o: SetLike | None, normalizer: Normalizer, schema: Schema
    ) -> Round:
        """Validate `proposal`, and return the round of its draws without recording it.

        Raises:
            TypeError: If `proposal` has no density.
            ValueError: If its observation is required but unknown, or differs from earlier ones.
        """
        target = self.target_observation
        if proposal is None or matches_fingerprint(proposal, compute_fingerprint(normalizer.prior)):
            return Round(0, None, target)
        density = ProposalDensity(proposal, normalizer, self.last_index + 1)
        x_o = density.x_o if x_o is None else x_o
        if x_o is not None:
            observation = schema.parse_observation(x_o)
            if target is not None and not observation.is_equal_to(target.rows):
                raise ValueError(
                    "Earlier rounds were focused on another observation. Use a new trainer."
                )
            target = observation
        elif density.is_truncated_prior:
            raise ValueError(
                "A truncated proposal is valid for one observation. Pass it as `x_o=`."
            )
        return Round(self.last_index + 1, density, target)

    def record_round(self, new_round: Round) -> None:
        """Record a round whose simulations were added."""
        if new_round.proposal is not None:
            self._proposals[new_round.round_index] = new_round.proposal
        self.target_observation = new_round.target_observation
        self._allows_clipping = True

    def create_correction(
        self, dataset: TrainingDataset, first_round: int, estimator: SetFlowEstimator | None
    ) -> ProposalCorrection | None:
        """Return the weights of a training that follows `estimator`; None if it needs none."""
        if all(proposal.is_truncated_prior for proposal in self._proposals.values()):
            return None
        posterior = None
        if estimator is not None and self._allows_clipping:
            posterior = self._create_target_posterior(estimator)
        return ProposalCorrection(dataset, first_round, self._proposals, posterior)

    def confirm_coverage(
        self, correction: ProposalCorrection | None, estimator: SetFlowEstimator
    ) -> bool:
        """Warn and return False if the trained posterior extends to where weights were clipped.

        Further corrections then do not clip them, until simulations are added.
        """
        if correction is None or not correction.is_clipped:
            return True
        posterior = self._create_target_posterior(estimator)
        if posterior is None or not (fraction := correction.find_uncovered_fraction(posterior)):
            return True
        self._allows_clipping = False
        emit_warning(
            f"{fraction:.1%} of the new posterior lies outside the region that the proposals and "
            "the previous network cover, so it would be biased. It is discarded, and training is "
            "repeated for the entire prior."
        )
        return False

    def _create_target_posterior(self, estimator: SetFlowEstimator) -> ProposalDensity | None:
        """Return the posterior of `target_observation`; None if `estimator` is not valid for it."""
        posterior = SetPosterior(estimator.copy_with_metadata(estimator.metadata))
        target = self.target_observation
        if target is None or posterior.find_range_violation(target) is not None:
            return None
        posterior.set_default_x(target)
        return ProposalDensity(posterior, estimator.normalizer, _POSTERIOR_SEED_KEY)
