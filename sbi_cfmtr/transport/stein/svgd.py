"""Stein variational gradient descent (Liu and Wang 2016)."""

from collections.abc import Iterator

import torch

from ...sampling.target import Target
from ..settings import SteinSettings
from .initialization import initialize_by_resampling
from .kernel import SteinField
from .state import SteinState, move_particles

_INITIAL_LEARNING_RATE = 0.1
_ADAM_BETAS = (0.9, 0.99)


def iterate_svgd(target: Target, settings: SteinSettings) -> Iterator[SteinState]:
    """Yield the initial state and that after each Adam step, with the median heuristic."""
    z = initialize_by_resampling(target, settings.num_particles)
    derivatives = target.compute_derivatives(z)
    # Adam updates a tensor of zeros, since `move_particles` may reject a particle's step.
    step = torch.zeros_like(z)
    optimizer = torch.optim.Adam([step], betas=_ADAM_BETAS, maximize=True)
    for iteration in range(settings.max_iterations + 1):
        scores = derivatives.gradient + target.compute_prior_gradient(z)
        field = SteinField.from_particles(z, scores)
        spread = float(field.compute_variance_ratios().mean())
        yield SteinState(z, field.compute_residual(), spread)

        decay = (1 - iteration / settings.max_iterations) ** 2
        optimizer.param_groups[0]["lr"] = _INITIAL_LEARNING_RATE * decay
        step.zero_()
        step.grad = field.gradient
        optimizer.step()
        z, derivatives, _ = move_particles(target, z, derivatives, step)
