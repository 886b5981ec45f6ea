"""The preparation of a training: its checkpoint, its initial estimator and its settings."""

import functools
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sbi.neural_nets import FlowMatchingConfig

from ..data.sets import Sets
from ..data.training_range import check_float32_resolution
from ..flow.architecture import Architecture
from ..flow.estimator import SetFlowEstimator
from ..flow.metadata import ModelMetadata
from ..flow.noise_fingerprint import NoiseFingerprint
from ..networks.neighbor_features import NeighborSettings, read_neighbor_settings
from ..networks.user_embedding import UserEmbedding
from ..numerics.aliases import StrPath
from ..numerics.errors import CheckpointExistsError
from ..numerics.random import RandomStream, resolve_seed
from ..posteriors.density_estimator import SetDensityEstimator
from ..training.batches import Examples, SimulationSource
from ..training.checkpoint import Checkpoint
from ..training.checkpoint_format import CheckpointContent, read_checkpoint
from ..training.dataset import TrainingDataset
from ..training.distributed import Ranks
from ..training.mixture_fit import fit_mixture
from ..training.parts import SimulationWeights
from ..training.pool_source import PoolSource
from ..training.row_dependence import detect_row_dependence
from ..training.settings import TrainingSettings
from ..training.stages import Emulation, StagedTraining, find_emulation_source, resolve_step_count
from ..training.streaming import StreamingSource
from ..training.surrogate_fit import MIN_SURROGATE_STEP_COUNT, SurrogatePlan, find_surrogate_source
from .warm_start import can_keep_weights

#: The version of the map from θ to z of a checkpoint whose digest has no version suffix.
_IMPLICIT_MAP_VERSION = 1
_DEFAULT_LEARNING_RATE = 6e-3
#: The default rate would undo more of a trained network than a short training restores.
_FINE_TUNING_LEARNING_RATE = 1.5e-3

