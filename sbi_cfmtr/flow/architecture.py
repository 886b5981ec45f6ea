"""The layer sizes of the posterior estimator."""

from dataclasses import dataclass
from typing import Self

from ..numerics.validation import parse_count

_MAX_WIDTH = 2048
_MAX_DEPTH = 32
#: Up to this parameter count, a smaller velocity field is as accurate, and samples faster.
_MAX_SMALL_PARAMETER_COUNT = 8


@dataclass(frozen=True)
class Architecture:
    """The layer sizes of the network, for the `architecture` argument of `FMPE_Transformer`.

    Args:
        row_width: The size of a row's hidden state in the set encoder, from 1 to 2048.
        row_depth: The number of attention blocks in the set encoder, from 1 to 32.
        width: The size of the set's summary and of the velocity field's hidden state, from 1 to
            2048.
        depth: The number of residual blocks in the velocity field, from 1 to 32.

    Raises:
        ValueError: If a size is not an integer within its range.

    Examples:
        >>> from sbi_cfmtr import Architecture
        >>> Architecture(width=256)
        Architecture(row_width=64, row_depth=3, width=256, depth=5)
    """

    row_width: int = 64
    row_depth: int = 3
    width: int = 128
    depth: int = 5

    def __post_init__(self) -> None:
        for name, value, maximum in (
            ("row_width", self.row_width, _MAX_WIDTH),
            ("row_depth", self.row_depth, _MAX_DEPTH),
            ("width", self.width, _MAX_WIDTH),
            ("depth", self.depth, _MAX_DEPTH),
        ):
            # The conversion to `int` lets NumPy integers be stored as JSON.
            object.__setattr__(self, name, parse_count(value, name, 1, maximum))

    @classmethod
    def from_parameter_count(cls, parameter_count: int) -> Self:
        """Create the architecture that `FMPE_Transformer` uses by default.

        Args:
            parameter_count: The number of parameters, or the rank of the subspace.

        Returns:
            The default sizes, with `width=96` and `depth=4` for up to 8 parameters.

        Examples:
            >>> from sbi_cfmtr import Architecture
            >>> Architecture.from_parameter_count(6)
            Architecture(row_width=64, row_depth=3, width=96, depth=4)
        """
        return cls(width=96, depth=4) if parameter_count <= _MAX_SMALL_PARAMETER_COUNT else cls()
