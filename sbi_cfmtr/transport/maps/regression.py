"""Regression of a map's coefficients on the posterior's log density at the map's draws.

The regression of log π - log q on ∂ log q / ∂coefficients is the natural gradient of the
reverse Kullback-Leibler divergence (Salimans and Knowles 2013). Its variance vanishes as q
approaches π, and further steps on the same draws cost no solve.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .composition import POINTS_PER_CHUNK, ComposedMap
from .loss import center_residuals, compute_huber_loss, compute_huber_weights
from .terms import AFFINE_ROLE_COUNT
from .triangular import ComponentTrace

#: The largest divergence, in nats, of a fitted map from the map that the points were drawn from.
_MAX_KL = 2.0
#: The largest fraction of its mass that a fitted map may move to regions without points.
_MAX_MASS_LOSS = 0.1
#: The largest change of the log density, in nats, that the regression requests at one point.
_MAX_LOG_DENSITY_STEP = 10.0
#: Tilts and input-dependent scales can cancel each other at the points, but not elsewhere. Their
#: coefficients have a ridge penalty proportional to the loss, so that an exact fit is not biased.
_RIDGE_WEIGHT = 0.01
_MAX_STEPS = 3
_MAX_TRIALS_PER_STEP = 8
_INITIAL_DAMPING = 1e-4
_MIN_DAMPING = 1e-5
_DAMPING_DECREASE = 10
_DAMPING_INCREASE = 8
#: The regression stops after a step that leaves more than this fraction of the loss.
_STALL_RATIO = 0.9
#: Pruning is rejected if it multiplies the loss by this or more.
_MAX_PRUNING_RATIO = 1.05


@dataclass(frozen=True)
class RegressionData:
    """The n points that a map is fitted to. Log ratios are relative to the standard normal.

    Attributes:
        coordinates: The points in the map's basis, (n, R).
        target_log_ratio: The values to fit, (n,).
        sampling_log_ratio: The values of the map that the points were drawn from, (n,).
        draw_count: The number of leading points that are draws of that map, and not tail points.
    """

    coordinates: Tensor
    target_log_ratio: Tensor
    sampling_log_ratio: Tensor
    draw_count: int

    @classmethod
    def from_residuals(
        cls, coordinates: Tensor, sampling_log_ratio: Tensor, residuals: Tensor, draw_count: int
    ) -> Self:
        """Create the data, with a limited step where π is far from q, or zero."""
        step = center_residuals(residuals).clamp(-_MAX_LOG_DENSITY_STEP, _MAX_LOG_DENSITY_STEP)
        return cls(coordinates, sampling_log_ratio + step, sampling_log_ratio, draw_count)

    def compute_residuals(self, q: ComposedMap) -> Tensor:
        """Compute the target values minus those of `q`, (n,)."""
        return self.target_log_ratio - q.compute_log_ratio(self.coordinates)

    def is_in_trust_region(self, log_ratio: Tensor) -> bool:
        """Return whether a map with this `log_ratio`, (n,), has an estimated divergence from the
        sampling map below `_MAX_KL`, and a mean importance weight above 1 - `_MAX_MASS_LOSS`."""
        log_weights = (log_ratio - self.sampling_log_ratio)[: self.draw_count]
        return bool(log_weights.mean() > -_MAX_KL and log_weights.exp().mean() > 1 - _MAX_MASS_LOSS)


class NormalEquations(NamedTuple):
    """`matrix` u = `right_side`, for a step of `scales` × u. The matrix has a unit diagonal."""

    matrix: Tensor
    right_side: Tensor
    scales: Tensor


def compute_damped_cholesky(matrix: Tensor, damping: float) -> Tensor:
    """Compute the lower Cholesky factor of `matrix` + `damping` I."""
    damped = matrix.clone()
    damped.diagonal().add_(damping)
    return torch.linalg.cholesky_ex(damped).L


def generate_sensitivities(
    q: ComposedMap, coordinates: Tensor
) -> Iterator[tuple[list[ComponentTrace], list[Tensor]]]:
    """Yield, for each chunk of points, the trace of each component and the float32 gradient of
    log q in its `role_values`."""
    for chunk in coordinates.split(POINTS_PER_CHUNK):
        traces: list[ComponentTrace] = []
        with torch.enable_grad():
            total = q.trace_log_ratio(chunk, traces).sum()
            gradients = torch.autograd.grad(total, [trace.role_values for trace in traces])
        yield traces, [gradient.float().nan_to_num(0.0, 0.0, 0.0) for gradient in gradients]


def build_normal_equations(
    q: ComposedMap, coordinates: Tensor, residuals: Tensor
) -> NormalEquations:
    """Linearize the penalized Huber loss of (n,) `residuals` in the coefficients of `q`."""
    roles = [feature_map.roles for layer in q.layers for feature_map in layer.feature_maps.values()]
    deviations = center_residuals(residuals).float()
    term_count = len(q.coefficients)
    # The last two rows and columns are for the residuals and for an intercept.
    gram = deviations.new_zeros(term_count + 2, term_count + 2)
    for (traces, gradients), chunk in zip(
        generate_sensitivities(q, coordinates), deviations.split(POINTS_PER_CHUNK), strict=True
    ):
        regressors = [
            trace.features * gradient[term_roles]
            for trace, gradient, term_roles in zip(traces, gradients, roles, strict=True)
        ]
        rows = torch.cat([*regressors, chunk[None], torch.ones_like(chunk[None])])
        rows.mul_(compute_huber_weights(chunk).sqrt())
        gram.addmm_(rows, rows.T)
    gram = gram.double()
    # Eliminate the intercept, which is the unknown log evidence.
    gram.addr_(gram[-1].clone(), gram[-1] / gram[-1, -1], alpha=-1)
    loss = compute_huber_loss(residuals)
    ridge = 2 * _RIDGE_WEIGHT * loss * len(coordinates) * _compute_penalty_mask(q)
    gram.diagonal()[:term_count] += ridge
    gram[:term_count, term_count] -= ridge * q.coefficients
    scales = gram.diagonal()[:term_count].clamp(min=1e-12).rsqrt()
    matrix = gram[:term_count, :term_count].mul_(scales).mul_(scales[:, None])
    return NormalEquations(matrix, gram[:term_count, term_count] * scales, scales)


def _compute_penalty_mask(q: ComposedMap) -> Tensor:
    """Return 1 for each tilt and each log scale term with inputs, and 0 for the other terms."""
    terms = (term for layer in q.layers for term in layer.terms)
    flags = [term.role + bool(term.inputs) >= AFFINE_ROLE_COUNT for term in terms]
    return torch.tensor(flags).double()


def fit_coefficients(
    q: ComposedMap, data: RegressionData, *, prune: bool
) -> tuple[ComposedMap, float]:
    """Take up to `_MAX_STEPS` Levenberg-Marquardt steps, and if `prune` remove negligible terms.

    Returns:
        The new map and its Huber loss on `data`.
    """
    residuals = data.compute_residuals(q)
    loss = compute_huber_loss(residuals)
    damping = _INITIAL_DAMPING
    penalty_mask = _compute_penalty_mask(q)
    for _ in range(_MAX_STEPS):
        equations = build_normal_equations(q, data.coordinates, residuals)
        previous_loss = loss
        for _ in range(_MAX_TRIALS_PER_STEP):
            cholesky = compute_damped_cholesky(equations.matrix, damping)
            step = torch.cholesky_solve(equations.right_side[:, None], cholesky)[:, 0]
            trial = q.shift_coefficients(step * equations.scales)
            log_ratio = trial.compute_log_ratio(data.coordinates)
            trial_residuals = data.target_log_ratio - log_ratio
            trial_loss = compute_huber_loss(trial_residuals)
            square_changes = trial.coefficients**2 - q.coefficients**2
            penalty = _RIDGE_WEIGHT * float(penalty_mask @ square_changes)
            if data.is_in_trust_region(log_ratio) and trial_loss < loss * (1 - penalty):
                q = trial
                residuals = trial_residuals
                loss = trial_loss
                damping = max(damping / _DAMPING_DECREASE, _MIN_DAMPING)
                break
            damping *= _DAMPING_INCREASE
        if loss > _STALL_RATIO * previous_loss:
            break
    if prune:
        pruned = _prune_terms(q, equations.scales, loss)
        pruned_loss = compute_huber_loss(data.compute_residuals(pruned))
        if pruned_loss < _MAX_PRUNING_RATIO * loss:
            return pruned, pruned_loss
    return q, loss


def _prune_terms(q: ComposedMap, scales: Tensor, loss: float) -> ComposedMap:
    """Remove each term whose removal alone would change the loss by less than sampling noise."""
    is_negligible = (q.coefficients / scales).square() < 2 * loss
    flags_by_layer = is_negligible.split([len(layer.terms) for layer in q.layers])
    layers = []
    for layer, flags in zip(q.layers, flags_by_layer, strict=True):
        pairs = zip(layer.terms, flags.tolist(), strict=True)
        terms = [term for term, is_flagged in pairs if not is_flagged or term.is_affine_constant]
        layers.append(layer.replace_terms(terms))
    return q.replace_layers(layers)
