"""Draws and densities of a trained flow in z, computed in chunks of bounded memory."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import Self

import torch
from torch import Tensor

from ..data.sets import Sets
from ..monitoring.progress import create_progress_bar
from ..numerics.precision import disable_autocast, disable_inference_mode
from ..numerics.statistics import compute_standard_log_prob
from ..numerics.threads import (
    get_thread_count,
    is_large_input,
    run_jobs,
    use_openmp_threads,
    use_worker_threads,
)
from .estimator import SetFlowEstimator
from .folded_field import FoldedField
from .solvers import Solver, integrate_flow, integrate_with_log_det, invert_with_coarse_solver

#: The activations of this many points fit in a CPU's cache. A power of 2 would map all
#: features of a point to the same cache set.
_CPU_CHUNK_SIZE = 2000
_ACCELERATOR_CHUNK_SIZE = 1 << 18
#: An encoded batch has at most `_ROWS_PER_POINT` times the chunk size in rows, and at most the
#: chunk size divided by `_POINTS_PER_SET` in sets.
_ROWS_PER_POINT = 2
_POINTS_PER_SET = 64
#: The rows and the outputs of this many batches for each thread are in memory at the same time.
_BATCHES_PER_THREAD = 8
_PROGRESS_DELAY_SECONDS = 2


@dataclass(frozen=True)
class Flow:
    """The distribution q(z | set) for each of B sets. Points have the shape (B, M, D).

    If the estimator has a subspace, z is standard normal in the other directions.

    Attributes:
        estimator: The trained network.
        sets: The B sets, on the estimator's device.
        solver: The solver for both directions. None selects `estimator.solvers`.
    """

    estimator: SetFlowEstimator
    sets: Sets
    solver: Solver | None = None

    @property
    def _sampling_solver(self) -> Solver:
        return self.solver or self.estimator.solvers.sampling

    @property
    def _jacobian_cost(self) -> int:
        """The memory for a point and its tangents, each of which needs half as much as a point."""
        return 1 + self.estimator.flow_dim // 2

    @cached_property
    def single_set_field(self) -> FoldedField:
        """The velocity field if there is one set, which is then encoded once for all calls."""
        return self._encode_sets(self.sets.to_padded())

    @disable_autocast()
    @disable_inference_mode()
    @torch.no_grad()
    def _encode_sets(self, x: Tensor) -> FoldedField:
        is_large = is_large_input(self.estimator.schema.input_shape)
        with use_openmp_threads() if is_large else nullcontext():
            return FoldedField(self.estimator.net, self.estimator.encode(x))

    def with_doubled_steps(self) -> Self:
        """Return this flow with twice as many midpoint steps as its solver has steps or stages."""
        solver = self._sampling_solver
        return replace(self, solver=2 * (solver if isinstance(solver, int) else len(solver)))

    @disable_autocast()
    def sample(self, noise: Tensor, *, show_progress: bool = False) -> Tensor:
        """Map standard normal `noise` to draws."""
        estimator = self.estimator
        solver = self._sampling_solver

        def sample_chunk(field: FoldedField, chunk: Tensor) -> Tensor:
            u = integrate_flow(field, chunk, solver, to_noise=False, mixed_precision=True)
            return field.gaussian.warp.compute_inverse(field.to_warped(u))

        coordinates = self._map_chunks(
            sample_chunk,
            estimator.to_flow_coordinates(noise),
            output_dim=estimator.flow_dim,
            cost_per_point=1,
            show_progress=show_progress,
        )
        return estimator.projection.lift(coordinates, noise)

    @disable_autocast()
    @disable_inference_mode()
    def sample_and_log_prob(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Map standard normal `noise` to draws, and compute their log density, (B, M).

        The density is that of the discrete map which produced the draws. It is NaN where that
        map's determinant is not positive.
        """
        estimator = self.estimator
        solver = self._sampling_solver

        def sample_chunk(field: FoldedField, chunk: Tensor) -> Tensor:
            u, log_det, is_invalid = integrate_with_log_det(
                field, chunk, solver, to_noise=False, mixed_precision=True
            )
            z = field.gaussian.warp.compute_inverse(field.to_warped(u))
            log_prob = compute_standard_log_prob(chunk) - log_det
            log_prob = log_prob + field.gaussian.compute_log_det(z)
            return torch.cat([z, log_prob.masked_fill(is_invalid, torch.nan)[..., None]], -1)

        outputs = self._map_chunks(
            sample_chunk,
            estimator.to_flow_coordinates(noise),
            output_dim=estimator.flow_dim + 1,
            cost_per_point=self._jacobian_cost,
        )
        projection = estimator.projection
        z = projection.lift(outputs[..., :-1], noise)
        return z, outputs[..., -1] + projection.compute_complement_log_prob(noise)

    @disable_autocast()
    @disable_inference_mode()
    def log_prob(self, z: Tensor) -> Tensor:
        """Compute the normalized log density, (B, M)."""
        coordinates = self.estimator.to_flow_coordinates(z)
        log_prob = self._compute_subspace_log_prob(coordinates, self.solver)
        return log_prob + self.estimator.projection.compute_complement_log_prob(z)

    def _compute_subspace_log_prob(self, coordinates: Tensor, solver: Solver | None) -> Tensor:
        solvers = self.estimator.solvers
        coarse_solver = None if solver else solvers.coarse_density
        solver = solver or solvers.density

        def evaluate_chunk(field: FoldedField, chunk: Tensor) -> Tensor:
            u = field.gaussian.to_whitened(chunk)
            noise, log_det, is_invalid = (
                invert_with_coarse_solver(field, u, coarse_solver, solvers.sampling)
                if coarse_solver
                else integrate_with_log_det(field, u, solver, to_noise=True)
            )
            log_prob = compute_standard_log_prob(noise) + log_det
            log_prob = log_prob + field.gaussian.compute_log_det(chunk)
            # Far in the tails, overflow produces NaN.
            return torch.stack([log_prob.nan_to_num(-torch.inf, neginf=-torch.inf), is_invalid], -1)

        log_prob, invalid_flags = self._map_chunks(
            evaluate_chunk, coordinates, output_dim=2, cost_per_point=self._jacobian_cost
        ).unbind(-1)
        if coarse_solver and invalid_flags.any():
            return self._recompute_invalid_log_prob(log_prob, coordinates, invalid_flags > 0)
        return log_prob

    def _recompute_invalid_log_prob(
        self, log_prob: Tensor, coordinates: Tensor, is_invalid: Tensor
    ) -> Tensor:
        """Return `log_prob` with the values at `is_invalid` recomputed by the density solver."""
        set_mask = is_invalid.any(1)
        # All sets need equally many points, so valid points pad the invalid ones.
        point_indices = is_invalid[set_mask].byte().topk(int(is_invalid.sum(1).max())).indices
        index = (set_mask.nonzero(), point_indices)
        flow = self if set_mask.all() else replace(self, sets=self.sets.select_sets(set_mask))
        solver = self.estimator.solvers.density
        recomputed = flow._compute_subspace_log_prob(coordinates[index], solver)
        return log_prob.index_put(index, recomputed.where(is_invalid[index], log_prob[index]))

    @use_worker_threads()
    def _map_chunks(
        self,
        function: Callable[[FoldedField, Tensor], Tensor],
        points: Tensor,
        *,
        output_dim: int,
        cost_per_point: int,
        show_progress: bool = False,
    ) -> Tensor:
        """Encode each set once, and apply `function` to chunks of its `points`.

        `cost_per_point` is the memory for one point, relative to one evaluation of the field.

        Returns:
            The outputs of `function`, (B, M, `output_dim`).
        """
        set_count, point_count, _ = points.shape
        outputs = points.new_empty(set_count, point_count, output_dim)
        if point_count == 0:
            return outputs
        is_cpu = points.device.type == "cpu"
        chunk_size = _CPU_CHUNK_SIZE if is_cpu else _ACCELERATOR_CHUNK_SIZE
        max_point_count = max(1, chunk_size // cost_per_point)
        batches = self.sets.batch_by_row_count(
            _ROWS_PER_POINT * chunk_size, min(chunk_size // _POINTS_PER_SET, max_point_count)
        )
        is_grad_enabled = torch.is_grad_enabled()
        progress_bar = create_progress_bar(
            "Sampling",
            set_count * point_count,
            delay=_PROGRESS_DELAY_SECONDS,
            enabled=show_progress,
        )

        def map_chunk(field: FoldedField, set_indices: Tensor, point_indices: slice) -> Tensor:
            with torch.set_grad_enabled(is_grad_enabled):  # Each thread has its own mode.
                chunk_outputs = function(field, points[set_indices, point_indices])
            progress_bar.update(chunk_outputs.shape[:2].numel())
            return chunk_outputs

        def map_batch(set_indices: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            field = self.single_set_field if set_count == 1 else self._encode_sets(x)
            chunk_count = math.ceil(point_count / max(1, max_point_count // len(set_indices)))
            stride = math.ceil(point_count / chunk_count)
            jobs = [
                partial(map_chunk, field, set_indices, slice(start, start + stride))
                for start in range(0, point_count, stride)
            ]
            return set_indices, torch.cat(run_jobs(jobs, is_thread_safe=is_cpu), 1)

        # A user's embedding net is not known to be thread-safe.
        is_thread_safe = is_cpu and not self.estimator.schema.input_shape
        with progress_bar:
            for window in batched(batches, _BATCHES_PER_THREAD * get_thread_count()):
                jobs = [partial(map_batch, *batch) for batch in window]
                for set_indices, batch_outputs in run_jobs(jobs, is_thread_safe=is_thread_safe):
                    outputs[set_indices] = batch_outputs
        return outputs
