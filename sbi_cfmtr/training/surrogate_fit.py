"""The stage of a training that learns the forward model, and decides how the flow uses it."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..flow.estimator import SetFlowEstimator
from ..numerics.random import RandomStream, derive_seed
from ..surrogates.design_domain import DesignDomain
from ..surrogates.error import SurrogateError, measure_surrogate_error
from ..surrogates.forward_surrogate import ErrorProbe, ForwardSurrogate, predict_values
from ..surrogates.regression_network import RegressionNetwork, fit_output_scale
from .batches import BatchSource
from .distributed import Ranks
from .emulated_source import ParameterSampler, SurrogateSetSampler
from .loop import LoopState, TrainingLoop, ValidationMetrics
from .pool_source import PoolSource
from .regression_source import RegressionRows, RegressionSource
from .settings import TrainingSettings
from .streaming import StreamingSource

logger = logging.getLogger(__name__)

#: A shorter training of the flow fits no surrogate.
MIN_SURROGATE_STEP_COUNT = 1000
#: The surrogate's steps for each step of the flow, which takes about three times as long.
_STEP_RATIO = 1 / 3
_WIDTH = 128
_DEPTH = 4
_BATCH_SIZE = 1024
_LEARNING_RATE = 7e-3
_MIN_SOLVE_COUNT = 100
_MIN_HELD_OUT_COUNT = 25
#: Beyond these numbers of cells, a random subset of each pool is used.
_MAX_TRAINING_CELL_COUNT = 8_000_000
_MAX_VALIDATION_CELL_COUNT = 10_000
_MAX_ERROR_CELL_COUNT = 200_000
#: The model file stores about this many values, and at most as many parameter values.
_PROBE_CELL_COUNT = 8192
_MIN_PROBE_SOLVE_COUNT = 8
#: A surrogate whose `kl_bound` exceeds this many nats for each parameter is discarded.
_MAX_KL_BOUND = 0.5
#: Up to this `kl_bound` for each parameter, the surrogate costs the flow less than it loses by
#: memorizing solves that it sees `_MEMORIZATION_EPOCH_COUNT` times.
_NEGLIGIBLE_KL_BOUND = 0.02
_MEMORIZATION_EPOCH_COUNT = 200
#: A surrogate's loop becomes this many times as long if its `kl_bound` for each parameter, on the
#: training solves, is not negligible and at most `_MAX_EXTENDED_KL_BOUND`. Steps limit that error.
_EXTENSION_FACTOR = 3
_MAX_EXTENDED_KL_BOUND = 5.0
#: A stage on the surrogate that would be a smaller fraction of the steps is omitted.
_MIN_STAGE_FRACTION = 0.25


class SurrogatePlan(NamedTuple):
    """The inputs of a `SurrogateFit`.

    Attributes:
        source: The true solves, which follow the prior and have no failures.
        sample_parameters: A sampler of the prior.
        fallback_step_count: The length of the training if the surrogate is discarded.
    """

    source: PoolSource | StreamingSource
    sample_parameters: ParameterSampler
    fallback_step_count: int


class StepCounts(NamedTuple):
    """The flow's steps on the true simulations, and afterwards on generated sets."""

    simulated: int
    generated: int


@dataclass(frozen=True)
class SurrogateState:
    """The mutable state of a `SurrogateFit`; `error` is None until it has been measured."""

    loop: LoopState
    error: SurrogateError | None


