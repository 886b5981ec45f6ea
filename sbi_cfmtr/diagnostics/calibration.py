"""Calibration and informativeness of a posterior on simulated sets, for each set size."""

from dataclasses import dataclass
from itertools import compress
from typing import cast

import pandas as pd
import torch
from matplotlib.figure import Figure
from sbi.diagnostics import check_tarp, run_sbc, run_tarp
from torch import Tensor

from ..data.packing import pack_sets
from ..data.parsing import parse_theta
from ..data.sets import Sets
from ..numerics.aliases import ArrayLike, SetLike
from ..numerics.random import RandomStream, derive_seed, resolve_seed
from ..numerics.threads import use_worker_threads
from ..numerics.validation import parse_count
from ..posteriors.set_posterior import SetPosterior
from ..priors import Normalizer
from ..problem.inverse_problem import InverseProblem
from ..sbi_compat.diagnostics import check_uniformity_frequentist
from ..sbi_compat.posteriors import NeuralPosterior
from .figures import draw_calibration
from .fixed_design import parse_template, sample_template_indices, simulate_at_templates
from .prior_conflict import MIN_CONTRACTION
from .scores import SizeScores, compute_radius_ranks

#: The probability that an exact posterior is reported as miscalibrated.
_SIGNIFICANCE_LEVEL = 0.01
_TESTS_PER_GROUP = 2
_MIN_SET_COUNT = 100
_MIN_SAMPLE_COUNT = 100
_MAX_COUNT = 10_000_000
_MAX_GROUP_COUNT = 12
_PRIOR_SAMPLE_COUNT = 20_000
#: These keys select a random stream that no training seed produces.
_SEED_KEYS = tuple(b"calibration")


@dataclass(frozen=True)
class Calibration:
    """The result of `check_calibration`. Printing it shows `table` and whether it passed.

    Attributes:
        groups: The scores of each range of set sizes, in ascending order of size.
        parameter_names: The name of each parameter that is not fixed.

    Examples:
        >>> from sbi_cfmtr import check_calibration
        >>> calibration = check_calibration(posterior, task, 100, 100, seed=0)
        >>> len(calibration.groups), calibration.threshold
        (1, 0.005)
    """

    groups: list[SizeScores]
    parameter_names: tuple[str, ...]

    @property
    def table(self) -> pd.DataFrame:
        """The scores, with one row for each group, indexed by the group's row counts.

        | Column | Meaning |
        |---|---|
        | `sets` | The number of simulated sets |
        | `sbc_p`, `tarp_p` | The p-values of SBC and TARP |
        | `coverage_90` | The fraction of 90% intervals that contain the true value |
        | `contraction`, `recovery` | Those of `SizeScores`, averaged over parameters |
        | `verdict` | "miscalibrated", "uninformative" or "ok" |

        A group is miscalibrated if a p-value is below `threshold`, and otherwise uninformative
        if no parameter's contraction reaches 0.1.
        """
        rows = [
            {
                "rows": group.label,
                "sets": len(group.theta),
                "sbc_p": group.sbc_p,
                "tarp_p": group.tarp_p,
                "coverage_90": group.compute_coverage(0.9),
                "contraction": float(group.contraction.mean()),
                "recovery": float(group.recovery.mean()),
                "verdict": self._classify_group(group),
            }
            for group in self.groups
        ]
        return pd.DataFrame(rows).set_index("rows")

    @property
    def threshold(self) -> float:
        """The p-value below which a group is miscalibrated: 1% over the number of tests."""
        return _SIGNIFICANCE_LEVEL / (_TESTS_PER_GROUP * len(self.groups))

    @property
    def passed(self) -> bool:
        """Whether no group is miscalibrated, and that of the largest sets is informative."""
        verdicts = [self._classify_group(group) for group in self.groups]
        return "miscalibrated" not in verdicts and verdicts[-1] == "ok"

    def plot(self) -> Figure:
        """Draw the SBC and TARP deviations, the contraction and the recovery.

        Returns:
            A matplotlib figure with four axes, which is not registered with pyplot.

        Examples:
            >>> from sbi_cfmtr import check_calibration
            >>> figure = check_calibration(posterior, task, 100, 100, seed=0).plot()
            >>> len(figure.axes)
            4
        """
        return draw_calibration(self.groups, self.parameter_names)

    def __str__(self) -> str:
        table = self.table.to_string(float_format="{:.3f}".format)
        return f"{table}\n{'Passed' if self.passed else 'Failed'}"

    def _classify_group(self, group: SizeScores) -> str:
        if min(group.sbc_p, group.tarp_p) < self.threshold:
            return "miscalibrated"
        return "ok" if group.contraction.max() >= MIN_CONTRACTION else "uninformative"


