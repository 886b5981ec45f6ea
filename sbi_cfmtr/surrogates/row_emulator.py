"""A learned model of one row, which generates additional sets for a small dataset.

The distribution of a row given θ and its design is a smooth regression with simple noise, and needs
far fewer simulations than the posterior. The model assumes that rows are independent, and that
designs are independent of θ. Either assumption may be false, so weights that were trained on
emulated sets must be validated on real ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.column_statistics import subsample_rows
from ..data.sets import Sets
from ..networks.column_features import Centering, ColumnFeatures
from ..networks.layers import GatedBlock
from ..networks.protocols import TrainableModel
from ..networks.stored_names import register_stored_names
from ..networks.warp import compute_scaled_cdf
from ..numerics.precision import create_autocast_context, disable_autocast
from ..numerics.random import RandomStream
from ..numerics.resolution import CENTRAL_RANGE_SDS
from .emulator_layout import FULL_LAYOUT, EmulatorLayout, OutputLayer

MAX_MEASURED_COLUMNS = 32
_DEPTH = 3
#: Scales the network's correction to the mean of the regression.
_MEAN_GAIN = 0.3
_MIN_LOG_SD = -8.0
#: Each mixture component has a V x V matrix, so the component count is this divided by V, clamped.
_COMPONENT_BUDGET = 64
_MIN_COMPONENT_COUNT = 6
_MAX_COMPONENT_COUNT = 16
#: The logarithm of the relative asinh scale is this multiple of `log_asinh_scale`, clamped to
#: `_LOG_ASINH_SCALE_RANGE`.
_LOG_ASINH_SCALE_GAIN = 5
_LOG_ASINH_SCALE_RANGE = (-20, 5)
#: The asinh scale is divided by the output scale, or by this if that is smaller.
_MIN_OUTPUT_SCALE = 0.01
#: The number of rows above which the regression uses a subset.
_REGRESSION_ROW_COUNT = 200_000
_MAX_REGRESSION_SDS = 10
_RIDGE = 1e-6
#: The keys of the attributes in checkpoints.
_STORED_NAMES = {
    "component_offsets": "offsets",
    "log_asinh_scale": "log_knee",
    "value_range": "bounds",
    "quantile_range": "usual",
    "is_integer": "whole",
    "regression_coefficients": "slopes",
    "residual_precision_root": "residual_root",
    "centering": "centering",
    "column_features": "scaling",
    "input_layer": "read",
    "blocks": "blocks",
    "heads": "head",
}


class _Mixture(NamedTuple):
    """A mixture of K normal distributions for the V measured cells of each row.

    The components are relative to a common `mean` and `log_sd`, (V, B, N). In each, the residual
    minus `offsets`, (K, V, B, N), has the precision LᵀS⁻²L, with L = I + `lower`, (K, V, V, B, N),
    and S = exp(`log_scales`), (K, V, B, N). Operations on a short last axis would be far slower.
    """

    mean: Tensor
    log_sd: Tensor
    log_weights: Tensor
    offsets: Tensor
    log_scales: Tensor
    lower: Tensor

    def compute_log_prob(self, values: Tensor, is_present: Tensor) -> Tensor:
        """Return the log density of the present cells of each row, (B, N, V) -> (B, N)."""
        mask = is_present.movedim(-1, 0).to(self.mean.dtype).contiguous()
        residuals = (values.movedim(-1, 0).contiguous() - self.mean) / self.log_sd.exp()
        residuals = (residuals - self.offsets) * mask
        decorrelated = residuals + (self.lower * residuals[:, None]).sum(2)
        whitened = decorrelated / self.log_scales.exp()
        component_losses = ((whitened.square() / 2 + self.log_scales) * mask).sum(1)
        log_normalizers = ((self.log_sd + math.log(2 * math.pi) / 2) * mask).sum(0)
        return (self.log_weights - component_losses).logsumexp(0) - log_normalizers


class _AsinhTransform(NamedTuple):
    """The map of a measurement y to (asinh(y / `scale`) - `center`) / `spread`."""

    scale: Tensor
    center: Tensor
    spread: Tensor


class RowEmulator(TrainableModel):
    """A Gaussian mixture for p(measured cells | z, design, missing cells).

    Each column has a learned scale between the linear and the logarithmic. The network corrects a
    linear regression. On a nearly linear problem it would only fit noise, so validation may scale
    its output down.

    Args:
        z: Normalized parameters, (B, D).
        sets: Their sets, which determine the regression and the scale of each column.
        design_column_count: The number of leading design columns.
        layout: The size of the network, and the gains of its outputs.
    """

    #: A regression overfits much later than a posterior estimator.
    weight_decay_factor = 0.3

    value_range: Tensor
    quantile_range: Tensor
    is_integer: Tensor
    regression_coefficients: Tensor
    residual_precision_root: Tensor

    def __init__(
        self, z: Tensor, sets: Sets, design_column_count: int, layout: EmulatorLayout = FULL_LAYOUT
    ) -> None:
        super().__init__()
        self._layout = layout
        self._design_column_count = design_column_count
        self._output_scale = 1.0
        measured_count = sets.rows.shape[1] - design_column_count
        component_count = _COMPONENT_BUDGET // measured_count
        component_count = min(max(component_count, _MIN_COMPONENT_COUNT), _MAX_COMPONENT_COUNT)
        # The logit, offsets, log scales and lower triangle of a component.
        self._component_widths = [1, measured_count, measured_count, measured_count**2]

        self.centering = Centering(sets.rows)
        rows = self.centering(sets.rows)
        self.column_features = ColumnFeatures(rows)
        self.input_layer = nn.Linear(2 * z.shape[1] + 1 + self.column_features.width, layout.width)
        self.blocks = nn.Sequential(*(GatedBlock(layout.width) for _ in range(_DEPTH)))
        head_gains = (
            [1.0] * measured_count + [layout.log_sd_gain] * measured_count,
            [layout.component_gain] * component_count * sum(self._component_widths),
        )
        self.heads = nn.ModuleList(OutputLayer(layout, gains) for gains in head_gains)
        self.component_offsets = nn.Parameter(torch.randn(component_count, measured_count) / 2)
        self.log_asinh_scale = nn.Parameter(torch.zeros(measured_count))
        self._register_column_statistics(sets.rows, rows)
        stride = max(1, len(rows) // _REGRESSION_ROW_COUNT)
        self._fit_regression(z[sets.set_indices[::stride]], rows[::stride, design_column_count:])
        self.to(torch.float32)  # Independent of torch's default dtype.
        register_stored_names(self, _STORED_NAMES)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.log_asinh_scale.device

    def list_edge_modules(self) -> list[nn.Module]:
        """Return the input and output layers, or all layers if the layout uses only SOAP."""
        return [self] if self._layout.uses_soap else [self.input_layer, self.heads]

    def apply_scale(self, scale: float) -> None:
        """Multiply the network's output by `scale`. At 0, the model is the linear regression."""
        self._output_scale *= scale

    def compute_training_loss(
        self, z: Tensor, x: Tensor, *, padded: bool, stream: RandomStream
    ) -> Tensor:
        """Return the mean negative log likelihood of the rows of each set, (B,)."""
        return self._compute_losses(z, x, [self._output_scale], stream)[:, 0]

    def compute_validation_loss(
        self, z: Tensor, x: Tensor, *, padded: bool, stream: RandomStream
    ) -> Tensor:
        """Return the training loss at each of the S `validation_scales`, (B, S)."""
        return self._compute_losses(z, x, self.validation_scales, RandomStream(0))

    @torch.no_grad()
    @disable_autocast()
    def sample_sets(self, z: Tensor, x: Tensor, stream: RandomStream) -> Tensor:
        """Sample sets at (B, D) `z`, with the designs and the NaN cells of (B, N, F) `x`."""
        generator = stream.get_generator(x.device)
        centered = self.centering(x)
        design, measured = self._split_rows(centered)
        is_missing = measured.isnan()
        mixture = self._predict_mixture(*self._encode_rows(z, centered), self._output_scale)
        transform = self._compute_transform(self._output_scale)

        weights = mixture.log_weights.exp().flatten(1).T.contiguous()
        components = weights.multinomial(1, generator=generator).view(x.shape[:2])
        offsets, log_scales, lower = (
            values.gather(0, components.expand_as(values[:1]))[0]
            for values in (mixture.offsets, mixture.log_scales, mixture.lower)
        )
        noise = torch.randn_like(offsets.new_empty(measured.shape), generator=generator)
        residuals = log_scales.exp() * noise.movedim(-1, 0)
        is_present = ~is_missing.movedim(-1, 0)
        for column in range(1, len(residuals)):  # Forward substitution with I + lower.
            residuals[column] -= (lower[column] * residuals * is_present).sum(0)

        standardized = (mixture.mean + mixture.log_sd.exp() * (offsets + residuals)).movedim(0, -1)
        y = transform.scale * (transform.center + transform.spread * standardized).sinh()
        y = y.clamp(*self.value_range)
        _, y = self._split_rows(self.centering.restore(torch.cat([design, y], -1)))
        y = y.round().where(self.is_integer, y).masked_fill(is_missing, torch.nan)
        return torch.cat([x[..., : self._design_column_count], y], -1)

    def _split_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the design columns and the measured columns."""
        return rows[..., : self._design_column_count], rows[..., self._design_column_count :]

    def _register_column_statistics(self, rows: Tensor, centered_rows: Tensor) -> None:
        """Register the range, the 5% and 95% quantiles and the integer flag of each column."""
        _, uncentered = self._split_rows(subsample_rows(rows))
        _, measured = self._split_rows(subsample_rows(centered_rows))
        quantiles = measured.nanquantile(measured.new_tensor([0, 0.05, 0.95, 1]), dim=0).float()
        value_range = quantiles[[0, 3]].nan_to_num(0.0)
        quantile_range = quantiles[[1, 2]].nan_to_num(0.0)
        # A nearly constant column uses its full range, and a constant one an arbitrary interval.
        quantile_range = quantile_range.where(quantile_range[0] < quantile_range[1], value_range)
        is_constant = quantile_range[0] == quantile_range[1]
        quantile_range[1] += is_constant * (1 + quantile_range[1].abs())
        is_integer = (measured.isnan() | (uncentered == uncentered.round())).all(0)
        self.register_buffer("value_range", value_range)
        self.register_buffer("quantile_range", quantile_range)
        self.register_buffer("is_integer", is_integer)

    def _fit_regression(self, z: Tensor, measured: Tensor) -> None:
        """Register a least-squares fit on the linear scale, and its residuals' precision factor."""
        low, high = self.quantile_range
        y = ((measured - (low + high) / 2) / (high - low) * CENTRAL_RANGE_SDS).nan_to_num(0.0)
        y = y.clamp(-_MAX_REGRESSION_SDS, _MAX_REGRESSION_SDS).double()
        regressors = _compute_regressors(z).double()
        gram = _add_ridge(regressors.T @ regressors / len(y))
        coefficients = torch.linalg.solve(gram, regressors.T @ y / len(y))
        residuals = y - regressors @ coefficients
        covariance = _add_ridge(residuals.T @ residuals / len(y))
        precision_root = torch.linalg.cholesky(covariance).inverse()
        self.register_buffer("regression_coefficients", coefficients.float())
        self.register_buffer("residual_precision_root", precision_root.float())

    def _compute_transform(self, output_scale: float) -> _AsinhTransform:
        """Return the transform of the measurements, which becomes linear as the scale goes to 0."""
        log_scale = (_LOG_ASINH_SCALE_GAIN * self.log_asinh_scale).clamp(*_LOG_ASINH_SCALE_RANGE)
        scale = self.quantile_range.abs().amax(0) * log_scale.exp()
        scale = scale / max(output_scale, _MIN_OUTPUT_SCALE)
        low, high = (self.quantile_range / scale).asinh()
        return _AsinhTransform(scale, (low + high) / 2, (high - low) / CENTRAL_RANGE_SDS)

    def _encode_rows(self, z: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the regression's mean, (V, B, N), and the outputs of both heads, (M, B, N)."""
        design, measured = self._split_rows(x)
        # A constant replaces each measurement, so the network receives only the NaN mask.
        masked_rows = torch.cat([design, self.quantile_range.mean(0) + 0 * measured], -1)
        regressors = _compute_regressors(z.float())[:, None].expand(-1, x.shape[1], -1)
        hidden = self.input_layer(torch.cat([regressors, self.column_features(masked_rows)], -1))
        with create_autocast_context(z.device, enabled=True):
            hidden = self.blocks(hidden)
        outputs = torch.cat([head(hidden.flatten(0, 1)).T for head in self.heads])
        regression_mean = (regressors @ self.regression_coefficients).movedim(-1, 0)
        return regression_mean, outputs.unflatten(1, x.shape[:2])

    def _predict_mixture(self, regression_mean: Tensor, outputs: Tensor, scale: float) -> _Mixture:
        count = len(regression_mean)
        mean, log_sd, components = (scale * outputs).split([count, count, len(outputs) - 2 * count])
        components = components.unflatten(0, (len(self.component_offsets), -1))
        logits, offsets, log_scales, lower = components.split(self._component_widths, 1)
        root = self.residual_precision_root
        root_diagonal = root.diagonal()
        lower = lower.unflatten(1, root.shape) + (root / root_diagonal)[..., None, None]
        return _Mixture(
            mean=_MEAN_GAIN * mean + regression_mean,
            log_sd=(log_sd - root_diagonal.log()[:, None, None]).clamp(min=_MIN_LOG_SD),
            log_weights=logits.squeeze(1).log_softmax(0),
            offsets=offsets + scale * self.component_offsets[..., None, None],
            log_scales=log_scales.clamp(min=_MIN_LOG_SD),
            lower=lower * torch.ones_like(root).tril(-1)[..., None, None],
        )

    @disable_autocast()
    def _compute_losses(
        self, z: Tensor, x: Tensor, scales: Sequence[float], stream: RandomStream
    ) -> Tensor:
        """Return the mean negative log density of y / (width of `quantile_range`) over rows."""
        x = self.centering(x)
        encoding = self._encode_rows(z, x)
        _, measured = self._split_rows(x)
        is_present = ~measured.isnan()
        y = measured.where(is_present, self.quantile_range[0])
        dequantization = torch.rand_like(y, generator=stream.get_generator(y.device)) - 0.5
        y = y + self.is_integer * dequantization
        range_width = self.quantile_range.diff(dim=0)[0]
        losses = []
        for scale in scales:
            transform = self._compute_transform(scale)
            standardized = ((y / transform.scale).asinh() - transform.center) / transform.spread
            jacobian = transform.spread * y.hypot(transform.scale) / range_width
            mixture = self._predict_mixture(*encoding, scale)
            log_prob = mixture.compute_log_prob(standardized, is_present)
            losses.append((jacobian.log() * is_present).sum((1, 2)) - log_prob.sum(1))
        return torch.stack(losses, 1) / is_present.any(-1).sum(1, keepdim=True)


def _compute_regressors(z: Tensor) -> Tensor:
    """Return z, its scaled CDF and 1, which span the linear functions of a normal or uniform θ."""
    return torch.cat([z, compute_scaled_cdf(z), torch.ones_like(z[:, :1])], -1)


def _add_ridge(matrix: Tensor) -> Tensor:
    return matrix + _RIDGE * torch.eye(len(matrix)).to(matrix)
