"""Mixed precision, torch's gradient modes, and copies to a device that do not synchronize."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch import Tensor

from .aliases import ArrayLike


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def select_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype for matrix products on `device`."""
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def create_autocast_context(device: torch.device, *, enabled: bool) -> torch.autocast:
    """Return a context in which matrix products use `select_matmul_dtype`, if `enabled`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and has_bfloat16(device))


@contextmanager
def disable_autocast() -> Iterator[None]:
    """Run a block outside the caller's `torch.autocast`, which would lower its precision."""
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def disable_inference_mode() -> Iterator[None]:
    """Run a block outside the caller's `torch.inference_mode`, so that it can enable gradients."""
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(mode=False), torch.set_grad_enabled(is_grad_enabled):
        yield


def copy_to_device(values: ArrayLike, like: Tensor) -> Tensor:
    """Return `values` with the dtype and device of `like`, without a host synchronization."""
    return torch.as_tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def get_constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Return a cached, read-only `copy_to_device`, since a CUDA graph cannot capture that copy."""
    return _create_constant(values, like.dtype, like.device)


@cache
def _create_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with disable_inference_mode():
        return torch.tensor(values, dtype=dtype, device=device)
