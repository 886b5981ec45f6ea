"""Selection of the cheapest solvers that agree with a fine grid on a trained flow.

A Runge-Kutta step whose times and weights are fitted to one flow needs about half the
evaluations of the midpoint rule (Shaul et al. 2024, "Bespoke non-stationary solvers").
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..numerics.statistics import compute_standard_log_prob
from .folded_field import FoldedField
from .solvers import (
    FixedSolver,
    Solvers,
    Tableau,
    compute_tolerance,
    count_evaluations,
    create_time_grid,
    integrate_flow,
    integrate_with_log_det,
)
from .velocity import PATH_ANGLE, Condition, VelocityField

_CANDIDATE_STEP_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_CANDIDATE_STAGE_COUNTS = (2, 3, 4, 6, 8, 12)
_REFERENCE_STEP_COUNT = 48
#: The reference for a nearly straight flow, such as that of a Gaussian posterior.
_STRAIGHT_REFERENCE_STEP_COUNT = 5
#: The largest squared error at any point of a nearly straight flow, relative to the tolerance.
_STRAIGHT_TOLERANCE_FACTOR = 0.5
#: The largest probability mass at points where the density solver's determinant is not positive.
_MAX_INVALID_MASS = 1e-3
#: Above this dimension, fewer points test the determinant, as each costs D + 1 evaluations.
_MAX_FULLY_PROBED_DIM = 4
#: A coarse density solver has at least this fraction of the sampling solver's evaluations.
_MIN_COARSE_COST_RATIO = 0.7
#: A coarse density solver has less than this fraction of the density solver's evaluations.
_MAX_COARSE_COST_RATIO = 0.6

_FIT_POINTS_PER_TEST_POINT = 3
_MIN_FIT_TARGET_STEP_COUNT = 12
_FIT_STEP_COUNT = 80
_FIT_BATCH_SIZE = 256
_FIT_LEARNING_RATE = 0.1
_FIT_BETAS = (0.8, 0.95)
#: Added to the squared distance, so that its root is differentiable at zero.
_FIT_DISTANCE_EPSILON = 1e-3


class _Endpoints(NamedTuple):
    """(B, M, D) points of `noise`, and the whitened points `u` on the same trajectories."""

    noise: Tensor
    u: Tensor


def select_solvers(
    field: VelocityField,
    condition: Condition,
    noise: Tensor,
    stream: RandomStream,
    *,
    fit_tableaus: bool,
) -> Solvers:
    """Select the solvers for draws and for densities.

    Args:
        field: The trained velocity field.
        condition: B encoded validation sets.
        noise: Standard normal test points, (B, M, D).
        stream: The source of the points that tableaus are fitted on.
        fit_tableaus: Whether to fit tableaus, in addition to testing midpoint rules.
    """
    selector = _SolverSelector(FoldedField(field, condition), noise, stream)
    sampling_step_count = _select_step_count(selector.is_valid_for_sampling)
    density_step_count = _select_step_count(selector.is_valid_for_density)
    if not fit_tableaus:
        return Solvers(sampling_step_count, density_step_count)
    return selector.select_tableaus(sampling_step_count, density_step_count)


def _select_step_count(is_valid: Callable[[FixedSolver], bool]) -> int:
    return next(filter(is_valid, _CANDIDATE_STEP_COUNTS), _REFERENCE_STEP_COUNT)


class _SolverSelector:
    """The accuracy tests and the tableau search for one flow.

    The reference grid reverses each candidate's map. The error is measured in noise space, where
    the posterior has unit variance however narrow it is in θ.
    """

    def __init__(self, field: FoldedField, noise: Tensor, stream: RandomStream) -> None:
        self._field = field
        self._noise = noise
        self._stream = stream
        self._reference_solver = self._select_reference_solver()
        self._reference_draws = self._integrate_flow(noise, self._reference_solver, to_noise=False)

    def is_valid_for_sampling(self, solver: FixedSolver) -> bool:
        """Return whether `solver` is accurate from noise to draws."""
        draws = self._integrate_flow(self._noise, solver, to_noise=False)
        return self._is_noise_recovered(draws, self._reference_solver)

    def is_valid_for_density(self, solver: FixedSolver) -> bool:
        """Return whether `solver` is accurate from draws to noise, and nearly injective.

        A solver that maps the regions between modes to high-density noise counts their mass twice.
        Draws of the Gaussian head, which are standard normal in u, cover those regions.
        """
        if not self._is_accurate_to_noise(solver):
            return False
        _, point_count, dim = self._noise.shape
        probe_count = _MAX_FULLY_PROBED_DIM * point_count // max(dim, _MAX_FULLY_PROBED_DIM)
        probes = self._noise[:, : max(1, probe_count)]
        mapped = integrate_with_log_det(self._field, probes, solver, to_noise=True)
        log_prob = compute_standard_log_prob(mapped.points) + mapped.log_det
        weights = (log_prob - compute_standard_log_prob(probes)).exp()
        return not weights.where(mapped.is_invalid, 0).mean() > _MAX_INVALID_MASS

    def select_tableaus(self, sampling_step_count: int, density_step_count: int) -> Solvers:
        """Replace each midpoint rule by a valid tableau with fewer evaluations, if one is found."""
        endpoints, extended_endpoints = self._sample_endpoints(sampling_step_count)
        sampling = self._find_tableau(
            endpoints,
            (sampling_step_count / 2, 2 * sampling_step_count),
            self.is_valid_for_sampling,
            to_noise=False,
        )
        density = self._find_tableau(
            extended_endpoints,
            (density_step_count / 2, 2 * density_step_count),
            self.is_valid_for_density,
            to_noise=True,
        )
        solvers = Solvers(sampling or sampling_step_count, density or density_step_count)
        coarse_stage_range = (
            count_evaluations(solvers.sampling) * _MIN_COARSE_COST_RATIO,
            count_evaluations(solvers.density) * _MAX_COARSE_COST_RATIO,
        )
        coarse_density = self._find_tableau(
            endpoints, coarse_stage_range, self._is_accurate_to_noise, to_noise=True
        )
        return solvers._replace(coarse_density=coarse_density)

    def _integrate_flow(self, points: Tensor, solver: FixedSolver, *, to_noise: bool) -> Tensor:
        return integrate_flow(self._field, points, solver, to_noise=to_noise)

    def _select_reference_solver(self) -> int:
        """Return a coarse grid if it reverses the coarsest candidate at every test point."""
        draws = self._integrate_flow(self._noise, _CANDIDATE_STEP_COUNTS[0], to_noise=False)
        noise = self._integrate_flow(draws, _STRAIGHT_REFERENCE_STEP_COUNT, to_noise=True)
        max_squared_error = (noise - self._noise).square().sum(-1).max()
        if max_squared_error < _STRAIGHT_TOLERANCE_FACTOR * compute_tolerance(noise.shape[-1]):
            return _STRAIGHT_REFERENCE_STEP_COUNT
        return _REFERENCE_STEP_COUNT

    def _is_accurate_to_noise(self, solver: FixedSolver) -> bool:
        return self._is_noise_recovered(self._reference_draws, solver)

    def _is_noise_recovered(self, draws: Tensor, solver: FixedSolver) -> bool:
        errors = self._integrate_flow(draws, solver, to_noise=True) - self._noise
        mean_squared_error = errors.square().sum(-1).clamp(max=1).mean()
        return bool(mean_squared_error < compute_tolerance(errors.shape[-1]))

    def _sample_endpoints(self, sampling_step_count: int) -> tuple[_Endpoints, _Endpoints]:
        """Return the endpoints for the flow's draws, without and with the Gaussian head's draws.

        Densities are also evaluated between and around the modes, where only the head's draws lie.
        """
        set_count, point_count, dim = self._noise.shape
        generator = self._stream.get_generator(self._noise.device)
        noise = torch.randn(
            (set_count, _FIT_POINTS_PER_TEST_POINT * point_count, dim),
            dtype=self._noise.dtype,
            device=self._noise.device,
            generator=generator,
        )
        step_count = max(sampling_step_count, _MIN_FIT_TARGET_STEP_COUNT)
        draws = self._integrate_flow(noise, step_count, to_noise=False)
        probes = torch.randn_like(self._noise, generator=generator)
        probe_noise = self._integrate_flow(probes, self._reference_solver, to_noise=True)
        extended = _Endpoints(torch.cat([noise, probe_noise], 1), torch.cat([draws, probes], 1))
        return _Endpoints(noise, draws), extended

    def _find_tableau(
        self,
        endpoints: _Endpoints,
        stage_range: tuple[float, float],
        is_valid: Callable[[FixedSolver], bool],
        *,
        to_noise: bool,
    ) -> Tableau | None:
        """Return the smallest valid tableau with a stage count in the half-open `stage_range`."""
        for stage_count in _CANDIDATE_STAGE_COUNTS:
            if stage_range[0] <= stage_count < stage_range[1]:
                tableau = self._fit_tableau(endpoints, stage_count, to_noise=to_noise)
                if is_valid(tableau):
                    return tableau
        return None

    @torch.enable_grad()
    def _fit_tableau(self, endpoints: _Endpoints, stage_count: int, *, to_noise: bool) -> Tableau:
        """Fit a tableau that connects `endpoints`, starting from Euler steps at midpoint times."""
        starts = endpoints.u if to_noise else endpoints.noise
        targets = endpoints.noise if to_noise else endpoints.u
        grid = starts.new_tensor(create_time_grid(stage_count, to_noise=to_noise))
        durations = grid.diff()
        angles = PATH_ANGLE * durations.expand(stage_count, -1)
        initial = torch.cat([(grid[:-1] + durations / 2)[:, None], angles], 1)
        scales = torch.cat([durations[:, None], angles], 1).abs()
        offsets = torch.zeros_like(initial, requires_grad=True)
        optimizer = torch.optim.Adam([offsets], betas=_FIT_BETAS)
        points_per_set = max(1, _FIT_BATCH_SIZE // len(starts))
        for step in range(_FIT_STEP_COUNT):
            indices = torch.randint(
                starts.shape[1], (points_per_set,), generator=self._stream.generator
            )
            tableau = [row.unbind() for row in _get_stage_rows(initial + scales * offsets)]
            images = self._integrate_flow(starts[:, indices], tableau, to_noise=to_noise)
            squared_distances = (images - targets[:, indices]).square().sum(-1)
            loss = (squared_distances + _FIT_DISTANCE_EPSILON).sqrt().mean()
            (offsets.grad,) = torch.autograd.grad(loss, offsets)
            optimizer.param_groups[0]["lr"] = _FIT_LEARNING_RATE * (1 - step / _FIT_STEP_COUNT)
            optimizer.step()
        return [row.tolist() for row in _get_stage_rows(initial + scales * offsets.detach())]


def _get_stage_rows(matrix: Tensor) -> list[Tensor]:
    """Return the time and the k + 1 weights in each row k of an (S, 1 + S) `matrix`."""
    return [row[: index + 2] for index, row in enumerate(matrix)]
