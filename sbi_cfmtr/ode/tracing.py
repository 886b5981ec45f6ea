"""Translation of a torch function to NumPy, by recording the operations of one call."""

import operator
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _stack_arrays(*arrays: np.ndarray, dim: int = 0) -> np.ndarray:
    if arrays[0].ndim > 1:
        return np.stack(arrays, dim)
    return np.array(arrays) if dim == 0 else np.array(arrays).T


def _clamp_array(array: np.ndarray, min: Any = None, max: Any = None) -> np.ndarray:
    array = array if min is None else np.maximum(array, min)
    return array if max is None else np.minimum(array, max)


_SAME_NAMES = (
    "abs ceil cos cosh exp expm1 floor log log10 log1p log2 matmul maximum minimum remainder sign "
    "sin sinh sqrt square tan tanh"
)
#: The equivalents of the functions and methods that are translated, by their names in torch.
_EQUIVALENTS_BY_NAME: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAMES.split()},
    **{name: getattr(operator, name) for name in "add sub mul neg pow gt ge lt le eq ne".split()},  # noqa: SIM905
    **{name: getattr(operator, name) for name in ("__pow__", "__and__", "__or__", "__invert__")},
    "__getitem__": operator.getitem,
    "__setitem__": operator.setitem,
    "__rsub__": lambda array, other: other - array,
    "__rtruediv__": lambda array, other: other / array,
    "__rpow__": lambda array, other: other**array,
    "div": operator.truediv,
    "sigmoid": special.expit,
    "relu": partial(_clamp_array, min=0),
    "clamp": _clamp_array,
    "clip": _clamp_array,
    "stack": _stack_arrays,
    "cat": lambda *arrays, dim=0: np.concatenate(arrays, dim),
    "sum": lambda array, dim, keepdim=False: array.sum(dim, keepdims=keepdim),
    "t": lambda array: array.T,
    "unsqueeze": lambda array, dim: np.expand_dims(array, dim),
    "double": lambda array: array.astype(float),
    "float": lambda array: array.astype(np.float32),
    "empty_like": lambda array: np.empty_like(array),
    "zeros_like": lambda array: np.zeros_like(array),
    "ones_like": lambda array: np.ones_like(array),
    "full_like": lambda array, fill_value: np.full_like(array, fill_value),
}
_EQUIVALENTS: dict[Any, Any] = {
    getattr(namespace, name): function
    for name, function in _EQUIVALENTS_BY_NAME.items()
    for namespace in (torch, Tensor)
    if hasattr(namespace, name)
} | {torch.where: np.where, Tensor.T.__get__: _EQUIVALENTS_BY_NAME["t"]}  # type: ignore[attr-defined]

#: What these return is equal in all calls.
_IGNORED_FUNCTIONS = {Tensor.dim, Tensor.dtype.__get__, Tensor.device.__get__}  # type: ignore[attr-defined]
#: These pass no time on to the slope. torch's distributions validate values with the last one.
_TIME_INDEPENDENT_FUNCTIONS = _IGNORED_FUNCTIONS | {torch.zeros_like, torch._is_all_true}
_COMPARISONS = {
    getattr(owner, name) for name in ("gt", "ge", "lt", "le") for owner in (torch, Tensor)
}


class TimeDependence(Enum):
    """Whether a function ignores `t`, only compares it with other values, or computes with it.

    `SCALAR` means that it reduces the times of a batch to one value, as `t[0]` or `any` does.
    """

    NONE = auto()
    PIECEWISE_CONSTANT = auto()
    GENERAL = auto()
    SCALAR = auto()


class _Operation(NamedTuple):
    """A call of `function` with the values at `inputs`, whose result is stored at `output`."""

    function: Callable[..., Any]
    inputs: tuple[int, ...]
    output: int


