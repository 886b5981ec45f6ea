"""The adapter for a user's embedding net, for data that are ordered arrays and not sets."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .column_features import Centering


class UserEmbedding(nn.Module):
    """A user's embedding net, applied to sets of one flattened row: (B, 1, F) -> (B, 1, `width`).

    Args:
        rows: Flattened examples, (total, F), which determine the z-scoring.
        net: The embedding net, which is copied.
        shape: The shape of one input of `net`, with F elements.
        z_score: As in sbi: "independent" standardizes each position, "structured" all positions
            together, and "none" or None nothing.
    """

    loc: Tensor
    scale: Tensor

    def __init__(
        self, rows: Tensor, net: nn.Module, shape: Sequence[int], z_score: str | None
    ) -> None:
        super().__init__()
        self.net = copy.deepcopy(net).to(rows.device, torch.float32)
        self.shape = tuple(shape)
        is_z_scored = z_score not in (None, "none")
        is_structured = z_score == "structured"
        # With a single column, `Centering` uses one offset for all positions. With zero rows, it
        # uses no offset.
        centering_rows = rows.reshape(-1, 1) if is_structured else rows
        self.centering = Centering(centering_rows if is_z_scored else centering_rows[:0])
        centered = self.centering(rows)
        loc = torch.zeros_like(centered[0])
        scale = torch.ones_like(centered[0])
        if is_z_scored:
            axes = (0, 1) if is_structured else (0,)
            loc = loc + centered.nanmean(axes).nan_to_num(0.0)
            sd = (centered - loc).square().nanmean(axes).sqrt()
            scale = scale * sd.where(sd > 0, 1.0)
        self.register_buffer("loc", loc)
        self.register_buffer("scale", scale)
        self.eval()
        with torch.no_grad():
            self.width: int = self(rows[:2, None]).shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        x = (self.centering(x) - self.loc) / self.scale
        return self.net(x.reshape(-1, *self.shape)).reshape(len(x), 1, -1)
