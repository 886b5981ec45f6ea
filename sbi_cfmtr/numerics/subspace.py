"""Subspaces of the normalized parameters z, and the projection onto them."""

from dataclasses import dataclass, field

from torch import Tensor

from .statistics import compute_standard_log_prob


@dataclass(frozen=True)
class Projection:
    """The orthogonal projection of z onto a basis. It computes in the dtype of the basis.

    Outside the basis, z is standard normal, as under the prior.

    Attributes:
        basis: Orthonormal directions, (D, rank). None means all directions, and makes
            `project` and `lift` the identity.
    """

    basis: Tensor | None = field(repr=False)

    def project(self, z: Tensor) -> Tensor:
        """Return the coordinates of `z` in the basis: (..., D) -> (..., rank)."""
        return z if self.basis is None else z.to(self.basis.dtype) @ self.basis

    def lift(self, coordinates: Tensor, z: Tensor) -> Tensor:
        """Return `z`, (..., D), with its `coordinates` in the basis, (..., rank), replaced."""
        if self.basis is None:
            return coordinates
        return ((coordinates - self.project(z)) @ self.basis.T).add_(z)

    def compute_complement_log_prob(self, z: Tensor) -> Tensor:
        """Return the log density of the directions outside the basis: (..., D) -> (...)."""
        if self.basis is None:
            return z.new_zeros(z.shape[:-1])
        return compute_standard_log_prob(z) - compute_standard_log_prob(self.project(z))


@dataclass(frozen=True)
class Subspace(Projection):
    """The leading eigenpairs of a matrix H, in coordinates where the prior is standard normal.

    `transport.informed_subspace` returns it, with H the averaged Gauss-Newton Hessian.

    Attributes:
        basis: Orthonormal directions, (D, rank).
        eigenvalues: Their eigenvalues in descending order, (rank,). An eigenvalue of 1 means that
            the data are as informative as the prior in that direction.
        kl_bound: Half the trace of H outside the basis. It bounds the Kullback-Leibler
            divergence that is caused by leaving the other directions at the prior.

    Examples:
        >>> from sbi_cfmtr import transport
        >>> subspace = transport.informed_subspace(task)
        >>> subspace.rank, subspace.basis.shape
        (1, torch.Size([1, 1]))
    """

    basis: Tensor = field(repr=False)
    eigenvalues: Tensor
    kl_bound: float

    @property
    def rank(self) -> int:
        """The number of directions."""
        return self.basis.shape[1]
