"""The sample sizes of the independent check."""

from typing import NamedTuple

#: The largest parameter count for which the check may run SMC.
MAX_SMC_DIM = 64
_MAX_ELEMENTS = 1 << 25


class Effort(NamedTuple):
    """The sizes of a search for modes and of an importance sample.

    Attributes:
        start_count: The number of optimizations.
        candidate_count: The number of standard normal draws among which their starts are selected.
        round_size: The number of draws in one round of importance sampling.
        max_draw_count: The largest number of draws in all rounds.
        min_ess: The effective sample size at which the rounds stop.
    """

    start_count: int
    candidate_count: int
    round_size: int
    max_draw_count: int
    min_ess: int


#: For particles on a field with one mode, where the fit itself costs about 1,000 solves.
LOW_EFFORT = Effort(
    start_count=12, candidate_count=32, round_size=128, max_draw_count=384, min_ess=40
)
HIGH_EFFORT = Effort(
    start_count=96, candidate_count=2048, round_size=2048, max_draw_count=6144, min_ess=1500
)


def limit_point_count(count: int, dim: int) -> int:
    """Reduce `count` to the number of points of `dim` parameters within the memory limit."""
    return min(count, max(LOW_EFFORT.round_size, _MAX_ELEMENTS // dim))
