"""The location and the context of an exception that a user's model raises."""

import traceback
from collections.abc import Sequence
from pathlib import Path


def locate_exception(error: BaseException) -> str:
    """Return the innermost location of `error` in the user's code, such as `model.py:12`."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    frame = user_frames[-1]
    if frame.filename.startswith("<"):  # Code that was pickled for a worker has no file name.
        return f"{frame.name}, line {frame.lineno}"
    return f"{Path(frame.filename).name}:{frame.lineno}"


def add_call_note(
    error: Exception, theta_shape: Sequence[int], design_shape: Sequence[int]
) -> None:
    """Add the location of `error`, and the shapes of the model's arguments, as a note."""
    axes = "[sets, parameters] and design[sets, rows, columns]"
    if len(theta_shape) == 1:
        axes = axes.replace("sets, ", "")
    error.add_note(
        f"The model raised this at {locate_exception(error)}. Its arguments are the arrays "
        f"theta{axes}, of shapes {tuple(theta_shape)} and {tuple(design_shape)}."
    )
