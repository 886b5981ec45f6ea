"""The lines of a verdict, and their severities."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

#: The number of names in one finding, and of findings of one kind.
MAX_LISTED_COUNT = 8


class Severity(IntEnum):
    """The severity of a finding, in ascending order."""

    GOOD = 0
    NOTE = 1
    CAUTION = 2
    BAD = 3


class Finding(NamedTuple):
    """One line of a verdict."""

    severity: Severity
    text: str


def format_names(names: Sequence[str]) -> str:
    """Join `names` with commas, and replace those beyond `MAX_LISTED_COUNT` by their number."""
    if len(names) <= MAX_LISTED_COUNT + 1:
        return ", ".join(names)
    return f"{', '.join(names[:MAX_LISTED_COUNT])} and {len(names) - MAX_LISTED_COUNT:,} more"