def find_surrogate_source(sources: Sequence[BatchSource]) -> PoolSource | StreamingSource | None:
    """Return the only source if it has enough solves of a `forward` whose noise is smooth."""
    source = sources[0]
    if len(sources) > 1 or not isinstance(source, PoolSource | StreamingSource):
        return None
    if not source.task.has_likelihood or len(source) < _MIN_SOLVE_COUNT:
        return None
    stream = RandomStream(0)
    pools = _load_pools(source).subsample_rows(_MAX_VALIDATION_CELL_COUNT, stream)
    model = source.task.observation_model.uncensored
    try:
        with stream.as_global():
            information = model.compute_sqrt_information(pools.values, pools.theta, pools.designs)
            # A surrogate's predictions may leave the range of the model's.
            outlying = (2 * pools.values.abs().amax((0, 1)) + 1).expand_as(pools.values)
            for values in (outlying, -outlying):
                screened = model.screen_predictions(values, pools.theta, pools.designs)
                model.sample(screened, pools.theta, pools.designs)
    except (RuntimeError, ValueError) as error:
        # A user's noise may be correlated, lack derivatives, or reject some predictions.
        logger.info("No surrogate is fitted, since the noise does not support one: %s", error)
        return None
    # Uniform noise has no information in the interior of its support.
    return source if (information.expand_as(pools.values) > 0).any((0, 1)).all() else None


