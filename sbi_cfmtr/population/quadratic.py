"""A quadratic approximation of each group's log likelihood, fitted to evaluations of it."""

from typing import NamedTuple

import torch
from torch import Tensor

_ELEMENTS_PER_CHUNK = 1 << 20
_RELATIVE_JITTER = 1e-10
_MIN_POINT_COUNT = 192
_POINTS_PER_TERM = 6
_RIDGE = 1e-6
_DIFFERENCE_WEIGHT = 30.0
#: A point whose tempered log likelihood is this far below the median, plus one for each
#: parameter, belongs to a chain that has not converged.
_MAX_LOG_LIKELIHOOD_DEFICIT = 6.0


class Quadratics(NamedTuple):
    """The terms of G quadratics that depend on a group's K values, given H shared coordinates.

    Attributes:
        origin: The values around which each is expanded, (K, 1, G).
        shared_origin: The shared coordinates around which all are expanded, (H,).
        gradient: The gradient there, (K, 1, G).
        precision: The negative Hessian, which is positive semidefinite, (K, K, 1, G).
        coupling: The derivative of the gradient by the shared coordinates, (K, H, G).
    """

    origin: Tensor
    shared_origin: Tensor
    gradient: Tensor
    precision: Tensor
    coupling: Tensor

    def compute_gradient(self, values: Tensor, shared: Tensor) -> Tensor:
        """Return the gradient, (K, C, G), at `values`, (K, C, G or 1), and `shared`, (C, H)."""
        gradient = self.gradient + (shared - self.shared_origin) @ self.coupling
        for column, offset in zip(self.precision, values - self.origin, strict=True):
            gradient.addcmul_(column, offset, value=-1)
        return gradient


class Evaluations(NamedTuple):
    """The log likelihoods of G groups at n points, and at shifted shared coordinates.

    A posterior's shared coordinates vary too little for a regression to measure their effect on
    one group, so that comes from the differences.

    Attributes:
        values: The groups' values, (K, n, G).
        shared: The shared coordinates, (n, H).
        shifts: A small random change of each, (n, H).
        log_likelihood: The finite log likelihoods, (n, G).
        differences: Their changes by `shifts`, (n, G), which may be infinite.
    """

    values: Tensor
    shared: Tensor
    shifts: Tensor
    log_likelihood: Tensor
    differences: Tensor


def count_terms(dim: int) -> int:
    """Return the number of coefficients of a quadratic in `dim` variables."""
    return (dim + 1) * (dim + 2) // 2


def count_regression_points(dim: int) -> int:
    """Return the number of points to which a quadratic in `dim` variables is fitted."""
    return max(_MIN_POINT_COUNT, _POINTS_PER_TERM * count_terms(dim))


def fit_quadratics(evaluations: Evaluations, beta: float) -> Quadratics:
    """Fit each group's `evaluations`, drawn at the inverse temperature `beta`, by least squares.

    At draws from the posterior, this gives the Gaussian that is closest to it, also where the
    curvature at the mode would not.
    """
    values, shared, shifts, log_likelihood, differences = evaluations
    origin = values.mean(1, keepdim=True)
    shared_origin = shared.mean(0)
    term_count = count_terms(len(values) + shared.shape[1])
    chunk_size = max(1, _ELEMENTS_PER_CHUNK // (len(shared) * term_count))
    parts = ((values - origin).permute(2, 1, 0), log_likelihood.T, differences.T)
    fits = [
        _fit_chunk(shared - shared_origin, shifts, *chunks, beta=beta)
        for chunks in zip(*(part.split(chunk_size) for part in parts), strict=True)
    ]
    gradient, precision, coupling = (
        torch.cat(parts).nan_to_num(0.0, 0.0, 0.0).movedim(0, -1).contiguous()
        for parts in zip(*fits, strict=True)
    )
    return Quadratics(origin, shared_origin, gradient, precision[:, :, None], coupling)


def _fit_chunk(
    shared: Tensor,
    shifts: Tensor,
    offsets: Tensor,
    log_likelihood: Tensor,
    differences: Tensor,
    *,
    beta: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient, (G, K, 1), the precision, (G, K, K), and the coupling, (G, K, H)."""
    shared_count = shared.shape[1]
    points = torch.cat([shared.expand(len(offsets), -1, -1), offsets], 2)
    dim = points.shape[2]
    responses = log_likelihood - log_likelihood.median(1, keepdim=True).values
    is_typical = (beta * responses > -_MAX_LOG_LIKELIHOOD_DEFICIT - dim)[..., None]
    points = points * is_typical
    whitening = compute_whitening(points)
    features = compute_monomials(points @ whitening.mT) * is_typical
    gram = features.mT @ features
    moments = features.mT @ responses[..., None]
    if shared_count:
        points[..., :shared_count] += shifts
        weights = _DIFFERENCE_WEIGHT * (is_typical & differences.isfinite()[..., None])
        features = (compute_monomials(points @ whitening.mT) - features) * weights
        gram += features.mT @ features
        moments += features.mT @ (weights * differences.nan_to_num(0.0, 0.0, 0.0)[..., None])
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE * points.shape[1])
    coefficients = torch.linalg.solve_ex(gram, moments).result
    rows, columns = torch.tril_indices(dim + 1, dim + 1)
    form = points.new_zeros(len(points), dim + 1, dim + 1)
    form[:, rows, columns] = coefficients[..., 0].nan_to_num(0.0, 0.0, 0.0)
    # The whitening is triangular, so only its last block depends on the group's values.
    derivatives = (form + form.mT)[:, 1 + shared_count :]
    block = whitening[:, shared_count:, shared_count:]
    eigenvalues, eigenvectors = torch.linalg.eigh(-derivatives[..., 1 + shared_count :])
    curvature = eigenvectors * eigenvalues.relu()[:, None] @ eigenvectors.mT
    hessian = torch.cat([derivatives[..., 1 : 1 + shared_count], -curvature], 2)
    return (
        block.mT @ derivatives[..., :1],
        block.mT @ curvature @ block,
        block.mT @ hessian @ whitening[..., :shared_count],
    )


def compute_monomials(points: Tensor) -> Tensor:
    """Return the products of (1, `points`) with itself, in the order of `torch.tril_indices`."""
    terms = torch.cat([torch.ones_like(points[..., :1]), points], -1)
    counts = range(1, terms.shape[-1] + 1)
    return torch.cat([terms[..., count - 1 : count] * terms[..., :count] for count in counts], -1)


def compute_whitening(points: Tensor) -> Tensor:
    """Return the inverse Cholesky factor of the second moments of (G, n, D) points."""
    moments = points.mT @ points / points.shape[1]
    variances = moments.diagonal(dim1=1, dim2=2) + 1e-200
    roots, error_codes = torch.linalg.cholesky_ex(
        moments + (_RELATIVE_JITTER * variances).diag_embed()
    )
    roots = roots.where(error_codes[:, None, None] == 0, variances.sqrt().diag_embed())
    identity = torch.eye(points.shape[2], dtype=points.dtype)
    return torch.linalg.solve_triangular(roots, identity, upper=False)
