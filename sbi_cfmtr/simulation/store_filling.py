"""Scheduling of the simulations that a store lacks.

The simulation indices are partitioned into blocks, whose sizes depend only on their start. Each
block has its own seed, so a store does not depend on the workers, on interruptions or on
extensions. A block is stored as one chunk, or as several if an earlier `fill` ended inside it.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from ..monitoring.progress import create_progress_bar
from ..numerics.random import derive_seed, resolve_seed
from ..priors import compute_fingerprint
from ..problem.inverse_problem import InverseProblem
from .chunk_files import ChunkRange, StoreFiles, StoreMetadata
from .design_comparison import sample_design_quantiles
from .generators import seed_all_generators
from .jobs import SimulationPool
from .layout import RowLayout, select_layout
from .model_comparison import Comparison
from .results import SimulationBatch
from .row_order import check_row_exchangeability
from .runner import select_dtype
from .scheduler import SimulationRequest, run_requests
from .store_validation import compare_task
from .validation import check_row_independence

#: The ratio of a block's size to the number of simulations before it. It bounds the fraction of
#: the work that each worker loses when the run is killed.
_BLOCK_SIZE_FRACTION = 1 / 32
_MAX_CHUNK_SIZE = 1024
_MAX_CHUNK_ROW_COUNT = 1 << 17
_ROW_COUNT_GROUPS_PER_BLOCK = 4
_MAX_DISCARDED_SIMULATIONS = 128
_MIN_ROW_ORDER_CHECK_COUNT = 100


def fill_store(
    files: StoreFiles,
    task: InverseProblem,
    simulation_count: int,
    seed: int | None,
    pool: SimulationPool,
    *,
    show_progress: bool,
) -> None:
    """Create or extend a store to `simulation_count` simulations. The caller holds its lock."""
    is_new = not files.list_ranges()
    if is_new:
        metadata = _create_metadata(files, task, simulation_count, seed, pool)
    else:
        metadata = _extend_metadata(files, task, simulation_count, seed, pool)
    files.write_metadata(metadata)
    try:
        _write_missing_chunks(files, metadata, task, pool, show_progress=show_progress)
    except (ValueError, RuntimeError):
        # Delete a new store that failed early, so that the corrected task is not validated
        # against these results.
        if is_new and files.count_simulations() <= _MAX_DISCARDED_SIMULATIONS:
            files.delete()
        raise
    if metadata.retries_nan:
        files.write_metadata(replace(metadata, retries_nan=False))


def _create_metadata(
    files: StoreFiles,
    task: InverseProblem,
    simulation_count: int,
    seed: int | None,
    pool: SimulationPool,
) -> StoreMetadata:
    """Create the metadata of a store without chunks. An existing index supplies a default seed."""
    select_dtype(task, pool)
    layout = select_layout(task, pool)
    row_count = layout.pool_size or task.num_rows[1]
    if seed is None and files.has_index():
        seed = files.read_metadata().seed
    return StoreMetadata(
        seed=resolve_seed(seed),
        requested_count=simulation_count,
        prior_fingerprint=compute_fingerprint(task.get_prior()),
        design_names=task.design_names,
        design_row_count=task.pool_size,
        design_quantiles=sample_design_quantiles(task, task.pool_size),
        row_count_range=task.num_rows,
        is_stochastic=not task.has_likelihood,
        pool_size=layout.pool_size,
        has_replicates=layout.has_replicates,
        max_chunk_size=min(task.batch_size, _MAX_CHUNK_SIZE, _MAX_CHUNK_ROW_COUNT // row_count),
        task_origin=task.origin,
        categories=task.categories,
    )


def _extend_metadata(
    files: StoreFiles,
    task: InverseProblem,
    simulation_count: int,
    seed: int | None,
    pool: SimulationPool,
) -> StoreMetadata:
    """Check `task` and `seed` against a store that has chunks, and return its updated metadata."""
    metadata = files.read_metadata()
    comparison = compare_task(files, task, pool)
    if seed not in (None, metadata.seed):
        raise ValueError(f"{files.directory} was created with seed {metadata.seed}, not {seed}.")
    return replace(
        metadata,
        requested_count=max(simulation_count, *(stop for _, stop in files.list_ranges())),
        retries_nan=comparison is Comparison.FAILURES_FIXED,
    )


def _write_missing_chunks(
    files: StoreFiles,
    metadata: StoreMetadata,
    task: InverseProblem,
    pool: SimulationPool,
    *,
    show_progress: bool,
) -> None:
    requests = _iterate_requests(files, metadata, task, has_timeout=pool.timeout is not None)
    valid_chunk = files.find_valid_chunk()
    is_independence_checked = False
    is_order_checked = False
    with create_progress_bar(
        "Simulating",
        metadata.requested_count,
        initial=files.count_simulations(),
        enabled=show_progress,
    ) as progress_bar:
        # The first phase runs one request on each worker, so that an unusable model is rejected
        # before the long second phase.
        for phase_requests in (islice(requests, pool.num_workers), requests):
            for request in run_requests(
                task, phase_requests, pool, progress_bar, has_succeeded=valid_chunk is not None
            ):
                files.write_chunk(request.start, request.batch)
                if not is_order_checked and files.count_simulations() >= _MIN_ROW_ORDER_CHECK_COUNT:
                    check_row_exchangeability(task, files.read_leading_simulations(_MAX_CHUNK_SIZE))
                    is_order_checked = True
            if not is_independence_checked:
                valid_chunk = files.find_valid_chunk()
                if valid_chunk is not None:
                    check_row_independence(task, valid_chunk, pool)
                    is_independence_checked = True


def _iterate_requests(
    files: StoreFiles, metadata: StoreMetadata, task: InverseProblem, *, has_timeout: bool
) -> Iterator[SimulationRequest]:
    """Yield a request for each stored chunk with failures to retry, and for each missing chunk."""
    stored_ranges = {chunk_range.start: chunk_range for chunk_range in files.list_ranges()}
    for block in _iterate_blocks(metadata):
        start = block.start
        stop = min(block.stop, metadata.requested_count)
        while start in stored_ranges and start < stop:
            request = _create_retry_request(start, files.read_chunk(stored_ranges[start]), metadata)
            if request.job_ranges:
                yield request
            start = stored_ranges[start].stop
        if start < stop:
            batch = _sample_block(task, block, metadata)
            batch = batch.select(slice(start - block.start, stop - block.start))
            job_size = 1 if has_timeout else len(batch)
            yield SimulationRequest.from_job_size(start, batch, metadata.seed, job_size)


def _iterate_blocks(metadata: StoreMetadata) -> Iterator[ChunkRange]:
    """Yield the ranges of the blocks. The last one may extend beyond `requested_count`."""
    start = 0
    while start < metadata.requested_count:
        block_size = min(max(int(start * _BLOCK_SIZE_FRACTION), 1), metadata.max_chunk_size)
        yield ChunkRange(start, start + block_size)
        start += block_size


def _sample_block(
    task: InverseProblem, block: ChunkRange, metadata: StoreMetadata
) -> SimulationBatch:
    """Sample the parameters and designs of a complete block."""
    layout = RowLayout(metadata.pool_size, has_replicates=metadata.has_replicates)
    with seed_all_generators(derive_seed(metadata.seed, block.start, 0), task) as stream:
        theta = task.sample_prior(block.stop - block.start).cpu()
        return layout.sample_designs(task, theta, _ROW_COUNT_GROUPS_PER_BLOCK, stream)


def _create_retry_request(
    start: int, batch: SimulationBatch, metadata: StoreMetadata
) -> SimulationRequest:
    """Create a request with one job for each simulation of a chunk that must be solved again."""
    if metadata.retries_nan:
        failed_indices = set(range(len(batch))) - set(batch.valid_indices.tolist())
    else:
        failed_indices = {*batch.errors, *batch.lost}
    job_ranges = [(index, index + 1) for index in sorted(failed_indices)]
    batch = replace(batch, errors={}, lost={})
    return SimulationRequest(start, batch, metadata.seed, job_ranges, is_retry=True)
