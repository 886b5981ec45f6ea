"""The distribution of a new group's parameters under a fitted population, as a smooth prior.

It is a scale mixture over the population's draws, which is too rough and too slow for a sampler.
So a small Gaussian mixture is fitted to weighted draws from it, which oversample its tails.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform

from ..numerics.random import RandomStream
from ..numerics.resolution import compute_median_and_spread
from ..numerics.statistics import compute_standard_log_prob
from ..priors import Constraint, MixturePrior, Normalizer, parse_prior
from ..priors.constrained import constrain_prior
from ..priors.gaussian_mixture import GaussianMixture, fit_gaussian_mixture
from ..priors.structure import list_independent_parts
from ..priors.transforms import NormalToUniform, SoftplusToInterval
from .hierarchy import Hierarchy
from .new_groups import create_group_prior
from .specification import Population

#: The result is a function of the fit and the covariates only.
_SEED = 0
_POINT_COUNT = 1 << 16
#: The shifts of an sd's coordinate, in its posterior sds, over which each draw is spread.
_SHIFTS = tuple(range(-5, 12))
#: Limits the draws that are shifted times the groups. With many groups, the sds are nearly known.
_MAX_SHIFTED_VALUE_COUNT = 1 << 19
_VALUES_PER_CHUNK = 1 << 15
#: Populations are drawn in proportion to this power of their probability.
_TEMPERING_POWER = 0.2
#: Half of the effects are drawn with this many times their sd.
_TAIL_SCALE = 2.0
#: The smoothing of the population's draws, in normal scores.
_BANDWIDTH = 0.15
#: A varying parameter is mapped linearly within an interval of more than this many of its spreads.
_MIN_LINEAR_WIDTH = 10.0
_SCALE_CLUSTER_COUNT = 24
_LOCATION_CLUSTER_COUNT = 16
_CLUSTERING_POINT_COUNT = 4096
_CLUSTERING_STEP_COUNT = 8
_SCALE_STEP_COUNT = 2
_LOCATION_STEP_COUNT = 20
#: The gain in mean log density, for each dimension, for which location clusters are added.
_MIN_LOCATION_GAIN = 0.002


def create_predictive_prior(
    hierarchy: Hierarchy, z: Tensor, values: Tensor | None, covariates: Tensor, target: Tensor
) -> Distribution:
    """Create the prior of a new group.

    Args:
        hierarchy: The population's prior.
        z: The posterior draws of its coordinates, (S, P).
        values: The values of the fitted groups, (K, S, G), or None to use `z` without shifts.
        covariates: The covariates of the fitted groups, (G, number of covariate columns).
        target: The covariates of the new group, (1, number of covariate columns).
    """
    stream = RandomStream(_SEED)
    population = hierarchy.population
    points, log_weights = _sample_populations(hierarchy, z, values, covariates, stream)
    parameters = hierarchy.to_parameters(points)
    noise, log_ratio = _sample_wide_noise(len(points), len(hierarchy.bounds), stream)
    new_values, _ = create_group_prior(hierarchy, parameters, target).from_normal(
        noise.T[..., None]
    )
    theta = hierarchy.to_group_theta(parameters.typical, new_values)[:, 0]
    is_valid = theta.isfinite().all(1) & log_weights.isfinite()
    theta = theta[is_valid]
    weights = (log_weights + log_ratio)[is_valid].softmax(0)
    typical_indices = weights.multinomial(
        _CLUSTERING_POINT_COUNT, replacement=True, generator=stream.generator
    )
    base = _create_base_prior(population, theta[typical_indices])
    normalizer = Normalizer(base, validate=False)
    coordinates = normalizer.select_free_coordinates(normalizer.to_normal(theta))

    centers = hierarchy.compute_centers(parameters, target)[..., 0].T[is_valid]
    center_spread = compute_median_and_spread(centers[typical_indices])[1]
    log_scales = parameters.sds[is_valid].hypot(center_spread).log()
    rows, columns = torch.tril_indices(len(center_spread), len(center_spread), -1)
    correlations = parameters.correlation_roots[:, rows, columns][is_valid]
    mixture = _fit_points(
        coordinates, weights, torch.cat([log_scales, correlations / 2], 1), stream
    )
    prior = MixturePrior(base, *mixture)
    constrained = population.task.normalizer.constrained
    if constrained is None:
        return prior
    typical = hierarchy.to_parameters(z[:1]).typical[0]
    indices = population.varying_indices
    return constrain_prior(prior, partial(_flag_shared, constrained.flag_allowed, typical, indices))


def can_shift_draws(draw_count: int, group_count: int) -> bool:
    """Return whether `create_predictive_prior` should receive the groups' values."""
    return draw_count * group_count <= _MAX_SHIFTED_VALUE_COUNT


