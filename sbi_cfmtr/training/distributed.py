"""Data-parallel training: every rank builds the same batch, and computes the loss of a shard."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ..networks.protocols import TrainableModel
from ..numerics.random import RandomStream, derive_seed
from ..priors import Normalizer
from .batches import Batch

#: Maps a batch and the stream of its step to a scalar loss.
type LossFunction = Callable[[Batch, RandomStream], Tensor]


@dataclass(frozen=True)
class Ranks:
    """The `rank` of this process among the `world_size` processes that train one network."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_process_group(cls) -> Self:
        """Return the ranks of torch's default process group."""
        if not distributed.is_initialized():
            raise ValueError(
                "`distributed=True` needs a process group. Start the script with torchrun, and "
                "call `torch.distributed.init_process_group()` first."
            )
        return cls(distributed.get_rank(), distributed.get_world_size())

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of each rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over the ranks, so that all ranks take the same branch."""
        if self.world_size > 1:
            values = values / self.world_size
            distributed.all_reduce(values)
        return values


class _LossModule(nn.Module):
    """A wrapper whose `forward` returns the loss of each set, as DistributedDataParallel needs."""

    def __init__(self, model: TrainableModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, stream: RandomStream) -> Tensor:
        device = self.model.device
        return self.model.compute_training_loss(
            batch.z.to(device), batch.x.to(device), padded=batch.padded, stream=stream
        )


def create_loss_function(model: TrainableModel, ranks: Ranks) -> LossFunction:
    """Return a loss whose gradient, on every rank, is that of the mean over the entire batch."""
    loss_module = _LossModule(model)
    if ranks.world_size == 1:
        return partial(_compute_mean_loss, loss_module)
    # The normalizer stays on the prior's device, usually the CPU, from which NCCL cannot
    # broadcast. Its buffers are constants that each rank derives from the prior.
    ignored_buffers = [
        buffer_name
        for module_name, module in loss_module.named_modules()
        if isinstance(module, Normalizer)
        for buffer_name, _ in module.named_buffers(prefix=module_name)
    ]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        loss_module, ignored_buffers
    )
    return partial(_compute_shard_loss, DistributedDataParallel(loss_module), ranks)


def _compute_mean_loss(loss_module: nn.Module, batch: Batch, stream: RandomStream) -> Tensor:
    return loss_module(batch, stream).mean()


def _compute_shard_loss(
    loss_module: nn.Module, ranks: Ranks, batch: Batch, stream: RandomStream
) -> Tensor:
    rank_stream = RandomStream(derive_seed(stream.sample_seed(), ranks.rank))
    set_count = len(batch.z)
    # A rank without a set must still join the gradient exchange, so it repeats one at weight 0.
    indices = slice(min(ranks.rank, set_count - 1), None, ranks.world_size)
    weight = ranks.world_size / set_count if ranks.rank < set_count else 0.0
    return weight * loss_module(batch.select_sets(indices), rank_stream).sum()
