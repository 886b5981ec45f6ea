"""The autoregressive model of the new cells, applied to whole simulations."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.precision import disable_autocast, disable_inference_mode
from ..numerics.random import RandomStream
from .features import CellFeatures, History, Paths
from .joint_design import JointDesign, Simulations
from .mixture import Intervals, LogisticMixture
from .regression import Examples, Inputs, focus_network, pretrain_network
from .scales import CellLevels

#: The fit uses a random subset of the cells of each simulation, to stay within these counts.
_MAX_TRAINING_EXAMPLE_COUNT = 600_000
_MAX_VALIDATION_EXAMPLE_COUNT = 50_000
#: The number of simulations that share one subset of the cells.
_SUBSET_SIMULATION_COUNT = 256
_CHUNK_SIZE = 4096
_MAX_CHUNK_CELL_COUNT = 16
_COMPARED_CELL_COUNT = 8


class _Reference(NamedTuple):
    """The forecast with which simulations are compared, for each of M posterior draws.

    Attributes:
        path: The target cells, each at its median given those before it, (M, K).
        location: The location of a few standardized cells along that path, (M, S).
        scale: Their scale, (M, S).
    """

    path: Tensor
    location: Tensor
    scale: Tensor


class CellModel:
    """A regression of each random new cell on θ, the observed cells and the earlier new cells.

    Args:
        joint: The design.
        theta: The posterior draws, (M, D).
        training: Simulations, whose observed cells and `is_target` cells are finite.
        validation: Held-out simulations, likewise.
        is_target: A mask of the new cells to model, (P · V,).
        stream: The source of all random numbers.

    Attributes:
        target_cells: The indices of those K cells among the new ones, in the simulator's order.
        levels: Their simulated values.
    """

    @disable_inference_mode()
    @disable_autocast()
    @torch.no_grad()
    def __init__(
        self,
        joint: JointDesign,
        theta: Tensor,
        training: Simulations,
        validation: Simulations,
        is_target: Tensor,
        stream: RandomStream,
    ) -> None:
        order = joint.new_cells.argsort()
        self.target_cells = order[is_target[order]]
        self._is_input = flag_varying_cells(training.observed, validation.observed)
        self._draw_count = len(theta)
        self._stream = stream
        observed_count = int(self._is_input.sum())
        parts = [self._create_paths(simulations) for simulations in (training, validation)]
        self._features = CellFeatures(
            theta,
            parts[0],
            parts[1],
            torch.cat([joint.observed_cells[self._is_input], joint.new_cells[self.target_cells]]),
            observed_count=observed_count,
            column_count=joint.column_count,
        )
        self.levels = CellLevels(
            torch.cat([paths.values[:, observed_count:] for paths in parts]),
            self._features.scale.select(slice(observed_count, None)),
        )
        target_count = len(self.target_cells)
        self._compared_targets = torch.arange(target_count)[
            :: math.ceil(target_count / _COMPARED_CELL_COUNT)
        ]
        examples = (
            self._sample_examples(parts[0], _MAX_TRAINING_EXAMPLE_COUNT),
            self._sample_examples(parts[1], _MAX_VALIDATION_EXAMPLE_COUNT),
        )
        self._network = pretrain_network(examples[0], target_count, stream)
        self._reference = self._create_reference(joint.observed_values)
        distances = (self.compute_distances(training), self.compute_distances(validation))
        self._network = focus_network(self._network, *examples, distances, stream)
        self._network.requires_grad_(requires_grad=False)
        self._reference = self._create_reference(joint.observed_values)

    def compute_loss(self, simulations: Simulations) -> Tensor:
        """Compute the negative log probability of each target cell of `simulations`, (B, K)."""
        parts = self._generate_predictions(simulations)
        return torch.cat([mixture.compute_loss(intervals) for mixture, intervals in parts], 1)

    def sample_residuals(self, simulations: Simulations) -> Tensor:
        """Sample the latent residuals of the target cells of `simulations`, (B, K).

        They are independent and standard logistic if the model is correct. From a failed cell on,
        they are drawn from that distribution.
        """
        generator = self._stream.generator
        parts = self._generate_predictions(simulations)
        residuals = torch.cat(
            [mixture.sample_residuals(intervals, generator) for mixture, intervals in parts], 1
        )
        has_failed = simulations.new[:, self.target_cells].isnan().cummax(1).values
        has_failed |= simulations.observed.isnan().any(1, keepdim=True)
        return (
            torch.rand_like(residuals, generator=generator).logit(1e-7).where(has_failed, residuals)
        )

    @disable_autocast()
    def transform_residuals(
        self, draw_indices: Tensor, observed: Tensor, residuals: Tensor
    ) -> Tensor:
        """Return the target cells for `residuals`, (B, K), given `observed`, (B, C) or (C,)."""
        unknown = torch.full_like(residuals, torch.nan)
        history = self._create_history(draw_indices, observed, unknown)
        cells = []
        for target, targets in enumerate(torch.arange(residuals.shape[1])[:, None]):
            prediction, mixture = self._predict_cells(history, targets)
            deviations = mixture.compute_quantiles(residuals[:, targets])
            standardized = prediction + self._features.unit[targets] * deviations
            cells.append(self.levels.restore_values(standardized, target))
            self._features.update_history(history, target, cells[-1])
        return torch.cat(cells, 1)

    def compute_distances(self, simulations: Simulations) -> Tensor:
        """Compare what each simulation's observed cells predict with what the observed set does.

        The distance, (B,), ignores all differences between observed cells that do not affect the
        new ones. It is infinite if an observed cell has failed.
        """
        draw_indices, observed, _ = simulations
        path, reference_location, reference_scale = (
            values[draw_indices] for values in self._reference
        )
        location, scale = self._summarize_predictions(draw_indices, observed, path)
        shifts = (location - reference_location).square() / (scale * reference_scale)
        distances = (shifts + (scale / reference_scale).log().square()).sum(1)
        return distances.masked_fill(observed.isnan().any(1), torch.inf)

    def compute_innovations(self, observed: Tensor) -> Tensor:
        """Compute each observed cell's standardized residual given those before it, (..., C)."""
        innovations = torch.zeros_like(observed, dtype=torch.float64)
        inputs = observed[..., self._is_input]
        innovations[..., self._is_input] = self._features.compute_innovations(inputs)
        return innovations

    def compute_components(self, observed: Tensor) -> Tensor:
        """Compute the leading principal components of the `observed` cells, (B, C)."""
        return self._features.compute_components(observed[:, self._is_input])

    def _create_reference(self, observed: Tensor) -> _Reference:
        """Return the reference for the `observed` cells, (C,)."""
        draw_indices = torch.arange(self._draw_count)
        zeros = torch.zeros(self._draw_count, len(self.target_cells)).float()
        path = self.transform_residuals(draw_indices, observed, zeros)
        return _Reference(path, *self._summarize_predictions(draw_indices, observed, path))

    def _create_paths(self, simulations: Simulations) -> Paths:
        parts = [simulations.observed[:, self._is_input], simulations.new[:, self.target_cells]]
        return Paths(simulations.draw_indices, torch.cat(parts, 1))

    def _create_history(self, draw_indices: Tensor, observed: Tensor, path: Tensor) -> History:
        """Join `observed` cells, (B, C) or (C,), and the target cells `path`, (B, K)."""
        observed = observed[..., self._is_input].double().expand(len(draw_indices), -1)
        return self._features.create_history(Paths(draw_indices, torch.cat([observed, path], 1)))

    def _sample_examples(self, paths: Paths, max_count: int) -> Examples:
        target_count = len(self.target_cells)
        subset_size = min(math.ceil(max_count / len(paths.values)), target_count)
        parts = []
        for chunk in zip(
            *(values.split(_SUBSET_SIMULATION_COUNT) for values in paths), strict=True
        ):
            targets = torch.randperm(target_count, generator=self._stream.generator)[:subset_size]
            history = self._features.create_history(Paths(*chunk))
            prediction = self._features.predict_linear(history, targets)
            parts.append(
                (
                    *self._features.compute_features(history, targets, prediction),
                    self._features.compute_context(history),
                    targets.expand_as(prediction),
                    *self._find_intervals(Paths(*chunk), targets, prediction),
                )
            )
        local, distant, context, targets, *intervals = map(torch.cat, zip(*parts, strict=True))
        return Examples(Inputs(local, distant, context), targets, Intervals(*intervals))

    def _find_intervals(self, paths: Paths, targets: Tensor, prediction: Tensor) -> Intervals:
        """Return the intervals of the cells `targets`, relative to their linear `prediction`."""
        values = paths.values[:, self._features.observed_count + targets]
        lower, upper = self.levels.find_intervals(values, targets)
        parts = (lower - prediction, upper - prediction, upper - lower)
        return Intervals(*((part / self._features.unit[targets]).float() for part in parts))

    @disable_autocast()
    def _predict_cells(self, history: History, targets: Tensor) -> tuple[Tensor, LogisticMixture]:
        """Return the linear prediction of the cells `targets`, and the mixture relative to it."""
        prediction = self._features.predict_linear(history, targets)
        inputs: tuple[Tensor, ...] = self._features.compute_features(history, targets, prediction)
        if self._network.input_count > len(inputs):
            inputs = (*inputs, self._features.compute_context(history))
        size = max(1, _CHUNK_SIZE // len(targets))
        chunks = zip(*(values.split(size) for values in inputs), strict=True)
        outputs = torch.cat([self._network(chunk, targets) for chunk in chunks])
        return prediction, LogisticMixture.from_outputs(outputs)

    def _generate_predictions(
        self, simulations: Simulations
    ) -> Iterator[tuple[LogisticMixture, Intervals]]:
        """Yield the distributions and the intervals of consecutive target cells."""
        paths = self._create_paths(simulations)
        history = self._features.create_history(paths)
        for targets in torch.arange(len(self.target_cells)).split(_MAX_CHUNK_CELL_COUNT):
            prediction, mixture = self._predict_cells(history, targets)
            yield mixture, self._find_intervals(paths, targets, prediction)

    def _summarize_predictions(
        self, draw_indices: Tensor, observed: Tensor, path: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the locations and the scales of the compared cells along `path`."""
        history = self._create_history(draw_indices, observed, path)
        prediction, mixture = self._predict_cells(history, self._compared_targets)
        location, scale = mixture.compute_location_and_scale()
        unit = self._features.unit[self._compared_targets]
        return prediction + unit * location, unit * scale


def flag_varying_cells(*parts: Tensor) -> Tensor:
    """Flag the cells that have two distinct values other than NaN in `parts`, each (B, C)."""
    values = torch.cat(parts)
    return values.nan_to_num(torch.inf).amin(0) < values.nan_to_num(-torch.inf).amax(0)
