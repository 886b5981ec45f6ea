"""The Firedrake backend. `make test-firedrake` runs these tests, which fail without Firedrake."""

import numpy as np
import pytest
import torch
from darcy_cases import (
    KAPPA_REFERENCE,
    KAPPA_SIGMA_W,
    compute_log_kappa,
    compute_max_error,
    compute_relative_errors,
)
from problems import create_trainer_from_task
from sbi_cfmtr_simulators.darcy.field import compute_boundary_pressure
from sbi_cfmtr_simulators.darcy.finite_element import VariationalProblem

from sbi_cfmtr import get_task

pytestmark = pytest.mark.firedrake


def test_pressure_matches_independent_solver():
    assert compute_max_error(get_task("darcy", backend="firedrake")) < 1e-5


def test_pressure_for_fixed_kappa_matches_stored_values():
    problem = VariationalProblem(64)
    x, y = torch.from_numpy(problem.nodes).T
    log_kappa = compute_log_kappa(problem.nodes).numpy()
    points = np.asarray(KAPPA_REFERENCE["points"])
    for case in KAPPA_REFERENCE["cases"]:
        centers = torch.tensor([case["e1"], case["e2"]])
        left, right = compute_boundary_pressure(y, centers, KAPPA_SIGMA_W)
        actual = problem.compute_pressure(log_kappa, left.where(x < 0.5, right).numpy(), points)
        assert np.allclose(actual, case["u"], atol=1e-5)


def test_quadratic_elements_converge_at_third_order():
    # With κ = exp(ax), exp(rx) cos(πy) is a solution if r² + ar = π².
    a = 3.0
    r = (-a + np.sqrt(a**2 + 4 * np.pi**2)) / 2
    points = np.random.default_rng(0).random((2000, 2))

    def evaluate_solution(xy):
        return np.exp(r * xy[:, 0]) * np.cos(np.pi * xy[:, 1])

    def compute_error(mesh_size):
        problem = VariationalProblem(mesh_size)
        nodes = problem.nodes
        actual = problem.compute_pressure(a * nodes[:, 0], evaluate_solution(nodes), points)
        return np.linalg.norm(actual - evaluate_solution(points))

    errors = [compute_error(mesh_size) for mesh_size in (8, 16, 32)]
    assert -np.diff(np.log2(errors)) == pytest.approx([3, 3], abs=0.2)


def test_backends_agree_on_prior_draws():
    spectral_task = get_task("darcy")
    firedrake_task = get_task("darcy", backend="firedrake")
    assert compute_relative_errors(spectral_task, firedrake_task, torch.randn(100, 16)).max() < 1e-3


def test_network_trains_on_solves_from_worker_processes():
    task = get_task("darcy", backend="firedrake")
    task.get_data(1)  # The solver must remain picklable after its first use.
    inference = create_trainer_from_task(task, 2000, num_workers=2)
    inference.train(steps=300)
    theta, x = get_task("darcy").get_data(200)
    log_prob = inference.build_posterior().log_prob_batched(theta, x)[0]
    assert (log_prob - task.get_prior().log_prob(theta)).median() > 1
