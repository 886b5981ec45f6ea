"""The length and the learning rate decay of a training loop, which follow its validation losses."""

import math
from typing import NamedTuple

from torch import Tensor

from .settings import compute_learning_rate_factor

#: The step of the first reference. An earlier plateau may precede the learning of a feature.
_MIN_REFERENCE_STEP = 400
#: A loop has converged if a doubling of its steps changes its loss by fewer nats per parameter.
_CONVERGENCE_TOLERANCE = 0.002
_STANDARD_ERROR_COUNT = 2
#: The length of a converged loop, as a multiple of the steps that it has taken.
_CONVERGED_LENGTH_FACTOR = 1.5
#: A loop overfits if its loss is higher than its best, which is at least this many validations old,
#: by `_OVERFITTING_TOLERANCE` nats per parameter plus a standard error of 1 nat for each set.
_MIN_OVERFITTING_VALIDATION_COUNT = 4
_OVERFITTING_TOLERANCE = 0.01
_EXTENSION_FACTOR = 4
_MAX_EXTENDED_STEP_COUNT = 6000
#: After this fraction of the steps, the learning rate is too low to repay an extension.
_MAX_EXTENSION_PROGRESS = 0.75
#: A posterior is far from Gaussian if the flow gains more nats per parameter over the head.
_MAX_GAUSSIAN_FLOW_GAIN = 0.25
#: The entropy of a standard normal distribution, which is the prior of z.
_PRIOR_ENTROPY = math.log(2 * math.pi * math.e) / 2
#: The contraction is the information gain per parameter, in nats, that this fraction of the sets
#: exceeds. It is about the logarithm of the prior's width over that of the narrowest posteriors.
_CONTRACTION_QUANTILE = 0.1
_NARROW_CONTRACTION = 4.0
_EXTENSION_CONTRACTION = 5.0


class Schedule(NamedTuple):
    """The mutable part of a loop's schedule.

    Attributes:
        end_step: The step at which the learning rate reaches zero.
        is_narrow: Whether the posteriors are narrow, which makes the rate's final decay cubic.
        decay_scale: The factor on the remaining fraction of the steps in that decay.
        reference_step: The step of `reference_losses`.
        reference_losses: The loss of each validation set, (B,); None before the first reference.
    """

    end_step: int
    is_narrow: bool = False
    decay_scale: float = 1.0
    reference_step: int = 0
    reference_losses: Tensor | None = None

    def compute_rate_factor(self, step: int) -> float:
        """Return the factor of the peak learning rate at `step`."""
        return compute_learning_rate_factor(
            step, self.end_step, 3 if self.is_narrow else 1, self.decay_scale
        )

    def move_end(self, step: int, end_step: int) -> "Schedule":
        """Return a schedule that continues from the rate at `step`, and ends at `end_step`."""
        ratio = (1 - step / self.end_step) / (1 - step / end_step)
        return self._replace(end_step=end_step, decay_scale=ratio * self.decay_scale)


class SchedulePolicy(NamedTuple):
    """The rules by which validation losses change a `Schedule`. The default changes nothing.

    Attributes:
        dim: The number of parameters.
        adapts_length: Whether `end_step` may change.
        is_posterior_loss: Whether the loss is -log q(z | x), with the Gaussian head's as its last
            column. Otherwise the loop can only become shorter.
        has_generated_sets: Whether every batch is new, so that further steps cannot overfit.
        loss_weight: The nats for a set that correspond to one unit of the loss.
        precedes_emulation: Whether a later loop on emulated sets takes the unused steps.
    """

    dim: int = 1
    adapts_length: bool = False
    is_posterior_loss: bool = False
    has_generated_sets: bool = False
    loss_weight: float = 1.0
    precedes_emulation: bool = False

    def should_end_loop(self, loss_increase: float, validation_count: int, set_count: int) -> bool:
        """Return whether a loop overfits, so that its steps are better spent on emulated sets.

        The mean loss of `set_count` sets has risen by `loss_increase` nats in the
        `validation_count` validations since its minimum.
        """
        return (
            self.precedes_emulation
            and validation_count >= _MIN_OVERFITTING_VALIDATION_COUNT
            and loss_increase > _OVERFITTING_TOLERANCE * self.dim + 1 / math.sqrt(set_count)
        )

    def update_schedule(
        self, schedule: Schedule, step: int, planned_step_count: int, losses: Tensor
    ) -> Schedule:
        """Return `schedule` after a validation with the `losses` of B sets at K scales, (B, K)."""
        losses = losses * (self.loss_weight / self.dim)
        best_losses = losses[:, losses.mean(0).argmin()].contiguous()
        if self.is_posterior_loss:
            contraction = _PRIOR_ENTROPY - float(best_losses.quantile(_CONTRACTION_QUANTILE))
            # The noise of the predicted mean is proportional to the learning rate, so a narrow
            # posterior needs many steps at a small fraction of the peak rate.
            if contraction > _NARROW_CONTRACTION:
                schedule = schedule._replace(is_narrow=True)
            flow_gain = float((losses[:, -1] - best_losses).mean())
            needs_extension = contraction > _EXTENSION_CONTRACTION or (
                self.has_generated_sets and flow_gain > _MAX_GAUSSIAN_FLOW_GAIN
            )
            can_extend = self.adapts_length and schedule.end_step == planned_step_count
            if (
                needs_extension
                and can_extend
                and step <= _MAX_EXTENSION_PROGRESS * planned_step_count
            ):
                end_step = min(_EXTENSION_FACTOR * planned_step_count, _MAX_EXTENDED_STEP_COUNT)
                schedule = schedule.move_end(step, max(end_step, planned_step_count))
        return (
            _shorten_if_converged(schedule, step, best_losses) if self.adapts_length else schedule
        )


def _shorten_if_converged(schedule: Schedule, step: int, losses: Tensor) -> Schedule:
    """Compare the (B,) `losses` per parameter with the reference, whenever `step` has doubled.

    A loss that decreases as a power of the step number has a remaining gain of about the gain of
    the last doubling. That gain is measured on paired sets, and a multiple of its standard error is
    added, so that neither noise nor a network that still changes counts as convergence.
    """
    if step < max(_MIN_REFERENCE_STEP, 2 * schedule.reference_step):
        return schedule
    end_step = math.ceil(_CONVERGED_LENGTH_FACTOR * step)
    if end_step < schedule.end_step and schedule.reference_losses is not None and len(losses) > 1:
        gains = schedule.reference_losses.to(losses) - losses
        standard_error = gains.std() / math.sqrt(len(gains))
        if gains.mean().abs() + _STANDARD_ERROR_COUNT * standard_error < _CONVERGENCE_TOLERANCE:
            schedule = schedule.move_end(step, end_step)
    return schedule._replace(reference_step=step, reference_losses=losses)
