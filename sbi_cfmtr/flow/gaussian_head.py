"""The warped Gaussian that preconditions the flow, and the layers that predict it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..networks.layers import create_scaled_linear
from ..networks.stored_names import register_stored_names
from ..networks.warp import MAX_BLEND, Warp, compute_scaled_cdf

_MAX_MEASUREMENTS_PER_ROW = 4
_MEASUREMENT_WEIGHT_GAIN = 0.3
_LOG_GAIN_OFFSET = 0.5
_MAX_ESTIMATE_LOG_GAIN = 5
_MAX_HEAD_LOG_GAIN = 8
_MAX_LOG_DIAGONAL = 12
_MIN_PRECISION = 1e-3
_RELATIVE_RIDGE = 1e-5
#: Initializes the warp near the identity.
_BLEND_LOGIT_OFFSET = 2


class WarpedGaussian(NamedTuple):
    """B distributions of z that are normal in w = `warp`(z), and standard normal in u.

    Attributes:
        mean: The means of w, (B, D).
        precision_root: The lower Cholesky factors of the precisions of w, (B, D, D).
        inverse_root: Their inverses, (B, D, D).
        warp: The map from z to w.
    """

    mean: Tensor
    precision_root: Tensor
    inverse_root: Tensor
    warp: Warp

    @property
    def log_scales(self) -> Tensor:
        """The terms of the log determinant of du/dw, (B, D)."""
        return self.precision_root.diagonal(dim1=1, dim2=2).log()

    def to_whitened(self, z: Tensor) -> Tensor:
        """Map (B, M, D) points z to u."""
        return (self.warp(z) - self.mean[:, None]) @ self.precision_root

    def to_warped(self, u: Tensor) -> Tensor:
        """Map (B, M, D) points u to w."""
        return torch.baddbmm(self.mean[:, None], u, self.inverse_root)

    def from_whitened(self, u: Tensor) -> Tensor:
        """Map (B, M, D) points u to z."""
        return self.warp.compute_inverse(self.to_warped(u))

    def compute_log_det(self, z: Tensor) -> Tensor:
        """Compute the log determinant of du/dz, (B, M)."""
        return self.warp.compute_slope(z).log().sum(-1) + self.log_scales.sum(-1, keepdim=True)

    def detach(self) -> "WarpedGaussian":
        """Return the same distributions, detached from the autograd graph."""
        return WarpedGaussian(
            self.mean.detach(),
            self.precision_root.detach(),
            self.inverse_root.detach(),
            Warp(self.warp.blend.detach()),
        )


class LeastSquaresEstimate(nn.Module):
    """A layer that solves the linearized problem, and adds the solution to each row's state.

    It follows the encoder's first block, so that later blocks can linearize around the solution,
    as a Gauss-Newton step does. Attention learns this slowly, since it needs a matrix inverse.

    Args:
        dim: The dimension D of z.
        rank: The number of linear measurements for each row.
        row_width: The size H of a row's hidden state.
    """

    def __init__(self, dim: int, rank: int, row_width: int) -> None:
        super().__init__()
        self.dim = dim
        self.measurement_layer = _create_measurement_layer(dim, rank, row_width)
        self.feedback_layer = nn.Linear(3 * dim, row_width)
        register_stored_names(self, {"measurement_layer": "from_row", "feedback_layer": "to_rows"})

    def forward(self, rows: Tensor, row_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated hidden states, (B, N, H), and the estimate of z, (B, D)."""
        dim = self.dim
        measurements = _to_measurements(
            self.measurement_layer(rows), row_mask, dim, _MAX_ESTIMATE_LOG_GAIN
        )
        precision, right_hand_side = (measurements[..., :dim].mT @ measurements).split([dim, 1], -1)
        diagonal = precision.diagonal(dim1=1, dim2=2).detach()
        # The prior adds a unit precision. The ridge keeps it above the rounding error.
        precision = precision + (1 + _RELATIVE_RIDGE * diagonal).diag_embed()
        estimate = torch.linalg.solve_ex(precision, right_hand_side).result[..., 0]
        feedback = torch.cat([estimate, compute_scaled_cdf(estimate), (1 + diagonal).rsqrt()], -1)
        return rows + self.feedback_layer(feedback)[:, None], estimate


