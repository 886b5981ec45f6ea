"""The map between parameters θ and coordinates z where the prior is standard normal.

The flow and all samplers work in z: no draw can leave the support, and all parameters have
the same scale. It is a bijection, apart from the coordinates that `auxiliary` describes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, Self, cast, runtime_checkable

import torch
from torch import Tensor, nn
from torch.distributions import Dirichlet, Distribution

from ..numerics.random import RandomStream
from ..numerics.statistics import compute_standard_log_prob
from .auxiliary import FixedBlock, FixedValue, SimplexBlock
from .block import Block, sample_standard_normal
from .constrained import ConstrainedPrior
from .gaussian_mixture import GaussianMixture
from .structure import list_independent_parts
from .transforms import clamp_to_interior
from .validation import InvalidPriorError, format_prior_error, validate_definition

MAP_VERSION = 2
#: Every block is fitted with this seed, so that the map is a function of the prior only.
_BLOCK_SEED = 1

type _AnyBlock = Block | FixedBlock | SimplexBlock


@runtime_checkable
class _MixtureInCoordinates(Protocol):
    """A prior that has the map of `base`, and the density `mixture` in its free coordinates."""

    base: Distribution

    @property
    def mixture(self) -> GaussianMixture: ...


class Normalizer(nn.Module):
    """The map between θ and z, which computes in float64.

    Uniform, normal and SciPy priors, Gaussian fields, and bijections of them become exactly
    standard normal. Any other prior is mapped from its support to the real line, and standardized.
    A constraint does not change the map, and a `MixturePrior` has that of its base.

    Args:
        prior: A result of `parse_prior`.
        names: The parameters' names, for error messages.
        map_version: The version of the map that a stored network was trained with. Version 1
            uses the declared support without a search, and has no spline.
        validate: Whether to check the prior.

    Attributes:
        low: The lower bound of each parameter, which may be infinite, (D,).
        high: The upper bound of each parameter, (D,).
        blocks: One `Block` for each independent part. The name is a key in stored files.
        is_standard_normal: Whether the prior is exactly standard normal in z.
        has_zero_density_region: Whether the prior's density is zero somewhere within its bounds.
        is_fixed: Whether each parameter is fixed, (D,), on the CPU.
        is_auxiliary: Whether θ is independent of each coordinate of z, (D,), on the CPU.
        constrained: `prior` if it has a constraint, and otherwise None.

    Raises:
        ValueError: If the prior is invalid. The message names the parameter.
    """

    low: Tensor
    high: Tensor
    _mixture: GaussianMixture | None = None

    def __init__(
        self,
        prior: Distribution,
        names: Sequence[str] | None = None,
        *,
        map_version: int = MAP_VERSION,
        validate: bool = True,
    ) -> None:
        super().__init__()
        self.prior = prior
        self.map_version = map_version
        self.constrained = prior if isinstance(prior, ConstrainedPrior) else None
        marginals = prior if self.constrained is None else self.constrained.unconstrained
        if isinstance(marginals, _MixtureInCoordinates):
            self._mixture = marginals.mixture
            marginals = marginals.base
        blocks = _create_blocks(marginals, names, map_version, validate=validate)
        self.blocks = cast(Sequence[_AnyBlock], nn.ModuleList(blocks))
        self.register_buffer("low", torch.cat([block.low for block in blocks]), persistent=False)
        self.register_buffer("high", torch.cat([block.high for block in blocks]), persistent=False)
        self._has_normal_blocks = self._mixture is None and all(
            block.is_standard_normal for block in blocks
        )
        self.is_standard_normal = self._has_normal_blocks and self.constrained is None
        self.has_zero_density_region = self.constrained is not None or any(
            block.has_zero_density_region for block in blocks
        )
        self.is_fixed = (self.low == self.high).cpu()
        self.is_auxiliary = torch.cat([_flag_auxiliary_coordinates(block) for block in blocks])
        self._has_auxiliary = bool(self.is_auxiliary.any())
        self._is_movable = all(block.is_movable for block in blocks)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignore `Module.to`, which cannot move the prior's tensors and must not change dtypes."""
        return self

    @property
    def free_basis(self) -> Tensor | None:
        """The axes of z that are not auxiliary, (D, rank), in float64; None if all are."""
        if not self._has_auxiliary:
            return None
        return torch.eye(len(self.low), dtype=torch.float64)[:, ~self.is_auxiliary].contiguous()

    def _split_points(
        self, points: Tensor, dtype: torch.dtype = torch.float64
    ) -> Iterator[tuple[_AnyBlock, Tensor]]:
        """Pair each block with its columns of (..., D) `points`, as a matrix."""
        device = points.device if self._is_movable else self.low.device
        flat = points.reshape(-1, len(self.low)).to(device, dtype)
        parts = flat.split([block.parameter_count for block in self.blocks], 1)
        return zip(self.blocks, parts, strict=True)

    def is_in_support(self, theta: Tensor) -> Tensor:
        """Flag the points that lie in the prior's support: (..., D) -> (...)."""
        parts = self._split_points(theta, theta.dtype)
        flags = torch.stack([block.contains_points(part) for block, part in parts]).all(0)
        is_inside = flags.view(theta.shape[:-1]).to(theta.device) & theta.isfinite().all(-1)
        if self.has_zero_density_region:
            is_inside &= self.compute_log_prior(self.to_normal(theta.detach().double())).isfinite()
        return is_inside

    def to_normal(self, theta: Tensor, stream: RandomStream | None = None) -> Tensor:
        """Map θ to z, with the device and dtype of `theta`: (..., D) -> (..., D).

        Auxiliary coordinates are drawn from `stream`, and are 0 without one.
        """
        # float32 may have rounded θ onto a bound, where z is infinite.
        interior = clamp_to_interior(theta, self.low, self.high)
        parts = [block.to_normal(part) for block, part in self._split_points(interior)]
        z = torch.cat(parts, 1)
        if stream is not None and self._has_auxiliary:
            noise = sample_standard_normal(len(z), z.shape[1], z.device, stream)
            z = noise.where(self.is_auxiliary.to(z.device), z)
        return z.view(theta.shape).to(theta)

    def select_free_coordinates(self, z: Tensor) -> Tensor:
        """Drop the auxiliary coordinates of `z`: (..., D) -> (..., rank)."""
        return z[..., ~self.is_auxiliary] if self._has_auxiliary else z

    def to_marginal_coordinates(self, z: Tensor) -> Tensor:
        """Return a coordinate of finite variance for each parameter: (..., D) -> (..., D).

        It equals `z`, except that it is the logit for each component of a simplex.
        """
        if not self._has_auxiliary:
            return z
        parts = [
            block.compute_logits(part) if isinstance(block, SimplexBlock) else part
            for block, part in self._split_points(z)
        ]
        return torch.cat(parts, 1).view(z.shape).to(z)

    def to_theta(self, z: Tensor) -> Tensor:
        """Map z to θ, strictly inside the bounds: (..., D) -> (..., D)."""
        parts = [block.to_theta(part) for block, part in self._split_points(z)]
        return clamp_to_interior(torch.cat(parts, 1).view(z.shape).to(z), self.low, self.high)

    def compute_log_jacobian(self, z: Tensor) -> Tensor:
        """Compute log |dθ/dz|: (..., D) -> (...)."""
        return self._sum_over_blocks(lambda block, part: block.compute_log_jacobian(part), z)

    def compute_log_prior(self, z: Tensor) -> Tensor:
        """Compute the prior's normalized log density in z: (..., D) -> (...).

        It is -inf where the prior has no mass, and never NaN or +inf for finite `z`.
        """
        if self.is_standard_normal:
            return compute_standard_log_prob(z)
        if z.numel() == 0:
            return z.new_empty(z.shape[:-1])
        if self._mixture is None:
            log_prior = self._sum_over_blocks(lambda block, part: block.compute_log_prior(part), z)
        else:
            points = z.reshape(-1, len(self.low)).to(self.low)
            log_prior = self._mixture.compute_log_prob(self.select_free_coordinates(points))
            log_prior = log_prior + compute_standard_log_prob(points[:, self.is_auxiliary])
            log_prior = log_prior.view(z.shape[:-1]).to(z)
        if self.constrained is None:
            return log_prior
        log_prior = log_prior - math.log(self.constrained.mass)
        return log_prior.where(self.flag_allowed(z), -math.inf)

    def compute_theta_log_prior(self, theta: Tensor) -> Tensor:
        """Compute the float64 log density of θ in the support: (..., D) -> (...)."""
        z = self.to_normal(theta.double())
        return self.compute_log_prior(z) - self.compute_log_jacobian(z)

    def flag_allowed(self, z: Tensor) -> Tensor:
        """Flag the points that satisfy the constraint, if there is one: (..., D) -> (...)."""
        if self.constrained is None:
            return z.new_ones(z.shape[:-1], dtype=torch.bool)
        theta = self.to_theta(z.detach().to(self.low))
        return self.constrained.flag_allowed(theta).to(z.device)

    def _sum_over_blocks(
        self, compute_term: Callable[[_AnyBlock, Tensor], Tensor], z: Tensor
    ) -> Tensor:
        terms = [compute_term(block, part) for block, part in self._split_points(z)]
        return torch.stack(terms).sum(0).view(z.shape[:-1]).to(z)

    def sample(self, count: int, stream: RandomStream) -> Tensor:
        """Draw float64 points z from the prior, (count, D), on the prior's device."""
        sample_blocks = partial(self._sample_blocks, stream=stream)
        if self.constrained is None:
            return sample_blocks(count)
        return self.constrained.sample_by_rejection(count, sample_blocks, self.to_theta)

    def _sample_blocks(self, count: int, stream: RandomStream) -> Tensor:
        if self._has_normal_blocks or count == 0:
            return sample_standard_normal(count, len(self.low), self.low.device, stream)
        if self._mixture is not None:
            z = sample_standard_normal(count, len(self.low), self.low.device, stream)
            z[:, ~self.is_auxiliary] = self._mixture.sample(count, stream.get_generator(z.device))
            return z
        return torch.cat([block.sample(count, stream) for block in self.blocks], 1)

    def sample_theta(self, count: int, stream: RandomStream) -> Tensor:
        """Draw float64 θ, (count, D), which unlike a float32 prior's draws are not rounded."""
        return self.to_theta(self.sample(count, stream))


