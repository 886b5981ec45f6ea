"""Time 10,000 Lotka-Volterra solves by `solve_ode`, by loops over `solve_ivp`, and by torchode.

All solvers get the same tolerances. torchode is measured only if it is installed.
"""

import importlib.util
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from common import start_benchmark, time_call
from result_tables import format_number, save_table
from scipy.integrate import solve_ivp
from torch import Tensor

from sbi_cfmtr import solve_ode

SOLVE_COUNT = 10_000
#: A loop's time is proportional to its length, so it is measured on this many solves.
LOOP_COUNT = 100
REPEAT_COUNT = 3
INITIAL_STATE = [30.0, 1.0]
TIMES = np.arange(21.0)
RTOL = 1e-7
ATOL = 1e-30


def compute_slope(t: Tensor, y: Tensor, theta: Tensor) -> Tensor:
    prey, predator = y.T
    alpha, beta, gamma, delta = theta.T
    return torch.stack([(alpha - beta * predator) * prey, (delta * prey - gamma) * predator], 1)


def compute_untranslated_slope(t: Tensor, y: Tensor, theta: Tensor) -> Tensor:
    """Read a shape, so that `solve_ode` cannot translate this function to NumPy."""
    assert y.shape[1] == len(INITIAL_STATE)
    return compute_slope(t, y, theta)


def compute_scalar_slope(t: float, y: np.ndarray, *theta: float) -> list[float]:
    prey, predator = y.tolist()
    alpha, beta, gamma, delta = theta
    return [(alpha - beta * predator) * prey, (delta * prey - gamma) * predator]


def solve_with_scipy(theta: Tensor, method: str, rtol: float = RTOL) -> Tensor:
    solve = partial(solve_ivp, compute_scalar_slope, TIMES[[0, -1]], INITIAL_STATE, method, TIMES)
    states = [solve(args=row, rtol=rtol, atol=ATOL).y.T for row in theta.tolist()]
    return torch.from_numpy(np.array(states))


def solve_with_torchode(theta: Tensor) -> Tensor:
    import torchode

    term = torchode.ODETerm(compute_slope, with_args=True)
    controller = torchode.IntegralController(ATOL, RTOL, term=term)
    problem = torchode.InitialValueProblem(
        theta.new_tensor(INITIAL_STATE).repeat(len(theta), 1),
        t_eval=theta.new_tensor(TIMES).repeat(len(theta), 1),
    )
    return torchode.AutoDiffAdjoint(torchode.Tsit5(term), controller).solve(problem, args=theta).ys


@torch.no_grad()
def main() -> None:
    start_benchmark()
    noise = np.random.default_rng(0).normal(size=(SOLVE_COUNT, 4))
    theta = torch.from_numpy(np.exp([-0.125, -3, -0.125, -3] + 0.5 * noise))
    expected = solve_with_scipy(theta[:LOOP_COUNT], "DOP853", rtol=1e-12)
    solve_batch = partial(solve_ode, rtol=RTOL, atol=ATOL)
    solvers: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
        name: (partial(solve_batch, rhs, INITIAL_STATE, TIMES), SOLVE_COUNT)
        for name, rhs in [
            ("`solve_ode`", compute_slope),
            ("`solve_ode`, not translated", compute_untranslated_slope),
        ]
    }
    for method in ("RK45", "DOP853", "LSODA"):
        solvers[f"`solve_ivp`, {method}"] = (partial(solve_with_scipy, method=method), LOOP_COUNT)
    if importlib.util.find_spec("torchode"):
        solvers["torchode, Tsit5"] = (solve_with_torchode, SOLVE_COUNT)

    rows = []
    baseline_seconds = None
    for name, (solve, count) in solvers.items():
        single_seconds = min(time_call(partial(solve, theta[:1]))[1] for _ in range(REPEAT_COUNT))
        runs = [time_call(partial(solve, theta[:count])) for _ in range(REPEAT_COUNT)]
        seconds = min(seconds for _, seconds in runs) * SOLVE_COUNT / count
        baseline_seconds = baseline_seconds or seconds
        errors = (runs[0][0][:LOOP_COUNT] / expected - 1).abs().amax((1, 2))
        rows.append(
            {
                "Solver": name,
                "10,000 solves, s": format_number(seconds),
                "Ratio": format_number(seconds / baseline_seconds),
                "One solve, ms": format_number(1e3 * single_seconds),
                "Median error": f"{errors.median():.0e}",
                "Largest error": f"{errors.max():.0e}",
            }
        )
    save_table("ode", rows)


if __name__ == "__main__":
    main()
