"""Type aliases for the inputs that users pass."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy.typing as npt
    from pandas import DataFrame
    from torch import Tensor
    from torch.distributions import Distribution

#: Numbers in a tensor, an array, nested sequences, or a DataFrame with named columns.
type ArrayLike = Tensor | npt.ArrayLike | DataFrame
#: One set, (N, F); NaN-padded sets, (B, N, F); or a sequence of sets of different sizes.
type SetLike = ArrayLike | Sequence[ArrayLike]
#: A distribution over vectors, or independent marginals: torch or SciPy distributions, or numbers.
type PriorLike = Distribution | Sequence[Any] | Mapping[Any, Any]
#: A path in the file system.
type StrPath = str | PathLike[str]
