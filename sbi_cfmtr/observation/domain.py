"""The range of valid predictions in each measured column, and its map to the real line."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.precision import copy_to_device

_MIN_PREDICTION = 1e-30
#: The smallest distance from 1 that float32 resolves.
MIN_COMPLEMENT = 2.0**-24


class PredictionDomain(NamedTuple):
    """The bounds of (..., V) predictions. Each field has one flag, or one for each column.

    The link of a column is the identity, the logarithm if it is not negative, or the logit if it
    is a probability.

    Attributes:
        is_non_negative: Whether the prediction is at least 0.
        is_probability: Whether it is also at most 1.
    """

    is_non_negative: tuple[bool, ...] = (False,)
    is_probability: tuple[bool, ...] = (False,)

    def create_masks(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return both fields as boolean tensors on the device of `like`."""
        is_non_negative, is_probability = (copy_to_device(flags, like).bool() for flags in self)
        return is_non_negative, is_probability

    def clamp_prediction(self, prediction: Tensor) -> Tensor:
        """Clamp `prediction` to the bounds of its columns."""
        if not any(self.is_non_negative):
            return prediction
        lower = [0.0 if flag else -torch.inf for flag in self.is_non_negative]
        upper = [1.0 if flag else torch.inf for flag in self.is_probability]
        return prediction.clamp(*copy_to_device([lower, upper], prediction))

    def apply_link(self, prediction: Tensor) -> Tensor:
        """Map `prediction` to the real line."""
        is_non_negative, _ = self.create_masks(prediction)
        return self._to_odds(prediction).log().where(is_non_negative, prediction)

    def invert_link(self, linked: Tensor) -> Tensor:
        """Invert `apply_link`."""
        is_non_negative, is_probability = self.create_masks(linked)
        return linked.sigmoid().where(is_probability, linked.exp().where(is_non_negative, linked))

    def compute_inverse_link_slope(self, prediction: Tensor) -> Tensor:
        """Compute the derivative of `invert_link` where its result is `prediction`."""
        is_non_negative, is_probability = self.create_masks(prediction)
        return prediction.where(is_non_negative, 1) * (1 - prediction).where(is_probability, 1)

    def add_difference(self, base: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Return `base` + `first` - `second` on the scale of the link."""
        is_non_negative, is_probability = self.create_masks(base)
        odds = self._to_odds(base) * (self._to_odds(first) / self._to_odds(second))
        bounded = (odds / (1 + odds)).where(is_probability, odds)
        return bounded.where(is_non_negative, base + (first - second))

    def _to_odds(self, prediction: Tensor) -> Tensor:
        """Return the positive `prediction`, or its odds in a column of probabilities."""
        _, is_probability = self.create_masks(prediction)
        complement = torch.where(is_probability, (1 - prediction).clamp(min=MIN_COMPLEMENT), 1)
        return prediction.clamp(min=_MIN_PREDICTION) / complement
