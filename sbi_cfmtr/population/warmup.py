"""The warm-up, which tempers the chains from the prior and adapts their proposals."""

import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .chains import Chains
from .convergence import compute_split_r_hat
from .group_kernel import Archive
from .kernel import PopulationKernel
from .quadratic import count_regression_points
from .rival_mode import move_to_rival_mode

logger = logging.getLogger(__name__)

_MIN_WINDOW_LENGTH = 6
_MAX_WINDOW_LENGTH = 200
#: A window at one temperature lasts until the squared jumps sum to this, within the limit.
_WINDOW_JUMP = 3.0
_MAX_TEMPERING_LENGTH = 60
_WINDOW_GROWTH = 1.5
_MAX_WINDOW_COUNT = 60
_BETA_GROWTH = 3.0
_MIN_BETA = 1e-30
#: A displacement counts as drift from this many standard errors, and is extrapolated this far.
_MIN_DRIFT_SCORE = 4.0
_MAX_DRIFT_FACTOR = 3.0
#: A window with at most this R-hat is representative enough to fit the final proposals.
_MAX_WINDOW_R_HAT = 1.15
#: Chains that still disagree in a window of this length may be in different modes.
_MIN_SLOW_LENGTH = 50
#: A chain is replaced if its mode has this much less log mass than another, beyond the error.
_NEGLIGIBLE_LOG_MASS = 10.0
#: A mode may still gain mass while the temperature falls or the chains climb.
_TRANSIENT_MARGIN_FACTOR = 4.0


class _Window(NamedTuple):
    """The population's coordinates, (T, C, P), the modes' log masses, (T, C), and an archive."""

    z: Tensor
    log_mass: Tensor
    archive: Archive


def warm_up_chains(chains: Chains, kernel: PopulationKernel) -> int:
    """Lead `chains` from the prior to the posterior's modes; return the last window's length."""
    _temper_chains(chains, kernel)
    length = adapt_kernel(chains, kernel)
    pooled = (chains.point, chains.groups)
    if not move_to_rival_mode(chains):
        return length
    rival_kernel = kernel.create_unadapted()
    adapt_kernel(chains, rival_kernel)
    rival_window = _run_window(chains, rival_kernel, length)
    rivals = (chains.point, chains.groups)
    is_rival = (torch.arange(len(chains.z)) % 2 == 1)[:, None]
    chains.replace_state(torch.ones_like(is_rival), *pooled)
    window = _merge_windows(is_rival, rival_window, _run_window(chains, kernel, length))
    chains.replace_state(is_rival, *rivals)
    _fit_to_window(chains, kernel, window, is_multimodal=True)
    return adapt_kernel(chains, kernel)


