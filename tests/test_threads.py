"""Training and inference on worker threads: gradients, reproducibility and torch's thread count."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from problems import PRIOR, create_trainer, create_trainer_from_task, have_equal_weights
from sbi.neural_nets import FlowMatchingConfig
from trainer_support import MINIMAL_ARCHITECTURE, InterruptingTracker, reduce_validation_sets

from sbi_cfmtr import check_observation, rank_designs, refine, sample_posterior
from sbi_cfmtr.data.parsing import parse_sets
from sbi_cfmtr.flow.folded_field import FoldedField
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.numerics.threads import (
    get_thread_count,
    run_jobs,
    select_threading,
    use_worker_threads,
)
from sbi_cfmtr.surrogates.row_emulator import RowEmulator
from sbi_cfmtr.training.batches import Batch
from sbi_cfmtr.training.distributed import Ranks
from sbi_cfmtr.training.settings import TrainingSettings
from sbi_cfmtr.training.step import TrainingStep

TIMEOUT_SECONDS = 30
THREAD_COUNT = 3


@contextmanager
def set_thread_count(thread_count=THREAD_COUNT):
    """Set torch's thread count in a block, which must be short, since OpenMP's threads spin."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
        assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(previous_count)


def enable_sharding():
    """Return a context in which even a small batch has one shard for each thread."""
    return patch("sbi_cfmtr.training.step._MIN_SHARDED_WORK", 1e-3)


@reduce_validation_sets()
def train_estimator(task, thread_count, tracker=None):
    inference = create_trainer_from_task(
        task, 100, seed=0, architecture=MINIMAL_ARCHITECTURE, tracker=tracker
    )
    interval_patch = patch("sbi_cfmtr.training.loop._MIN_VALIDATION_INTERVAL", 2)
    with interval_patch, set_thread_count(thread_count):
        return inference, inference.train(steps=4, seed=0)


@set_thread_count()
def test_jobs_run_concurrently_with_one_torch_thread_each():
    barrier = threading.Barrier(THREAD_COUNT, timeout=TIMEOUT_SECONDS)

    def create_job(index):
        def run_job():
            barrier.wait()
            return index, torch.get_num_threads(), threading.current_thread()

        return run_job

    with use_worker_threads():
        results = run_jobs([create_job(index) for index in range(THREAD_COUNT)])
    indices, torch_thread_counts, threads = zip(*results, strict=True)
    assert indices == (0, 1, 2)
    assert torch_thread_counts == (1, 1, 1)
    assert threads[0] is threading.current_thread()
    assert not any(thread.is_alive() for thread in threads[1:])


@set_thread_count()
def test_interrupt_waits_for_running_job_and_restores_thread_count():
    has_started = threading.Event()
    has_finished = threading.Event()

    def interrupt():
        has_started.wait(TIMEOUT_SECONDS)
        raise KeyboardInterrupt

    def run_slow_job():
        has_started.set()
        has_finished.wait(0.05)
        has_finished.set()

    with pytest.raises(ZeroDivisionError), use_worker_threads():  # noqa: PT012
        with pytest.raises(KeyboardInterrupt):
            run_jobs([interrupt, run_slow_job])
        assert has_finished.is_set()
        run_jobs([int, lambda: 1 / 0])
    assert get_thread_count() == 1


def test_unequal_shards_sum_to_full_batch_gradient():
    batch = Batch(torch.randn(20, 2), torch.randn(20, 3, 2), padded=False)
    model = RowEmulator(batch.z, parse_sets(batch.x), 1)  # Its loss of real values is not random.
    step = TrainingStep(model, TrainingSettings(1, 0, 20, 1.0, 0.1, 1, None), 0.0, Ranks())
    with patch("sbi_cfmtr.numerics.precision.has_bfloat16", return_value=False):
        expected = model.compute_training_loss(*batch[:2], padded=False, stream=RandomStream(0))
        expected_gradients = torch.autograd.grad(expected.mean(), list(model.parameters()))
        with enable_sharding(), set_thread_count(), use_worker_threads():
            loss = step.update_weights(batch, 0.0, RandomStream(0))
    torch.testing.assert_close(loss, expected.mean())
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected_gradients)


def test_seeded_training_depends_only_on_shard_count(task):
    _, unsharded = train_estimator(task, 2)
    with enable_sharding():
        assert have_equal_weights(train_estimator(task, 1)[1], unsharded)
        _, sharded = train_estimator(task, 2)
        with pytest.warns(UserWarning, match="interrupted"):
            inference, _ = train_estimator(task, 2, InterruptingTracker(2))
        with set_thread_count(2):
            assert have_equal_weights(inference.train(resume_training=True), sharded)
    assert not have_equal_weights(sharded, unsharded)


def test_embedding_net_runs_on_calling_thread():
    calls = set()
    net = torch.nn.Linear(4, 4)
    net.register_forward_hook(
        lambda *_: calls.add((threading.get_ident(), torch.get_num_threads()))
    )
    inference = create_trainer(
        vf_estimator=FlowMatchingConfig(embedding_net=net), architecture=MINIMAL_ARCHITECTURE
    )
    inference.append_simulations(PRIOR.sample((20,)), torch.randn(20, 4))
    with enable_sharding(), set_thread_count(2):
        inference.train(steps=1)
    assert calls == {(threading.get_ident(), 1)}


@pytest.mark.parametrize(
    ("device", "world_size", "input_shape"), [("cpu", 1, (32, 32)), ("cpu", 2, ()), ("cuda", 1, ())]
)
def test_large_inputs_ranks_and_gpus_keep_torch_threads(device, world_size, input_shape):
    with set_thread_count(), select_threading(device, world_size, input_shape):
        assert (torch.get_num_threads(), get_thread_count()) == (THREAD_COUNT, 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_draws_and_densities_do_not_depend_on_thread_count(posterior, task, mode):
    theta, x = task.get_data(40, seed=0)

    @mode()
    def evaluate_posterior():
        draws = posterior.sample((5000,), x[0], seed=0)
        return [
            draws,
            posterior.log_prob(draws, x[0]),
            posterior.sample_batched((300,), x, seed=0),
            posterior.log_prob_batched(theta, x),
        ]

    expected = evaluate_posterior()
    with set_thread_count():
        torch.testing.assert_close(evaluate_posterior(), expected, rtol=0, atol=0)


def test_density_gradient_passes_through_worker_threads(posterior, x_o):
    theta = posterior.sample((3000,), x_o, seed=0).requires_grad_()

    def compute_gradient():
        return torch.autograd.grad(
            posterior.log_prob(theta, x_o, track_gradients=True).sum(), theta
        )

    expected = compute_gradient()
    with set_thread_count():
        torch.testing.assert_close(compute_gradient(), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda posterior, task, x_o: refine(posterior, task, x_o, 100),
        lambda posterior, task, x_o: sample_posterior(task, x_o, 100),
        lambda posterior, task, x_o: check_observation(posterior, task, x_o),
        lambda posterior, task, x_o: rank_designs(posterior, task, x_o, [[0.5]], exact=False),
    ],
)
def test_inference_starts_no_openmp_threads(posterior, task, x_o, call):
    thread_counts = set()

    def patch_method(owner, name):
        method = getattr(owner, name)

        def record_thread_count(*args, **kwargs):
            thread_counts.add(torch.get_num_threads())
            return method(*args, **kwargs)

        return patch.object(owner, name, record_thread_count)

    with (
        set_thread_count(),
        patch_method(type(task), "call_model"),
        patch_method(FoldedField, "to_warped"),
    ):
        call(posterior, task, x_o)
    assert thread_counts == {1}
