"""The inputs of the regression of each new cell on θ and on the cells before it.

The cells are ordered as the observed ones, followed by the new ones in the simulator's order.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics.statistics import compute_normal_scores
from .linear import fit_autoregression, fit_linear_regression
from .nonlinear import RadialBasis, select_lags
from .scales import center_within_draws, fit_cell_scale

_JITTER = 1e-9
_MIN_RESIDUAL_SD = 1e-5
#: Features beyond this magnitude are compressed.
_LINEAR_RANGE = 3.0
#: The preceding cells of a column are averaged with each of these factors for one row of distance.
_DECAY_FACTORS = (0.5, 0.8, 0.95)
_MIN_WEIGHT = 1e-6
#: The first averages of a column are the cells on either side of the target.
_ADJACENT_COUNT = 2
#: A cell reads the neighbors in this many columns, and the others only through the linear part.
_MAX_NEIGHBOR_COLUMN_COUNT = 6


class Paths(NamedTuple):
    """The index of the posterior draw, (B,), and the cells, (B, C + K), of B simulations."""

    draw_indices: Tensor
    values: Tensor


class History(NamedTuple):
    """B paths in the form that `CellFeatures` reads.

    Attributes:
        draw_indices: The index of each one's posterior draw, (B,).
        kernels: The values of the radial basis at the observed cells, (B, ...).
        standardized: The standardized cells in float64, (B, C + K).
        statistics: Each cell on its column's scale, its innovation, and the square of that,
            (3, C + K, B). An innovation is a standardized linear residual given the earlier cells.
    """

    draw_indices: Tensor
    kernels: Tensor
    standardized: Tensor
    statistics: Tensor


class CellFeatures:
    """A linear prediction of each new cell, with kernel terms, and averages over its neighbors.

    Args:
        theta: The posterior draws, (M, D).
        training: Finite simulations of cells that are not constant.
        validation: Held-out simulations, which select the regularization.
        cells: The index of each cell in the simulator's flattened output, (C + K,).
        observed_count: The number C of observed cells.
        column_count: The number of measured columns.

    Attributes:
        scale: The standardization of the cells.
        observed_count: As in the arguments.
        unit: The approximate sd of each new cell's standardized linear residual, (K,).
    """

    def __init__(
        self,
        theta: Tensor,
        training: Paths,
        validation: Paths,
        cells: Tensor,
        *,
        observed_count: int,
        column_count: int,
    ) -> None:
        self.observed_count = observed_count
        self._cells = cells
        self._column_count = column_count
        draw_indices, values = map(torch.cat, zip(training, validation, strict=True))
        columns = cells % column_count
        self.scale = fit_cell_scale(values, columns, draw_indices)
        self._parameter_features = _compute_parameter_features(theta)
        residual_sd = self._fit_linear_part(training, validation)

        # On a scale that a column's cells share, one network serves all rows.
        members = (columns[:, None] == torch.arange(column_count)).double()
        members /= members.sum(0).clamp(min=1)
        deviations = self.scale.center - (self.scale.center @ members)[columns]
        spread = ((deviations.square() + self.scale.spread.square()) @ members).sqrt()[columns]
        self._column_offset = deviations / spread
        self._column_factor = self.scale.spread / spread
        # Cells of a stationary process then have the same unit, and so the same regression.
        log_unit = (residual_sd * self._column_factor[observed_count:]).log()
        target_columns = columns[observed_count:]
        for column in target_columns.unique():
            median = log_unit[target_columns == column].median()
            log_unit = log_unit.where(
                target_columns != column, median + (log_unit - median).round()
            )
        self.unit = log_unit.exp() / self._column_factor[observed_count:]
        self._cell_features = torch.cat(
            [log_unit[:, None] - log_unit.mean(), F.one_hot(target_columns)], 1
        ).float()

    def create_history(self, paths: Paths) -> History:
        """Convert `paths`, whose failed cells are replaced by their means."""
        standardized = self.scale(paths.values).nan_to_num(0.0)
        statistics = self._compute_statistics(standardized, slice(None))
        kernels = self._basis(standardized[:, : self.observed_count])
        return History(paths.draw_indices, kernels, standardized, statistics)

    def update_history(self, history: History, target: int, values: Tensor) -> None:
        """Set the new cell with the index `target` to `values`, (B, 1), in place."""
        cell = slice(self.observed_count + target, self.observed_count + target + 1)
        history.standardized[:, cell] = self.scale.select(cell)(values)
        history.statistics[:, cell] = self._compute_statistics(history.standardized, cell)

    def predict_linear(self, history: History, targets: Tensor) -> Tensor:
        """Return the linear prediction of the standardized new cells `targets`, (B, S)."""
        offsets = self._parameter_features[history.draw_indices] @ self._coefficients[:, targets]
        offsets.addmm_(history.kernels, self._kernel_weights[:, targets])
        return offsets.addmm_(history.standardized, self._gain[:, targets])

    def compute_features(
        self, history: History, targets: Tensor, prediction: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return two sets of features, each (B, S, ...), of `targets` with the linear `prediction`.

        The first suffices for a Markov process. The second has averages over more distant cells,
        and the cells at the selected lags.
        """
        cells = self.observed_count + targets
        weights = self._compute_neighbor_weights(cells)
        averages = _average_cells(history.statistics, weights)
        values, innovations = _compress_tails(averages[:2])
        prediction = prediction * self._column_factor[cells] + self._column_offset[cells]
        local = [
            self._parameter_features[history.draw_indices, None, 1:].float(),
            self._cell_features[None, targets],
            _compress_tails(prediction[..., None].float()),
            values[..., :_ADJACENT_COUNT].flatten(2),
        ]
        is_lagged = self._cells[:, None, None] == self._cells[cells, None] - self._lags
        is_lagged &= torch.arange(len(self._cells))[:, None, None] < cells[:, None]
        lagged = _average_cells(history.statistics[::2], is_lagged.float())
        distant = [values[..., _ADJACENT_COUNT:], innovations, averages[2].log1p()]
        distant = [torch.cat(distant, 3).flatten(2), _compress_tails(lagged[0]), lagged[1].log1p()]
        return (
            torch.cat([part.expand(*prediction.shape, -1) for part in local], 2),
            torch.cat(distant, 2),
        )

    def compute_context(self, history: History) -> Tensor:
        """Return all observed cells and the magnitudes of their innovations, (B, 1, 2 C)."""
        cells = slice(self.observed_count)
        parts = [history.standardized[:, cells].float(), history.statistics[1, cells].T.abs()]
        return _compress_tails(torch.cat(parts, 1))[:, None]

    def compute_components(self, observed: Tensor) -> Tensor:
        """Compute the leading principal components of the `observed` cells, (B, C)."""
        return self._basis.project(self.scale.select(slice(self.observed_count))(observed))

    def compute_innovations(self, observed: Tensor) -> Tensor:
        """Compute the innovation of each observed cell, (..., C)."""
        cells = slice(self.observed_count)
        return self.scale.select(cells)(observed) @ self._whitening[cells, cells]

    def _compute_statistics(self, standardized: Tensor, cells: slice) -> Tensor:
        values = standardized[:, cells] * self._column_factor[cells] + self._column_offset[cells]
        innovations = (standardized @ self._whitening[:, cells]).float()
        return torch.stack([values.T.float(), innovations.T, innovations.T.square()])

    def _compute_neighbor_weights(self, targets: Tensor) -> Tensor:
        """Return the weights of the averages that the cells `targets` read, (C + K, S, V, 7).

        For each column, they are the preceding cell, the next observed one, the second preceding
        one, the mean of all known cells, and decaying averages of the preceding ones.
        """
        order = self._cells.argsort()
        cells = self._cells[order, None, None]
        target_cells = self._cells[targets, None]
        offsets = torch.arange(min(self._column_count, _MAX_NEIGHBOR_COLUMN_COUNT))
        is_known = (cells - target_cells + offsets) % self._column_count == 0
        is_known &= order[:, None, None] < targets[:, None]
        is_before = is_known & (cells < target_cells)
        is_after = is_known & ~is_before
        lags = (is_before.sum(0) - is_before.cumsum(0)).float().where(is_before, torch.inf)
        masks = [lags == 0, is_after & (is_after.cumsum(0) == 1), lags == 1, is_known]
        decays = torch.tensor(_DECAY_FACTORS).float() ** lags[..., None]
        weights = torch.cat([torch.stack(masks, 3), F.threshold(decays, _MIN_WEIGHT, 0.0)], 3)
        return F.normalize(weights, 1, 0)[order.argsort()]

    def _fit_linear_part(self, training: Paths, validation: Paths) -> Tensor:
        """Regress each new cell on earlier cells at equal θ, then on θ. Return the residual sds."""
        x = self.scale(training.values)
        validation_x = self.scale(validation.values)
        covariance = x.T @ x / len(x)
        covariance.diagonal().add_(_JITTER)
        self._whitening = torch.linalg.cholesky(covariance).inverse().T.triu()
        self._fit_kernel_weights(x, validation_x)
        # The linear regression is among the deviations from the kernel regression.
        y = x[:, self.observed_count :].clone()
        for cells in (x, validation_x):
            kernels = self._basis(cells[:, : self.observed_count])
            cells[:, self.observed_count :] -= kernels @ self._kernel_weights
        self._gain = fit_autoregression(
            center_within_draws(x, training.draw_indices),
            center_within_draws(validation_x, validation.draw_indices),
            self.observed_count,
        )
        self._kernel_weights -= self._kernel_weights @ self._gain[self.observed_count :]
        remainder = validation_x[:, self.observed_count :] - validation_x @ self._gain
        parameter_features = self._parameter_features[validation.draw_indices]
        self._coefficients = fit_linear_regression(
            self._parameter_features[training.draw_indices],
            x[:, self.observed_count :] - x @ self._gain,
            parameter_features,
            remainder,
        )
        residuals = remainder - parameter_features @ self._coefficients
        # The unit of a discrete cell is not far below the distance between its commonest levels.
        gaps = (y - y.median(0).values).abs()
        gaps = gaps.where(gaps > 0, torch.inf).amin(0).nan_to_num(posinf=0.0)
        residual_sd = residuals.square().mean(0).sqrt().hypot(gaps / 2).clamp(min=_MIN_RESIDUAL_SD)
        self._lags = select_lags(
            validation.values, residuals / residual_sd, self._cells, self._column_count
        )
        return residual_sd

    def _fit_kernel_weights(self, training: Tensor, validation: Tensor) -> None:
        """Fit the part of each standardized new cell that is nonlinear in the observed ones."""
        x, y = training.tensor_split([self.observed_count], 1)
        validation_x, validation_y = validation.tensor_split([self.observed_count], 1)
        self._basis = RadialBasis(x)
        gain = fit_linear_regression(x, y, validation_x, validation_y)
        self._kernel_weights = fit_linear_regression(
            self._basis(x),
            y - x @ gain,
            self._basis(validation_x),
            validation_y - validation_x @ gain,
        )


def _average_cells(statistics: Tensor, weights: Tensor) -> Tensor:
    """Apply (C + K, ...) `weights` to (T, C + K, B) `statistics`, and return (T, B, ...)."""
    matrix = weights.flatten(1)
    used = matrix.any(1).nonzero()[:, 0]
    cells = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0)
    averages = torch.stack([matrix[cells].T @ values[cells] for values in statistics])
    return averages.mT.unflatten(2, weights.shape[1:])


def _compress_tails(values: Tensor) -> Tensor:
    central = values.clamp(-_LINEAR_RANGE, _LINEAR_RANGE)
    return central + (values - central).asinh()


def _compute_parameter_features(theta: Tensor) -> Tensor:
    """Return 1, the standardized parameters and their normal scores, (M, 2 D + 1)."""
    deviations = theta.double() - theta.median(0).values
    standardized = (deviations / deviations.square().mean(0).sqrt()).nan_to_num(0.0)
    scores = compute_normal_scores(theta.double())
    return torch.cat([torch.ones_like(scores[:, :1]), standardized, scores], 1)