def _flag_shared(
    constraint: Constraint, typical: Tensor, varying_indices: list[int], theta: Tensor
) -> Tensor:
    """Apply `constraint` with allowed `typical` values in the varying columns of `theta`."""
    theta = theta.clone()
    theta[:, varying_indices] = typical[varying_indices].to(theta)
    return torch.as_tensor(constraint(theta))


def _sample_populations(
    hierarchy: Hierarchy, z: Tensor, values: Tensor | None, covariates: Tensor, stream: RandomStream
) -> tuple[Tensor, Tensor]:
    """Return smoothed draws of z, (`_POINT_COUNT`, P), and their log weights."""
    shifts = torch.zeros_like(z)[None]
    log_probabilities = torch.zeros_like(shifts[..., 0])
    if values is not None and hierarchy.sd_coordinates:
        sd_indices = torch.tensor(list(hierarchy.sd_coordinates.values()))
        shifts, log_probabilities = _shift_draws(
            hierarchy, z, values, covariates, sd_indices, stream
        )
    # Systematic resampling gives all draws nearly equal shares.
    cumulative = (_TEMPERING_POWER * log_probabilities).flatten().softmax(0).cumsum(0)
    levels = (torch.arange(_POINT_COUNT, dtype=z.dtype) + 0.5) / _POINT_COUNT
    indices = torch.searchsorted(cumulative[:-1], levels)
    points = _smooth_draws(z, indices % len(z), stream) + shifts.flatten(0, 1)[indices]
    return points, (1 - _TEMPERING_POWER) * log_probabilities.flatten()[indices]


def _smooth_draws(z: Tensor, indices: Tensor, stream: RandomStream) -> Tensor:
    """Perturb `z[indices]` in normal scores, which preserves even a sharply skewed marginal."""
    quantiles, order = z.sort(0)
    grid = torch.special.ndtri((torch.arange(len(z), dtype=z.dtype) + 0.5) / len(z))
    scores = grid[order.argsort(0)]
    root = torch.linalg.qr(scores / math.sqrt(len(z))).R
    noise = torch.randn(len(indices), len(root), generator=stream.generator, dtype=z.dtype)
    smoothed = math.sqrt(1 - _BANDWIDTH**2) * scores[indices] + _BANDWIDTH * noise @ root
    points = np.empty(smoothed.shape)
    for index in range(z.shape[1]):
        points[:, index] = np.interp(smoothed[:, index], grid, quantiles[:, index])
    return torch.from_numpy(points)


