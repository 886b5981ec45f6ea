"""A task's derivatives in z, from vector-Jacobian products: autograd's, or an adjoint solver's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.precision import disable_inference_mode
from ..numerics.random import RandomStream
from ..numerics.resolution import is_float32_exact
from ..observation.censoring import compute_relative_curvature
from .inverse_problem import InverseProblem

#: The maximum number of simulated data sets that estimate the noise's information about θ.
_MAX_NOISE_SCORE_COUNT = 8
_FINITE_DIFFERENCE_STEP = 0.005
#: The largest median relative difference between the gradient and its finite differences.
_MAX_GRADIENT_ERROR = 0.2
#: The relative error that is attributed to a model that computes in each dtype.
_FLOAT32_TOLERANCE = 1e-5
_FLOAT64_TOLERANCE = 1e-9
_GRADIENT_HINT = (
    "This needs a `forward` that torch can differentiate: write it in torch, or wrap your "
    "solver and its adjoint in a `torch.autograd.Function`."
)


class Derivatives(NamedTuple):
    """The log likelihood and its derivatives in z.

    Attributes:
        log_likelihood: The values, (B,), with -inf where the model fails.
        gradient: The gradients, (B, D), with 0 where the model fails.
        rows: Jacobian rows, (B, K, D), whose product rowsᵀ rows estimates the Gauss-Newton
            Hessian JᵀΓ⁻¹J.
    """

    log_likelihood: Tensor
    gradient: Tensor
    rows: Tensor


@disable_inference_mode()
@torch.enable_grad()
def compute_derivatives(
    task: InverseProblem,
    z: Tensor,
    design: Tensor,
    measured: Tensor | None,
    probe_count: int,
    stream: RandomStream,
) -> Derivatives:
    """Compute the log likelihood, its gradient and Jacobian rows. A row costs one backward pass.

    Args:
        task: A task with a differentiable `forward`.
        z: The points, (B, D).
        design: The design, (N, E) or (B, N, E).
        measured: The measurements, (N, V). None simulates them at each point.
        probe_count: The number of rows, each of which sums all cells with random signs. With up
            to twice as many cells, each cell gets a row, and the Hessian is exact.
        stream: The source of random numbers.

    Raises:
        ValueError: If `forward` is not differentiable.
    """
    model = task.observation_model
    z = z.detach().clone().requires_grad_()
    theta = _to_theta(task, z)
    prediction = _compute_prediction(task, theta, design, stream)
    if measured is None:
        with stream.as_global():
            measured = model.sample(prediction.detach(), theta.detach(), design)

    def compute_vjp(output: Tensor, cotangent: Tensor) -> Tensor:
        return torch.autograd.grad(output, z, cotangent, retain_graph=True)[0]

    log_prob = model.compute_cell_log_prob(prediction, theta, design, measured)
    gradient = compute_vjp(log_prob, torch.ones_like(log_prob))
    log_likelihood = log_prob.detach().double().sum((1, 2))
    rows = []
    if probe_count:
        fixed_prediction = prediction.detach()
        with stream.as_global():
            scale = model.uncensored.compute_sqrt_information(
                fixed_prediction, theta.detach(), design
            )
        scale = scale * ~measured.isnan()
        if task.schema.limits:
            scale = scale * _compute_censoring_factors(task, design, measured, log_prob.detach())
        probes = _sample_probes(fixed_prediction, probe_count, stream)
        rows = [compute_vjp(prediction, scale * probe) for probe in probes]
        # If the noise depends on θ directly, scores of simulated data estimate that information.
        score_count = min(probe_count, _MAX_NOISE_SCORE_COUNT)
        for _ in range(score_count):
            with stream.as_global():
                replicate = model.sample(fixed_prediction, theta.detach(), design)
            replicate = replicate + 0 * measured  # This copies the missing values.
            log_prob = model.compute_cell_log_prob(fixed_prediction, theta, design, replicate)
            if not log_prob.requires_grad:
                break
            rows.append(compute_vjp(log_prob, torch.full_like(log_prob, score_count**-0.5)))
    stacked = torch.stack([gradient, *rows], 1)
    is_valid = (
        log_likelihood.isfinite()
        & stacked.isfinite().flatten(1).all(1)
        & prediction.isfinite().flatten(1).all(1)
    )
    stacked[~is_valid] = 0
    log_likelihood = log_likelihood.where(is_valid, -torch.inf)
    return Derivatives(log_likelihood, stacked[:, 0], stacked[:, 1:].float())


@disable_inference_mode()
def check_gradient(task: InverseProblem, z: Tensor, design: Tensor, stream: RandomStream) -> None:
    """Compare the gradient of `forward` with finite differences, at (B, D) points `z`.

    Raises:
        ValueError: If there is no gradient, or if it omits a dependence, as after a `detach`.
    """
    theta = _to_theta(task, z).requires_grad_()
    with torch.enable_grad():
        prediction = _compute_prediction(task, theta, design, stream)
        cotangent = _sample_normal_like(prediction, stream)
        (gradient,) = torch.autograd.grad(prediction, theta, cotangent)
    is_float32 = is_float32_exact(prediction).all()
    tolerance = _FLOAT32_TOLERANCE if is_float32 else _FLOAT64_TOLERANCE
    rounding_error = tolerance * prediction.detach().norm(dim=(1, 2))
    step = _FINITE_DIFFERENCE_STEP * _sample_normal_like(z, stream)
    endpoints = _to_theta(task, torch.stack([z + step, z - step]))
    # A second step moves only the parameters with zero gradient, whose effect the others can mask.
    endpoints = torch.stack([endpoints, endpoints.where(gradient == 0, theta.detach())], 1)
    with torch.no_grad(), stream.as_global():
        values = task.forward(endpoints.flatten(0, 2), design).unflatten(0, endpoints.shape[:3])
    actual = ((values[0] - values[1]) * cotangent).sum((2, 3)) / 2
    expected = (gradient * (endpoints[0] - endpoints[1])).sum(2) / 2
    errors = (expected - actual).abs() / (actual.abs() + rounding_error)
    if (errors.nanmedian(1).values > _MAX_GRADIENT_ERROR).any():
        raise ValueError(
            "The gradient of `forward` does not match its finite differences: part of it may be "
            f"detached, rounded or computed in NumPy. {_GRADIENT_HINT}"
        )


def _compute_censoring_factors(
    task: InverseProblem, design: Tensor, measured: Tensor, log_prob: Tensor
) -> Tensor:
    """Return the factor by which censoring scales the Jacobian row of each cell, (B, N, V).

    It follows the observed information. The expected information would be 0 for a measured value
    whose prediction is far beyond the limit, although its gradient is large.
    """
    parts = (part.to(measured).expand(len(log_prob), -1, -1) for part in (design, measured))
    is_censored = task.schema.flag_censored_cells(torch.cat(list(parts), -1)) != 0
    return compute_relative_curvature(log_prob).sqrt().where(is_censored, 1)


def _to_theta(task: InverseProblem, z: Tensor) -> Tensor:
    return task.normalizer.to_theta(z.to(torch.promote_types(z.dtype, task.dtype))).to(task.dtype)


def _compute_prediction(
    task: InverseProblem, theta: Tensor, design: Tensor, stream: RandomStream
) -> Tensor:
    """Return `task.forward(theta, design)`, or raise a `ValueError` if it has no gradient."""
    try:
        with stream.as_global():
            prediction = task.forward(theta, design)
    except RuntimeError as error:
        if "requires grad" not in str(error):  # torch's message for a conversion to NumPy.
            raise
        raise ValueError(_GRADIENT_HINT) from error
    if not prediction.requires_grad:
        raise ValueError(_GRADIENT_HINT)
    return prediction


def _sample_probes(prediction: Tensor, probe_count: int, stream: RandomStream) -> list[Tensor]:
    """Sample weights for (B, N, V) cells, whose outer products sum to the identity on average."""
    cell_shape = prediction.shape[1:]
    if cell_shape.numel() <= 2 * probe_count:
        return list(torch.eye(cell_shape.numel()).to(prediction).view(-1, *cell_shape))
    norm = math.sqrt(probe_count)
    return [_sample_normal_like(prediction, stream).sign() / norm for _ in range(probe_count)]


def _sample_normal_like(tensor: Tensor, stream: RandomStream) -> Tensor:
    return torch.randn_like(tensor, generator=stream.get_generator(tensor.device))
