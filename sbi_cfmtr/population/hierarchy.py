"""The prior of a population's parameters, and the distribution of its groups given them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Beta, Normal

from ..numerics.random import RandomStream
from ..priors import Normalizer, parse_prior
from .specification import Population

_LKJ_CONCENTRATION = 2.0
_SPREAD_DRAW_COUNT = 4000
#: The quantiles of a normal distribution that are two standard deviations apart.
_SPREAD_LEVELS = (0.1587, 0.8413)


class PopulationParameters(NamedTuple):
    """The population's parameters, for S draws.

    Attributes:
        typical: The typical values and the shared parameters, (S, D).
        sds: The standard deviations of the effects, (S, K).
        coefficients: The effects of the covariates, (S, Q).
        correlation_roots: The Cholesky factors of the effects' correlation matrix, (S, K, K).
    """

    typical: Tensor
    sds: Tensor
    coefficients: Tensor
    correlation_roots: Tensor


class Hierarchy:
    """A `Population` in P coordinates z, in which its prior is nearly standard normal.

    The *values* of the groups are their varying parameters, or the logarithms of those, with the
    shape (K, S, G) for S draws and G groups.

    Args:
        population: The description.
        covariates: The fitted groups' covariates, (G, number of covariate columns). They set
            `covariate_references`, and scale the default priors of the coefficients.
    """

    def __init__(self, population: Population, covariates: Tensor) -> None:
        self.population = population
        self.bounds = population.bounds
        self._task_normalizer = population.task.normalizer
        self._varying_indices = population.varying_indices
        names = population.varying_names
        self._is_logarithmic = torch.tensor([name in population.log_scale_names for name in names])
        self._coefficient_indices = [
            (names.index(name), population.covariate_names.index(column))
            for name, column in population.coefficient_priors
        ]
        contains_zero = (covariates <= 0).any(0) & (covariates >= 0).any(0)
        #: The covariates at which the typical values, and so their priors, apply.
        self.covariate_references = covariates.mean(0).where(~contains_zero, 0.0)
        # One joint map keeps each sampler step to a single call.
        marginals = [
            population.task.normalizer.prior
            if self._task_normalizer.constrained is None
            else self._task_normalizer.constrained.unconstrained,
            *population.sd_priors.values(),
            *self._list_coefficient_priors(covariates),
            *self._list_correlation_priors(),
        ]
        self._normalizer = Normalizer(parse_prior(marginals), validate=False)
        self._is_free = ~self._normalizer.is_auxiliary
        self.dim = int(self._is_free.sum())
        self._task_dim = len(population.task.parameter_names)
        is_shared = torch.arange(len(self._is_free)) < self._task_dim
        is_shared[self._varying_indices] = False
        #: The coordinates of z that belong to the shared parameters.
        self.shared_indices = is_shared[self._is_free].nonzero()[:, 0]
        coordinates = self._is_free.cumsum(0) - 1
        #: The coordinate of z of each standard deviation that is not fixed, by its index.
        self.sd_coordinates = {
            index: int(coordinates[self._task_dim + index])
            for index in range(len(names))
            if self._is_free[self._task_dim + index]
        }
        #: Whether the parameter of each coordinate of z has two bounds.
        self.is_bounded = (self._normalizer.high - self._normalizer.low).isfinite()[self._is_free]

    @property
    def coordinate_names(self) -> list[str]:
        """A description of each of the P coordinates, for error messages."""
        population = self.population
        varying = population.varying_names
        names = [
            *(
                f"the typical {name!r}" if name in varying else f"the shared {name!r}"
                for name in population.task.parameter_names
            ),
            *(f"the sd of {name!r}" for name in varying),
            *(f"the effect of {key[1]!r} on {key[0]!r}" for key in population.coefficient_priors),
            *(
                f"the correlation of {first!r} and {second!r}"
                for index, second in enumerate(varying if population.is_correlated else ())
                for first in varying[:index]
            ),
        ]
        return [name for name, is_free in zip(names, self._is_free, strict=True) if is_free]

    def _list_coefficient_priors(self, covariates: Tensor) -> list[Any]:
        theta = self._task_normalizer.sample_theta(_SPREAD_DRAW_COUNT, RandomStream(0))
        low, high = self.to_values(theta).quantile(theta.new_tensor(_SPREAD_LEVELS), 1)
        priors = []
        items = self.population.coefficient_priors.items()
        for ((name, column), prior), (index, column_index) in zip(
            items, self._coefficient_indices, strict=True
        ):
            if prior is None:
                sd = float((high - low)[index] / 2 / covariates[:, column_index].std())
                if not 0 < sd < torch.inf:
                    raise ValueError(
                        f"The effect of {column!r} on {name!r} has no default prior, since the "
                        "covariate is equal in all groups or the typical value is fixed. Remove "
                        f"it, or pass covariates={{{name!r}: {{{column!r}: prior}}}}."
                    )
                prior = Normal(0.0, sd)
            priors.append(prior)
        return priors

    def _list_correlation_priors(self) -> list[Beta]:
        """Return the priors of (1 + r) / 2 for the partial correlations r of an LKJ matrix.

        See Lewandowski, Kurowicka and Joe (2009), section 2.4.
        """
        if not self.population.is_correlated:
            return []
        count = len(self.bounds)
        columns = torch.tril_indices(count, count, -1)[1]
        shapes = _LKJ_CONCENTRATION + (count - 2 - columns) / 2
        return [Beta(shapes, shapes)]

    def sample_prior(self, count: int, stream: RandomStream) -> Tensor:
        """Draw points z, (count, P)."""
        z = self._normalizer.sample(count, stream)
        if self._task_normalizer.constrained is not None:
            z[:, : self._task_dim] = self._task_normalizer.sample(count, stream)
        return z[:, self._is_free]

    def _add_auxiliary_coordinates(self, z: Tensor) -> Tensor:
        if self.dim == len(self._is_free):
            return z
        return z.new_zeros(len(z), len(self._is_free)).masked_scatter_(self._is_free, z)

    def compute_log_prior(self, z: Tensor) -> Tensor:
        """Compute the unnormalized log prior: (S, P) -> (S,)."""
        z = self._add_auxiliary_coordinates(z)
        is_allowed = self._task_normalizer.flag_allowed(z[:, : self._task_dim])
        return self._normalizer.compute_log_prior(z).where(is_allowed, -torch.inf)

    def to_parameters(self, z: Tensor) -> PopulationParameters:
        """Map points z, (S, P), to the population's parameters."""
        count = len(self.bounds)
        sizes = [self._task_dim, count, len(self._coefficient_indices)]
        flat = self._normalizer.to_theta(self._add_auxiliary_coordinates(z))
        typical, sds, coefficients, levels = flat.split([*sizes, flat.shape[1] - sum(sizes)], 1)
        roots = torch.eye(count, dtype=z.dtype).repeat(len(z), 1, 1)
        if self.population.is_correlated:
            rows, columns = torch.tril_indices(count, count, -1)
            roots[:, rows, columns] = 2 * levels - 1
            remainders = (1 - roots[..., :-1].square()).cumprod(2).sqrt()
            roots[..., 1:] *= remainders
        return PopulationParameters(typical, sds, coefficients, roots)

    def compute_centers(self, parameters: PopulationParameters, covariates: Tensor) -> Tensor:
        """Return the values without random effects, (K, S, G), or (K, S, 1) without covariates."""
        centers = self.to_values(parameters.typical)[..., None]
        if not self._coefficient_indices:
            return centers
        centers = centers.repeat(1, 1, len(covariates))
        deviations = covariates - self.covariate_references
        pairs = zip(parameters.coefficients.T, self._coefficient_indices, strict=True)
        for coefficient, (index, column_index) in pairs:
            centers[index].addr_(coefficient, deviations[:, column_index])
        return centers

    def compute_precision(self, parameters: PopulationParameters) -> Tensor:
        """Return the inverse covariance of the effects, (K, K, S, 1)."""
        inverse = parameters.sds.reciprocal().diag_embed()
        if self.population.is_correlated:
            inverse = torch.linalg.solve_triangular(
                parameters.correlation_roots, inverse, upper=False
            )
        return (inverse.mT @ inverse).permute(1, 2, 0)[..., None].contiguous()

    def to_values(self, theta: Tensor) -> Tensor:
        """Map θ, (S, D), to the varying parameters on their own scales, (K, S)."""
        varying = theta[:, self._varying_indices]
        return varying.log().where(self._is_logarithmic, varying).T

    def to_group_theta(self, typical: Tensor, values: Tensor) -> Tensor:
        """Combine `typical`, (S, D), and the groups' `values`, (K, S, G), into θ, (S, G, D)."""
        theta = typical[:, None].repeat(1, values.shape[2], 1)
        parts = zip(self._varying_indices, values, self._is_logarithmic.tolist(), strict=True)
        for index, value, is_logarithmic in parts:
            theta[..., index] = value.exp() if is_logarithmic else value
        return theta
