"""Detection of a narrow mode within a wide one, which a mixture of noise scales produces.

Optimization from prior draws reaches only one of the two, and there may be no barrier between them.
"""

from functools import partial

import torch
from torch import Tensor

from ...numerics.optimization import maximize_batch
from ...sampling.modes import find_optima
from ...sampling.search import find_narrower_modes, find_wider_modes
from ...sampling.target import Target
from ..laplace import (
    LaplaceApproximation,
    compute_log_density,
    compute_value_and_gradient,
    maximize_posterior,
)

#: The largest parameter count for which Hessians are computed by finite differences.
_MAX_DIFFERENCE_DIM = 32
_NEWTON_ITERATIONS = 5
_MIN_MODE_MASS = 0.002
_PRIOR_WEIGHT = 1e-3
#: With steps of at most unit norm, this bounds the distance moved on an ill-posed likelihood.
_LIKELIHOOD_ITERATIONS = 20
#: Smaller differences of log density may be errors of the optimization.
_MIN_LOG_RATIO = 1.0
_SEGMENT_POINT_COUNT = 7


def has_nested_mode(target: Target, center: Tensor, known_log_prob: Tensor) -> bool:
    """Return whether another mode lies within or around the local maximum `center`, (D,).

    Beyond `_MAX_DIFFERENCE_DIM` parameters, only a narrower mode is detected, and only if its log
    density exceeds `known_log_prob`.
    """
    if target.dim > _MAX_DIFFERENCE_DIM:
        return _has_narrower_mode(target, center, known_log_prob)
    optimum = find_optima(target, center[None], _NEWTON_ITERATIONS)
    narrower = find_narrower_modes(target, optimum.points)
    wider = find_wider_modes(target, optimum.points, optimum.roots)
    masses = (optimum + narrower + wider).to_mixture().weights.square()
    return bool(1 - masses.max() / masses.sum() > _MIN_MODE_MASS)


def _has_narrower_mode(target: Target, center: Tensor, known_log_prob: Tensor) -> bool:
    """Maximize the likelihood from `center`, and then the posterior from there."""
    laplace = LaplaceApproximation.from_target(target, center)
    start, _ = maximize_batch(
        partial(compute_value_and_gradient, target, prior_weight=_PRIOR_WEIGHT),
        center[None],
        laplace.apply_covariance,
        max_step_norm=1.0,
        max_iterations=_LIKELIHOOD_ITERATIONS,
    )
    maximum, log_prob = maximize_posterior(target, start, laplace)
    if not log_prob > known_log_prob + _MIN_LOG_RATIO:
        return False
    # Within one mode, the log density on the segment is concave, and so lies above its chord.
    fractions = torch.linspace(0, 1, _SEGMENT_POINT_COUNT, dtype=center.dtype)
    values = compute_log_density(target, center.lerp(maximum, fractions[:, None]))
    return bool((values[0].lerp(values[-1], fractions) - values).max() > _MIN_LOG_RATIO)
