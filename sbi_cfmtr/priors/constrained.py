"""A prior that is restricted by a user's constraint, and renormalized."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..numerics.aliases import ArrayLike
from ..numerics.random import seed_globals
from .structure import count_parameters, infer_draw_dtype

#: Maps θ, (B, D), to whether each vector is allowed, (B,).
type Constraint = Callable[[Tensor], ArrayLike]

_MIN_MASS = 1e-3
#: The mass is estimated until its logarithm has this standard error, or a limit is reached.
_TARGET_LOG_MASS_ERROR = 0.003
_MAX_MASS_ELEMENTS = 1 << 24
_MIN_MASS_DRAW_COUNT = 1 << 14
_ELEMENTS_PER_BATCH = 1 << 18
#: Sampling fails after this many times the expected number of rejection rounds.
_ROUND_LIMIT_FACTOR = 30


class ConstrainedPrior(Distribution):
    """The distribution `unconstrained`, given that θ satisfies `constraint`.

    Args:
        unconstrained: A result of `parse_prior`.
        mass: The probability of `constraint` under it.
        log_mass_error: The Monte Carlo standard error of the logarithm of `mass`.
        constraint: The user's function. It is None for a prior from a file, which stores no code.
    """

    arg_constraints: dict = {}

    def __init__(
        self,
        unconstrained: Distribution,
        mass: float,
        log_mass_error: float,
        constraint: Constraint | None = None,
    ) -> None:
        self.unconstrained = unconstrained
        self.mass = mass
        self.log_mass_error = log_mass_error
        self.constraint = constraint
        self._dtype = infer_draw_dtype(unconstrained)
        event_shape = torch.Size([count_parameters(unconstrained)])
        super().__init__(event_shape=event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint | None:
        """The support of `unconstrained`, which encloses this prior's."""
        return self.unconstrained.support

    def copy_with_constraint(self, constraint: Constraint | None) -> "ConstrainedPrior":
        """Return a copy that calls `constraint`, which must have the same `mass`."""
        return ConstrainedPrior(self.unconstrained, self.mass, self.log_mass_error, constraint)

    @torch.no_grad()
    def flag_allowed(self, theta: Tensor) -> Tensor:
        """Call `constraint` in the dtype of the prior's draws: (..., D) -> (...).

        Raises:
            ValueError: If `constraint` is None, or does not return one boolean for each vector.
        """
        if self.constraint is None:
            raise ValueError("The constraint of this prior is code, which its file does not store.")
        points = theta.detach().reshape(-1, theta.shape[-1]).to(self._dtype, copy=True)
        flags = torch.as_tensor(self.constraint(points), device=theta.device)
        if flags.dtype != torch.bool or flags.shape not in ((len(points),), (len(points), 1)):
            raise ValueError(
                f"constraint must map theta of shape {tuple(points.shape)} to {len(points)} "
                "booleans, as `lambda theta: theta[:, 0] < theta[:, 1]` does. It returned "
                f"{flags.dtype} of shape {tuple(flags.shape)}."
            )
        return flags.reshape(theta.shape[:-1])

    def sample_by_rejection(
        self,
        count: int,
        sample_points: Callable[[int], Tensor],
        to_theta: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return `count` allowed results of `sample_points`, which draws from `unconstrained`.

        Raises:
            ValueError: If the constraint allows far fewer draws than `mass` predicts.
        """
        expected_count = math.ceil(1.1 * (count + 4) / self.mass)
        batch_size = min(expected_count, _get_batch_size(self))
        batches = []
        for _ in range(_ROUND_LIMIT_FACTOR * math.ceil(expected_count / batch_size)):
            points = sample_points(batch_size)
            batches.append(points[self.flag_allowed(to_theta(points))])
            if sum(map(len, batches)) >= count:
                return torch.cat(batches)[:count]
        raise ValueError(
            f"constraint allowed {self.mass:.2g} of the prior's draws when the task was created, "
            "and now allows almost none. It must depend only on theta."
        )

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape)
        draws = self.sample_by_rejection(shape.numel(), self.sample_unconstrained, lambda x: x)
        return draws.view(shape + self.event_shape)

    def sample_unconstrained(self, count: int) -> Tensor:
        """Draw θ, (count, D), without the constraint."""
        return self.unconstrained.sample(torch.Size([count])).reshape(count, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.unconstrained.log_prob(value).reshape(value.shape[:-1])
        return (log_prob - math.log(self.mass)).where(self.flag_allowed(value), -math.inf)


def constrain_prior(prior: Distribution, constraint: Constraint) -> ConstrainedPrior:
    """Restrict `prior`, and estimate the mass that remains from draws with a fixed seed.

    Raises:
        TypeError: If `constraint` is not callable.
        ValueError: If it is not a function of each vector alone, or allows under 0.1% of the prior.
    """
    if not callable(constraint):
        raise TypeError(f"constraint must be a function of theta; got {constraint!r}.")
    if isinstance(prior, ConstrainedPrior):
        raise ValueError("The prior already has a constraint. Combine both in one function.")
    unnormalized = ConstrainedPrior(prior, 1.0, 0.0, constraint)
    batch_size = _get_batch_size(prior)
    max_draw_count = max(_MAX_MASS_ELEMENTS // count_parameters(prior), _MIN_MASS_DRAW_COUNT)
    allowed_count = 0
    with seed_globals(0):
        for draw_count in range(batch_size, max_draw_count + batch_size, batch_size):
            theta = unnormalized.sample_unconstrained(batch_size)
            is_allowed = unnormalized.flag_allowed(theta)
            if draw_count == batch_size:
                _check_independent_rows(unnormalized, theta, is_allowed)
            allowed_count += int(is_allowed.sum())
            mass = allowed_count / draw_count
            error = math.sqrt((1 - mass) / max(allowed_count, 1))
            is_decided = error <= _TARGET_LOG_MASS_ERROR or mass < _MIN_MASS / 2
            if is_decided and draw_count >= _MIN_MASS_DRAW_COUNT:
                break
    if mass < _MIN_MASS:
        raise ValueError(
            f"constraint allows {allowed_count:,} of {draw_count:,} draws from the prior, but must "
            f"allow at least {_MIN_MASS:.1%}. Narrow the marginals, or change the parameters: for "
            "a < b, infer a and b - a. For a sum of 1, use a Dirichlet prior."
        )
    return ConstrainedPrior(prior, mass, error, constraint)


def _get_batch_size(prior: Distribution) -> int:
    return max(2, _ELEMENTS_PER_BATCH // count_parameters(prior))


def _check_independent_rows(prior: ConstrainedPrior, theta: Tensor, is_allowed: Tensor) -> None:
    """Check that the first half of the draws `theta` keeps its flags in a call of its own."""
    count = len(theta) // 2
    if not prior.flag_allowed(theta[:count].flip(0)).flip(0).equal(is_allowed[:count]):
        raise ValueError(
            "constraint gives another result for the same theta in another batch. It must be "
            "deterministic, and treat each row of theta separately."
        )
