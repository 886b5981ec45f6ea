"""Decomposition of a prior into an unconstrained distribution and transforms onto its support."""

from torch import distributions
from torch.distributions import Distribution, Transform

from ..numerics.random import RandomStream
from .conversion import copy_as_float64
from .custom import is_custom
from .gaussian_field import GaussianField
from .structure import unwrap_prior
from .tabulated import TabulatedPrior
from .transforms import CholeskyTransform, NormalToGumbel, NormalToKumaraswamy, NormalToUniform
from .unconstrained import Pullback, create_unconstrained


def _create_exact_transforms(part: Distribution, map_version: int) -> list[Transform] | None:
    """Create the transforms that turn a standard normal into `part`; None if there are none."""
    if type(part) is distributions.Normal:
        return [distributions.AffineTransform(part.loc.double(), part.scale.double())]
    if type(part) is distributions.MultivariateNormal:
        return [CholeskyTransform(part.loc.double(), part.scale_tril.double())]
    if type(part) is GaussianField:
        return [part.transform]
    if type(part) is TabulatedPrior:
        return part.transforms
    if type(part) is distributions.Uniform:
        return [NormalToUniform(part.low.double(), part.high.double())]
    # torch's own transforms of these two classes truncate a tail.
    if type(part) is distributions.Gumbel and map_version > 1:
        return [
            NormalToGumbel(),
            distributions.AffineTransform(part.loc.double(), part.scale.double()),
        ]
    if type(part) is distributions.Kumaraswamy:
        return [NormalToKumaraswamy(part.concentration1.double(), part.concentration0.double())]
    return None


def decompose_prior(
    part: Distribution, parameter_count: int, map_version: int, stream: RandomStream
) -> tuple[list[Transform], Distribution | Pullback | None]:
    """Create the transforms from the unconstrained coordinate u onto the support of `part`.

    The second result is the distribution of u, or None if that is standard normal.
    """
    if exact_transforms := _create_exact_transforms(part, map_version):
        return exact_transforms, None
    if (
        isinstance(part, distributions.TransformedDistribution)
        and all(transform.bijective for transform in part.transforms)
        and not (is_custom(part) and map_version > 1)
    ):
        base_transforms, unconstrained = decompose_prior(
            unwrap_prior(part.base_dist), parameter_count, map_version, stream
        )
        return [*base_transforms, *copy_as_float64(part.transforms)], unconstrained
    return create_unconstrained(part, parameter_count, stream, search_bounds=map_version > 1)
