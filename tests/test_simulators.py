"""The bundled SEIR and toy tasks, and the interface that all bundled tasks are written against."""

import ast
from pathlib import Path

import numpy as np
import pytest
import sbi_cfmtr_simulators
import torch
from scipy.integrate import solve_ivp

import sbi_cfmtr
from sbi_cfmtr import Task, get_task


def compute_seir_derivative(t, state, beta_1, alpha, gamma_r, gamma_d1, beta_2, gamma_d2):
    s, e, i, _ = state
    transition = (1 + np.tanh(7 * (t - 2.1))) / 2
    beta = beta_1 + transition * (beta_2 - beta_1)
    gamma = gamma_r + gamma_d1 + transition * (gamma_d2 - gamma_d1)
    return [-beta * s * i, beta * s * i - alpha * e, alpha * e - gamma * i, gamma * i]


def test_seir_matches_adaptive_solver():
    theta = torch.cat([torch.rand(12, 6), torch.ones(1, 6), torch.eye(6)[1:2] + torch.eye(6)[4:5]])
    designs = 4 * torch.rand(len(theta), 9).sort().values
    solutions = get_task("seir").model(theta, designs)
    for rates, times, actual in zip(theta, designs, solutions, strict=True):
        expected = solve_ivp(
            compute_seir_derivative,
            (0, 4),
            [99, 1, 0, 0],
            "LSODA",
            times,
            args=rates.tolist(),
            rtol=1e-10,
            atol=1e-10,
        )
        assert np.abs(actual.numpy() - expected.y.T).max() < 0.01  # The population is 100.


def test_seir_gradients_pass_gradcheck():
    theta = torch.rand(1, 6, dtype=torch.float64, requires_grad=True)
    task = get_task("seir")
    assert torch.autograd.gradcheck(lambda t: task.forward(t, [[2.3]]), theta, fast_mode=True)


def test_seir_plots_float64_draws():
    task = get_task("seir")
    figure = task.plot(task.sample_prior(4, torch.float64), [[2.1, 30.0, 10.0]])
    assert all(axes.has_data() for axes in figure.axes)


def test_toy_matches_its_formula():
    actual = get_task("toy").forward([[0.5]], [[0.8]])
    assert float(actual) == pytest.approx(0.64 * 0.125 + 0.5 * np.exp(-0.6))


def test_simulators_use_only_public_names():
    task = get_task("toy")
    private_names = {name for name in (*dir(Task), *vars(task)) if not name.endswith("__")}
    private_names = {name for name in private_names if name.startswith("_")}
    paths = Path(sbi_cfmtr_simulators.__file__).parent.rglob("*.py")
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    imported_names = {
        f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("sbi_cfmtr")
        for alias in node.names
    }
    assert "sbi_cfmtr.Task" in imported_names
    assert imported_names <= {f"sbi_cfmtr.{name}" for name in sbi_cfmtr.__all__}
    assert not private_names & {node.attr for node in nodes if isinstance(node, ast.Attribute)}
