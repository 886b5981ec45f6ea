"""Selection of the dtype in which a task's model runs, by solving it in both."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..numerics.random import RandomStream, derive_seed
from ..numerics.resolution import (
    FLOAT64_THRESHOLD,
    REJECTION_THRESHOLD,
    compute_prior_spacing,
    compute_relative_spacing,
    compute_spacing,
    is_float32_exact,
)
from ..observation.base import ObservationModel
from ..priors import Normalizer
from .design_sampler import DesignSampler
from .model_output import OutputShapeError

#: Calls the model at θ and a design, and returns its output or the message of its exception.
type SolveFunction = Callable[[Tensor, Tensor], Tensor | str]

_SEED = derive_seed(*b"dtype")
_MAX_PROBE_COUNT = 24
_MAX_PROBE_ROW_COUNT = 32
#: An exception counts as caused by the dtype only if it recurs this often.
_RETRY_COUNT = 8
#: Errors of a prediction, in standard deviations of the noise: the largest that float32 may
#: cause, and the largest that is tolerated if the model cannot compute in float64.
_MAX_FLOAT32_ERROR = 0.02
_MAX_TOLERATED_ERROR = 0.05
#: The number of probes that must agree to select the dtype, and to report the task as unresolvable.
_DTYPE_VOTE_COUNT = 2
_UNRESOLVED_VOTE_COUNT = 6
_FLOAT64_HINT = (
    "Make the model compute in the dtype of its inputs (`matrix.to(theta)`, `module.double()`), "
    "or subtract an offset."
)


class DtypeSelection(NamedTuple):
    """The result of `DtypeSelector.select_dtype`.

    Attributes:
        dtype: The dtype in which simulations must run.
        accepts_float64: Whether the model takes float64 inputs.
        error_message: Why the model cannot resolve the task, or None if it can.
    """

    dtype: torch.dtype
    accepts_float64: bool
    error_message: str | None = None


class _Probe(NamedTuple):
    """Float64 inputs, (1, D) and (1, N, E), and the model's outputs for them in each dtype."""

    theta: Tensor
    design: Tensor
    float32_output: Tensor | str
    float64_output: Tensor | str

    @property
    def values(self) -> Tensor:
        """The more precise of the outputs that exist, in float64."""
        outputs = (self.float64_output, self.float32_output)
        return next(output for output in outputs if isinstance(output, Tensor)).double()


