"""A Gaussian prior on many parameters, defined by a sparse precision matrix."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor
from torch.distributions import Distribution, Normal, Transform, constraints

from ..numerics.aliases import ArrayLike
from ..numerics.sparse import apply_linear

#: The smallest pivot of a positive definite matrix, relative to its smallest diagonal element.
_MIN_RELATIVE_PIVOT = 1e-13
_SYMMETRY_TOLERANCE = 1e-6


class SparseCholeskyTransform(Transform):
    """The map z -> loc + R⁻ᵀz, where R is the sparse Cholesky factor of `precision` = RRᵀ."""

    domain = constraints.real_vector
    codomain = constraints.real_vector
    bijective = True

    def __init__(self, loc: Tensor, precision: sparse.csc_array) -> None:
        super().__init__()
        self.loc = loc
        self._precision = precision
        try:  # Without pivoting, the LU factors of a symmetric matrix are L and DLᵀ.
            lu = splu(
                precision,
                permc_spec="MMD_AT_PLUS_A",
                diag_pivot_thresh=0.0,
                options={"SymmetricMode": True},
            )
        except RuntimeError:
            raise ValueError("The precision is singular; it must be positive definite.") from None
        pivots = lu.U.diagonal()
        has_positive_pivots = (pivots > _MIN_RELATIVE_PIVOT * precision.diagonal().min()).all()
        if not (has_positive_pivots and all(lu.perm_r == lu.perm_c)):
            raise ValueError("The precision must be positive definite.")
        self._solve = lu.solve
        self._factor = (lu.L @ sparse.diags_array(np.sqrt(pivots))).tocsr()[lu.perm_r]
        self.log_det = -float(np.log(pivots).sum()) / 2

    def __reduce__(self) -> tuple:
        """Pickle only the arguments, since scipy's factorization cannot be pickled."""
        return SparseCholeskyTransform, (self.loc, self._precision)

    def _call(self, x: Tensor) -> Tensor:
        field = apply_linear(
            x,
            lambda z: self._solve(self._factor @ z),
            lambda gradient: self._factor.T @ self._solve(gradient),
        )
        return field + self.loc.to(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return apply_linear(y - self.loc.to(y), self._factor.T.dot, self._factor.dot)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_full(x.shape[:-1], self.log_det)


class GaussianField(Distribution):
    """A multivariate normal prior with a sparse precision matrix: a Gaussian Markov random field.

    It never forms a dense (D, D) matrix, so it scales to the thousands of values of a discretized
    function. The constructor computes one sparse Cholesky factorization, which sampling and
    `log_prob` reuse. Both are differentiable, and compute in float64 on the CPU. It is accepted
    wherever a prior is, also in a list of marginals, and is stored in model files.

    Args:
        loc: The mean: a number, or a vector of shape (D,).
        precision: The inverse covariance: a symmetric positive definite (D, D) scipy sparse matrix,
            or a dense array, which is converted to one.

    Attributes:
        loc: The mean in float64, (D,).
        precision: The precision matrix, as a float64 `scipy.sparse.csc_array`.
        transform: The bijection from a standard normal vector to a draw.

    Raises:
        ValueError: If `precision` is not square, symmetric and positive definite, if `loc` has
            another length, or if either is not finite.

    Examples:
        A random walk of 500 steps with variance 1/4 each:

        >>> import torch
        >>> from scipy import sparse
        >>> from sbi_cfmtr import GaussianField
        >>> differences = sparse.eye_array(500) - sparse.eye_array(500, k=-1)
        >>> prior = GaussianField(0.0, 4 * differences.T @ differences)
        >>> prior.sample((3,)).shape
        torch.Size([3, 500])
        >>> round(float(prior.log_prob(torch.zeros(500))), 1)  # 250 log(2 / pi)
        -112.9
    """

    arg_constraints: dict = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: ArrayLike, precision: sparse.sparray | ArrayLike) -> None:
        matrix = sparse.csc_array(precision, dtype=np.float64)
        mean = torch.as_tensor(loc).double()
        parameter_count = matrix.shape[0]
        if matrix.shape[1] != parameter_count or mean.shape not in ((), (parameter_count,)):
            raise ValueError(
                "The precision must be square, (D, D), and loc a number or of shape (D,); got "
                f"shapes {matrix.shape} and {tuple(mean.shape)}."
            )
        is_symmetric = abs(matrix - matrix.T).max() <= _SYMMETRY_TOLERANCE * abs(matrix).max()
        if not (is_symmetric and mean.isfinite().all()):
            raise ValueError("The precision must be symmetric and finite, and loc must be finite.")
        self.precision = matrix
        self.loc = mean.expand(parameter_count)
        symmetrized = sparse.csc_array((matrix + matrix.T) / 2)
        self.transform = SparseCholeskyTransform(self.loc, symmetrized)
        super().__init__(event_shape=torch.Size([parameter_count]), validate_args=False)

    @property
    def mean(self) -> Tensor:
        """The mean in float32, (D,)."""
        return self.loc.float()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw fields from torch's global generator. `sample` returns the same draws.

        Args:
            sample_shape: The leading shape of the result.

        Returns:
            Draws of shape (*sample_shape, D), in torch's default dtype.
        """
        return self.transform(torch.randn(self._extended_shape(torch.Size(sample_shape))))

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the normalized log density.

        Args:
            value: Fields of shape (..., D).

        Returns:
            The log densities, (...), with the dtype and device of `value`.
        """
        standard_normal = Normal(0.0, 1.0, validate_args=False)
        z = self.transform.inv(value.double())
        return (standard_normal.log_prob(z).sum(-1) - self.transform.log_det).to(value)
