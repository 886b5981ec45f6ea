"""The distribution of each new cell, given θ and the cells before it, at one fixed design.

A linear regression gives its location, which is exact for a Gaussian process. One small network
for all cells corrects that location, and gives the scale and the shape. It first reads only the
adjacent cells. The other inputs start with zero weights, so that a Markov process leaves them out.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..networks.layers import GatedBlock, create_scaled_linear
from ..networks.protocols import VALIDATION_SCALES
from ..numerics.random import RandomStream
from ..training.optimizers import Soap
from ..training.settings import compute_learning_rate_factor
from .mixture import OUTPUT_COUNT, Intervals, LogisticMixture

_WIDTH = 48
_DEPTH = 2
_INITIAL_WEIGHT_SD = 0.2
_MAX_BATCH_SIZE = 512
_EPOCH_COUNT = 20
_STEP_COUNT_RANGE = (150, 1500)
#: With very many simulations, the largest step count grows by one for this many.
_SIMULATIONS_PER_STEP = 13
#: The weight of a simulation is 1 / (this + the fraction of simulations that are nearer).
_FOCUS_FRACTION = 0.02
_WEIGHT_DECAY = 0.05
#: A group lasso removes the inputs whose mean update is below this fraction of the learning rate.
_GROUP_PENALTY = 0.06


class _Stage(NamedTuple):
    """A part of the training, in which the network reads the first `input_count` of `Inputs`."""

    input_count: int
    step_fraction: float
    learning_rate: float


_PRETRAINING_STAGES = (_Stage(1, 0.4, 6e-3), _Stage(2, 0.4, 3e-3))
_FOCUSING_STAGES = (_Stage(2, 0.3, 1.5e-3), _Stage(3, 0.15, 1e-3))
#: A focusing stage is repeated while it gains more than this, in nats for each cell.
_MIN_REPEATED_GAIN = 0.005
_MAX_REPETITION_COUNT = 4


class Inputs(NamedTuple):
    """The features of S new cells of each of B simulations.

    Attributes:
        local: Those of θ, the linear prediction and the adjacent cells, (B, S, ...).
        distant: Averages over the other cells, (B, S, ...).
        context: All observed cells, (B, 1, ...).
    """

    local: Tensor
    distant: Tensor
    context: Tensor


class Examples(NamedTuple):
    """`inputs`, and each cell's index and interval relative to its linear prediction, (B, S)."""

    inputs: Inputs
    targets: Tensor
    intervals: Intervals


