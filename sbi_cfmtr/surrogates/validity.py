"""Checks that a trained surrogate's held-out error applies to a posterior.

Each check returns the reason to distrust the surrogate, or None.
"""

from scipy import special
from torch import Tensor

from .error import SurrogateError

#: The prior mass beyond which a posterior lies where few training solves were.
_TAIL_PROBABILITY = 0.001
#: An error of this many noise sds marks a feature that the surrogate has not learned.
_MAX_TRAINING_ERROR = 8.0


def check_training_error(error: SurrogateError) -> str | None:
    """Check the largest `error` on the solves of training, which far outnumber the probes."""
    if not error.maximum <= _MAX_TRAINING_ERROR:
        return f"its error reached {error.maximum:.3g} noise sds on the solves of its training"
    return None


def check_prior_conflict(z: Tensor) -> str | None:
    """Check that the posterior draws `z`, (M, D), lie where the prior gave training solves."""
    dim = z.shape[1]
    max_coordinate = -special.ndtri(_TAIL_PROBABILITY / dim)
    max_squared_radius = special.chdtri(dim, _TAIL_PROBABILITY)
    if (
        z.abs().median(0).values.max() > max_coordinate
        or z.square().sum(1).median() > max_squared_radius
    ):
        return "the posterior lies far in the prior's tail, where the surrogate had few solves"
    return None
