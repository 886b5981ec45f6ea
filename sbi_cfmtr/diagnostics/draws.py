"""The draws of any of this package's posteriors, or of sbi's, with the problem that they solve."""

import math

import torch
from torch import Tensor

from ..data.names import resolve_names
from ..data.parsing import to_tensor
from ..data.schema import Schema
from ..numerics.aliases import SetLike
from ..numerics.random import RandomStream
from ..posteriors.base import PosteriorResult
from ..problem.inverse_problem import InverseProblem
from ..problem.observed_problem import ObservedProblem
from ..sbi_compat.posteriors import NeuralPosterior


def collect_draws(
    posterior: PosteriorResult | NeuralPosterior,
    x_o: SetLike | None,
    task: InverseProblem | None,
    sample_count: int,
    stream: RandomStream,
) -> tuple[Tensor, ObservedProblem]:
    """Return draws on the CPU, (M, D) or for MCMC (chains, M, D), and their observed problem.

    `x_o` and `task` default to those of `posterior`. `sample_count` does not limit stored draws.

    Raises:
        TypeError: If `posterior` is not a posterior.
        ValueError: If `x_o` or `task` does not belong to `posterior`.
    """
    if isinstance(posterior, PosteriorResult):
        theta = posterior.collect_draws(sample_count, x_o, stream).cpu()
        return theta, posterior.resolve_problem(x_o, task)
    if not hasattr(posterior, "potential_fn"):
        raise TypeError(
            f"Expected a posterior or the result of a sampler, not {type(posterior).__name__}. "
            "Pass the object that produced the draws, instead of the draws."
        )
    theta = _sample_sbi_posterior(posterior, x_o, sample_count, stream).cpu()
    return theta, _resolve_sbi_problem(posterior, x_o, task, theta.shape[-1])


def _sample_sbi_posterior(
    posterior: NeuralPosterior, x_o: SetLike | None, sample_count: int, stream: RandomStream
) -> Tensor:
    """Return (M, D) draws, or (chains, M, D) for MCMC, whose R-hat and ESS need the chains."""
    chain_count = getattr(posterior, "num_chains", None)
    if chain_count is not None:
        sample_count = chain_count * math.ceil(sample_count / chain_count)
    x = _pad_to_event_shape(x_o, posterior.potential_fn.x_event_shape)
    with stream.as_global():
        theta = posterior.sample((sample_count,), x=x, show_progress_bars=False)
    return theta if chain_count is None else theta.unflatten(0, (chain_count, -1))


def _pad_to_event_shape(x_o: SetLike | None, event_shape: torch.Size | None) -> SetLike | None:
    """Pad a set with NaN rows to the (N, F) that a set network of sbi was trained on."""
    if x_o is None or event_shape is None or len(event_shape) != 2:
        return x_o
    row_count, column_count = event_shape
    rows = torch.as_tensor(x_o, dtype=torch.float32).reshape(-1, column_count)
    if len(rows) > row_count:
        raise ValueError(f"x_o has {len(rows)} rows, but this posterior takes {row_count}.")
    return torch.nn.functional.pad(rows, (0, 0, 0, row_count - len(rows)), value=torch.nan)[None]


def _resolve_sbi_problem(
    posterior: NeuralPosterior,
    x_o: SetLike | None,
    task: InverseProblem | None,
    parameter_count: int,
) -> ObservedProblem:
    """Return the observed problem, with default names and no design columns if `task` is None."""
    x_o = posterior.default_x if x_o is None else x_o
    if task is not None:
        return ObservedProblem.from_task(task, x_o)
    rows = to_tensor(x_o, "x_o")
    rows = rows.reshape(-1, rows.shape[-1])
    schema = Schema(
        parameters=resolve_names(None, "theta", parameter_count),
        design=(),
        measured=resolve_names(None, "x", rows.shape[1]),
    )
    prior = posterior.potential_fn.prior
    return ObservedProblem(schema.parse_observation(rows).rows, prior, schema, None)