def _merge_windows(mask: Tensor, first: _Window, second: _Window) -> _Window:
    """Select the chains of `first` where `mask`, (C, 1), is True, and otherwise of `second`."""
    archive_mask = mask.repeat(len(first.archive.z) // len(mask), 1)
    pairs = zip(first.archive, second.archive, strict=True)
    return _Window(
        first.z.where(mask, second.z),
        first.log_mass.where(mask.T, second.log_mass),
        Archive(*(one.where(archive_mask, other) for one, other in pairs)),
    )


def _temper_chains(chains: Chains, kernel: PopulationKernel) -> None:
    """Raise the power of the likelihood from near 0 to 1.

    The chains are not resampled, so each one is a separate search for the posterior's modes.
    """
    length = max(_MIN_WINDOW_LENGTH, chains.hierarchy.dim // 2)
    beta = 0.0
    for _ in range(math.ceil(math.log(1 / _MIN_BETA, _BETA_GROWTH)) + 1):
        totals = chains.groups.log_likelihood.sum(1)
        spread = float(totals.quantile(0.75) - totals.median())
        beta = min(max(_BETA_GROWTH * beta, beta + 1 / max(spread, 1), _MIN_BETA), 1.0)
        chains.set_beta(beta)
        # Chains that lose their mobility at a high temperature do not regain it at a lower one.
        mixing_length = math.ceil(
            _WINDOW_JUMP / max(kernel.mobility, _WINDOW_JUMP / _MAX_TEMPERING_LENGTH)
        )
        _fit_to_window(chains, kernel, _run_window(chains, kernel, max(length, mixing_length)))
        if beta == 1:
            return


def adapt_kernel(chains: Chains, kernel: PopulationKernel, min_length: int = 0) -> int:
    """Adapt in windows until the chains agree, and return the last window's length.

    The windows remain short while the chains climb, since each fit then speeds them up.
    """
    length = max(2 * _MIN_WINDOW_LENGTH, chains.hierarchy.dim, min_length)
    for _ in range(_MAX_WINDOW_COUNT):
        r_hat = _fit_to_window(chains, kernel, _run_window(chains, kernel, length))
        if r_hat <= _MAX_WINDOW_R_HAT:
            break
        if r_hat < math.inf:
            if length >= _MAX_WINDOW_LENGTH:
                break
            length = math.ceil(_WINDOW_GROWTH * length)
    return length


def _fit_to_window(
    chains: Chains, kernel: PopulationKernel, window: _Window, *, is_multimodal: bool = False
) -> float:
    """Refit `kernel`. Return the R-hat, or infinity if chains climbed or were replaced."""
    is_kept, is_climbing = _assess_chains(window.log_mass, chains)
    z, values, log_likelihood = window.archive
    mask = is_kept.repeat(len(z) // len(is_kept))
    archive = Archive(z[mask], values[:, mask], log_likelihood[mask])
    history = window.z[:, is_kept]
    drift = _estimate_drift(history)
    r_hat = float(compute_split_r_hat(window.z).max())
    is_slow = is_multimodal or (
        r_hat > _MAX_WINDOW_R_HAT and len(window.z) > _MIN_SLOW_LENGTH and chains.beta == 1
    )
    kernel.fit(archive, history, _extrapolate_drift(history, drift, chains), is_slow=is_slow)
    logger.debug(
        "At beta %.2g, R-hat is %.3g over %d sweeps, and %d chains stay.",
        *(chains.beta, r_hat, len(window.z), is_kept.sum()),
    )
    if is_kept.all():
        return math.inf if is_climbing or drift.any() else r_hat
    sources = is_kept.double().multinomial(len(is_kept), True, generator=chains.stream.generator)
    chains.copy_chains(torch.arange(len(is_kept)).where(is_kept, sources))
    return math.inf


def _estimate_drift(z: Tensor) -> Tensor:
    """Return the chains' common displacement in `z`, (T, C, P), or 0 where it may be chance."""
    displacements = z[-1] - z[0]
    drift = displacements.mean(0)
    error = displacements.std(0) / math.sqrt(len(displacements))
    return drift.where(drift.abs() > _MIN_DRIFT_SCORE * error, 0)


def _extrapolate_drift(z: Tensor, drift: Tensor, chains: Chains) -> Tensor:
    """Spread the points `z`, (T, C, P), over the region that the chains will probably reach next.

    Proposals that were fitted to the past would move the chains by only about one standard
    deviation in each window, which shrinks with the number of groups.
    """
    means = z.mean(1, keepdim=True)
    factors = _MAX_DRIFT_FACTOR * torch.rand(*z.shape[:2], 1, generator=chains.stream.generator)
    return z + (means[-1] - means) * (drift != 0) + factors * drift


def _run_window(chains: Chains, kernel: PopulationKernel, length: int) -> _Window:
    hierarchy = chains.hierarchy
    archive_size = count_regression_points(len(hierarchy.bounds) + len(hierarchy.shared_indices))
    snapshot_count = math.ceil(archive_size / chains.point.z.shape[1])
    length = max(length, snapshot_count)
    stride = length // snapshot_count
    z = []
    log_mass = []
    snapshots = []
    for remaining_count in reversed(range(length)):
        kernel.run_sweep(is_adapting=True)
        z.append(chains.z)
        log_mass.append(_estimate_log_mass(chains, kernel))
        if remaining_count % stride == 0 and remaining_count < stride * snapshot_count:
            snapshots.append((z[-1], chains.groups.values, chains.groups.log_likelihood))
    archive = Archive(*(torch.cat(parts, -2) for parts in zip(*snapshots, strict=True)))
    return _Window(torch.stack(z), torch.stack(log_mass), archive)


def _estimate_log_mass(chains: Chains, kernel: PopulationKernel) -> Tensor:
    """Return the joint log density times the volume of the groups' conditional posteriors, (C,).

    Unlike the density alone, its mean does not grow without bound as an sd approaches 0.
    """
    groups = chains.groups
    log_volume = kernel.groups.create_conditional(chains.point).compute_log_volume()
    terms = groups.log_prior + chains.beta * groups.log_likelihood + log_volume
    return (chains.point.log_prior[:, 0] + terms.sum(1)).nan_to_num(-1e300, -1e300, -1e300)


def _assess_chains(log_mass: Tensor, chains: Chains) -> tuple[Tensor, bool]:
    """Flag the chains that may lead to posterior mass, and return whether most still climb.

    Args:
        log_mass: The results of `_estimate_log_mass` in a window, (T, C).
        chains: The chains.
    """
    earlier, later = (half.mean(0) for half in log_mass.tensor_split(2))
    # In a normal mode, the log density has a variance of half the dimension.
    dim = chains.hierarchy.dim + chains.groups.values[:, 0].numel()
    error = max(math.sqrt(dim / 2 * min(1, 2 * _MIN_WINDOW_LENGTH / len(log_mass))), 1)
    gain = later - earlier
    is_climbing = bool(gain.median() > 2 * error / math.sqrt(len(gain)))
    margin = _NEGLIGIBLE_LOG_MASS + chains.hierarchy.dim / 2 + 4 * error
    if chains.beta < 1 or is_climbing:
        margin *= _TRANSIENT_MARGIN_FACTOR
    return later + _TRANSIENT_MARGIN_FACTOR * gain.relu() >= later.max() - margin, is_climbing
