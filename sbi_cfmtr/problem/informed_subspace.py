"""The directions of z that the data inform, computed without a D × D matrix."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..numerics.subspace import Subspace
from .derivatives import check_gradient, compute_derivatives
from .inverse_problem import InverseProblem

MAX_RANK = 128
_DEFAULT_TOLERANCE = 0.01
#: The number of Jacobian rows that estimate a Hessian, summed over all points.
JACOBIAN_ROW_COUNT = 1024
#: The ranks that are tried before the maximum rank, whose decomposition is slower.
_TRIAL_RANKS = (16, 48)
_OVERSAMPLING_COUNT = 16
#: The numbers of prior draws for the basis, for its `kl_bound`, and for the gradient check.
_BASIS_POINT_COUNT = 256
_BOUND_POINT_COUNT = 64
_CHECK_POINT_COUNT = 8
_PROBES_PER_POINT = 8


def informed_subspace(
    task: InverseProblem, size: float | bool = True, design: Tensor | None = None
) -> Subspace:
    """Compute the directions of the parameters that a task's data inform.

    They are the leading eigenvectors of the Gauss-Newton Hessian, averaged over the prior, in
    coordinates where the prior is standard normal. The result's `kl_bound` holds on average over
    data, and is estimated from independent prior draws. Draws use the global generators.

    Args:
        task: A task with a differentiable `forward`.
        size: A rank from 1 to 128, or a float, which is the smallest eigenvalue to keep. True
            is equivalent to 0.01.
        design: One design, (N, E). With None, the Hessian is also averaged over the task's
            designs with the maximum number of rows.

    Returns:
        The basis, (D, rank), its eigenvalues, and the bound on the Kullback-Leibler divergence.

    Raises:
        ValueError: If `size` is invalid, the prior does not map exactly to a standard normal, or
            `forward` has no correct gradient.

    Examples:
        >>> from sbi_cfmtr import get_task, transport
        >>> subspace = transport.informed_subspace(get_task("elliptic_linear", num_nodes=65), 4)
        >>> subspace.basis.shape
        torch.Size([65, 4])

    References:
        Cui and Zahm (2021), for the bound; Halko et al. (2011), for the randomized eigensolver.
    """
    return compute_informed_subspace(task, size, design, RandomStream(None))


def compute_informed_subspace(
    task: InverseProblem, size: float | bool, design: Tensor | None, stream: RandomStream
) -> Subspace:
    """Compute `informed_subspace`, with the random numbers of `stream`."""
    tolerance, max_rank = parse_subspace_size(size)
    if not task.normalizer.is_standard_normal:
        raise ValueError(
            "A subspace needs a prior that maps exactly to a standard normal: a GaussianField, "
            "normal, uniform or log-normal one. Transform to other marginals inside `forward`."
        )

    def sample_points(point_count: int) -> Tensor:
        shape = (point_count, len(task.parameter_names))
        return torch.randn(shape, dtype=torch.float64, generator=stream.generator)

    def sample_designs(set_count: int) -> Tensor:
        with stream.as_global():
            return task.sample_design(set_count, task.num_rows[1])

    def sample_jacobian_rows(point_count: int) -> Tensor:
        z = sample_points(point_count)
        designs = sample_designs(len(z)) if design is None else design.expand(len(z), -1, -1)
        batches = zip(z.split(task.batch_size), designs.split(task.batch_size), strict=True)
        return torch.cat(
            [
                compute_derivatives(task, *batch, None, _PROBES_PER_POINT, stream).rows
                for batch in batches
            ]
        )

    check_points = sample_points(_CHECK_POINT_COUNT)
    check_design = design if task.design_sampler.is_missing else None
    if check_design is None:
        check_design = sample_designs(1)[0]
    check_gradient(task, check_points, check_design, stream)
    rows = sample_jacobian_rows(_BASIS_POINT_COUNT)
    leading = compute_leading_subspace(rows, tolerance, max_rank, stream=stream)
    del rows  # For a large field, two sets of rows would increase the peak memory.
    kl_bound = _compute_kl_bound(sample_jacobian_rows(_BOUND_POINT_COUNT), leading.basis)
    return Subspace(leading.basis, leading.eigenvalues, kl_bound)


def parse_subspace_size(size: float | bool) -> tuple[float, int]:
    """Convert True, a rank or a tolerance to (tolerance, maximum rank), or raise `ValueError`."""
    if size is True:
        return _DEFAULT_TOLERANCE, MAX_RANK
    if isinstance(size, Integral):
        if 1 <= int(size) <= MAX_RANK:
            return 0.0, int(size)
    elif isinstance(size, Real) and 0 < float(size) < math.inf:
        return float(size), MAX_RANK
    raise ValueError(
        f"subspace must be True, a rank from 1 to {MAX_RANK}, or a positive float, which is the "
        f"smallest eigenvalue to keep; got {size!r}."
    )


def compute_leading_subspace(
    rows: Tensor, tolerance: float = 0.0, max_rank: int = MAX_RANK, *, stream: RandomStream
) -> Subspace:
    """Compute the leading eigenpairs of H by the randomized method of Halko et al. (2011).

    Args:
        rows: Jacobian rows, (B, K, D). H is the mean of rowsᵀ rows over the B points.
        tolerance: The smallest eigenvalue to keep. At least one direction is always kept.
        max_rank: The maximum number of directions.
        stream: The source of the random projections.
    """
    stacked = rows.flatten(0, 1).double() / math.sqrt(len(rows))
    for trial_rank in sorted({min(rank, max_rank) for rank in (*_TRIAL_RANKS, max_rank)}):
        sketch_rank = min(trial_rank + _OVERSAMPLING_COUNT, *stacked.shape)
        with stream.as_global(torch_only=True):
            _, singular_values, vectors = torch.svd_lowrank(stacked, sketch_rank)
        eigenvalues = singular_values[:trial_rank].square()
        if eigenvalues[-1] <= tolerance or len(singular_values) <= trial_rank:
            break
    rank = max(1, int((eigenvalues > tolerance).sum()))
    basis = vectors[:, :rank]
    return Subspace(basis, eigenvalues[:rank], _compute_kl_bound(rows, basis))


def compute_posterior_subspace(
    rows: Tensor, gradients: Tensor, tolerance: float, max_rank: int, *, stream: RandomStream
) -> Subspace:
    """Compute the directions in which one set's posterior differs from a standard normal.

    These are the leading eigenvectors of the Hessian, and then those of E[ggᵀ] outside them,
    where g = ∇ log(posterior / standard normal). Many weakly informed directions can together
    shift the mean by several standard deviations, which only g detects. `kl_bound` is ½ E|g|²
    outside the basis (Zahm et al. 2022).

    Args:
        rows: Jacobian rows at two or more points, (B, K, D); see `compute_leading_subspace`.
        gradients: g at points that represent the posterior, (M, D).
        tolerance: The smallest eigenvalue of the Hessian to keep, and the largest number of nats
            that one direction of g may add to `kl_bound`.
        max_rank: The maximum number of directions.
        stream: The source of the random projections.
    """
    basis = _find_reproducible_directions(rows, tolerance, max_rank, stream)
    if remaining_rank := min(max_rank, rows.shape[2]) - basis.shape[1]:
        residuals = (gradients - gradients @ basis @ basis.T)[:, None]
        extension = _find_reproducible_directions(residuals, 2 * tolerance, remaining_rank, stream)
        basis = torch.linalg.qr(torch.cat([basis, extension], 1)).Q
    if not basis.shape[1]:
        basis = compute_leading_subspace(gradients[:, None], max_rank=1, stream=stream).basis
    eigenvalues, order = _compute_rayleigh_quotients(rows, basis).sort(descending=True)
    return Subspace(basis[:, order], eigenvalues, _compute_kl_bound(gradients[:, None], basis))


def _find_reproducible_directions(
    rows: Tensor, tolerance: float, max_rank: int, stream: RandomStream
) -> Tensor:
    """Return as many leading eigenvectors as exceed `tolerance` on held-out points.

    With fewer random rows than dimensions, sampling noise already gives large eigenvalues.
    """
    leading = compute_leading_subspace(rows, tolerance, max_rank, stream=stream)
    if tolerance == 0:
        return leading.basis
    candidates = compute_leading_subspace(rows[::2], max_rank=leading.rank, stream=stream).basis
    rank = int((_compute_rayleigh_quotients(rows[1::2], candidates) > tolerance).sum())
    return leading.basis[:, : min(rank, int((leading.eigenvalues > tolerance).sum()))]


def _compute_rayleigh_quotients(rows: Tensor, basis: Tensor) -> Tensor:
    return (rows.double() @ basis).square().sum(1).mean(0)


def _compute_kl_bound(rows: Tensor, basis: Tensor) -> float:
    """Return half the trace, outside `basis`, of the mean of rowsᵀ rows."""
    stacked = rows.flatten(0, 1).double()
    return float(stacked.addmm(stacked @ basis, basis.T, alpha=-1).square().sum()) / len(rows) / 2
