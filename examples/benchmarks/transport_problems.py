"""Two test problems for maps, and exact draws of a two-dimensional posterior."""

import math

import torch
from torch import Tensor
from torch.distributions import Exponential, MultivariateNormal, Normal

from sbi_cfmtr import Task


def create_rotated_banana(angle: float) -> tuple[Task, Tensor]:
    """Create a task and a set whose posterior is z₁ ~ N(0.5, 0.8), z₂ ~ N(z₁², 0.2), rotated.

    The likelihood of an exponential observation of 0 equals its rate, so it can be any function.
    """
    rotation = torch.tensor(
        [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    )
    prior = MultivariateNormal(torch.zeros(2), torch.eye(2))

    def predict_log_rate(theta: Tensor, design: Tensor) -> Tensor:
        first, second = (theta @ rotation).T
        log_marginal = Normal(0.5, 0.8**0.5).log_prob(first)
        log_conditional = Normal(first**2, 0.2**0.5).log_prob(second)
        return (log_marginal + log_conditional - prior.log_prob(theta))[:, None]

    def create_noise(log_rate: Tensor, theta: Tensor) -> Exponential:
        return Exponential(log_rate.exp(), validate_args=False)

    return Task(prior, predict_log_rate, noise=create_noise, num_rows=1), torch.zeros(1, 1)


def create_stochastic_volatility(step_count: int, seed: int) -> tuple[Task, Tensor]:
    """Create a task and a set with stationary states z_t = 0.9 z_{t-1} + N(0, 0.5²), and
    observations d_t ~ N(0, exp z_t)."""
    times = torch.arange(step_count)
    covariance = 0.9 ** (times[:, None] - times).abs() * 0.5**2 / (1 - 0.9**2)
    task = Task(
        MultivariateNormal(torch.zeros(step_count), covariance),
        lambda theta, design: theta.gather(1, design[..., 0].long()),
        times,
        lambda state, theta: Normal(0, (state / 2).exp(), validate_args=False),
        num_rows=step_count,
    )
    _, sets = task.get_data(1, seed)
    return task, sets[0]


def compute_lag(component: int, inputs: tuple[int, ...]) -> int:
    """Return how many components before `component` the earliest of a map term's `inputs` lies.

    An input of component k is written k or ~k.
    """
    return max((component - max(index, ~index) for index in inputs), default=0)


def sample_grid_posterior(task: Task, x_o: Tensor, count: int, grid_size: int = 1500) -> Tensor:
    """Draw two standard normal parameters given `x_o`, from a grid of cells on [-4, 4]²."""
    centers = torch.cartesian_prod(*[8 * (torch.arange(grid_size) + 0.5) / grid_size - 4] * 2)
    log_density = task.log_likelihood(centers, x_o) + task.get_prior().log_prob(centers)
    cell_indices = log_density.double().softmax(0).multinomial(count, replacement=True)
    return centers[cell_indices] + 8 / grid_size * (torch.rand(count, 2) - 0.5)
