"""Multi-start optimization by Newton's method, with derivatives from finite differences."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .mixture import Mixture, compute_log_volume, compute_triangular_root
from .target import Target

_INITIAL_SCALE = 0.003
#: The step of the differences, in standard deviations.
_STENCIL_SPACING = 0.3
_MAX_INITIAL_MISFIT = 1000.0
_MAX_TEMPERED_GAIN = 20.0
#: The prior's curvature in z is about 1, so no mode has a curvature much below this.
_MIN_CURVATURE = 0.25
_STEP_MULTIPLIERS = (3.0, 1.0, 0.4, 0.1, 0.02)
_MAX_STEP_LENGTH = 3.0
_MIN_IMPROVEMENT = 0.3
_ELEMENTS_PER_CALL = 1 << 22
_ITERATIONS_PER_PRECISION_CHECK = 5
#: From this rank, a Hessian from finite differences costs several times as much as a Jacobian.
_MIN_GRADIENT_RANK = 11
RIDGE_ITERATION_COUNT = 4
_MAX_MODES = 64
_NEGLIGIBLE_MASS_RATIO = math.exp(-15)


@dataclass(frozen=True)
class Optima:
    """The end points of S optimizations, in the coordinates of the target's basis.

    Attributes:
        points: The positions, (S, rank).
        log_density: The unnormalized log posterior at each, (S,).
        roots: The Cholesky factors of the Laplace approximations, (S, rank, rank).
    """

    points: Tensor
    log_density: Tensor
    roots: Tensor

    @property
    def log_mass(self) -> Tensor:
        """The Laplace approximation of the evidence around each point, (S,)."""
        constant = self.points.shape[1] / 2 * math.log(2 * math.pi)
        return self.log_density + compute_log_volume(self.roots) + constant

    def __len__(self) -> int:
        return len(self.points)

    def __add__(self, other: "Optima") -> "Optima":
        return Optima(
            torch.cat([self.points, other.points]),
            torch.cat([self.log_density, other.log_density]),
            torch.cat([self.roots, other.roots]),
        )

    def split_evenly(self, part_count: int) -> list["Optima"]:
        """Divide the optima into `part_count` consecutive parts."""
        fields = (self.points, self.log_density, self.roots)
        parts = zip(*(field.chunk(part_count) for field in fields), strict=True)
        return [Optima(*part) for part in parts]

    def has_higher_mode(self, max_log_density: Tensor, log_evidence: float) -> bool:
        """Return whether an optimum with appreciable mass is much denser than the densest draw."""
        # Typical draws lie rank / 2 below their mode.
        is_higher = self.log_density > max_log_density + 10 + self.points.shape[1]
        return bool((is_higher & (self.log_mass > log_evidence - 3)).any())

    def select_points(self, indices: list[int]) -> "Optima":
        """Return the optima at `indices`."""
        return Optima(self.points[indices], self.log_density[indices], self.roots[indices])

    def flag_covered(self, others: "Optima", max_distance: float) -> Tensor:
        """Flag those of `others` within the squared Mahalanobis distance `max_distance` of a
        Laplace approximation that has a similar volume."""
        dim = self.points.shape[1]
        offsets = (others.points - self.points[:, None]).mT
        whitened = torch.linalg.solve_triangular(self.roots, offsets, upper=False)
        log_ratios = compute_log_volume(others.roots) - compute_log_volume(self.roots)[:, None]
        is_distinct = (whitened.square().sum(1) > max_distance) | (log_ratios.abs() > 2 + dim / 4)
        return ~is_distinct.all(0)

    def find_distinct(
        self, is_candidate: Tensor, max_distance: float, max_count: int | None = None
    ) -> list[int]:
        """Return the indices of up to `max_count` distinct candidates, by descending mass."""
        log_mass = self.log_mass.clamp(min=-1e300)
        remaining = is_candidate.clone()
        indices: list[int] = []
        for _ in range(max_count or len(remaining)):
            if not remaining.any():
                break
            indices.append(int(log_mass.masked_fill(~remaining, -torch.inf).argmax()))
            remaining &= ~self.select_points(indices[-1:]).flag_covered(self, max_distance)
        return indices

    def select_modes(self, min_mass_ratio: float) -> list[int]:
        """Return an index for each distinct mode with `min_mass_ratio` of the largest mass."""
        log_mass = self.log_mass.clamp(min=-1e300)
        has_mass = log_mass >= log_mass.max() + math.log(min_mass_ratio)
        return self.find_distinct(has_mass, self.points.shape[1] + 4, _MAX_MODES)

    def to_mixture(self) -> Mixture:
        """Return one component for each distinct mode."""
        return self.select_points(self.select_modes(_NEGLIGIBLE_MASS_RATIO)).create_mixture()

    def create_mixture(self) -> Mixture:
        """Return one component for each optimum.

        The weights are the square roots of the masses, so that small modes are proposed often
        enough to estimate their mass.
        """
        weights = (self.log_mass.clamp(min=-1e300) / 2).softmax(0)
        return Mixture(weights[None], self.points[None], self.roots[None])


def count_solves_per_iteration(rank: int) -> int:
    """Return the number of solves in one iteration from one starting point."""
    return rank * (rank + 3) // 2 + len(_STEP_MULTIPLIERS)


def find_optima(
    target: Target,
    starts: Tensor,
    max_iterations: int,
    max_beta: float = 1.0,
    *,
    temper: bool = True,
) -> Optima:
    """Maximize the posterior density from each of (S, D) `starts`.

    Each iteration measures the gradient and the Hessian in the coordinates that the previous
    Hessian whitens, so the differences adapt to any scale and correlation. A sharp likelihood is
    tempered at first, since Newton's method is slow along a narrow curved ridge. A `max_beta`
    above 1 approaches the maximum of the likelihood instead. Tempering lets the prior pull all
    starts to the same one of two adjacent modes, which `temper=False` avoids.

    With many parameters and a gradient, cheaper Gauss-Newton iterations come first. Those with
    finite differences always follow, so the optima do not rely on a correct gradient.
    """
    axes = _create_initial_axes(target, len(starts))
    run_newton = partial(_run_newton, target, max_iterations, max_beta, temper=temper)
    with target.preserve_precision():  # The optima may be atypical of the posterior.
        if target.rank >= _MIN_GRADIENT_RANK and target.should_use_gradient():
            approximate = run_newton(starts, axes, use_gradient=True)
            starts = approximate.points
            axes = approximate.roots
        return run_newton(starts, axes, use_gradient=False)


def move_to_ridge(target: Target, starts: Tensor, axes: Tensor | None = None) -> Optima:
    """Take a few iterations of `find_optima` from (S, D) `starts`, with any known (S, D, D) `axes`.

    Without tempering and Gauss-Newton iterations, they move across a ridge, and little along it.
    """
    axes = _create_initial_axes(target, len(starts)) if axes is None else axes
    with target.preserve_precision():
        return _run_newton(
            target, RIDGE_ITERATION_COUNT, 1.0, starts, axes, temper=False, use_gradient=False
        )


def _create_initial_axes(target: Target, count: int) -> Tensor:
    return _INITIAL_SCALE * torch.eye(target.rank, dtype=torch.float64).expand(count, -1, -1)


def _run_newton(
    target: Target,
    max_iterations: int,
    max_beta: float,
    z: Tensor,
    axes: Tensor,
    *,
    temper: bool,
    use_gradient: bool,
) -> Optima:
    z = z.clone()
    axes = axes.clone()
    log_likelihood = target.compute_log_likelihood(z)
    beta = max_beta * (_MAX_INITIAL_MISFIT / log_likelihood.abs()).clamp(max=1)
    if not temper:
        beta.fill_(max_beta)
    stencil = _STENCIL_SPACING * _create_stencil(target.rank)
    active_indices = (log_likelihood + target.compute_log_prior(z)).isfinite().nonzero()[:, 0]
    for iteration in range(max_iterations):
        if not len(active_indices):
            break
        if iteration % _ITERATIONS_PER_PRECISION_CHECK == 3:
            best = log_likelihood.argmax()[None]
            if target.update_precision(z[best], log_likelihood[best], 12 * float(beta[best])):
                log_likelihood = target.compute_log_likelihood(z, log_likelihood.isfinite())
        center = _Points(z[active_indices], log_likelihood[active_indices], beta[active_indices])
        offsets = (stencil[:0] if use_gradient else stencil) @ axes[active_indices].mT
        active_target = target.select_parts(active_indices, len(z))
        differences, offset_values = _evaluate_offsets(active_target, center, offsets)
        direction, new_axes, is_well_scaled = (
            _solve_gauss_newton(target, center)
            if use_gradient
            else _solve_newton(differences, axes[active_indices])
        )
        axes[active_indices] = new_axes
        length = direction.norm(dim=1, keepdim=True)
        direction = direction * (_MAX_STEP_LENGTH / length).clamp(max=1)
        steps = direction[:, None] * direction.new_tensor(_STEP_MULTIPLIERS)[:, None]
        gains, step_values = _evaluate_offsets(active_target, center, steps)
        # A stencil point can be the best one where the density is not smooth.
        gain, index = torch.cat([gains, differences], 1).max(1)
        step = torch.cat([steps, offsets], 1).take_along_dim(index[:, None, None], 1)[:, 0]
        value = torch.cat([step_values, offset_values], 1).gather(1, index[:, None])[:, 0]
        is_improved = gain > 0
        new_z = target.projection.lift(target.projection.project(center.z) + step, center.z)
        z[active_indices[is_improved]] = new_z[is_improved]
        log_likelihood[active_indices[is_improved]] = value[is_improved]
        is_near_optimum = gain < _MAX_TEMPERED_GAIN + target.rank
        beta[active_indices] = (center.beta * (1 + 9 * is_near_optimum)).clamp(max=max_beta)
        active_indices = active_indices[
            (gain > _MIN_IMPROVEMENT) | ~is_well_scaled | (center.beta < max_beta)
        ]
    log_density = (
        log_likelihood
        + target.compute_log_prior(z)
        - target.projection.compute_complement_log_prob(z)
    )
    return Optima(target.projection.project(z), log_density, compute_triangular_root(axes))


def fit_quadratics(target: Target, z: Tensor, axes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maxima, (S, rank), and the Cholesky factors of quadratic fits to the log density
    at (S, D) points, from differences along the columns of (S, rank, rank) `axes`."""
    center = _Points(z, target.compute_log_likelihood(z), z.new_ones(len(z)))
    offsets = _STENCIL_SPACING * _create_stencil(target.rank) @ axes.mT
    direction, axes, _ = _solve_newton(_evaluate_offsets(target, center, offsets)[0], axes)
    return target.projection.project(z) + direction, compute_triangular_root(axes)


