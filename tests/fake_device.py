"""A fake GPU: tensors that report another device, and compute on the CPU.

As on CUDA, mixing devices raises an error. Each host-device synchronization is counted. Importing
this module registers a torch backend irreversibly, so it needs a separate process.
"""

from collections import Counter
from functools import cache

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
backend_registration._setup_privateuseone_for_python_backend("fakegpu")
torch.fakegpu.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.autograd.set_multithreading_enabled(False)

DEVICE = torch.device("fakegpu:0")
#: Name fragments of the operators that pass a value, a size or a solver's status to the host.
_SYNCHRONIZING_OPERATORS = (
    "_local_scalar_dense",
    "nonzero",
    "unique",
    "bincount",
    "equal",
    "_linalg_check_errors",
)
_INDEXING_OPERATORS = ("index", "index_put", "index_put_", "_index_put_impl_")
#: The number of synchronizations, by operator name.
synchronization_counts = Counter()


class DeviceTensor(torch.Tensor):
    """A tensor on `DEVICE`, whose data are in `host_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, data.shape, dtype=data.dtype, device=DEVICE, **layout
        )
        self.host_tensor = data
        return self

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"DeviceTensor({self.host_tensor})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, dict(kwargs or {}))


class FakeDeviceMode(TorchDispatchMode):
    """A mode in which factory functions, such as `torch.zeros`, accept `DEVICE`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, dict(kwargs or {}))


# `torch.tensor` and `new_tensor` allocate and copy without passing through Python's dispatch.
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty_strided",
    lambda size, stride, **options: DeviceTensor(
        torch.empty_strided(size, stride, dtype=options.get("dtype"))
    ),
    "PrivateUse1",
)
_library.impl(
    "_copy_from",
    lambda source, target, *_: _dispatch_operator(aten.copy_.default, (target, source), {}),
    "PrivateUse1",
)


def _map_tensors(function, value):
    """Apply `function` to each tensor in a nested `value`. This is faster than torch's pytrees."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_map_tensors(function, item) for item in value])
    return value


def _list_tensors(values):
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _list_tensors(value)
    return tensors


def _unwrap_tensors(value):
    """Replace each `DeviceTensor` in an operator's argument `value` by its `host_tensor`."""
    if isinstance(value, (list, tuple)):
        return [_unwrap_tensors(item) for item in value]
    return getattr(value, "host_tensor", value)


@cache
def _is_synchronizing(operator):
    if operator is aten.normal.Tensor_Tensor:  # It checks the sign of its scales on the host.
        return True
    name = operator.overloadpacket.__name__
    return any(fragment in name for fragment in _SYNCHRONIZING_OPERATORS)


def _is_on_device(tensor):
    return isinstance(tensor, DeviceTensor)


def _dispatch_operator(operator, args, kwargs):
    """Check the devices of the arguments, count synchronizations, and compute on the CPU."""
    tensors = _list_tensors((*args, *kwargs.values()))
    device_inputs = {id(tensor.host_tensor): tensor for tensor in filter(_is_on_device, tensors)}
    output_device = kwargs.get("device")
    has_device_output = output_device.type == DEVICE.type if output_device else bool(device_inputs)
    if not (device_inputs or has_device_output):
        return operator(*args, **kwargs)

    name = operator.overloadpacket.__name__
    if name in _INDEXING_OPERATORS:
        indices = [index for index in args[1] if index is not None]
        if not _is_on_device(args[0]):
            raise RuntimeError("A CPU tensor is indexed by a tensor on the device.")
        tensors = [tensor for tensor in tensors if not any(tensor is index for index in indices)]
        synchronization_counts[name] += any(
            index.dtype == torch.bool or not _is_on_device(index) for index in indices
        )
    if name in ("_to_copy", "copy_"):
        is_transfer = len(device_inputs) != len(tensors) or not has_device_output
        is_non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        synchronization_counts[name] += is_transfer and not is_non_blocking
    elif device_inputs and any(tensor.ndim and not _is_on_device(tensor) for tensor in tensors):
        raise RuntimeError(f"{operator} got tensors on two devices.")
    if _is_synchronizing(operator):
        synchronization_counts[name] += 1

    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    host_kwargs = {key: _unwrap_tensors(value) for key, value in kwargs.items()}
    result = operator(*map(_unwrap_tensors, args), **host_kwargs)
    is_copy_to_host = name == "copy_" and id(result) not in device_inputs
    if is_copy_to_host or not has_device_output:
        return result

    def wrap_output(output):
        alias = device_inputs.get(id(output))
        return alias if alias is not None and alias.shape == output.shape else DeviceTensor(output)

    return _map_tensors(wrap_output, result)
