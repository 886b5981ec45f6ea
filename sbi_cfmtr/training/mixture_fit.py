"""The fit of the encoder's `AutoregressionMixture`, which precedes a new network's training."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from ..networks.neighbor_features import NeighborFeatures
from ..networks.neighbor_mixture import Neighborhoods
from ..numerics.precision import disable_autocast
from ..numerics.random import RandomStream
from .batches import BatchSource
from .optimizers import Soap

_MAX_STEP_COUNT = 800
#: The minimum ratio of the network's step count to that of this fit.
_MIN_STEP_RATIO = 2
_BATCH_SIZE = 96
_LEARNING_RATE = 0.02
_SCALING_BATCH_COUNT = 16


@disable_autocast()
@torch.enable_grad()
def fit_mixture(
    neighbors: NeighborFeatures, sources: Sequence[BatchSource], network_step_count: int
) -> None:
    """Fit `neighbors.mixture` to the largest of `sources`, in place.

    The fit uses its own random stream, and takes under a tenth of the time of the
    `network_step_count` steps that follow.
    """

    def sample_neighborhoods(step: int) -> Neighborhoods:
        x = source.sample_batch(step, _BATCH_SIZE, 0, stream).x.to(weights[0].device)
        return neighbors.compare_neighbors(neighbors.sort_rows(x))

    mixture = neighbors.mixture
    assert mixture is not None
    source = max(sources, key=len)
    stream = RandomStream(0)
    weights = [mixture.input_weight.requires_grad_(), mixture.output_weight.requires_grad_()]
    optimizer = Soap(cast(list[nn.Parameter], weights), _LEARNING_RATE, 0.0)
    step_count = min(_MAX_STEP_COUNT, network_step_count // _MIN_STEP_RATIO)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / step_count)
        mixture.compute_loss(sample_neighborhoods(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for weight in weights:
        weight.requires_grad = False
    mixture.fit_scaling([sample_neighborhoods(step) for step in range(_SCALING_BATCH_COUNT)])
