"""The standard normal noise that a posterior maps to its draws."""

from collections.abc import Sequence
from numbers import Integral
from typing import cast

import torch
from torch import Tensor

from ..numerics.random import RandomStream, derive_seed, resolve_seed

#: The limit on draws times sets times parameters, in one call.
MAX_SAMPLE_ELEMENTS = 2_000_000_000

#: A number of draws, or the leading dimensions of the result.
type SampleShape = int | Sequence[int]


def parse_sample_shape(sample_shape: SampleShape) -> torch.Size:
    """Convert a Python or NumPy integer, or a sequence of them, to a shape."""
    if isinstance(sample_shape, Integral):
        return torch.Size([int(sample_shape)])
    return torch.Size(cast(Sequence[int], sample_shape))


def create_sampling_stream(seed: int | None) -> RandomStream:
    """Create the stream for a posterior's draws. None selects the global generators.

    The stream's seed is derived from `seed`. Otherwise the noise would equal that of a true θ which
    was drawn from the prior with the same `seed`.
    """
    return RandomStream(None if seed is None else derive_seed(resolve_seed(seed)))


def sample_base_noise(
    shape: torch.Size, set_count: int, dim: int, stream: RandomStream, device: str | torch.device
) -> Tensor:
    """Draw standard normal noise, (`set_count`, M, `dim`), where M is the product of `shape`.

    Raises:
        ValueError: If `shape` is negative, or the result would exceed `MAX_SAMPLE_ELEMENTS`.
    """
    size = torch.Size([set_count, shape.numel(), dim])
    if min(shape, default=0) < 0 or size.numel() > MAX_SAMPLE_ELEMENTS:
        raise ValueError(
            f"Cannot draw sample_shape={tuple(shape)} for {set_count} sets and {dim} parameters: "
            f"a call returns from 0 to {MAX_SAMPLE_ELEMENTS:,} elements."
        )
    return torch.randn(size, device=device, generator=stream.get_generator(device))
