"""Serialization of priors as JSON and tensors. A file can instantiate only the listed classes."""

from typing import Any

import numpy as np
import torch
from sbi.utils import BoxUniform, MultipleIndependent
from scipy import sparse
from torch import Tensor, distributions
from torch.distributions import Distribution

from ..sbi_compat.priors import OneDimPriorWrapper, PytorchReturnTypeWrapper
from .auxiliary import FixedValue
from .constrained import ConstrainedPrior
from .conversion import Float64GeneralizedPareto
from .gaussian_field import GaussianField
from .mixture_prior import MixturePrior
from .tabulated import TabulatedPrior
from .transforms import NormalToUniform, SoftplusToInterval

#: The constructor arguments of each class. Their names are keys in stored files.
_ARGUMENTS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys(
        [
            distributions.Normal,
            distributions.LogNormal,
            distributions.Cauchy,
            distributions.Laplace,
            distributions.Gumbel,
        ],
        ("loc", "scale"),
    ),
    **dict.fromkeys([distributions.Uniform, BoxUniform, NormalToUniform], ("low", "high")),
    **dict.fromkeys([distributions.HalfNormal, distributions.HalfCauchy], ("scale",)),
    **dict.fromkeys([distributions.Gamma, distributions.InverseGamma], ("concentration", "rate")),
    **dict.fromkeys(
        [distributions.Beta, distributions.Kumaraswamy], ("concentration1", "concentration0")
    ),
    **dict.fromkeys(
        [
            distributions.ExpTransform,
            distributions.SigmoidTransform,
            distributions.TanhTransform,
            distributions.SoftplusTransform,
        ],
        (),
    ),
    distributions.Exponential: ("rate",),
    distributions.Chi2: ("df",),
    distributions.StudentT: ("df", "loc", "scale"),
    distributions.Weibull: ("scale", "concentration"),
    distributions.Pareto: ("scale", "alpha"),
    **dict.fromkeys(
        [distributions.GeneralizedPareto, Float64GeneralizedPareto],
        ("loc", "scale", "concentration"),
    ),
    distributions.VonMises: ("loc", "concentration"),
    distributions.FisherSnedecor: ("df1", "df2"),
    distributions.MultivariateNormal: ("loc", "scale_tril"),
    distributions.LowRankMultivariateNormal: ("loc", "cov_factor", "cov_diag"),
    GaussianField: ("loc", "precision"),
    TabulatedPrior: ("knots", "scalar_range"),
    SoftplusToInterval: ("low", "high", "half_width"),
    FixedValue: ("value",),
    MixturePrior: ("base", "log_weights", "means", "inverse_roots"),
    ConstrainedPrior: ("unconstrained", "mass", "log_mass_error"),
    distributions.Dirichlet: ("concentration",),
    distributions.Categorical: ("probs",),
    distributions.MixtureSameFamily: ("mixture_distribution", "component_distribution"),
    distributions.Independent: ("base_distribution", "reinterpreted_batch_ndims"),
    distributions.TransformedDistribution: ("base_distribution", "transforms"),
    distributions.AffineTransform: ("loc", "scale", "event_dim"),
    distributions.PowerTransform: ("exponent",),
    distributions.ComposeTransform: ("parts",),
    distributions.IndependentTransform: ("base_transform", "reinterpreted_batch_ndims"),
    MultipleIndependent: ("dists",),
    OneDimPriorWrapper: ("prior",),
    PytorchReturnTypeWrapper: ("prior",),
}
#: The attribute that stores an argument, where their names differ.
_ATTRIBUTE_NAMES = {"base_distribution": "base_dist"}
#: The name of each class in stored files. It is explicit for classes outside torch, so that
#: renaming one does not change the format.
_STORED_NAMES = {cls: cls.__name__ for cls in _ARGUMENTS} | {
    BoxUniform: "BoxUniform",
    ConstrainedPrior: "ConstrainedPrior",
    FixedValue: "FixedValue",
    Float64GeneralizedPareto: "Float64GeneralizedPareto",
    GaussianField: "GaussianField",
    MixturePrior: "MixturePrior",
    MultipleIndependent: "MultipleIndependent",
    NormalToUniform: "NormalToUniform",
    OneDimPriorWrapper: "OneDimPriorWrapper",
    PytorchReturnTypeWrapper: "PytorchReturnTypeWrapper",
    SoftplusToInterval: "SoftplusToInterval",
    TabulatedPrior: "TabulatedPrior",
}
_CLASSES = {name: cls for cls, name in _STORED_NAMES.items()}
#: Tensors with more elements are stored outside the JSON header.
_MAX_INLINE_COUNT = 256


def serialize_prior(prior: Distribution) -> dict[str, Any] | None:
    """Serialize the prior for a file header, or return None if it contains an unlisted class.

    Large arrays stay tensors, which are stored outside the JSON. A constraint is omitted.
    """
    try:
        return _serialize_value(prior)
    except KeyError:
        return None


def _serialize_value(value: object) -> Any:
    if isinstance(value, Tensor):
        if value.numel() > _MAX_INLINE_COUNT:
            return value
        return {"tensor": value.tolist(), "double": value.dtype == torch.float64}
    if isinstance(value, sparse.csc_array):
        parts = (value.data, value.indices, value.indptr)
        return {"sparse": [torch.from_numpy(part) for part in parts]}
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    if isinstance(value, int | float | np.number):
        return value
    arguments = {
        name: _serialize_value(getattr(value, _ATTRIBUTE_NAMES.get(name, name)))
        for name in _ARGUMENTS[type(value)]
    }
    return {"class": _STORED_NAMES[type(value)], "arguments": arguments}


def deserialize_prior(serialized: Any) -> Any:
    """Create a prior on the CPU from a result of `serialize_prior`, or one of its arguments.

    Raises:
        KeyError: If `serialized` names an unlisted class, or lacks an argument.
    """
    if isinstance(serialized, list):
        return [deserialize_prior(item) for item in serialized]
    if not isinstance(serialized, dict):
        return serialized
    if "sparse" in serialized:
        matrix = sparse.csc_array(tuple(np.asarray(part) for part in serialized["sparse"]))
        matrix.check_format()
        return matrix
    if "tensor" in serialized:
        dtype = torch.float64 if serialized["double"] else torch.float32
        return torch.tensor(serialized["tensor"], dtype=dtype)
    cls = _CLASSES[serialized["class"]]
    return cls(
        **{name: deserialize_prior(serialized["arguments"][name]) for name in _ARGUMENTS[cls]}
    )
