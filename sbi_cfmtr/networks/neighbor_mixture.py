"""A mixture of autoregressions, whose likelihoods summarize the dependence within a set.

The posterior's loss has one target for each set, which is too weak a signal to learn accurate
filters. This mixture is fitted beforehand by its own likelihood, which has a term for each row.
Its components then span the simulated correlation structures, so their likelihoods and scales are
nearly sufficient statistics of a Gaussian process. They are only features, so the posterior does
not assume that the mixture is correct.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import create_scaled_linear

_COMPONENT_COUNT = 8
_HIDDEN_WIDTH = 64
_OUTPUT_WEIGHT_GAIN = 0.1
#: The initial logits of the mean reversion range from this to its negative.
_MAX_REVERSION_LOGIT = 2
#: The initial weights of the neighbors are this inverse power of the distance.
_DISTANCE_POWER = 2
#: The score of an absent neighbor. With -inf, the softmax of the first row would be NaN.
_ABSENT_SCORE = -1e4
_MIN_WEIGHT_SUM = 1e-6
_MAX_LOG_GAIN = 8
_MAX_INNOVATION = 1e9
_MIN_VARIANCE = 1e-12
_MIN_STATISTIC_SD = 1e-2


class Neighborhoods(NamedTuple):
    """Each row's K neighbors and C values, in units of their typical differences.

    Attributes:
        values: The row's own values, (B, N, C), with NaN for padding and missing cells.
        differences: Those minus the neighbors' values, (B, N, K, C), with 0 for a missing pair.
        is_missing: Whether a pair is missing, (B, N, K, C).
        log_distances: The log distances of the neighbors, (B, N, K), with 0 for an absent one.
        is_absent: Whether a neighbor is absent, (B, N, K).
        geometry: The features of the neighbors' positions, (B, N, G).
    """

    values: Tensor
    differences: Tensor
    is_missing: Tensor
    log_distances: Tensor
    is_absent: Tensor
    geometry: Tensor

    def average_differences(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Average the differences with the softmax of each of M filters' (B, N, K, M) `scores`.

        Returns:
            The averages over the pairs that are not missing, and the sums of those pairs' weights,
            both (B, N, C, M).
        """
        weights = scores.masked_fill(self.is_absent[..., None], _ABSENT_SCORE).softmax(-2)
        terms = torch.cat([self.differences, ~self.is_missing], -1)
        sums, weight_sums = (terms.mT @ weights).chunk(2, -2)
        return sums / weight_sums.clamp(min=_MIN_WEIGHT_SUM), weight_sums


class AutoregressionMixture(nn.Module):
    """Normal models of a value given its neighbors: `Neighborhoods` -> (B, `width`).

    Each component has a free scale for each set and value. Its weights depend on the neighbors'
    positions, as in kriging. `input_weight` and `output_weight` are buffers, so the training of
    the posterior does not change them. Their last columns are the biases.

    Args:
        geometry_width: The size G of `Neighborhoods.geometry`.
        neighbor_count: The number K of neighbors.
        value_count: The number C of values in a row.
    """

    input_weight: Tensor
    output_weight: Tensor
    loc: Tensor
    scale: Tensor

    def __init__(self, geometry_width: int, neighbor_count: int, value_count: int) -> None:
        super().__init__()
        self.width = 2 * value_count * _COMPONENT_COUNT
        output_count = (neighbor_count + 2) * _COMPONENT_COUNT
        input_layer = nn.Linear(geometry_width + 1, _HIDDEN_WIDTH)
        output_layer = create_scaled_linear(_HIDDEN_WIDTH + 1, output_count, _OUTPUT_WEIGHT_GAIN)
        self.register_buffer("input_weight", input_layer.weight.detach())
        self.register_buffer("output_weight", output_layer.weight.detach())
        self.register_buffer("loc", torch.zeros(self.width))
        self.register_buffer("scale", torch.ones(self.width))

    def forward(self, neighborhoods: Neighborhoods) -> Tensor:
        return 2 * ((self._compute_statistics(neighborhoods) - self.loc) / self.scale / 2).asinh()

    def compute_loss(self, neighborhoods: Neighborhoods) -> Tensor:
        """Compute the negative profile log likelihood per value, up to a constant."""
        _, log_likelihoods = self._evaluate_components(neighborhoods)
        value_count = (~neighborhoods.values.isnan()).sum().clamp(min=1)
        return -log_likelihoods.logsumexp(-1).sum() / value_count

    @torch.no_grad()
    def fit_scaling(self, batches: list[Neighborhoods]) -> None:
        """Standardize the outputs on the sets of `batches`."""
        statistics = torch.cat([self._compute_statistics(batch) for batch in batches])
        sd, mean = torch.std_mean(statistics, 0, correction=0)
        self.loc.copy_(mean)
        self.scale.copy_(sd.clamp(min=_MIN_STATISTIC_SD))

    def _compute_statistics(self, neighborhoods: Neighborhoods) -> Tensor:
        log_scales, log_likelihoods = self._evaluate_components(neighborhoods)
        # Near the maximum of the likelihood, this root is proportional to the distance from it.
        distances = log_likelihoods.log_softmax(-1).neg().sqrt()
        return torch.cat([log_scales, distances], -1).flatten(1)

    def _evaluate_components(self, neighborhoods: Neighborhoods) -> tuple[Tensor, Tensor]:
        """Return each component's best log scale and its log likelihood there, both (B, C, M)."""
        values = neighborhoods.values[..., None]
        log_distances = neighborhoods.log_distances[..., None]
        hidden = F.gelu(_apply_affine(neighborhoods.geometry, self.input_weight))
        outputs = _apply_affine(hidden, self.output_weight).unflatten(-1, (-1, _COMPONENT_COUNT))
        scores, logits, log_gains = outputs.split([log_distances.shape[-2], 1, 1], -2)
        averages, weight_sums = neighborhoods.average_differences(
            scores - _DISTANCE_POWER * log_distances
        )
        # The initial components range from independent values to a Brownian motion.
        fractions = torch.linspace(0, 1, _COMPONENT_COUNT, dtype=scores.dtype, device=scores.device)
        log_nearest = log_distances[:, :, :1]
        reversions = (logits + log_nearest + _MAX_REVERSION_LOGIT * (1 - 2 * fractions)).sigmoid()
        reversions = reversions.where(weight_sums >= _MIN_WEIGHT_SUM, 1.0)
        log_gains = (log_gains - fractions * log_nearest / 2).clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)
        # The averages are 0 for padding and for a missing cell, and so are the innovations.
        innovations = averages + reversions * (values.nan_to_num(0.0) - averages)
        innovations = innovations.clamp(-_MAX_INNOVATION, _MAX_INNOVATION) * log_gains.exp()
        is_present = ~values.isnan()
        counts = is_present.sum(1)
        variances = innovations.square().sum(1) / counts.clamp(min=1)
        log_scales = (variances + _MIN_VARIANCE).log() / 2
        return log_scales, (log_gains * is_present).sum(1) - counts * log_scales


def _apply_affine(inputs: Tensor, weight: Tensor) -> Tensor:
    return F.linear(inputs, weight[:, :-1], weight[:, -1])
