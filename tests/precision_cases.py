"""Models and designs at magnitudes that float32 does not resolve."""

import torch

from sbi_cfmtr import GaussianNoise

JULIAN_DATE = 2_460_000.0
UNIX_TIME = 1.7e9
NOISE = GaussianNoise(0.1)
FLOAT32_MATRIX = torch.tensor([[1.0], [2.0]])


def create_time_sampler(origin, span):
    """Create a design function whose float64 times are uniform from `origin` over `span`."""
    return lambda *shape: origin + span * torch.rand(*shape, 1, dtype=torch.float64)


def predict_in_float32(theta, design):
    """Predict by a matrix product, which raises an error for float64 parameters."""
    return (theta @ FLOAT32_MATRIX)[:, None] + 0 * design
