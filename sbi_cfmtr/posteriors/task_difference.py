"""The differences between a task and the one that a network was trained on."""

from typing import NamedTuple, Self

from ..flow.estimator import SetFlowEstimator
from ..priors import PriorRelation, compare_priors
from ..problem.inverse_problem import InverseProblem


class TaskDifference(NamedTuple):
    """The result of `SetPosterior.compare_task`. The default is no difference.

    Attributes:
        prior_relation: The relation of the task's prior to that of training.
        has_other_noise: Whether the task's noise is known to differ from that of training.
    """

    prior_relation: PriorRelation = PriorRelation.SAME
    has_other_noise: bool = False

    @classmethod
    def from_estimator(cls, estimator: SetFlowEstimator, task: InverseProblem) -> Self:
        """Compare `task`, whose names must be those of `estimator`, with its training."""
        fingerprint = estimator.metadata.noise_fingerprint
        has_other_noise = (
            fingerprint is not None
            and task.has_likelihood
            and (
                task.schema.limits != estimator.schema.limits or not fingerprint.matches_task(task)
            )
        )
        return cls(compare_priors(estimator.normalizer, task.normalizer), has_other_noise)

    @property
    def has_other_prior(self) -> bool:
        """Whether the task's prior differs from that of training."""
        return self.prior_relation is not PriorRelation.SAME

    @property
    def allows_surrogate(self) -> bool:
        """Whether the task's prior lies within the range on which a surrogate was trained."""
        return self.prior_relation is not PriorRelation.UNCOVERED

    @property
    def description(self) -> str | None:
        """A sentence that names what differs, or None if nothing does."""
        if self.has_other_prior and self.has_other_noise:
            return "The task's prior and noise differ from those that the network was trained with."
        if self.has_other_prior or self.has_other_noise:
            subject = "prior" if self.has_other_prior else "noise"
            return f"The task's {subject} differs from the one that the network was trained with."
        return None
