"""Posteriors from any set of measurements: flow matching with a set transformer, for sbi."""

from importlib.metadata import version

import lazy_loader

# The names in `__init__.pyi` load on first use, so that the command's help need not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("sbi-cfmtr")
