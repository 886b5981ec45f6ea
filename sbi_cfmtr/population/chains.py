"""The state of C Markov chains over a population and its G groups, and their transitions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.errors import EmptySupportError
from ..numerics.random import RandomStream
from .bounded_normal import BoundedNormal
from .hierarchy import Hierarchy
from .likelihood import Likelihood

TARGET_ACCEPTANCE = 0.3
_MAX_INITIAL_ROUNDS = 200
_STEP_SIZE_LOG_SD = 0.5
#: Below this, groups are rounded to their centers, whose high density would attract the chains.
_MIN_RELATIVE_SD = 1e-13


class Point(NamedTuple):
    """The population's parameters. The last two axes of each tensor are the chain and the group.

    Attributes:
        z: Their coordinates, (P, C, 1).
        log_prior: The log prior of `z`, (C, 1).
        typical: The typical values and the shared parameters, (D, C, 1).
        centers: The groups' values without random effects, (K, C, G or 1).
        precision: The inverse covariance of the effects, (K, K, C, 1).
    """

    z: Tensor
    log_prior: Tensor
    typical: Tensor
    centers: Tensor
    precision: Tensor


class Groups(NamedTuple):
    """The groups' parameters.

    Attributes:
        values: The varying parameters, on the scale on which they vary, (K, C, G).
        log_prior: Their log density given the population, (C, G).
        log_likelihood: The log likelihood of each group, (C, G).
    """

    values: Tensor
    log_prior: Tensor
    log_likelihood: Tensor


class Chains:
    """Metropolis-Hastings chains, which start at prior draws with a positive likelihood.

    Args:
        hierarchy: The prior.
        covariates: The covariates of the groups, (G, number of covariate columns).
        likelihood: The likelihood of the groups.
        labels: The name of each group in error messages.
        chain_count: C.
        stream: The source of random numbers.

    Attributes:
        point: The population's parameters.
        groups: The groups' parameters.
        beta: The power of the likelihood.

    Raises:
        EmptySupportError: If no start is found at which every group has a positive likelihood.
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        covariates: Tensor,
        likelihood: Likelihood,
        labels: Sequence[str],
        chain_count: int,
        stream: RandomStream,
    ) -> None:
        self.hierarchy = hierarchy
        self.stream = stream
        self.beta = 1.0
        self._covariates = covariates
        self._likelihood = likelihood
        self.point: Point
        self.groups: Groups
        self._initialize_state(chain_count, labels)

    @property
    def z(self) -> Tensor:
        """The population's coordinates, (C, P)."""
        return self.point.z[..., 0].T

    def create_point(self, z: Tensor) -> Point:
        """Return the `Point` of the coordinates `z`, (C, P)."""
        parameters = self.hierarchy.to_parameters(z)
        centers = self.hierarchy.compute_centers(parameters, self._covariates)
        precision = self.hierarchy.compute_precision(parameters)
        resolution = _MIN_RELATIVE_SD * centers.abs().amax(2).T
        is_resolved = (precision[..., 0].diagonal() * resolution.square() < 1).all(1)
        log_prior = self.hierarchy.compute_log_prior(z).where(is_resolved, -math.inf)
        typical = parameters.typical.T[..., None]
        return Point(z.T[..., None], log_prior[:, None], typical, centers, precision)

    def create_group_prior(self, point: Point) -> BoundedNormal:
        """Return the distribution of the groups' values given the population's parameters."""
        return BoundedNormal(point.centers, point.precision, None, self.hierarchy.bounds)

    def sample_noise(self, *shape: int) -> Tensor:
        """Draw float64 standard normal numbers."""
        # The float32 generator is several times as fast, and proposals need no more digits.
        return torch.randn(shape, generator=self.stream.generator).double()

    def sample_step_factors(self) -> Tensor:
        """Draw a random factor for each chain's step size, (C, 1)."""
        return (_STEP_SIZE_LOG_SD * self.sample_noise(len(self.z), 1)).exp()

    def sample_differences(self, points: Tensor, count: int) -> Tensor:
        """Draw symmetric steps, (K, count, G), from (K, n, G) `points`. Some span two modes."""
        generator = self.stream.generator
        shape = (count, points.shape[2])
        first, second = torch.randint(points.shape[1], (2, 1, *shape), generator=generator)
        scales = (2 - 5 * torch.rand(shape, generator=generator)).clamp(max=0).exp()
        return scales * (points.take_along_dim(first, 1) - points.take_along_dim(second, 1))

    def update_groups(self, values: Tensor, log_proposal_ratio: Tensor) -> Tensor:
        """Accept or reject the proposed `values` for each group, and return the decisions, (C, G).

        `log_proposal_ratio` is the log of the reverse over the forward proposal density.
        """
        log_prior = self.create_group_prior(self.point).compute_log_prob(values)
        log_ratio = log_prior - self.groups.log_prior + log_proposal_ratio
        theta = self._compute_theta(self.point, values)
        log_likelihood = self._likelihood(theta, log_ratio.isfinite())
        log_ratio.add_(log_likelihood - self.groups.log_likelihood, alpha=self.beta)
        is_accepted = self.sample_thresholds(log_ratio.shape) < log_ratio
        self.groups = _merge(is_accepted, Groups(values, log_prior, log_likelihood), self.groups)
        return is_accepted

    def update_population(self, point: Point, values: Tensor, log_proposal_ratio: Tensor) -> Tensor:
        """Test M proposals for each chain in turn, and return which chains have moved, (C,).

        If M > 1, the proposals must be independent of the current population.

        Args:
            point: The population's parameters of M blocks of C proposals.
            values: The groups' values, (K, M C, G).
            log_proposal_ratio: The log of the reverse over the forward proposal density, with the
                Jacobian of the map that gave `values`, (M C,).
        """
        log_prior = self.create_group_prior(point).compute_log_prob(values)
        log_targets = log_prior.sum(1) + point.log_prior[:, 0] + log_proposal_ratio
        mask = log_targets.isfinite()[:, None].expand_as(log_prior)
        log_likelihood = self._likelihood(self._compute_theta(point, values), mask)
        log_targets.add_(log_likelihood.sum(1), alpha=self.beta)
        terms = self.groups.log_prior.add(self.groups.log_likelihood, alpha=self.beta)
        current = terms.sum(1) + self.point.log_prior[:, 0]
        chain_count = len(current)
        sources = torch.full((chain_count,), -1)
        thresholds = log_targets - self.sample_thresholds(log_targets.shape)
        columns = (log_targets, thresholds, torch.arange(len(log_targets)))
        for block in zip(*(column.split(chain_count) for column in columns), strict=True):
            log_target, threshold, indices = block
            is_accepted = current < threshold
            current = log_target.where(is_accepted, current)
            sources = indices.where(is_accepted, sources)
        has_moved = sources >= 0
        groups = Groups(values, log_prior, log_likelihood)
        if len(log_targets) > chain_count:
            point = _select_chains(point, sources.relu_())
            groups = _select_chains(groups, sources)
        self.replace_state(has_moved[:, None], point, groups)
        return has_moved

    def replace_state(self, mask: Tensor, point: Point, groups: Groups) -> None:
        """Move the chains where `mask`, (C, 1), is True to `point` and `groups`."""
        self.point = _merge(mask, point, self.point)
        self.groups = _merge(mask, groups, self.groups)

    def sample_thresholds(self, shape: torch.Size) -> Tensor:
        """Draw the logarithms of uniform numbers, which accepted log ratios exceed."""
        return torch.rand(shape, dtype=torch.float64, generator=self.stream.generator).log_()

    def evaluate_groups(self, point: Point, values: Tensor) -> Groups:
        """Return the `Groups` of `values`, (K, n, G), given n populations `point`."""
        log_prior = self.create_group_prior(point).compute_log_prob(values)
        log_likelihood = self._likelihood(self._compute_theta(point, values), log_prior.isfinite())
        return Groups(values, log_prior, log_likelihood)

    def compute_theta(self) -> Tensor:
        """Return the current parameters of all groups, (C, G, D)."""
        return self._compute_theta(self.point, self.groups.values)

    def set_likelihood(self, likelihood: Likelihood, log_likelihood: Tensor) -> None:
        """Replace the likelihood by one whose current values are `log_likelihood`, (C, G)."""
        self._likelihood = likelihood
        self.groups = self.groups._replace(log_likelihood=log_likelihood)

    def compute_log_likelihood(self, z: Tensor, values: Tensor) -> Tensor:
        """Compute the log likelihoods, (n, G), at `z`, (n, P), and `values`, (K, n, G)."""
        point = self.create_point(z)
        mask = point.log_prior.isfinite().expand(values.shape[1:])
        return self._likelihood(self._compute_theta(point, values), mask)

    def set_beta(self, beta: float) -> None:
        """Set the power of the likelihood."""
        self.beta = beta

    def copy_chains(self, sources: Tensor) -> None:
        """Replace each chain by a copy of the chain whose index is in `sources`, (C,)."""
        self.point = _select_chains(self.point, sources)
        self.groups = _select_chains(self.groups, sources)

    def _compute_theta(self, point: Point, values: Tensor) -> Tensor:
        return self.hierarchy.to_group_theta(point.typical[..., 0].T, values)

    def _initialize_state(self, chain_count: int, labels: Sequence[str]) -> None:
        """Redraw infeasible groups, and a chain's population once that stops reducing them."""
        shape = (len(self.hierarchy.bounds), chain_count, len(labels))
        point = self.create_point(self.hierarchy.sample_prior(chain_count, self.stream))
        log_zero = torch.full(shape[1:], -math.inf, dtype=torch.float64)
        groups = Groups(log_zero.expand(shape), log_zero, log_zero)
        was_feasible = torch.zeros(len(labels), dtype=torch.bool)
        stall_counts = torch.zeros(chain_count, 1)
        for _ in range(_MAX_INITIAL_ROUNDS):
            is_stalled = stall_counts >= 4
            fresh = self.create_point(self.hierarchy.sample_prior(chain_count, self.stream))
            point = _merge(is_stalled, fresh, point)
            is_pending = is_stalled | ~groups.log_likelihood.isfinite()
            values, log_prior = self.create_group_prior(point).from_normal(
                self.sample_noise(*shape)
            )
            theta = self._compute_theta(point, values)
            log_likelihood = self._likelihood(theta, is_pending & log_prior.isfinite())
            groups = _merge(is_pending, Groups(values, log_prior, log_likelihood), groups)
            was_feasible |= log_likelihood.isfinite().any(0)
            is_complete = groups.log_likelihood.isfinite().all(1, keepdim=True)
            if is_complete.all():
                break
            is_progressing = is_complete | log_likelihood.isfinite().any(1, keepdim=True)
            stall_counts = (stall_counts + 1).where(~(is_progressing | is_stalled), 0)
        if not is_complete.any():
            subject = "all groups together"
            if not was_feasible.all():
                subject = labels[int(was_feasible.int().argmin())]
            raise EmptySupportError(
                f"The likelihood of {subject} is zero at every one of "
                f"{_MAX_INITIAL_ROUNDS * chain_count:,} draws from the population's prior."
            )
        self.point = point
        self.groups = groups
        (indices,) = torch.where(is_complete[:, 0])
        self.copy_chains(indices[torch.arange(chain_count) % len(indices)])


def _select_chains[State: (Point, Groups)](state: State, indices: Tensor) -> State:
    """Return the chains of `state` at `indices`."""
    return type(state)(*(tensor.index_select(-2, indices) for tensor in state))


def _merge[State: (Point, Groups)](mask: Tensor, first: State, second: State) -> State:
    """Select `first` where `mask` is True, and otherwise `second`."""
    return type(first)(*(one.where(mask, other) for one, other in zip(first, second, strict=True)))
