"""Reference values of a right-hand side, against which its other evaluations are checked."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: Maps θ, (B, D), times, (B,), and states, (K, B), which it may overwrite, to slopes, (K, B).
type BatchFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

#: Two evaluations agree if they differ by less than this relative change of the states causes.
_PROBE_PERTURBATION = 1e-4
#: Its multiples have fractional parts that are distinct and evenly spread.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Probe(NamedTuple):
    """Times, (B,), states, (K, B), their slopes, and the tolerated errors of those slopes."""

    t: Tensor
    y: Tensor
    slope: Tensor
    tolerance: Tensor

    def matches_slopes(self, slopes: Tensor, samples: int | slice = slice(None)) -> bool:
        """Return whether `slopes` has the shape of `slope`, and its values for `samples`."""
        if slopes.shape != self.slope.shape:
            return False
        return not ((slopes.double() - self.slope).abs() > self.tolerance)[:, samples].any()


def create_probes(
    evaluate: BatchFunction, theta: Tensor, t: Tensor, y: Tensor, last_times: Tensor
) -> tuple[Probe, Probe]:
    """Create a probe at the initial times `t`, and another shortly before `last_times`.

    The initial states `y` would conceal most errors, since they are often 0 or equal for all
    samples. Each probe therefore has other states, wherever their slopes are defined.
    """

    def create_probe(times: Tensor, states: Tensor) -> Probe:
        slope = evaluate(theta, times, states.clone()).clone()
        if not (is_defined := slope.isfinite().all(0)).all():
            states = states.where(is_defined, y)
            slope = evaluate(theta, times, states.clone()).clone()
        change = evaluate(theta, times, torch.from_numpy(perturb_state(states.numpy()))) - slope
        return Probe(times, states, slope, change.abs() + _PROBE_PERTURBATION * slope.abs())

    fractions = torch.arange(1, 2 * y.numel() + 1, dtype=y.dtype) * _GOLDEN_RATIO % 1
    fractions = 0.05 + 0.2 * fractions.view(2, *y.shape)
    magnitude = y.abs().amax(0)
    states = (y * (1 - fractions)).where(y != 0, fractions**2 * magnitude.where(magnitude > 0, 1.0))
    late_times = t + (1 - fractions[0, 0]) * (last_times - t).clamp(min=0)
    try:
        return create_probe(t, states[0]), create_probe(late_times, states[1])
    except Exception:  # `rhs` may reject a state that no solution reaches.
        initial = create_probe(t, y)
        return initial, initial


def check_sample_independence(
    evaluate: BatchFunction, theta: Tensor, probes: tuple[Probe, Probe]
) -> None:
    """Raise a `ValueError` if the first or last sample's slope changes with the other samples."""
    for sample in {0, len(theta) - 1}:
        is_own = torch.arange(len(theta)) == sample
        for own, other in (probes, probes[::-1]):
            t = own.t.where(is_own, other.t[sample])
            y = own.y.where(is_own, other.y[:, sample, None])
            if not own.matches_slopes(evaluate(theta[sample].expand_as(theta), t, y), sample):
                raise ValueError(
                    "The value of `rhs` for one sample depends on the other samples of the batch, "
                    "or is random. Each sample has its own time, so select by time with "
                    "`torch.where`. y has shape (samples, components), so component k is "
                    "`y[:, k]`, and the total is `y.sum(1)`."
                )


def perturb_state(y: np.ndarray, size: float = _PROBE_PERTURBATION) -> np.ndarray:
    """Change the components of (K, M) `y` by distinct fractions, from `size` to three times that,
    so that the changes do not cancel in a difference of components."""
    return y * (1 + size + 2 * size / len(y) * np.arange(len(y)))[:, None]
