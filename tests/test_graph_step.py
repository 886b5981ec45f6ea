"""The step for CUDA graphs, with a graph that is recorded and replayed on the CPU."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
from problems import PRIOR, create_trainer, have_equal_weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sbi_cfmtr import Architecture
from sbi_cfmtr.data.parsing import parse_sets
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.surrogates.regression_network import OutputScale, RegressionNetwork
from sbi_cfmtr.surrogates.row_emulator import RowEmulator
from sbi_cfmtr.training import graph_step
from sbi_cfmtr.training.batches import Batch
from sbi_cfmtr.training.distributed import Ranks
from sbi_cfmtr.training.graph_step import GraphStep
from sbi_cfmtr.training.settings import TrainingSettings
from sbi_cfmtr.training.step import TrainingStep

SETTINGS = TrainingSettings(100, 0, 16, 1e-2, 0.1, 1, 1.0)
#: Operators that read a value or a size on the host, or create a tensor from the host's data.
HOST_OPERATORS = ("_local_scalar_dense", "nonzero", "equal", "_linalg_check_errors", "lift_fresh")


class RecordedFunction(TorchDispatchMode):
    """A `CudaGraphFunction` for the CPU, which freezes Python numbers, shapes and addresses."""

    def __init__(self, function, generator):
        super().__init__()
        self._function = function
        self._is_warm = False
        self._calls = []

    def __call__(self):
        if not self._is_warm:
            self._is_warm = True
            self._function(False)
        elif not self._calls:
            with self:
                self._function(True)
        else:
            for operator, args, kwargs, outputs in self._calls:
                results = operator(*args, **kwargs)
                for output, result in zip(*map(tree_leaves, (outputs, results)), strict=True):
                    if output is not None:
                        output.copy_(result)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in HOST_OPERATORS, operator
        outputs = operator(*args, **kwargs or {})
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if operator.namespace == "aten" and not is_view:
            call = (operator, args, kwargs or {}, outputs)
            self._calls.append(tree_map_only(torch.Tensor, lambda tensor: tensor.data, call))
        return outputs


def create_eager_function(function, generator):
    return lambda: function(False)


def create_batches(shapes):
    return [
        Batch(PRIOR.sample((set_count,)), torch.randn(set_count, row_count, 3), padded=False)
        for set_count, row_count in shapes
    ]


def create_model(name):
    ((z, x, _),) = create_batches([(50, 4)])
    if name == "emulator":
        return RowEmulator(z, parse_sets(x), 1)
    if name == "surrogate":
        return RegressionNetwork(2, x[:, 0, :1], OutputScale(*torch.ones(3, 1)), 8, 1)
    trainer = create_trainer(design_columns=1, architecture=Architecture(8, 1, 32, 1))
    return trainer.append_simulations(z, x).train(steps=1).train()


def take_steps(model, batches, step_class, function_class=None):
    model = copy.deepcopy(model)
    step = step_class(model, SETTINGS, 0.1, Ranks())
    with patch.object(graph_step, "CudaGraphFunction", function_class):
        losses = [
            step.update_weights(batch, 1 / (index + 1), RandomStream(index))
            for index, batch in enumerate(batches)
        ]
    return model, torch.stack(losses), step


@pytest.mark.parametrize("name", ["estimator", "emulator", "surrogate"])
def test_replayed_graph_equals_eager_execution(name):
    """The replays follow changes of the data, the padding, the noise, the rate and SOAP's bases."""
    model = create_model(name)
    shapes = [(16, 4), (15, 3), (16, 3), (3, 1), (9, 4)]
    batches = create_batches(
        [(set_count, 1 if name == "surrogate" else row_count) for set_count, row_count in shapes]
    )
    expected_model, expected_losses, _ = take_steps(
        model, batches, GraphStep, create_eager_function
    )
    model, losses, step = take_steps(model, batches, GraphStep, RecordedFunction)
    assert len(step._graphs) == 2
    assert torch.equal(losses, expected_losses)
    assert have_equal_weights(model, expected_model)
    if name == "surrogate":
        assert not pickle.loads(pickle.dumps(step))._graphs


@patch("sbi_cfmtr.numerics.precision.has_bfloat16", lambda device: False)
def test_padding_changes_neither_loss_nor_gradient():
    model = create_model("emulator")  # Its loss of real values is not random.
    batches = create_batches([(11, 3)])
    expected_model, expected_losses, _ = take_steps(model, batches, TrainingStep)
    model, losses, _ = take_steps(model, batches, GraphStep, create_eager_function)
    torch.testing.assert_close(losses, expected_losses)
    for weight, expected in zip(model.parameters(), expected_model.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, expected.grad)


@pytest.mark.parametrize(
    ("distributed", "message"), [(False, "needs a CUDA device"), (True, "neither distributed")]
)
def test_unsupported_cuda_graph_is_rejected(distributed, message):
    with pytest.raises(ValueError, match=message):
        create_trainer().train(cuda_graph=True, distributed=distributed)
