"""A finite encoding of sets, for code that rejects NaN."""

from dataclasses import replace

import torch
from torch import Tensor

from ..numerics.aliases import SetLike
from ..numerics.resolution import narrow_dtype
from .parsing import parse_sets
from .sets import Sets


def pack_sets(x: SetLike | Sets) -> Tensor:
    """Encode sets as one finite tensor, for sbi's diagnostics and trainers.

    sbi's `run_sbc`, `run_tarp` and `LC2ST` drop every set that contains a NaN, even as padding,
    and its NRE trainers reject such sets. A packed set is a vector without NaN: the column count
    F, then the N F cells with NaN replaced by 0, then N F flags that are 1 for measured cells.
    `SetPosterior` and `SetTransformerEmbedding` accept packed sets wherever they accept sets.

    Args:
        x: B sets with F columns: a list of (N_i, F) arrays, a (B, N, F) array that is padded with
            rows of NaN, or a (B, F) array of sets with one row each. DataFrames are read by
            position, so their columns must be in the model's order.

    Returns:
        The packed sets, (B, 1 + 2 N F), where N is the largest row count. The dtype is float32,
        unless `x` is float64 and float32 cannot resolve the variation of one of its columns.

    Raises:
        ValueError: If `x` is empty or not numeric, if the sets differ in their number of columns,
            or if a set has more than 100,000 rows.

    Examples:
        >>> from sbi_cfmtr import pack_sets
        >>> packed = pack_sets([[[0.5, 3.0]], [[0.25, 1.0], [0.75, 2.0]]])
        >>> packed.shape
        torch.Size([2, 9])
        >>> packed[0].tolist()
        [2.0, 0.5, 3.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0]

        A posterior reads the packed form as it reads the original sets:

        >>> posterior.sample_batched((10,), x=pack_sets([x_o, x_o[:1]])).shape
        torch.Size([10, 2, 1])
    """
    sets = parse_sets(x)
    padded = replace(sets, rows=narrow_dtype(sets.rows)).to_padded()
    cells = padded.flatten(1)
    is_measured = ~cells.isnan()
    column_counts = cells.new_full((len(cells), 1), padded.shape[-1])
    return torch.cat([column_counts, cells.where(is_measured, 0), is_measured], 1)
