"""The rules that adapt a loop's length and decay, and the head's loss for two scales."""

import math

import pytest
import torch
from problems import PRIOR, create_trainer, have_equal_weights
from trainer_support import MINIMAL_ARCHITECTURE

from sbi_cfmtr.flow.losses import compute_head_loss
from sbi_cfmtr.training import loop, schedule, settings
from sbi_cfmtr.training.schedule import Schedule, SchedulePolicy

POSTERIOR_POLICY = SchedulePolicy(2, adapts_length=True, is_posterior_loss=True)


def follow_schedule(policy, planned_step_count, compute_losses):
    """Return the final schedule of a loop that validates every 100 steps."""
    current = Schedule(planned_step_count)
    for step in range(100, 100_000, 100):
        current = policy.update_schedule(current, step, planned_step_count, compute_losses(step))
        if step >= current.end_step:
            break
    return current


@pytest.mark.parametrize(
    ("excess_loss", "noise_sd", "expected_end_step"),
    [(0.0, 0.01, 1200), (5.0, 0.01, 4800), (500.0, 0.01, 20_000), (0.0, 3.0, 20_000)],
    ids=["flat", "converging", "improving", "noisy"],
)
def test_loop_is_shortened_only_after_convergence(excess_loss, noise_sd, expected_end_step):
    set_losses = torch.randn(500, 1)

    def compute_losses(step):
        noise = noise_sd * torch.randn(500, 1)
        return set_losses + excess_loss / step + noise - noise.mean()

    assert follow_schedule(POSTERIOR_POLICY, 20_000, compute_losses).end_step == expected_end_step


@pytest.mark.parametrize(
    ("width", "flow_gain", "overrides", "expected"),
    [
        (0.3, 0.0, {"has_generated_sets": True}, (1000, False)),
        (0.3, 2.0, {"has_generated_sets": True}, (4000, False)),
        (0.3, 2.0, {}, (1000, False)),
        (1e-3, 0.0, {}, (4000, True)),
        (1e-3, 0.0, {"adapts_length": False}, (1000, True)),
    ],
)
def test_narrow_or_non_gaussian_posterior_extends_loop(width, flow_gain, overrides, expected):
    entropies = 2 * math.log(width * math.sqrt(2 * math.pi * math.e)) + torch.zeros(500, 1)

    def compute_losses(step):
        return entropies + 100 / step + torch.tensor([0, flow_gain])

    final = follow_schedule(POSTERIOR_POLICY._replace(**overrides), 1000, compute_losses)
    assert (final.end_step, final.is_narrow) == expected


def test_shortened_training_completes_decay_and_resumes(snapshots, monkeypatch):
    monkeypatch.setattr(schedule, "_MIN_REFERENCE_STEP", 4)
    monkeypatch.setattr(schedule, "_CONVERGENCE_TOLERANCE", math.inf)
    monkeypatch.setattr(loop, "_compute_validation_interval", lambda *_: 4)
    rate_factors = []

    def record_rate_factor(*arguments):
        rate_factors.append(settings.compute_learning_rate_factor(*arguments))
        return rate_factors[-1]

    monkeypatch.setattr(schedule, "compute_learning_rate_factor", record_rate_factor)
    theta = PRIOR.sample((200,))
    x = theta + torch.randn_like(theta)

    def train_estimator(**arguments):
        inference = create_trainer(architecture=MINIMAL_ARCHITECTURE)
        return inference.append_simulations(theta, x).train(emulate=False, **arguments)

    expected = train_estimator(checkpoint="state")
    assert len(rate_factors) == 12
    # The warm-up follows the shorter length, and the decay starts from 99% of the planned steps.
    assert rate_factors[8:] == pytest.approx([1.0, 0.93, 0.62, 0.31])
    for path in list(snapshots):
        assert have_equal_weights(train_estimator(checkpoint=path, resume_training=True), expected)
    rate_factors.clear()
    train_estimator(steps=16)
    assert len(rate_factors) == 16


@pytest.mark.parametrize("dim", [1, 3, 16])
def test_head_loss_of_gaussian_points_is_gaussian_loss(dim):
    u = 1.5 * torch.randn(192, 1, dim)
    gaussian_loss = u.square().sum((1, 2)) / 2
    torch.testing.assert_close(compute_head_loss(gaussian_loss, u), 0.4 * gaussian_loss)


def test_head_loss_is_minimal_at_narrow_component():
    points = torch.cat([0.05 * torch.randn(100, 1, 2), 0.3 + 1.3 * torch.randn(100, 1, 2)])
    center = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([center], lr=0.005)
    for _ in range(30):
        optimizer.zero_grad()
        u = points - center - 0.1
        compute_head_loss(u.square().sum((1, 2)) / 2, u).mean().backward()
        optimizer.step()
    assert (center + 0.1).abs().max() < 0.02  # The mean of all points is 0.15.


@pytest.mark.parametrize(
    ("precedes_emulation", "loss_increase", "validation_count", "set_count", "expected"),
    [
        (True, 0.1, 4, 500, True),
        (False, 0.1, 4, 500, False),
        (True, 0.1, 3, 500, False),
        (True, 0.05, 10, 500, False),
        (True, 0.1, 10, 25, False),
    ],
)
def test_only_clear_overfitting_ends_loop(
    precedes_emulation, loss_increase, validation_count, set_count, expected
):
    policy = POSTERIOR_POLICY._replace(precedes_emulation=precedes_emulation)
    assert policy.should_end_loop(loss_increase, validation_count, set_count) == expected
