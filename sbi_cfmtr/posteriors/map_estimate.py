"""The maximum a posteriori estimate of a flow, by a quasi-Newton search from several points."""

import math

import torch
from torch import Tensor

from ..flow.density import Flow
from ..numerics.bounded_optimization import maximize_in_box
from ..numerics.precision import disable_autocast, disable_inference_mode
from .density import compute_flow_log_prob
from .flow_sampling import FlowSampler, create_round_streams

#: The search is limited to these quantiles of each marginal.
_BOUND_QUANTILES = (0.02, 0.98)
#: The smallest number of draws from which those quantiles are estimated.
_MIN_DRAW_COUNT = 2000


def find_map_estimate(
    flow: Flow,
    init_method: str | Tensor,
    *,
    candidate_count: int,
    start_count: int,
    step_count: int,
    learning_rate: float,
) -> Tensor:
    """Find the θ of highest density for the one set of `flow`, (1, D).

    Args:
        flow: The distribution of z.
        init_method: The candidate starting points in θ, or "posterior" to draw them.
        candidate_count: The number of candidates for "posterior".
        start_count: The number of candidates, of highest density, that are optimized.
        step_count: The largest number of steps.
        learning_rate: The largest root-mean-square size of the first step, in whitened coordinates.

    Raises:
        ValueError: If `init_method` is another string.
    """
    normalizer = flow.estimator.normalizer
    draw_count = max(candidate_count, _MIN_DRAW_COUNT)
    theta = FlowSampler(flow).sample_theta(draw_count, create_round_streams(0))
    draws = normalizer.to_normal(theta[:, 0])
    if isinstance(init_method, Tensor):
        candidates = normalizer.to_normal(init_method.reshape(-1, draws.shape[1]).to(draws))
    elif init_method == "posterior":
        candidates = draws[:candidate_count]
    else:
        raise ValueError(f'init_method must be "posterior" or a tensor; got {init_method!r}.')
    bounds = _compute_bounds(draws)
    candidates = candidates.clamp(*bounds)[None]
    log_prob = compute_flow_log_prob(flow, normalizer.to_theta(candidates))[0]
    starts = candidates[0, log_prob.argsort(descending=True)[:start_count]]
    z = _maximize_log_prob(flow, starts, draws, step_count, learning_rate)
    return normalizer.to_theta(z.to(theta))


def _compute_bounds(draws: Tensor) -> Tensor:
    return draws.quantile(draws.new_tensor(_BOUND_QUANTILES), dim=0)


@disable_autocast()
@disable_inference_mode()
@torch.no_grad()
def _maximize_log_prob(
    flow: Flow, starts: Tensor, draws: Tensor, step_count: int, learning_rate: float
) -> Tensor:
    """Maximize the density of θ from (M, D) `starts` in z, within the bounds of the `draws`.

    Returns:
        The best z, (1, D). Outside a subspace, it is the prior's median.
    """
    estimator = flow.estimator
    normalizer = estimator.normalizer
    z_bounds = _compute_bounds(draws).float()

    def lift_coordinates(coordinates: Tensor) -> Tensor:
        medians = z_bounds.new_zeros(len(coordinates), draws.shape[1])
        return estimator.projection.lift(coordinates.float(), medians).clamp(*z_bounds)

    @torch.enable_grad()
    def evaluate(coordinates: Tensor) -> tuple[Tensor, Tensor]:
        coordinates = coordinates.detach().requires_grad_()
        z = lift_coordinates(coordinates)
        log_prob = flow.log_prob(z[None])[0] - normalizer.compute_log_jacobian(z)
        (gradient,) = torch.autograd.grad(log_prob.sum(), coordinates)
        if normalizer.has_zero_density_region:
            is_in_support = normalizer.is_in_support(normalizer.to_theta(z.detach().double()))
            log_prob = log_prob.where(is_in_support, -torch.inf)
        return log_prob.detach().double(), gradient

    bounds = _compute_bounds(estimator.to_flow_coordinates(draws)).double()
    coordinates = estimator.to_flow_coordinates(starts).double().clamp(*bounds)
    gaussian = flow.single_set_field.gaussian
    jacobians = gaussian.warp.compute_slope(coordinates)[0, :, :, None] * gaussian.precision_root
    best = maximize_in_box(
        evaluate,
        coordinates,
        bounds,
        jacobians @ jacobians.mT,
        initial_radius=learning_rate * math.sqrt(estimator.flow_dim),
        max_iterations=step_count,
    )
    return lift_coordinates(best[None])