class Program:
    """The NumPy equivalent of a torch function of `(theta, t, y)`. Use `trace_function`.

    Args:
        values: The three arguments, the constants and the intermediate results, by index.
        operations: The calls in their order, each with whether it depends on `t` or `y`.
        output: The index of the result.
    """

    def __init__(
        self, values: list[Any], operations: list[tuple[_Operation, bool]], output: int
    ) -> None:
        self._values = values
        self._fixed_operations = [item for item, is_varying in operations if not is_varying]
        self._varying_operations = [
            (function, operator.itemgetter(*inputs), len(inputs) == 1, index)
            for (function, inputs, index), is_varying in operations
            if is_varying
        ]
        self._output = output

    def bind(self, theta: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Compute what depends only on `theta`, and return the function of `t` and `y`."""
        values = [theta, *self._values[1:]]
        for function, inputs, index in self._fixed_operations:
            values[index] = function(*(values[item] for item in inputs))

        def evaluate(t: np.ndarray, y: np.ndarray) -> np.ndarray:
            values[1] = t.copy()  # An assignment must not change the caller's times.
            values[2] = y
            for function, get_inputs, is_unary, index in self._varying_operations:
                inputs = get_inputs(values)
                values[index] = function(inputs) if is_unary else function(*inputs)
            return values[self._output]

        return evaluate


class _Recorder(TorchFunctionMode):
    """Records the operations on `arguments` and on the tensors that are computed from them."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._tensors = list(arguments)  # The references prevent reuse of the ids.
        self._indices = {id(tensor): index for index, tensor in enumerate(arguments)}
        self._values: list[Any] = [None] * len(arguments)
        self._varying_indices = {1, 2}
        self._operations: list[tuple[_Operation, bool]] = []
        self._is_complete = True
        self._time_functions: set[Any] = set()
        self._time_tensors = {id(arguments[1]): arguments[1]}  # `t`, and what is computed from it.

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = _list_tensors([args, list(kwargs.values())])
        if any(tensor is self._tensors[1] for tensor in tensors):
            self._time_functions.add(func)
        if func not in _TIME_INDEPENDENT_FUNCTIONS and any(
            id(tensor) in self._time_tensors for tensor in tensors
        ):
            self._time_tensors |= {id(tensor): tensor for tensor in _list_tensors(result)}
        if func not in _IGNORED_FUNCTIONS and any(
            id(tensor) in self._indices for tensor in tensors
        ):
            self._is_complete = self._is_complete and self._record(func, args, kwargs, result)
        return result

    @property
    def time_dependence(self) -> TimeDependence:
        """The use of `t` in the recorded call, whether or not that can be translated."""
        if any(tensor.ndim == 0 for tensor in self._time_tensors.values()):
            return TimeDependence.SCALAR
        functions = self._time_functions - _TIME_INDEPENDENT_FUNCTIONS
        if functions - _COMPARISONS:
            return TimeDependence.GENERAL
        return TimeDependence.PIECEWISE_CONSTANT if functions else TimeDependence.NONE

    def create_program(self, result: Tensor) -> Program | None:
        """Return the program that computes `result`, or None if an operation has no equivalent."""
        if not self._is_complete or id(result) not in self._indices:
            return None
        return Program(self._values, self._operations, self._indices[id(result)])

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
        """Append the equivalent of one call, and return whether there is one."""
        if func in (torch.unbind, Tensor.unbind) and args:
            dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % args[0].ndim
            for index, item in enumerate(result):
                self._append(operator.getitem, [args[0], (*[slice(None)] * dim, index)], item)
            return True
        if func in (torch.stack, torch.cat) and args:
            kwargs = {"dim": args[1]} if len(args) > 1 else kwargs
            args = args[0]
        function = _EQUIVALENTS.get(func)
        nested = [item for item in args if not isinstance(item, Tensor)]
        if function is None or _list_tensors([nested, list(kwargs.values())]):
            return False
        if isinstance(result, tuple):  # `where(condition)` returns indices, which vary.
            return False
        if isinstance(function, np.ufunc) and (kwargs or len(args) != function.nin):
            return False
        # An assignment must not change a value that later calls of the program share.
        if function is operator.setitem and self._add_input(args[0]) not in self._varying_indices:
            return False
        self._append(partial(function, **kwargs) if kwargs else function, args, result)
        return True

    def _append(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        inputs = tuple(map(self._add_input, args))
        output = len(self._values)
        self._values.append(None)
        is_varying = not self._varying_indices.isdisjoint(inputs)
        if is_varying:
            self._varying_indices.add(output)
        self._operations.append((_Operation(function, inputs, output), is_varying))
        if isinstance(result, Tensor):
            self._tensors.append(result)
            self._indices[id(result)] = output

    def _add_input(self, value: object) -> int:
        """Return the index of a recorded tensor, or store a constant and return its index."""
        if id(value) in self._indices:
            return self._indices[id(value)]
        self._values.append(value.numpy(force=True).copy() if isinstance(value, Tensor) else value)
        return len(self._values) - 1


def trace_function(
    function: Callable[[Tensor, Tensor, Tensor], Tensor], theta: Tensor, t: Tensor, y: Tensor
) -> tuple[Tensor, Program | None, TimeDependence]:
    """Return the result of `function(theta, t, y)`, its translation, and its use of `t`.

    The translation is None if the function reads a shape or a value, as a Python `if` does. The
    caller must compare the program with the function at another batch size: a loop over the batch,
    or an argument that only torch accepts, is not detected here.
    """
    with _Recorder([theta, t, y]) as recorder:
        result = function(theta, t, y)
    time_dependence = recorder.time_dependence
    program = None if time_dependence is TimeDependence.SCALAR else recorder.create_program(result)
    return result, program, time_dependence


def _list_tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []
