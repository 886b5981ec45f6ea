"""Tests of whether the model can have produced an observed set."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ..data.sets import MAX_ROWS, Sets
from ..numerics.aliases import SetLike
from ..numerics.random import RandomStream
from ..numerics.threads import use_worker_threads
from ..numerics.validation import check_optional_flag, parse_count
from ..posteriors.base_noise import sample_base_noise
from ..posteriors.set_posterior import SetPosterior
from ..problem.inverse_problem import InverseProblem
from ..problem.predictive import Predictive, create_predictive
from ..surrogates.substitution import is_substitute, select_model
from .fixed_design import sample_template_indices
from .likelihood_statistic import create_likelihood_statistic

#: The smallest number of null sets with which a p-value can be as low as 0.05.
_MIN_NULL_COUNT = 19
_DEFAULT_NULL_COUNT = 199
_MAX_NULL_COUNT = 100_000
_REPLICATE_COUNT = 50
#: The surrogate is confirmed among at least this many posterior draws, and as many prior draws.
_MIN_PROBE_COUNT = 8
_MAX_ROWS_PER_CHUNK = 1 << 18
#: Prevents 0 / 0 in a cell whose replicates all equal the measurement.
_MIN_PREDICTIVE_SD = 1e-300
#: The runs test flags a count of sign changes that is this many sds below its expectation.
_RUNS_THRESHOLD_SDS = 3.5
#: Sets of one size use the same null sets, which at worst about doubles the false-alarm rate.
_FALSE_ALARM_INFLATION = 2


@dataclass(frozen=True)
class ObservationCheck:
    """The result of `check_observation`.

    Attributes:
        p_value: The fraction of the null sets, counting the observed one, whose statistic is at
            least `statistic`. It is uniform if the model is correct, whatever the accuracy of
            the network and of the surrogate.
        statistic: The mean squared residual of the observed set.
        null: The statistic of each null set whose simulation succeeded, (num_null,) at most.
        residuals: The distance of each measurement from its prediction, in predictive standard
            deviations, (N, V). Their magnitude is at most about 7. Missing cells are NaN.
        used_surrogate: Whether the predictions came from the posterior's surrogate.

    Examples:
        >>> from sbi_cfmtr import check_observation
        >>> check = check_observation(posterior, task, x_o, num_null=19, seed=0)
        >>> check.null.shape, len(check.residuals) == len(x_o)
        (torch.Size([19]), True)
    """

    p_value: float
    statistic: float
    null: Tensor = field(repr=False)
    residuals: Tensor = field(repr=False)
    used_surrogate: bool = False


@torch.no_grad()
@use_worker_threads()
def check_observation(
    posterior: SetPosterior,
    task: InverseProblem,
    x_o: SetLike,
    num_null: int = _DEFAULT_NULL_COUNT,
    *,
    surrogate: bool | None = None,
    seed: int | None = None,
) -> ObservationCheck:
    """Test the model for misspecification on one observed set. It needs no likelihood.

    The statistic is the mean squared posterior-predictive residual. Its null distribution comes
    from prior-predictive sets with the design and the missing cells of `x_o`, at a cost of 51
    simulations for each set. The test detects misfit and outliers, but not noise that is smaller
    than modeled.

    A surrogate can replace 50 of those 51 simulations. The null sets still come from the model,
    and all sets get the same statistic, so the surrogate's error cannot cause false alarms.

    Args:
        posterior: A posterior from `FMPE_Transformer.build_posterior` or `load_posterior`.
        task: The `Task` that `posterior` was trained on.
        x_o: The observed set, (N, F).
        num_null: The number of null sets, from 19 to 100,000. The smallest possible p-value is
            `1 / (num_null + 1)`.
        surrogate: Whether `posterior.surrogate` computes the predictions, if true solves confirm
            it. None tries it if a solve takes over 2 ms.
        seed: The random seed. None uses the global generators.

    Returns:
        The p-value, the statistic, the null statistics and the residuals.

    Raises:
        TypeError: If `posterior` is not a `SetPosterior`.
        ValueError: If the task's prior or names are not those of training, or if fewer than 19
            null simulations succeed.

    Examples:
        An outlier gets the smallest possible p-value.

        >>> from sbi_cfmtr import check_observation
        >>> corrupted = x_o.clone()
        >>> corrupted[0, -1] += 1000
        >>> check_observation(posterior, task, corrupted, num_null=19, seed=0).p_value
        0.05
    """
    if not isinstance(posterior, SetPosterior):
        raise TypeError(
            "check_observation fits many simulated sets, and so needs a posterior from "
            f"FMPE_Transformer; got {type(posterior).__name__}."
        )
    check_optional_flag(surrogate, "surrogate")
    null_count = parse_count(num_null, "num_null", _MIN_NULL_COUNT, _MAX_NULL_COUNT)
    posterior.check_compatibility(task)
    observed = task.schema.parse_observation(x_o)
    posterior.training_range.check_rounded_cells(observed, task.schema)
    x = observed.to_padded().cpu()
    (check,) = _check_equal_size_sets(
        posterior, task, x, null_count, RandomStream(seed), surrogate=surrogate
    )
    return check


@torch.no_grad()
def compute_residual_p_values(
    posterior: SetPosterior,
    task: InverseProblem,
    sets: Sets,
    stream: RandomStream,
    *,
    surrogate: bool | None = None,
) -> Tensor:
    """Compute the p-value of `check_observation` for each of B `sets`, (B,).

    Sets with equal row counts use the same null sets, so each p-value is uniform on average over
    their designs, and not at its own design.
    """
    p_values = torch.empty(len(sets))
    for indices, x in sets.batch_by_row_count(MAX_ROWS * len(sets), len(sets)):
        checks = _check_equal_size_sets(
            posterior, task, x, _DEFAULT_NULL_COUNT, stream, surrogate=surrogate
        )
        p_values[indices] = torch.tensor([check.p_value for check in checks])
    return p_values


def compute_likelihood_p_value(
    predictive: Predictive, rows: Tensor, replicates_per_draw: int = 1
) -> float:
    """Compute twice the posterior-predictive p-value of the likelihood. It may exceed 1.

    That p-value is the fraction of replicated sets that are at most as likely as the observed set,
    under the draw that generated them. Twice its value is a valid p-value (Meng 1994).

    Args:
        predictive: The predictions of exact posterior draws at the design of `rows`.
        rows: The observed set, (N, F).
        replicates_per_draw: The number of replicated sets for each draw. They need no solve.
    """
    design, measured = predictive.task.schema.split_rows(rows.cpu())
    compute_statistic = create_likelihood_statistic(predictive, design)
    extreme_count = 0
    for _ in range(replicates_per_draw):
        replicates = predictive.sample().masked_fill(measured.isnan(), torch.nan)
        observed_statistic = compute_statistic(measured)
        extreme_count += int((compute_statistic(replicates) <= observed_statistic).sum())
    return 2 * (1 + extreme_count) / (1 + replicates_per_draw * len(predictive.theta))


def has_excess_rejections(rejection_count: int, set_count: int, level: float) -> bool:
    """Return whether more of `set_count` p-values are at most `level` than chance explains."""
    rejection_rate = _FALSE_ALARM_INFLATION * level
    return bool(stats.binom.sf(rejection_count - 1, set_count, rejection_rate) < level)


def find_autocorrelated_columns(predictive: Predictive, rows: Tensor) -> list[str]:
    """Return the measured columns whose residuals have too few sign changes along the design.

    Args:
        predictive: The predictions of posterior draws at the design of `rows`, for a task with a
            likelihood and at least one design column.
        rows: The observed set, (N, F).
    """
    schema = predictive.task.schema
    design, measured = schema.split_rows(rows)
    # The column with the most distinct values varies fastest.
    order = np.lexsort(sorted(design.T.numpy(), key=lambda column: -len(np.unique(column))))
    residuals = predictive.compute_residuals(measured)[order]
    return [
        name
        for name, column in zip(schema.measured, residuals.T, strict=True)
        if _has_too_few_runs(column[column.isfinite()] > 0)
    ]


def _has_too_few_runs(is_positive: Tensor) -> bool:
    """Apply the one-sided Wald-Wolfowitz runs test to a sequence of signs."""
    count = len(is_positive)
    positive_count = int(is_positive.sum())
    change_count = int(is_positive.diff().sum())
    expected_count = 2 * positive_count * (count - positive_count) / max(count, 1)
    if expected_count <= 1:
        return False
    variance = expected_count * (expected_count - 1) / (count - 1)
    return change_count < expected_count - _RUNS_THRESHOLD_SDS * variance**0.5


def _check_equal_size_sets(
    posterior: SetPosterior,
    task: InverseProblem,
    x: Tensor,
    null_count: int,
    stream: RandomStream,
    *,
    surrogate: bool | None,
) -> list[ObservationCheck]:
    """Test the sets `x`, (B, N, F), against null sets with their designs and missing cells."""
    set_count, row_count, _ = x.shape
    null_sets = _simulate_null_sets(task, x, null_count, stream)
    predictor = _select_predictor(posterior, task, x, surrogate=surrogate)
    chunk_size = max(1, _MAX_ROWS_PER_CHUNK // (_REPLICATE_COUNT * row_count))
    residuals = torch.cat(
        [
            _compute_residuals(posterior, predictor, chunk, stream)
            for chunk in torch.cat([x, null_sets]).split(chunk_size)
        ]
    )
    statistics, null_statistics = residuals.square().nanmean((1, 2)).tensor_split([set_count])
    exceedance_counts = (null_statistics >= statistics[:, None]).sum(1).double()
    p_values = (1 + exceedance_counts) / (1 + len(null_statistics))
    return [
        ObservationCheck(
            p_value=float(p_values[index]),
            statistic=float(statistics[index]),
            null=null_statistics,
            residuals=residuals[index].float(),
            used_surrogate=is_substitute(predictor),
        )
        for index in range(set_count)
    ]


def _select_predictor(
    posterior: SetPosterior, task: InverseProblem, x: Tensor, *, surrogate: bool | None
) -> InverseProblem:
    """Return the task that predicts the replicates of `x`, (B, N, F), and of its null sets.

    The surrogate must be accurate at the posteriors of `x`, whose residuals are reported, and
    over the prior, since an error in the null sets' residuals would conceal a misfit.
    """
    if surrogate is False or posterior.surrogate is None:
        return task
    stream = RandomStream(0)  # The test's own draws must not depend on this selection.
    draw_count = math.ceil(_MIN_PROBE_COUNT / len(x))
    theta = _sample_parameters(posterior, x, draw_count, stream)
    with stream.as_global():
        theta = torch.cat([theta, task.sample_prior(len(theta)).cpu()])
    design = task.schema.split_rows(x)[0].repeat_interleave(draw_count, 0).repeat(2, 1, 1)
    return select_model(task, posterior.surrogate, theta, design, force=bool(surrogate))


def _sample_parameters(
    posterior: SetPosterior, x: Tensor, count: int, stream: RandomStream
) -> Tensor:
    """Return `count` consecutive draws of the network for each set: (B, N, F) -> (B count, D)."""
    noise = sample_base_noise(
        torch.Size([count]),
        len(x),
        len(posterior.parameter_names),
        stream,
        posterior.compute_device,
    )
    z = posterior.create_flow(Sets.from_padded(x)).sample(noise)
    return posterior.normalizer.to_theta(z.to(posterior.theta_dtype)).flatten(0, 1).cpu()


def _simulate_null_sets(
    task: InverseProblem, x: Tensor, null_count: int, stream: RandomStream
) -> Tensor:
    """Simulate from the prior with `x`, (B, N, F), as templates, and drop the failures."""
    templates = x[sample_template_indices(len(x), null_count, stream)]
    with stream.as_global():
        theta = task.sample_prior(null_count).cpu()
        null_sets = task.simulate(theta, task.schema.split_rows(templates)[0])
    null_sets = null_sets.masked_fill(templates.isnan(), torch.nan)
    null_sets = null_sets[(null_sets.isfinite() | templates.isnan()).flatten(1).all(1)]
    if len(null_sets) < _MIN_NULL_COUNT:
        raise ValueError(
            f"Only {len(null_sets)} of {null_count} simulations succeeded at this design, but the "
            f"test needs {_MIN_NULL_COUNT}."
        )
    return null_sets


def _compute_residuals(
    posterior: SetPosterior, task: InverseProblem, x: Tensor, stream: RandomStream
) -> Tensor:
    """Compute the standardized posterior-predictive residuals of `x`: (B, N, F) -> (B, N, V).

    The mean and sd of a cell include its measurement, so that the sd is positive if all
    replicates of a count are equal and the measurement differs.
    """
    design, measured = task.schema.split_rows(x)
    theta = _sample_parameters(posterior, x, _REPLICATE_COUNT, stream)
    designs = design.repeat_interleave(_REPLICATE_COUNT, 0)
    replicates = create_predictive(task, theta, designs, stream).sample()
    values = torch.cat([measured[:, None], replicates.unflatten(0, (len(x), -1))], 1).double()
    values = values.where(values.isfinite(), torch.nan)
    centered = values - values.nanmean(1, keepdim=True)
    return centered[:, 0] / centered.square().nanmean(1).sqrt().clamp(min=_MIN_PREDICTIVE_SD)
