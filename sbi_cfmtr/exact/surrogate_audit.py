"""Checks of a trained surrogate for one observed set, which importance weights cannot make.

Each check returns the reason to distrust the surrogate, or None.
"""

import torch
from torch import Tensor

from ..problem.inverse_problem import InverseProblem
from ..sampling.equilibration import REPLICATE_COUNT
from ..sampling.kernels import EnsembleKernel
from ..sampling.smc import run_smc
from ..sampling.target import Target
from ..surrogates.local_surrogate import ERROR_PER_MISFIT, compute_misfit
from .surrogate_rounds import compute_log_likelihood, find_plausible_optima, lift_optima

_REPLICATE_SET_COUNT = 1000
_PRIOR_CANDIDATE_COUNT = 500
_PARTICLE_COUNT = 200
_MAX_COMPONENTS = 6
_MAX_MOVES = 4
#: This many prior draws are random, and as many are the farthest from those.
_PRIOR_PROBE_COUNT = 32
_LEVEL_COUNT = 8
_PROBES_PER_LEVEL = 8
_OPTIMUM_PROBE_COUNT = 16
#: At a point, the error may be this many noise sds plus `ERROR_PER_MISFIT` times the misfit.
_ERROR_OFFSET = 3.0
#: A mode that the surrogate underestimates by fewer nats has enough draws for the weights to see.
_MAX_UNDERESTIMATE = 4.0
_MAX_FAILURE_FRACTION = 0.25


def check_fit(substitute: InverseProblem, rows: Tensor, theta: Tensor) -> str | None:
    """Check that the surrogate reproduces the set `rows`, (N, F), at its posterior draws `theta`.

    If the set is less likely than all replicates, the true model may fit it elsewhere. The
    replicates use the global generators.
    """
    design, measured = substitute.schema.split_rows(rows)
    theta = theta[torch.arange(_REPLICATE_SET_COUNT) % len(theta)]
    predictions = substitute.forward(theta, design)
    replicates = substitute.sample_measurements(predictions, theta, design)
    replicates = replicates.masked_fill(measured.isnan(), torch.nan)
    observed_log_likelihood = compute_log_likelihood(
        substitute, measured, predictions, theta, design
    )
    replicate_log_likelihood = compute_log_likelihood(
        substitute, replicates, predictions, theta, design
    )
    if (replicate_log_likelihood > observed_log_likelihood).all():
        return "the data lie beyond the predictions that the surrogate has learned"
    return None


def check_support(approximation: Target) -> str | None:
    """Check that the surrogate's likelihood is positive over the prior."""
    z = approximation.sample_prior(_PRIOR_CANDIDATE_COUNT)
    if not approximation.compute_log_likelihood(z).isfinite().all():
        return "its likelihood is zero in a part of the prior, whose boundary it may have shifted"
    return None


def select_probe_points(approximation: Target) -> Tensor:
    """Return points, (P, D), at which the surrogate's error could conceal a fit to the data.

    An error of e noise sds conceals a fit only where the surrogate is about e sds from the data.
    Tempering visits those regions for every e. At each temperature, the selected points are the
    farthest from all earlier ones, so that they include small clusters. The last points are local
    optima, selected in the same way.
    """
    smc = run_smc(
        approximation,
        EnsembleKernel(approximation, _MAX_COMPONENTS),
        replicate_count=REPLICATE_COUNT,
        particle_count=_PARTICLE_COUNT,
        max_moves=_MAX_MOVES,
    )
    prior_points = approximation.sample_prior(_PRIOR_CANDIDATE_COUNT)
    selected = _add_farthest_points(
        prior_points[:_PRIOR_PROBE_COUNT], prior_points, _PRIOR_PROBE_COUNT
    )
    candidates = torch.cat([points.flatten(0, 1) for points in smc.candidates])
    for level_points in candidates.tensor_split(_LEVEL_COUNT):
        selected = _add_farthest_points(selected, level_points, _PROBES_PER_LEVEL)
    optima = lift_optima(approximation, find_plausible_optima(approximation))
    if not len(optima):
        return selected
    distinct = _add_farthest_points(optima[:1], optima, min(len(optima), _OPTIMUM_PROBE_COUNT) - 1)
    return torch.cat([selected, distinct])


def check_errors(errors: Tensor, log_likelihood: Tensor, max_log_likelihood: Tensor) -> str | None:
    """Check that no error is large enough to conceal a fit to the data.

    Args:
        errors: The distance between the surrogate's and the true predictions at each point, in
            noise sds, (P,). It is not finite where the model fails, which conceals nothing.
        log_likelihood: The surrogate's log likelihood at each point, (P,).
        max_log_likelihood: Its largest value among the posterior draws.
    """
    is_solved = errors.isfinite()
    if 1 - is_solved.double().mean() > _MAX_FAILURE_FRACTION:
        return "the model fails at many points"
    misfit = compute_misfit(log_likelihood, max_log_likelihood)
    ratios = errors.where(is_solved, 0) / (_ERROR_OFFSET + ERROR_PER_MISFIT * misfit)
    index = ratios.argmax()
    if ratios[index] > 1:
        return (
            f"its error is {errors[index]:.3g} noise sds at a point that is {misfit[index]:.3g} "
            "from the best fit"
        )
    return None


def check_underestimates(
    log_likelihood: Tensor, true_log_likelihood: Tensor, typical_log_likelihood: Tensor
) -> str | None:
    """Check that the surrogate does not nearly exclude a point at which the model fits well.

    Args:
        log_likelihood: The surrogate's log likelihood at each point, (P,).
        true_log_likelihood: The model's, (P,).
        typical_log_likelihood: The median of the surrogate's among the posterior draws.
    """
    is_good_fit = true_log_likelihood >= typical_log_likelihood
    underestimate = (true_log_likelihood - log_likelihood).where(is_good_fit, 0).max()
    if underestimate > _MAX_UNDERESTIMATE:
        return f"it underestimates the log likelihood of a good fit by {underestimate:.3g}"
    return None


def _add_farthest_points(selected: Tensor, candidates: Tensor, count: int) -> Tensor:
    """Append `count` of `candidates`, each the farthest from all points that precede it."""
    distances = torch.cdist(candidates, selected).amin(1)
    indices = []
    for _ in range(count):
        indices.append(int(distances.argmax()))
        distances = distances.minimum((candidates - candidates[indices[-1]]).norm(dim=1))
    return torch.cat([selected, candidates[indices]])
