"""The conditions under which a network can replace a population's likelihood.

Each check raises a `ValueError` that names the cause and the remedy.
"""

import warnings

import torch
from scipy import stats
from torch import Tensor

from ..data.sets import Sets
from ..numerics.errors import ImplausibleValueWarning, RemediableError
from ..numerics.random import RandomStream
from ..posteriors.set_posterior import SetPosterior
from ..posteriors.set_potential import check_observations
from ..priors import Normalizer
from .network_error import NetworkError
from .network_likelihood import NetworkLikelihood
from .specification import Population

_SUPPORT_DRAW_COUNT = 2000
#: The limit on |z| for the mean of a group's separate posterior.
_MAX_GROUP_ABS_Z = 3.5
#: At most `_MAX_TAIL_FRACTION` of the groups' draws may have an |z| above `_TAIL_ABS_Z`.
_TAIL_ABS_Z = 3.0
_MAX_TAIL_FRACTION = 0.1
#: The tail at a bound that only the training prior has. Groups beyond it accumulate there.
_BOUND_TAIL_ABS_Z = 2.0
#: The probability that a study from the model has a group that is flagged as conflicting.
_CONFLICT_LEVEL = 1e-4
_MIN_ESS_FRACTION = 0.3
#: A larger bias, in posterior sds, is not linear enough to be corrected.
_MAX_BIAS = 1.5
_MAX_WIDTH_ERROR = 0.2
#: An estimate exceeds a limit if it does so by this many standard errors.
_ERROR_MARGIN = 2.5

_OUTSIDE_PRIOR = "The population lies outside the network's prior"
_WIDER_PRIOR_REMEDY = (
    "Train the network under a wider prior, which covers the parameters of all groups."
)


def check_training_prior(population: Population, training: Normalizer) -> None:
    """Check that the `training` prior does not fix or constrain what the population leaves free."""
    task = population.task
    theta = task.normalizer.sample_theta(_SUPPORT_DRAW_COUNT, RandomStream(0))
    is_different = ~torch.isclose(theta, training.low).all(0)
    is_different[population.varying_indices] = True
    for index in (training.is_fixed & is_different).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"{_OUTSIDE_PRIOR}: {task.parameter_names[index]!r} was fixed at "
            f"{training.low[index]:g} in training. {_WIDER_PRIOR_REMEDY}"
        )
    if not training.compute_log_prior(training.to_normal(theta)).isfinite().all():
        raise ValueError(
            f"{_OUTSIDE_PRIOR}: the task's prior allows parameters that a constraint excluded in "
            "training. Give the task the same constraint, or train without it."
        )


def check_training_range(posterior: SetPosterior, sets: Sets) -> None:
    """Check the groups' row counts, designs and measurements against those of training."""
    try:
        with warnings.catch_warnings(action="error", category=ImplausibleValueWarning):
            check_observations(posterior.estimator, sets, extrapolate=False)
    except ImplausibleValueWarning as warning:
        raise ValueError(f"{_OUTSIDE_PRIOR}: {warning} {_WIDER_PRIOR_REMEDY}") from None
    except RemediableError as error:
        raise ValueError(
            f"A group lies outside the network's training data: {error.problem} Train the network "
            "on a task whose `design` and `num_rows` cover all groups."
        ) from None


def check_separate_posteriors(likelihood: NetworkLikelihood, sets: Sets) -> None:
    """Check that no group's data alone put it in a far tail of the network's prior."""
    posterior = likelihood.posterior
    z = likelihood.draws.mean(1)
    for group, index in (z.abs() > _MAX_GROUP_ABS_Z).nonzero()[:1].tolist():
        value = posterior.normalizer.to_theta(z[group])[index]
        raise ValueError(
            f"{_OUTSIDE_PRIOR}: {sets.get_label(group)} has {posterior.parameter_names[index]!r} "
            f"near {value:.4g}, where training had almost no simulations. {_WIDER_PRIOR_REMEDY}"
        )


