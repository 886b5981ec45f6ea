"""The result of the exact samplers."""

import math
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd
import torch
from torch import Tensor

from ..numerics.errors import emit_warning
from ..numerics.summary import ESTIMATE_COLUMNS, compute_statistics
from ..posteriors.base import StoredSamplesResult
from ..priors import Normalizer
from ..problem.derived import DerivedQuantities
from ..problem.observed_problem import ObservedProblem
from ..sampling.checked import CheckedSamples
from ..sampling.importance import ImportanceSamples
from ..sampling.target import Target

type Method = Literal["importance", "smc", "surrogate", "surrogate_only"]

#: Below this ratio of the effective sample size to the number of draws, a warning is issued.
_MIN_ESS_FRACTION = 0.25
_PROBE_COUNT = 16
MAX_FLOAT32_LOG_LIKELIHOOD = 5e5
#: The largest change of the log likelihood between adjacent float32 values of θ.
MAX_ROUNDING_CHANGE = 0.1
#: The largest rounding error of float32 draws, relative to their range.
_MAX_RELATIVE_ROUNDING = 1e-3


@dataclass(frozen=True)
class ExactPosterior(StoredSamplesResult):
    """Distinct draws from the exact posterior of one set, with its evidence.

    `refine`, `sample_posterior` and `sample_reference` return it. Only the draws of
    `refine(surrogate="only")` are approximate, which `is_exact` and `kl_bound` record.

    Attributes:
        samples: The draws, (num_samples, D). They are float32, or float64 if float32 does not
            resolve the posterior.
        log_evidence: The estimate of log p(measurements | designs).
        log_evidence_se: The Monte Carlo standard error of `log_evidence`. For an approximate
            result, it includes the surrogate's error.
        ess: The effective sample size of the run.
        r_hat: The largest R-hat between the run's independent replicates, at most 1.01.
        pareto_k: The tail index of the proposal's importance weights, which are reliable up to
            0.7. It is NaN if there was no proposal.
        efficiency: The effective sample size of those weights divided by their number. It is 1
            for a perfect proposal, and NaN if there was none.
        method: "importance" for a weighted network or map, "smc" for sequential Monte Carlo on the
            model, "surrogate" for draws from a surrogate that the model has weighted, or
            "surrogate_only" for those draws without weights.
        num_solves: The number of parameter vectors at which the model was evaluated.
        problem: The observed set, the prior, the names and the task. For an approximate result,
            the task's model is the surrogate.
        is_exact: False if the draws are from a surrogate's posterior, and not from the model's.
        surrogate_rms: The surrogate's root-mean-square error on held-out solves, in standard
            deviations of the noise. It is 0 for an exact result.
        kl_bound: The Kullback-Leibler divergence from the exact posterior that this error causes
            at most, in nats, on average over sets of this size. It is 0 for an exact result, and
            infinite if the set lies beyond what the surrogate has learned.

    Examples:
        >>> from sbi_cfmtr import sample_reference
        >>> result = sample_reference(task, x_o, num_samples=500, seed=0)
        >>> result.samples.shape
        torch.Size([500, 1])
        >>> result.r_hat <= 1.01
        True
    """

    samples: Tensor = field(repr=False)
    log_evidence: float
    log_evidence_se: float
    ess: float
    r_hat: float
    pareto_k: float
    efficiency: float
    method: Method
    num_solves: int
    problem: ObservedProblem = field(repr=False)
    is_exact: bool = True
    surrogate_rms: float = 0.0
    kl_bound: float = 0.0

    def summary(self) -> pd.DataFrame:
        """Tabulate the parameters and the task's `derived` quantities.

        Returns:
            The columns `mean`, `sd`, `q05`, `median` and `q95`, indexed by `parameter`. A boolean
            has only a mean, which is its probability.
        """
        task = self.problem.task
        quantities = DerivedQuantities({}) if task is None else task.derived_quantities
        derived = quantities.compute_draws(self.samples)
        for message in derived.describe_nonfinite_values():
            emit_warning(message)
        statistics = compute_statistics(torch.cat([self.samples.cpu(), derived.values], 1))
        index = pd.Index([*self.problem.schema.parameters, *derived.names], name="parameter")
        return derived.mask_boolean_spread(
            pd.DataFrame(statistics.numpy(), index, list(ESTIMATE_COLUMNS))
        )

    @property
    def figures(self) -> dict[str, float | str]:
        """All attributes except `samples` and `problem`, by name, with 1 or 0 for `is_exact`."""
        return {
            "log_evidence": self.log_evidence,
            "log_evidence_se": self.log_evidence_se,
            "ess": self.ess,
            "r_hat": self.r_hat,
            "pareto_k": self.pareto_k,
            "efficiency": self.efficiency,
            "method": self.method,
            "num_solves": self.num_solves,
            "is_exact": int(self.is_exact),
            "surrogate_rms": self.surrogate_rms,
            "kl_bound": self.kl_bound,
        }