@dataclass(frozen=True)
class _PrecomputedPosterior:
    """A substitute for a posterior, through which SBC and TARP get the same `draws`."""

    draws: Tensor

    def sample_batched(self, *args: object, **kwargs: object) -> Tensor:
        return self.draws


@torch.no_grad()
@use_worker_threads()
def check_calibration(
    posterior: SetPosterior,
    simulations: InverseProblem | tuple[ArrayLike, SetLike],
    num_sets: int = 1000,
    num_samples: int = 1000,
    *,
    design: ArrayLike | Sets | None = None,
    seed: int | None = None,
) -> Calibration:
    """Test whether a posterior is calibrated and informative, for each set size.

    It runs sbi's simulation-based calibration (SBC) and its test of accuracy with random points
    (TARP). A posterior that equals the prior passes both, so it also measures contraction and
    recovery. Adjacent set sizes are merged until each group has at least 100 sets.

    The sets always come from the task's own model. A network that was trained on a surrogate
    would pass on the surrogate's simulations, however large its error.

    Args:
        posterior: A posterior from `FMPE_Transformer.build_posterior` or `load_posterior`.
        simulations: A `Task` to simulate from, or a pair `(theta, x)` that was not used in
            training: parameters, (B, D), and their sets, NaN-padded to (B, N, F) or in a list.
        num_sets: The number of sets to simulate from a task, at least 100.
        num_samples: The number of posterior draws for each set, at least 100.
        design: The design of all simulated sets, as an (N, E) array or a DataFrame. By default,
            each set has a random design from the task. Given an observed set, (N, F), the
            simulated sets also have its missing cells.
        seed: The random seed. None draws one from torch's global generator. The simulations are
            independent of those that `get_data` or training makes with the same seed.

    Returns:
        The scores of each group of set sizes, with the overall result in `passed`.

    Raises:
        ValueError: If the task's prior or names are not those of training, if `design` is
            invalid or is given without a task, or if fewer than 100 simulations succeed.

    Examples:
        >>> from sbi_cfmtr import check_calibration
        >>> calibration = check_calibration(posterior, task, num_sets=100, num_samples=100, seed=0)
        >>> list(calibration.table.columns)
        ['sets', 'sbc_p', 'tarp_p', 'coverage_90', 'contraction', 'recovery', 'verdict']
        >>> calibration.table["sets"].tolist()
        [100]

    References:
        Talts et al., on simulation-based calibration, arXiv:1804.06788.

        Lemos, Coogan et al. (2023). Sampling-Based Accuracy Testing of Posterior Estimators for
        General Inference. arXiv:2302.03026.
    """
    num_samples = parse_count(num_samples, "num_samples", _MIN_SAMPLE_COUNT, _MAX_COUNT)
    stream = RandomStream(derive_seed(resolve_seed(seed), *_SEED_KEYS))
    if isinstance(simulations, InverseProblem):
        posterior.check_compatibility(simulations)
        simulations = _simulate_sets(simulations, num_sets, design, stream)
    elif design is not None:
        raise ValueError("`design` needs a task to simulate from, not `(theta, x)`.")
    theta, sets = _parse_simulations(posterior, simulations)
    groups = [
        _compute_scores(posterior, theta[mask], sets.select_sets(mask), num_samples, stream)
        for mask in _group_by_row_count(sets.row_counts)
    ]
    is_tested = (~posterior.normalizer.is_fixed).tolist()
    return Calibration(groups, tuple(compress(posterior.parameter_names, is_tested)))