def check_prior_tails(population: Population, likelihood: NetworkLikelihood, theta: Tensor) -> None:
    """Check that few of the groups' draws, (n, G, D), are in a tail of the network's prior."""
    training = likelihood.posterior.normalizer
    prior = population.task.normalizer
    is_unbounded = prior.is_fixed & (theta.amin((0, 1)) < theta.amax((0, 1)))
    z = likelihood.to_normal(theta)
    is_cut_off = torch.where(
        z < 0,
        prior.low.masked_fill(is_unbounded, -torch.inf) < training.low,
        prior.high.masked_fill(is_unbounded, torch.inf) > training.high,
    )
    is_in_tail = z.abs() > torch.where(is_cut_off, _BOUND_TAIL_ABS_Z, _TAIL_ABS_Z)
    fraction, index = is_in_tail.double().mean((0, 1)).max(0)
    if fraction > _MAX_TAIL_FRACTION:
        raise ValueError(
            f"{_OUTSIDE_PRIOR}: {fraction:.0%} of the groups' draws of "
            f"{population.task.parameter_names[index]!r} are at or beyond the edge of its training "
            f"simulations. {_WIDER_PRIOR_REMEDY}"
        )


def check_group_draws(likelihood: NetworkLikelihood, sets: Sets, theta: Tensor) -> None:
    """Check the approximate likelihood at the groups' draws under the population, (n, G, D)."""
    posterior = likelihood.posterior
    z = likelihood.to_normal(theta).transpose(0, 1)
    points = posterior.normalizer.select_free_coordinates(z)
    log_mixture = likelihood.mixtures.compute_log_prob(points)
    # For a normal distribution, this is the squared Mahalanobis distance.
    distances = points.shape[2] - 2 * (log_mixture.median(1).values + likelihood.entropies)
    if distances.max() > stats.chi2.isf(_CONFLICT_LEVEL / len(sets), points.shape[2]):
        raise ValueError(
            f"A group conflicts with the population: {sets.get_label(int(distances.argmax()))} is "
            "pooled to parameters at which the network has no draws for it. Check its data, allow "
            "larger sds, or let a shared parameter vary."
        )
    log_network = posterior.create_flow(sets).log_prob(z.to(posterior.compute_device)).cpu()
    ess_fractions = _compute_ess_fractions(log_network - log_mixture)
    if ess_fractions.min() < _MIN_ESS_FRACTION:
        raise ValueError(
            "A group's posterior is too irregular to be pooled: the weights of "
            f"{sets.get_label(int(ess_fractions.argmin()))} have an effective size of "
            f"{ess_fractions.min():.0%}, and need {_MIN_ESS_FRACTION:.0%}. Train the network "
            "under a narrower prior, or choose parameters whose posterior is closer to normal."
        )


def _compute_ess_fractions(log_weights: Tensor) -> Tensor:
    """Return the relative effective sizes, (G,), of (G, n) weights without their largest.

    Among many groups, some have a single draw far in a tail by chance.
    """
    weights = log_weights.sort(1).values[:, :-1].softmax(1)
    return (1 / weights.square().sum(1) / weights.shape[1]).nan_to_num(0.0)


def check_network_error(error: NetworkError, names: list[str], group_count: int) -> None:
    """Check that the bias can be corrected, and that the widths are accurate.

    Args:
        error: The estimate.
        names: A description of each of the population's coordinates.
        group_count: The number of observed groups.
    """
    remedy = "Train the network with more simulations and steps, or under a narrower prior."
    bias, index = (error.bias.abs() - _ERROR_MARGIN * error.bias_error).max(0)
    if not bias <= _MAX_BIAS:
        raise ValueError(
            f"There are too many groups for the network's accuracy: over {group_count:,} groups, "
            f"its error shifts {names[index]} by {error.bias[index].abs():.1f} posterior sds, and "
            f"at most {_MAX_BIAS} can be corrected. {remedy} The shift grows with the square root "
            "of the number of groups."
        )
    ratio = error.variance_ratio
    nearest = ratio.clamp((1 - _MAX_WIDTH_ERROR) ** 2, (1 + _MAX_WIDTH_ERROR) ** 2)
    excess, index = ((ratio - nearest).abs() - _ERROR_MARGIN * error.variance_ratio_error).max(0)
    if not excess <= 0:
        raise ValueError(
            f"The network resolves {names[index]} too poorly: in simulations, its posterior should "
            f"be {ratio[index].clamp(min=0).sqrt():.2f} times as wide. {remedy}"
        )
