"""A geometric search for the largest tempering step that meets a criterion."""

from collections.abc import Callable

from torch import Tensor

_SHRINK_FACTOR = 0.8
_MAX_STEPS = 200


def shrink_until[T: (float, Tensor)](is_satisfied: Callable[[T], bool], value: T) -> T:
    """Multiply `value` by `_SHRINK_FACTOR` until `is_satisfied`, at most `_MAX_STEPS` times."""
    for _ in range(_MAX_STEPS):
        if is_satisfied(value):
            break
        value = _SHRINK_FACTOR * value
    return value