def _shift_draws(
    hierarchy: Hierarchy,
    z: Tensor,
    values: Tensor,
    covariates: Tensor,
    sd_indices: Tensor,
    stream: RandomStream,
) -> tuple[Tensor, Tensor]:
    """Spread each draw over a lattice in some of the sds, by a Gibbs step given the groups' values.

    That reaches sds far beyond those of the draws, which a new group far from the others needs.

    Returns:
        The shifts, (L, S, P), and their log probabilities for each draw, (L, S).
    """
    # Each draw shifts a random subset of the sds, which is never empty.
    levels = torch.rand(len(z), len(sd_indices), generator=stream.generator)
    threshold = torch.rand(len(z), 1, generator=stream.generator).maximum(levels.amin(1, True))
    axes = torch.zeros_like(z).index_copy(
        1, sd_indices, z.std(0)[sd_indices] * (levels <= threshold)
    )
    shifts = z.new_tensor(_SHIFTS)[:, None, None] * axes
    chunk_size = max(1, _VALUES_PER_CHUNK // values.shape[2])

    def compute_log_density(points: Tensor, group_values: Tensor) -> Tensor:
        prior = create_group_prior(hierarchy, hierarchy.to_parameters(points), covariates)
        return hierarchy.compute_log_prior(points) + prior.compute_log_prob(group_values).sum(1)

    log_densities = torch.stack(
        [
            torch.cat(
                list(
                    map(compute_log_density, points.split(chunk_size), values.split(chunk_size, 1))
                )
            )
            for points in z + shifts
        ]
    )
    return shifts, log_densities.log_softmax(0).nan_to_num(-math.inf, neginf=-math.inf)


def _sample_wide_noise(count: int, dim: int, stream: RandomStream) -> tuple[Tensor, Tensor]:
    """Return noise, (count, dim), and the log weights that make it standard normal."""
    noise = torch.randn(count, dim, generator=stream.generator, dtype=torch.float64)
    noise[::2] *= _TAIL_SCALE
    log_wide = compute_standard_log_prob(noise / _TAIL_SCALE) - dim * math.log(_TAIL_SCALE)
    return noise, torch.nn.functional.logsigmoid(compute_standard_log_prob(noise) - log_wide)


def _create_base_prior(population: Population, theta: Tensor) -> Distribution:
    """Create independent marginals with a group's support, fitted to its draws `theta`."""
    normalizer = population.task.normalizer
    prior = (
        normalizer.prior if normalizer.constrained is None else normalizer.constrained.unconstrained
    )
    prior = prior.base if isinstance(prior, MixturePrior) else prior
    bounds = dict(zip(population.varying_names, population.bounds, strict=True))
    marginals: list[Distribution | float] = []
    start = 0
    for part, count in list_independent_parts(prior):
        indices = range(start, start + count)
        start += count
        if type(part) is distributions.Dirichlet:
            variance, mean = torch.var_mean(theta[:, indices], 0)
            total = (mean * (1 - mean)).sum() / variance.sum()
            marginals.append(distributions.Dirichlet(mean * total))
            continue
        for index in indices:
            name = population.task.parameter_names[index]
            low, high = bounds.get(
                name, (float(normalizer.low[index]), float(normalizer.high[index]))
            )
            if low == high:
                marginals.append(low)
                continue
            draws = theta[:, index]
            if name in population.log_scale_names:
                transforms = _create_effect_transforms(draws.log(), low, high)
                transforms.append(distributions.ExpTransform())
            elif name in bounds:
                transforms = _create_effect_transforms(draws, low, high)
            else:
                transforms = _create_support_transforms(low, high, distributions.ExpTransform(), 1)
            marginals.append(_fit_marginal(draws, transforms))
    return parse_prior(marginals)


def _create_effect_transforms(values: Tensor, low: float, high: float) -> list[Transform]:
    """Create a map onto the bounds of a varying parameter, which is linear away from them.

    The effects are normal in `values`, so a logarithm would distort the tails of the mixture.
    """
    spread = float(compute_median_and_spread(values[:, None])[1])
    if _MIN_LINEAR_WIDTH < (width := (high - low) / spread) < math.inf:
        return [SoftplusToInterval(values.new_tensor(low), values.new_tensor(high), width / 2)]
    return _create_support_transforms(low, high, distributions.SoftplusTransform(), spread)


def _create_support_transforms(
    low: float, high: float, to_positive: Transform, scale: float
) -> list[Transform]:
    """Create a map onto the bounds. The distance from a single bound is `scale` × `to_positive`."""
    create_tensor = partial(torch.tensor, dtype=torch.float64)
    if low > -math.inf and high < math.inf:
        # A density that is positive at a bound then has a Gaussian tail, unlike with the logit.
        return [NormalToUniform(*create_tensor([low, high]))]
    if low > -math.inf or high < math.inf:
        bound, slope = create_tensor([low, scale] if low > -math.inf else [high, -scale])
        return [to_positive, distributions.AffineTransform(bound, slope)]
    return []


def _fit_marginal(draws: Tensor, transforms: list[Transform]) -> Distribution:
    """Fit the distribution that `transforms` make of a normal one."""
    unconstrained = distributions.ComposeTransform(transforms).inv(draws)
    normal = distributions.Normal(*compute_median_and_spread(unconstrained[:, None]))
    return distributions.TransformedDistribution(normal, transforms) if transforms else normal


def _fit_points(
    points: Tensor, weights: Tensor, scale_features: Tensor, stream: RandomStream
) -> GaussianMixture:
    """Fit one component to each cluster of scales, and add local ones if the shape needs them."""
    by_scale = _assign_clusters(scale_features, _SCALE_CLUSTER_COUNT, stream)
    mixture = fit_gaussian_mixture(points, weights, by_scale, _SCALE_STEP_COUNT)
    by_location = _assign_clusters(points, _LOCATION_CLUSTER_COUNT, stream)
    responsibilities = torch.cat([by_scale, by_location], 1)
    flexible = fit_gaussian_mixture(points, weights, responsibilities, _LOCATION_STEP_COUNT)
    gain = weights @ (flexible.compute_log_prob(points) - mixture.compute_log_prob(points))
    return flexible if gain > _MIN_LOCATION_GAIN * points.shape[1] else mixture


def _assign_clusters(features: Tensor, count: int, stream: RandomStream) -> Tensor:
    """Return the membership of (M, F) `features` in `count` clusters of k-means, (M, count)."""
    order = torch.randperm(len(features), generator=stream.generator)
    subset = features[order[:_CLUSTERING_POINT_COUNT]]
    # Each initial center is the farthest point from the earlier ones, so the tails get clusters.
    centers = subset[:1]
    for _ in range(1, count):
        centers = torch.cat([centers, subset[torch.cdist(subset, centers).amin(1).argmax(), None]])
    for _ in range(_CLUSTERING_STEP_COUNT):
        labels = torch.cdist(subset, centers).argmin(1)[:, None].expand_as(subset)
        centers = centers.scatter_reduce(0, labels, subset, "mean", include_self=False)
    return torch.nn.functional.one_hot(torch.cdist(features, centers).argmin(1), count).double()
