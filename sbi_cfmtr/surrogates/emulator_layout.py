"""The two layouts of the row emulator's network, and its output layers."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

_HEAD_INITIAL_GAIN = 0.1
#: Up to this number of rows, the full layout memorizes the noise before it has learned the mean.
_MAX_COMPACT_ROW_COUNT = 20_000


class EmulatorLayout(NamedTuple):
    """The size of the emulator's network, and the relative speeds at which its outputs learn.

    Attributes:
        width: The size of the hidden state.
        log_sd_gain: The factor on the weights that make the noise's scale depend on the input.
        component_gain: The factor on the weights that make the noise's shape depend on the input.
        bias_gain: The factor on the biases, which give the scale and shape that all rows share.
        uses_soap: Whether SOAP optimizes the hidden matrices too.
    """

    width: int
    log_sd_gain: float
    component_gain: float
    bias_gain: float
    uses_soap: bool


FULL_LAYOUT = EmulatorLayout(128, 1.0, 1.0, 1.0, uses_soap=False)
#: It learns a mean and one noise distribution for all inputs first.
COMPACT_LAYOUT = EmulatorLayout(48, 0.1, 0.02, 8.0, uses_soap=True)


def select_layout(row_count: int) -> EmulatorLayout:
    """Return the layout for `row_count` training rows."""
    return COMPACT_LAYOUT if row_count <= _MAX_COMPACT_ROW_COUNT else FULL_LAYOUT


def read_layout(weights: dict[str, Tensor]) -> EmulatorLayout:
    """Return the layout of an emulator's `state_dict`."""
    return COMPACT_LAYOUT if len(weights["read.weight"]) == COMPACT_LAYOUT.width else FULL_LAYOUT


class OutputLayer(nn.Linear):
    """A linear layer with a factor on the weights of each output, and one on the biases."""

    weight_gains: Tensor

    def __init__(self, layout: EmulatorLayout, weight_gains: list[float]) -> None:
        super().__init__(layout.width, len(weight_gains))
        self._bias_gain = layout.bias_gain
        self.register_buffer("weight_gains", torch.tensor(weight_gains)[:, None], persistent=False)
        with torch.no_grad():
            self.weight.mul_(_HEAD_INITIAL_GAIN)
            self.bias.zero_()

    def forward(self, input: Tensor) -> Tensor:
        """Map (R, H) to (R, M), with the values of each output adjacent in memory."""
        bias = self._bias_gain * self.bias[:, None]
        return torch.addmm(bias, self.weight_gains * self.weight, input.T).T
