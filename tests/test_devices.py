"""The GPU code path: always on a fake device, and on CUDA if it is available."""

from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from device_checks import DeviceChecks, FakeDeviceChecks, run_fake_device_checks
from problems import (
    assert_close_to,
    compute_line_posterior,
    create_trainer_from_task,
    train_posterior,
)

from sbi_cfmtr import load_posterior, refine

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def fake_device_tracebacks(cached_model, tmp_path_factory, forkserver_context):
    """The results of one subprocess, which all pytest workers share."""

    def run_checks():
        directory = tmp_path_factory.mktemp("fake-device")
        with ProcessPoolExecutor(1, forkserver_context) as executor:
            return executor.submit(run_fake_device_checks, directory).result()

    return cached_model("fake-device-tracebacks", run_checks)


@pytest.fixture(scope="module")
def cuda_checks():
    return DeviceChecks("cuda")


@pytest.mark.parametrize("name", FakeDeviceChecks.list_names())
def test_check_passes_on_fake_device(fake_device_tracebacks, name):
    assert fake_device_tracebacks[name] is None, fake_device_tracebacks[name]


@requires_cuda
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DeviceChecks.list_names())
def test_check_passes_on_cuda(cuda_checks, name):
    getattr(cuda_checks, name)()


@requires_cuda
def test_cpu_prior_trains_on_cuda_and_loads_on_cpu(task, x_o):
    posterior = train_posterior(task, 20_000, 500, device="cuda")
    exact, log_evidence = compute_line_posterior(x_o)
    draws = posterior.sample((4000,), x=x_o)
    assert draws.is_cuda
    assert_close_to(draws.cpu(), exact)
    assert refine(posterior, task, x_o).log_evidence == pytest.approx(log_evidence, abs=0.05)
    posterior.save("model")
    assert_close_to(load_posterior("model").sample((4000,), x=x_o), exact)


@requires_cuda
def test_cuda_graph_training_matches_exact_posterior(task, x_o):
    inference = create_trainer_from_task(task, 20_000, seed=0, device="cuda")
    inference.train(steps=500, seed=0, cuda_graph=True)
    draws = inference.build_posterior().sample((4000,), x=x_o)
    assert_close_to(draws.cpu(), compute_line_posterior(x_o)[0])
