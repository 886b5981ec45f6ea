"""The result of `fit_population`."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..numerics.errors import emit_warning
from ..numerics.random import RandomStream
from ..numerics.validation import parse_count
from ..priors import clamp_to_interior
from ..problem.inverse_problem import InverseProblem
from .hierarchy import Hierarchy
from .likelihood import Likelihood
from .new_groups import (
    Covariates,
    parse_covariates,
    sample_groups,
    select_draws,
    simulate_sets,
    warn_of_extrapolation,
)
from .predictive_prior import can_shift_draws, create_predictive_prior
from .sampler import ChainDraws
from .study import Study
from .summary import name_group_draws, name_population_draws, summarize_groups, summarize_population

_GROUPS_PER_CHUNK = 128
_MAX_LISTED_GROUP_COUNT = 20
_MAX_SIMULATED_ELEMENTS = 1 << 30


class PopulationPosterior:
    """Joint draws of a population's parameters and of its groups' parameters.

    All draws are float64. Draw s of each attribute belongs to the same state, and the S draws are
    those of `num_chains` independent chains, one chain after another.

    Attributes:
        population: The `Population` that was fitted.
        groups: The labels of the G groups, in the order of their first rows.
        num_solves: The number of times that the model was evaluated for one group.
        is_exact: False if a network approximated the groups' likelihoods.

    Examples:
        >>> import pandas as pd
        >>> from torch.distributions import HalfNormal
        >>> from sbi_cfmtr import Population, fit_population
        >>> data = pd.DataFrame({"site": ["A", "B"], "e": 0.2, "d": [0.41, 0.52]})
        >>> population = Population(task, {"m": HalfNormal(0.1)})
        >>> result = fit_population(population, data, "site", num_samples=1000, seed=0)
        >>> result.groups.tolist(), result.r_hat <= 1.01
        (['A', 'B'], True)
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        study: Study,
        draws: ChainDraws,
        likelihood: Likelihood,
        *,
        is_exact: bool = True,
    ) -> None:
        self.population = hierarchy.population
        self.groups = study.groups
        self.num_solves = likelihood.solve_count
        self.is_exact = is_exact
        self.study = study
        self.likelihood = likelihood
        self.hierarchy = hierarchy
        self._draws = draws
        self.parameters = hierarchy.to_parameters(self.coordinate_samples)

    def __repr__(self) -> str:
        return (
            f"PopulationPosterior({len(self.groups):,} groups by {self.groups.name!r}, "
            f"varying={list(self.population.varying_names)}, {len(self.samples):,} draws of "
            f"{self.num_chains} chains, r_hat={self.r_hat:.3f}, ess={self.ess:.0f}, "
            f"is_exact={self.is_exact})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "group_samples"}

    @property
    def coordinate_samples(self) -> Tensor:
        """The population's parameters in the coordinates z of `hierarchy`, (S, P)."""
        return self._draws.z.transpose(0, 1).flatten(0, 1)

    @property
    def num_chains(self) -> int:
        """The number of chains."""
        return self._draws.z.shape[1]

    @property
    def samples(self) -> Tensor:
        """The typical values and the shared parameters, in the task's order, (S, D)."""
        return self.parameters.typical

    @property
    def sd_samples(self) -> Tensor:
        """The standard deviations between groups, in the order of `sds`, (S, K)."""
        return self.parameters.sds

    @property
    def coefficient_samples(self) -> dict[tuple[str, str], Tensor]:
        """The effect of each covariate, (S,), by the names of the parameter and the covariate."""
        keys = self.population.coefficient_priors
        return dict(zip(keys, self.parameters.coefficients.T, strict=True))

    @property
    def covariate_references(self) -> dict[str, float]:
        """The value of each covariate at which the typical values and their priors apply.

        It is 0, or the covariate's mean over the groups if 0 lies outside its range.
        """
        values = self.hierarchy.covariate_references.tolist()
        return dict(zip(self.population.covariate_names, values, strict=True))

    @property
    def correlation_samples(self) -> Tensor:
        """The correlation matrix of the effects, (S, K, K). It is the identity if uncorrelated."""
        return self.parameters.correlation_roots @ self.parameters.correlation_roots.mT

    @property
    def derived(self) -> dict[str, Tensor]:
        """The task's `derived` quantities at `samples`, by name, each (S,)."""
        return self.population.task.compute_derived(self.samples)

    @property
    def group_derived(self) -> dict[str, Tensor]:
        """The task's `derived` quantities at `group_samples`, by name, each (S, G)."""
        return self.population.task.compute_derived(self.group_samples)

    @cached_property
    def group_samples(self) -> Tensor:
        """The parameters of each of `groups`, the shared ones included, (S, G, D)."""
        return self.select_group_samples(slice(None))

    def select_group_samples(self, indices: slice | list[int]) -> Tensor:
        """Return some groups of `group_samples`, without the memory that all of them need.

        Args:
            indices: Their indices in `groups`.

        Returns:
            Their parameters, (S, number of indices, D).
        """
        return self.hierarchy.to_group_theta(self.samples, self.select_group_values(indices))

    def select_group_values(self, indices: slice | list[int]) -> Tensor:
        """Return some groups' varying parameters, with logarithms for those in `log_scale`.

        Args:
            indices: The indices in `groups`.

        Returns:
            The values, (K, S, number of indices).
        """
        offsets = self._draws.offsets[..., indices].permute(2, 1, 0, 3).flatten(1, 2)
        values = offsets + self._draws.origin[:, None, indices]
        # The float32 offsets may have rounded a value beyond its bound.
        low, high = values.new_tensor(self.hierarchy.bounds).T[..., None, None]
        return clamp_to_interior(values, low, high)

    def get_group_index(self, group: Hashable) -> int:
        """Find a group by its label.

        Args:
            group: One of `groups`.

        Returns:
            Its index in `groups`.

        Raises:
            ValueError: If no group has this label.
        """
        labels = self.groups.tolist()
        if isinstance(group, Hashable) and group in labels:
            return labels.index(group)
        suffix = ", ..." if len(labels) > _MAX_LISTED_GROUP_COUNT else "."
        raise ValueError(
            f"group must be the label of a fitted {self.groups.name}; got {group!r}. The choices "
            f"are {', '.join(map(repr, labels[:_MAX_LISTED_GROUP_COUNT]))}{suffix}"
        )

    def summary(self) -> pd.DataFrame:
        """Tabulate the population's parameters.

        Returns:
            The columns `mean`, `sd`, `q05`, `median`, `q95`, `r_hat` and `ess`, indexed by
            `parameter`. The rows are the task's parameters and `derived` quantities, then
            `sd(NAME)`, `coefficient(NAME, COVARIATE)` and `correlation(NAME, NAME)`. The typical
            values apply at `covariate_references`. A boolean has only a mean, its probability.
        """
        draws, derived = name_population_draws(self.population, self.parameters)
        for message in derived.describe_nonfinite_values():
            emit_warning(message)
        return derived.mask_boolean_spread(summarize_population(draws, self.num_chains))

    def group_summary(self) -> pd.DataFrame:
        """Tabulate each group's varying parameters and `derived` quantities.

        Returns:
            The columns `mean`, `sd`, `q05`, `median`, `q95` and `r_hat`, indexed by the group's
            label and by `parameter`.
        """
        tables = []
        messages: list[str] = []
        for start in range(0, len(self.groups), _GROUPS_PER_CHUNK):
            indices = slice(start, start + _GROUPS_PER_CHUNK)
            theta = self.select_group_samples(indices)
            draws, derived = name_group_draws(self.population, theta)
            messages = messages or list(derived.describe_nonfinite_values())
            table = summarize_groups(draws, self.groups[indices], self.num_chains)
            tables.append(derived.mask_boolean_spread(table))
        for message in messages:
            emit_warning(message)
        return pd.concat(tables)

    def sample_new_groups(
        self, covariates: Covariates | None = None, *, seed: int | None = None
    ) -> Tensor:
        """Draw the parameters of a group that was not measured, once for each draw of `samples`.

        Args:
            covariates: The group's value of each of the population's covariates, by name.
            seed: The random seed. None uses the global generators.

        Returns:
            The parameters, the shared ones included, (S, D).

        Raises:
            ValueError: If a covariate is missing, unknown or not a finite number.
        """
        values = parse_covariates(self.population, covariates)
        warn_of_extrapolation(self.population, values, self.study.covariates)
        return sample_groups(self.hierarchy, self.parameters, values, RandomStream(seed))[:, 0]

    @torch.no_grad()
    def create_task(self, covariates: Covariates | None = None) -> InverseProblem:
        """Create the task of a group that was not part of the fit.

        Its prior is a smooth approximation of the distribution of `sample_new_groups`, which
        includes the uncertainty of the population's parameters and of the shared ones.

        Args:
            covariates: The group's value of each of the population's covariates, by name.

        Returns:
            A copy of the population's `Task` with that prior.

        Raises:
            ValueError: If a covariate is missing, unknown or not a finite number.
        """
        target = parse_covariates(self.population, covariates)
        warn_of_extrapolation(self.population, target, self.study.covariates)
        values = None
        if can_shift_draws(len(self.samples), len(self.groups)):
            values = self.select_group_values(slice(None))
        prior = create_predictive_prior(
            self.hierarchy, self.coordinate_samples, values, self.study.covariates, target
        )
        return self.population.task.replace_prior(prior)

    @torch.no_grad()
    def simulate_study(self, num_samples: int = 500, *, seed: int | None = None) -> Tensor:
        """Simulate repetitions of the study, with new groups at the same designs and covariates.

        Args:
            num_samples: The number of repetitions, whose populations are spread over all draws.
            seed: The random seed. None uses the global generators.

        Returns:
            The measurements, (num_samples, rows, V), with NaN where the model fails. The rows are
            sorted by `groups`, and keep the data's order within a group.

        Raises:
            ValueError: If the repetitions of the data would exceed 2³⁰ numbers.
        """
        sets = self.study.sets
        max_count = _MAX_SIMULATED_ELEMENTS // sets.rows.numel()
        count = parse_count(num_samples, "num_samples", 1, max(max_count, 1))
        parameters = select_draws(self.parameters, torch.arange(count) * len(self.samples) // count)
        stream = RandomStream(seed)
        theta = sample_groups(self.hierarchy, parameters, self.study.covariates, stream)
        return simulate_sets(self.population.task, theta, sets, stream)

    @property
    def figures(self) -> dict[str, float]:
        """The diagnostics and `num_solves` by name, with 1 or 0 for `is_exact`."""
        return {
            "r_hat": self.r_hat,
            "ess": self.ess,
            "group_r_hat": self.group_r_hat,
            "num_solves": self.num_solves,
            "is_exact": int(self.is_exact),
        }

    @property
    def r_hat(self) -> float:
        """The largest rank-normalized R-hat of the population's parameters, at most 1.01."""
        return float(self._draws.r_hat.max())

    @property
    def ess(self) -> float:
        """The smallest bulk effective sample size of the population's parameters."""
        return float(self._draws.ess.min())

    @property
    def group_r_hat(self) -> float:
        """The largest R-hat of the groups' parameters, at most 1.03."""
        return float(self._draws.group_r_hat.max())