def _simulate_sets(
    task: InverseProblem, num_sets: int, design: ArrayLike | Sets | None, stream: RandomStream
) -> tuple[Tensor, Tensor]:
    set_count = parse_count(num_sets, "num_sets", _MIN_SET_COUNT, _MAX_COUNT)
    if design is None:
        with stream.as_global():
            return task.get_data(set_count)
    templates = design if isinstance(design, Sets) else parse_template(design, task.schema)
    indices = sample_template_indices(len(templates), set_count, stream)
    return simulate_at_templates(task, templates, indices, stream)


def _parse_simulations(
    posterior: SetPosterior, simulations: tuple[ArrayLike, SetLike]
) -> tuple[Tensor, Sets]:
    """Return the parameters and the sets of the simulations that succeeded."""
    schema = posterior.schema
    theta = parse_theta(simulations[0], schema.parameters, layout="flatten")
    sets, has_failed = schema.screen_simulations(schema.parse_sets(simulations[1]))
    if len(theta) != len(sets):
        raise ValueError(f"theta holds {len(theta)} simulations, but x holds {len(sets)}.")
    sets = sets.select_sets(~has_failed)
    if len(sets) < _MIN_SET_COUNT:
        raise ValueError(
            f"Calibration needs at least {_MIN_SET_COUNT} sets; got {len(sets)}, after dropping "
            f"{int(has_failed.sum())} failed simulations."
        )
    return theta[~has_failed], sets


def _group_by_row_count(row_counts: Tensor) -> list[Tensor]:
    """Return a mask of sets for each range of row counts, with enough sets in each to test."""
    min_set_count = max(_MIN_SET_COUNT, len(row_counts) // _MAX_GROUP_COUNT)
    masks = []
    previous_row_count = 0
    for row_count in row_counts.unique().tolist():
        mask = (row_counts > previous_row_count) & (row_counts <= row_count)
        remaining_count = int((row_counts > row_count).sum())
        if remaining_count == 0 or min(int(mask.sum()), remaining_count) >= min_set_count:
            masks.append(mask)
            previous_row_count = row_count
    return masks


def _select_tested_coordinates(normalizer: Normalizer, z: Tensor) -> Tensor:
    """Return one coordinate for each parameter that is not fixed."""
    return normalizer.to_marginal_coordinates(z)[..., ~normalizer.is_fixed]


def _compute_scores(
    posterior: SetPosterior, theta: Tensor, sets: Sets, sample_count: int, stream: RandomStream
) -> SizeScores:
    with stream.as_global():
        draws = posterior.sample_batched((sample_count,), sets, show_progress_bars=False).cpu()
    # Normalized coordinates give every parameter the same scale and a finite variance.
    normalizer = posterior.normalizer
    points = [normalizer.to_normal(theta), normalizer.to_normal(draws)]
    z, z_draws = (_select_tested_coordinates(normalizer, part) for part in points)
    arguments = (z, pack_sets(sets), cast(NeuralPosterior, _PrecomputedPosterior(z_draws)))
    with stream.as_global():
        ranks, _ = run_sbc(*arguments, num_posterior_samples=sample_count, show_progress_bar=False)
        coverage, levels = run_tarp(
            *arguments, num_posterior_samples=sample_count, show_progress_bar=False
        )
    # The rank of the distance from the draws' mean detects a wrong width or correlation, to
    # which the marginal ranks are insensitive in many dimensions.
    radius_ranks = compute_radius_ranks(*map(normalizer.select_free_coordinates, points))
    ranks = torch.cat([ranks, radius_ranks[:, None]], 1)
    with stream.as_global():  # The test adds uniform noise to the ranks.
        p_values = check_uniformity_frequentist(ranks, sample_count)
    prior_z = _select_tested_coordinates(normalizer, normalizer.sample(_PRIOR_SAMPLE_COUNT, stream))
    return SizeScores(
        row_count_range=(int(sets.row_counts.min()), int(sets.row_counts.max())),
        theta=z,
        mean=z_draws.mean(0),
        variance=z_draws.var(0),
        prior_variance=prior_z.var(0).to(z),
        quantiles=(ranks + 0.5) / (sample_count + 1),
        sbc_p=min(1.0, float(p_values.min()) * len(p_values)),
        tarp=torch.stack([levels, coverage]),
        tarp_p=check_tarp(coverage, levels, len(z))[1],
    )