class CellNetwork(nn.Module):
    """A network whose outputs define a `LogisticMixture` for each new cell.

    Args:
        inputs: Training data, which determine the sizes and the centers of the inputs.
        target_count: The number K of new cells.

    Attributes:
        input_count: The number of the fields of `Inputs` that the network reads.
    """

    def __init__(self, inputs: Inputs, target_count: int) -> None:
        super().__init__()
        self.input_count = 1
        self.output_factors = torch.ones(OUTPUT_COUNT).float()
        self.output_center = torch.zeros(OUTPUT_COUNT).float()
        self._input_means = [values.mean((0, 1)) for values in inputs]
        self.input_weights = nn.ParameterList(
            torch.zeros(_WIDTH, len(mean)) for mean in self._input_means
        )
        nn.init.normal_(self.input_weights[0], std=_INITIAL_WEIGHT_SD)
        self.target_bias = nn.Parameter(torch.zeros(target_count, _WIDTH))
        self.bias = nn.Parameter(_INITIAL_WEIGHT_SD * torch.randn(_WIDTH))
        self.blocks = nn.Sequential(*(GatedBlock(_WIDTH) for _ in range(_DEPTH)))
        self.output_layer = create_scaled_linear(_WIDTH, OUTPUT_COUNT, 0.0)
        self.float()

    def forward(self, inputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        hidden = F.embedding(targets, self.target_bias) + self.bias
        for index in range(self.input_count):
            centered = inputs[index] - self._input_means[index]
            hidden = hidden + F.linear(centered, self.input_weights[index])
        return self.output_center.lerp(self.output_layer(self.blocks(hidden)), self.output_factors)

    def shrink_inputs(self, threshold: float) -> None:
        """Reduce the norm of each nonlocal input's weights by at most `threshold`, in place."""
        for matrix in (*self.input_weights[1:], self.target_bias.T):
            matrix.mul_(1 - threshold / matrix.norm(dim=0).clamp(min=threshold))


def pretrain_network(training: Examples, target_count: int, stream: RandomStream) -> CellNetwork:
    """Train a new network on all simulations equally."""
    with stream.as_global(torch_only=True):
        network = CellNetwork(training.inputs, target_count)
    for stage in _PRETRAINING_STAGES:
        _train_network(network, training, torch.ones(len(training.targets)), stage, stream)
    return network


def focus_network(
    network: CellNetwork,
    training: Examples,
    validation: Examples,
    distances: tuple[Tensor, Tensor],
    stream: RandomStream,
) -> CellNetwork:
    """Continue the training, with more weight on the simulations near the observed set.

    A stage is discarded unless it lowers the held-out loss under the same weights.

    The `distances` of the training and the validation simulations depend only on their observed
    cells and on θ, so the weights do not change the conditional distribution that is learned.
    """
    training_weights, validation_weights = map(_compute_weights, distances)
    best = copy.deepcopy(network)
    best_loss = _shrink_outputs(best, validation, validation_weights)
    for stage in _FOCUSING_STAGES:
        for _ in range(_MAX_REPETITION_COUNT):
            candidate = copy.deepcopy(best)
            candidate.output_factors.fill_(1.0)
            _train_network(candidate, training, training_weights, stage, stream)
            gain = best_loss - _shrink_outputs(candidate, validation, validation_weights)
            if gain > 0:
                best, best_loss = candidate, best_loss - gain
            if not gain > _MIN_REPEATED_GAIN:
                break
    return best


def _compute_weights(distances: Tensor) -> Tensor:
    """Return weights that sum to 1, and decrease with the rank of `distances`, (B,)."""
    ranks = torch.searchsorted(distances.sort().values, distances, right=True) / len(distances)
    return F.normalize(1 / (ranks + _FOCUS_FRACTION), 1, 0).float()


def _train_network(
    network: CellNetwork, training: Examples, weights: Tensor, stage: _Stage, stream: RandomStream
) -> None:
    """Train in place on simulations that are sampled in proportion to `weights`, (B,)."""
    count, cell_count = training.targets.shape
    # The cells of one simulation are partly redundant.
    example_count = _EPOCH_COUNT * count * math.sqrt(cell_count)
    low, high = _STEP_COUNT_RANGE
    high = max(high, count // _SIMULATIONS_PER_STEP)
    step_count = min(max(round(example_count / _MAX_BATCH_SIZE), low), high)
    batch_size = min(round(example_count / step_count), _MAX_BATCH_SIZE)
    step_count = round(stage.step_fraction * step_count)
    learning_rate = stage.learning_rate * math.sqrt(batch_size / _MAX_BATCH_SIZE)
    network.input_count = stage.input_count
    layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
    matrices: list = [
        *network.input_weights[: stage.input_count],
        *(layer.weight for layer in layers),
    ]
    biases = [network.target_bias, network.bias, *(layer.bias for layer in layers)]
    optimizers = [
        Soap(matrices, 0.0, _WEIGHT_DECAY),
        torch.optim.AdamW(biases, weight_decay=_WEIGHT_DECAY, fused=True),
    ]
    generator = stream.generator
    batches = weights.multinomial(step_count * batch_size, replacement=True, generator=generator)
    for step, simulations in enumerate(batches.split(batch_size)):
        cells = torch.randint(cell_count, (batch_size,), generator=generator)
        targets, *intervals = (
            values[simulations, cells] for values in (training.targets, *training.intervals)
        )
        inputs = [
            values.flatten(0, 1).index_select(
                0, simulations * values.shape[1] + cells % values.shape[1]
            )
            for values in training.inputs[: stage.input_count]
        ]
        network.zero_grad()
        with torch.enable_grad():
            outputs = network(inputs, targets)
            losses = LogisticMixture.from_outputs(outputs).compute_loss(Intervals(*intervals))
            losses.mean().backward()
        rate = learning_rate * compute_learning_rate_factor(step, step_count)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        network.shrink_inputs(rate * _GROUP_PENALTY * math.sqrt(_WIDTH))


@torch.no_grad()
def _shrink_outputs(network: CellNetwork, validation: Examples, weights: Tensor) -> float:
    """Shrink the outputs toward their means, in place, and return the lowest held-out loss.

    On a nearly Gaussian process, or with few simulations, their variation is mostly noise.
    """
    outputs = network(validation.inputs, validation.targets)
    center = weights @ outputs.mean(1)

    def compute_mean_loss(factors: Tensor) -> float:
        mixture = LogisticMixture.from_outputs(center.lerp(outputs, factors))
        return float(weights @ mixture.compute_loss(validation.intervals).mean(1))

    factors = torch.ones_like(center)
    groups = torch.arange(OUTPUT_COUNT).clamp(max=2)  # The location, the scale and the shape.
    for group in reversed(range(3)):
        candidates = [factors.masked_fill(groups == group, factor) for factor in VALIDATION_SCALES]
        factors = min(candidates, key=compute_mean_loss)
    network.output_center = center
    network.output_factors = factors
    return compute_mean_loss(factors)
