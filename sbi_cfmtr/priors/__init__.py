"""Priors: their parsing, validation and serialization, and their map to a standard normal."""

from .comparison import PriorRelation, compare_priors, is_same_prior
from .constrained import ConstrainedPrior, Constraint
from .fingerprint import compute_fingerprint, describe_prior_difference, matches_fingerprint
from .mixture_prior import MixturePrior
from .normalizer import Normalizer
from .parsing import parse_named_prior, parse_prior
from .rejection import sample_in_support
from .serialization import deserialize_prior, serialize_prior
from .structure import MAX_PARAMETERS, count_parameters
from .support import check_theta_bounds
from .transforms import clamp_to_interior

__all__ = [
    "MAX_PARAMETERS",
    "ConstrainedPrior",
    "Constraint",
    "MixturePrior",
    "Normalizer",
    "PriorRelation",
    "check_theta_bounds",
    "clamp_to_interior",
    "compare_priors",
    "compute_fingerprint",
    "count_parameters",
    "describe_prior_difference",
    "deserialize_prior",
    "is_same_prior",
    "matches_fingerprint",
    "parse_named_prior",
    "parse_prior",
    "sample_in_support",
    "serialize_prior",
]
