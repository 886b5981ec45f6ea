"""Data-parallel training, with process groups on the loopback interface."""

import json
import math
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from problems import (
    assert_close_to,
    compute_line_posterior,
    create_line_task,
    create_trainer_from_task,
    have_equal_weights,
    train_with_few_validations,
)
from trainer_support import SHALLOW_ARCHITECTURE, reduce_validation_sets

from sbi_cfmtr import load_posterior
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.training import surrogate_fit
from sbi_cfmtr.training.batches import Batch
from sbi_cfmtr.training.distributed import Ranks, create_loss_function

RANK_TIMEOUT_SECONDS = 200


class LinearModel(torch.nn.Linear):
    device = "cpu"

    def compute_training_loss(self, z, x, *, padded, stream):
        return (self(x) - z).square().sum(1)


def compute_gradient(model, batch, ranks):
    model.zero_grad()
    compute_loss = create_loss_function(model, ranks)
    compute_loss(batch, RandomStream(0)).backward()
    return model.weight.grad.clone()


def run_rank(rank):
    """Write the gradient errors and the trained model of `rank`, in a process of its own."""
    np.random.seed()  # Forked processes would otherwise share NumPy's state.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.FileStore("rendezvous", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    ranks = Ranks.from_process_group()
    torch.manual_seed(0)
    model = LinearModel(2, 1)
    z = torch.randn(5, 1)
    x = torch.randn(5, 2)
    errors = []
    for set_count in (5, 1):
        batch = Batch(z[:set_count], x[:set_count], padded=False)
        expected = compute_gradient(model, batch, Ranks())
        errors.append(float((compute_gradient(model, batch, ranks) - expected).abs().max()))
    Path(f"errors-{ranks.rank}").write_text(json.dumps(errors))

    inference = create_trainer_from_task(
        create_line_task(), 20_000, seed=0, architecture=SHALLOW_ARCHITECTURE
    )
    train_with_few_validations(inference, steps=300, seed=0, distributed=True, checkpoint="state")
    inference.build_posterior().save(f"model-{ranks.rank}")

    with (
        patch("sbi_cfmtr.inference.preparation.MIN_SURROGATE_STEP_COUNT", 1),
        patch.multiple(surrogate_fit, _MAX_KL_BOUND=math.inf, _NEGLIGIBLE_KL_BOUND=math.inf),
        reduce_validation_sets(),
    ):
        inference.train(steps=6, distributed=True)
    inference.build_posterior().save(f"surrogate-model-{ranks.rank}")
    torch.distributed.destroy_process_group()


@pytest.mark.distributed
def test_two_ranks_compute_full_batch_gradient_and_equal_models(forkserver_context, x_o):
    """`test_cli_train.py` tests the start of ranks by torchrun."""
    processes = [forkserver_context.Process(target=run_rank, args=(rank,)) for rank in (0, 1)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(RANK_TIMEOUT_SECONDS)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    for rank in (0, 1):
        assert max(json.loads(Path(f"errors-{rank}").read_text())) < 1e-6
    samples = [load_posterior(f"model-{rank}").sample((4000,), x_o, seed=0) for rank in (0, 1)]
    assert torch.equal(*samples)
    first, second = (load_posterior(f"surrogate-model-{rank}") for rank in (0, 1))
    assert have_equal_weights(first.surrogate, second.surrogate)
    assert have_equal_weights(first.estimator, second.estimator)
    assert_close_to(samples[0], compute_line_posterior(x_o)[0], 0.3, 0.2)


def test_normalizer_buffers_are_not_broadcast(posterior, x_o, monkeypatch):
    estimator = posterior.estimator.train().requires_grad_()
    broadcast_pointers = set()

    def record_broadcast(group, tensors, *_):
        broadcast_pointers.update(tensor.data_ptr() for tensor in tensors)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, "_broadcast_coalesced", record_broadcast)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        compute_loss = create_loss_function(estimator, Ranks(rank=0, world_size=2))
        batch = Batch(torch.randn(4, 2), x_o.expand(4, -1, -1), padded=False)
        compute_loss(batch, RandomStream(0)).backward()
    finally:
        torch.distributed.destroy_process_group()
    cpu_pointers = {buffer.data_ptr() for buffer in estimator.normalizer.buffers()}
    assert cpu_pointers
    assert cpu_pointers.isdisjoint(broadcast_pointers)
    assert {parameter.data_ptr() for parameter in estimator.parameters()} <= broadcast_pointers
