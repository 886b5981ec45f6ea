"""Derived quantities: a user's named functions of the parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.parsing import to_tensor
from ..numerics.aliases import ArrayLike
from ..numerics.summary import ESTIMATE_COLUMNS

#: Maps θ, (B, D), to one number or boolean for each row, (B,).
type DerivedFunction = Callable[[Tensor], ArrayLike]

#: A draw's value may depend on its batch by the sum of these fractions of the spread between draws
#: and of its magnitude, which allows for a solver's tolerance and for float32 rounding.
_SPREAD_TOLERANCE = 0.05
_RELATIVE_TOLERANCE = 1e-3


class DerivedDraws(NamedTuple):
    """The values of K derived quantities.

    Attributes:
        names: The K names.
        values: The values in float64, (..., K). A boolean is 1 or 0.
        is_boolean: Whether each function returns booleans, (K,).
    """

    names: tuple[str, ...]
    values: Tensor
    is_boolean: Tensor

    def to_dict(self) -> dict[str, Tensor]:
        """Return the values of each quantity, (...), by its name."""
        return dict(zip(self.names, self.values.unbind(-1), strict=True))

    def select_quantities(self, names: Sequence[str]) -> "DerivedDraws":
        """Return the quantities that have these `names`."""
        indices = [self.names.index(name) for name in names]
        return DerivedDraws(tuple(names), self.values[..., indices], self.is_boolean[indices])

    def mask_boolean_spread(self, summary: pd.DataFrame) -> pd.DataFrame:
        """Keep only the mean of each boolean in `summary`, whose last index level has the names."""
        names = list(compress(self.names, self.is_boolean.tolist()))
        is_boolean_row = summary.index.get_level_values(-1).isin(names)
        return summary.mask(is_boolean_row[:, None] & summary.columns.isin(ESTIMATE_COLUMNS[1:]))

    def describe_nonfinite_values(self) -> Iterator[str]:
        """Yield a sentence for each quantity that has NaN values, and one for infinite values."""
        for name, values in self.to_dict().items():
            for flags, kind, consequence in (
                (values.isnan(), "NaN", "Statistics that omit them describe only the other draws"),
                (values.isinf(), "infinite", "It has quantiles, but no finite mean or sd"),
            ):
                if count := int(flags.sum()):
                    yield (
                        f"The derived quantity {name} is {kind} in {count:,} of "
                        f"{flags.numel():,} draws. {consequence}."
                    )


@dataclass(frozen=True)
class DerivedQuantities:
    """The `functions` of a task's `derived` argument, by name."""

    functions: Mapping[str, DerivedFunction]

    @torch.no_grad()
    def compute_draws(self, theta: Tensor) -> DerivedDraws:
        """Evaluate all functions at (..., D) parameters. The result is on the CPU.

        Raises:
            ValueError: If a function raises an exception, does not return one real number for
                each row of `theta`, or returns a value that depends on the other rows.
        """
        rows = theta.detach().cpu().flatten(0, -2)
        values = torch.empty(len(rows), len(self.functions), dtype=torch.float64)
        is_boolean = torch.zeros(len(self.functions), dtype=torch.bool)
        for index, (name, function) in enumerate(self.functions.items()):
            column = _evaluate_function(name, function, rows)
            _check_row_independence(name, function, rows, column.double())
            values[:, index] = column
            is_boolean[index] = column.dtype == torch.bool
        values = values.view(*theta.shape[:-1], len(self.functions))
        return DerivedDraws(tuple(self.functions), values, is_boolean)

    def compute_prior_draws(self, theta: Tensor) -> DerivedDraws | None:
        """Return `compute_draws(theta)`, or None if a function fails for these prior draws.

        They only serve for comparison, and reach extremes at which the posterior has no mass.
        """
        try:
            return self.compute_draws(theta)
        except ValueError:
            return None


def parse_derived(
    derived: Mapping[str, DerivedFunction] | None, parameter_names: Sequence[str]
) -> DerivedQuantities:
    """Validate a task's `derived` argument. No function is called, since one may use the task.

    Raises:
        TypeError: If `derived` does not map strings to functions.
        ValueError: If a name is blank, or is one of `parameter_names`.
    """
    if derived is None:
        return DerivedQuantities({})
    if not isinstance(derived, Mapping):
        raise TypeError(
            'derived must map names to functions, as in {"rate": lambda theta: 1 / theta[:, 0]}; '
            f"got {type(derived).__name__}."
        )
    for name, function in derived.items():
        if not (isinstance(name, str) and callable(function)):
            raise TypeError(
                f"derived must map strings to functions of theta; got {name!r}: "
                f"{type(function).__name__}."
            )
        if not name.strip():
            raise ValueError(f"A derived quantity needs a name; got {name!r}.")
        if name in parameter_names:
            raise ValueError(f"The derived quantity {name!r} has the name of a parameter.")
    return DerivedQuantities(dict(derived))


def _evaluate_function(name: str, function: DerivedFunction, theta: Tensor) -> Tensor:
    """Return the (B,) values of `function` at (B, D) `theta`, as booleans or floats."""
    label = f"derived[{name!r}]"
    hint = (
        f"It receives theta as a tensor of shape {tuple(theta.shape)}, with one draw in each row, "
        f"and must return shape ({len(theta)},), as `theta[:, 0]` does."
    )
    try:
        output = _call_in_widest_dtype(function, theta)
        array = np.asanyarray(output.detach().cpu() if isinstance(output, Tensor) else output)
    except Exception as error:
        raise ValueError(f"{label} raised {type(error).__name__} ({error}). {hint}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{label} must return real numbers or booleans; got dtype {array.dtype}.")
    if array.shape not in ((len(theta),), (len(theta), 1)):
        raise ValueError(
            f"{label} returned shape {array.shape}. {hint} For a vector, define one derived "
            "quantity for each element."
        )
    values = to_tensor(array, label).flatten()
    return values.bool() if array.dtype.kind == "b" else values


def _call_in_widest_dtype(function: DerivedFunction, theta: Tensor) -> Any:
    """Call `function` with a float64 copy of `theta`, or a float32 one if torch rejects that."""
    try:
        return function(theta.to(torch.float64, copy=True))
    except RuntimeError:
        return function(theta.to(torch.float32, copy=True))


def _check_row_independence(
    name: str, function: DerivedFunction, theta: Tensor, expected: Tensor
) -> None:
    """Compare the `expected` values of the first rows of `theta` with those in a smaller batch."""
    # With as many rows as columns, `theta[0]` would have the shape of `theta[:, 0]`.
    indices = torch.arange(3 if theta.shape[1] == 2 else 2) % len(theta)
    actual = _evaluate_function(name, function, theta[indices]).double()
    spread = (expected - expected.nanmedian()).abs().nanmedian().nan_to_num(0.0, 0.0)
    tolerance = _SPREAD_TOLERANCE * float(spread)
    if not torch.allclose(actual, expected[indices], _RELATIVE_TOLERANCE, tolerance, True):
        raise ValueError(
            f"derived[{name!r}] gives another value for the same draw in another batch. It must "
            "not be random, and must reduce only over a draw's parameters, as `theta.sum(1)` does."
        )
