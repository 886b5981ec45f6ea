"""Simulations on disk, which can be extended and resumed."""

from pathlib import Path

from ..numerics.aliases import StrPath
from ..numerics.errors import IncompleteStoreError
from ..numerics.validation import parse_count
from ..problem.inverse_problem import InverseProblem
from .chunk_files import StoreFiles
from .model_comparison import Comparison
from .results import FailureCounts, SimulationBatch
from .runner import create_worker_pool
from .store_filling import fill_store
from .store_validation import compare_task

MAX_SIMULATIONS = 100_000_000


class SimulationStore:
    """A directory of one task's simulations, which can be extended and resumed.

    The simulations are written atomically in checksummed chunks, so a killed process loses only
    the chunks in progress. The task's `noise` is not stored: training adds it, so it may change
    between training runs. `len` returns the number of simulations on disk, including failed ones.

    Args:
        path: The directory. It is not accessed or created until a method needs it.

    Attributes:
        path: The directory.
        files: The reader and writer of the file format. It is not part of the stable API.

    Examples:
        >>> from sbi_cfmtr import SimulationStore
        >>> store = SimulationStore("simulations")
        >>> store.exists(), len(store)
        (False, 0)
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.files = StoreFiles(self.path)

    def __len__(self) -> int:
        return self.files.count_simulations()

    def exists(self) -> bool:
        """Test whether the directory contains a store.

        Returns:
            True for a complete or an incomplete store.
        """
        return self.files.has_index()

    def fill(
        self,
        task: InverseProblem,
        num_simulations: int | None = None,
        *,
        seed: int | None = None,
        num_workers: int = 1,
        timeout: float | None = None,
        show_progress_bars: bool = True,
    ) -> FailureCounts:
        """Run the missing simulations, and retry those that raised, timed out or crashed.

        The result does not depend on the number of workers or on interruptions. The model always
        runs in worker processes, so a crash loses only the simulation that caused it.

        Args:
            task: The task. For an existing store, its prior, design and model must be those of
                the stored simulations; its `noise` may differ.
            num_simulations: The total number, including those already stored, up to 100 million.
                By default, the number that was last requested.
            seed: The seed of all simulations. By default, that of an existing store, or else one
                from torch's global generator.
            num_workers: The number of processes, or -1 for one on each core.
            timeout: The maximum duration of one solve in seconds, after which its process is
                killed.
            show_progress_bars: Whether to show progress.

        Returns:
            The counts of all simulations in the store, as from `tally`.

        Raises:
            ValueError: If `task` or `seed` differs from the store's, or the model's rows cannot
                be used as sets.
            RuntimeError: If another process is filling the store, or all of the first
                simulations fail.
            FileExistsError: If the directory contains other files and no store.
            FileNotFoundError: If `num_simulations` is None and there is no store.

        Examples:
            >>> from sbi_cfmtr import SimulationStore
            >>> store = SimulationStore("simulations")
            >>> store.fill(task, 100, seed=0, show_progress_bars=False).total  # doctest: +SKIP
            100
            >>> store.fill(task, 150, show_progress_bars=False).total  # doctest: +SKIP
            150
            >>> store.read().theta.shape[0]  # doctest: +SKIP
            150
        """
        if num_simulations is None:
            num_simulations = self.files.read_metadata().requested_count
        num_simulations = parse_count(num_simulations, "num_simulations", 1, MAX_SIMULATIONS)
        if not self.exists() and self.path.exists() and any(self.path.glob("[!.]*")):
            raise FileExistsError(
                f"{self.path} holds other files. A new store needs an empty or a new directory."
            )
        with (
            create_worker_pool(task, num_workers, timeout, isolated=True) as pool,
            self.files.acquire_lock(),
        ):
            fill_store(
                self.files, task, num_simulations, seed, pool, show_progress=show_progress_bars
            )
        return self.tally()

    def read(self) -> SimulationBatch:
        """Load all simulations into memory.

        Returns:
            The simulations in order, including those that failed.

        Raises:
            FileNotFoundError: If there is no store.
            ValueError: If the store is incomplete, or a chunk is corrupt.
        """
        return self.files.read_chunks(self.files.list_complete_ranges())

    def tally(self) -> FailureCounts:
        """Count the stored simulations and their failures, also in an incomplete store.

        Returns:
            The counts over all chunks on disk.

        Raises:
            ValueError: If a chunk is corrupt.

        Examples:
            >>> from sbi_cfmtr import SimulationStore
            >>> counts = SimulationStore("empty").tally()
            >>> counts.total, counts.failed
            (0, 0)
        """
        chunks = map(self.files.read_chunk, self.files.list_ranges())
        return sum((batch.count_failures() for batch in chunks), FailureCounts())

    def check_compatibility(
        self,
        task: InverseProblem,
        *,
        num_workers: int = 1,
        timeout: float | None = None,
        isolated: bool = False,
    ) -> None:
        """Check that a task reproduces the stored simulations. Its `noise` may differ.

        The check repeats up to about 400 stored solves, and stops after about a minute. `fill`
        and `FMPE_Transformer.from_store` perform it themselves.

        Args:
            task: The task.
            num_workers: The number of processes, or -1 for one on each core.
            timeout: The maximum duration of one solve in seconds.
            isolated: Whether to use a worker process even for one worker without a timeout.

        Raises:
            FileNotFoundError: If there is no store.
            ValueError: If the prior, the design or the model differs from the store's, or
                `forward` succeeds where the store contains NaN.
        """
        with create_worker_pool(task, num_workers, timeout, isolated=isolated) as pool:
            comparison = compare_task(self.files, task, pool)
        if comparison is Comparison.FAILURES_FIXED:
            raise IncompleteStoreError(
                f"`forward` now succeeds where {self.path} contains NaN, so those simulations "
                "must be solved again."
            )

    def delete(self) -> None:
        """Delete the store's chunks and index. The directory and any other files remain."""
        self.files.delete()
