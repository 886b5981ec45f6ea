"""The density and the draws of an untrained `RowEmulator`."""

import pytest
import torch

from sbi_cfmtr.data.parsing import parse_sets
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.surrogates import row_emulator
from sbi_cfmtr.surrogates.row_emulator import RowEmulator


@pytest.fixture(autouse=True)
def reduce_emulator_size(monkeypatch):
    monkeypatch.setattr(row_emulator, "_DEPTH", 1)


@pytest.fixture
def stream():
    return RandomStream(None)


def test_zero_scale_gives_linear_regression(stream):
    z = torch.randn(20_000, 2)
    noise_factor = torch.tensor([[0.5, 0.0], [0.4, 0.1]])
    x = (100 + z @ torch.tensor([[1.0, 2.0], [0.0, -1.0]]))[:, None]
    emulator = RowEmulator(z, parse_sets(x + torch.randn_like(x) @ noise_factor.T), 0)
    emulator.apply_scale(0.0)
    residuals = (emulator.sample_sets(z, x, stream) - x)[:, 0]
    assert residuals.mean(0).abs().max() < 0.02
    assert torch.allclose(residuals.T.cov(), noise_factor @ noise_factor.T, atol=0.015)


@pytest.mark.parametrize("missing_count", [0, 1])
def test_draws_follow_normalized_density(missing_count, stream):
    emulator = RowEmulator(torch.randn(500, 1), parse_sets(4 * torch.randn(500, 2)), 0)
    for layer in emulator.heads:
        layer.bias.data.normal_(0, 0.3)
    emulator.value_range *= 100
    axis = torch.linspace(-60, 60, 241)
    first_axis = torch.tensor([torch.nan]) if missing_count else axis
    grid = torch.cartesian_prod(first_axis, axis)[:, None]
    with torch.no_grad():
        z = torch.ones(len(grid), 1)
        loss = emulator.compute_training_loss(z, grid, padded=False, stream=stream)
    # The density is that of y divided by the width of the quantile range.
    scaled_spacing = (axis[1] - axis[0]) / emulator.quantile_range.diff(dim=0)[0]
    mass = (-loss).exp() * scaled_spacing[missing_count:].prod()
    assert float(mass.sum()) == pytest.approx(1, abs=0.01)
    draws = emulator.sample_sets(torch.ones(20_000, 1), grid[:1].expand(20_000, -1, -1), stream)
    assert (draws[..., 0].isnan() == bool(missing_count)).all()
    for is_in_event in (lambda y: y[:, 0, 1] > 2.25, lambda y: y[:, 0].nansum(1).abs() < 3.25):
        expected = float(mass[is_in_event(grid)].sum())
        assert float(is_in_event(draws).float().mean()) == pytest.approx(expected, abs=0.02)


def test_draws_preserve_integer_columns_designs_and_padding(stream):
    x = torch.cat([torch.rand(300, 4, 1), torch.poisson(torch.ones(300, 4, 1))], -1)
    x[::2, 2:] = torch.nan
    z = torch.randn(300, 2)
    draws = RowEmulator(z, parse_sets(x), 1).sample_sets(z, x, stream)
    assert torch.equal(draws[..., 0].nan_to_num(), x[..., 0].nan_to_num())
    assert torch.equal(draws.isnan(), x.isnan())
    assert set(draws[..., 1].nan_to_num().unique().tolist()) <= set(range(10))


def test_validation_loss_does_not_change_training_loss(stream):
    z = torch.randn(50, 2)
    x = torch.randn(50, 3, 1)
    emulator = RowEmulator(z, parse_sets(x), 0)
    losses = emulator.compute_validation_loss(z, x, padded=False, stream=stream)
    training_loss = emulator.compute_training_loss(z, x, padded=False, stream=stream)
    assert torch.equal(training_loss, losses[:, emulator.validation_scales.index(1.0)])
    assert not torch.equal(training_loss, losses[:, -1])
