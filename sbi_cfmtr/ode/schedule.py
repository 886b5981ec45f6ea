"""The known times at which a solution or its slope jumps, and the segments between them."""

import torch
from torch import Tensor

_TINY = torch.finfo(torch.float64).tiny


class Schedule:
    """Each sample's doses and switches in the order of time. Segment j ends at event j.

    Args:
        start: The initial times, (B,).
        event_times: The times of J events, (B, J). Infinity marks an unused entry.
        amounts: What each event adds to the state, (B, J, K).
        epsilon: The relative distance within which two of these times differ only by rounding.

    Attributes:
        starts: The start of each segment, as a (B, J + 1) tensor.
        amounts: What is added to the state at each event, as a (K, B, J) tensor.
        initial_dose: The sum of the amounts at the initial time, as a (K, B) tensor.
        ends: The end of each segment, as a (B, J + 1) array. The last is infinite.
        lower: The earliest time at which each segment evaluates the slope, as such an array.
        upper: The latest such time. Both lie inside the segment, so that it does not matter
            whether a user's function compares with `<` or `<=`.
        first_segments: The index of the segment that follows the initial time, as a (B,) array.
    """

    def __init__(self, start: Tensor, event_times: Tensor, amounts: Tensor, epsilon: float) -> None:
        start = start[:, None]
        event_times, order = event_times.sort(stable=True)
        is_initial = event_times <= start + epsilon * start.abs()
        self.starts = torch.cat([start, event_times.where(~is_initial, start)], 1)
        self.amounts = amounts.take_along_dim(order[..., None], 1).permute(2, 0, 1)
        self.initial_dose = self.amounts.where(is_initial, 0.0).sum(2)
        self.first_segments = is_initial.sum(1).numpy()
        boundaries = torch.cat([self.starts, torch.full_like(start, torch.inf)], 1).detach()
        margins = (epsilon * boundaries.abs() + _TINY).nan_to_num(posinf=0.0)
        max_margins = boundaries.diff(dim=1) / 4
        self.ends = boundaries[:, 1:].numpy()
        self.lower = (boundaries[:, :-1] + margins[:, :-1].minimum(max_margins)).numpy()
        self.upper = (boundaries[:, 1:] - margins[:, 1:].minimum(max_margins)).numpy()

    def snap_times(self, times: Tensor, epsilon: float) -> Tensor:
        """Move each of (B, N) `times` that precedes an event by a relative `epsilon` onto it."""
        values = times.detach()
        starts = self.starts.detach()
        limits = (values + epsilon * values.abs()).contiguous()
        indices = torch.searchsorted(starts, limits, right=True) - 1
        snapped = values.maximum(starts.gather(1, indices.clamp(min=0)))
        return times + (snapped - values).where(indices >= 0, 0.0)
