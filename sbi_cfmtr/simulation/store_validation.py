"""Comparison of a task with the store that is to be extended or trained on."""

import torch

from ..priors import describe_prior_difference, matches_fingerprint
from ..problem.inverse_problem import InverseProblem
from .chunk_files import StoreFiles, StoreMetadata
from .design_comparison import compute_design_quantiles, has_design_changed
from .generators import find_generators
from .jobs import SimulationPool
from .model_comparison import (
    MAX_COMPARISON_COUNT,
    Comparison,
    compare_forward,
    compare_simulator,
)
from .runner import select_dtype

#: The number of leading simulations among which each parameter's extremes are found.
_MAX_SEARCH_COUNT = 1 << 14


def compare_task(files: StoreFiles, task: InverseProblem, pool: SimulationPool) -> Comparison:
    """Return `UNCHANGED`, or `FAILURES_FIXED` if the stored failures must be solved again.

    Raises:
        ValueError: If the task's prior, design or model is not that of the store.
    """
    metadata = files.read_metadata()
    valid_chunk = files.find_valid_chunk()
    if valid_chunk is not None and task.measured_names is None:
        task.register_column_count(valid_chunk.values.shape[2])
    _check_metadata(files, metadata, task)
    if not files.list_ranges():
        return Comparison.UNCHANGED
    stored = files.read_leading_simulations(1 if metadata.is_stochastic else _MAX_SEARCH_COUNT)
    if select_dtype(task, pool) == torch.float64 and stored.theta.dtype == torch.float32:
        raise ValueError(
            f"{files.directory} was simulated in single precision, which does not resolve this "
            "task. Use a new store."
        )
    _check_design(files, metadata, task)
    if metadata.is_stochastic:
        # Format 1 did not seed the generators that a simulator references.
        is_seeded = metadata.version > 1 or not find_generators(task)
        chunks = files.read_leading_chunks(MAX_COMPARISON_COUNT)
        comparison = compare_simulator(task, chunks, metadata.seed, pool, is_seeded=is_seeded)
    else:
        comparison = compare_forward(task, stored, pool)
    if comparison is Comparison.CHANGED:
        raise _create_mismatch_error(files, "model")
    return Comparison.FAILURES_FIXED if metadata.retries_nan else comparison


def _check_metadata(files: StoreFiles, metadata: StoreMetadata, task: InverseProblem) -> None:
    """Compare the properties that the index file records, which needs no solve."""
    prior = task.get_prior()
    if not matches_fingerprint(prior, metadata.prior_fingerprint):
        detail = describe_prior_difference(prior, metadata.prior_fingerprint, task.parameter_names)
        raise _create_mismatch_error(files, "prior", detail)
    if tuple(task.design_names) != metadata.design_names:
        detail = f"Its design columns are {metadata.design_names}, not {task.design_names}."
        raise _create_mismatch_error(files, "design", detail)
    if task.categories != metadata.categories:
        detail = f"Its categories are {metadata.categories}, not {task.categories}."
        raise _create_mismatch_error(files, "design", detail)
    is_stochastic = not task.has_likelihood
    has_other_origin = is_stochastic and task.origin != metadata.task_origin
    if is_stochastic != metadata.is_stochastic or has_other_origin:
        raise _create_mismatch_error(files, "model")


def _check_design(files: StoreFiles, metadata: StoreMetadata, task: InverseProblem) -> None:
    """Compare `num_rows` and the distribution of the design."""
    if metadata.pool_size is None and task.num_rows != metadata.row_count_range:
        detail = f"Its num_rows is {metadata.row_count_range}, not {task.num_rows}."
        raise _create_mismatch_error(files, "num_rows", detail)
    if metadata.pool_size is not None and task.num_rows[1] > metadata.pool_size:
        detail = f"It supports sets of at most {metadata.pool_size} rows, not {task.num_rows[1]}."
        raise _create_mismatch_error(files, "num_rows", detail)
    quantiles = metadata.design_quantiles
    if quantiles is None:
        designs = files.read_leading_simulations(MAX_COMPARISON_COUNT).designs
        quantiles = compute_design_quantiles(designs)
    if has_design_changed(task, quantiles, metadata.design_row_count):
        raise _create_mismatch_error(files, "design")


def _create_mismatch_error(files: StoreFiles, component: str, detail: str = "") -> ValueError:
    sentences = [
        f"{files.directory} was simulated with another {component}.",
        detail,
        "Use a new store.",
    ]
    return ValueError(" ".join(filter(None, sentences)))
