"""Mixtures of logistic distributions, which describe one cell given the cells before it."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

#: The locations and the log scales of the components at zero outputs, which must differ.
_INITIAL_OFFSETS = (-0.7, 0.7, 0.0)
_INITIAL_LOG_SCALES = (-0.2, -0.2, 0.1)
#: A shared location and log scale, and a logit, an offset and a log scale for each component.
OUTPUT_COUNT = 2 + 3 * len(_INITIAL_OFFSETS)
#: The scale of a logistic distribution with unit variance.
_LOGISTIC_SCALE = math.sqrt(3) / math.pi
_MAX_LOG_SCALE = 7.0
_RELATIVE_WIDTH_RANGE = (1e-20, 30.0)
_BISECTION_STEP_COUNT = 16


class Intervals(NamedTuple):
    """Intervals, with a separate `width`, which float32 cannot recover from their ends."""

    lower: Tensor
    upper: Tensor
    width: Tensor


class LogisticMixture(NamedTuple):
    """A batch of mixtures. The first axis of each field is that of the components."""

    log_weights: Tensor
    locations: Tensor
    scales: Tensor

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> Self:
        """Create mixtures from a network's (..., `OUTPUT_COUNT`) outputs."""
        outputs = outputs.movedim(-1, 0).contiguous()
        logits, offsets, log_scales = outputs[2:].chunk(3)
        initial = outputs.new_tensor([_INITIAL_OFFSETS, _INITIAL_LOG_SCALES])
        initial_offsets, initial_log_scales = initial.view(2, -1, *[1] * (outputs.ndim - 1))
        log_scales = torch.cat([outputs[1:2], outputs[1] + log_scales + initial_log_scales])
        scales = _LOGISTIC_SCALE * log_scales.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
        locations = outputs[0] + scales[0] * (offsets + initial_offsets)
        return cls(logits.log_softmax(0), locations, scales[1:])

    def compute_loss(self, intervals: Intervals) -> Tensor:
        """Compute the negative log probability of `intervals`."""
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), for any width b - a.
        log_tails = F.logsigmoid(self._standardize(intervals.upper)) + F.logsigmoid(
            -self._standardize(intervals.lower)
        )
        relative_width = (intervals.width / self.scales).clamp(*_RELATIVE_WIDTH_RANGE)
        return -(self.log_weights + log_tails + (-(-relative_width).expm1()).log()).logsumexp(0)

    def sample_residuals(self, intervals: Intervals, generator: torch.Generator) -> Tensor:
        """Return the logit of a uniform draw between the probabilities of each interval's ends."""
        ends = torch.stack([self._standardize(end) for end in intervals[:2]])
        uniform = torch.rand(intervals.width.shape, generator=generator, dtype=ends.dtype)
        log_weights = torch.stack([uniform.log(), (-uniform).log1p()])[:, None] + self.log_weights
        log_below = (log_weights + F.logsigmoid(ends)).logsumexp((0, 1))
        return log_below - (log_weights + F.logsigmoid(-ends)).logsumexp((0, 1))

    def compute_quantiles(self, residuals: Tensor) -> Tensor:
        """Return the quantiles at the probabilities sigmoid(`residuals`)."""
        # The reflection moves each probability to the lower tail, where float32 resolves it.
        sign = torch.where(residuals > 0, -1.0, 1.0).to(residuals)
        locations = sign * self.locations
        low, high = (locations - self.scales * residuals.abs()).aminmax(dim=0)
        probabilities = (-residuals.abs()).sigmoid()
        weights = self.log_weights.exp()
        step = high - low
        for _ in range(_BISECTION_STEP_COUNT):
            step = step / 2
            cdf = (weights * ((low + step - locations) / self.scales).sigmoid()).sum(0)
            low = low.addcmul(step, cdf < probabilities)
        return sign * (low + step / 2)

    def compute_location_and_scale(self) -> tuple[Tensor, Tensor]:
        """Return the mean, and a measure of the spread to which rare components add little."""
        weights = self.log_weights.exp()
        mean = (weights * self.locations).sum(0)
        return mean, (weights * self.scales.hypot((self.locations - mean) / 2).log()).sum(0).exp()

    def _standardize(self, values: Tensor) -> Tensor:
        return (values - self.locations) / self.scales
