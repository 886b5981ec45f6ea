"""Importance sampling for many sets at once, from mixtures that are fitted to approximate draws.

A flow's density costs D + 1 times as much as its draws, and more than a cheap model. A mixture has
a closed-form density, and heavier tails.
"""

import logging
import math
from itertools import compress
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .batch_target import BatchTarget
from .guide import Family, Guide, WarpKind, fit_guide
from .importance import ImportanceSamples, concatenate_samples, select_central_values
from .mixture import Mixture, concatenate_mixtures
from .warps import MarginalWarp

logger = logging.getLogger(__name__)

#: The number of draws for each set to which a guide is fitted.
FIT_DRAW_COUNT = 1000
_ADDED_POINT_COUNT = 400
_MAX_FIT_COUNT = 3
_MAX_COMPONENT_COUNT = 8
_MIN_DRAWS_PER_MIXTURE_PARAMETER = 4
_BLOCK_SIZE = 128
_FIRST_BLOCK_COUNT = 8
_MAX_ROUND_COUNT = 6
#: Below this efficiency, the guide is fitted again or the set is left to another sampler.
_MIN_EFFICIENCY = 0.1
#: Below this effective size, weighted draws are too few to fit a guide.
_MIN_REFIT_ESS = 30
#: Larger temporaries do not fit the processor's cache.
_CHUNK_POINT_COUNT = 1 << 14


class WeightedSets(NamedTuple):
    """The sets whose weights are reliable, with the guide and the weighted draws of each."""

    target: BatchTarget
    guide: Guide
    samples: list[ImportanceSamples]


def sample_reliable_weights(
    target: BatchTarget, z: Tensor, min_ess: int, modes: Mixture | None = None
) -> WeightedSets | None:
    """Importance-sample each set to `min_ess`, from a guide that is fitted to its points `z`,
    and that includes its `modes`, if any are given.

    If the weights are inefficient or heavy-tailed, some of the points are replaced by resampled
    draws, and the set starts again. Sets that still fail are omitted, and None means all.
    """
    log_prior = target.compute_log_prior(z)
    reference_log_prior = torch.cat([select_central_values(values) for values in log_prior])
    reference_log_prior = reference_log_prior.nan_to_num(neginf=float(log_prior.max()))
    positions = torch.arange(target.set_count)
    accepted_positions = []
    accepted_samples: list[ImportanceSamples] = []
    guides = []
    family = create_family(target.dim)
    for _ in range(_MAX_FIT_COUNT):
        selection = target.select_parts(positions)
        guide = fit_guide(selection, z, family, modes and modes.select_groups(positions))
        samples = _sample_importance(selection, guide, min_ess, reference_log_prior)
        is_reliable = torch.tensor(
            [part.is_reliable(min_ess) and not part.needs_burn_in for part in samples]
        )
        accepted_positions.append(positions[is_reliable])
        accepted_samples += compress(samples, is_reliable)
        guides.append(guide.select_groups(is_reliable.nonzero()[:, 0]))
        can_refit = ~is_reliable & torch.tensor([part.ess >= _MIN_REFIT_ESS for part in samples])
        if not can_refit.any():
            break
        z = _add_fit_points(target, z[can_refit], list(compress(samples, can_refit)))
        positions = positions[can_refit]
    logger.info("%d of %d sets have reliable weights.", len(accepted_samples), target.set_count)
    if not accepted_samples:
        return None
    target = target.select_parts(torch.cat(accepted_positions))
    warp = MarginalWarp(torch.cat([cast(MarginalWarp, guide.warp).knots for guide in guides]))
    mixture = concatenate_mixtures([guide.mixture for guide in guides])
    guide = Guide(target, warp, mixture)
    return WeightedSets(target, guide, accepted_samples)


def _add_fit_points(target: BatchTarget, z: Tensor, samples: list[ImportanceSamples]) -> Tensor:
    """Replace a part of each set's points, (G, `FIT_DRAW_COUNT`, D), by its resampled `samples`."""
    generator = target.stream.generator
    added = [
        part.z[
            part.log_weights.softmax(0).multinomial(_ADDED_POINT_COUNT, True, generator=generator)
        ]
        for part in samples
    ]
    kept_indices = torch.randperm(FIT_DRAW_COUNT, generator=generator)[_ADDED_POINT_COUNT:]
    return torch.cat([z[:, kept_indices], torch.stack(added)], 1)


def create_family(dim: int) -> Family:
    """Return the structure of a guide that `FIT_DRAW_COUNT` points of `dim` parameters support."""
    parameter_count = (dim + 1) * (dim + 2) // 2
    component_count = FIT_DRAW_COUNT // (_MIN_DRAWS_PER_MIXTURE_PARAMETER * parameter_count)
    return Family(WarpKind.GAPLESS_MARGINAL, min(component_count, _MAX_COMPONENT_COUNT))


def _sample_importance(
    target: BatchTarget, guide: Guide, min_ess: int, reference_log_prior: Tensor
) -> list[ImportanceSamples]:
    """Draw for each set until its effective size reaches `min_ess`, or its efficiency is too low.

    For `reference_log_prior`, see `Target.evaluate`.
    """
    samples: dict[int, ImportanceSamples] = {}
    block_counts = torch.full((target.set_count,), _FIRST_BLOCK_COUNT)
    for _ in range(_MAX_ROUND_COUNT):
        indices = torch.repeat_interleave(block_counts)
        if not len(indices):
            break
        parts = [
            guide.select_groups(chunk).sample_and_log_prob(_BLOCK_SIZE, target.stream)
            for chunk in indices.split(_CHUNK_POINT_COUNT // _BLOCK_SIZE)
        ]
        z, log_guide = map(torch.cat, zip(*parts, strict=True))
        log_densities = target.select_parts(indices).evaluate(z, reference_log_prior)
        sizes = (_BLOCK_SIZE * block_counts).tolist()
        columns = [values.split(sizes) for values in (z, log_guide, *log_densities)]
        for index in block_counts.nonzero()[:, 0].tolist():
            added = ImportanceSamples(*(column[index] for column in columns))
            samples[index] = concatenate_samples(
                [samples[index], added] if index in samples else [added]
            )
            block_counts[index] = _count_missing_blocks(samples[index], min_ess)
    return list(samples.values())


def _count_missing_blocks(samples: ImportanceSamples, min_ess: int) -> int:
    if samples.ess >= min_ess or samples.efficiency < _MIN_EFFICIENCY:
        return 0
    return math.ceil((1.02 * min_ess - samples.ess) / samples.efficiency / _BLOCK_SIZE)
