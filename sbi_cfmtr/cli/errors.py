"""Errors and warnings as the command line prints them: one line, with options as remedies."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..numerics.errors import (
    AmbiguousDateError,
    AmbiguousLongFormError,
    AmbiguousSheetError,
    BudgetExceededError,
    CheckpointExistsError,
    EmptySupportError,
    IncompleteStoreError,
    LostSimulationsError,
    MissingOriginError,
    OutOfRangeError,
    RemediableError,
    StaleSolveCacheError,
    SubspaceRequiredError,
    TrainingInterruptedWarning,
    UnreliableForecastError,
    UnsupportedObservationError,
)

type RemedyTable = Mapping[type[RemediableError], str]

#: The command line's counterpart of `RemediableError.remedy`, which names Python arguments.
REMEDIES: dict[type[RemediableError], str] = {
    AmbiguousDateError: "Pass --date-order dmy, mdy or ymd.",
    AmbiguousLongFormError: "Name the two columns with --quantity and --value.",
    AmbiguousSheetError: "Name one with --sheet.",
    BudgetExceededError: (
        "Check the data's units, ask for fewer samples, or train a network that covers this set "
        "better."
    ),
    CheckpointExistsError: "Pass --resume to continue from it, or delete it.",
    EmptySupportError: (
        "Check the units and the support of the noise, narrow the prior, or use --refine with a "
        "well-trained network."
    ),
    IncompleteStoreError: "Complete it with `simulate --resume`.",
    LostSimulationsError: "To train on the remaining simulations, pass --allow-lost.",
    MissingOriginError: (
        "Pass the start and the model's unit, as in --origin '2024-03-01 08:00' --unit hours, or "
        "write the time since the start as a number."
    ),
    OutOfRangeError: (
        "Fine-tune the model to cover it, with `train --pretrained`, or pass --extrapolate. If the "
        "task has a likelihood, use --refine, which is exact for any set."
    ),
    StaleSolveCacheError: (
        "Restore the task and the table to continue that run, or pass --force to restart."
    ),
    SubspaceRequiredError: "For more, use --subspace.",
    TrainingInterruptedWarning: "Pass --resume to continue.",
    UnreliableForecastError: "Check that the model can produce the table, or predict fewer rows.",
    UnsupportedObservationError: "Otherwise, if the task has a likelihood, use --refine.",
}
#: The remedies of `fit`, which has no network.
FIT_REMEDIES = REMEDIES | {
    BudgetExceededError: (
        "Check the data's units, or raise --max-solves to continue from the stored solves."
    ),
    EmptySupportError: "Check the units and the support of the noise, or narrow the prior.",
}
#: The types whose messages are written for users. Any other type indicates a bug.
_USER_FACING_TYPES = (ValueError, OSError, RuntimeError, ImportError, Warning, str)


def format_error(error: BaseException | str, remedies: RemedyTable = REMEDIES) -> str:
    """Format an error or a warning as one line. An unexpected error includes its type's name."""
    if isinstance(error, RemediableError):
        text = f"{error.problem} {_get_remedy(error, remedies)}"
    elif hasattr(error, "format_message"):  # Typer's usage errors have no public base class.
        text = error.format_message()
    elif isinstance(error, _USER_FACING_TYPES):
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error} (SBI_CFMTR_DEBUG=1 shows the traceback)"
    notes = [note for note in _list_notes(error) if note not in text]
    return " ".join(" ".join([text, *notes]).split())


@contextmanager
def use_remedies(remedies: RemedyTable) -> Iterator[None]:
    """Convert a `RemediableError` in a block to a `ValueError` with its remedy from `remedies`."""
    try:
        yield
    except RemediableError as error:
        raise ValueError(format_error(error, remedies)) from error


def _list_notes(error: BaseException | str) -> list[str]:
    """Return the notes of `error` or, if it has none, those of its direct cause."""
    cause = getattr(error, "__cause__", None)
    return getattr(error, "__notes__", None) or getattr(cause, "__notes__", [])


def _get_remedy(error: RemediableError, remedies: RemedyTable) -> str:
    matches = (remedy for error_type, remedy in remedies.items() if isinstance(error, error_type))
    return next(matches, error.remedy)
