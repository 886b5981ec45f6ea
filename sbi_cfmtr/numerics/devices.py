"""Validation of compute devices."""

import torch
from sbi.utils.torchutils import process_device


def resolve_device(device: str | torch.device | None) -> str:
    """Return sbi's canonical name for `device`, which may be "gpu".

    Raises:
        ValueError: If the device is not available, or does not support float64, which priors and
            the Gaussian head need.
    """
    try:
        # For "mps", sbi would change torch's default dtype.
        name = str(device) if str(device).startswith("mps") else process_device(device)
    except RuntimeError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise ValueError(f'The device "{device}" is not available: {cause}') from error
    if name.startswith("mps") or not _supports_float64(name):
        raise ValueError(
            f'The device "{name}" does not support float64, which sbi_cfmtr needs. Use '
            'device="cpu" or a CUDA device.'
        )
    return name


def _supports_float64(device: str) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device).exp()
    except (TypeError, RuntimeError):
        return False
    return True
