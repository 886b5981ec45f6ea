"""Runs the chains of a population until their draws pass the convergence checks."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..monitoring.progress import create_progress_bar
from ..numerics.errors import ConvergenceError
from .chains import Chains
from .convergence import compute_rank_diagnostics, compute_split_r_hat
from .kernel import PopulationKernel
from .warmup import adapt_kernel, warm_up_chains

logger = logging.getLogger(__name__)

MAX_R_HAT = 1.01
#: The largest of thousands of estimates exceeds `MAX_R_HAT` by chance.
MAX_GROUP_R_HAT = 1.03
_MIN_ESS_FRACTION = 0.5
#: The number of draws between checks, as a fraction of the requested number.
_CHECK_INTERVAL = 0.25
_MAX_THINNING = 128
#: Chains with this R-hat need far more sweeps, so the proposals are fitted again.
_REFIT_R_HAT = 1.03
_REFIT_GROUP_R_HAT = 1.1
_MAX_REFIT_COUNT = 3
_PROGRESS_DELAY_SECONDS = 20.0


class ChainDraws(NamedTuple):
    """T draws of C chains.

    Attributes:
        z: The population's coordinates, (T, C, P).
        origin: A value near the posterior of each group, (K, G), in float64.
        offsets: The groups' values minus `origin`, (T, C, K, G), in float32.
        r_hat: The R-hat of each of the population's coordinates, (P,).
        ess: Their effective sample sizes, (P,).
        group_r_hat: The R-hat of each group's values, (K, G).
    """

    z: Tensor
    origin: Tensor
    offsets: Tensor
    r_hat: Tensor
    ess: Tensor
    group_r_hat: Tensor


@contextmanager
def create_kernel(chains: Chains) -> Iterator[PopulationKernel]:
    """Yield a kernel for `chains`, and display its progress during a long `with` block."""
    with create_progress_bar(
        "Sampling the population", unit=" sweeps", delay=_PROGRESS_DELAY_SECONDS
    ) as bar:
        yield PopulationKernel(chains, bar.update)


def sample_chains(chains: Chains, draw_count: int, labels: Sequence[str]) -> ChainDraws:
    """Return `draw_count` draws from each chain.

    Args:
        chains: The chains, at their start.
        draw_count: T.
        labels: The name of each group in error messages.

    Raises:
        ConvergenceError: If the chains still disagree at the largest effort.
    """
    with create_kernel(chains) as kernel:
        run_sweep = partial(kernel.run_sweep, is_adapting=False)
        window_length = warm_up_chains(chains, kernel)
        for refit_count in range(_MAX_REFIT_COUNT + 1):
            if refit_count:
                window_length = adapt_kernel(chains, kernel, 2 * window_length)
            draws = sample_until_converged(chains, run_sweep, draw_count, 4 << 2 * refit_count)
            failure = describe_failure(draws, labels)
            if failure is None:
                return draws
            logger.info("The proposals are fitted again, since %s.", failure)
            if refit_count and max(draws.r_hat.max(), draws.group_r_hat.max()) > 1.3:
                break
    raise ConvergenceError(
        f"The chains of the population did not converge: {failure}. The posterior may have "
        "separate modes, or parameters that the data do not identify. Use narrower priors, or let "
        "fewer parameters vary."
    )


def sample_until_converged(
    chains: Chains, run_transition: Callable[[], object], draw_count: int, min_refit_thinning: int
) -> ChainDraws:
    """Lengthen the chains, and thin them to `draw_count` draws, until those pass the checks.

    From a thinning of `min_refit_thinning`, draws that are far from passing are returned too.
    """
    origin = chains.groups.values.median(1).values
    z: list[Tensor] = []
    offsets: list[Tensor] = []
    check_count = round(1 / _CHECK_INTERVAL)
    for thinning in (1 << power for power in range(_MAX_THINNING.bit_length())):
        for check_index in range(1 if z else 0, check_count + 1):
            while len(z) < draw_count + check_index * draw_count // check_count:
                for _ in range(thinning):
                    run_transition()
                z.append(chains.z)
                offsets.append((chains.groups.values.transpose(0, 1) - origin).float())
            indices = torch.linspace(0, len(z) - 1, draw_count).round().long().tolist()
            selected_z = torch.stack([z[index] for index in indices])
            if compute_split_r_hat(selected_z).max() <= MAX_R_HAT:
                draws = _collect_draws(selected_z, origin, [offsets[index] for index in indices])
                if describe_failure(draws, ()) is None:
                    return draws
        z = z[1::2]
        offsets = offsets[1::2]
        if 2 * thinning >= min_refit_thinning:
            draws = _collect_draws(torch.stack(z), origin, offsets)
            if draws.r_hat.max() > _REFIT_R_HAT or draws.group_r_hat.max() > _REFIT_GROUP_R_HAT:
                return draws
    return _collect_draws(torch.stack(z), origin, offsets)


def _collect_draws(z: Tensor, origin: Tensor, offsets: list[Tensor]) -> ChainDraws:
    stacked = torch.stack(offsets)
    return ChainDraws(
        z, origin, stacked, *compute_rank_diagnostics(z), compute_split_r_hat(stacked)
    )


def describe_failure(draws: ChainDraws, labels: Sequence[str]) -> str | None:
    """Describe the convergence check that `draws` fail, or return None."""
    r_hat = float(draws.r_hat.max())
    ess = float(draws.ess.min())
    if r_hat > MAX_R_HAT or ess < _MIN_ESS_FRACTION * math.prod(draws.z.shape[:2]):
        return f"its parameters have an R-hat of {r_hat:.3f} and an effective size of {ess:,.0f}"
    group_r_hat, index = draws.group_r_hat.amax(0).max(0)
    if group_r_hat > MAX_GROUP_R_HAT:
        return f"R-hat is {group_r_hat:.3f} for {labels[int(index)] if labels else 'a group'}"
    return None