#: The weights of each of `TrainingDataset.list_source_parts`; empty if none has any.
type SourceWeights = Sequence[SimulationWeights | None]


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `FMPE_Transformer.train` that define a new training.

    None for `step_count`, `seed` or `learning_rate` selects the default. See `TrainingSettings`.
    """

    step_count: int | None
    max_epoch_count: int | None
    seed: int | None
    batch_size: int
    learning_rate: float | None
    validation_fraction: float
    stop_after_epochs: int
    clip_max_norm: float | None
    emulate: bool
    first_round: int
    uses_cuda_graph: bool = False


@dataclass(frozen=True)
class EstimatorOptions:
    """The settings that, with the simulations, define the initial estimator.

    Attributes:
        architecture: The size of a new network.
        flow_config: sbi's configuration, which holds a user's embedding net.
        previous_estimator: The estimator whose weights are copied; None for new weights.
        is_fine_tuning: Whether those weights continue for all sets, and not for one observation.
        origin: The registered name and the arguments of the task, if it has them.
        target_observation: The observation that rounds were focused on, if any.
        device: The training device.
    """

    architecture: Architecture
    flow_config: FlowMatchingConfig
    previous_estimator: SetFlowEstimator | None
    is_fine_tuning: bool
    origin: dict[str, Any] | None
    target_observation: Sets | None
    device: str


class OpenedCheckpoint(NamedTuple):
    """The `checkpoint` to write, if any, and its `content` if the training resumes from it."""

    checkpoint: Checkpoint | None
    content: CheckpointContent | None


def open_checkpoint(
    path: StrPath | None,
    dataset: TrainingDataset,
    options: TrainingOptions,
    ranks: Ranks,
    *,
    resume: bool,
    pretrained_digest: str = "",
) -> OpenedCheckpoint:
    """Read and validate the checkpoint at `path`, and check that all ranks have the same data.

    `pretrained_digest` identifies the model that the trainer started from, if any.

    Raises:
        CheckpointExistsError: If the file exists and `resume` is False.
        ValueError: If the file belongs to another training, or the ranks differ.
    """
    if path is None and ranks.world_size == 1:
        return OpenedCheckpoint(None, None)
    content = None
    if path is not None and Path(path).exists():
        if not resume:
            raise CheckpointExistsError(f"The checkpoint {path} exists.")
        content = read_checkpoint(Path(path))
    digest = _resolve_digest(dataset, content, pretrained_digest)
    checkpoint = None if path is None else Checkpoint(Path(path), digest)
    if checkpoint is not None and content is not None:
        checkpoint.check_content(content, options.step_count, options.seed)
    if len(set(ranks.all_gather((digest, content is None)))) > 1:
        raise ValueError(
            "The ranks differ in their simulations or checkpoints. Use the same seed and the "
            "same checkpoint file on every rank."
        )
    return OpenedCheckpoint(checkpoint, content)


def prepare_training(
    dataset: TrainingDataset,
    estimator_options: EstimatorOptions,
    options: TrainingOptions,
    ranks: Ranks,
    opened: OpenedCheckpoint,
    weights: SourceWeights,
) -> StagedTraining:
    """Return a new training, or that of the checkpoint, whose settings then replace `options`."""
    checkpoint, content = opened
    sources = dataset.create_batch_sources(options.first_round, weights)
    seed = content.settings.seed if content else ranks.all_gather(resolve_seed(options.seed))[0]
    estimator, has_kept_weights = _build_estimator(
        dataset, sources, estimator_options, content, RandomStream(seed)
    )

    if checkpoint is None or content is None:
        is_fine_tuning = has_kept_weights and estimator_options.is_fine_tuning
        default_rate = _FINE_TUNING_LEARNING_RATE if is_fine_tuning else _DEFAULT_LEARNING_RATE
        neighbors = estimator.embedding_net.neighbors
        if neighbors is not None:  # The row emulator assumes independent rows.
            options = replace(options, emulate=False)
        settings, plan = _plan_training(dataset, sources, weights, options, seed, default_rate)
        if neighbors is not None and not has_kept_weights:
            fit_mixture(neighbors, sources, settings.step_count)
        return StagedTraining(estimator, sources, settings, plan, ranks)
    plan = _restore_plan(dataset, sources, weights, content)
    training = StagedTraining(estimator, sources, content.settings, plan, ranks)
    checkpoint.restore_training(content, training)
    return training


def _plan_training(
    dataset: TrainingDataset,
    sources: Sequence[SimulationSource],
    weights: SourceWeights,
    options: TrainingOptions,
    seed: int,
    default_rate: float,
) -> tuple[TrainingSettings, Emulation | SurrogatePlan | None]:
    """Return the settings of a new training, and the plan of its learned model, if any."""
    count_steps = functools.partial(
        resolve_step_count, sources, options.batch_size, options.step_count, options.max_epoch_count
    )
    step_count = count_steps()
    plan: Emulation | SurrogatePlan | None = None
    fraction = options.validation_fraction
    if options.emulate and (plan := _plan_emulation(dataset, sources, weights, fraction)):
        step_count = count_steps(can_emulate=True)
    elif options.emulate and count_steps(has_surrogate=True) >= MIN_SURROGATE_STEP_COUNT:
        plan = _plan_surrogate(dataset, sources, step_count)
        step_count = count_steps(has_surrogate=plan is not None)
    settings = TrainingSettings(
        step_count=step_count,
        seed=seed,
        batch_size=options.batch_size,
        learning_rate=default_rate if options.learning_rate is None else options.learning_rate,
        validation_fraction=options.validation_fraction,
        stop_after_epochs=options.stop_after_epochs,
        clip_max_norm=options.clip_max_norm,
        uses_cuda_graph=options.uses_cuda_graph,
        adapts_length=options.step_count is None and options.max_epoch_count is None,
    )
    return settings, plan


def _restore_plan(
    dataset: TrainingDataset,
    sources: Sequence[SimulationSource],
    weights: SourceWeights,
    content: CheckpointContent,
) -> Emulation | SurrogatePlan | None:
    if content.fallback_step_count is not None:
        return _plan_surrogate(dataset, sources, content.fallback_step_count)
    fraction = content.settings.validation_fraction
    return _plan_emulation(dataset, sources, weights, fraction) if content.plans_emulation else None


def _plan_emulation(
    dataset: TrainingDataset,
    sources: Sequence[SimulationSource],
    weights: SourceWeights,
    validation_fraction: float,
) -> Emulation | None:
    assert dataset.schema is not None
    source = find_emulation_source(dataset.schema, sources, validation_fraction)
    if source is None:
        return None
    return Emulation(source, dataset.create_coordinate_sampler(source, next(iter(weights), None)))


def _plan_surrogate(
    dataset: TrainingDataset, sources: Sequence[SimulationSource], fallback_step_count: int
) -> SurrogatePlan | None:
    source = find_surrogate_source(sources) if dataset.follows_prior else None
    if source is None:
        return None
    return SurrogatePlan(source, dataset.sample_prior_parameters, fallback_step_count)


def _resolve_digest(
    dataset: TrainingDataset, content: CheckpointContent | None, pretrained_digest: str
) -> str:
    """Return the digest of the simulations, the pretrained model and the map from θ to z.

    If the digest of `content` has no version suffix, `dataset` is set to `_IMPLICIT_MAP_VERSION`.
    """
    digest = dataset.compute_digest() + pretrained_digest
    if dataset.normalizer.is_standard_normal:  # All versions give the same map.
        return digest
    if content is not None and content.simulation_digest == digest:
        dataset.set_map_version(_IMPLICIT_MAP_VERSION)
    map_version = dataset.normalizer.map_version
    return digest if map_version == _IMPLICIT_MAP_VERSION else f"{digest}-map-{map_version}"


def _build_estimator(
    dataset: TrainingDataset,
    sources: Sequence[SimulationSource],
    options: EstimatorOptions,
    content: CheckpointContent | None,
    stream: RandomStream,
) -> tuple[SetFlowEstimator, bool]:
    """Return the initial estimator, and whether it has the weights of the previous one."""
    examples = [source.collect_examples(stream) for source in sources]
    metadata = _create_metadata(dataset, sources, examples, options)
    device = torch.device(options.device)
    sets = Sets.concatenate([example.sets for example in examples])
    if content is None:
        axis_weights = detect_row_dependence(metadata.schema, sources)
        neighbor_settings = None if axis_weights is None else NeighborSettings(axis_weights)
    else:
        neighbor_settings = read_neighbor_settings(content.state.loops[0].weights)
    previous = options.previous_estimator
    if previous is not None and can_keep_weights(previous, metadata, sets.rows, neighbor_settings):
        return previous.copy_with_metadata(metadata).to(device), True
    features = None
    with stream.as_global():
        if input_shape := metadata.schema.input_shape:
            config = options.flow_config
            features = UserEmbedding(
                sets.rows, config.embedding_net, input_shape, config.z_score_condition
            )
        estimator = SetDensityEstimator(
            dataset.normalizer,
            metadata,
            sets,
            options.architecture,
            features=features,
            neighbor_settings=neighbor_settings,
            subspace=dataset.subspace,
        )
    return estimator.to(device), False


def _create_metadata(
    dataset: TrainingDataset,
    sources: Sequence[SimulationSource],
    examples: Sequence[Examples],
    options: EstimatorOptions,
) -> ModelMetadata:
    schema = dataset.schema
    assert schema is not None
    ranges = [example.training_range for example in examples]
    training_range = functools.reduce(operator.or_, ranges)
    if all(example.sets.rows.dtype == torch.float32 for example in examples):
        check_float32_resolution(training_range.low, training_range.high, schema.design)
    target = options.target_observation
    target_rows = None if target is None else target.rows.tolist()
    return ModelMetadata(
        schema, training_range, options.origin, target_rows, _compute_noise_fingerprint(sources)
    )


def _compute_noise_fingerprint(sources: Sequence[SimulationSource]) -> NoiseFingerprint | None:
    """Return the fingerprint of the first source that simulates a task with a likelihood."""
    for source in sources:
        if isinstance(source, PoolSource | StreamingSource) and source.task.has_likelihood:
            pools = source.load_window(0) if isinstance(source, StreamingSource) else source
            assert isinstance(pools, PoolSource)
            # Training needs no density, so a user's noise may lack one for single cells.
            with suppress(ValueError, NotImplementedError):
                return NoiseFingerprint.from_simulations(
                    pools.task, pools.values, pools.theta, pools.designs
                )
    return None
