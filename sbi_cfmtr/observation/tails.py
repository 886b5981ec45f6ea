"""The log probability that a measurement is at or beyond a limit."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import (
    Binomial,
    Distribution,
    LogNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
)

from .density import MIN_MEAN_COUNT, get_support, is_discrete
from .distributions import DegenerateBinomial, DegenerateLogNormal, DegenerateNormal
from .names import NoiseArgumentError
from .special import compute_log_beta_tail, compute_log_gamma_tail, compute_log_normal_cdf

#: The quadrature nodes of this many cells fit in the CPU's cache.
_CELLS_PER_BLOCK = 2048


def compute_log_tail(
    distribution: Distribution, limit: Tensor, is_needed: Tensor, *, is_upper: bool
) -> Tensor:
    """Compute log P(y ≤ `limit`), or log P(y ≥ `limit`) if `is_upper`.

    Args:
        distribution: The distribution of y, with independent cells.
        limit: The limits, which broadcast to `is_needed`.
        is_needed: The cells to compute, in a shape to which `distribution` broadcasts.
        is_upper: Whether `limit` is an upper limit.

    Returns:
        The float64 log probabilities in the shape of `is_needed`, with 0 in the other cells.

    Raises:
        ValueError: If `distribution` has no `cdf`, and is not one of those in this module.
    """
    if is_discrete(distribution):  # The two tails are then y ≤ limit and y > limit.
        limit = limit.ceil() - 1 if is_upper else limit.floor()
    if family := _FAMILIES.get(type(distribution)):
        compute = family.compute_log_tail
        arguments = [limit, *(getattr(distribution, name) for name in family.parameter_names)]
    else:
        compute = _compute_tail_from_cdf
        arguments = [_evaluate_cdf(distribution, limit.expand(is_needed.shape))]
    cells = [argument.expand(is_needed.shape)[is_needed].double() for argument in arguments]
    blocks = zip(*(values.split(_CELLS_PER_BLOCK) for values in cells), strict=True)
    log_tails = torch.cat([compute(*block, is_upper=is_upper) for block in blocks])
    return log_tails.new_zeros(is_needed.shape).masked_scatter(is_needed, log_tails)


def _evaluate_cdf(distribution: Distribution, limit: Tensor) -> Tensor:
    try:
        cdf = distribution.cdf(limit)
    except (NotImplementedError, AttributeError) as error:
        raise NoiseArgumentError(
            f"CensoredNoise needs a distribution with a `cdf`, which "
            f"{type(distribution).__name__} lacks. Return a subclass that implements it."
        ) from error
    # Without validation, `cdf` returns arbitrary values outside the support.
    support = get_support(distribution)
    cdf = cdf.masked_fill(limit < getattr(support, "lower_bound", -torch.inf), 0)
    return cdf.masked_fill(limit > getattr(support, "upper_bound", torch.inf), 1)


def _compute_tail_from_cdf(cdf: Tensor, *, is_upper: bool) -> Tensor:
    tail = (1 - cdf if is_upper else cdf).clamp(max=1)
    return tail.masked_fill(tail <= 0, 1).log().masked_fill(tail <= 0, -torch.inf)


def _compute_normal_tail(limit: Tensor, loc: Tensor, scale: Tensor, *, is_upper: bool) -> Tensor:
    distance = loc - limit if is_upper else limit - loc
    log_tail = compute_log_normal_cdf(distance / scale.masked_fill(scale == 0, 1))
    return _insert_certain_cells(log_tail, scale == 0, distance >= 0)


def _compute_log_normal_tail(
    limit: Tensor, loc: Tensor, scale: Tensor, *, is_upper: bool
) -> Tensor:
    is_zero = loc == -torch.inf
    log_limit = limit.where(limit > 0, 1).log()
    log_tail = _compute_normal_tail(
        log_limit, loc.masked_fill(is_zero, 0), scale, is_upper=is_upper
    )
    is_beyond = limit <= 0 if is_upper else is_zero & (limit >= 0)
    return _insert_certain_cells(log_tail, is_zero | (limit <= 0), is_beyond)


def _compute_student_tail(
    limit: Tensor, df: Tensor, loc: Tensor, scale: Tensor, *, is_upper: bool
) -> Tensor:
    logit = 2 * ((limit - loc) / (scale * df.sqrt())).asinh()
    return compute_log_beta_tail(df / 2, df / 2, logit, is_upper=is_upper)


def _compute_poisson_tail(count: Tensor, rate: Tensor, *, is_upper: bool) -> Tensor:
    rate = rate.clamp(min=MIN_MEAN_COUNT)
    log_tail = compute_log_gamma_tail(count.relu() + 1, rate, is_upper=not is_upper)
    return _insert_certain_cells(log_tail, count < 0, (count < 0) == is_upper)


def _compute_negative_binomial_tail(
    count: Tensor, dispersion: Tensor, logits: Tensor, *, is_upper: bool
) -> Tensor:
    log_tail = compute_log_beta_tail(count.relu() + 1, dispersion, logits, is_upper=not is_upper)
    return _insert_certain_cells(log_tail, count < 0, (count < 0) == is_upper)


def _compute_binomial_tail(
    count: Tensor, trials: Tensor, logits: Tensor, *, is_upper: bool
) -> Tensor:
    failure_count = (trials - count).clamp(min=1)
    log_tail = compute_log_beta_tail(count.relu() + 1, failure_count, logits, is_upper=not is_upper)
    return _insert_certain_cells(log_tail, (count < 0) | (count >= trials), (count < 0) == is_upper)


def _insert_certain_cells(log_tail: Tensor, is_certain: Tensor, is_beyond: Tensor) -> Tensor:
    """Where `is_certain`, set the probability to 1 if `is_beyond`, and otherwise to 0."""
    return is_beyond.to(log_tail).log().where(is_certain, log_tail)


class _Family(NamedTuple):
    """A function of the limit and of the attributes `parameter_names` of a distribution."""

    compute_log_tail: Callable[..., Tensor]
    parameter_names: tuple[str, ...]


#: The keys are exact types, because a user's subclass may have another density.
_FAMILIES: dict[type[Distribution], _Family] = {
    Normal: _Family(_compute_normal_tail, ("loc", "scale")),
    DegenerateNormal: _Family(_compute_normal_tail, ("loc", "scale")),
    LogNormal: _Family(_compute_log_normal_tail, ("loc", "scale")),
    DegenerateLogNormal: _Family(_compute_log_normal_tail, ("loc", "scale")),
    StudentT: _Family(_compute_student_tail, ("df", "loc", "scale")),
    Poisson: _Family(_compute_poisson_tail, ("rate",)),
    NegativeBinomial: _Family(_compute_negative_binomial_tail, ("total_count", "logits")),
    Binomial: _Family(_compute_binomial_tail, ("total_count", "logits")),
    DegenerateBinomial: _Family(_compute_binomial_tail, ("total_count", "logits")),
}
