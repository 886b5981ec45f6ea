"""The convergence criteria: a method's diagnostics, and then the independent check."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import normalize

from ..numerics.errors import ConvergenceError
from ..numerics.subspace import Subspace
from ..problem.informed_subspace import MAX_RANK
from ..sampling.target import Target
from .maps.composition import ComposedMap
from .maps.evaluation import MapEvaluation, sample_residual_gradients
from .settings import MAX_TRANSPORT_ELEMENTS, MapSettings, ProjectedSVNSettings, SteinSettings
from .stein.state import SteinState
from .verification.comparison import describe_discrepancy
from .verification.effort import HIGH_EFFORT, LOW_EFFORT, MAX_SMC_DIM
from .verification.mode_search import search_modes
from .verification.reference import sample_reference_draws

#: The fraction of particles that may lie at the boundary of the region where the model succeeds.
_MAX_BOUNDARY_FRACTION = 0.02
#: The outward step that detects this boundary, relative to a particle's offset from the mean.
_BOUNDARY_STEP = 0.03
_MAX_KL_BOUND = 1.0
_MAX_OTHER_MODE_MASS = 0.02
#: The sampling variance of the moments of stationary particles, over that of independent draws.
_STEIN_VARIANCE_RATIO = 0.25
#: The final evaluation of a map takes this multiple of `num_points` draws.
_EVALUATION_SIZE_FACTOR = 4
#: A smaller missed mass comes from only a few reference draws, so the map's estimate is used.
_REFERENCE_RESOLUTION = 0.005
_UNVERIFIED_REASON = "the result could not be checked against independent draws."


def diagnose_particles(target: Target, state: SteinState, settings: SteinSettings) -> str | None:
    """Return the reason why the particles have not converged, or None if they have."""
    is_projected = isinstance(settings, ProjectedSVNSettings)
    boundary_fraction = _compute_boundary_fraction(target, state.z)
    if boundary_fraction > _MAX_BOUNDARY_FRACTION:
        return (
            f"{boundary_fraction:.0%} of the particles have accumulated at the boundary of a "
            "region where the model fails, or that the constraint excludes. Add that bound to the "
            "prior's marginals, or `refine` a map."
        )
    subspace = state.subspace
    if subspace and not subspace.kl_bound <= _MAX_KL_BOUND:
        can_grow = is_projected and subspace.rank < MAX_RANK
        advice = "Set `subspace` to a higher rank or lower threshold, or fit" if can_grow else "Fit"
        return (
            f"the posterior differs from a standard normal in more than the {subspace.rank} "
            f"directions kept, by up to {subspace.kl_bound:.2g} nats. {advice} a lazy map."
        )
    if not state.is_stationary(settings.tolerance):
        return (
            f"the relative Stein gradient is {state.residual:.2g} (the tolerance is "
            f"{settings.tolerance}), and the particles have {state.spread:.2g} of the variance of "
            "the posterior. Increase `max_iterations` or `num_particles`, or fit a map."
        )
    return _verify_particles(target, state.z, subspace if is_projected else None)


def _compute_boundary_fraction(target: Target, z: Tensor) -> float:
    """Compute the fraction of the particles at which the model fails after a short outward step.

    No gradient indicates such a boundary, so the particles converge as if there were none.
    """
    log_likelihood = target.compute_log_likelihood(z + _BOUNDARY_STEP * (z - z.mean(0)))
    return 1 - float(log_likelihood.isfinite().float().mean())


def _verify_particles(target: Target, z: Tensor, subspace: Subspace | None) -> str | None:
    """Compare particles with reference draws. `subspace` is that of projected SVN, or None."""
    effort = LOW_EFFORT if target.dim > MAX_SMC_DIM else HIGH_EFFORT
    search = search_modes(target, z, effort)
    other_mass = 1 - float(search.masses.max())
    if subspace and other_mass > _MAX_OTHER_MODE_MASS:
        return (
            f"the particles start at one mode, but optimization finds {len(search.modes)}, with "
            f"about {other_mass:.0%} of the mass outside the largest. Use `sample_reference`."
        )
    try:
        reference = sample_reference_draws(target, search, effort)
    except ConvergenceError as error:
        return f"{_UNVERIFIED_REASON} {error}"
    directions = normalize(reference.directions, dim=0)
    # Outside its subspace, the particles of projected SVN are independent draws.
    moved_fraction = subspace.project(directions.T).square().sum(1) if subspace else 1.0
    discrepancy = describe_discrepancy(
        z @ directions,
        reference.z @ directions,
        reference.weights,
        variance_ratio=1 - (1 - _STEIN_VARIANCE_RATIO) * moved_fraction,
    )
    if discrepancy is None:
        return None
    return (
        f"{discrepancy} between the particles and independent draws of the posterior. Use "
        "`sample_reference`, or `refine` a map."
    )


class MapDiagnosis(NamedTuple):
    """The diagnostics that `MapPosterior` documents, and the reason of a `failure`, or None."""

    variance_diagnostic: float
    trace_diagnostic: float
    missed_mass: float
    failure: str | None


def diagnose_map(target: Target, q: ComposedMap, settings: MapSettings) -> MapDiagnosis:
    """Evaluate the best map on new points, since the minimum over iterations is biased low."""
    draw_count = min(
        _EVALUATION_SIZE_FACTOR * settings.num_points, MAX_TRANSPORT_ELEMENTS // target.dim
    )
    evaluation = MapEvaluation.from_map(target, q, draw_count)
    variance = evaluation.variance_diagnostic
    missed_mass = evaluation.missed_mass
    trace = float(sample_residual_gradients(target, q).square().sum(2).mean()) / 2
    failure = None
    try:
        search = search_modes(target, q.sample(HIGH_EFFORT.start_count, target.stream), HIGH_EFFORT)
        reference = sample_reference_draws(target, search, HIGH_EFFORT, q)
    except ConvergenceError as error:
        failure = f"{_UNVERIFIED_REASON} {error}"
    else:
        residuals = reference.log_prob - q.log_prob(reference.z)
        is_missed = evaluation.flag_underweighted_points(residuals)
        reference_mass = float(reference.weights[is_missed].sum())
        if reference_mass > _REFERENCE_RESOLUTION:
            missed_mass = max(missed_mass, reference_mass)
    if not variance + missed_mass <= settings.tolerance:
        failure = (
            f"the variance diagnostic is {variance:.2g} and the missed mass {missed_mass:.2g} "
            f"(the tolerance of their sum is {settings.tolerance}). `refine` converts the map to "
            "exact draws."
        )
    return MapDiagnosis(variance, trace, missed_mass, failure)
