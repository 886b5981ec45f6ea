"""The moves of the groups' values, given the population's parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..sampling.mixture import Mixture, fit_mixture
from .bounded_normal import BoundedNormal
from .chains import TARGET_ACCEPTANCE, Chains, Point
from .quadratic import Evaluations, Quadratics, fit_quadratics
from .straightening import Straightening

_MAX_STEP_SIZE = 2.0
#: The proposals have Student-t tails with this many degrees of freedom, or one more.
_DEGREES_OF_FREEDOM = 8
_DIFFERENTIAL_FRACTION = 0.1
_SHIFT_SCALE = 0.3
_MAX_COMPONENTS = 3
#: In nats of mean log density, beyond what a mixture gains by overfitting.
_MIN_GAIN = 0.3


class Archive(NamedTuple):
    """Earlier states of all chains.

    Attributes:
        z: The population's coordinates, (n, P).
        values: The groups' values, (K, n, G).
        log_likelihood: Their log likelihoods, (n, G).
    """

    z: Tensor
    values: Tensor
    log_likelihood: Tensor


class _GroupMixture(NamedTuple):
    """One mixture for each of the I groups at `indices`."""

    indices: Tensor
    mixture: Mixture

    def compute_log_prob(self, values: Tensor) -> Tensor:
        """Return the log densities of those groups: (K, n, G) -> (n, I)."""
        return self.mixture.log_prob(values[..., self.indices].permute(2, 1, 0)).T

    def propose(self, chains: Chains, values: Tensor) -> tuple[Tensor, Tensor]:
        """Redraw those groups in `values`, (K, M C, G), and add their log ratios, (M C, I)."""
        draws = self.mixture.sample(values.shape[1], chains.stream)
        values = values.index_copy(2, self.indices, draws.permute(2, 1, 0))
        current = self.compute_log_prob(chains.groups.values)
        return values, current.repeat(values.shape[1] // len(current), 1) - self.compute_log_prob(
            values
        )


class GroupKernel:
    """Moves all groups of `chains`, with an approximation of each one's conditional posterior."""

    def __init__(self, chains: Chains) -> None:
        self._chains = chains
        self._quadratics: Quadratics | None = None
        self._straightening = Straightening()
        self._earlier_values = chains.groups.values
        self._step_sizes = torch.ones_like(chains.groups.log_prior[0])
        self._irregular: _GroupMixture | None = None
        self._multimodal: _GroupMixture | None = None

    def fit(self, archive: Archive, straightening: Straightening, *, is_slow: bool) -> None:
        """Fit the proposals to `archive`.

        Args:
            archive: A few states of each chain.
            straightening: The coordinates of the shared parameters in the approximations.
            is_slow: Whether all groups get a mixture, since the population mixes slowly.
        """
        chains = self._chains
        self._earlier_values = archive.values
        self._straightening = straightening
        self._quadratics = fit_quadratics(self._evaluate_shifts(archive), chains.beta)
        # Small steps indicate a poor approximation, as for a group with several modes.
        (indices,) = torch.where((self._step_sizes < 1) | is_slow)
        self._irregular = None
        self._multimodal = None
        if not len(indices):
            return
        mixture = fit_mixture(
            archive.values[..., indices].permute(2, 1, 0), _MAX_COMPONENTS, chains.stream
        )
        self._irregular = _GroupMixture(indices, mixture)
        reference = self.create_conditional(chains.create_point(archive.z))
        log_prob = reference.compute_log_prob(archive.values)[:, indices]
        is_better = (self._irregular.compute_log_prob(archive.values) - log_prob).mean(
            0
        ) > _MIN_GAIN
        if is_better.any():
            fields = (field[is_better] for field in (mixture.weights, mixture.means, mixture.roots))
            self._multimodal = _GroupMixture(indices[is_better], Mixture(*fields))

    @property
    def has_multimodal_groups(self) -> bool:
        """Whether some group is fitted better by its mixture than by its conditional."""
        return self._multimodal is not None

    def redraw_multimodal_groups(self, values: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """Replace those groups in M C proposals, so that they can change modes with the population.

        Args:
            values: The proposed values, (K, M C, G).
            log_ratio: Their log proposal ratios, (M C, G).
        """
        assert self._multimodal is not None
        values, ratios = self._multimodal.propose(self._chains, values)
        return values, log_ratio.index_copy(1, self._multimodal.indices, ratios)

    def _select_shared(self, z: Tensor) -> Tensor:
        return self._straightening.to_straight(z)[:, self._chains.hierarchy.shared_indices]

    def _evaluate_shifts(self, archive: Archive) -> Evaluations:
        indices = self._chains.hierarchy.shared_indices
        shared = self._select_shared(archive.z)
        order = torch.randperm(len(shared), generator=self._chains.stream.generator)
        shifts = _SHIFT_SCALE * (shared[order] - shared)
        shifted = archive.log_likelihood
        if len(indices):
            y = self._straightening.to_straight(archive.z).index_add(1, indices, shifts)
            z, log_jacobian = self._straightening.from_straight(y)
            z = z.where(log_jacobian.isfinite()[:, None], archive.z)
            shifts = self._select_shared(z) - shared
            shifted = self._chains.compute_log_likelihood(z, archive.values)
        differences = shifted - archive.log_likelihood
        return Evaluations(archive.values, shared, shifts, archive.log_likelihood, differences)

    def create_conditional(self, point: Point) -> BoundedNormal:
        """Approximate the posterior of the groups' values given the population's `point`."""
        chains = self._chains
        if self._quadratics is None:
            return chains.create_group_prior(point)
        shared = self._select_shared(point.z[..., 0].T)
        return BoundedNormal(
            point.centers,
            point.precision.add(self._quadratics.precision, alpha=chains.beta),
            chains.beta * self._quadratics.compute_gradient(point.centers, shared),
            chains.hierarchy.bounds,
        )

    def move_by_conditional(self, *, is_adapting: bool) -> None:
        """Propose Crank-Nicolson steps for the approximate conditionals, or differences."""
        chains = self._chains
        current = chains.groups.values
        step_sizes = (self._step_sizes * chains.sample_step_factors()).clamp(max=1)
        reference = self.create_conditional(chains.point)
        noise, log_prob = reference.to_normal(current)
        noise, log_ratio = self._propose_noise(noise, step_sizes)
        values, proposed_log_prob = reference.from_normal(noise)
        fractions = (1 - self._step_sizes).clamp(_DIFFERENTIAL_FRACTION, 0.7)
        is_differential = torch.rand(log_prob.shape, generator=chains.stream.generator) < fractions
        steps = chains.sample_differences(self._earlier_values, len(log_prob))
        is_accepted = chains.update_groups(
            (current + steps).where(is_differential, values),
            (log_ratio + log_prob - proposed_log_prob).masked_fill_(is_differential, 0),
        )
        if is_adapting:
            errors = (is_accepted.double() - TARGET_ACCEPTANCE).masked_fill(is_differential, 0)
            self._step_sizes.mul_((2 * errors.mean(0)).exp()).clamp_(1e-8, _MAX_STEP_SIZE)

    def move_by_mixture(self) -> None:
        """Propose draws from a mixture for each group whose approximation is poor."""
        if self._irregular is None:
            return
        chains = self._chains
        values, ratios = self._irregular.propose(chains, chains.groups.values)
        log_ratio = torch.full_like(chains.groups.log_prior, -torch.inf)
        chains.update_groups(values, log_ratio.index_copy_(1, self._irregular.indices, ratios))

    def move_by_prior(self) -> None:
        """Propose new draws from the population, which can find modes that no chain has visited."""
        chains = self._chains
        noise = chains.sample_noise(*chains.groups.values.shape)
        values, log_prob = chains.create_group_prior(chains.point).from_normal(noise)
        chains.update_groups(values, chains.groups.log_prior - log_prob)

    def _propose_noise(self, noise: Tensor, step_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step from `noise`, (K, C, G), that is reversible for a Student-t distribution.

        Returns:
            The proposal, and its log proposal ratio relative to a standard normal density.
        """
        power = (_DEGREES_OF_FREEDOM + len(noise) + 1) // 2
        degrees_of_freedom = 2 * power - len(noise)
        # This sum of exponentials has the gamma distribution of the t distribution's precision.
        levels = torch.rand(power, *noise.shape[1:], generator=self._chains.stream.generator)
        gamma = levels.neg_().log1p_().sum(0).neg_()
        before = noise.square().sum(0).add_(degrees_of_freedom)
        scales = (before / (2 * gamma)).sqrt_().mul_(step_sizes)
        offsets = self._chains.sample_noise(*noise.shape).mul_(scales)
        noise = offsets.addcmul_(noise, (1 - step_sizes**2).sqrt())
        after = noise.square().sum(0).add_(degrees_of_freedom)
        return noise, (before - after).div_(2).add_((after / before).log_(), alpha=power)
