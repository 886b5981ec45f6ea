"""Muon, SOAP and the assignment of parameters to optimizers."""

import json
from pathlib import Path

import pytest
import torch
from problems import PRIOR, create_trainer
from sbi.neural_nets import FlowMatchingConfig
from torch import nn
from trainer_support import SHALLOW_ARCHITECTURE

from sbi_cfmtr.data.parsing import parse_sets
from sbi_cfmtr.surrogates.row_emulator import RowEmulator
from sbi_cfmtr.training.optimizers import Muon, Soap, create_optimizers

GROUPS_PATH = Path(__file__).parent / "fixtures" / "commit-816bd10" / "optimizer-groups.json"


def create_model(name):
    theta = PRIOR.sample((50,))
    x = torch.randn(50, 4, 2)
    if name == "emulator":
        return RowEmulator(theta, parse_sets(x), 1)
    if name == "estimator":
        trainer = create_trainer(design_columns=1, architecture=None)
    else:
        config = FlowMatchingConfig(embedding_net=nn.Linear(40, 40))
        trainer = create_trainer(vf_estimator=config, architecture=SHALLOW_ARCHITECTURE)
        x = torch.randn(50, 40)
    return trainer.append_simulations(theta, x).train(steps=1)


@pytest.mark.parametrize("name", ["estimator", "user-embedding", "emulator"])
def test_optimizer_groups_and_parameter_order_match_stored_checkpoints(name):
    """Checkpoints index the state of each optimizer by the order of its parameters."""
    model = create_model(name)
    stored_keys = {tensor: key for key, tensor in model.state_dict(keep_vars=True).items()}
    groups = {
        type(optimizer).__name__: [
            [stored_keys[parameter] for parameter in group["params"]]
            for group in optimizer.param_groups
        ]
        for optimizer in create_optimizers(model, 1e-3, 0.1)
    }
    expected = json.loads(GROUPS_PATH.read_text())[name]
    assert list(groups.items()) == list(expected.items())


@pytest.mark.parametrize("output_count", [3, 400])
def test_soap_solves_least_squares_with_correlated_inputs(output_count):
    solution = torch.randn(output_count, 8)
    soap_weight = nn.Parameter(torch.zeros(output_count, 8))
    adam_weight = nn.Parameter(torch.zeros(output_count, 8))
    problems = [
        (soap_weight, Soap([soap_weight], lr=0.1, weight_decay=0.0)),
        (adam_weight, torch.optim.Adam([adam_weight], lr=0.1, betas=(0.9, 0.99))),
    ]
    step_count = 1500
    for step in range(step_count):
        inputs = torch.randn(16, 1) + 0.03 * torch.randn(16, 8)
        for weight, optimizer in problems:
            optimizer.zero_grad()
            (inputs @ (weight - solution).T).square().mean().backward()
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / step_count)
            optimizer.step()
    tolerance = 0.05 * solution.norm()
    assert (soap_weight - solution).norm() < tolerance < (adam_weight - solution).norm()


def test_muon_matches_torch_implementation():
    weight = nn.Parameter(torch.zeros(48, 32))
    expected = nn.Parameter(torch.zeros(48, 32))
    optimizers = [
        Muon([weight], lr=0.1, weight_decay=0.2),
        torch.optim.Muon([expected], 0.1, 0.2, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(4):
        weight.grad = torch.randn(48, 32)
        expected.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (weight - expected).norm() < 0.05 * expected.norm()
