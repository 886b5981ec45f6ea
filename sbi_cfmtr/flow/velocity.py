"""The velocity field that transports the whitened posterior (t = 0) to noise (t = 1)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..networks.layers import GatedBlock, create_scaled_linear
from ..networks.stored_names import register_stored_names
from ..networks.warp import compute_scaled_cdf
from ..numerics.precision import create_autocast_context, get_constant, select_matmul_dtype
from .gaussian_head import WarpedGaussian

#: The angle of the path at t = 1, in radians. The network predicts the velocity per radian.
PATH_ANGLE = math.pi / 2
_TIME_FREQUENCIES = (1.0, 2.0, 4.0, 8.0)
_ROW_WEIGHT_GAIN = 0.1
#: Scales the last layer, whose updates would otherwise exceed the small residual that it learns.
_READOUT_GAIN = 0.3


class Condition(NamedTuple):
    """The encoding of B sets, which is reused for all evaluations of the velocity field.

    Attributes:
        gaussian: The distributions that define the whitened coordinates.
        bias: The bias of the first layer, (B, H).
        readout: The last layer, (B, M, H) -> (B, M, D).
    """

    gaussian: WarpedGaussian
    bias: Tensor
    readout: Callable[[Tensor], Tensor]


def interpolate_path(u: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Return the point at time `t` on the path from `u` to `noise`, and its velocity per radian.

    The path is a quarter circle, which preserves a standard normal distribution. The field is
    therefore zero where the Gaussian head is exact, and learns only the residual.
    """
    cos = (t * PATH_ANGLE).cos()
    sin = (t * PATH_ANGLE).sin()
    return cos * u + sin * noise, cos * noise - sin * u


def create_time_features(t: Tensor) -> Tensor:
    """Return the Fourier features of a scalar or (..., 1) time `t`, (..., 8)."""
    phases = t * get_constant(_TIME_FREQUENCIES, t) * PATH_ANGLE
    return torch.cat([phases.sin(), phases.cos()], -1)


class VelocityField(nn.Module):
    """A residual network of the point, the time and the set, that predicts velocity per radian.

    Each row adds to the last layer's weights along its measurement directions, in which a
    nonlinear constraint curves the posterior. The cost of an evaluation is independent of the
    row count.

    Args:
        dim: The dimension D of a point.
        width: The size H of the hidden state and of the set's summary.
        depth: The number of residual blocks.
        row_width: The size of a row's hidden state in the encoder.
        rank: The number of measurement directions for each row.
    """

    def __init__(self, dim: int, width: int, depth: int, row_width: int, rank: int) -> None:
        super().__init__()
        self.summary_layer = nn.Linear(width + 3 * dim, width)
        self.row_layer = create_scaled_linear(row_width, rank * width, _ROW_WEIGHT_GAIN)
        self.point_layer = nn.Linear(3 * dim, width, bias=False)
        self.time_layer = nn.Linear(2 * len(_TIME_FREQUENCIES), width, bias=False)
        self.blocks = nn.ModuleList(GatedBlock(width) for _ in range(depth))
        self.readout = nn.Parameter(torch.zeros(2, width, dim))
        register_stored_names(
            self,
            {
                "summary_layer": "from_summary",
                "row_layer": "from_row",
                "point_layer": "from_point",
                "time_layer": "from_time",
            },
        )

    def create_condition(
        self, gaussian: WarpedGaussian, directions: Tensor, summary: Tensor, rows: Tensor
    ) -> Condition:
        """Combine the outputs of the Gaussian head and the set encoder.

        No gradient of the field reaches `gaussian` or `directions`.
        """
        gaussian = gaussian.detach()
        directions = directions.detach()
        statistics = [gaussian.mean, gaussian.log_scales, gaussian.warp.blend[:, 0]]
        bias = self.summary_layer(torch.cat([summary, *statistics], -1))
        with create_autocast_context(rows.device, enabled=self.training):
            row_weights = self.row_layer(rows).view(len(rows), directions.shape[1], -1).float()
        shared_weights = self.readout.transpose(0, 1).flatten(1)

        def combine_outputs(shared_outputs: Tensor, row_outputs: Tensor) -> Tensor:
            u_velocity, w_velocity = shared_outputs.chunk(2, -1)
            # An axis of w corresponds to a column of the inverse root in u.
            velocity = row_outputs @ directions + w_velocity @ gaussian.inverse_root.mT + u_velocity
            return _READOUT_GAIN * velocity

        def apply_readout(hidden: Tensor) -> Tensor:
            return combine_outputs(hidden @ shared_weights, hidden @ row_weights.mT)

        if self.training:  # With few points for each set, the factored form is cheaper.
            return Condition(gaussian, bias, apply_readout)
        matrix = combine_outputs(shared_weights, row_weights.mT.contiguous()).mT
        # A product with few columns is several times slower than its transpose.
        return Condition(gaussian, bias, lambda hidden: (matrix.to(hidden) @ hidden.mT).mT)

    @torch.no_grad()
    def scale_output(self, factor: float) -> None:
        """Multiply the field by `factor`, in place."""
        for weight in (self.readout, *self.row_layer.parameters()):
            weight.mul_(factor)

    def forward(
        self, u: Tensor, t: Tensor, condition: Condition, *, mixed_precision: bool = False
    ) -> Tensor:
        """Evaluate the field at (B, M, D) points `u` and a scalar or (B, M, 1) time `t`.

        With `mixed_precision`, the hidden layers use bfloat16 if the device supports it.
        """
        hidden = self._apply_first_layer(u, condition.gaussian.to_warped(u), t, condition)
        with create_autocast_context(u.device, enabled=mixed_precision):
            if mixed_precision:
                hidden = hidden.to(select_matmul_dtype(u.device))
            for block in self.blocks:
                hidden = block(hidden)
        return condition.readout(hidden.float())

    def _apply_first_layer(self, u: Tensor, w: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Embed `t`, and the point as u, as w and as its CDF, which locates the prior's bounds."""
        offset = condition.bias[:, None] + self.time_layer(create_time_features(t))
        return self.point_layer(torch.cat([u, w, compute_scaled_cdf(w)], -1)).add_(offset)
