"""The warp, and the mapping from attribute names to stored keys."""

import copy
import pickle

import pytest
import torch
from torch import nn

from sbi_cfmtr.networks.stored_names import register_stored_names
from sbi_cfmtr.networks.warp import MAX_BLEND, Warp


def test_warp_inverse_and_slope_are_correct_for_all_blends():
    warp = Warp(torch.linspace(0, MAX_BLEND, 19)[None, None])
    z = torch.linspace(-8, 8, 801)[None, :, None].repeat(1, 1, 19).requires_grad_()
    assert torch.allclose(warp.compute_inverse(warp(z)), z, atol=1e-4)
    (expected_slope,) = torch.autograd.grad(warp(z).sum(), z)
    assert torch.allclose(warp.compute_slope(z), expected_slope, atol=1e-5)


def create_module_with_stored_names():
    inner = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("first", "first_copy")})
    inner.register_buffer("count", torch.randn(1))
    register_stored_names(inner, {"first": "a", "count": "b"})
    outer = nn.ModuleDict({"inner": inner, "first": nn.Linear(1, 1, bias=False)})
    register_stored_names(outer, {"inner": "c"})
    return outer


@pytest.mark.parametrize(
    "copy_module",
    [lambda module: module, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))],
    ids=["original", "deepcopy", "pickle"],
)
def test_state_dict_round_trips_through_stored_names(copy_module):
    source = copy_module(create_module_with_stored_names())
    state = source.state_dict()
    expected_keys = ["c.b", "c.a.weight", "c.first_copy.weight", "first.weight"]
    assert list(state) == expected_keys
    target = copy_module(create_module_with_stored_names())
    target.load_state_dict(state)
    assert list(state) == expected_keys
    assert target.inner.count == source.inner.count
    assert target.inner.first.weight == source.inner.first.weight
