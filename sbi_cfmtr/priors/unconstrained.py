"""Distributions over the unconstrained coordinate u of a prior, in float64.

A Beta(0.1, 0.1) prior has 1.3% of its mass closer to 1 than float64 resolves. In u = logit θ
that mass is an ordinary tail, so these classes avoid computing θ where a formula exists.
"""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, biject_to, constraints
from torch.nn.functional import logsigmoid

from ..numerics.random import RandomStream
from .conversion import copy_as_float64
from .custom import is_custom
from .structure import MAX_PARAMETERS, get_base_support, get_inner_distributions
from .support import detect_zero_density_region, find_bounds, get_declared_bounds, is_box
from .transforms import apply_transforms, clamp_to_interior, create_box_transforms

_SEARCH_DRAW_COUNT = 2000
_FINITE_DIFFERENCE_STEP = 1e-5
_FOLDED_CLASSES = (distributions.HalfNormal, distributions.HalfCauchy)


def replace_undefined(log_prob: Tensor) -> Tensor:
    """Replace NaN and +inf in log densities with -inf."""
    return log_prob.nan_to_num(-math.inf, -math.inf, -math.inf)


def _sample_log_gamma(concentration: Tensor, sample_shape: Sequence[int]) -> Tensor:
    """Draw log Gamma(a, 1) without underflow, as log Gamma(a + 1, 1) - Exponential(a)."""
    boosted = distributions.Gamma(concentration + 1, 1.0).sample(torch.Size(sample_shape))
    return boosted.log() - torch.empty_like(boosted).exponential_() / concentration


class _RealDistribution(Distribution):
    """A distribution with the shapes of `original` that accepts any real value."""

    arg_constraints: dict = {}
    support = constraints.real

    def __init__(self, original: Distribution) -> None:
        super().__init__(original.batch_shape, original.event_shape, validate_args=False)


class _LogGamma(_RealDistribution):
    """The logarithm of a Gamma variable."""

    def __init__(self, gamma: distributions.Gamma) -> None:
        super().__init__(gamma)
        self.concentration = gamma.concentration
        self.log_rate = gamma.rate.log()
        self.log_normalizer = gamma.concentration.lgamma()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _sample_log_gamma(self.concentration, sample_shape) - self.log_rate

    def log_prob(self, value: Tensor) -> Tensor:
        shifted = value + self.log_rate
        return self.concentration * shifted - shifted.exp() - self.log_normalizer