@dataclass(frozen=True)
class DtypeSelector:
    """The comparison of a model's float32 and float64 outputs at a few prior draws.

    Attributes:
        prior: The prior over θ.
        normalizer: The prior's normalizer, which samples θ with the resolution of float64.
        design_sampler: The source of the designs.
        observation_model: The noise, or None for a stochastic simulator.
        parameter_names: The names of the parameters, for error messages.
        design_names: The names of the design columns, for error messages.
        solve: Calls the model.
    """

    prior: Distribution
    normalizer: Normalizer
    design_sampler: DesignSampler
    observation_model: ObservationModel | None
    parameter_names: Sequence[str]
    design_names: Sequence[str]
    solve: SolveFunction
    _stream: RandomStream = field(default_factory=lambda: RandomStream(_SEED), init=False)

    @torch.no_grad()
    def select_dtype(self) -> DtypeSelection:
        """Select the dtype. It usually costs four solves, and changes no global generator."""
        inputs_need_float64, unresolved_input = self._inspect_inputs()
        prefers_float64 = inputs_need_float64 or torch.get_default_dtype() == torch.float64
        probes = self._iterate_probes()
        try:
            first_probe = next(probes, None)
        except OutputShapeError:
            first_probe = None
        if first_probe is None:  # The model always fails. The caller's solves report the error.
            return DtypeSelection(_get_dtype(is_float64=prefers_float64), accepts_float64=True)

        float64_error = (
            first_probe.float64_output if isinstance(first_probe.float64_output, str) else None
        )
        if not (float64_error or inputs_need_float64) and self._misinterprets_float64(first_probe):
            float64_error = "its results differ completely from those for float32"
        if float64_error and unresolved_input:
            message = _format_error_message(unresolved_input, float64_error)
            return DtypeSelection(torch.float64, accepts_float64=False, error_message=message)
        if float64_error:
            first_probe = first_probe._replace(float64_output=float64_error)
            probes = self._iterate_probes(float64_error, first_index=1)

        is_float32_coarse, is_unresolved = self._count_votes(chain([first_probe], probes))
        accepts_float32 = isinstance(first_probe.float32_output, Tensor)
        accepts_float64 = not float64_error
        is_float64 = (
            is_float32_coarse or not accepts_float32 or (prefers_float64 and accepts_float64)
        )
        message = _format_error_message("the predictions against the noise", float64_error)
        return DtypeSelection(
            _get_dtype(is_float64=is_float64), accepts_float64, message if is_unresolved else None
        )

    def _call_model(self, theta: Tensor, design: Tensor, dtype: torch.dtype) -> Tensor | str:
        with self._stream.as_global():
            return self.solve(theta.to(dtype), design.to(dtype))

    def _inspect_inputs(self) -> tuple[bool, str | None]:
        """Return whether any input needs float64, and the first that float32 cannot resolve."""
        sampler = self.design_sampler
        rows = sampler.sample_probe(sampler.max_row_count, self._stream).flatten(0, 1)
        prior_spacing = compute_prior_spacing(self.prior).cpu()
        spacing = torch.cat([prior_spacing, compute_relative_spacing(rows).cpu()])
        is_rounded = torch.cat([prior_spacing > 0, ~is_float32_exact(rows).all(0).cpu()])
        indices = ((spacing > REJECTION_THRESHOLD) & is_rounded).nonzero()[:, 0].tolist()
        labels = [f"the prior of {name!r}" for name in self.parameter_names]
        labels += [f"the design column {name!r}" for name in self.design_names]
        return bool((spacing > FLOAT64_THRESHOLD).any()), labels[indices[0]] if indices else None

    def _iterate_probes(
        self, float64_error: str | None = None, first_index: int = 0
    ) -> Iterator[_Probe]:
        """Yield the prior draws at which the model succeeds.

        If `float64_error` is given, the model is called only in float32, and that message is
        recorded as its float64 output.
        """
        sampler = self.design_sampler
        row_count = max(sampler.min_row_count, min(sampler.max_row_count, _MAX_PROBE_ROW_COUNT))
        dtypes = [torch.float32] if float64_error else [torch.float32, torch.float64]
        for index in range(first_index, _MAX_PROBE_COUNT):
            stream = RandomStream(derive_seed(_SEED, index))
            theta = self.normalizer.sample_theta(1, stream).cpu()
            design = sampler.sample(1, row_count, stream).double().cpu()
            outputs = {dtype: self._call_model(theta, design, dtype) for dtype in dtypes}
            if not any(map(_has_finite_value, outputs.values())):
                continue
            for dtype in dtypes:
                for _ in range(_RETRY_COUNT):
                    if isinstance(outputs[dtype], str):
                        outputs[dtype] = self._call_model(theta, design, dtype)
            float64_output = float64_error or outputs[torch.float64]
            probe = _Probe(theta, design, outputs[torch.float32], float64_output)
            if _has_finite_value(probe.values):
                yield probe

    def _misinterprets_float64(self, probe: _Probe) -> bool:
        """Return whether the model behaves like compiled code that reads float64 as float32.

        Its outputs then disagree completely, although float32 is stable under a perturbation of
        the inputs by one spacing, and float64 does not respond smoothly to it.
        """
        if self.observation_model is None or isinstance(probe.float32_output, str):
            return False
        if _is_majority_close(probe.float64_output, probe.float32_output):
            return False
        theta = _perturb_values(probe.theta)
        design = _perturb_values(probe.design)
        float32_output = self._call_model(theta, design, torch.float32)
        if not _is_majority_close(float32_output, probe.float32_output):
            return False
        float64_output = self._call_model(theta, design, torch.float64)
        is_constant = _is_majority_close(float64_output, probe.values, tolerance=0.0)
        return is_constant or not _is_majority_close(float64_output, probe.values)

    def _count_votes(self, probes: Iterator[_Probe]) -> tuple[bool, bool]:
        """Compare the rounding errors with the noise at several probes.

        One probe is not sufficient, since predictions in the prior's tail may be very large.

        Returns:
            Whether float32 is too coarse at most probes, and whether the model's most precise
            output is too coarse at all of them.
        """
        coarse_count = 0
        resolved_count = 0
        is_unresolved = True
        for probe in islice(probes, _UNRESOLVED_VOTE_COUNT):
            try:
                float32_error, minimum_error = self._estimate_errors(probe)
            except (ValueError, RuntimeError):  # Later calls of the noise model report it.
                float32_error = 0.0
                minimum_error = 0.0
            if float32_error > _MAX_FLOAT32_ERROR:
                coarse_count += 1
            else:
                resolved_count += 1
            is_unresolved &= minimum_error > _MAX_TOLERATED_ERROR
            if not is_unresolved and max(coarse_count, resolved_count) >= _DTYPE_VOTE_COUNT:
                break
        return coarse_count > resolved_count, is_unresolved

    def _estimate_errors(self, probe: _Probe) -> tuple[float, float]:
        """Estimate the errors of a float32 simulation and of the model's most precise output.

        Both are in standard deviations of the noise, for the least resolved measured column.
        """
        values = probe.values
        spacing = compute_spacing(values)
        is_rounded = (values != values.round()) | (spacing >= 1)  # Small counts are exact.
        rounding = (spacing / 4).where(is_rounded, 0.0)  # The mean absolute error.
        if self.observation_model is None:
            dtype = _get_dtype(is_float64=isinstance(probe.float64_output, Tensor))
            replicate = self._call_model(probe.theta, probe.design, dtype)
            if isinstance(replicate, str):
                return 0.0, 0.0
            difference = (values - replicate).abs()
            rounding_error = (rounding / difference).where(difference > 0, torch.nan)
            float32_error = rounding_error
        else:
            # Censored cells, which may be the majority, would conceal the error of the others.
            with self._stream.as_global():
                rounding_error, float32_error = _compute_log_prob_errors(
                    self.observation_model.uncensored, probe, rounding
                )
        minimum_error = rounding_error * is_float32_exact(values).all(1, keepdim=True)
        return _reduce_errors(float32_error), _reduce_errors(minimum_error)


