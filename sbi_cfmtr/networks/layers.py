"""Layers that the flow and the row emulator have in common."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .stored_names import register_stored_names


def create_scaled_linear(input_count: int, output_count: int, gain: float) -> nn.Linear:
    """Create a linear layer with zero bias, and the default initial weights times `gain`."""
    layer = nn.Linear(input_count, output_count)
    with torch.no_grad():
        layer.weight.mul_(gain)
        layer.bias.zero_()
    return layer


class GatedBlock(nn.Module):
    """A residual block with layer normalization and a gated linear unit: (..., H) -> (..., H).

    The velocity toward a narrow, curved posterior is a distance times a direction, which a
    product represents more easily than a sum.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        unit_count = (width + 1) // 2
        self.input_layer = nn.Linear(width, 2 * unit_count)
        self.output_layer = nn.Linear(unit_count, width)
        register_stored_names(self, {"input_layer": "inner", "output_layer": "outer"})

    def forward(self, hidden: Tensor) -> Tensor:
        # With more than two axes, each linear layer would add views and copies to the graph.
        rows = hidden.reshape(-1, hidden.shape[-1])
        gate, value = self.input_layer(F.layer_norm(rows, rows.shape[-1:])).chunk(2, -1)
        # On a strided view, silu is several times slower.
        update = self.output_layer(F.silu(gate.contiguous()) * value)
        return update.to(rows).add_(rows).view(hidden.shape)
