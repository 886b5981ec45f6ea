"""Kernel regression of a noise-free function, with leave-one-out errors in closed form."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_TUNING_POINTS = 400
_TUNING_STEP_COUNT = 30
_TUNING_LEARNING_RATE = 0.25
_INITIAL_LOG_NUGGET = math.log(1e-6)
#: Keeps the Cholesky factorization stable in float64, for a kernel of variance 1.
_MIN_NUGGET = 1e-11
_MAX_OUTPUT_RANK = 128
_ELEMENTS_PER_CHUNK = 1 << 18


class KernelParameters(NamedTuple):
    """The hyperparameters of an inverse multiquadric kernel.

    Attributes:
        log_scales: The log of the inverse length scale of each input, (P,).
        log_nugget: The log noise variance of a point whose tolerance is the smallest, ().
    """

    log_scales: Tensor
    log_nugget: Tensor


@dataclass(frozen=True)
class KernelRegression:
    """A fitted map from (B, P) inputs to (B, Q) outputs, in float64.

    Attributes:
        parameters: The hyperparameters.
        origin: The mean of the training inputs, (P,).
        centers: The centered and scaled training inputs, (n, P).
        coefficients: The weight of each center for each principal component, (n, R).
        components: The principal components of the outputs, (R, Q).
        mean: The weighted mean of the training outputs, (Q,).
        held_out_outputs: The prediction at each training input from all other points, (n, Q).
    """

    parameters: KernelParameters
    origin: Tensor
    centers: Tensor
    coefficients: Tensor
    components: Tensor
    mean: Tensor
    held_out_outputs: Tensor

    def predict_outputs(self, inputs: Tensor) -> Tensor:
        """Evaluate the regression: (B, P) -> (B, Q)."""
        scaled = (inputs - self.origin) * self.parameters.log_scales.exp()
        chunks = scaled.split(max(1, _ELEMENTS_PER_CHUNK // len(self.centers)))
        scores = [_compute_kernel(chunk, self.centers) @ self.coefficients for chunk in chunks]
        return torch.cat(scores) @ self.components + self.mean


def fit_kernel_regression(
    inputs: Tensor, outputs: Tensor, tolerances: Tensor, initial: KernelParameters | None = None
) -> KernelRegression:
    """Fit float64 `outputs`, (n, Q), as a function of `inputs`, (n, P), of order one.

    The hyperparameters minimize the leave-one-out errors relative to `tolerances`, at the
    `_MAX_TUNING_POINTS` points whose tolerances are the smallest.

    Args:
        inputs: The training inputs.
        outputs: The training outputs, in units in which their errors are comparable.
        tolerances: The positive size of an acceptable error at each point, (n,). A point with a
            large tolerance is smoothed instead of interpolated.
        initial: The hyperparameters from which to start, such as those of an earlier fit.
    """
    tolerances = tolerances / tolerances.min()
    weights = tolerances**-2 / (tolerances**-2).sum()
    mean = weights @ outputs
    components = _compute_components((outputs - mean) / tolerances[:, None])
    scores = (outputs - mean) @ components.T
    origin = inputs.mean(0)
    inputs = inputs - origin
    if initial is None:
        log_scales = inputs.new_full(inputs.shape[1:], -math.log(2 * math.sqrt(inputs.shape[1])))
        initial = KernelParameters(log_scales, inputs.new_tensor(_INITIAL_LOG_NUGGET))
    indices = tolerances.argsort(stable=True)[:_MAX_TUNING_POINTS]
    parameters = _tune_parameters(inputs[indices], scores[indices], tolerances[indices], initial)
    coefficients, residuals = _solve_regression(inputs, scores, tolerances, parameters)
    centers = inputs * parameters.log_scales.exp()
    held_out_outputs = (scores - residuals) @ components + mean
    return KernelRegression(
        parameters, origin, centers, coefficients, components, mean, held_out_outputs
    )


def _compute_components(deviations: Tensor) -> Tensor:
    """Return the leading right singular vectors of (n, Q) `deviations`, (R, Q)."""
    if deviations.shape[1] <= _MAX_OUTPUT_RANK:
        return torch.eye(deviations.shape[1], dtype=deviations.dtype)
    return torch.linalg.svd(deviations, full_matrices=False).Vh[:_MAX_OUTPUT_RANK]


def _compute_kernel(first: Tensor, second: Tensor) -> Tensor:
    """Return (1 + squared distance)^(-1/2) for each pair of rows."""
    offsets = (1 + first.square().sum(1, keepdim=True)) + second.square().sum(1)
    return offsets.addmm_(first, second.T, alpha=-2).clamp_(min=1).rsqrt_()


def _solve_regression(
    inputs: Tensor, outputs: Tensor, tolerances: Tensor, parameters: KernelParameters
) -> tuple[Tensor, Tensor]:
    """Return the coefficients and the leave-one-out residuals, (n, Q) each."""
    centers = inputs * parameters.log_scales.exp()
    nuggets = parameters.log_nugget.exp() * tolerances**2 + _MIN_NUGGET
    root = torch.linalg.cholesky(_compute_kernel(centers, centers) + nuggets.diag())
    inverse = torch.cholesky_inverse(root)
    coefficients = torch.cholesky_solve(outputs, root)
    return coefficients, coefficients / inverse.diagonal()[:, None]


@torch.enable_grad()
def _tune_parameters(
    inputs: Tensor, outputs: Tensor, tolerances: Tensor, initial: KernelParameters
) -> KernelParameters:
    parameters = KernelParameters(*(value.clone().requires_grad_() for value in initial))
    optimizer = torch.optim.Adam(parameters, betas=(0.7, 0.9))
    for step in range(_TUNING_STEP_COUNT):
        optimizer.param_groups[0]["lr"] = _TUNING_LEARNING_RATE * (1 - step / _TUNING_STEP_COUNT)
        residuals = _solve_regression(inputs, outputs, tolerances, parameters)[1]
        optimizer.zero_grad()
        (residuals.norm(dim=1) / tolerances).mean().add(1e-300).log().backward()
        optimizer.step()
    return KernelParameters(*(value.detach() for value in parameters))
