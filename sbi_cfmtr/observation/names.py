"""The names of a task, against which the strings in an observation model are resolved."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from torch import Tensor


class NoiseArgumentError(ValueError):
    """A value from θ or from the design is invalid as an argument of an observation model."""


class Requirement(Enum):
    """The valid values of an argument of an observation model, with their description."""

    FINITE = "finite"
    POSITIVE = "positive and finite"
    NON_NEGATIVE = "non-negative and finite"
    COUNT = "a non-negative integer"

    def flag_violations(self, values: Tensor) -> Tensor:
        """Flag the invalid `values`. NaN, which pads sets, is never flagged."""
        if self is Requirement.FINITE:
            return values.isinf()
        is_invalid = values.isinf() | (values <= 0 if self is Requirement.POSITIVE else values < 0)
        return is_invalid | (values.frac() > 0) if self is Requirement.COUNT else is_invalid


@dataclass(frozen=True)
class Reference:
    """An argument of an observation model that is a column of θ, or of the design.

    Attributes:
        name: The name of the parameter or of the design column.
        index: Its index in θ or in the design.
        is_parameter: Whether it is a parameter.
        argument_name: The name of the model's argument, for error messages.
        requirement: The valid values of that argument.
    """

    name: str
    index: int
    is_parameter: bool
    argument_name: str
    requirement: Requirement

    def describe_requirement(self) -> str:
        """Return a clause that states the requirement, for error messages."""
        source = "parameter" if self.is_parameter else "design column"
        return (
            f"noise's {self.argument_name}, the {source} {self.name!r}, must be "
            f"{self.requirement.value}"
        )

    def select_values(self, theta: Tensor, design: Tensor | None) -> Tensor:
        """Return the column in a shape that broadcasts to (B, N, 1).

        Raises:
            NoiseArgumentError: If a value is invalid. That is checked only on the CPU, which
                avoids a synchronization.
        """
        if self.is_parameter:
            values = theta[:, None, self.index, None]
            # A draw from a prior that is bounded by 0 may round to 0.
            is_invalid = values < 0
            remedy = "Use a prior that keeps it positive."
        elif design is None:
            raise ValueError(f"The noise reads the design column {self.name!r}. Pass `design`.")
        else:
            values = design[..., self.index, None]
            is_invalid = self.requirement.flag_violations(values)
            remedy = "Correct the design, also in rows whose measurement is missing."
        if values.is_cpu and is_invalid.any():
            value = float(values.detach()[is_invalid][0])
            raise NoiseArgumentError(f"The {self.describe_requirement()}; got {value:g}. {remedy}")
        return values


class TaskNames(NamedTuple):
    """The names of a task's parameters and columns. `measured` is None until they are known."""

    parameters: Sequence[str]
    design: Sequence[str]
    measured: Sequence[str] | None

    def resolve_name(self, name: str, argument_name: str, requirement: Requirement) -> Reference:
        """Find the parameter or the design column that the argument `argument_name` names.

        Raises:
            ValueError: If neither or both have this `name`, or if a parameter has it and the
                argument is a count or a limit.
        """
        prefix = f"The noise's {argument_name}={name!r}"
        is_parameter = name in self.parameters
        if is_parameter and name in self.design:
            raise ValueError(
                f"{prefix} is ambiguous: a parameter and a design column both have this name. "
                "Rename one of them."
            )
        if not is_parameter and name not in self.design:
            raise ValueError(
                f"{prefix} is in neither parameter_names {list(self.parameters)} nor design_names "
                f"{list(self.design)}."
            )
        if is_parameter and requirement in (Requirement.COUNT, Requirement.FINITE):
            raise ValueError(
                f"{prefix} names a parameter, but must be a number or a design column."
            )
        index = (self.parameters if is_parameter else self.design).index(name)
        return Reference(name, index, is_parameter, argument_name, requirement)
