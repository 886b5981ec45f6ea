"""The scale on which each measured column is modeled, and the support of each cell."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_CANDIDATE_COUNT = 6
#: The most linear candidate has this multiple of the largest magnitude as its asinh scale.
_LINEAR_SCALE_FACTOR = 100.0
#: With exact zeros, the likelihood is unbounded as the scale goes to 0. The scale is then at least
#: this quantile of the nonzero magnitudes.
_MIN_SCALE_LEVEL = 0.1
_MAX_SELECTION_CELL_COUNT = 48
_MAX_SELECTION_SIMULATION_COUNT = 2000
_RIDGE = 1e-10
#: The finite stand-in for the unbounded intervals of the lowest and the highest level.
_UNBOUNDED_WIDTH = 1e4
#: Half the width of the interval of a continuous value.
_CONTINUOUS_MARGIN = 1e-10
#: A cell is continuous if it has fractional values, and fewer than this fraction are repeated.
_MAX_REPEATED_FRACTION = 0.02


class CellScale(NamedTuple):
    """The map of C cells y to (asinh(y / `scale`) - `center`) / `spread`. Each field is (C,)."""

    scale: Tensor
    center: Tensor
    spread: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        """Return the standardized values in float64, (..., C)."""
        return ((values / self.scale).asinh() - self.center) / self.spread

    def invert(self, standardized: Tensor) -> Tensor:
        """Return the values that have the `standardized` values, (..., C)."""
        return (standardized * self.spread + self.center).sinh() * self.scale

    def select(self, cells: slice | Tensor) -> "CellScale":
        """Return the map of some of the cells."""
        return CellScale(*(values[cells] for values in self))


def fit_cell_scale(values: Tensor, columns: Tensor, draw_indices: Tensor) -> CellScale:
    """Select for each measured column a scale between the logarithmic and the linear one.

    Args:
        values: Finite simulations of cells that are not constant, (B, C).
        columns: The measured column of each cell, (C,).
        draw_indices: The posterior draw of each simulation, (B,).
    """
    scale = torch.ones(len(columns), dtype=torch.float64)
    subset = draw_indices.argsort(stable=True)[:_MAX_SELECTION_SIMULATION_COUNT]
    for column in columns.unique():
        cells = (columns == column).nonzero()[:, 0]
        sample = values[subset][:, cells[:: math.ceil(len(cells) / _MAX_SELECTION_CELL_COUNT)]]
        scale[cells] = _select_asinh_scale(sample.double(), draw_indices[subset])
    transformed = (values / scale).asinh()
    return CellScale(scale, transformed.mean(0), transformed.std(0))


def center_within_draws(values: Tensor, draw_indices: Tensor) -> Tensor:
    """Subtract from `values`, (B, C), the mean of the simulations that share their draw."""
    counts = draw_indices.bincount().clamp(min=1)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add_(0, draw_indices, values)
    return values - (sums / counts[:, None])[draw_indices]


def _select_asinh_scale(values: Tensor, draw_indices: Tensor) -> float:
    """Return the scale at which a linear autoregression of (B, C) `values` is most likely.

    Its innovations have the density exp(-sqrt|x|), so that rare jumps do not decide the scale.
    """
    magnitudes = values[values != 0].abs()
    if not len(magnitudes):
        return 1.0
    has_zeros = len(magnitudes) < values.numel()
    lowest = magnitudes.quantile(_MIN_SCALE_LEVEL) if has_zeros else magnitudes.min() / 10
    highest = _LINEAR_SCALE_FACTOR * magnitudes.max()
    candidates = torch.logspace(
        math.log10(lowest), math.log10(highest), _CANDIDATE_COUNT, dtype=torch.float64
    )
    values = values[:, center_within_draws(values, draw_indices).any(0)]

    def compute_loss(scale: Tensor) -> float:
        residuals = center_within_draws((values / scale).asinh(), draw_indices)
        covariance = residuals.T @ residuals
        covariance.diagonal().mul_(1 + _RIDGE)
        factor = torch.linalg.cholesky_ex(covariance, upper=True).L
        innovations = torch.linalg.solve_triangular(factor, residuals, upper=True, left=False)
        log_spreads = 2 * (innovations * factor.diagonal()).abs().sqrt().mean(0).log()
        log_jacobian = -values.hypot(scale).log().mean(0).sum()
        return float((log_spreads.sum() - log_jacobian).nan_to_num(math.inf))

    return float(min(candidates, key=compute_loss))


class CellLevels:
    """The simulated values of each cell, which partition the standardized axis into intervals.

    A level's interval extends halfway to the adjacent levels. One model of a continuous latent
    value therefore describes counts, binary outcomes and values at a bound. A continuous cell takes
    any value between its lowest and its highest level.

    Args:
        values: Finite simulations, (B, C).
        scale: The standardization of the cells.
    """

    def __init__(self, values: Tensor, scale: CellScale) -> None:
        self._scale = scale
        self._levels = values.T.contiguous().sort().values.double()
        self._standardized = scale(self._levels.T).T.contiguous()
        is_repeated = self._levels.diff() == 0
        self._is_discrete = (
            (is_repeated.double().mean(1) > _MAX_REPEATED_FRACTION)
            | is_repeated[:, [0, -1]].any(1)
            | (values == values.round()).all(0)
        )

    def find_intervals(self, values: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lower and the upper end of the interval of `values`, (B, S), of `cells`."""
        standardized = self._scale.select(cells)(values)
        levels = self._standardized[cells]
        queries = standardized.T.contiguous()
        below = torch.searchsorted(levels, queries - _CONTINUOUS_MARGIN) - 1
        above = torch.searchsorted(levels, queries + _CONTINUOUS_MARGIN)
        last = levels.shape[1] - 1
        lower = (queries - levels.gather(1, below.clamp(min=0))).where(below >= 0, _UNBOUNDED_WIDTH)
        upper = (levels.gather(1, above.clamp(max=last)) - queries).where(
            above <= last, _UNBOUNDED_WIDTH
        )
        lower, upper = (
            (gap.T / 2).where(self._is_discrete[cells], _CONTINUOUS_MARGIN)
            for gap in (lower, upper)
        )
        return standardized - lower, standardized + upper

    def restore_values(self, standardized: Tensor, cell: int) -> Tensor:
        """Return the value of `cell` in whose interval each of `standardized` lies, in float64."""
        levels = self._levels[cell]
        if not self._is_discrete[cell]:
            values = self._scale.select(slice(cell, cell + 1)).invert(standardized)
            return values.clamp(levels[0], levels[-1])
        edges = (self._standardized[cell, 1:] + self._standardized[cell, :-1]) / 2
        return levels[torch.searchsorted(edges, standardized)]

    def flag_range_ends(self, values: Tensor) -> Tensor:
        """Flag the `values`, (B, C), at an extreme level that only one simulation has reached.

        Unlike a repeated extreme, such as a count of 0, that is not a bound of the support.
        """
        levels = self._levels
        is_lowest = (values == levels[:, 0]) & (levels[:, 0] < levels[:, 1])
        return is_lowest | (values == levels[:, -1]) & (levels[:, -1] > levels[:, -2])
