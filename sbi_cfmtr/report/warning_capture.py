"""Warnings and log messages as values, which workers can return and the verdict can list."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from sys import maxsize
from typing import NamedTuple

#: The beginning of the log messages in which the samplers reject a surrogate.
SURROGATE_REJECTION_PREFIX = "No surrogate is used"


class SurrogateRejectionWarning(UserWarning):
    """The category of a captured reason why a sampler solved the model directly."""


class CapturedWarning(NamedTuple):
    """The text and the type of a warning."""

    message: str
    category: type[Warning]


@contextmanager
def capture_warnings() -> Iterator[list[CapturedWarning]]:
    """Suppress all warnings in a block, and yield a list for the distinct `UserWarning`s.

    The list is filled when the block ends.
    """
    captured: list[CapturedWarning] = []
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        yield captured
    captured.extend(
        dict.fromkeys(CapturedWarning(str(record.message), record.category) for record in records)
    )


@contextmanager
def capture_surrogate_rejections() -> Iterator[list[CapturedWarning]]:
    """Yield a list for the reasons for rejecting a surrogate that are logged in a block.

    The list is filled when the block ends.
    """
    captured: list[CapturedWarning] = []
    logger = logging.getLogger("sbi_cfmtr.exact")
    handler = BufferingHandler(maxsize)
    previous_level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.addHandler(handler)
    try:
        yield captured
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
    captured.extend(
        CapturedWarning(message, SurrogateRejectionWarning)
        for message in (record.getMessage() for record in handler.buffer)
        if message.startswith(SURROGATE_REJECTION_PREFIX)
    )
