"""The rows and posterior draws on which a candidate's information gain is conditioned."""

from typing import NamedTuple

from torch import Tensor


class Scenario(NamedTuple):
    """A set of rows, with draws of its posterior.

    Attributes:
        rows: The observed rows, followed by any simulated ones, (N, F). N may be 0.
        theta: The draws, (M, D).
        log_evidence: The log evidence of the rows, or None if the draws are the network's.
    """

    rows: Tensor
    theta: Tensor
    log_evidence: float | None
