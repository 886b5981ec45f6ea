"""The likelihood of each group, approximated as the network's posterior over its prior."""

import torch
from torch import Tensor

from ..data.sets import Sets
from ..numerics.random import RandomStream
from ..posteriors.set_posterior import SetPosterior
from .gaussian_mixtures import GaussianMixtures, fit_gaussian_mixtures, invert_root

#: The likelihood is constant beyond this |z|, where the network has seen almost no simulation.
_MAX_ABS_Z = 4.0
#: The draws for each coefficient of a quadratic in z, for all components and for one.
_DRAWS_PER_TERM = 32
_DRAWS_PER_COMPONENT_TERM = 8
_MIN_DRAW_COUNT = 256
_MAX_DRAW_COUNT = 4096
_MAX_COMPONENT_COUNT = 4
_STORED_DRAW_COUNT = 64
_ELEMENTS_PER_CHUNK = 1 << 22


class NetworkLikelihood:
    """The likelihoods q(θ | group) / p₀(θ) of G groups, for a network q trained under the prior p₀.

    Each q is a Gaussian mixture that is fitted to the network's draws of z. Unlike importance
    weights of these draws, it does not degenerate for shared parameters or small sds.

    Args:
        posterior: The network.
        sets: The rows of the groups, within its training range.
        stream: The source of the draws.

    Attributes:
        posterior: The `posterior` argument.
        mixtures: The densities of the coordinates of z that are not auxiliary.
        entropies: The mean of minus their logarithm over the network's draws, (G,).
        draws: Some of the network's draws of z, (G, n, D).
        solve_count: The number of groups that were simulated to check the network.
    """

    def __init__(self, posterior: SetPosterior, sets: Sets, stream: RandomStream) -> None:
        self.posterior = posterior
        self.solve_count = 0
        normalizer = posterior.normalizer
        free_count = int((~normalizer.is_auxiliary).sum())
        term_count = (free_count + 1) * (free_count + 2) // 2
        draw_count = 1 << (_DRAWS_PER_TERM * term_count - 1).bit_length()
        draw_count = min(max(draw_count, _MIN_DRAW_COUNT), _MAX_DRAW_COUNT)
        component_count = draw_count // (_DRAWS_PER_COMPONENT_TERM * term_count)
        component_count = min(max(component_count, 1), _MAX_COMPONENT_COUNT)
        noise = _sample_sobol_noise(draw_count, len(normalizer.low), stream)
        chunk_indices = torch.arange(len(sets)) // max(1, _ELEMENTS_PER_CHUNK // noise.numel())
        chunks = []
        for index in range(int(chunk_indices[-1]) + 1):
            z = _sample_network(posterior, sets.select_sets(chunk_indices == index), noise, stream)
            points = normalizer.select_free_coordinates(z)
            mixtures = fit_gaussian_mixtures(points, component_count, stream)
            entropies = -mixtures.compute_log_prob(points).mean(1)
            chunks.append((z[:, :_STORED_DRAW_COUNT].clone(), entropies, *mixtures))
        self.draws, self.entropies, *fields = map(torch.cat, zip(*chunks, strict=True))
        self.mixtures = GaussianMixtures(*fields)

    def __call__(self, theta: Tensor, mask: Tensor) -> Tensor:
        """Implement `Likelihood`."""
        normalizer = self.posterior.normalizer
        mask = mask & theta.isfinite().all(2)
        z = self.to_normal(theta.nan_to_num(0.0, 0.0, 0.0))
        points = normalizer.select_free_coordinates(z).transpose(0, 1)
        log_ratio = self.mixtures.compute_log_prob(points).T - normalizer.compute_log_prior(z)
        return log_ratio.where(mask & log_ratio.isfinite(), -torch.inf)

    def to_normal(self, theta: Tensor) -> Tensor:
        """Map θ to the network's z, limited to the range of its simulations: (..., D)."""
        return self.posterior.normalizer.to_normal(theta).clamp(-_MAX_ABS_Z, _MAX_ABS_Z)

    def add_solves(self, count: int) -> None:
        """Add `count` to `solve_count`."""
        self.solve_count += count


def _sample_sobol_noise(count: int, dim: int, stream: RandomStream) -> Tensor:
    """Return quasi-random normal points whose mean and covariance are exact, (count, dim)."""
    engine = torch.quasirandom.SobolEngine(dim, scramble=True, seed=stream.sample_seed())
    noise = torch.special.ndtri(engine.draw(count, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))
    noise -= noise.mean(0)
    return noise @ invert_root(noise.T @ noise / count).T


def _sample_network(
    posterior: SetPosterior, sets: Sets, noise: Tensor, stream: RandomStream
) -> Tensor:
    """Map `noise`, (n, D), to draws of z, (G, n, D).

    Each group gets a random rotation of it, so that its sampling error does not add over groups.
    """
    dim = noise.shape[1]
    matrices = torch.randn(len(sets), dim, dim, generator=stream.generator, dtype=noise.dtype)
    rotations, triangles = torch.linalg.qr(matrices)
    rotated = noise @ (rotations * triangles.diagonal(dim1=1, dim2=2).sign()[:, None])
    z = posterior.create_flow(sets).sample(rotated.float().to(posterior.compute_device))
    return z.cpu().double()
