"""The correction of a trained surrogate at one design, by a regression on its true residuals."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..numerics.random import RandomStream
from ..numerics.statistics import compute_log_mean
from ..problem.inverse_problem import InverseProblem
from ..surrogates.local_surrogate import LocalSurrogate, SolvedPoints, fit_local_surrogate
from .surrogate_rounds import compute_log_likelihood

#: The corrected density keeps at least this fraction of the uncorrected one, so that the
#: regression cannot remove a mode in which it had few points.
_MIN_DENSITY_RATIO = 0.1
#: The correction exceeds the largest observed one by at most this many nats.
_MAX_EXTRAPOLATION = 2.0


@dataclass(frozen=True)
class CorrectedLikelihood:
    """The log likelihood under a surrogate plus its estimated residual: (B, D) -> (B,).

    Attributes:
        substitute: The task with the surrogate as its model.
        rows: The observed set, (N, F).
        reference: A typical prediction, (N, V), which gives the residuals their noise scale.
        regression: The map from θ to `reference` plus the residual.
        change_range: The limits of the change of the log likelihood.
    """

    substitute: InverseProblem
    rows: Tensor
    reference: Tensor
    regression: LocalSurrogate
    change_range: tuple[float, float]

    def __call__(self, theta: Tensor) -> Tensor:
        task = self.substitute
        design, measured = task.schema.split_rows(self.rows)
        predictions = task.forward(theta, design)
        corrected = task.observation_model.domain.add_difference(
            predictions, self.regression(theta), self.reference
        )
        corrected = task.screen_predictions(corrected, theta, design)
        before = compute_log_likelihood(task, measured, predictions, theta, design)
        after = compute_log_likelihood(task, measured, corrected, theta, design)
        return before + (after - before).nan_to_num(0.0).clamp(*self.change_range)


def fit_correction(
    substitute: InverseProblem,
    rows: Tensor,
    expected: SolvedPoints,
    predicted: SolvedPoints,
    stream: RandomStream,
) -> tuple[CorrectedLikelihood, Tensor]:
    """Regress the surrogate's residuals at its posterior draws.

    Args:
        substitute: The task with the surrogate as its model.
        rows: The observed set, (N, F).
        expected: The true solves at the draws, whose likelihoods must be finite.
        predicted: The surrogate's values at the same draws.
        stream: The source of random numbers.

    Returns:
        The corrected likelihood, and its leave-one-out error at each draw, in noise sds.
    """
    reference = predicted.predictions[expected.log_likelihood.argmax()]
    domain = substitute.observation_model.domain
    outputs = domain.add_difference(reference, expected.predictions, predicted.predictions)
    design, measured = substitute.schema.split_rows(rows)
    regression = fit_local_surrogate(
        substitute, measured, expected._replace(predictions=outputs), design, stream
    )
    changes = expected.log_likelihood - predicted.log_likelihood
    min_change = float(compute_log_mean(changes)) + math.log(_MIN_DENSITY_RATIO)
    change_range = (min_change, float(changes.max()) + _MAX_EXTRAPOLATION)
    likelihood = CorrectedLikelihood(substitute, rows, reference, regression, change_range)
    return likelihood, regression.compute_held_out_errors(outputs)
