"""`fit`, which validates its arguments, runs a transport method and checks its convergence."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..monitoring.progress import create_progress_bar
from ..numerics.aliases import SetLike
from ..numerics.errors import emit_warning
from ..numerics.precision import disable_inference_mode
from ..numerics.random import RandomStream, resolve_seed
from ..problem.derivatives import Derivatives, check_gradient, compute_derivatives
from ..problem.inverse_problem import InverseProblem
from ..problem.observed_problem import ObservedProblem
from ..sampling.target import Target
from .convergence import diagnose_map, diagnose_particles
from .feasible_points import sample_feasible_points
from .maps.tempering import iterate_map
from .results import MapPosterior, NotConvergedWarning, Particles
from .settings import MapSettings, SteinSettings, SVNSettings, parse_settings
from .stein.svgd import iterate_svgd
from .stein.svn import iterate_svn

_GRADIENT_CHECK_POINT_COUNT = 8
#: At a residual below `tolerance` divided by this, the particles' spread no longer changes.
_FIXED_POINT_FACTOR = 10


@disable_inference_mode()
def fit(
    task: InverseProblem,
    x_o: SetLike,
    method: str = "psvn",
    *,
    seed: int | None = None,
    num_workers: int = 1,
    show_progress_bars: bool = True,
    **settings: Any,
) -> Particles | MapPosterior:
    """Compute the posterior of one set from the gradients of the forward model, without training.

    | `method` | Algorithm | Result |
    |---|---|---|
    | `"psvn"` | Projected Stein variational Newton | `Particles` |
    | `"svn"` | Stein variational Newton | `Particles` |
    | `"svgd"` | Stein variational gradient descent | `Particles` |
    | `"triangular"` | A sparse Knothe-Rosenblatt map, for up to 128 parameters | `MapPosterior` |
    | `"lazy"` | A composition of low-rank triangular maps | `MapPosterior` |

    Args:
        task: A task with a likelihood, whose `forward` torch can differentiate.
        x_o: The observed set, of shape (N, F).
        method: One of the methods above.
        seed: The random seed, which makes the result reproducible for one value of `num_workers`.
            None draws it from torch's global generator.
        num_workers: The number of processes that evaluate the model; -1 for one on each core.
        show_progress_bars: Whether to show progress.
        **settings: The settings of the method. `METHODS` holds their defaults.

    Keyword Args:
        num_particles (int): The number of particles, from 2 to 10,000.
        num_points (int): The minimum number of draws at which one iteration of a map evaluates the
            model, from 100 to 1,000,000.
        max_iterations (int): The largest number of iterations, from 1 to 100,000.
        tolerance (float): The threshold of convergence: on the particles' relative squared Stein
            gradient, or on a map's variance diagnostic plus its missed mass.
        callback (Callable): A function that receives the particles, of shape (num_particles, D),
            before each step and after the last.
        subspace (float | int): For `"psvn"`, the smallest eigenvalue of the Hessian to keep, or
            an integer rank.
        rank (int): For `"lazy"`, the number of directions of each layer, from 1 to 32.
        order (int): For maps, the total degree of a full polynomial basis, from 1 to 8. By
            default, the basis is selected adaptively.

    Returns:
        The particles or the map. The result is `converged` only if it meets its tolerance and
        agrees with reference draws from an independent search for modes.

    Raises:
        TypeError: If `task` is not a `Task`, or `method` has no setting of a given name.
        ValueError: If `method` or a setting is invalid, the task has no likelihood, the prior's
            support is disconnected, the gradient of `forward` is missing or does not match finite
            differences, or the likelihood is zero at nearly all prior draws.

    Warns:
        NotConvergedWarning: If the result is not `converged`. The message gives the reason.

    Examples:
        >>> from sbi_cfmtr import get_task, transport
        >>> field_task = get_task("elliptic_linear", num_nodes=129)
        >>> result = transport.fit(field_task, field_task.get_observation(1), "psvn", seed=0)
        >>> result.converged, result.samples.shape
        (True, torch.Size([128, 129]))

    References:
        - Liu and Wang (2016), for `"svgd"`.
        - Detommaso et al. (2018), for `"svn"`.
        - Chen et al. (2019), for `"psvn"`.
        - Marzouk et al. (2016), for `"triangular"`.
        - Brennan et al. (2020), for `"lazy"`.
    """
    if not isinstance(task, InverseProblem):
        raise TypeError(f"The first argument of fit must be a Task; got {type(task).__name__}.")
    task.check_likelihood()
    if any(block.has_zero_density_region for block in task.normalizer.blocks):
        raise ValueError(
            "The prior's support is disconnected, and neither particles nor maps cross a region of "
            "zero density. Use `sample_reference`."
        )
    method_settings = parse_settings(method, settings, len(task.parameter_names))
    rows = task.schema.parse_observation(x_o).rows.cpu()
    problem = ObservedProblem(rows, task.get_prior(), task.schema, task)
    design, measured = task.schema.split_rows(rows)
    result: Particles | MapPosterior
    with (
        torch.no_grad(),
        create_progress_bar(method, unit=" iterations", delay=2, enabled=show_progress_bars) as bar,
        Target(
            task.normalizer,
            partial(_compute_log_likelihood, task, rows),
            stream=RandomStream(resolve_seed(seed)),
            differentiate=partial(_compute_derivatives, task, design, measured),
            num_workers=num_workers,
            batch_size=task.batch_size,
            dtype=task.dtype,
        ) as target,
    ):
        points, _ = sample_feasible_points(target, _GRADIENT_CHECK_POINT_COUNT)
        check_gradient(task, points, design, target.stream)
        if isinstance(method_settings, SteinSettings):
            result, failure = _fit_particles(target, problem, method_settings, bar)
        else:
            result, failure = _fit_map(target, problem, method_settings, bar)
    if failure:
        emit_warning(
            f"{method} did not converge in {result.iterations} iterations: {failure}",
            NotConvergedWarning,
        )
    return result


def _compute_log_likelihood(task: InverseProblem, rows: Tensor, theta: Tensor) -> Tensor:
    """Sum the cells in float64, since float32 does not resolve the total of a large set."""
    return task.compute_cell_log_likelihood(theta, rows).double().sum((1, 2))


def _compute_derivatives(
    task: InverseProblem,
    design: Tensor,
    measured: Tensor,
    z: Tensor,
    probe_count: int,
    stream: RandomStream,
) -> Derivatives:
    """Reorder the arguments, so that `partial` gives a function that workers can unpickle."""
    return compute_derivatives(task, z, design, measured, probe_count, stream)


def _fit_particles(
    target: Target, problem: ObservedProblem, settings: SteinSettings, progress_bar: tqdm
) -> tuple[Particles, str | None]:
    """Run a Stein method. Return the particles, and the reason why they have not converged."""
    if isinstance(settings, SVNSettings):
        states = iterate_svn(target, settings)
    else:
        states = iterate_svgd(target, settings)
    dtype = target.dtype  # The independent check may promote `target.dtype` to float64.
    history = []
    for state in states:
        history.append(state.residual)
        if settings.callback:
            with target.stream.as_global():
                settings.callback(target.to_theta(state.z, dtype))
        progress_bar.update()
        is_fixed_point = state.residual < settings.tolerance / _FIXED_POINT_FACTOR
        if is_fixed_point or state.is_stationary(settings.tolerance):
            break
    failure = diagnose_particles(target, state, settings)
    particles = Particles(
        samples=target.to_theta(state.z, dtype),
        method=settings.method,
        converged=failure is None,
        history=history,
        spread=state.spread,
        subspace=state.subspace,
        num_solves=target.solve_count,
        problem=problem,
    )
    return particles, failure


def _fit_map(
    target: Target, problem: ObservedProblem, settings: MapSettings, progress_bar: tqdm
) -> tuple[MapPosterior, str | None]:
    """Fit a map. Return the best iterate, and the reason why it has not converged."""
    iterates = []
    for iterate in iterate_map(target, settings):
        iterates.append(iterate)
        progress_bar.update()
    q = min(iterates, key=lambda iterate: iterate.error).q
    diagnosis = diagnose_map(target, q, settings)
    posterior = MapPosterior(
        q,
        problem,
        diagnosis,
        method=settings.method,
        history=[iterate.variance_diagnostic for iterate in iterates],
        num_solves=target.solve_count,
    )
    return posterior, diagnosis.failure
