"""The normalization of a flow's density under a prior whose support is not a box.

The flow's draws always lie within the prior's bounds, but may fall in a region between them where
the prior's density is zero. sbi calls that mass leakage.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from ..flow.density import Flow
from .base_noise import create_sampling_stream, sample_base_noise

_DRAW_COUNT = 10_000


class SupportMassCache:
    """The most recent estimate of a flow's mass inside the prior's support.

    Samplers and plots call `log_prob` many times for one observation.
    """

    def __init__(self) -> None:
        self._entry: tuple[Hashable, list[float]] | None = None

    def get_mass(self, flow: Flow, *, force_update: bool = False) -> Tensor:
        """Return the mass for each of the flow's sets, (B,).

        It is estimated again if the sets, the solver, the device or the dtype differ from those of
        the previous call, or with `force_update`.
        """
        estimator = flow.estimator
        dtype = estimator.theta_dtype
        if not estimator.normalizer.has_zero_density_region:
            return torch.ones(len(flow.sets), dtype=dtype, device=estimator.device)
        row_bytes = flow.sets.rows.detach().cpu().double().numpy().tobytes()
        row_counts = tuple(flow.sets.row_counts.tolist())
        key = (row_bytes, row_counts, flow.solver, estimator.device, dtype)
        entry = self._entry
        if force_update or entry is None or entry[0] != key:
            entry = (key, _estimate_support_mass(flow).tolist())
            self._entry = entry
        return torch.tensor(entry[1], dtype=dtype, device=estimator.device)


@torch.no_grad()
def _estimate_support_mass(flow: Flow) -> Tensor:
    """Estimate the mass for each set, (B,), from the same fixed noise."""
    estimator = flow.estimator
    normalizer = estimator.normalizer
    set_indices = torch.arange(len(flow.sets), device=estimator.device)
    noise = sample_base_noise(
        torch.Size([_DRAW_COUNT]),
        1,
        len(estimator.schema.parameters),
        create_sampling_stream(0),
        estimator.device,
    )
    mass = torch.ones(len(flow.sets), dtype=estimator.theta_dtype, device=estimator.device)
    for index in range(len(flow.sets)):
        z = replace(flow, sets=flow.sets.select_sets(set_indices == index)).sample(noise)
        inside_count = normalizer.is_in_support(normalizer.to_theta(z.to(mass))).sum()
        mass[index] = inside_count.clamp(min=1) / _DRAW_COUNT
    return mass
