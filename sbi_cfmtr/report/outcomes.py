"""The exact posteriors of a table's sets, where one set's failure does not discard the others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..data.sets import Sets
from ..numerics.errors import RemediableError, StaleSolveCacheError
from .warning_capture import CapturedWarning, capture_surrogate_rejections, capture_warnings

PROGRESS_DELAY_SECONDS = 2


class SetOutcome[Result](NamedTuple):
    """The result of one set, or the error that its sampler raised. Messages name the set."""

    result: Result | Exception
    warnings: list[CapturedWarning]


def capture_outcome[Result](sample: Callable[[], Result], observed: Sets) -> SetOutcome[Result]:
    """Call `sample`, and prefix its error or its warnings with the label of the set `observed`.

    Raises:
        StaleSolveCacheError: If `sample` raises it, since it invalidates the entire run.
    """
    label = observed.get_label(0)
    with capture_warnings() as captured, capture_surrogate_rejections() as rejections:
        try:
            result = sample()
        except StaleSolveCacheError:
            raise
        except (RuntimeError, ValueError) as error:
            return SetOutcome(_add_context(error, label), [])
    labeled = [CapturedWarning(f"{label}: {message}", category) for message, category in captured]
    return SetOutcome(result, labeled + rejections)


def check_any_succeeded(outcomes: Sequence[SetOutcome], operation_name: str) -> None:
    """Raise the first error if all `outcomes` of the operation `operation_name` are errors."""
    errors = [outcome.result for outcome in outcomes if isinstance(outcome.result, Exception)]
    if len(errors) < len(outcomes):
        return
    if len(errors) == 1:
        raise errors[0]
    context = f"{operation_name} failed for all {len(errors):,} groups. The first"
    raise _add_context(errors[0], context)


def _add_context(error: Exception, context: str) -> Exception:
    """Return a picklable error that begins with `context` and has the same remedy as `error`."""
    result: Exception
    if isinstance(error, RemediableError):
        result = type(error)(f"{context}: {error.problem}")
    else:
        result = ValueError(f"{context}: {error}")
    for note in getattr(error, "__notes__", []):  # Pickling keeps notes, but not the cause.
        result.add_note(note)
    result.__cause__ = error
    return result