class GaussianHead(nn.Module):
    """A layer that predicts the posterior in the form that a linearized problem has.

    The set's summary gives a Gaussian N(m, (G Gᵀ)⁻¹). Row i adds `rank` learned linear
    measurements Jᵢ w = rᵢ, so that the precision and the mean are

        Λ = G Gᵀ + Σᵢ Jᵢᵀ Jᵢ,    μ = m + Λ⁻¹ Σᵢ Jᵢᵀ (rᵢ - Jᵢ m).

    The network therefore learns neither a matrix inverse, nor how the variance depends on N.

    Args:
        dim: The dimension D of z.
        measured_count: The number of measured columns.
        summary_width: The size of the set's summary.
        row_width: The size of a row's hidden state.
    """

    def __init__(self, dim: int, measured_count: int, summary_width: int, row_width: int) -> None:
        super().__init__()
        self.dim = dim
        self.rank = min(dim, measured_count, _MAX_MEASUREMENTS_PER_ROW)
        self.summary_layer = create_scaled_linear(summary_width, dim * (dim + 2), 0.0)
        self.measurement_layer = _create_measurement_layer(dim, self.rank, row_width)
        self.blend_layer = create_scaled_linear(summary_width, dim, 0.0)
        register_stored_names(
            self,
            {
                "summary_layer": "from_summary",
                "measurement_layer": "from_row",
                "blend_layer": "to_blend",
            },
        )

    def forward(
        self, summary: Tensor, rows: Tensor, row_mask: Tensor
    ) -> tuple[WarpedGaussian, Tensor]:
        """Return the Gaussians, and the rows of all Jᵢ in whitened coordinates, (B, N rank, D)."""
        dim = self.dim
        identity = torch.eye(dim, dtype=summary.dtype, device=summary.device)
        center, log_diagonal, entries = self.summary_layer(summary).split([dim, dim, dim * dim], -1)
        unit_triangle = entries.view(-1, dim, dim).triu(1) + identity
        summary_factor = unit_triangle * log_diagonal.clamp(max=_MAX_LOG_DIAGONAL).exp()[..., None]
        measurements = _to_measurements(
            self.measurement_layer(rows), row_mask, dim, _MAX_HEAD_LOG_GAIN
        )
        directions, targets = measurements.split([dim, 1], -1)

        # Λ has the squared condition number of its factor, which needs float64.
        factor = torch.cat([summary_factor, directions], 1).double()
        root = torch.linalg.cholesky_ex(factor.mT @ factor + _MIN_PRECISION * identity).L.float()
        inverse_root = torch.linalg.solve_triangular(root, identity, upper=False)
        whitened_directions = directions @ inverse_root.mT
        residuals = targets - directions @ center[..., None]
        mean = center + (residuals.mT @ whitened_directions @ inverse_root)[:, 0]
        blend = MAX_BLEND * (self.blend_layer(summary)[:, None] - _BLEND_LOGIT_OFFSET).sigmoid()
        return WarpedGaussian(mean, root, inverse_root, Warp(blend)), whitened_directions


def _create_measurement_layer(dim: int, rank: int, row_width: int) -> nn.Linear:
    """Create a layer that outputs `rank` times a direction, a target value and a log gain."""
    return create_scaled_linear(row_width, rank * (dim + 2), _MEASUREMENT_WEIGHT_GAIN)


def _to_measurements(outputs: Tensor, row_mask: Tensor, dim: int, max_log_gain: float) -> Tensor:
    """Convert a measurement layer's `outputs` to the augmented rows [J, r], (B, N rank, D + 1)."""
    unscaled, log_gain = (
        (outputs * row_mask).view(len(outputs), -1, dim + 2).split([dim + 1, 1], -1)
    )
    return unscaled * (log_gain + _LOG_GAIN_OFFSET).clamp(max=max_log_gain).exp()
