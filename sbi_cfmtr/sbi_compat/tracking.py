"""sbi's unexported experiment trackers."""

from sbi.sbi_types import Tracker
from sbi.utils.tracking import TensorBoardTracker

__all__ = ["TensorBoardTracker", "Tracker"]
