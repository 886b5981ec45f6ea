"""The public description of a population: which parameters vary between groups, and how."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..data.schema import Schema
from ..numerics.random import RandomStream
from ..priors import Normalizer, count_parameters, parse_named_prior
from ..problem.inverse_problem import InverseProblem

#: The quadratic approximation of a group's likelihood needs draws in proportion to its square.
MAX_FREE_PARAMETERS = 32
_MAX_COEFFICIENTS = 64
_SUPPORT_DRAW_COUNT = 2000


class Population:
    """Groups, such as subjects or sites, whose parameters are drawn from a common distribution.

    In each group, a varying parameter is its typical value, plus the effects of its covariates,
    plus a normal effect. That sum is truncated to the bounds of the parameter's prior. The other
    parameters are shared by all groups.

    Args:
        task: The `Task` of one group. Its prior is that of the typical values and of the shared
            parameters.
        sds: The prior of the standard deviation between groups, by the name of each varying
            parameter. It is a torch or SciPy distribution, or a number for a known value.
        log_scale: The varying parameters for which the sum applies to the logarithm.
        correlated: Whether the effects are correlated. The correlation matrix has an LKJ prior with
            concentration 2.
        covariates: For a varying parameter, the names of the data's numeric columns that predict
            it. The prior of a coefficient is normal around 0. At one standard deviation of both,
            the effect equals the spread of the typical value's prior. A dictionary from the
            column names to distributions sets other priors. The typical values apply where a
            covariate is 0, or at its mean over the groups if 0 lies outside its range.

    Attributes:
        task: The `task` argument.
        varying_names: The K varying parameters, in the order of `sds`.
        log_scale_names: Those that vary on the log scale.
        is_correlated: The `correlated` argument.
        coefficient_priors: The prior of each coefficient, or None for the default, by the names
            of its parameter and its covariate.

    Raises:
        TypeError: If `task` is not a `Task`, or `sds` is not a dictionary, or `log_scale` or
            `covariates` does not consist of names.
        ValueError: If a name is unknown, a prior of a standard deviation allows negative values, a
            parameter on the log scale may be negative, or a varying parameter is constrained
            jointly with another one.

    Examples:
        >>> from torch.distributions import HalfNormal
        >>> from sbi_cfmtr import Population
        >>> population = Population(task, {"m": HalfNormal(0.2)}, covariates={"m": ["age"]})
        >>> population.varying_names, population.covariate_names
        (('m',), ('age',))
    """

    def __init__(
        self,
        task: InverseProblem,
        sds: Mapping[str, Any],
        *,
        log_scale: str | Sequence[str] = (),
        correlated: bool = False,
        covariates: Mapping[str, str | Sequence[str] | Mapping[str, Any]] | None = None,
    ) -> None:
        if not isinstance(task, InverseProblem):
            raise TypeError(f"Population takes a Task first; got {type(task).__name__}.")
        if not isinstance(sds, Mapping) or not sds:
            raise TypeError(
                "sds must be a dictionary from the name of each varying parameter to the prior of "
                f"its standard deviation, such as {{'rate': HalfNormal(0.5)}}; got {sds!r}."
            )
        if not isinstance(covariates, Mapping | None):
            raise TypeError(
                "covariates must be a dictionary from a varying parameter to the names of columns, "
                f"such as {{{next(iter(sds))!r}: ['weight']}}; got {covariates!r}."
            )
        self.task = task
        self.sd_priors = dict(sds)
        self.varying_names = tuple(sds)
        self.log_scale_names = _list_names(log_scale, "log_scale", "varying parameters")
        self.is_correlated = bool(correlated) and len(sds) > 1
        _check_names("sds", self.varying_names, "a parameter of the task", task.parameter_names)
        for argument, names in (("log_scale", self.log_scale_names), ("covariates", covariates)):
            _check_names(argument, tuple(names or ()), "a varying parameter", self.varying_names)
        self.coefficient_priors = {
            (name, column): columns[column] if isinstance(columns, Mapping) else None
            for name, columns in (covariates or {}).items()
            for column in _list_names(columns, f"covariates[{name!r}]", "columns")
        }
        self._check_sizes()
        self._check_priors()
        self._check_support()

    @property
    def schema(self) -> Schema:
        """The names, labels and limits of the task's columns."""
        return self.task.schema

    @property
    def covariate_names(self) -> tuple[str, ...]:
        """The distinct names of the covariate columns."""
        return tuple(dict.fromkeys(column for _, column in self.coefficient_priors))

    @property
    def varying_indices(self) -> list[int]:
        """The index in θ of each varying parameter."""
        return [self.task.parameter_names.index(name) for name in self.varying_names]

    @property
    def bounds(self) -> list[tuple[float, float]]:
        """The bounds of each varying parameter, or of its logarithm.

        A fixed typical value does not bound the groups.
        """
        normalizer = self.task.normalizer
        bounds = []
        for name, index in zip(self.varying_names, self.varying_indices, strict=True):
            pair = torch.stack([normalizer.low[index], normalizer.high[index]])
            low, high = (pair.log() if name in self.log_scale_names else pair).tolist()
            bounds.append((-math.inf, math.inf) if low == high else (low, high))
        return bounds

    def _check_sizes(self) -> None:
        free_count = int((~self.task.normalizer.is_fixed).sum())
        coefficient_count = len(self.coefficient_priors)
        if free_count > MAX_FREE_PARAMETERS or coefficient_count > _MAX_COEFFICIENTS:
            raise ValueError(
                f"A population may have at most {MAX_FREE_PARAMETERS} parameters that are not "
                f"fixed, and {_MAX_COEFFICIENTS} covariate effects; got {free_count} and "
                f"{coefficient_count}."
            )

    def _check_priors(self) -> None:
        for name, prior in self.sd_priors.items():
            low, high = _get_scalar_bounds(prior, f"the sd of {name}")
            if low < 0 or high <= 0:
                raise ValueError(
                    f"The prior of the sd of {name!r} must be positive, but it starts at {low:g}. "
                    "Use a distribution such as HalfNormal, or omit the parameter to share it."
                )
        for (name, column), prior in self.coefficient_priors.items():
            if prior is not None:
                _get_scalar_bounds(prior, f"the effect of {column} on {name}")

    def _check_support(self) -> None:
        normalizer = self.task.normalizer
        theta = normalizer.sample_theta(_SUPPORT_DRAW_COUNT, RandomStream(0))
        for name, index in zip(self.varying_names, self.varying_indices, strict=True):
            low = float(normalizer.low[index])
            if name in self.log_scale_names and (low < 0 or normalizer.high[index] <= 0):
                raise ValueError(
                    f"{name!r} cannot vary on the log scale, since its prior starts at {low:g}. "
                    "Give it a positive prior, or remove it from log_scale."
                )
            recombined = theta.clone()
            recombined[:, index] = theta[:, index].roll(1)
            if not normalizer.is_in_support(recombined).all():
                raise ValueError(
                    f"{name!r} cannot vary between groups, since the prior constrains it jointly "
                    "with another parameter. Use parameters that need no constraint, such as a "
                    "value and a positive difference."
                )


def _list_names(names: object, argument: str, description: str) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    if isinstance(names, Collection) and all(isinstance(name, str) for name in names):
        return tuple(names)
    raise TypeError(f"{argument} must list the names of {description}; got {names!r}.")


def _check_names(
    argument: str, names: Sequence[str], description: str, known_names: Sequence[str]
) -> None:
    for name in names:
        if name not in known_names:
            raise ValueError(
                f"{argument} names {name!r}, which is not {description}. The choices are "
                f"{', '.join(known_names)}."
            )


def _get_scalar_bounds(prior: Any, name: str) -> tuple[float, float]:
    """Validate the prior of one number, and return its bounds."""
    # A prior of only fixed values is invalid, so a second marginal follows.
    marginals = {name: prior, "": torch.distributions.Normal(0.0, 1.0)}
    distribution, names = parse_named_prior(marginals, None)
    if count_parameters(distribution) != len(marginals):
        raise ValueError(f"The prior of {name} must be a distribution of one number.")
    normalizer = Normalizer(distribution, names)
    return float(normalizer.low[0]), float(normalizer.high[0])
