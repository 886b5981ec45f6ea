"""The exception types that callers distinguish, and warnings attributed to the caller's code."""

import contextlib
import os
import warnings
from pathlib import Path


class RemediableError(Exception):
    """An error whose remedy depends on the interface.

    Its message is `problem` followed by the remedy for Python callers. The command line selects its
    own remedy by the exception's type.

    Args:
        problem: Complete sentences that state the cause. They must not name an argument or a
            command-line option as the remedy.
    """

    remedy = ""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


class BudgetExceededError(RemediableError, RuntimeError):
    """A sampler reached `max_solves` before its result passed the checks.

    Examples:
        >>> from sbi_cfmtr import BudgetExceededError, sample_reference
        >>> try:
        ...     sample_reference(task, x_o, max_solves=100)
        ... except BudgetExceededError:
        ...     print("The budget is too small.")
        The budget is too small.
    """

    remedy = (
        "Increase `max_solves`, request fewer samples, or use `refine` with a network that covers "
        "this set well."
    )


class ConvergenceError(RuntimeError):
    """A sampler did not pass its convergence checks within its limits on steps and retries.

    Examples:
        >>> from sbi_cfmtr import ConvergenceError, sample_reference
        >>> try:
        ...     print(sample_reference(task, x_o, 100, seed=0).method)
        ... except ConvergenceError as error:
        ...     print(f"No result could be confirmed: {error}")
        smc
    """


class EmptySupportError(RemediableError, ValueError):
    """The likelihood is zero at all prior draws."""

    remedy = (
        "Check the units and the support of the noise, narrow the prior, or use `refine` with a "
        "well-trained network."
    )


class OutOfRangeError(RemediableError, ValueError):
    """A set lies outside the range of the network's training data."""

    remedy = (
        "Retrain to cover it, which `pretrained=` shortens, or pass `extrapolate=True`. If the "
        "task has a likelihood, use `refine`, which is exact for any set."
    )


class UnsupportedObservationError(RemediableError, ValueError):
    """The network cannot be evaluated for a set, even by extrapolation."""

    remedy = "Otherwise use `refine`."


class LostSimulationsError(RemediableError, ValueError):
    """Simulations timed out or crashed repeatedly, so the remaining ones may be biased."""

    remedy = "To train on the remaining simulations, pass `allow_lost=True`."


class IncompleteStoreError(RemediableError, ValueError):
    """A simulation store lacks results."""

    remedy = "Complete it with `fill`."


class CheckpointExistsError(RemediableError, FileExistsError):
    """A new training run would overwrite a checkpoint."""

    remedy = "Pass `resume_training=True` to continue from it, or delete it."


class StaleSolveCacheError(RemediableError, ValueError):
    """A solve cache was filled by another model, or at another design."""

    remedy = "Use a new directory."


class SubspaceRequiredError(RemediableError, ValueError):
    """The prior has too many parameters for a network without a subspace."""

    remedy = "For more parameters, use `from_task(task, subspace=True)`."


class AmbiguousSheetError(RemediableError, ValueError):
    """Several sheets of a workbook have the required columns."""

    remedy = "Select one with `sheet=`."


class MissingOriginError(RemediableError, ValueError):
    """A table has dates or clock times, but no origin and unit for converting them."""

    remedy = (
        'Pass the start and the model\'s unit to `read_table`, as in `origin="2024-03-01 08:00", '
        'unit="hours"`, or write the time since the start as a number.'
    )


class AmbiguousDateError(RemediableError, ValueError):
    """The dates of a table are valid in more than one order of day, month and year."""

    remedy = 'Pass `date_order="dmy"`, `"mdy"` or `"ymd"`.'


class AmbiguousLongFormError(RemediableError, ValueError):
    """Several columns of a long-form table could hold the quantities' names or their values."""

    remedy = "Name the two columns with `quantity=` and `value=`."


class UnreliableForecastError(RemediableError, ValueError):
    """The simulations do not determine the distribution of new rows given the observed ones."""

    remedy = (
        "Increase `num_simulations`, and check with `check_observation` that the model can "
        "produce the observed set."
    )


class TrainingInterruptedWarning(RemediableError, UserWarning):
    """Training was interrupted before its last step."""

    remedy = "Pass `resume_training=True` to continue."


class ImplausibleValueWarning(UserWarning):
    """A measured value lies far outside the range of the network's training data."""


def emit_warning(message: str | Warning, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    import torch  # The command line imports this module before it needs torch.

    # torch and contextlib add the frames of decorators such as `torch.no_grad`.
    prefixes = (
        f"{Path(__file__).parents[1]}{os.sep}",
        f"{Path(torch.__file__).parent}{os.sep}",
        contextlib.__file__.removesuffix(".py"),
    )
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=prefixes)