def _compute_log_prob_errors(
    model: ObservationModel, probe: _Probe, rounding: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (1, N, V) changes in log likelihood from `rounding`, and from float32 overall."""
    measured = model.sample(probe.values, probe.theta, probe.design)
    expected = model.compute_cell_log_prob(probe.values, probe.theta, probe.design, measured)

    def compute_error(prediction: Tensor) -> Tensor:
        actual = model.compute_cell_log_prob(
            prediction.double(), probe.theta, probe.design, measured
        )
        return (actual - expected).abs().where(expected.isfinite(), torch.nan)

    rounding_error = compute_error(probe.values + rounding)
    if isinstance(probe.float32_output, str):
        return rounding_error, rounding_error
    return rounding_error, rounding_error.maximum(compute_error(probe.float32_output))


def _reduce_errors(errors: Tensor) -> float:
    """Return the largest median of a column of (1, N, V) errors."""
    return float(errors[0].nanmedian(0).values.nan_to_num(0.0).max())


def _perturb_values(values: Tensor) -> Tensor:
    """Move `values` toward 0 by the spacing of float32."""
    return values - compute_spacing(values) * values.sign()


def _is_majority_close(actual: Tensor | str, expected: Tensor, tolerance: float = 0.1) -> bool:
    """Return whether half of the nonzero cells of `expected` agree, to a relative `tolerance`."""
    if isinstance(actual, str):
        return False
    is_compared = expected.isfinite() & (expected != 0)
    is_close = (actual - expected).abs() <= tolerance * expected.abs()
    return bool(2 * is_close[is_compared].sum() >= is_compared.sum())


def _has_finite_value(output: Tensor | str) -> bool:
    return isinstance(output, Tensor) and bool(output.isfinite().any())


def _get_dtype(*, is_float64: bool) -> torch.dtype:
    return torch.float64 if is_float64 else torch.float32


def _format_error_message(quantity: str, float64_error: str | None) -> str:
    cause = f"cannot take float64: {float64_error}" if float64_error else "returns float32"
    return f"Single precision does not resolve {quantity}, and the model {cause}. {_FLOAT64_HINT}"
