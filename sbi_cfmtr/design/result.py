"""The result type of `rank_designs` and `choose_designs`."""

from dataclasses import dataclass, field

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..data.categories import Categories, decode_labels
from .figures import draw_gains


@dataclass(frozen=True)
class Ranking:
    """The expected information gain about θ of a measurement at each of C designs.

    `rank_designs` and `choose_designs` return it.

    Attributes:
        designs: The designs, of shape (C, E), in the order in which they were given or chosen.
        gain: Their expected information gain in nats, of shape (C,). It is NaN where the model
            fails.
        standard_error: The Monte Carlo standard error of `gain`, of shape (C,). With `parameters`,
            it includes the estimated bias.
        names: The names of the E design columns.
        measured: The designs of the rows that were observed before, of shape (N, E).
        parameters: The names of the parameters that the gain is about. It is empty for all of θ.
        used_surrogate: Whether the posterior's surrogate replaced the model. `standard_error` does
            not include its error.
        categories: The labels of each categorical design column, whose indices `designs` holds.

    Examples:
        >>> from sbi_cfmtr import rank_designs
        >>> ranking = rank_designs(posterior, task, None, [0.0, 1.0], num_samples=512, seed=0)
        >>> ranking.best
        tensor([1.])
        >>> ranking.table.shape
        (2, 3)
    """

    designs: Tensor
    gain: Tensor
    standard_error: Tensor
    names: tuple[str, ...]
    measured: Tensor = field(repr=False)
    parameters: tuple[str, ...] = ()
    used_surrogate: bool = False
    categories: Categories = field(default_factory=dict, repr=False)

    @property
    def best_index(self) -> int:
        """The index of the highest gain that is not NaN."""
        return find_best_index(self.gain)

    @property
    def best(self) -> Tensor:
        """The design of the highest gain, of shape (E,)."""
        return self.designs[self.best_index]

    @property
    def table(self) -> pd.DataFrame:
        """A table with one row for each design: its columns, `gain` and `standard_error`."""
        cells = torch.column_stack([self.designs, self.gain, self.standard_error])
        frame = pd.DataFrame(cells.numpy(), columns=[*self.names, "gain", "standard_error"])
        return decode_labels(frame, self.categories)

    def plot(self) -> Figure:
        """Plot the gain as curves over one design column, or as a color map over two.

        The axes are the columns with the most distinct values. The best design and the observed
        designs are marked.

        Returns:
            A matplotlib figure, which is not registered with `pyplot`.

        Examples:
            >>> from sbi_cfmtr import rank_designs
            >>> ranking = rank_designs(posterior, task, None, [0.0, 0.5, 1.0], num_samples=512)
            >>> ranking.plot().axes[0].get_ylabel()
            'expected information gain, nats'
        """
        return draw_gains(self)


def find_best_index(gain: Tensor) -> int:
    """Return the index of the highest of the non-negative values in `gain`, ignoring NaN."""
    return int(gain.nan_to_num(-1.0).argmax())
