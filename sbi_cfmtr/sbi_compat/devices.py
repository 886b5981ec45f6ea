"""sbi's unexported device utilities."""

from sbi.utils.torchutils import infer_tensor_device

__all__ = ["infer_tensor_device"]
