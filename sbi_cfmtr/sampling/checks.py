"""Checks of draws against independent estimates. Each returns the reason for a failure, or None."""

import math

from torch import Tensor

from .equilibration import Draws
from .importance import Evidence
from .modes import Optima

_MIN_EVIDENCE_ERROR = 0.003
_MAX_EVIDENCE_ERROR = 0.25
#: The largest standard error of a bridge estimate that no other estimate confirms. A larger one
#: indicates so little overlap with the guide that the estimate is also biased.
_MAX_UNCONFIRMED_ERROR = 0.06
#: The nats by which SMC may underestimate the log evidence if importance sampling confirms it.
_MAX_TEMPERING_BIAS = 2.5
#: Estimates agree if they differ by at most this many standard errors.
_AGREEMENT_THRESHOLD = 3.5


def check_optima(draws: Draws, optima: Optima) -> str | None:
    """Check that no known mode has a much higher log density than all draws."""
    if draws.has_higher_optimum(optima):
        return "optimization finds a mode with a much higher density than all draws"
    return None


def check_visits(
    draws: Draws, searches: list[Tensor], *, min_visit_count: int, max_mass: float
) -> str | None:
    """Check that at most `max_mass` lies in modes with too few visits by `searches`."""
    mass = draws.compute_unvisited_mass(searches, min_visit_count)
    if mass > max_mass:
        return f"{mass:.1%} of the mass lies in modes that an independent search missed"
    return None


def check_searches(draws: Draws, searches: list[Tensor]) -> str | None:
    """Check that most mass was found by several `searches`, so that a missed mode is unlikely."""
    for min_visit_count, max_mass in ((2, 0.01), (3, 0.2), (len(searches), 0.5)):
        failure = check_visits(draws, searches, min_visit_count=min_visit_count, max_mass=max_mass)
        if failure:
            return failure
    return None


def check_agreement(bridge: Evidence, other: Evidence | None, name: str) -> str | None:
    """Check that the bridge estimate is precise, and agrees with the `other` one."""
    max_error = _MAX_UNCONFIRMED_ERROR if other is None else _MAX_EVIDENCE_ERROR
    if not bridge.standard_error <= max_error:
        return f"the log evidence has a standard error of {bridge.standard_error:.2g}"
    if other is None:
        return None
    error = math.hypot(bridge.standard_error, other.standard_error, _MIN_EVIDENCE_ERROR)
    if abs(bridge.value - other.value) <= _AGREEMENT_THRESHOLD * error:
        return None
    return (
        f"the log evidence is {bridge.value:.2f} ± {bridge.standard_error:.2f} by bridge sampling "
        f"and {other.value:.2f} ± {other.standard_error:.2f} by {name}"
    )


def check_tempering(
    bridge: Evidence, smc: Evidence, importance: Evidence | None, previous: Evidence | None
) -> str | None:
    """Compare `bridge` with the `smc` estimate, which is biased low if the particles mix slowly.

    A bias below `_MAX_TEMPERING_BIAS` is accepted if `importance` confirms the bridge estimate. A
    larger one indicates a phase transition, and the independent `previous` run must confirm it.
    """
    # Four replicates give an imprecise standard error, so it is inflated.
    tempering = Evidence(smc.value, math.hypot(1.3 * smc.standard_error, 0.03))
    failure = check_agreement(bridge, tempering, "tempering")
    bias = bridge.value - smc.value
    if not failure or bias < 0:
        return failure
    if importance and bias < _MAX_TEMPERING_BIAS:
        return None
    return check_agreement(bridge, previous, "the previous run") if previous else failure


def combine_estimates(bridge: Evidence, importance: Evidence | None) -> Evidence:
    """Return the more precise estimate, with an error that covers their disagreement."""
    best = bridge
    disagreement = 0.0
    if importance is not None:
        best = min(bridge, importance, key=lambda estimate: estimate.standard_error)
        variance = bridge.standard_error**2 + importance.standard_error**2
        disagreement = max((bridge.value - importance.value) ** 2 - variance, 0) / 4
    variance = best.standard_error**2 + disagreement + _MIN_EVIDENCE_ERROR**2
    return Evidence(best.value, math.sqrt(variance))
