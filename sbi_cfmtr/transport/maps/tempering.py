"""The loop that fits a map, while the likelihood's exponent β increases from 0 to 1."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...problem.informed_subspace import MAX_RANK, compute_leading_subspace
from ...sampling.target import Target
from ..backtracking import shrink_until
from ..settings import MAX_TRANSPORT_ELEMENTS, LazySettings, MapSettings, TriangularSettings
from .basis_selection import extend_basis
from .composition import ComposedMap
from .evaluation import MapEvaluation, sample_residual_gradients
from .loss import compute_huber_loss
from .regression import fit_coefficients
from .triangular import TriangularMap

_MAX_TERMS = 1500
#: One iteration may add a third as many terms as the map has, or this many if that is more.
_MIN_TERM_INCREMENT = 8
_POINTS_PER_TERM = 12
_MAX_POINTS = 48_000
#: The Huber loss that one increase of β may add.
_MAX_TEMPERING_LOSS = 0.25
#: While β < 1, a lazy map gains a layer if its loss exceeds this.
_MAX_INTERMEDIATE_LOSS = 0.1
#: A map gains terms or layers while its loss exceeds this fraction of the tolerance.
_LOSS_TOLERANCE_FRACTION = 0.25
#: Fitting stops at this fraction of the tolerance, so that an independent estimate meets it too.
_STOPPING_TOLERANCE_FRACTION = 0.6
#: An iteration has stalled unless its error is below this fraction of the lowest one so far.
_STALL_RATIO = 0.95
_MAX_STALLED_ITERATIONS = 6


class MapIterate(NamedTuple):
    """A map `q`, with its variance diagnostic and the `error` by which iterates are ranked. Both
    are measured on points that it was not fitted to."""

    q: ComposedMap
    variance_diagnostic: float
    error: float


def iterate_map(target: Target, settings: MapSettings) -> Iterator[MapIterate]:
    """Yield the initial map and that of each iteration, until one meets the tolerance or
    `_MAX_STALLED_ITERATIONS` consecutive iterations have stalled."""
    q = _create_initial_map(target, settings)
    loss_tolerance = _LOSS_TOLERANCE_FRACTION * settings.tolerance
    beta = 0.0
    loss = math.inf
    lowest_error = math.inf
    stall_count = 0
    for _ in range(settings.max_iterations + 1):
        term_count = len(q.coefficients)
        required_count = min(
            _POINTS_PER_TERM * term_count, _MAX_POINTS, MAX_TRANSPORT_ELEMENTS // target.dim
        )
        evaluation = MapEvaluation.from_map(target, q, max(settings.num_points, required_count))
        variance = evaluation.variance_diagnostic
        huber_loss = evaluation.huber_loss
        missed_mass = evaluation.missed_mass
        # A few outliers can dominate the variance, and the Huber loss nearly ignores them.
        yield MapIterate(q, variance, math.sqrt(variance * huber_loss) + missed_mass)

        if beta == 1:
            stall_count += 1
            if huber_loss + missed_mass < _STALL_RATIO * lowest_error:
                lowest_error = huber_loss + missed_mass
                stall_count = 0
        is_accurate = variance + missed_mass <= _STOPPING_TOLERANCE_FRACTION * settings.tolerance
        if is_accurate or stall_count >= _MAX_STALLED_ITERATIONS:
            return

        needs_layer = loss > (_MAX_INTERMEDIATE_LOSS if beta < 1 else loss_tolerance)
        can_grow = q.basis.shape[1] <= MAX_RANK and term_count < _MAX_TERMS
        beta = _select_next_beta(beta, evaluation.log_likelihood[: evaluation.draw_count])
        if isinstance(settings, LazySettings) and needs_layer and can_grow:
            q = _append_lazy_layer(target, q, beta, settings)
        data = evaluation.create_regression_data(q, beta, target.stream)
        q, loss = fit_coefficients(q, data, prune=False)
        if settings.order is None and loss > loss_tolerance:
            increment = min(max(_MIN_TERM_INCREMENT, term_count // 3), _MAX_TERMS - term_count)
            q = extend_basis(q, data, max(0, increment), target.stream)
            q, loss = fit_coefficients(q, data, prune=True)


def _create_initial_map(target: Target, settings: MapSettings) -> ComposedMap:
    """Create the identity: one layer in all directions if triangular, and no layer if lazy."""
    q = ComposedMap.create_identity(target.dim)
    if not isinstance(settings, TriangularSettings):
        return q
    parameter_matrix = _compute_parameter_matrix(target)
    layer = TriangularMap.create_identity(target.dim, settings.order, parameter_matrix)
    return q.append_layer(torch.eye(target.dim).double(), layer)


def _compute_parameter_matrix(target: Target) -> Tensor:
    """Compute the lower triangle of dθ/dz at the prior's center, with rows of unit norm."""
    offsets = torch.eye(target.dim).double() / 2
    differences = target.normalizer.to_theta(offsets) - target.normalizer.to_theta(-offsets)
    # An auxiliary coordinate stands for itself, since no parameter depends on it.
    matrix = offsets.where(target.normalizer.is_auxiliary[:, None], differences.T)
    return normalize(matrix.tril(), eps=1e-300)


def _select_next_beta(beta: float, log_likelihood: Tensor) -> float:
    """Increase `beta` by the largest step that adds at most `_MAX_TEMPERING_LOSS`."""
    finite = log_likelihood[log_likelihood.isfinite()]
    step = shrink_until(
        lambda step: compute_huber_loss(step * finite) <= _MAX_TEMPERING_LOSS, 1 - beta
    )
    return min(1.0, beta + step)


def _append_lazy_layer(
    target: Target, q: ComposedMap, beta: float, settings: LazySettings
) -> ComposedMap:
    """Append an identity layer along the leading eigenvectors of E[∇r ∇rᵀ], r = log π - log q."""
    gradients = sample_residual_gradients(target, q, beta)
    subspace = compute_leading_subspace(gradients, max_rank=settings.rank, stream=target.stream)
    layer = TriangularMap.create_identity(subspace.rank, settings.order)
    return q.append_layer(subspace.basis, layer)
