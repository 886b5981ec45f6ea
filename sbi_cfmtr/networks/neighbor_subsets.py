"""Random subsets of the rows, which augment the training data of an encoder that reads neighbors.

Small sets are a small fraction of the simulated rows. A subset of a large set is not a simulation
at its design: a row may hold the count since the previous row, or the row count may depend on θ.
The encoder therefore receives a flag for subsets, and the optimum without that flag is unchanged.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics.random import RandomStream

#: The fraction of the training steps that use subsets.
_SUBSET_FRACTION = 0.4


def sample_subsets(x: Tensor, min_row_count: int, stream: RandomStream) -> Tensor:
    """Return either the NaN-padded (B, N, F) sets `x`, or subsets of them, (B, M, F + 1).

    M is log-uniform between `min_row_count` and N. The flag is a further column of NaN, so that a
    training step depends only on the tensors of its batch.
    """
    selector, exponent = torch.rand(2, generator=stream.generator).tolist()
    row_count = int(min_row_count * (x.shape[1] / min_row_count) ** exponent)
    if selector >= _SUBSET_FRACTION or row_count >= x.shape[1]:
        return x
    keys = torch.rand(x.shape[:2], device=x.device, generator=stream.get_generator(x.device))
    indices = (keys + x.isnan().all(-1)).argsort(1)[:, :row_count]
    return F.pad(x.take_along_dim(indices[..., None], 1), (0, 1), value=torch.nan)
