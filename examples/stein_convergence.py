"""Plot SVN on the double banana, and the errors of SVGD, SVN and projected SVN on the linear
elliptic problem, whose posterior is known. The experiments follow Bigoni et al., "Transport-based
variational Bayesian methods"."""

import argparse
import warnings

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sbi_cfmtr import Task, get_task, transport

PARTICLE_COUNT = 128
REPLICATE_COUNT = 200
GRID_SIZE = 200
AXIS_LIMITS = (-2.5, 2.5)
METHOD_LABELS = {"svgd": "SVGD", "svn": "SVN", "psvn": "projected SVN"}


def compute_errors(task: Task, x_o: Tensor, draws: Tensor) -> Tensor:
    """Compute the L² error of the mean, in standard deviations, and the relative L² error of the
    variance, for each of B samples: (B, n, D) -> (2, B)."""
    mean, variance = task.exact_moments(x_o)
    mean_errors = (draws.mean(1) - mean).norm(dim=1) / variance.sum().sqrt()
    variance_errors = (draws.var(1) - variance).norm(dim=1) / variance.norm()
    return torch.stack([mean_errors, variance_errors])


def record_particles(task: Task, x_o: Tensor, method: str, seed: int, step_count: int) -> Tensor:
    """Run `method`, and return its particles at each iteration, (step_count + 1, n, D)."""
    trajectory: list[Tensor] = []
    result = transport.fit(
        task,
        x_o,
        method,
        seed=seed,
        show_progress_bars=False,
        num_particles=PARTICLE_COUNT,
        max_iterations=step_count,
        tolerance=0,
        callback=trajectory.append,
    )
    if method == "psvn" and seed == 0:
        print(f"Rank {result.subspace.rank}:", result.subspace.eigenvalues.numpy().round(2))
    return torch.stack(trajectory)


def sample_exact_posterior(task: Task, x_o: Tensor, count: int) -> Tensor:
    """Correct prior draws by the residuals of their simulated sets, which is exact for a linear
    Gaussian model."""
    design, measured = x_o.tensor_split(2, dim=1)
    theta = task.get_prior().sample((count,))
    residuals = measured[:, 0] - task.simulate(theta, design)[..., 1]
    perturbed_means = [
        task.exact_moments(torch.cat([design, measured + unit_vector[:, None]], 1))[0]
        for unit_vector in torch.eye(len(x_o))
    ]
    kalman_gain = torch.stack(perturbed_means) - task.exact_moments(x_o)[0]
    return theta + residuals.double() @ kalman_gain


def draw_double_banana(prior_axes: Axes, posterior_axes: Axes) -> None:
    """Draw prior draws and SVN's particles over the contours of the exact posterior."""
    task = get_task("double_banana")
    grid = torch.cartesian_prod(*[torch.linspace(*AXIS_LIMITS, GRID_SIZE)] * 2)
    density = (task.log_likelihood(grid, task.x_o) + task.get_prior().log_prob(grid)).exp()
    shape = (GRID_SIZE, GRID_SIZE)
    for axes, title, points in [
        (prior_axes, "Prior draws", task.get_prior().sample((500,))),
        (posterior_axes, "SVN's particles", transport.fit(task, task.x_o, "svn", seed=0).samples),
    ]:
        axes.contourf(*grid.T.view(2, *shape), density.view(shape), cmap="Blues")
        axes.scatter(*points.T, s=2, color="black")
        axes.set(title=title, xlabel="θ₁", ylabel="θ₂", xlim=AXIS_LIMITS, ylim=AXIS_LIMITS)


def draw_figure(curves: dict[str, Tensor], exact_errors: Tensor, node_count: int) -> Figure:
    """Draw the double banana, and each method's two error `curves`, (2, iterations + 1)."""
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    prior_axes, posterior_axes, *error_axes = figure.subplots(1, 4)
    draw_double_banana(prior_axes, posterior_axes)
    titles = ["Error of the mean, in sd", "Relative error of the variance"]
    for index, (axes, title) in enumerate(zip(error_axes, titles, strict=True)):
        for label, curve in curves.items():
            axes.semilogy(curve[index], marker=".", label=label)
        label = f"{PARTICLE_COUNT} exact draws"
        axes.axhline(exact_errors[index], color="gray", linestyle="--", label=label)
        axes.set(title=title, xlabel=f"Iteration, with {node_count:,} parameters")
    figure.legend(handles=error_axes[1].lines, loc="outside lower right", ncols=4)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-nodes", type=int, default=1025)
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--out", default="stein_convergence.png")
    options = parser.parse_args()
    warnings.simplefilter("ignore", transport.NotConvergedWarning)
    task = get_task("elliptic_linear", num_nodes=options.num_nodes)
    x_o = task.get_observation(1)

    torch.manual_seed(0)
    exact_draws = sample_exact_posterior(task, x_o, REPLICATE_COUNT * PARTICLE_COUNT)
    replicates = exact_draws.unflatten(0, (REPLICATE_COUNT, -1))
    exact_errors = compute_errors(task, x_o, replicates).mean(1)
    curves = {}
    for method, label in METHOD_LABELS.items():
        errors = [
            compute_errors(task, x_o, record_particles(task, x_o, method, seed, options.iterations))
            for seed in range(options.seeds)
        ]
        curves[label] = torch.stack(errors).mean(0)
    final_errors = {"exact draws": exact_errors} | {
        label: curve[:, -1] for label, curve in curves.items()
    }
    for label, (mean_error, variance_error) in final_errors.items():
        print(f"{label}: mean {mean_error:.3f} sd, variance {variance_error:.3f}")
    draw_figure(curves, exact_errors, options.num_nodes).savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
