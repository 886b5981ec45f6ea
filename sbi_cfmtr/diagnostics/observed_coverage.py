"""The coverage of a network's intervals at the designs of observed sets.

`check_calibration` tests for any error, so with enough sets it rejects every network. This
test reports only errors beyond a tolerance, and its cost does not grow with the number of sets.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ..data.sets import Sets, sort_rows
from ..numerics.random import RandomStream
from ..posteriors.set_posterior import SetPosterior
from ..problem.inverse_problem import InverseProblem
from .fixed_design import simulate_at_templates
from .scores import compute_radius_ranks

#: Bounds the probability of reporting a network whose errors are all within tolerance.
_FALSE_ALARM_RATE = 0.01
#: With fewer successful simulations, a test is inconclusive.
_MIN_SET_COUNT = 100
_SET_COUNT = 1000
_SAMPLE_COUNT = 99
#: More batches are simulated, up to this count, while over half of the simulations fail.
_MAX_BATCH_COUNT = 5
#: The number of designs that get `_SET_COUNT` simulations each.
_MAX_TESTED_DESIGN_COUNT = 3
_SCREENING_ROUND_COUNT = 4
_MAX_TESTED_PARAMETER_COUNT = 256
#: With more parameters, the joint region magnifies errors that are negligible in each.
_MAX_JOINT_PARAMETER_COUNT = 10
_MAX_ELEMENTS_PER_CHUNK = 1 << 22
#: Keeps the normal score of a quantile finite.
_QUANTILE_MARGIN = 1e-6


class _Criterion(NamedTuple):
    """The posterior quantiles of a region, and the range of coverage that is tolerated."""

    region: str
    quantiles: tuple[float, float]
    tolerated_coverage: tuple[float, float]


# For a normal posterior, these tolerate an sd from 0.88 to 1.25 times the true one, and a
# bias of 0.3 sd.
_MARGINAL_CRITERIA = (
    _Criterion("90% intervals of {}", (0.05, 0.95), (0.85, 0.96)),
    _Criterion("50% intervals of {}", (0.25, 0.75), (0.42, 0.62)),
    _Criterion("lower halves of the posterior of {}", (0.0, 0.5), (0.38, 0.62)),
)
_JOINT_CRITERION = _Criterion("joint 90% regions", (0.0, 0.9), (0.75, 1.0))


@dataclass(frozen=True)
class CoverageTest:
    """The result of simulations at one design, or spread over all designs.

    Attributes:
        set_indices: The observed sets that have this design; empty if over all designs.
        set_count: The number of simulations that succeeded.
        coverage_90: The lowest and highest coverage of a parameter's 90% interval.
        failure: The first region whose coverage is beyond tolerance, with that coverage.
    """

    set_indices: tuple[int, ...]
    set_count: int
    coverage_90: tuple[float, float]
    failure: tuple[str, float] | None

    @property
    def is_conclusive(self) -> bool:
        """Whether enough simulations succeeded for the absence of a failure to be informative."""
        return self.set_count >= _MIN_SET_COUNT


@torch.no_grad()
def measure_coverage(
    posterior: SetPosterior, task: InverseProblem, sets: Sets, stream: RandomStream
) -> list[CoverageTest]:
    """Test the network on simulations with the designs and missing cells of `sets`.

    Up to three distinct designs are each tested. With more, their average is tested, and the
    three with the largest errors are selected by successive halving and tested on new
    simulations, so that the selection does not bias the result.
    """
    simulator = _QuantileSimulator(posterior, task, sets, stream)
    indices_by_design = _group_by_design(task, sets)
    candidates = torch.tensor(list(indices_by_design))
    quantiles_by_indices: dict[tuple[int, ...], Tensor] = {}
    if len(candidates) > _MAX_TESTED_DESIGN_COUNT:
        candidates, quantiles_by_indices[()] = _screen_designs(simulator, candidates)
    for index in candidates.tolist():
        batches: list[Tensor] = []
        while len(batches) < _MAX_BATCH_COUNT and sum(map(len, batches)) < _SET_COUNT // 2:
            batches.append(simulator.simulate_quantiles(torch.full((_SET_COUNT,), index))[1])
        quantiles_by_indices[tuple(indices_by_design[index])] = torch.cat(batches)
    level = _FALSE_ALARM_RATE / len(quantiles_by_indices)
    return [
        evaluate_coverage(quantiles, simulator.tested_names, level, set_indices)
        for set_indices, quantiles in quantiles_by_indices.items()
    ]


def evaluate_coverage(
    quantiles: Tensor,
    parameter_names: Sequence[str],
    level: float,
    set_indices: tuple[int, ...] = (),
) -> CoverageTest:
    """Apply exact binomial tests of the hypothesis that each coverage is within tolerance.

    Args:
        quantiles: The posterior quantile of each true parameter, (B, D), optionally followed
            by a column for the distance from the posterior mean.
        parameter_names: The D parameter names.
        level: The significance level of all tests together.
        set_indices: The `set_indices` of the result.
    """
    marginal_quantiles = quantiles[:, : len(parameter_names)]
    cases = [(criterion, marginal_quantiles, parameter_names) for criterion in _MARGINAL_CRITERIA]
    if quantiles.shape[1] > len(parameter_names):
        cases.append((_JOINT_CRITERION, quantiles[:, -1:], ("",)))
    threshold = level / sum(len(labels) for *_, labels in cases)
    set_count = len(quantiles)
    coverages = []
    failures = []
    for criterion, columns, labels in cases:
        lower, upper = criterion.quantiles
        min_coverage, max_coverage = criterion.tolerated_coverage
        covered_counts = ((columns >= lower) & (columns <= upper)).sum(0).numpy()
        coverage = covered_counts / max(set_count, 1)
        coverages.append(coverage)
        p_values = np.minimum(
            stats.binom.cdf(covered_counts, set_count, min_coverage),
            stats.binom.sf(covered_counts - 1, set_count, max_coverage),
        )
        worst_index = int(p_values.argmin())
        if p_values[worst_index] < threshold:
            region = criterion.region.format(labels[worst_index])
            failures.append((region, float(coverage[worst_index])))
    coverage_90 = (float(coverages[0].min()), float(coverages[0].max()))
    return CoverageTest(set_indices, set_count, coverage_90, next(iter(failures), None))


@dataclass(frozen=True)
class _QuantileSimulator:
    """A source of the posterior quantiles of true parameters, at the designs of `templates`."""

    posterior: SetPosterior
    task: InverseProblem
    templates: Sets
    stream: RandomStream

    @property
    def tested_names(self) -> tuple[str, ...]:
        """The names of the parameters that get a column of quantiles."""
        return self.task.parameter_names[:: self._parameter_stride]

    @property
    def _parameter_stride(self) -> int:
        return math.ceil(len(self.task.parameter_names) / _MAX_TESTED_PARAMETER_COUNT)

    @property
    def _has_joint_column(self) -> bool:
        return 1 < len(self.task.parameter_names) <= _MAX_JOINT_PARAMETER_COUNT

    def simulate_quantiles(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the template `indices` whose simulation succeeded, and a row for each."""
        max_cell_count = int(self.templates.row_counts.max()) * self.templates.rows.shape[1]
        elements_per_set = _SAMPLE_COUNT * len(self.task.parameter_names) + max_cell_count
        column_count = len(self.tested_names) + self._has_joint_column
        successful_indices = [indices[:0]]
        quantiles = [torch.empty(0, column_count, dtype=torch.float64)]
        for chunk in indices.split(max(1, _MAX_ELEMENTS_PER_CHUNK // elements_per_set)):
            theta, x = simulate_at_templates(self.task, self.templates, chunk, self.stream)
            sets, has_failed = self.task.schema.screen_simulations(Sets.from_padded(x))
            if has_failed.all():
                continue
            successful_indices.append(chunk[~has_failed])
            quantiles.append(
                self._compute_quantiles(theta[~has_failed], sets.select_sets(~has_failed))
            )
        return torch.cat(successful_indices), torch.cat(quantiles)

    def _compute_quantiles(self, theta: Tensor, sets: Sets) -> Tensor:
        # Warnings about extreme simulated values do not concern the observed data.
        with warnings.catch_warnings(action="ignore"), self.stream.as_global():
            samples = self.posterior.sample_batched(
                (_SAMPLE_COUNT,), sets, show_progress_bars=False
            ).cpu()
        # A fixed parameter ties with all its draws, also where they have another dtype.
        samples = theta.where(self.posterior.normalizer.is_fixed, samples)
        ranks = (samples < theta).sum(0)[:, :: self._parameter_stride]
        tie_counts = (samples == theta).sum(0)[:, :: self._parameter_stride]
        if self._has_joint_column:
            normalizer = self.posterior.normalizer
            z = normalizer.to_normal(torch.cat([theta[None], samples]))
            z = normalizer.select_free_coordinates(z)
            radius_ranks = compute_radius_ranks(z[0], z[1:])
            ranks = torch.cat([ranks, radius_ranks[:, None]], 1)
            tie_counts = torch.nn.functional.pad(tie_counts, (0, 1))
        # Randomizing within the rank makes the quantiles of an exact posterior uniform.
        offsets = torch.rand(ranks.shape, dtype=torch.float64, generator=self.stream.generator)
        return (ranks + offsets * (tie_counts + 1)) / (_SAMPLE_COUNT + 1)


def _group_by_design(task: InverseProblem, sets: Sets) -> dict[int, list[int]]:
    """Map the first set of each distinct design and NaN pattern to all sets that have it."""
    design, measured = task.schema.split_rows(sets.rows)
    patterns = torch.cat([design, measured.isnan()], 1).split(sets.row_counts.tolist())
    indices_by_key: dict[bytes, list[int]] = {}
    for index, pattern in enumerate(patterns):
        key = sort_rows(pattern[None]).numpy().tobytes()
        indices_by_key.setdefault(key, []).append(index)
    return {indices[0]: indices for indices in indices_by_key.values()}


def _screen_designs(simulator: _QuantileSimulator, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `candidates` with the largest errors, and the quantiles of the first round."""
    order = torch.randperm(len(candidates), generator=simulator.stream.generator)
    candidates = candidates[order[:_SET_COUNT]]
    candidate_counts = np.geomspace(
        len(candidates), _MAX_TESTED_DESIGN_COUNT, _SCREENING_ROUND_COUNT + 1
    )
    template_count = len(simulator.templates)
    parameter_count = len(simulator.tested_names)
    # Sums of the normal scores u and of (u² - 1) / √2. Each term has mean 0 and variance 1 if the
    # posterior is exact.
    sums = torch.zeros(template_count, 2 * parameter_count, dtype=torch.float64)
    simulation_counts = torch.zeros(template_count)
    quantiles_by_round = []
    for candidate_count in candidate_counts[1:].round().astype(int).tolist():
        indices = candidates[torch.arange(_SET_COUNT) % len(candidates)]
        indices, quantiles = simulator.simulate_quantiles(indices)
        quantiles_by_round.append(quantiles)
        normal_scores = torch.special.ndtri(
            quantiles[:, :parameter_count].clamp(_QUANTILE_MARGIN, 1 - _QUANTILE_MARGIN)
        )
        variance_scores = (normal_scores.square() - 1) / math.sqrt(2)
        sums.index_add_(0, indices, torch.cat([normal_scores, variance_scores], 1))
        simulation_counts += indices.bincount(minlength=template_count)
        errors = sums.abs().amax(1) / simulation_counts.clamp(min=1).sqrt()
        candidates = candidates[errors[candidates].topk(candidate_count).indices]
        if candidate_count == _MAX_TESTED_DESIGN_COUNT:
            break
    return candidates, quantiles_by_round[0]