class SurrogateFit:
    """A resumable training of a surrogate, for a flow `estimator` with `settings`.

    Attributes:
        loop: The training loop of the surrogate's network.
        error: The error of the trained network; None until `run_steps` has finished.
    """

    def __init__(
        self,
        estimator: SetFlowEstimator,
        plan: SurrogatePlan,
        settings: TrainingSettings,
        ranks: Ranks,
    ) -> None:
        self.plan = plan
        self.error: SurrogateError | None = None
        self._estimator = estimator
        self._settings = settings
        self._ranks = ranks
        stream = RandomStream(derive_seed(settings.seed, 0))
        fraction = max(settings.validation_fraction, _MIN_HELD_OUT_COUNT / len(plan.source))
        training, held_out = map(_load_pools, plan.source.split_validation(fraction))
        training = training.subsample_rows(_MAX_TRAINING_CELL_COUNT, stream)
        validation = held_out.subsample_rows(_MAX_VALIDATION_CELL_COUNT, stream)
        examples = training.subsample_rows(_MAX_ERROR_CELL_COUNT, stream)
        self._test_pools = (held_out.subsample_rows(_MAX_ERROR_CELL_COUNT, stream), examples)
        self._domain = DesignDomain.from_rows(training.designs.flatten(0, 1))
        with stream.as_global():
            scale = fit_output_scale(
                training.task, examples.values, examples.theta, examples.designs
            )
            source = RegressionSource(
                RegressionRows.from_pools(training, scale),
                RegressionRows.from_pools(validation, scale),
            )
            design_rows = examples.designs.flatten(0, 1)
            network = RegressionNetwork(estimator.flow_dim, design_rows, scale, _WIDTH, _DEPTH)
        loop_settings = replace(
            settings,
            step_count=math.ceil(_STEP_RATIO * settings.step_count),
            seed=derive_seed(settings.seed, 1),
            batch_size=_BATCH_SIZE,
            learning_rate=_LEARNING_RATE,
        )
        self.loop = TrainingLoop(network.to(estimator.device), [source], loop_settings, ranks)

    def run_steps(self) -> Iterator[ValidationMetrics | None]:
        """Take the remaining steps, yielding after each, and then set `error`.

        It is the error on the held-out solves, or that on the training solves where this is
        larger, since a rare jump may occur only there.
        """
        yield from self.loop.run_steps()
        held_out, training = self._measure_errors()
        if self._needs_extension(training):
            self.loop.restart_schedule(_EXTENSION_FACTOR * self.loop.end_step)
            yield from self.loop.run_steps()
            held_out, training = self._measure_errors()
        self.error = held_out._replace(
            rms=max(held_out.rms, training.rms),
            maximum=max(held_out.maximum, training.maximum),
            kl_bound=max(held_out.kl_bound, training.kl_bound),
        )
        logger.info("The surrogate has %s.", self.error)

    def build_surrogate(self) -> ForwardSurrogate | None:
        """Return the surrogate, or None if it is not finished or its error is too large."""
        estimator = self._estimator
        if self.error is None or not self._is_usable():
            return None
        network = self.loop.copy_best_model(scaled=False)
        return ForwardSurrogate(
            network,
            estimator.normalizer,
            estimator.basis,
            estimator.schema,
            self._domain,
            self.error,
            _create_error_probe(network, self._test_pools[0]),
        )

    def create_set_sampler(self) -> SurrogateSetSampler:
        """Return the sampler of sets from the best weights."""
        network = self.loop.copy_best_model(scaled=False)
        return SurrogateSetSampler(self.plan.source.task, network, self.plan.sample_parameters)

    def allocate_steps(self, default_step_count: int) -> StepCounts:
        """Divide the flow's steps between the true solves and the surrogate, by its error.

        Unless that is negligible, the flow first trains on the true solves for the
        `default_step_count` that it would take without a surrogate.
        """
        step_count = self._settings.step_count
        if self.error is None or not self._is_usable():
            return StepCounts(self.plan.fallback_step_count, 0)
        epoch_count = step_count * self._settings.batch_size / len(self.plan.source)
        tolerance = _NEGLIGIBLE_KL_BOUND * min(1, epoch_count / _MEMORIZATION_EPOCH_COUNT)
        if self.error.kl_bound <= tolerance * self._estimator.flow_dim:
            return StepCounts(0, step_count)
        if step_count - default_step_count < _MIN_STAGE_FRACTION * step_count:
            return StepCounts(self.plan.fallback_step_count, 0)
        return StepCounts(default_step_count, step_count - default_step_count)

    def get_state(self) -> SurrogateState:
        """Return the current state, without copying its tensors."""
        return SurrogateState(self.loop.get_state(), self.error)

    def load_state(self, state: SurrogateState) -> None:
        """Restore the result of `get_state`."""
        self.loop.load_state(state.loop)
        self.error = state.error

    @torch.no_grad()
    def _measure_errors(self) -> list[SurrogateError]:
        """Return the errors of the best weights on the held-out and on the training solves."""
        network = self.loop.copy_best_model(scaled=False)
        errors = [_measure_pool_error(network, pools) for pools in self._test_pools]
        return self._ranks.all_gather(errors)[0]

    def _needs_extension(self, training_error: SurrogateError) -> bool:
        kl_bound = training_error.kl_bound / self._estimator.flow_dim
        return (
            self._settings.adapts_length
            and self.loop.end_step == self.loop.settings.step_count
            and _NEGLIGIBLE_KL_BOUND < kl_bound <= _MAX_EXTENDED_KL_BOUND
        )

    def _is_usable(self) -> bool:
        max_kl_bound = _MAX_KL_BOUND * self._estimator.flow_dim
        return self.error is not None and self.error.kl_bound <= max_kl_bound


def _load_pools(source: object) -> PoolSource:
    """Return `source`, or the first window of it if it is a store."""
    pools = source.load_window(0) if isinstance(source, StreamingSource) else source
    assert isinstance(pools, PoolSource)
    return pools


def _measure_pool_error(network: RegressionNetwork, pools: PoolSource) -> SurrogateError:
    predicted = predict_values(
        network, pools.z.to(network.device), pools.designs.to(network.device)
    )
    return measure_surrogate_error(
        pools.task, predicted.to(pools.z.device), pools.values, pools.theta, pools.designs
    )


def _create_error_probe(network: RegressionNetwork, held_out: PoolSource) -> ErrorProbe:
    solve_count = max(_MIN_PROBE_SOLVE_COUNT, _PROBE_CELL_COUNT // held_out.theta.shape[1])
    pools = held_out.select_simulations(slice(solve_count))
    pools = pools.subsample_rows(_PROBE_CELL_COUNT, RandomStream(0))
    rms = torch.tensor(_measure_pool_error(network, pools).rms, dtype=torch.float64)
    return ErrorProbe(pools.theta.double().cpu(), pools.designs.cpu(), pools.values.cpu(), rms)
