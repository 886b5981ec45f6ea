"""One observed set, together with the problem that it belongs to."""

from typing import NamedTuple, Self

from torch import Tensor
from torch.distributions import Distribution

from ..data.schema import Schema
from ..numerics.aliases import SetLike
from .inverse_problem import InverseProblem


class ObservedProblem(NamedTuple):
    """The observation and the model for which a result was computed.

    Attributes:
        x_o: The observed set, (N, F).
        prior: The prior over θ.
        schema: The names of the parameters and columns.
        task: The task, or None if the result was computed without one.
    """

    x_o: Tensor
    prior: Distribution
    schema: Schema
    task: InverseProblem | None

    @classmethod
    def from_task(cls, task: InverseProblem, x_o: SetLike) -> Self:
        """Parse the set `x_o`, (N, F), and combine it with the prior and the schema of `task`."""
        return cls(task.schema.parse_observation(x_o).rows, task.get_prior(), task.schema, task)

    def check_same_observation(self, x_o: SetLike | None) -> None:
        """Raise a `ValueError` unless `x_o` is None or equals the observed set, in any order."""
        if x_o is not None and not self.schema.parse_observation(x_o).is_equal_to(self.x_o):
            raise ValueError("This result was computed for another set than `x_o`.")
