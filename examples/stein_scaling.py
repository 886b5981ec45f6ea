"""Plot how projected SVN scales with parameters, particles and workers, on the nonlinear elliptic
problem. The experiments follow Bigoni et al., "Transport-based variational Bayesian methods"."""

import argparse
import resource
import time

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sbi_cfmtr import get_task, transport


def fit_on_mesh(
    node_count: int, seed: int, **settings: int
) -> tuple[transport.Particles, list[float]]:
    """Fit the same data on any mesh. Also return the wall times of the start and each iteration."""
    x_o = get_task("elliptic_nonlinear").get_observation(1)
    task = get_task("elliptic_nonlinear", num_nodes=node_count)
    timestamps = [time.perf_counter()]
    particles = transport.fit(
        task,
        x_o,
        "psvn",
        seed=seed,
        show_progress_bars=False,
        callback=lambda _: timestamps.append(time.perf_counter()),
        **settings,
    )
    return particles, timestamps


def compare_meshes(
    spectrum_axes: Axes, history_axes: Axes, node_counts: list[int], seed_count: int
) -> None:
    """Plot the spectrum and the convergence on each mesh, and print the cost."""
    for node_count in node_counts:
        runs = [fit_on_mesh(node_count, seed) for seed in range(seed_count)]
        results = [result for result, _ in runs]
        eigenvalues = results[0].subspace.eigenvalues
        label = f"{node_count:,} parameters"
        spectrum_axes.semilogy(range(1, len(eigenvalues) + 1), eigenvalues, marker=".", label=label)
        history_axes.semilogy(results[0].history, marker=".")
        seconds = np.median([np.ptp(timestamps) for _, timestamps in runs])
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(
            f"{node_count} parameters: ranks {[result.subspace.rank for result in results]}, "
            f"iterations {[result.iterations for result in results]}, {seconds:.1f} s, "
            f"peak {peak_gigabytes:.1f} GB",
            flush=True,
        )
    spectrum_axes.set(title="Eigenvalues of the Hessian", xlabel="Direction")
    spectrum_axes.legend()
    history_axes.set(title="Relative Stein gradient, by parameters", xlabel="Iteration")


def compare_particle_counts(axes: Axes, node_count: int, particle_counts: list[int]) -> None:
    """Plot the convergence for each number of particles."""
    for particle_count in particle_counts:
        result, _ = fit_on_mesh(node_count, seed=0, num_particles=particle_count)
        axes.semilogy(result.history, marker=".", label=f"{particle_count} particles")
    axes.set(title="Relative Stein gradient, by particles", xlabel="Iteration")
    axes.legend()


def compare_worker_counts(axes: Axes, node_count: int, worker_counts: list[int]) -> None:
    """Plot and print the wall time of one iteration for each number of workers."""
    seconds = {}
    for worker_count in worker_counts:
        _, timestamps = fit_on_mesh(node_count, seed=0, num_workers=worker_count)
        # The first interval is omitted: it includes the workers' startup and the search for a mode.
        seconds[worker_count] = float(np.diff(timestamps[1:]).mean())
    rounded = {count: round(value, 2) for count, value in seconds.items()}
    print("Seconds per iteration, by worker count:", rounded)
    axes.bar([str(count) for count in seconds], list(seconds.values()))
    axes.set(title="Seconds per iteration, finest mesh", xlabel="Workers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-nodes", type=int, nargs="+", default=[289, 1089, 4225, 16641])
    parser.add_argument("--particles", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", default="stein_scaling.png")
    options = parser.parse_args()
    torch.set_num_threads(1)
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    spectrum_axes, mesh_axes, particle_axes, worker_axes = figure.subplots(1, 4)
    compare_meshes(spectrum_axes, mesh_axes, options.num_nodes, options.seeds)
    # The particle counts are compared on the second mesh, or on the only one.
    compare_particle_counts(particle_axes, options.num_nodes[:2][-1], options.particles)
    compare_worker_counts(worker_axes, options.num_nodes[-1], options.workers)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
