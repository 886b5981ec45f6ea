"""Detection of measurements whose likelihood is 0 for all parameters."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from ..data.schema import Schema
from ..data.sets import Sets
from ..numerics.random import seed_globals
from ..observation.base import ObservationModel
from ..observation.density import is_discrete
from ..observation.inspection import list_design_references

#: Prior draws are solved in batches of these sizes, until one gives a nonzero prediction.
_PRIOR_BATCH_SIZES = (4, 28, 480)
_REMEDY = "Correct or remove the measurement, or change the noise model."


@dataclass(frozen=True)
class MeasurementValidator:
    """The checks of an observed set against the support of the likelihood.

    Attributes:
        schema: The names of the columns.
        observation_model: The distribution of the measurements.
        sample_prior: Maps a count B to prior draws, (B, D).
        forward: Maps θ, (B, D), and a design, (N, E), to predictions, (B, N, V).
    """

    schema: Schema
    observation_model: ObservationModel
    sample_prior: Callable[[int], Tensor]
    forward: Callable[[Tensor, Tensor], Tensor]

    def validate(self, observed: Sets, prediction: Tensor, theta: Tensor, log_prob: Tensor) -> None:
        """Raise a `ValueError` that names the first impossible measurement, if there is one.

        Args:
            observed: One set.
            prediction: The (B, N, V) predictions at its design.
            theta: The (B, D) parameters.
            log_prob: The (B, N, V) log likelihood of each measurement.
        """
        measured = self.schema.split_rows(observed.rows)[1]
        domain = self.observation_model.domain
        # An impossible measurement has a `log_prob` of -inf at the first θ. The exception is a
        # measurement of 0, whose `log_prob` is finite if the prediction is also 0.
        has_zero = any(domain.is_non_negative) and not measured.all()
        if len(theta) and (has_zero or log_prob[0].amin() == -torch.inf):
            check_measurement_support(self.schema, self.observation_model, observed)
            self._check_discrete_support(observed, prediction[:1], theta[:1])
            for bound in (0, 1) if any(domain.is_probability) else (0,):
                is_candidate = _flag_constant_predictions(prediction, log_prob, bound)
                self._check_constant_predictions(observed, is_candidate, bound)

    def _check_discrete_support(self, observed: Sets, prediction: Tensor, theta: Tensor) -> None:
        """Check the support of counts that the distributions declare, for a user's functions."""
        design, _ = self.schema.split_rows(observed.rows)
        values = _find_uncensored_values(self.schema, observed.rows)
        prediction = prediction.detach().nan_to_num(1.0).double()
        for columns, model in self.observation_model.uncensored.split_columns():
            distribution = model(prediction[..., columns], theta.double(), design)
            if is_discrete(distribution):
                is_impossible = values.frac().abs() > 0
                is_impossible |= (values < 0) & (
                    distribution.support is constraints.nonnegative_integer
                )
                reason = f"{type(distribution).__name__} cannot give this value. {_REMEDY}"
                _raise_for_columns(
                    self.schema, observed, columns, is_impossible[:, columns], reason
                )

    @torch.no_grad()
    def _check_constant_predictions(self, observed: Sets, is_candidate: Tensor, bound: int) -> None:
        """Raise for the (N, V) candidates that `_flag_constant_predictions` flags at all draws."""
        design, measured = self.schema.split_rows(observed.rows)
        with seed_globals(0):
            for batch_size in _PRIOR_BATCH_SIZES:
                if not is_candidate.any():
                    return
                theta = self.sample_prior(batch_size).to(measured.device)
                try:
                    prediction = self.forward(theta, design)
                except Exception:  # The model fails at other draws, so the check is inconclusive.
                    return
                log_prob = self.observation_model.compute_cell_log_prob(
                    prediction, theta, design, measured
                )
                is_candidate = is_candidate & _flag_constant_predictions(
                    prediction, log_prob, bound
                )
        reason = (
            f"the model predicts {bound} here for all parameters, and the noise around {bound} "
            "cannot produce this value. Remove the row, add a baseline to the prediction, or use "
            "additive noise."
        )
        _raise_for_columns(self.schema, observed, slice(None), is_candidate, reason)


def check_measurement_support(schema: Schema, model: ObservationModel, sets: Sets) -> None:
    """Raise a `ValueError` for the first cell of `sets` that `model` rejects for all predictions.

    That is a design value such as a negative error bar, or a measurement outside the support.
    """
    design, _ = schema.split_rows(sets.rows)
    for reference in list_design_references(model):
        is_invalid = torch.zeros_like(design, dtype=torch.bool)
        is_invalid[:, reference.index] = reference.requirement.flag_violations(
            design[:, reference.index]
        )
        schema.raise_for_cells(sets, is_invalid, f"the {reference.describe_requirement()}.")
    values = _find_uncensored_values(schema, sets.rows)
    for columns, part in model.uncensored.split_columns():
        is_impossible = part.flag_impossible_measurements(values[:, columns], design)
        reason = f"{part.name} cannot give this value, only {part.support_description}. {_REMEDY}"
        _raise_for_columns(schema, sets, columns, is_impossible, reason)


def _find_uncensored_values(schema: Schema, rows: Tensor) -> Tensor:
    """Return (N, V) values that the uncensored noise must support, or NaN if there are none.

    A limit need not be an integer, and every built-in model can fall below a positive limit.
    """
    measured = schema.split_rows(rows)[1]
    if not schema.limits:
        return measured
    sides = schema.flag_censored_cells(rows)
    values = measured.where(sides <= 0, measured.ceil())
    return values.masked_fill((sides < 0) & (measured > 0), torch.nan)


def _raise_for_columns(
    schema: Schema, sets: Sets, columns: slice, flags: Tensor, reason: str
) -> None:
    """Raise for the first of `flags`, which belong to the measured `columns` of `sets`."""
    if flags.any():
        cell_flags = torch.zeros_like(sets.rows, dtype=torch.bool)
        schema.split_rows(cell_flags)[1][:, columns] = flags
        schema.raise_for_cells(sets, cell_flags, reason)


def _flag_constant_predictions(prediction: Tensor, log_prob: Tensor, bound: int) -> Tensor:
    """Flag the (N, V) cells whose prediction is `bound` and whose likelihood is 0 for all B draws.

    Both tensors are (B, N, V). Failed predictions are ignored, unless all have failed.
    """
    is_constant = (prediction == bound).any(0) & (prediction.nan_to_num(bound) == bound).all(0)
    return is_constant & (log_prob == -torch.inf).all(0)
