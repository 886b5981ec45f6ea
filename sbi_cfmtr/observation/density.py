"""The log density of a torch distribution, with the checks that `validate_args=False` skips.

Importing zuko disables validation for all distributions. `log_prob` then returns a finite
number outside the support, and for parameters such as a negative rate.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import (
    Distribution,
    MixtureSameFamily,
    NegativeBinomial,
    Normal,
    Poisson,
    TransformedDistribution,
    constraints,
)

#: The built-in count models clamp a mean of 0 to this value, which keeps gradients finite.
MIN_MEAN_COUNT = 1e-30


def sample_cells(distribution: Distribution, sample_shape: Sequence[int] = ()) -> Tensor:
    """Return `distribution.sample(sample_shape)`."""
    # `Normal.sample` validates its scale, which synchronizes with a GPU.
    sample = distribution.rsample if distribution.has_rsample else distribution.sample
    return (sample(torch.Size(sample_shape)) if sample_shape else sample()).detach()


def check_independent_cells(distribution: Distribution) -> None:
    """Raise a `ValueError` if `distribution` has a non-empty event shape."""
    if event_shape := getattr(distribution, "event_shape", ()):
        raise ValueError(
            f"A noise model must have independent cells: event_shape (); got {tuple(event_shape)}."
        )


def compute_log_prob(distribution: Distribution, value: Tensor) -> Tensor:
    """Return `distribution.log_prob(value)`, with -inf outside the support."""
    log_prob_method = type(distribution).log_prob
    if (
        isinstance(distribution, MixtureSameFamily)
        and log_prob_method is MixtureSameFamily.log_prob
    ):
        component_log_prob = compute_log_prob(distribution.component_distribution, value[..., None])
        log_weights = distribution.mixture_distribution.logits.log_softmax(-1)
        return (component_log_prob + log_weights).logsumexp(-1)
    if (
        isinstance(distribution, TransformedDistribution)
        and log_prob_method is TransformedDistribution.log_prob
    ):
        log_prob = _compute_transformed_log_prob(distribution, value)
    elif type(distribution) is Normal:
        log_prob = _compute_normal_log_prob(distribution, value)
    else:
        log_prob = distribution.log_prob(value)
    support = get_support(distribution)
    if support is not None and support is not constraints.real:
        log_prob = log_prob.where(support.check(value), -torch.inf)
    if isinstance(distribution, Poisson | NegativeBinomial):
        is_possible = (value == 0) | (distribution.mean > 2 * MIN_MEAN_COUNT)
        log_prob = log_prob.where(is_possible, -torch.inf)
    return log_prob.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)


def _compute_normal_log_prob(distribution: Normal, value: Tensor) -> Tensor:
    """Take the logarithm of each distinct scale only once, unlike `Normal.log_prob`."""
    scale = distribution.scale
    scale = scale[tuple(slice(None if stride else 1) for stride in scale.stride())]
    scores = (value - distribution.loc) / scale
    return torch.addcmul(-(scale * math.sqrt(2 * math.pi)).log(), scores, scores, value=-0.5)


def _compute_transformed_log_prob(distribution: TransformedDistribution, value: Tensor) -> Tensor:
    """Apply the change of variables, as `support` ignores the base distribution's support."""
    log_jacobian: Tensor | float = 0.0
    for transform in reversed(distribution.transforms):
        preimage = transform.inv(value)
        log_jacobian = log_jacobian + transform.log_abs_det_jacobian(preimage, value)
        value = preimage
    return compute_log_prob(distribution.base_dist, value) - log_jacobian


def get_support(distribution: Distribution) -> constraints.Constraint | None:
    """Return the support, or None if it is undeclared or may not describe `log_prob`.

    A subclass that overrides only `log_prob`, to add a mass at 0 for example, inherits a
    support that does not apply to it.
    """
    for base in type(distribution).__mro__:
        if "support" in vars(base) and base is not Distribution:
            support = distribution.support
            return None if support is None or constraints.is_dependent(support) else support
        if "log_prob" in vars(base):
            break
    return None


def is_discrete(distribution: Distribution) -> bool:
    """Return whether `distribution` declares a support of integers."""
    support = get_support(distribution)
    return support is not None and bool(support.is_discrete)


def flag_valid_parameters(distribution: Distribution) -> Tensor:
    """Flag the cells whose parameters satisfy their constraints, including the boundaries.

    The result broadcasts to the distribution's batch shape.
    """
    if isinstance(distribution, MixtureSameFamily):
        components = distribution.component_distribution
        return flag_valid_parameters(components).expand(components.batch_shape).all(-1)
    is_valid = torch.tensor(data=True)
    if getattr(distribution, "event_shape", ()):
        return is_valid
    if base := getattr(distribution, "base_dist", None):  # It is transformed or censored.
        return flag_valid_parameters(base)
    try:
        arg_constraints = distribution.arg_constraints
    except (NotImplementedError, AttributeError):
        return is_valid
    for name, constraint in arg_constraints.items():
        parameter = vars(distribution).get(name)  # Lazy alternatives, such as probs, are skipped.
        if not isinstance(parameter, Tensor) or constraints.is_dependent(constraint):
            continue
        is_satisfied = constraint.check(parameter)
        if parameter.is_floating_point():
            increment = torch.finfo(parameter.dtype).tiny
            is_satisfied = is_satisfied | constraint.check(parameter + increment)
        is_valid = is_valid & is_satisfied
    return is_valid
