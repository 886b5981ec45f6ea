"""The concentration of theophylline after an oral dose, with a limit of quantification."""

import math

import torch
from torch import Tensor
from torch.distributions import LogNormal

from sbi_cfmtr import CensoredNoise, GaussianNoise, Task


def predict_concentration(theta: Tensor, design: Tensor) -> Tensor:
    """Evaluate one compartment with first-order absorption: (B, 4), (B, N, 2) -> (B, N) mg/L."""
    ke, ka, clearance, _ = theta.split(1, dim=1)
    dose, hours = design.unbind(-1)
    amplitude = dose * ke * ka / (clearance * (ka - ke))
    return amplitude * (torch.exp(-ke * hours) - torch.exp(-ka * hours))


def sample_design(set_count: int, row_count: int) -> Tensor:
    """Sample one dose of 3 to 6 mg/kg for each subject, and times that are densest at first."""
    dose = 3 + 3 * torch.rand(set_count, 1).expand(-1, row_count)
    return torch.stack([dose, 25 * torch.rand(set_count, row_count) ** 2], -1)


task = Task(
    prior={
        "ke": LogNormal(-2.5, 0.5),
        "ka": LogNormal(0.5, 1.0),
        "clearance": LogNormal(-3.0, 0.5),
        "sigma": LogNormal(-0.5, 0.5),
    },
    forward=predict_concentration,
    design=sample_design,
    noise=CensoredNoise(GaussianNoise("sigma"), lower=1.0),
    num_rows=11,
    design_names=["Dose", "Time"],
    measured_names=["conc"],
    constant_design=["Dose"],
    derived={"half_life": lambda theta: math.log(2) / theta[:, 0]},
)
