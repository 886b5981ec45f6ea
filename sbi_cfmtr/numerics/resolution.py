"""Tests of whether float32 resolves values, relative to their spread."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from .random import seed_globals

#: Above this ratio of float32's spacing to a column's spread, the column is kept in float64.
FLOAT64_THRESHOLD = 1e-4
#: Above this ratio, rounding to float32 changes results, so float32 input is rejected.
REJECTION_THRESHOLD = 2e-3
#: The number of standard deviations from the 5% to the 95% quantile of a normal distribution.
CENTRAL_RANGE_SDS = 3.3
ROUNDED_CELL_REASON = (
    "it is float32, and single precision does not resolve this column. Pass the original "
    "values as float64: a NumPy array, a DataFrame or a list."
)

_MAX_EXACT_INTEGER = 2**24
#: Above this ratio of float32's spacing to a column's standard deviation, rounding dominates it.
_ROUNDED_THRESHOLD = 0.2
_MAX_SAMPLE_CELLS = 1 << 20
_PRIOR_DRAW_COUNT = 64


def compute_spacing(values: Tensor) -> Tensor:
    """Return the distance between adjacent float32 numbers at `values`, in float64."""
    magnitude = values.detach().abs().float()
    return (magnitude.nextafter(magnitude.new_tensor(torch.inf)) - magnitude).double()


def is_float32_exact(values: Tensor) -> Tensor:
    """Flag the elements that float32 represents without rounding. NaN counts as exact."""
    return (values.float() == values) | values.isnan()


def compute_median_and_spread(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median and the spread of each column of (M, F) `rows`, as float64 (F,).

    The spread is the standard deviation of a normal distribution with the same 5% and 95%
    quantiles, or the range if those coincide. Cells that are not finite are ignored.
    """
    row_limit = max(256, _MAX_SAMPLE_CELLS // max(1, rows.shape[1]))
    if len(rows) > row_limit:
        generator = torch.Generator().manual_seed(0)
        rows = rows[torch.randint(len(rows), (row_limit,), generator=generator).to(rows.device)]
    sample = rows.detach().double()
    if not sample.numel():
        return sample.new_zeros(2, rows.shape[1]).unbind()  # type: ignore[return-value]
    sample = sample.where(sample.isfinite(), torch.nan)
    levels = sample.new_tensor([0, 0.05, 0.5, 0.95, 1])
    minimum, low, median, high, maximum = sample.nanquantile(levels, dim=0).nan_to_num(0.0)
    return median, ((high - low) / CENTRAL_RANGE_SDS).where(high > low, maximum - minimum)


def compute_relative_spacing(rows: Tensor) -> Tensor:
    """Return float32's spacing over the spread, for each column of (M, F) `rows`.

    A constant column gives 0, or infinity if float32 cannot represent integers of its magnitude.
    """
    median, spread = compute_median_and_spread(rows)
    constant_ratio = torch.where(median.abs() > _MAX_EXACT_INTEGER, torch.inf, 0.0)
    return (compute_spacing(median) / spread).where(spread > 0, constant_ratio)


def select_dtype(rows: Tensor) -> torch.dtype:
    """Return float32 if it resolves every column of (M, F) `rows`, and float64 otherwise."""
    is_unresolved = compute_relative_spacing(rows) > FLOAT64_THRESHOLD
    return torch.float64 if is_unresolved.any() else torch.float32


def narrow_dtype(rows: Tensor) -> Tensor:
    """Return (M, F) `rows` in float32 if that resolves them, and unchanged otherwise."""
    return rows if rows.dtype == torch.float32 else rows.to(select_dtype(rows))


def flag_rounded_columns(rows: Tensor) -> Tensor:
    """Flag the columns of (M, F) `rows` whose variation is lost in rounding to float32, (F,).

    Columns of exactly represented integers are never flagged. If any column is resolved, constant
    columns are not flagged, and neither are columns with a spacing below 1. Those may vary only by
    rounding error, as a sum of proportions does.
    """
    rows = rows.double().where(rows.isfinite(), torch.nan)
    mean = rows.nanmean(0)
    sd = (rows - mean).square().nanmean(0).sqrt()
    spacing = compute_spacing(mean)
    is_large = spacing >= 1
    is_count = ~is_large & ~(rows.frac().abs() > 0).any(0)
    is_coarse = is_float32_exact(rows).all(0) & ~is_count & (spacing > _ROUNDED_THRESHOLD * sd)
    is_varying = sd > 0
    if (is_varying & ~is_coarse).any():
        return is_coarse & is_large & is_varying
    return is_coarse & (is_large | is_varying)


def flag_rounded_cells(rows: Tensor, spread: Tensor) -> Tensor:
    """Flag the cells of float32 (M, F) `rows` whose spacing is large relative to `spread`, (F,).

    A column of exactly represented integers, or with a `spread` of 0, is never flagged.
    """
    spacing = compute_spacing(rows)
    may_be_rounded = ((rows.frac().abs() > 0) | (spacing >= 1)).any(0)
    return (spacing > REJECTION_THRESHOLD * spread) & (spread > 0) & may_be_rounded


def compute_prior_spacing(prior: Distribution) -> Tensor:
    """Return float32's spacing over the prior's spread, for each parameter, (D,)."""
    with seed_globals(0):
        draws = prior.sample(torch.Size([_PRIOR_DRAW_COUNT])).reshape(_PRIOR_DRAW_COUNT, -1)
    median, spread = compute_median_and_spread(draws)
    # A fixed parameter has no spread, so its rounding error is compared with 1.
    is_exact = (median == 0) | ((spread == 0) & is_float32_exact(median))
    return (compute_spacing(median) / spread.where(spread > 0, 1.0)).where(~is_exact, 0.0)


def select_prior_dtype(prior: Distribution) -> torch.dtype:
    """Return float32 if it resolves every parameter of `prior`, and float64 otherwise."""
    is_unresolved = compute_prior_spacing(prior) > FLOAT64_THRESHOLD
    return torch.float64 if is_unresolved.any() else torch.float32
