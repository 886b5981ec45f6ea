"""Reference pressures from independent finite-element solvers."""

import json
from pathlib import Path

import torch

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
#: Firedrake's pressures for the field `compute_log_kappa`, with `KAPPA_SIGMA_W`.
KAPPA_REFERENCE = json.loads((FIXTURE_DIRECTORY / "darcy_firedrake.json").read_text())
KAPPA_SIGMA_W = 0.05
#: Fields and pressures of the default task at fixed θ.
THETA_CASES = json.loads((FIXTURE_DIRECTORY / "darcy_kl.json").read_text())["cases"]


def compute_log_kappa(points):
    x, y = torch.as_tensor(points).T
    pi = torch.pi
    return (2 * pi * x).sin() * (pi * y).cos() + 0.8 * x * y - 0.5 * (3 * pi * x * y).cos()


def compute_max_error(task):
    """Compute the largest absolute error of the pressure over `THETA_CASES`."""
    errors = []
    for case in THETA_CASES:
        design = [[x, y, *case["e"]] for x, y in zip(case["x"], case["y"], strict=True)]
        pressure = task.forward([case["theta"]], design).flatten()
        errors.append((pressure - torch.tensor(case["u"])).abs().max())
    return max(errors)


def compute_relative_errors(task, reference_task, theta, resolution=33):
    """Compute the relative L² distance between two tasks' pressures, for each θ at a random e."""
    axis = (torch.arange(resolution) + 0.5) / resolution
    points = torch.cartesian_prod(axis, axis).expand(len(theta), -1, -1)
    design = torch.cat([points, torch.rand(len(theta), 1, 2).expand_as(points)], -1)
    actual = task.forward(theta, design)[..., 0]
    expected = reference_task.forward(theta, design)[..., 0]
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)