def create_result(
    target: Target,
    checked: CheckedSamples,
    problem: ObservedProblem,
    method: Method,
    proposal_samples: ImportanceSamples | None = None,
) -> ExactPosterior:
    """Return `checked` in θ, with the diagnostics of the proposal's draws if there are any."""
    theta = _to_resolved_theta(target, checked.z)
    return assemble_result(
        theta,
        checked,
        problem,
        method,
        proposal_samples,
        normalizer=target.normalizer,
        rounding_error=target.rounding_error,
        solve_count=target.solve_count,
    )


def assemble_result(
    theta: Tensor,
    checked: CheckedSamples,
    problem: ObservedProblem,
    method: Method,
    proposal_samples: ImportanceSamples | None,
    *,
    normalizer: Normalizer,
    rounding_error: float,
    solve_count: int,
) -> ExactPosterior:
    """Return the draws `theta` with the diagnostics of `checked`, and warn if they mixed slowly."""
    if checked.ess < _MIN_ESS_FRACTION * len(checked.z):
        emit_warning(
            f"The Markov moves mixed slowly: {len(checked.z):,} draws have an effective "
            f"sample size of {checked.ess:,.0f}."
        )
    constrained = normalizer.constrained
    normalization_error = 0.0 if constrained is None else constrained.log_mass_error
    return ExactPosterior(
        theta.to(normalizer.low.device),
        checked.evidence.value,
        math.hypot(checked.evidence.standard_error, rounding_error, normalization_error),
        ess=checked.ess,
        r_hat=checked.r_hat,
        pareto_k=proposal_samples.pareto_k if proposal_samples else math.nan,
        efficiency=proposal_samples.efficiency if proposal_samples else math.nan,
        method=method,
        num_solves=solve_count,
        problem=problem,
    )


def _to_resolved_theta(target: Target, z: Tensor) -> Tensor:
    """Return θ in float32 if that resolves the posterior, and in float64 otherwise.

    Raises:
        ValueError: If the model computes in float32 only, and that does not resolve it.
    """
    float64_theta = target.to_theta(z, torch.float64)
    magnitude = float(target.evaluate_theta(float64_theta[:1]).abs())
    if target.result_dtype == torch.float32 and magnitude > MAX_FLOAT32_LOG_LIKELIHOOD:
        raise ValueError(
            f"The log likelihood is returned in float32, which does not resolve differences at its "
            f"magnitude of {magnitude:.2g}. Compute it in the dtype of theta, which may be float64."
        )
    if target.dtype == torch.float64:
        return float64_theta
    theta = target.to_theta(z, torch.float32)
    probes = theta[:_PROBE_COUNT]
    neighbors = probes.nextafter(theta.roll(1, 0)[:_PROBE_COUNT])
    before, after = target.evaluate_theta(torch.cat([probes, neighbors])).chunk(2)
    if (change := float((after - before).abs().median())) > MAX_ROUNDING_CHANGE:
        # These points round to `probes`, so only a model that computes in float64 sees the shift.
        # For such a model, `Target.update_precision` has measured and accepted the rounding error.
        shifted = target.evaluate_theta(probes.double().lerp(neighbors.double(), 0.25))
        if (shifted - before).abs().median() > change / 8:
            return float64_theta
        raise ValueError(
            f"The log likelihood changes by {change:.2g} between adjacent float32 values of theta, "
            "so the model does not resolve this posterior. Make it compute in the dtype of theta, "
            "which may be float64, or subtract large offsets from the parameters."
        )
    is_resolved = is_resolved_by_float32(theta, float64_theta, target.normalizer)
    return theta if is_resolved else float64_theta


def is_resolved_by_float32(rounded: Tensor, theta: Tensor, normalizer: Normalizer) -> bool:
    """Return whether the `rounded` draws, (M, D), differ negligibly from the float64 `theta`."""
    max_deviation = (theta - theta.mean(0)).abs().amax(0)
    is_resolved = (rounded - theta).abs().amax(0) <= _MAX_RELATIVE_ROUNDING * max_deviation
    return len(theta) == 1 or bool(is_resolved[~normalizer.is_fixed].all())
