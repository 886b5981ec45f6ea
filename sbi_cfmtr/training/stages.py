"""The stages of a training, which may continue on sets from a learned model.

Few fixed sets are followed by a row emulator. A task's solves are preceded by a surrogate of its
`forward`. In both cases the stage on generated sets starts from the best weights of the stage on
the simulations and is validated on the same real sets, so its weights are selected only if their
validation loss is lower. Only a surrogate with a negligible error replaces the simulations.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch.nn.utils.rnn import pad_sequence

from ..data.schema import Schema
from ..flow.estimator import SetFlowEstimator
from ..numerics.random import RandomStream, derive_seed
from ..surrogates.emulator_layout import EmulatorLayout, read_layout, select_layout
from ..surrogates.forward_surrogate import ForwardSurrogate
from ..surrogates.row_emulator import MAX_MEASURED_COLUMNS, RowEmulator
from .batches import Batch, BatchSource
from .distributed import Ranks
from .emulated_source import CoordinateSampler, EmulatedSource, EmulatorSetSampler
from .loop import LoopState, TrainingLoop, ValidationMetrics
from .schedule import SchedulePolicy
from .set_source import SetSource
from .settings import TrainingSettings, compute_default_step_count, compute_surrogate_step_count
from .surrogate_fit import SurrogateFit, SurrogatePlan, SurrogateState

#: A shorter training skips the emulator and the solver fit, which would dominate its run time.
_MIN_FULL_STEP_COUNT = 2000
#: The number of validation sets that is needed to compare the first and third stages.
_MIN_VALIDATION_COUNT = 25
#: With fewer epochs, further steps on the simulations are better than emulation.
_MIN_EPOCH_COUNT = 20
#: The maximum length of the first stage, as a multiple of the default step count.
_MAX_FIRST_STAGE_FACTOR = 3
_MAX_EMULATOR_STEP_COUNT = 6000
#: The nats per parameter by which the third stage's validation loss may exceed that of the first
#: after a quarter of its steps.
_EMULATION_LOSS_MARGIN = 0.1
_SOLVER_CALIBRATION_SET_COUNT = 128


class Emulation(NamedTuple):
    """The `source` whose rows are emulated, and a sampler of z with its distribution."""

    source: SetSource
    sample_coordinates: CoordinateSampler


@dataclass(frozen=True)
class TrainingState:
    """The mutable state of a `StagedTraining`, with one of `loops` for each started stage."""

    loops: list[LoopState]
    surrogate: SurrogateState | None
    baseline_loss: float
    has_rejected_emulation: bool


def find_emulation_source(
    schema: Schema, sources: Sequence[BatchSource], validation_fraction: float
) -> SetSource | None:
    """Return the only source if the emulator supports its rows and it can be validated."""
    source = sources[0]
    if len(sources) > 1 or not isinstance(source, SetSource):
        return None
    is_supported = not schema.input_shape and len(schema.measured) <= MAX_MEASURED_COLUMNS
    can_validate = len(source) * validation_fraction >= _MIN_VALIDATION_COUNT
    return source if is_supported and can_validate else None


def resolve_step_count(
    sources: Sequence[BatchSource],
    batch_size: int,
    step_count: int | None,
    max_epoch_count: int | None,
    *,
    can_emulate: bool = False,
    has_surrogate: bool = False,
) -> int:
    """Return `step_count` or its default, limited to `max_epoch_count` epochs.

    The default doubles if half of the steps would use emulated sets.
    """
    if step_count is None and has_surrogate:
        step_count = compute_surrogate_step_count(sources)
    elif step_count is None:
        step_count = compute_default_step_count(sources)
        if can_emulate and _reaches_min_epochs(sources, 2 * step_count, batch_size):
            step_count *= 2
    if max_epoch_count is None:
        return step_count
    steps_per_epoch = math.ceil(sum(map(len, sources)) / max(batch_size, 1))
    return min(step_count, max_epoch_count * steps_per_epoch)


def _reaches_min_epochs(sources: Sequence[BatchSource], step_count: int, batch_size: int) -> bool:
    min_set_count = _MIN_EPOCH_COUNT * sum(map(len, sources))
    return step_count >= _MIN_FULL_STEP_COUNT and step_count * batch_size >= min_set_count


class StagedTraining:
    """A training of `estimator` for `settings.step_count` steps in total.

    With an `Emulation` as its `plan`, half of the steps or more may use emulated sets. With a
    `SurrogatePlan`, the surrogate's error divides the steps, and may reduce their total. The steps
    of the emulator or the surrogate are not counted.

    Attributes:
        surrogate_fit: The first stage of a training with a `SurrogatePlan`.
    """

    def __init__(
        self,
        estimator: SetFlowEstimator,
        sources: Sequence[BatchSource],
        settings: TrainingSettings,
        plan: Emulation | SurrogatePlan | None,
        ranks: Ranks,
    ) -> None:
        self.settings = settings
        self.ranks = ranks
        self._planned_step_count = settings.step_count
        self.surrogate_fit: SurrogateFit | None = None
        self._sources = sources
        self._policy = SchedulePolicy(
            estimator.flow_dim, settings.adapts_length, is_posterior_loss=True
        )
        self._emulation: Emulation | None = None
        step_count = settings.step_count
        if isinstance(plan, SurrogatePlan):
            self.surrogate_fit = SurrogateFit(estimator, plan, settings, ranks)
            step_count = plan.fallback_step_count
        elif plan is not None and _reaches_min_epochs(sources, step_count, settings.batch_size):
            self._emulation = plan
            max_step_count = _MAX_FIRST_STAGE_FACTOR * compute_default_step_count(sources)
            step_count = min(step_count // 2, max_step_count)
        self._has_generated_stage = plan is not None and self._emulation is plan
        self._simulation_loop = self._create_simulation_loop(estimator, step_count)
        self._emulator_loop: TrainingLoop[RowEmulator] | None = None
        self._emulated_set_loop: TrainingLoop[SetFlowEstimator] | None = None
        # The last validation loss in the first quarter of the first stage.
        self._baseline_loss = math.inf
        self._has_rejected_emulation = False

    @property
    def estimator_loop(self) -> TrainingLoop[SetFlowEstimator]:
        """The latest loop that trains the estimator."""
        return self._emulated_set_loop or self._simulation_loop

    @property
    def plans_emulation(self) -> bool:
        """Whether the training includes a row emulator."""
        return self._emulation is not None

    @property
    def real_validation_batches(self) -> list[Batch]:
        """The held-out sets of the simulations."""
        return self._simulation_loop.validation_batches

    @property
    def is_fitting_surrogate(self) -> bool:
        """Whether the stage of the surrogate is incomplete."""
        return self.surrogate_fit is not None and self.surrogate_fit.error is None

    @property
    def step(self) -> int:
        """The number of steps that the estimator has taken."""
        loop = self._emulated_set_loop
        return self._simulation_loop.step + (loop.step if loop else 0)

    @property
    def step_count(self) -> int:
        """The number of steps that the estimator takes, as far as it is known."""
        if self._emulated_set_loop is not None:
            return self._simulation_loop.step + self._emulated_set_loop.end_step
        loop = self._simulation_loop
        change = loop.end_step - loop.settings.step_count
        return self._planned_step_count + (max(change, 0) if self._has_generated_stage else change)

    @property
    def is_best_emulated(self) -> bool:
        """Whether the best weights were trained on emulated sets."""
        return self._emulated_set_loop is not None and self._emulated_set_loop.best.step > 0

    @property
    def best_step(self) -> int:
        """The step of the best weights."""
        if self.is_best_emulated:
            return self._simulation_loop.step + self.estimator_loop.best.step
        return self._simulation_loop.best.step

    @property
    def is_finished(self) -> bool:
        """Whether no step remains."""
        loop = self.estimator_loop
        is_last_stage = loop is self._emulated_set_loop or not self._has_generated_stage
        is_complete = is_last_stage and loop.is_finished
        return is_complete or loop.has_diverged or self._has_rejected_emulation

    def fit_surrogate(self) -> Iterator[ValidationMetrics | None]:
        """Take the surrogate's remaining steps, yielding after each. It precedes `run_steps`."""
        assert self.surrogate_fit is not None
        yield from self.surrogate_fit.run_steps()
        self._apply_surrogate(self.surrogate_fit)

    def run_steps(self) -> Iterator[ValidationMetrics | None]:
        """Take the remaining steps. After each, yield the estimator's new metrics or None."""
        if self._emulated_set_loop is None:
            yield from self._train_on_simulations()
            if self.is_finished:
                return
            if self.plans_emulation:
                emulator_loop = self._emulator_loop or self._start_emulator_loop()
                yield from (None for _ in emulator_loop.run_steps())
            self._start_emulated_set_loop()
        yield from self._train_on_emulated_sets()

    def build_surrogate(self) -> ForwardSurrogate | None:
        """Return the surrogate of `forward`, or None if there is no usable one."""
        return None if self.surrogate_fit is None else self.surrogate_fit.build_surrogate()

    def build_best_estimator(self) -> SetFlowEstimator:
        """Return a copy of the estimator with the best weights and calibrated solvers."""
        estimator = self.estimator_loop.copy_best_model(scaled=True)
        batches = self.estimator_loop.validation_batches
        sets_per_batch = max(1, _SOLVER_CALIBRATION_SET_COUNT // len(batches))
        sets = [x for batch in batches for x in batch.x[:sets_per_batch]]
        estimator.calibrate_solver(
            pad_sequence(sets, batch_first=True, padding_value=math.nan).to(estimator.device),
            fit=self.step >= _MIN_FULL_STEP_COUNT,
            stream=RandomStream(0),
        )
        return estimator

    def get_state(self) -> TrainingState:
        """Return the current state, without copying its tensors."""
        loops = (self._simulation_loop, self._emulator_loop, self._emulated_set_loop)
        loop_states = [loop.get_state() for loop in loops if loop is not None]
        surrogate = None if self.surrogate_fit is None else self.surrogate_fit.get_state()
        return TrainingState(
            loop_states, surrogate, self._baseline_loss, self._has_rejected_emulation
        )

    def load_state(self, state: TrainingState) -> None:
        """Restore the result of `get_state` in a training that has taken no step."""
        if self.surrogate_fit is not None and state.surrogate is not None:
            self.surrogate_fit.load_state(state.surrogate)
            if not self.is_fitting_surrogate:
                self._apply_surrogate(self.surrogate_fit)
        simulation_state, *later_states = state.loops
        self._simulation_loop.load_state(simulation_state)
        if later_states and self.plans_emulation:
            emulator_state = later_states.pop(0)
            self._start_emulator_loop(read_layout(emulator_state.weights)).load_state(
                emulator_state
            )
        if later_states:
            (self._emulated_set_loop or self._start_emulated_set_loop()).load_state(*later_states)
        self._baseline_loss = state.baseline_loss
        self._has_rejected_emulation = state.has_rejected_emulation

    def _create_simulation_loop(
        self, estimator: SetFlowEstimator, step_count: int
    ) -> TrainingLoop[SetFlowEstimator]:
        settings = replace(self.settings, step_count=step_count)
        policy = self._policy._replace(precedes_emulation=self.plans_emulation)
        return TrainingLoop(estimator, self._sources, settings, self.ranks, policy)

    def _apply_surrogate(self, fit: SurrogateFit) -> None:
        """Set up the remaining stages from the surrogate's error."""
        step_counts = fit.allocate_steps(compute_default_step_count(self._sources))
        self._planned_step_count = sum(step_counts)
        self._has_generated_stage = step_counts.generated > 0
        loop = self._simulation_loop
        if not step_counts.simulated:
            self._start_emulated_set_loop()
        elif step_counts.simulated != loop.settings.step_count:
            self._simulation_loop = self._create_simulation_loop(loop.model, step_counts.simulated)

    def _train_on_simulations(self) -> Iterator[ValidationMetrics | None]:
        loop = self._simulation_loop
        for metrics in loop.run_steps():
            if metrics is not None and _is_in_first_quarter(loop):
                self._baseline_loss = metrics.validation_loss
            yield metrics

    def _train_on_emulated_sets(self) -> Iterator[ValidationMetrics | None]:
        if self._has_rejected_emulation:
            return
        loop = self.estimator_loop
        max_loss = self._baseline_loss + _EMULATION_LOSS_MARGIN * loop.model.flow_dim
        for metrics in loop.run_steps():
            if metrics is None:
                yield None
                continue
            if not (_is_in_first_quarter(loop) or self.is_best_emulated):
                # The negation also rejects a NaN loss.
                self._has_rejected_emulation = not metrics.validation_loss < max_loss
            yield metrics._replace(step=self.step)
            if self._has_rejected_emulation:
                return

    def _start_emulator_loop(
        self, layout: EmulatorLayout | None = None
    ) -> TrainingLoop[RowEmulator]:
        assert self._emulation is not None
        source = self._emulation.source.copy_without_weights()
        estimator = self._simulation_loop.model
        seed = self.settings.seed
        training, _ = source.split_sets(self.settings.validation_fraction)
        layout = layout or select_layout(len(training.sets.rows))
        with RandomStream(derive_seed(seed, 0)).as_global(torch_only=True):
            emulator = RowEmulator(training.z, training.sets, len(estimator.schema.design), layout)
        step_count = min(self.settings.step_count // 2, _MAX_EMULATOR_STEP_COUNT)
        settings = replace(self.settings, step_count=step_count, seed=derive_seed(seed, 1))
        # The emulator's loss is that of one row, and the errors of a set's rows add up.
        mean_row_count = len(training.sets.rows) / len(training.sets)
        policy = self._policy._replace(is_posterior_loss=False, loss_weight=mean_row_count)
        emulator = emulator.to(estimator.device)
        loop = TrainingLoop(emulator, [source], settings, self.ranks, policy)
        self._emulator_loop = loop
        return loop

    def _create_emulated_source(self) -> EmulatedSource:
        if (fit := self.surrogate_fit) is not None:
            is_accurate = self._simulation_loop.step == 0
            return EmulatedSource(fit.plan.source, fit.create_set_sampler(), is_accurate)
        assert self._emulation is not None and self._emulator_loop is not None
        emulator = self._emulator_loop.copy_best_model(scaled=True)
        sampler = EmulatorSetSampler(emulator, self._emulation.sample_coordinates)
        return EmulatedSource(self._emulation.source, sampler)

    def _start_emulated_set_loop(self) -> TrainingLoop[SetFlowEstimator]:
        source = self._create_emulated_source()
        first_loop = self._simulation_loop
        # An extension of the first stage does not shorten this one.
        first_step_count = min(first_loop.step, first_loop.settings.step_count)
        settings = replace(
            self.settings,
            step_count=self.settings.step_count - first_step_count,
            seed=derive_seed(self.settings.seed, 2),
        )
        estimator = first_loop.copy_best_model(scaled=False)
        policy = self._policy._replace(has_generated_sets=True)
        loop = TrainingLoop(estimator, [source], settings, self.ranks, policy)
        self._emulated_set_loop = loop
        return loop


def _is_in_first_quarter(loop: TrainingLoop[SetFlowEstimator]) -> bool:
    return loop.step < loop.settings.step_count // 4
