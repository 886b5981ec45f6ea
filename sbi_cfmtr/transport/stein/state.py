"""The state that each Stein method yields, and the step that leads to the next one."""

from typing import NamedTuple

from torch import Tensor

from ...numerics.subspace import Subspace
from ...problem.derivatives import Derivatives
from ...sampling.target import Target

_MIN_SPREAD = 0.75
_MAX_SPREAD = 1.33


class SteinState(NamedTuple):
    """The particles at one iteration.

    Attributes:
        z: Their positions, (n, D).
        residual: The relative squared Stein gradient; see `SteinField.compute_residual`.
        spread: An estimate of their variance over the posterior's.
        subspace: For the Newton methods, the eigenpairs of the mean Hessian.
    """

    z: Tensor
    residual: float
    spread: float
    subspace: Subspace | None = None

    def is_stationary(self, tolerance: float) -> bool:
        """Return whether `residual` is within `tolerance` and `spread` is near 1."""
        return self.residual <= tolerance and _MIN_SPREAD <= self.spread <= _MAX_SPREAD


def move_particles(
    target: Target, z: Tensor, derivatives: Derivatives, step: Tensor, probe_count: int = 0
) -> tuple[Tensor, Derivatives, Tensor]:
    """Add `step` to (n, D) particles, except where the model fails at the destination.

    Returns:
        The new positions, their derivatives with `probe_count` Hessian probes, and flags for the
        particles whose step was rejected, (n,).
    """
    new_z = z + step
    new_derivatives = target.compute_derivatives(new_z, probe_count)
    is_rejected = ~new_derivatives.log_likelihood.isfinite()
    new_z[is_rejected] = z[is_rejected]
    new_derivatives.gradient[is_rejected] = derivatives.gradient[is_rejected]
    return new_z, new_derivatives, is_rejected
