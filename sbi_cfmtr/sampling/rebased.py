"""Tempering from an approximation of the posterior instead of the prior."""

import math
from dataclasses import replace

from torch import Tensor

from ..numerics.subspace import Projection
from .importance import select_central_values
from .mixture import Mixture
from .particles import Particles
from .target import Target

_PROBE_COUNT = 256


class RebasedTarget(Target):
    """The same posterior and evidence, factored as q × (posterior / q) for an initial density q.

    Args:
        target: The posterior, which must have no basis. It counts the solves.
        initial_density: The density q, which replaces the prior, a batch of one.
    """

    def __init__(self, target: Target, initial_density: Mixture) -> None:
        self.normalizer = target.normalizer
        self.dim = target.dim
        self.stream = target.stream
        self.basis = None
        self.projection = Projection(None)
        self._target = target
        self._initial_density = initial_density
        probes = self.sample_prior(_PROBE_COUNT)
        self._reference_log_prior = select_central_values(target.compute_log_prior(probes))
        log_likelihood = target.evaluate(probes, self._reference_log_prior)[1]
        best = log_likelihood.topk(_PROBE_COUNT // 2).indices
        target.update_precision(probes[best], log_likelihood[best])

    def sample_prior(self, *shape: int) -> Tensor:
        return self._initial_density.sample(math.prod(shape), self.stream).view(*shape, self.dim)

    def compute_log_prior(self, z: Tensor) -> Tensor:
        return self._initial_density.log_prob(z.reshape(1, -1, self.dim)).view(z.shape[:-1])

    def compute_log_likelihood(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.evaluate(z, self._reference_log_prior, mask)[1]

    def evaluate(
        self, z: Tensor, reference_log_prior: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        initial_log_prob = self.compute_log_prior(z)
        log_prior, log_likelihood = self._target.evaluate(z, self._reference_log_prior, mask)
        return initial_log_prob, log_prior + log_likelihood - initial_log_prob

    def update_precision(self, z: Tensor, log_likelihood: Tensor, beta: float = 1.0) -> bool:
        """Keep the dtype, which was selected near the posterior."""
        return False

    def restore_particles(self, particles: Particles) -> Particles:
        """Return particles at β = 1 in terms of the original prior and likelihood."""
        log_prior = self._target.compute_log_prior(particles.z)
        log_likelihood = particles.log_density - log_prior
        return replace(
            particles, target=self._target, log_prior=log_prior, log_likelihood=log_likelihood
        )
