"""A learned forward model over the entire prior and design range, with its measured error."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.parsing import parse_theta
from ..data.schema import Schema
from ..numerics.aliases import ArrayLike
from ..numerics.subspace import Projection
from ..priors import Normalizer, check_theta_bounds
from ..problem.inverse_problem import InverseProblem
from .design_domain import DesignDomain, RowNeighborhood
from .error import SurrogateError, measure_surrogate_error
from .regression_network import RegressionNetwork

#: The hidden states of this many rows fit in a CPU's cache.
_ROWS_PER_CALL = 2048


class ErrorProbe(NamedTuple):
    """A few held-out solves, from which the error under another noise is estimated.

    Attributes:
        theta: Their parameters, (B, D).
        designs: Their rows, (B, N, E).
        values: The true output, (B, N, V).
        rms: The surrogate's error on them under the noise of training, as a scalar.
    """

    theta: Tensor
    designs: Tensor
    values: Tensor
    rms: Tensor


class ForwardSurrogate(nn.Module):
    """A network that approximates a task's `forward`, which `posterior.surrogate` returns.

    Call it as `surrogate(theta, design)`. Training and `load_posterior` construct it.

    Args:
        network: The trained regression.
        normalizer: The map from θ to z.
        basis: The directions of z that `network` receives, (D, rank); None for all.
        schema: The names of the parameters and columns.
        domain: The designs of training.
        error: The error of `network`.
        probe: Held-out solves for `measure_error`.

    Attributes:
        error: Its error on held-out true solves, under the noise of training.

    Examples:
        >>> predicted = posterior.surrogate([0.5], [[0.2]])
        >>> bool((predicted - task.forward([0.5], [[0.2]])).abs() < 0.01)
        True
    """

    basis: Tensor | None

    def __init__(
        self,
        network: RegressionNetwork,
        normalizer: Normalizer,
        basis: Tensor | None,
        schema: Schema,
        domain: DesignDomain,
        error: SurrogateError,
        probe: ErrorProbe,
    ) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)
        self.normalizer = normalizer
        self.register_buffer("basis", basis, persistent=False)
        self.schema = schema
        self.domain = domain
        self.error = error
        self.probe = probe

    def forward(self, theta: ArrayLike, design: ArrayLike) -> Tensor:
        """Predict the noise-free output of the model. It is differentiable.

        Args:
            theta: The parameters, (B, D) or (D,).
            design: One design for each θ, (B, N, E), or one for all, (N, E). The error is unknown
                unless `covers_design` accepts it.

        Returns:
            The predictions, (B, N, V), on the device of `theta`. They are float64 if `theta` is.

        Raises:
            ValueError: If a shape is wrong, or `theta` is outside the prior's bounds.

        Examples:
            >>> posterior.surrogate([[0.3], [0.6]], [[0.1], [0.5], [0.9]]).shape
            torch.Size([2, 3, 1])
        """
        theta = parse_theta(theta, self.schema.parameters, layout="vector_or_batch")
        normalizer = self.normalizer
        check_theta_bounds(theta.detach(), normalizer.low, normalizer.high, self.schema.parameters)
        design = self._parse_design(design)
        if design.ndim == 3 and len(design) not in (1, len(theta)):
            raise ValueError(f"design has {len(design)} sets, but theta has {len(theta)} rows.")
        device = self.network.device
        z = Projection(self.basis).project(normalizer.to_normal(theta).to(device))
        design = design.to(device).expand(len(z), -1, -1)
        return predict_values(self.network, z, design).to(theta)

    def covers_design(self, design: ArrayLike) -> bool:
        """Test whether the surrogate was trained on designs with these values.

        Args:
            design: The rows, (N, E) or (B, N, E).

        Returns:
            False if a value is outside its column's range or is new in a discrete column, or if
                a row is far from all rows of the held-out solves.

        Examples:
            >>> surrogate = posterior.surrogate
            >>> surrogate.covers_design([[0.5]]), surrogate.covers_design([[1.5]])
            (True, False)
        """
        design = self._parse_design(design)
        if not self.schema.design:
            return True
        return self.domain.contains_rows(design) and self._tested_rows.contains_rows(design)

    @cached_property
    def _tested_rows(self) -> RowNeighborhood:
        return RowNeighborhood(self.probe.designs)

    @torch.no_grad()
    def measure_error(self, task: InverseProblem) -> SurrogateError:
        """Estimate `error` under the noise of `task`, without solving its model.

        Args:
            task: The task of training, possibly with another noise.

        Returns:
            `error`, scaled by the ratio of the two errors on a few stored solves.

        Examples:
            >>> from sbi_cfmtr import get_task
            >>> error = posterior.surrogate.measure_error(get_task("toy", noise_sd=0.001))
            >>> round(error.rms / posterior.surrogate.error.rms)
            10
        """
        theta, designs, values, reference_rms = self.probe
        probe_error = measure_surrogate_error(task, self(theta, designs), values, theta, designs)
        if not reference_rms > 0:
            return probe_error
        ratio = probe_error.rms / float(reference_rms)
        rms, maximum, kl_bound, solve_count = self.error
        return SurrogateError(ratio * rms, ratio * maximum, ratio**2 * kl_bound, solve_count)

    def _parse_design(self, design: ArrayLike) -> Tensor:
        names = self.schema.design
        design = self.schema.parse_design(design)
        if design.ndim not in (2, 3) or design.shape[-1] != len(names):
            raise ValueError(
                f"design must have shape (N, {len(names)}) or (B, N, {len(names)}), with the "
                f"columns {names}; got {tuple(design.shape)}."
            )
        return design


def predict_values(network: RegressionNetwork, z: Tensor, design: Tensor) -> Tensor:
    """Return the (B, N, V) float64 predictions at (B, D) `z` and (B, N, E) `design`."""
    batch_size = max(1, _ROWS_PER_CALL // max(1, design.shape[1]))
    batches = zip(z.split(batch_size), design.split(batch_size), strict=True)
    return network.output_scale.decode_outputs(torch.cat([network(*batch) for batch in batches]))
