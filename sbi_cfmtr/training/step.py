"""One gradient step: the loss, its gradient, clipping and the update of the weights."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..networks.protocols import TrainableModel
from ..numerics.random import RandomStream, derive_seed
from ..numerics.threads import get_thread_count, run_jobs
from .batches import Batch
from .distributed import Ranks, create_loss_function
from .optimizers import create_optimizers
from .settings import TrainingSettings

#: The layers that process an entire set cost as much as this many of its rows.
_ROW_EQUIVALENTS_PER_SET = 3
#: The rows of a batch times the mean size of a parameter tensor, below which a second shard would
#: add more than a quarter to the CPU time of a step.
_MIN_SHARDED_WORK = 4.4e6

#: The "state" entry of an optimizer's `state_dict`: named values for each parameter index.
type OptimizerState = dict[int, dict[str, Any]]


class TrainingStep:
    """The loss function and the optimizers of `model`."""

    def __init__(
        self, model: TrainableModel, settings: TrainingSettings, weight_decay: float, ranks: Ranks
    ) -> None:
        self._model = model
        self._settings = settings
        self._compute_loss = create_loss_function(model, ranks)
        self._optimizers = create_optimizers(model, settings.learning_rate, weight_decay)
        self._parameters = list_trainable_parameters(model)
        self._mean_parameter_size = statistics.fmean(map(Tensor.numel, self._parameters))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:  # A CUDA graph would freeze a Python number.
                group["lr"] = torch.zeros((), dtype=torch.float32, device=model.device)

    def update_weights(
        self,
        batch: Batch,
        rate_factor: float,
        stream: RandomStream,
        jobs: Sequence[Callable[[], None]] = (),
    ) -> Tensor:
        """Apply one update at `rate_factor` times the peak rate, and return the loss before it.

        `jobs`, which must not use the model, are passed to `run_jobs` ahead of the optimizers.
        """
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(rate_factor * optimizer.defaults["lr"])
        self._optimizers.soap.increment_step()
        loss = self._take_step(batch, stream, jobs)
        self._optimizers.soap.update_eigenbases()
        return loss

    def limit_weight_decay(self, max_weight_decay: float) -> bool:
        """Lower the weight decay to at most `max_weight_decay`, and return whether it changed."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        groups = [group for group in groups if group["weight_decay"] > max_weight_decay]
        for group in groups:
            group["weight_decay"] = max_weight_decay
        return bool(groups)

    def get_optimizer_states(self) -> list[OptimizerState]:
        """Return the state of each optimizer, without copying its tensors."""
        return [optimizer.state_dict()["state"] for optimizer in self._optimizers]

    def load_optimizer_states(self, states: Sequence[OptimizerState]) -> None:
        """Restore the result of `get_optimizer_states`."""
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _take_step(
        self, batch: Batch, stream: RandomStream, jobs: Sequence[Callable[[], None]]
    ) -> Tensor:
        """Run the part of `update_weights` that does not depend on the step number."""
        self._clear_gradients()
        loss = self._compute_gradients(batch, stream)
        self._apply_gradients(jobs)
        return loss

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _apply_gradients(self, jobs: Sequence[Callable[[], None]] = ()) -> None:
        if self._settings.clip_max_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._settings.clip_max_norm, foreach=True)
        muon, soap, adamw = self._optimizers
        # Workers begin with Muon's long operations, which release the interpreter's lock.
        run_jobs([*jobs, *muon.list_updates(), soap.apply_update, adamw.step])

    def _compute_gradients(self, batch: Batch, stream: RandomStream) -> Tensor:
        """Set the gradients of the parameters, and return the loss."""
        shard_count = self._count_shards(batch)
        if shard_count == 1:
            loss = self._compute_loss(batch, stream)
            loss.backward()
            return loss.detach()
        seed = stream.sample_seed()
        (loss, gradients), *other_results = run_jobs(
            [
                partial(self._differentiate_shard, batch, index, shard_count, seed)
                for index in range(shard_count)
            ]
        )
        for shard_loss, shard_gradients in other_results:
            loss = loss + shard_loss
            # Out of place, since autograd may return one tensor for several parameters.
            gradients = torch._foreach_add(gradients, shard_gradients)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        return loss

    def _count_shards(self, batch: Batch) -> int:
        """Return the number of parts of `batch` whose gradients are computed concurrently.

        Each shard repeats the overhead of all operations, part of it under the interpreter's lock.
        The fastest count therefore grows with the square root of the work in one operation.
        """
        set_count, row_count = batch.x.shape[:2]
        work = set_count * (row_count + _ROW_EQUIVALENTS_PER_SET) * self._mean_parameter_size
        return min(1 + int(math.sqrt(work / _MIN_SHARDED_WORK)), get_thread_count(), set_count)

    def _differentiate_shard(
        self, batch: Batch, index: int, shard_count: int, seed: int
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return one shard's term of the mean loss over `batch`, and the gradients of that term."""
        shard = batch.select_sets(slice(index, None, shard_count))
        loss = self._compute_loss(shard, RandomStream(derive_seed(seed, index)))
        loss = loss * (len(shard.z) / len(batch.z))
        return loss.detach(), torch.autograd.grad(loss, self._parameters, materialize_grads=True)


def list_trainable_parameters(model: nn.Module) -> list[Tensor]:
    """Return the parameters of `model` that require a gradient."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