class _Points(NamedTuple):
    """The positions of S optimizations, with their log likelihoods and inverse temperatures."""

    z: Tensor
    log_likelihood: Tensor
    beta: Tensor


def _create_stencil(dim: int) -> Tensor:
    """Return the rows +eᵢ, then -eᵢ, then eᵢ + eⱼ for i < j."""
    identity = torch.eye(dim, dtype=torch.float64)
    first, second = torch.triu_indices(dim, dim, 1)
    return torch.cat([identity, -identity, identity[first] + identity[second]])


def _evaluate_offsets(target: Target, center: _Points, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the change in tempered log density, and the log likelihood, (S, P) each, at
    (S, P, rank) `offsets` from `center`."""
    z = center.z[:, None]
    reference = target.compute_log_prior(z)
    parts = [
        target.evaluate(target.projection.lift(target.projection.project(z) + part, z), reference)
        for part in offsets.split(max(1, _ELEMENTS_PER_CALL // z.numel()), 1)
    ]
    log_prior, log_likelihood = (torch.cat(values, 1) for values in zip(*parts, strict=True))
    change = center.beta[:, None] * (log_likelihood - center.log_likelihood[:, None])
    change = change + log_prior - reference
    return change.where(change.isfinite(), -torch.inf), log_likelihood


def _solve_gauss_newton(target: Target, center: _Points) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same as `_solve_newton` from the model's Jacobian, for a target without basis."""
    derivatives = target.compute_derivatives(center.z, probe_count=2 * target.dim)
    gradient = center.beta[:, None] * derivatives.gradient + target.compute_prior_gradient(center.z)
    rows = center.beta.sqrt()[:, None, None] * derivatives.rows.nan_to_num(0.0, 0.0, 0.0)
    identity = torch.eye(target.dim, dtype=torch.float64).expand(len(rows), -1, -1)
    precision_root = torch.linalg.qr(torch.cat([rows, identity], 1), mode="r").R
    axes = torch.linalg.solve_triangular(precision_root, identity, upper=True)
    direction = (axes @ axes.mT @ gradient.nan_to_num(0.0, 0.0, 0.0)[..., None])[..., 0]
    return direction, axes, torch.ones_like(center.beta, dtype=torch.bool)


def _solve_newton(differences: Tensor, axes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ascent direction, (S, rank), the new axes, (S, rank, rank), and whether the
    old axes had about the right scale, from the stencil's (S, P) differences."""
    dim = axes.shape[1]
    is_feasible = differences.isfinite().all(1)
    differences = differences.where(is_feasible[:, None], 0)
    forward, backward, cross = differences.tensor_split([dim, 2 * dim], 1)
    first, second = torch.triu_indices(dim, dim, 1)
    hessian = (forward + backward).diag_embed()
    hessian[:, first, second] = cross - forward[:, first] - forward[:, second]
    values, vectors = torch.linalg.eigh(hessian / _STENCIL_SPACING**2, UPLO="U")
    # Absolute curvatures turn a saddle point into a direction of ascent.
    min_curvature = _MIN_CURVATURE * axes.mT @ axes
    values, vectors = torch.linalg.eigh(
        (vectors * values.abs()[:, None]) @ vectors.mT + min_curvature
    )
    values = values.clamp(1e-6, 1e8)
    whitening = vectors * values.rsqrt()[:, None]
    # Keep the larger of the curvature and its minimum in each direction. Their sum would narrow
    # the Laplace approximation, and lower its mass by 0.1 nats for each uninformed direction.
    fractions, vectors = torch.linalg.eigh(whitening.mT @ min_curvature @ whitening)
    whitening = whitening @ vectors * fractions.maximum(1 - fractions).rsqrt()[:, None]
    gradient = (forward - backward) / (2 * _STENCIL_SPACING)
    new_axes = (axes @ whitening).where(is_feasible[:, None, None], axes / 4)
    direction = (new_axes @ whitening.mT @ gradient[..., None])[..., 0]
    return direction, new_axes, is_feasible & (values.log().abs().amax(1) < 2)