def _create_blocks(
    prior: Distribution, names: Sequence[str] | None, map_version: int, *, validate: bool
) -> list[_AnyBlock]:
    """Create a block for each independent part, and name the parameter in any error."""
    blocks: list[_AnyBlock] = []
    for part, parameter_count in list_independent_parts(prior):
        try:
            if validate:
                validate_definition(part, parameter_count)
            stream = RandomStream(_BLOCK_SEED)
            if isinstance(part, FixedValue):
                blocks.append(FixedBlock(part))
            elif type(part) is Dirichlet:
                blocks.append(SimplexBlock(part, map_version, stream, validate=validate))
            else:
                blocks.append(Block(part, parameter_count, map_version, stream, validate=validate))
        except (InvalidPriorError, RuntimeError) as error:
            index = sum(block.parameter_count for block in blocks)
            problem = f"cannot be sampled and evaluated: {error!r}"
            if isinstance(error, InvalidPriorError):
                index += error.column
                problem = str(error)
            name = names[index] if names else None
            raise ValueError(format_prior_error(index, name, problem)) from error
    return blocks


def _flag_auxiliary_coordinates(block: _AnyBlock) -> Tensor:
    flags = torch.zeros(block.parameter_count, dtype=torch.bool)
    flags[-1] = not isinstance(block, Block)
    return flags
