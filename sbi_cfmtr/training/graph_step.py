"""A gradient step that replays a CUDA graph, and so launches all its kernels with one call.

A graph fixes the shapes and the addresses of all tensors, and the values of Python numbers. Batches
are therefore copied into buffers of a few shapes, which have one graph each. Batch building,
learning rates and SOAP's eigendecompositions stay outside the graph.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..networks.protocols import TrainableModel
from ..numerics.random import RandomStream
from ..numerics.threads import run_jobs
from .batches import Batch
from .distributed import Ranks
from .settings import TrainingSettings
from .step import OptimizerState, TrainingStep


class _StaticBatch(NamedTuple):
    """The input buffers of a graph: a `batch`, and the `weights` of its sets in the loss, (B,)."""

    batch: Batch
    weights: Tensor

    def copy_from(self, source: Batch) -> None:
        """Fill the buffers with `source`, rows of NaN, and repetitions of its sets at weight 0.

        Repetitions keep the statistics of the batch, on which a loss may depend.
        """
        z, x, _ = self.batch
        set_count, row_count = source.x.shape[:2]
        repeated = source.select_sets(torch.arange(len(z), device=source.z.device) % set_count)
        z.copy_(repeated.z)
        x[:, :row_count] = repeated.x
        x[:, row_count:] = torch.nan
        self.weights.zero_()[:set_count] = 1 / set_count


class CudaGraphFunction:
    """A `function` of CUDA tensors that is run once, and from the second call on is replayed.

    `function` receives whether it is being captured, and draws only from `generator`.
    """

    def __init__(self, function: Callable[[bool], None], generator: torch.Generator) -> None:
        self._function = function
        self._generator = generator
        self._side_stream: torch.cuda.Stream | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        with torch.cuda.device(self._generator.device):
            if self._side_stream is None:  # Initializes the libraries and the optimizers' state.
                self._side_stream = torch.cuda.Stream()
                self._side_stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._side_stream):
                    self._function(False)
                torch.cuda.current_stream().wait_stream(self._side_stream)
                return
            if self._graph is None:
                graph = torch.cuda.CUDAGraph()
                graph.register_generator_state(self._generator)
                with torch.cuda.graph(graph, stream=self._side_stream):
                    self._function(True)
                self._graph = graph
            self._graph.replay()


class _Graph(NamedTuple):
    """The function that updates the weights from `inputs`, with the noise of `generator`."""

    inputs: _StaticBatch
    generator: torch.Generator
    run: CudaGraphFunction


class GraphStep(TrainingStep):
    """A `TrainingStep` of one rank, for a model whose loss reads no value on the host."""

    def __init__(
        self, model: TrainableModel, settings: TrainingSettings, weight_decay: float, ranks: Ranks
    ) -> None:
        super().__init__(model, settings, weight_decay, ranks)
        self._loss = torch.zeros((), dtype=torch.float32, device=model.device)
        self._graphs: dict[tuple[int, int, int], _Graph] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_graphs": {}}

    def limit_weight_decay(self, max_weight_decay: float) -> bool:
        """Lower the weight decay, and discard the graphs, which contain the previous value."""
        if has_changed := super().limit_weight_decay(max_weight_decay):
            self._graphs.clear()
        return has_changed

    def load_optimizer_states(self, states: Sequence[OptimizerState]) -> None:
        """Restore the states, and discard the graphs, which refer to the previous ones."""
        super().load_optimizer_states(states)
        self._graphs.clear()

    def _take_step(
        self, batch: Batch, stream: RandomStream, jobs: Sequence[Callable[[], None]]
    ) -> Tensor:
        run_jobs(jobs)
        shape = _round_up_shape(batch, self._settings.batch_size)
        key = (*shape, batch.x.shape[2])  # `augment_sets` may add a column.
        if key not in self._graphs:
            self._graphs[key] = self._create_graph(batch, *shape)
        graph = self._graphs[key]
        graph.inputs.copy_from(batch)
        graph.generator.manual_seed(stream.sample_seed())
        graph.run()
        return self._loss.clone()

    def _create_graph(self, example: Batch, set_count: int, row_count: int) -> _Graph:
        device = self._model.device
        z = example.z.new_empty((set_count, example.z.shape[1]), device=device)
        x = example.x.new_empty((set_count, row_count, example.x.shape[2]), device=device)
        static_batch = _StaticBatch(Batch(z, x, row_count > 1), self._loss.new_empty(set_count))
        stream = RandomStream(0)
        function = partial(self._apply_static_update, static_batch, stream)
        generator = stream.get_generator(device)
        return _Graph(static_batch, generator, CudaGraphFunction(function, generator))

    def _apply_static_update(
        self, static_batch: _StaticBatch, stream: RandomStream, is_capturing: bool
    ) -> None:
        z, x, padded = static_batch.batch
        self._clear_gradients()
        losses = self._model.compute_training_loss(z, x, padded=padded, stream=stream)
        loss = (losses * static_batch.weights).sum()
        loss.backward()
        self._loss.copy_(loss.detach())
        for group in self._optimizers.adamw.param_groups:  # It raises or warns on a mismatch.
            group["capturable"] = is_capturing
        self._apply_gradients()


def _round_up_shape(batch: Batch, batch_size: int) -> tuple[int, int]:
    """Round the row count, and the set count relative to `batch_size`, up to powers of 2."""
    set_count, row_count = batch.x.shape[:2]
    exponent = math.ceil(math.log2(set_count / batch_size))
    return math.ceil(batch_size * 2**exponent), 1 << (row_count - 1).bit_length()
