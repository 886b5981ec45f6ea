"""Transport methods, which compute the posterior of one set from a differentiable forward model.

They need no training. `fit` runs any of the `METHODS`.
"""

from ..numerics.subspace import Subspace
from ..problem.informed_subspace import informed_subspace
from .fitting import fit
from .results import MapPosterior, NotConvergedWarning, Particles
from .settings import METHODS

__all__ = [
    "METHODS",
    "MapPosterior",
    "NotConvergedWarning",
    "Particles",
    "Subspace",
    "fit",
    "informed_subspace",
]
