"""The bijection between θ and z for one independent part of a prior."""

import math

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution, Transform

from ..numerics.random import RandomStream, seed_globals
from ..numerics.statistics import compute_standard_log_prob
from .custom import is_custom
from .decomposition import decompose_prior
from .density_validation import validate_density
from .gaussian_field import GaussianField, SparseCholeskyTransform
from .spline import create_knot_inputs, evaluate_spline, invert_spline
from .structure import MAX_PARAMETERS, is_promoted
from .transforms import (
    CholeskyTransform,
    apply_transforms,
    clamp_to_interior,
    is_movable,
    move_transform,
)
from .unconstrained import Pullback, replace_undefined
from .validation import validate_bounds, validate_draws, validate_float32_bounds

_FIT_DRAW_COUNT = 20_000
_VALIDATION_DRAW_COUNT = 2000
_MIN_DRAW_COUNT = 32
#: Blocks with more parameters use proportionally fewer draws.
_DRAW_REDUCTION_THRESHOLD = 32
#: The interquartile range of a standard normal distribution.
_NORMAL_IQR = 1.349
#: A spline is fitted if z = ±`_TAIL_Z` maps `_MAX_TAIL_OVERSHOOT` times as far from the median
#: as the most extreme draw.
_TAIL_Z = 4.0
_MAX_TAIL_OVERSHOOT = 1000.0


