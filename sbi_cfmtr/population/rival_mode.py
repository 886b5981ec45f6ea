"""The search for a mode in which some groups lie far from the others.

Tempering favors small standard deviations, and explains an outlying group by its noise or by a
poor local fit. No single move leads from there to a wide population that includes the group.
"""

import torch
from scipy import special
from torch import Tensor

from .chains import Chains, Point

_PARTICLE_COUNT = 32
_PRIOR_DRAW_COUNT = 2000
#: The search draws groups from populations whose sds lie between these quantiles of their priors.
_SD_LEVELS = (0.5, 0.995)
_MIN_ITERATION_COUNT = 20
_ITERATIONS_PER_PARAMETER = 6
_RESTART_FRACTION = 0.3
#: Under a correct model, separate fits gain enough to start a rival with about this probability.
_FALSE_ALARM_RATE = 0.01


def move_to_rival_mode(chains: Chains) -> bool:
    """Fit the groups separately, and move `chains` there if some gain more than chance explains.

    Returns:
        Whether the chains have moved.
    """
    dim, chain_count, group_count = chains.groups.values.shape
    levels = torch.linspace(*_SD_LEVELS, _PARTICLE_COUNT)
    z = chains.z[chains.groups.log_likelihood.sum(1).median(0).indices]
    wide = chains.create_point(_widen_population(chains, z.expand(_PARTICLE_COUNT, -1), levels))
    values, log_likelihood = _optimize_groups(chains, wide)
    # Twice the gain over a posterior draw has a chi-squared distribution.
    gains = (log_likelihood - chains.groups.log_likelihood.mean(0)).nan_to_num(0.0, 0.0, 0.0)
    max_gain = special.chdtri(dim, _FALSE_ALARM_RATE / group_count) / 2
    max_total = special.chdtri(dim * group_count, _FALSE_ALARM_RATE) / 2
    if gains.max() <= max_gain and gains.sum() <= max_total:
        return False
    # The first chain moves only the group with the largest gain, and the last one every such group.
    exponents = torch.linspace(0, 1, chain_count)[:, None]
    thresholds = 0.99 * gains.max() ** (1 - exponents) * (dim / 2) ** exponents
    point = chains.create_point(_widen_population(chains, chains.z, levels[-1].expand(chain_count)))
    groups = chains.evaluate_groups(point, values.where(gains > thresholds, chains.groups.values))
    is_valid = (groups.log_prior + groups.log_likelihood + point.log_prior).isfinite()
    chains.replace_state(is_valid.all(1, keepdim=True), point, groups)
    return True


def _widen_population(chains: Chains, z: Tensor, levels: Tensor) -> Tensor:
    """Raise the sds of `z`, (n, P), to at least the quantiles `levels`, (n,), of their priors."""
    hierarchy = chains.hierarchy
    draws = hierarchy.sample_prior(_PRIOR_DRAW_COUNT, chains.stream)
    sds, order = hierarchy.to_parameters(draws).sds.sort(0)
    ranks = (levels * _PRIOR_DRAW_COUNT).long()
    is_wider = sds[ranks] > hierarchy.to_parameters(z).sds
    z = z.clone()
    for index, coordinate in hierarchy.sd_coordinates.items():
        wide = draws[order[ranks, index], coordinate]
        z[:, coordinate] = wide.where(is_wider[:, index], z[:, coordinate])
    return z


def _optimize_groups(chains: Chains, point: Point) -> tuple[Tensor, Tensor]:
    """Maximize each group's posterior under the last of `point`, by differential evolution.

    Returns:
        The best values, (K, 1, G), and their log likelihoods, (G,).
    """
    shape = (len(chains.groups.values), _PARTICLE_COUNT, chains.groups.values.shape[2])
    start = chains.create_group_prior(point)
    widest = Point(*(field[..., -1:, :].expand_as(field) for field in point))
    values = chains.groups.values[:, torch.arange(_PARTICLE_COUNT) % len(chains.z)]
    scores = torch.full(shape[1:], -torch.inf, dtype=torch.float64)
    proposed = start.from_normal(chains.sample_noise(*shape))[0]
    for _ in range(_MIN_ITERATION_COUNT + _ITERATIONS_PER_PARAMETER * shape[0]):
        groups = chains.evaluate_groups(widest, proposed)
        proposed_scores = groups.log_prior + groups.log_likelihood
        is_better = proposed_scores > scores
        values = proposed.where(is_better, values)
        scores = proposed_scores.where(is_better, scores)
        best = values.take_along_dim(scores.argmax(0)[None, None], 1)
        levels = torch.rand(2, *shape[1:], generator=chains.stream.generator)
        steps = levels[0] * (best - values) + chains.sample_differences(values, _PARTICLE_COUNT)
        draws = start.from_normal(chains.sample_noise(*shape))[0]
        proposed = draws.where(levels[1] < _RESTART_FRACTION, values + steps)
    first = Point(*(field[..., :1, :] for field in widest))
    return best, chains.evaluate_groups(first, best).log_likelihood[0]
