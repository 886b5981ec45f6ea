"""Checks of simulations before they enter a training dataset."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

from ..data.column_statistics import subsample_rows
from ..numerics.errors import emit_warning
from ..numerics.random import seed_globals
from ..numerics.resolution import flag_rounded_columns
from ..priors import Normalizer
from ..problem.inverse_problem import InverseProblem
from ..simulation.results import FailureCounts, SimulationBatch
from ..simulation.row_order import check_row_exchangeability

NON_FINITE_CAUSE = "returned NaN or inf"
#: With fewer simulations, the statistical checks are skipped: values may be equal by chance.
_MIN_CHECKED_COUNT = 20
#: The number of parameter vectors above which the prior check uses a subset.
_TESTED_THETA_COUNT = 5000
_REFERENCE_DRAW_COUNT = 10_000
_MAX_P_VALUE = 1e-7
_MIN_KS_STATISTIC = 0.05
#: The threshold for the norm of z. It is higher, because a grid over the prior is valid although
#: its norms are not distributed like those of draws.
_MIN_NORM_KS_STATISTIC = 0.15


class _Statistic(NamedTuple):
    """A function of θ, (B, D) -> (B,), and the smallest distance at which its test rejects."""

    description: str
    compute: Callable[[Tensor], Tensor]
    min_distance: float


def check_prior_draws(theta: Tensor, normalizer: Normalizer, names: Sequence[str]) -> None:
    """Compare each coordinate of z, and its norm, with prior draws by Kolmogorov-Smirnov tests.

    Raises:
        ValueError: If a test rejects that (B, D) `theta` was drawn from the prior.
    """
    with seed_globals(0):
        reference = normalizer.prior.sample(torch.Size([_REFERENCE_DRAW_COUNT]))
    norm = _Statistic(
        "the norm of the vector",
        lambda points: normalizer.to_normal(points).norm(dim=1),
        _MIN_NORM_KS_STATISTIC,
    )
    if difference := _describe_difference(theta, reference, normalizer, names, norm):
        raise ValueError(
            f"theta does not look drawn from the prior ({difference}), which would bias the "
            "posterior. Pass the correct prior, or the distribution of theta as `proposal=`, and "
            "do not remove failed simulations. `check_prior=False` skips this check."
        )


def check_proposal_draws(
    theta: Tensor,
    reference: Tensor,
    compute_log_ratio: Callable[[Tensor], Tensor],
    normalizer: Normalizer,
    names: Sequence[str],
) -> None:
    """Compare each coordinate of z, and a proposal's density, with its `reference` draws.

    `compute_log_ratio` gives the log ratio of the proposal's density to the prior's.

    Raises:
        ValueError: If a test rejects that (B, D) `theta` was drawn from the proposal.
    """

    def compute_log_density(points: Tensor) -> Tensor:
        log_prior = normalizer.compute_log_prior(normalizer.to_normal(points))
        return compute_log_ratio(points) + log_prior.cpu()

    density = _Statistic("the proposal's density", compute_log_density, _MIN_KS_STATISTIC)
    if difference := _describe_difference(theta, reference, normalizer, names, density):
        raise ValueError(
            f"theta does not look drawn from `proposal` ({difference}), which would bias the "
            "posterior. Pass the distribution that theta was drawn from, and do not remove failed "
            "simulations. `check_prior=False` skips this check."
        )


def _describe_difference(
    theta: Tensor,
    reference: Tensor,
    normalizer: Normalizer,
    names: Sequence[str],
    statistic: _Statistic,
) -> str | None:
    """Describe the first coordinate of z, or else `statistic`, whose distributions differ."""
    theta = theta[:: max(1, len(theta) // _TESTED_THETA_COUNT)].unique(dim=0)
    if len(theta) < _MIN_CHECKED_COUNT:
        return None
    samples = [
        torch.column_stack([normalizer.to_normal(points).cpu(), statistic.compute(points).cpu()])
        for points in (theta, reference)
    ]
    test = stats.ks_2samp(*(sample.numpy() for sample in samples), method="asymp")
    is_rejected = (test.pvalue < _MAX_P_VALUE) & (test.statistic > _MIN_KS_STATISTIC)
    is_rejected[-1] &= test.statistic[-1] > statistic.min_distance
    if not is_rejected.any():
        return None
    index = int(is_rejected.argmax())
    quantity = repr(names[index]) if index < len(names) else statistic.description
    return f"Kolmogorov-Smirnov statistic {test.statistic[index]:.2f} for {quantity}"


def check_simulator_output(task: InverseProblem, simulations: SimulationBatch) -> None:
    """Check the resolution and the exchangeability of the rows of a stochastic simulator."""
    measured = simulations.values.flatten(0, 1)
    check_measurement_resolution(measured, task.schema.measured, len(simulations))
    check_row_exchangeability(task, simulations)


def check_measurement_resolution(
    measured: Tensor, names: Sequence[str], simulation_count: int
) -> None:
    """Raise a ValueError if float32 rounding removed the variation of (M, V) measurements."""
    if simulation_count < _MIN_CHECKED_COUNT:
        return
    sample = subsample_rows(measured)
    if indices := flag_rounded_columns(sample).nonzero()[:, 0].tolist():
        raise ValueError(
            f"Single precision does not resolve the simulated column {names[indices[0]]!r}, whose "
            f"float32 values are nearly constant at {sample[:, indices[0]].nanmedian():.10g}. "
            "Simulate in float64, subtract an offset, or drop the column if it is a constant."
        )


def report_failures(failed_count: int, total_count: int, usable_count: int, cause: str) -> None:
    """Warn about failed simulations, or raise a ValueError if `usable_count` is 0."""
    if not usable_count:
        raise ValueError(
            f"All {total_count} simulations {cause}. If NaN marks cells that were not "
            "measured, pass `allow_missing=True`."
        )
    if failed_count:
        emit_warning(
            f"{failed_count} of {total_count} simulations {cause}, and are excluded. The "
            "posterior assigns low probability to parameters at which the model fails."
        )


def report_task_failures(task: InverseProblem, counts: FailureCounts, usable_count: int) -> None:
    """Call `report_failures` for simulations of `task`, and warn about lost ones."""
    cause = NON_FINITE_CAUSE
    if task.has_likelihood:
        domain = task.observation_model.domain
        if any(domain.is_non_negative):
            cause += ", or a negative mean"
        if any(domain.is_probability):
            cause += ", or a probability above 1"
    if counts.raised:
        cause += f", or raised ({counts.raised}; first {counts.first_error})"
    report_failures(counts.failed, counts.total, usable_count, cause)
    if counts.lost:
        emit_warning(f"{describe_lost_simulations(counts.lost)}, each in two attempts.")


def describe_lost_simulations(counts_by_reason: Counter[str]) -> str:
    """Return a clause with the number of simulations that timed out or killed their worker."""
    counts = ", ".join(f"{count} {reason}" for reason, count in counts_by_reason.items())
    return f"{counts_by_reason.total()} simulations were lost ({counts})"
