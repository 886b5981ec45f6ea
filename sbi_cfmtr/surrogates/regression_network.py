"""A network that predicts the noise-free output of a model for one row."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..networks.column_features import ColumnFeatures
from ..networks.layers import GatedBlock, create_scaled_linear
from ..networks.protocols import TrainableModel
from ..networks.stored_names import register_stored_names
from ..networks.warp import compute_scaled_cdf
from ..numerics.precision import disable_autocast
from ..numerics.random import RandomStream
from ..numerics.resolution import compute_median_and_spread
from ..observation.domain import MIN_COMPLEMENT
from ..problem.inverse_problem import InverseProblem

_OUTPUT_INITIAL_GAIN = 0.1
#: A logarithmic column is linear below this fraction of the smallest detectable prediction, which
#: is the smallest one that exceeds `_DETECTABLE_SDS` standard deviations of its noise.
_OFFSET_FRACTION = 0.01
_DETECTABLE_SDS = 0.3
#: The smallest prediction of a logarithmic column, relative to its offset.
_MIN_RELATIVE_PREDICTION = 1e-3
_MAX_LOG_PREDICTION = 700.0
#: The keys of the attributes in model files and checkpoints.
_STORED_NAMES = {
    "offset": "offset",
    "center": "center",
    "spread": "spread",
    "is_probability": "is_probability",
    "design_features": "design_features",
    "input_layer": "input_layer",
    "blocks": "blocks",
    "output_layer": "output_layer",
}


class OutputScale(NamedTuple):
    """The standardization of each of the V columns of a model's output, in float64.

    A column y with a positive `offset` is first replaced by log(y + `offset`), or by
    log((y + `offset`) / (1 - y + `offset`)) where `is_probability`, which is None if no column is.
    """

    offset: Tensor
    center: Tensor
    spread: Tensor
    is_probability: Tensor | None = None

    def encode_values(self, values: Tensor) -> Tensor:
        """Standardize (..., V) predictions."""
        odds = self._add_offset(values) / self._compute_complement(values)
        return (odds.log().where(self.offset > 0, values) - self.center) / self.spread

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        """Invert `encode_values`."""
        transformed = self.center + self.spread * outputs
        positive = transformed.clamp(max=_MAX_LOG_PREDICTION).exp() - self.offset
        minimum = _MIN_RELATIVE_PREDICTION * self.offset
        if self.is_probability is not None:
            probability = (1 + 2 * self.offset) * transformed.sigmoid() - self.offset
            maximum = 1 - minimum.clamp(min=MIN_COMPLEMENT)
            positive = probability.minimum(maximum).where(self.is_probability, positive)
        return positive.maximum(minimum).where(self.offset > 0, transformed)

    def compute_weights(
        self, task: InverseProblem, values: Tensor, theta: Tensor, design: Tensor
    ) -> Tensor:
        """Return the noise sds that one standardized unit is worth at (B, N, V) `values`.

        They ignore censoring, since a weight of 0 beyond a limit would let the network predict
        any value there.
        """
        is_logarithmic = self.offset > 0
        interior = values.maximum(self.offset).where(is_logarithmic, values)
        if self.is_probability is not None:
            interior = interior.minimum(1 - self.offset).where(self.is_probability, interior)
        model = task.observation_model.uncensored
        information = model.compute_sqrt_information(interior, theta.double(), design)
        slopes = self._add_offset(values) * self._compute_complement(values)
        return (information * (self.spread * slopes.where(is_logarithmic, 1))).nan_to_num(0.0, 0.0)

    def _add_offset(self, values: Tensor) -> Tensor:
        """Return a positive sum, also for a negative value that the scale was not fitted to."""
        return (values + self.offset).maximum(_MIN_RELATIVE_PREDICTION * self.offset)

    def _compute_complement(self, values: Tensor) -> Tensor | float:
        """Return 1 - `values` + `offset` in the columns of probabilities, and otherwise 1."""
        if self.is_probability is None:
            return 1.0
        return (1 - values + self.offset).where(self.is_probability, 1)


def fit_output_scale(
    task: InverseProblem, values: Tensor, theta: Tensor, design: Tensor
) -> OutputScale:
    """Fit the scale of (B, N, V) `values` at (B, D) `theta` and a (B, N, E) `design`.

    A column is logarithmic if it is not negative and its noise grows with it, as that of counts
    does. A generic noise model draws from the global generators.
    """
    model = task.observation_model.uncensored
    values = values.double()
    information = model.compute_sqrt_information(values, theta.double(), design).expand_as(values)
    values = values.flatten(0, 1)
    information = information.flatten(0, 1)
    is_non_negative, is_probability = model.domain.create_masks(values)
    distances = values.minimum(1 - values).where(is_probability, values)  # From the nearest bound.
    signal_to_noise = distances * information
    has_relative_noise = _compute_log_spread(signal_to_noise) < 2 * _compute_log_spread(information)
    is_logarithmic = (values >= 0).all(0) & (has_relative_noise | is_non_negative)
    detectable = distances.where(signal_to_noise >= _DETECTABLE_SDS, distances.amax(0)).amin(0)
    offset = _OFFSET_FRACTION * detectable * is_logarithmic
    probability_mask = is_probability.expand_as(offset) if is_probability.any() else None
    scale = OutputScale(offset, torch.zeros_like(offset), torch.ones_like(offset), probability_mask)
    transformed = scale.encode_values(values)
    center, spread = compute_median_and_spread(transformed)
    spread = spread.where(spread > 0, transformed.std(0))
    return scale._replace(center=center, spread=spread.where(spread > 0, 1))


def _compute_log_spread(values: Tensor) -> Tensor:
    """Return the mean absolute deviation of the finite logarithms of (M, V) `values`, (V,)."""
    logarithms = values.log().nan_to_num(torch.nan, torch.nan, torch.nan)
    return (logarithms - logarithms.nanmean(0)).abs().nanmean(0)


class RegressionNetwork(TrainableModel):
    """A residual network from normalized parameters and one design row to the model's output.

    It trains on rows of (design..., standardized values..., weights...), with a Huber loss in
    standard deviations of the noise. It always computes in float32, because the noise may be far
    below the resolution of bfloat16.

    Args:
        dim: The number of normalized parameters.
        design_rows: Example designs, (M, E), which determine the scale of each column.
        scale: The standardization of the output.
        width: The size of the hidden state.
        depth: The number of residual blocks.
    """

    weight_decay_factor = 0.03
    validation_scales = (1.0,)

    offset: Tensor
    center: Tensor
    spread: Tensor
    is_probability: Tensor | None

    def __init__(
        self, dim: int, design_rows: Tensor, scale: OutputScale, width: int, depth: int
    ) -> None:
        super().__init__()
        self.design_features = ColumnFeatures(design_rows) if design_rows.shape[1] else None
        design_width = self.design_features.width if self.design_features else 0
        self.input_layer = nn.Linear(2 * dim + design_width, width)
        self.blocks = nn.Sequential(*(GatedBlock(width) for _ in range(depth)))
        self.output_layer = create_scaled_linear(width, len(scale.center), _OUTPUT_INITIAL_GAIN)
        self.to(torch.float32)  # Independent of torch's default dtype.
        for name in ("offset", "center", "spread"):
            self.register_buffer(name, getattr(scale, name).double().clone())
        mask = scale.is_probability
        self.register_buffer("is_probability", None if mask is None else mask.clone())
        register_stored_names(self, _STORED_NAMES)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor], dim: int, design_count: int) -> Self:
        """Create the network whose `state_dict` is `weights`, for `design_count` columns."""
        column_count, width = weights["output_layer.weight"].shape
        depth = len({key.split(".")[1] for key in weights if key.startswith("blocks.")})
        scale = OutputScale(*torch.ones(3, column_count))._replace(
            is_probability=weights.get("is_probability")
        )
        network = cls(dim, torch.zeros(2, design_count), scale, width, depth)
        network.load_state_dict(weights)
        return network

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.center.device

    @property
    def output_scale(self) -> OutputScale:
        """The standardization of the output."""
        return OutputScale(self.offset, self.center, self.spread, self.is_probability)

    @disable_autocast()
    def forward(self, z: Tensor, design: Tensor) -> Tensor:
        """Predict the standardized output: (B, D), (B, N, E) -> (B, N, V)."""
        z = z.float()
        features = torch.cat([z, compute_scaled_cdf(z)], -1)[:, None]
        features = features.expand(-1, design.shape[1], -1)
        if self.design_features is not None:
            features = torch.cat([features, self.design_features(design)], -1)
        return self.output_layer(self.blocks(self.input_layer(features)))

    def compute_training_loss(
        self, z: Tensor, x: Tensor, *, padded: bool, stream: RandomStream
    ) -> Tensor:
        """Return the mean Huber loss of each simulation's cells, (B,)."""
        column_count = len(self.center)
        design, expected, weights = x.tensor_split([-2 * column_count, -column_count], -1)
        errors = (self(z, design) - expected.float()) * weights.float()
        return F.huber_loss(errors, torch.zeros_like(errors), reduction="none").mean((1, 2))

    def compute_validation_loss(
        self, z: Tensor, x: Tensor, *, padded: bool, stream: RandomStream
    ) -> Tensor:
        """Return the training loss, (B, 1)."""
        return self.compute_training_loss(z, x, padded=padded, stream=stream)[:, None]

    def apply_scale(self, scale: float) -> None:
        """Do nothing, as `validation_scales` has only 1."""

    def list_edge_modules(self) -> list[nn.Module]:
        """Return the entire network, since SOAP reaches a lower regression error than Muon."""
        return [self]
