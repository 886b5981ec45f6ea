"""An aquifer's conductivity k (m/day) and storage Ss (1/m), from drawdowns in a pumping test."""

import torch
from scipy.special import exp1
from torch import Tensor
from torch.distributions import ExpTransform, TransformedDistribution, Uniform

from sbi_cfmtr import GaussianNoise, Task

DISCHARGE = 788.0  # m³/day, as at Oude Korendijk
THICKNESS = 7.0  # m
MINUTES_PER_DAY = 1440


def predict_drawdown(theta: Tensor, design: Tensor) -> Tensor:
    """Evaluate the Theis solution: (B, 2) parameters and (B, N, 2) designs -> (B, N) meters."""
    conductivity, storage = theta.split(1, dim=1)
    distance, minutes = design.unbind(-1)
    u = distance**2 * storage / (4 * conductivity * (minutes / MINUTES_PER_DAY))
    return DISCHARGE / (4 * torch.pi * conductivity * THICKNESS) * torch.from_numpy(exp1(u.numpy()))


def sample_design(set_count: int, row_count: int) -> Tensor:
    """Sample measurements at 30 or 90 m from the pump, after 0.1 to 900 minutes."""
    distance = 30 + 60 * torch.randint(2, (set_count, row_count))
    minutes = 0.1 * 9000 ** torch.rand(set_count, row_count)
    return torch.stack([distance, minutes], -1)


def task(max_rows: int = 80) -> Task:
    """Create the task that the command line loads as `pumping_model.py:task`."""
    bounds = torch.tensor([[10, 1e-6], [300, 1e-3]])
    return Task(
        prior=TransformedDistribution(Uniform(*bounds.log()), ExpTransform()),
        forward=predict_drawdown,
        design=sample_design,
        noise=GaussianNoise(0.05),
        num_rows=(5, max_rows),
        parameter_names=["k", "Ss"],
        design_names=["distance_m", "time_min"],
        measured_names=["drawdown_m"],
    )
