"""The training loop of one model: batch selection, weight averaging, validation, early stopping."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..networks.protocols import TrainableModel
from ..numerics.random import RandomStream, derive_seed
from ..numerics.threads import get_thread_count, run_jobs
from .batches import Batch, BatchSource
from .distributed import Ranks
from .graph_step import GraphStep
from .schedule import Schedule, SchedulePolicy
from .settings import (
    MIN_WEIGHT_DECAY,
    TrainingSettings,
    compute_weight_decay,
    count_equivalent_sets,
)
from .step import OptimizerState, TrainingStep, list_trainable_parameters

#: The time constant of the weight average, as a fraction of the steps taken.
_AVERAGING_FRACTION = 0.05
_AVERAGING_INTERVAL = 4
_VALIDATION_BATCH_SIZE = 256
_TARGET_VALIDATION_COUNT = 40
_MIN_VALIDATION_INTERVAL = 25
_MAX_VALIDATION_INTERVAL = 500
_MAX_EPOCHS_BETWEEN_VALIDATIONS = 5
#: A loss is an outlier above median + `_OUTLIER_NATS` + `_OUTLIER_IQR_COUNT` × interquartile range.
_OUTLIER_NATS = 10
_OUTLIER_IQR_COUNT = 3
#: Just below the size up to which glibc adapts its thresholds; see M_MMAP_THRESHOLD in mallopt(3).
_ALLOCATOR_BLOCK_BYTES = 31 * 2**20

type StateDict = dict[str, Tensor]


class ValidationMetrics(NamedTuple):
    """The validation loss at `step`, and the mean training loss since the previous validation."""

    step: int
    training_loss: float
    validation_loss: float


class BestModel(NamedTuple):
    """The averaged `weights` and the output `scale` with the lowest validation `loss`."""

    step: int
    loss: float
    scale: float
    weights: StateDict


@dataclass(frozen=True)
class LoopState:
    """The mutable state of a `TrainingLoop`. None for `schedule` selects the initial one."""

    step: int
    best: BestModel
    has_diverged: bool
    weights: StateDict
    averaged_weights: StateDict
    optimizer_states: list[OptimizerState]
    loss_sum: Tensor
    schedule: Schedule | None


def compress_outliers(losses: Tensor) -> Tensor:
    """Return the (B, K) `losses` of B sets, with the outliers of a column on a logarithmic scale.

    Under a narrow posterior, one set in thousands can have a loss of thousands of nats, and would
    determine which weights are selected.
    """
    quartiles = losses.new_tensor([0.25, 0.5, 0.75])
    lower_quartile, median, upper_quartile = losses.quantile(quartiles, dim=0)
    threshold = median + _OUTLIER_NATS + _OUTLIER_IQR_COUNT * (upper_quartile - lower_quartile)
    return losses.minimum(threshold) + (losses - threshold).relu().log1p()


class TrainingLoop[ModelT: TrainableModel]:
    """A resumable training of `model` on `sources`, which validates a running average of it.

    A `policy` adapts the number of steps and the learning rate's decay to the validation losses.

    Attributes:
        model: The model with the current weights.
        settings: The hyperparameters.
        validation_batches: The held-out sets.
        step: The number of steps taken.
        best: The best validated weights.
        has_diverged: Whether the training loss has become non-finite.
    """

    def __init__(
        self,
        model: ModelT,
        sources: Sequence[BatchSource],
        settings: TrainingSettings,
        ranks: Ranks,
        policy: SchedulePolicy | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self._ranks = ranks
        self._policy = policy or SchedulePolicy()
        self._schedule = Schedule(settings.step_count)

        steps_per_epoch = count_equivalent_sets(sources) / settings.batch_size
        self._validation_interval = _compute_validation_interval(settings, steps_per_epoch)
        # A large dataset cannot overfit in less than an epoch. A shorter plateau is caused by the
        # high learning rate, and ends as that decays.
        epoch_length = max(self._validation_interval, steps_per_epoch)
        self._max_steps_without_improvement = settings.stop_after_epochs * epoch_length

        splits = [source.split_validation(settings.validation_fraction) for source in sources]
        self._sources = [split.training for split in splits]
        stream = RandomStream(0)
        self.validation_batches = [
            batch
            for split in splits
            for batch in split.validation.create_validation_batches(_VALIDATION_BATCH_SIZE, stream)
        ]

        weight_decay = model.weight_decay_factor * compute_weight_decay(sources)
        can_capture = model.device.type == "cuda" and ranks.world_size == 1
        step_class = GraphStep if settings.uses_cuda_graph and can_capture else TrainingStep
        self._training_step = step_class(model, settings, weight_decay, ranks)
        self._averaged_model = copy.deepcopy(model).eval()
        self._parameters = list_trainable_parameters(model)
        self._averaged_parameters = list_trainable_parameters(self._averaged_model)
        self._loss_sum = torch.zeros((), device=model.device)
        self._prefetched: dict[int, tuple[Batch, RandomStream]] = {}
        self.step = 0
        self.best = BestModel(0, math.inf, 1.0, copy.deepcopy(model.state_dict()))
        self.has_diverged = False
        self.validate_model()

    @property
    def end_step(self) -> int:
        """The number of steps of the current schedule."""
        return self._schedule.end_step

    @property
    def is_finished(self) -> bool:
        """Whether the loop has taken all steps, stopped early or diverged."""
        extension = max(1.0, self.end_step / self.settings.step_count)
        has_stalled = self.step - self.best.step >= extension * self._max_steps_without_improvement
        return self.step >= self._schedule.end_step or has_stalled or self.has_diverged

    def run_steps(self) -> Iterator[ValidationMetrics | None]:
        """Take the remaining steps. After each, yield its validation metrics or None."""
        self.model.train()
        _raise_allocator_thresholds()
        interval = self._validation_interval
        while not self.is_finished:
            self._take_step()
            if self.step % interval and self.step < self._schedule.end_step:
                yield None
                continue
            summed_step_count = (self.step - 1) % interval + 1
            training_loss = float(self._ranks.all_reduce_mean(self._loss_sum)) / summed_step_count
            self._loss_sum.zero_()
            self.has_diverged = not math.isfinite(training_loss)
            validation_loss, set_losses = self.validate_model()
            self._schedule = self._policy.update_schedule(
                self._schedule, self.step, self.settings.step_count, set_losses
            )
            # The loss of a narrow posterior fluctuates until the learning rate has decayed.
            if not self._schedule.is_narrow and self._policy.should_end_loop(
                validation_loss - self.best.loss,
                (self.step - self.best.step) // interval,
                len(set_losses),
            ):
                self._schedule = self._schedule._replace(end_step=self.step)
            yield ValidationMetrics(self.step, training_loss, validation_loss)

    def restart_schedule(self, end_step: int) -> None:
        """Continue until `end_step`, on the schedule of a narrow posterior with that length."""
        self._schedule = Schedule(end_step, is_narrow=True)

    @torch.no_grad()
    def validate_model(self) -> tuple[float, Tensor]:
        """Return the mean validation loss of the averaged weights, and all (B, K); update `best`.

        Every call uses the same noise, so that the losses are comparable.
        """
        model = self._averaged_model
        for averaged_buffer, buffer in zip(model.buffers(), self.model.buffers(), strict=True):
            averaged_buffer.copy_(buffer)  # A user's embedding net may have running statistics.
        batch_indices = range(len(self.validation_batches))
        losses = run_jobs([partial(self._validate_batch, index) for index in batch_indices])
        set_losses = self._ranks.all_reduce_mean(compress_outliers(torch.cat(losses)))
        loss_by_scale = set_losses.mean(0)
        scale_index = int(loss_by_scale.argmin())
        loss = float(loss_by_scale.min())
        if loss < self.best.loss:
            scale = model.validation_scales[scale_index]
            self.best = BestModel(self.step, loss, scale, copy.deepcopy(model.state_dict()))
        return loss, set_losses

    def copy_best_model(self, *, scaled: bool) -> ModelT:
        """Return a copy of the model with the best weights and, if `scaled`, the best scale."""
        model = copy.deepcopy(self._averaged_model)
        model.load_state_dict(self.best.weights)
        if scaled:
            model.apply_scale(self.best.scale)
        return model

    def get_state(self) -> LoopState:
        """Return the current state, without copying its tensors."""
        return LoopState(
            step=self.step,
            best=self.best,
            has_diverged=self.has_diverged,
            weights=self.model.state_dict(),
            averaged_weights=self._averaged_model.state_dict(),
            optimizer_states=self._training_step.get_optimizer_states(),
            loss_sum=self._loss_sum,
            schedule=self._schedule,
        )

    def load_state(self, state: LoopState) -> None:
        """Restore the result of `get_state`."""
        self.step = state.step
        self.best = state.best
        self.has_diverged = state.has_diverged
        self.model.load_state_dict(state.weights)
        self._averaged_model.load_state_dict(state.averaged_weights)
        self._training_step.load_optimizer_states(state.optimizer_states)
        self._loss_sum.copy_(state.loss_sum)
        self._schedule = state.schedule or self._schedule

    @torch.no_grad()
    def _validate_batch(self, index: int) -> Tensor:
        model = self._averaged_model
        z, x, padded = self.validation_batches[index]
        return model.compute_validation_loss(
            z.to(model.device), x.to(model.device), padded=padded, stream=RandomStream(index)
        )

    def _take_step(self) -> None:
        prefetched = self._prefetched.pop(self.step, None)
        batch, stream = prefetched or self._sample_batch(self.step)
        can_prefetch = get_thread_count() > 1 and self.step + 1 < self._schedule.end_step
        jobs = [self._prefetch_batch] if can_prefetch else []
        if len(batch.z):  # A batch is empty if all its sets contain failed cells.
            if self._schedule.is_narrow:  # A stronger decay would bias the predicted mean.
                self._training_step.limit_weight_decay(MIN_WEIGHT_DECAY)
            rate_factor = self._schedule.compute_rate_factor(self.step)
            self._loss_sum += self._training_step.update_weights(batch, rate_factor, stream, jobs)
        self.step += 1
        if self.step % _AVERAGING_INTERVAL == 0 or self.step == self._schedule.end_step:
            self._update_average()

    def _prefetch_batch(self) -> None:
        self._prefetched = {self.step + 1: self._sample_batch(self.step + 1)}

    def _sample_batch(self, step: int) -> tuple[Batch, RandomStream]:
        """Return the batch of `step`, and the stream with which the step continues."""
        settings = self.settings
        stream = RandomStream(derive_seed(settings.seed, step))
        simulation_counts = torch.tensor([float(len(source)) for source in self._sources])
        source = self._sources[int(simulation_counts.multinomial(1, generator=stream.generator))]
        batch = source.sample_batch(step, settings.batch_size, settings.seed, stream)
        return batch._replace(x=self.model.augment_sets(batch.x, stream)), stream

    @torch.no_grad()
    def _update_average(self) -> None:
        rate = min(1.0, _AVERAGING_INTERVAL / (_AVERAGING_FRACTION * self.step))
        torch._foreach_lerp_(self._averaged_parameters, self._parameters, rate)


def _raise_allocator_thresholds() -> None:
    """Free one large block, after which glibc keeps twice its size in freed memory for reuse.

    Otherwise each step returns its activations to the kernel, and the next one has page faults.
    """
    torch.empty(_ALLOCATOR_BLOCK_BYTES, dtype=torch.uint8, device="cpu")


def _compute_validation_interval(settings: TrainingSettings, steps_per_epoch: float) -> int:
    """Return the steps between validations. A small dataset overfits within a few epochs."""
    return min(
        max(settings.step_count // _TARGET_VALIDATION_COUNT, _MIN_VALIDATION_INTERVAL),
        _MAX_VALIDATION_INTERVAL,
        math.ceil(_MAX_EPOCHS_BETWEEN_VALIDATIONS * steps_per_epoch),
    )
