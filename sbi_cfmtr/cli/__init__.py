"""The `sbi-cfmtr` command. Importing this package does not import torch."""

from .app import main

__all__ = ["main"]
