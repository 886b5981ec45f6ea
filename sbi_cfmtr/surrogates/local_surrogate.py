"""A learned forward model at the design of one observed set."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..observation.domain import PredictionDomain
from ..priors import Normalizer
from ..problem.inverse_problem import InverseProblem
from .kernel_regression import KernelRegression, fit_kernel_regression

#: A surrogate's error above this fraction of a point's misfit could conceal a fit to the data.
ERROR_PER_MISFIT = 1 / 3
#: Beyond this many spreads from the prior's median, θ enters the regression logarithmically.
_LINEAR_RANGE = 8.0
_MIN_SCALE = 1e-30


class SolvedPoints(NamedTuple):
    """Points at which the true model was evaluated.

    Attributes:
        z: The points, (n, D).
        predictions: The model's float64 output, (n, N, V), with NaN where it failed.
        log_likelihood: The log likelihood, (n,).
    """

    z: Tensor
    predictions: Tensor
    log_likelihood: Tensor

    def select(self, indices: Tensor | slice) -> "SolvedPoints":
        """Return the points at `indices`, or where a mask is true."""
        return SolvedPoints(*(values[indices] for values in self))

    def concatenate(self, other: "SolvedPoints") -> "SolvedPoints":
        """Return these points followed by `other`."""
        return SolvedPoints(*map(torch.cat, zip(self, other, strict=True)))


@dataclass(frozen=True)
class _InputFeatures:
    """The regression's inputs: z and θ, since a model may be nearly linear in either."""

    normalizer: Normalizer

    def __call__(self, theta: Tensor) -> Tensor:
        z = self.normalizer.to_normal(theta)
        levels = torch.tensor([[-1.0], [0.0], [1.0]]).to(z).expand(-1, z.shape[1])
        low, median, high = self.normalizer.to_theta(levels)
        # A component of a simplex may be equal at both ends of the diagonal of z.
        width = (high - low).abs().maximum((median - low).abs()).copysign(high - low)
        standardized = 2 * (theta - median) / width
        features = torch.stack([z, _LINEAR_RANGE * (standardized / _LINEAR_RANGE).asinh()], 1)
        return self.normalizer.select_free_coordinates(features).flatten(1)


@dataclass(frozen=True)
class _OutputTransform:
    """The regression's outputs: the measured cells in units of their noise.

    Bounded predictions enter through the link of their `domain`.
    """

    is_measured: Tensor
    domain: PredictionDomain
    scales: Tensor

    def encode_predictions(self, predictions: Tensor) -> Tensor:
        return self.scales * self.domain.apply_link(predictions)[:, self.is_measured]

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        linked = outputs.new_zeros(len(outputs), *self.is_measured.shape)
        linked[:, self.is_measured] = outputs / self.scales
        return self.domain.invert_link(linked).where(self.is_measured, 1)


@dataclass(frozen=True)
class LocalSurrogate:
    """A regression of the model's predictions, which is most accurate where they fit the data."""

    features: _InputFeatures
    transform: _OutputTransform
    regression: KernelRegression

    def __call__(self, theta: Tensor) -> Tensor:
        """Predict the model's output: (B, D) -> (B, N, V). Cells that are not measured are 1."""
        outputs = self.regression.predict_outputs(self.features(theta.double()))
        return self.transform.decode_outputs(outputs)

    def compute_held_out_errors(self, predictions: Tensor) -> Tensor:
        """Return the leave-one-out error, (n,), for the (n, N, V) training `predictions`.

        It is the Euclidean norm over all measured cells, in standard deviations of the noise.
        """
        expected = self.transform.encode_predictions(predictions)
        return (self.regression.held_out_outputs - expected).norm(dim=1)


def compute_misfit(log_likelihood: Tensor, max_log_likelihood: Tensor) -> Tensor:
    """Express a loss of log likelihood as a distance from the best fit, in noise sds."""
    return (2 * (max_log_likelihood - log_likelihood)).relu().sqrt()


def fit_local_surrogate(
    task: InverseProblem,
    measured: Tensor,
    points: SolvedPoints,
    design: Tensor,
    stream: RandomStream,
    previous: LocalSurrogate | None = None,
) -> LocalSurrogate:
    """Fit `points`, which must have finite likelihoods for the (N, V) `measured` at `design`.

    The tolerated error at a point is proportional to its misfit, so one regression covers both
    the prior and a much narrower posterior. The hyperparameters start from those of `previous`.
    """
    theta = task.normalizer.to_theta(points.z)
    best_index = points.log_likelihood.argmax()[None]
    # A cell that is far beyond its limit at the best point may be near it at others.
    model = task.observation_model.uncensored
    is_measured = ~measured.isnan()
    best_prediction = points.predictions[best_index].where(is_measured, 1)
    with stream.as_global():
        scales = model.compute_sqrt_information(best_prediction, theta[best_index], design)
    scales = scales * model.domain.compute_inverse_link_slope(best_prediction)
    scales = scales[0].nan_to_num(0.0, 0.0).where(is_measured, torch.nan)
    for columns, _ in model.split_columns():  # Each has its own unit.
        scales[:, columns] = scales[:, columns].maximum(1e-3 * scales[:, columns].nanmedian())
    scales = scales[is_measured].clamp(min=_MIN_SCALE)
    transform = _OutputTransform(is_measured, model.domain, scales)
    features = _InputFeatures(task.normalizer)
    misfit = compute_misfit(points.log_likelihood, points.log_likelihood.max())
    # The best points all count equally, whether or not they have reached the posterior.
    min_tolerance = misfit.kthvalue(min(len(misfit), 30)).values.clamp(
        min=theta.shape[1] ** 0.5 + 2
    )
    regression = fit_kernel_regression(
        features(theta),
        transform.encode_predictions(points.predictions),
        misfit.maximum(min_tolerance),
        None if previous is None else previous.regression.parameters,
    )
    return LocalSurrogate(features, transform, regression)