def _limit_draw_count(count: int, parameter_count: int) -> int:
    """Reduce `count` so that the total number of elements is bounded for a wide block."""
    threshold = _DRAW_REDUCTION_THRESHOLD
    return max(_MIN_DRAW_COUNT, count * threshold // max(parameter_count, threshold))


def sample_standard_normal(
    count: int, parameter_count: int, device: torch.device, stream: RandomStream
) -> Tensor:
    """Draw float64 points, (count, parameter_count), from a standard normal distribution."""
    generator = stream.get_generator(device)
    return torch.randn(
        count, parameter_count, generator=generator, dtype=torch.float64, device=device
    )


class Block(nn.Module):
    """The map between θ and z for (M, D) points, through an unconstrained coordinate u.

    If u is standard normal, z equals u. Otherwise u is standardized by its quartiles and compressed
    by an inverse hyperbolic sine. If that makes a tail too heavy, a spline matches z to normal
    quantiles. The names of the buffers are keys in stored files.

    Args:
        part: The distribution, without wrappers.
        parameter_count: Its number of parameters, D.
        map_version: See `Normalizer`.
        stream: The source of the draws that fit and validate the map.
        validate: Whether to raise `InvalidPriorError` for an invalid distribution.
    """

    loc: Tensor
    scale: Tensor
    knots: Tensor | None

    def __init__(
        self,
        part: Distribution,
        parameter_count: int,
        map_version: int,
        stream: RandomStream,
        *,
        validate: bool,
    ) -> None:
        super().__init__()
        self.parameter_count = parameter_count
        self._transforms_by_device: dict[torch.device, list[Transform]] = {}
        # The constructor of `GaussianField` validates it.
        validate = validate and type(part) is not GaussianField
        count = _limit_draw_count(_VALIDATION_DRAW_COUNT, parameter_count) if validate else 1
        with stream.as_global():
            draws = part.sample(torch.Size([count])).reshape(count, parameter_count)
        if validate:
            validate_draws(draws)
        self.transforms, self.unconstrained = decompose_prior(
            part, parameter_count, map_version, stream
        )
        # These are stored, since they are fitted to draws that a later torch may not repeat.
        self.register_buffer("loc", draws.new_zeros(parameter_count, dtype=torch.float64))
        self.register_buffer("scale", draws.new_ones(parameter_count, dtype=torch.float64))
        self.register_buffer("knots", None)
        self.low, self.high = self._compute_bounds()
        if validate:
            self._validate_bounds(part, draws)
        if not self.is_standard_normal:
            self._fit_standardization(part, map_version, stream)
        if validate:
            self._validate_density(stream)

    def _validate_bounds(self, part: Distribution, draws: Tensor) -> None:
        u = self._unconstrain(clamp_to_interior(draws, self.low, self.high).double())
        validate_bounds(draws, u, self.low, self.high)
        if draws.dtype == torch.float32 or is_promoted(part):
            validate_float32_bounds(draws, self.low, self.high)

    def _validate_density(self, stream: RandomStream) -> None:
        """Test a density that has no closed form in u against its draws."""
        if isinstance(self.unconstrained, Pullback) and self.parameter_count <= MAX_PARAMETERS:
            count = _FIT_DRAW_COUNT
            if not is_custom(self.unconstrained.distribution):
                count = _limit_draw_count(count, self.parameter_count)
            validate_density(self.compute_log_prior, self.sample(count, stream), stream)

    def _fit_standardization(
        self, part: Distribution, map_version: int, stream: RandomStream
    ) -> None:
        count = _FIT_DRAW_COUNT
        if map_version > 1:
            count = _limit_draw_count(count, self.parameter_count)
        with seed_globals(0):  # Version 1 checkpoints depend on the quartiles of these exact draws.
            draws = part.sample(torch.Size([count])).reshape(count, self.parameter_count)
        self._fit_quartiles(draws)
        if map_version > 1:
            self._fit_spline(self.sample(count, stream))

    def _compute_bounds(self) -> Tensor:
        """Compute the lowest and highest value of each parameter, (2, parameter_count)."""
        endpoints = (
            torch.tensor([[-math.inf], [math.inf]]).to(self.loc).expand(2, self.parameter_count)
        )
        unbounded = endpoints
        for transform in self.transforms:
            if isinstance(transform, distributions.SigmoidTransform):
                # torch clips the sigmoid, which then never reaches 0 or 1.
                endpoints = transform(endpoints).where(
                    endpoints.isfinite(), (endpoints > 0).to(endpoints)
                )
            elif isinstance(transform, CholeskyTransform | SparseCholeskyTransform):
                endpoints = unbounded
            else:
                endpoints = transform(endpoints)
        return endpoints.where(~endpoints.isnan(), unbounded).sort(0).values

    def _fit_quartiles(self, draws: Tensor) -> None:
        u = self._unconstrain(clamp_to_interior(draws.double(), self.low, self.high))
        lower, median, upper = u.nanquantile(u.new_tensor([0.25, 0.5, 0.75]), 0)
        self.loc = median
        self.scale = (upper - lower) / _NORMAL_IQR

    def _fit_spline(self, z: Tensor) -> None:
        """Set `knots` from draws `z`; to the identity if no tail needs a correction.

        Without the spline, z = 4 maps to 1e30 or more for Pareto and diffuse Gamma priors, so a
        small error of the network would dominate the mean of its draws.
        """
        endpoints = z.new_tensor([[-_TAIL_Z], [_TAIL_Z]]).expand(2, self.parameter_count)
        points = torch.cat(
            [z.median(0, keepdim=True).values, endpoints, torch.stack(z.aminmax(dim=0))]
        )
        theta = self.to_theta(points)
        mapped_range, drawn_range = (theta[1:] - theta[0]).abs().view(2, 2, -1).amax(1)
        inputs = create_knot_inputs(z)
        if (mapped_range > _MAX_TAIL_OVERSHOOT * drawn_range).any():
            self.knots = z.quantile(torch.special.ndtr(inputs), dim=0)
        else:
            self.knots = inputs[:, None].repeat(1, self.parameter_count)

    def _get_spline_knots(self) -> Tensor | None:
        """Return `knots`, or None if the spline is absent or the identity."""
        if self.knots is None or torch.equal(self.knots[:, 0], create_knot_inputs(self.knots)):
            return None
        return self.knots

    @property
    def is_standard_normal(self) -> bool:
        """Whether the prior is exactly standard normal in z."""
        return self.unconstrained is None

    @property
    def has_zero_density_region(self) -> bool:
        """Whether the density is zero in some region within the bounds."""
        return (
            isinstance(self.unconstrained, Pullback) and self.unconstrained.has_zero_density_region
        )

    @property
    def is_movable(self) -> bool:
        """Whether the block can compute on a device other than the prior's."""
        return self.is_standard_normal and all(map(is_movable, self.transforms))

    def _get_transforms(self, device: torch.device) -> list[Transform]:
        if device != self.loc.device and device not in self._transforms_by_device:
            self._transforms_by_device[device] = [
                move_transform(transform, device) for transform in self.transforms
            ]
        return self._transforms_by_device.get(device, self.transforms)

    def _unconstrain(self, theta: Tensor) -> Tensor:
        for transform in reversed(self._get_transforms(theta.device)):
            theta = transform.inv(theta)
        return theta

    def standardize(self, u: Tensor) -> Tensor:
        """Map u to z: close to linear in the bulk, and logarithmic in the tails."""
        z = 2 * ((u - self.loc) / self.scale / 2).asinh()
        knots = self._get_spline_knots()
        return z if knots is None else invert_spline(knots, z)

    def unstandardize(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Map z to u, and return log |du/dz| with it."""
        log_slope = (self.scale / 2).log()
        if (knots := self._get_spline_knots()) is not None:
            z, log_spline_slope = evaluate_spline(knots, z)
            log_slope = log_slope + log_spline_slope
        half = z / 2
        log_jacobian = (torch.logaddexp(half, -half) + log_slope).sum(1)
        return self.loc + self.scale * 2 * half.sinh(), log_jacobian

    def contains_points(self, theta: Tensor) -> Tensor:
        """Flag the points, (M, D), that lie within the bounds, rounded to their dtype."""
        return ((theta >= self.low.to(theta)) & (theta <= self.high.to(theta))).all(1)

    def sample(self, count: int, stream: RandomStream) -> Tensor:
        """Draw `count` points z from the prior."""
        if self.unconstrained is None:
            return sample_standard_normal(count, self.parameter_count, self.loc.device, stream)
        # Only a `Pullback` can run a user's code.
        with stream.as_global(torch_only=not isinstance(self.unconstrained, Pullback)):
            u = self.unconstrained.sample(torch.Size([count]))
        return self.standardize(u.reshape(count, self.parameter_count))

    def compute_log_prior(self, z: Tensor) -> Tensor:
        """Compute the prior's log density in z."""
        if self.unconstrained is None:
            return compute_standard_log_prob(z)
        u, log_jacobian = self.unstandardize(z)
        log_prob = self.unconstrained.log_prob(u).reshape(len(z), -1).sum(1)
        return replace_undefined(log_prob + log_jacobian)

    def to_normal(self, theta: Tensor) -> Tensor:
        """Map θ to z."""
        u = self._unconstrain(theta)
        return u if self.is_standard_normal else self.standardize(u)

    def to_theta(self, z: Tensor) -> Tensor:
        """Map z to θ."""
        value = z if self.is_standard_normal else self.unstandardize(z)[0]
        for transform in self._get_transforms(z.device):
            value = transform(value)
        return value

    def compute_log_jacobian(self, z: Tensor) -> Tensor:
        """Compute log |dθ/dz|, (M,)."""
        u, log_jacobian = (
            (z, z.new_zeros(len(z))) if self.is_standard_normal else self.unstandardize(z)
        )
        return apply_transforms(self._get_transforms(z.device), u, log_jacobian)[1]
