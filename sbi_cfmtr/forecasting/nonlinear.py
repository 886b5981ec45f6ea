"""Searches for the nonlinear dependence between distant cells, which averages would not reveal."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_COMPONENT_COUNT = 16
_MAX_CENTER_COUNT = 512
_SIMULATIONS_PER_CENTER = 16
#: The kernel's length scale is half of this quantile of the distances between the centers.
_BANDWIDTH_LEVEL = 0.15
_LAG_COUNT = 4
_BIN_COUNT = 8
_MAX_SCREENED_TARGET_COUNT = 32
_MAX_SCREENED_SIMULATION_COUNT = 3000
_MAX_RESIDUAL = 3.0


class RadialBasis:
    """Gaussian kernels on the principal components of the observed cells.

    They identify a random effect that shapes a whole run, such as the position of a source.

    Args:
        observed: The standardized observed cells of simulations in random order, (B, C).
    """

    def __init__(self, observed: Tensor) -> None:
        self._components = torch.linalg.eigh(observed.T @ observed).eigenvectors[
            :, -_COMPONENT_COUNT:
        ]
        count = min(len(observed) // _SIMULATIONS_PER_CENTER, _MAX_CENTER_COUNT)
        self._centers = self.project(observed[:count])
        distances = torch.pdist(self._centers)
        distances = distances[distances > 0]
        self._bandwidth = float(distances.quantile(_BANDWIDTH_LEVEL)) / 2 if len(distances) else 1.0

    def project(self, observed: Tensor) -> Tensor:
        """Return the principal components of standardized `observed` cells, (B, ...)."""
        return observed @ self._components

    def __call__(self, observed: Tensor) -> Tensor:
        """Evaluate all kernels at standardized `observed` cells, (B, ...)."""
        distances = torch.cdist(self.project(observed), self._centers) / self._bandwidth
        return distances.square_().mul_(-0.5).clamp_(min=-50).exp_()


def select_lags(values: Tensor, residuals: Tensor, cells: Tensor, excluded_lag: int) -> Tensor:
    """Return the differences of cell indices at which a cell best predicts a later residual.

    A cell's score is the variance of a residual, and of its magnitude, between bins of that cell.

    Args:
        values: All cells, (B, C + K).
        residuals: The standardized linear residuals of the last K, (B, K).
        cells: The index of each cell in the simulator's flattened output, (C + K,).
        excluded_lag: A lag that the regression reads in any case.
    """
    values = values[:_MAX_SCREENED_SIMULATION_COUNT].T.contiguous()
    stride = math.ceil(residuals.shape[1] / _MAX_SCREENED_TARGET_COUNT)
    targets = torch.arange(len(cells) - residuals.shape[1], len(cells))[::stride]
    clipped = residuals[: values.shape[1], ::stride].clamp(-_MAX_RESIDUAL, _MAX_RESIDUAL).float()
    statistics = torch.cat([clipped, clipped.abs()], 1)
    statistics = F.normalize(statistics - statistics.mean(0), dim=0)
    ranks = torch.searchsorted(values.sort().values, values)
    scores = statistics.new_zeros(len(cells), statistics.shape[1])
    for index in range(_BIN_COUNT):
        is_in_bin = (ranks * _BIN_COUNT // values.shape[1] == index).float()
        scores += (is_in_bin @ statistics).square() / is_in_bin.sum(1, keepdim=True).clamp(min=1)
    lags = cells[targets] - cells[:, None]
    is_candidate = (torch.arange(len(cells))[:, None] < targets) & (lags != excluded_lag)
    lags, indices = lags[is_candidate].unique(return_inverse=True)
    totals = indices.bincount(torch.add(*scores.chunk(2, 1))[is_candidate])
    return lags[totals.argsort(descending=True)[:_LAG_COUNT]]