class _LogitBeta(_RealDistribution):
    """The logit of a Beta variable."""

    def __init__(self, beta: distributions.Beta) -> None:
        super().__init__(beta)
        self.alpha = beta.concentration1
        self.beta = beta.concentration0
        total = self.alpha + self.beta
        self.log_normalizer = self.alpha.lgamma() + self.beta.lgamma() - total.lgamma()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        numerator = _sample_log_gamma(self.alpha, sample_shape)
        return numerator - _sample_log_gamma(self.beta, sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.alpha * logsigmoid(value) + self.beta * logsigmoid(-value) - self.log_normalizer


class _MaskedDistribution(_RealDistribution):
    """A copy of `original` whose log density is -inf outside its support."""

    def __init__(self, original: Distribution, device: torch.device) -> None:
        super().__init__(original)
        self.original = copy.copy(original)
        # Half-normal and half-Cauchy distributions read attributes of their base.
        if not (is_custom(original) or isinstance(original, _FOLDED_CLASSES)):
            for name, inner in get_inner_distributions(original).items():
                setattr(self.original, name, _MaskedDistribution(inner, device))
        self.low, self.high = (bound.to(device) for bound in get_declared_bounds(original))
        if isinstance(original, distributions.VonMises):  # torch declares the real line.
            self.low = self.low.clamp(min=-math.pi)
            self.high = self.high.clamp(max=math.pi)

    def log_prob(self, value: Tensor) -> Tensor:
        is_inside = (value >= self.low) & (value <= self.high)
        if self.event_shape:
            is_inside = is_inside.all(-1)
        return replace_undefined(self.original.log_prob(value)).where(is_inside, -math.inf)


def _try_convert_to_float64(distribution: Distribution) -> tuple[Distribution, Tensor]:
    """Return a float64 copy, or `distribution` if its code needs float32, and a draw from it."""
    with suppress(RuntimeError):
        converted = copy_as_float64(distribution)
        draw = converted.sample(torch.Size([1])).double()
        converted.log_prob(draw)
        return converted, draw
    return distribution, distribution.sample(torch.Size([1]))


def _is_differentiable(distribution: Distribution, draw: Tensor) -> bool:
    """Return whether autograd traces `log_prob`, which NumPy code prevents."""
    if not is_custom(distribution):
        return True
    with torch.inference_mode(mode=False), torch.enable_grad(), suppress(RuntimeError):
        return distribution.log_prob(draw.clone().requires_grad_()).requires_grad
    return False


def _get_flat_bounds(
    distribution: Distribution, parameter_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the declared lower and upper bounds as (parameter_count,) tensors on `device`."""
    low, high = (
        bound.reshape(-1).expand(parameter_count).to(device)
        for bound in get_declared_bounds(distribution)
    )
    return low, high


class Pullback:
    """The distribution of u for any `distribution`, computed through θ.

    Args:
        distribution: The distribution of θ.
        parameter_count: Its number of parameters.
        stream: The source of the draws that determine its dtype and support.
        search_bounds: Whether to search the density for bounds that `support` does not declare.

    Attributes:
        transforms: The transforms from u to θ.
        has_zero_density_region: Whether the search found zero density within the bounds.
    """

    def __init__(
        self,
        distribution: Distribution,
        parameter_count: int,
        stream: RandomStream,
        *,
        search_bounds: bool,
    ) -> None:
        with stream.as_global():
            self.distribution, draw = _try_convert_to_float64(distribution)
        self.draw_shape = draw.shape[1:]
        self.dtype = draw.dtype
        self.masked = _MaskedDistribution(self.distribution, draw.device)
        self.low, self.high = _get_flat_bounds(self.distribution, parameter_count, draw.device)
        self.is_differentiable = _is_differentiable(self.distribution, draw)
        self.has_zero_density_region = False
        if not is_box(support := get_base_support(self.distribution)):
            with suppress(NotImplementedError):
                self.transforms: list[Transform] = [biject_to(support)]
                return
        if search_bounds and parameter_count <= MAX_PARAMETERS:
            self._search_support(stream)
        self.transforms = create_box_transforms(self.low, self.high)

    def _search_support(self, stream: RandomStream) -> None:
        with stream.as_global():
            draws = self._sample_theta(torch.Size([_SEARCH_DRAW_COUNT]))
        draws = draws[self._has_mass(draws)]
        if len(draws) < 2:
            return
        self.has_zero_density_region = detect_zero_density_region(self._has_mass, draws, stream)
        if len(self.low) == 1 or not self.has_zero_density_region:
            self.low, self.high = find_bounds(self._has_mass, draws, self.low, self.high)

    def _has_mass(self, theta: Tensor) -> Tensor:
        return self._compute_theta_log_prob(theta).isfinite()

    def _compute_theta_log_prob(self, theta: Tensor) -> Tensor:
        theta = clamp_to_interior(theta.to(self.dtype), self.low, self.high)
        log_prob = self.masked.log_prob(theta.reshape(-1, *self.draw_shape))
        return log_prob.reshape(len(theta), -1).sum(1)

    def _sample_theta(self, sample_shape: torch.Size) -> Tensor:
        theta = self.distribution.sample(sample_shape).reshape(-1, len(self.low))
        return clamp_to_interior(theta, self.low, self.high).double()

    def sample(self, sample_shape: torch.Size) -> Tensor:
        """Draw points u, (M, D), from the global generators."""
        return distributions.ComposeTransform(self.transforms).inv(self._sample_theta(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the log density of u: (M, D) -> (M,).

        If autograd cannot trace the distribution, the gradient comes from central differences.
        """
        if self.is_differentiable or not value.requires_grad:
            return self._evaluate_log_prob(value)
        point = value.detach()
        offsets = _FINITE_DIFFERENCE_STEP * torch.eye(point.shape[1]).to(point)
        differences = [
            self._evaluate_log_prob(point + offset) - self._evaluate_log_prob(point - offset)
            for offset in offsets
        ]
        gradient = torch.stack(differences, 1).nan_to_num(0, 0, 0) / (2 * _FINITE_DIFFERENCE_STEP)
        return self._evaluate_log_prob(point) + (gradient * (value - point)).sum(1)

    def _evaluate_log_prob(self, u: Tensor) -> Tensor:
        theta, log_jacobian = apply_transforms(self.transforms, u, u.new_zeros(len(u)))
        log_prob = self._compute_theta_log_prob(theta) + log_jacobian
        return log_prob.where(theta.to(self.dtype).isfinite().all(1), -math.inf)


def _create_closed_form(distribution: Distribution) -> Distribution | None:
    """Create the distribution of u for Gamma and Beta families and their mixtures, or else None."""
    # Types are compared exactly, since a subclass may have another density.
    if type(distribution) is distributions.Gamma or type(distribution) is distributions.Chi2:
        return _LogGamma(distribution)
    if type(distribution) is distributions.Exponential:
        return _LogGamma(distributions.Gamma(torch.ones_like(distribution.rate), distribution.rate))
    if type(distribution) is distributions.Beta:
        return _LogitBeta(distribution)
    if type(distribution) is distributions.Independent and (
        base := _create_closed_form(distribution.base_dist)
    ):
        dimension_count = distribution.reinterpreted_batch_ndims
        return distributions.Independent(base, dimension_count, validate_args=False)
    if type(distribution) is distributions.MixtureSameFamily and (
        components := _create_closed_form(distribution.component_distribution)
    ):
        weights = distribution.mixture_distribution
        return distributions.MixtureSameFamily(weights, components, validate_args=False)
    return None


def create_unconstrained(
    distribution: Distribution, parameter_count: int, stream: RandomStream, *, search_bounds: bool
) -> tuple[list[Transform], Distribution | Pullback]:
    """Return the transforms from u to θ, and the distribution of u. See `Pullback`."""
    if not is_custom(distribution) and (
        closed_form := _create_closed_form(copy_as_float64(distribution))
    ):
        with stream.as_global(torch_only=True):
            device = closed_form.sample().device
        low, high = _get_flat_bounds(distribution, parameter_count, device)
        return create_box_transforms(low, high), closed_form
    pullback = Pullback(distribution, parameter_count, stream, search_bounds=search_bounds)
    return pullback.transforms, pullback
