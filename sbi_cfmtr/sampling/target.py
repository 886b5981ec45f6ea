"""The unnormalized posterior in z, with a budget of solves, workers and optional derivatives."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from ..numerics.aliases import ArrayLike
from ..numerics.errors import BudgetExceededError
from ..numerics.random import RandomStream, derive_seed
from ..numerics.subspace import Projection
from ..parallel import WorkerPool
from ..priors import Normalizer
from ..priors.transforms import clamp_to_interior
from ..problem.derivatives import Derivatives

#: The largest root-mean-square error of the log likelihood that float32 may cause.
MAX_ROUNDING_ERROR = 0.02
_PRECISION_PROBE_COUNT = 32
_NEGLIGIBLE_LOG_RATIO = 30.0

#: Maps θ, (B, D), to (B,), and computes in the dtype of θ.
LogLikelihood = Callable[[Tensor], ArrayLike]
#: Maps z, (B, D), the number of Hessian probes and their stream to the likelihood's derivatives.
Differentiate = Callable[[Tensor, int, RandomStream], Derivatives]


class _DerivativeRequest(NamedTuple):
    z: Tensor
    probe_count: int
    seed: int


@dataclass(frozen=True)
class _Evaluator:
    """The function that workers run."""

    log_likelihood: LogLikelihood
    differentiate: Differentiate | None

    def __call__(self, request: Tensor | _DerivativeRequest) -> Tensor | Derivatives:
        with torch.no_grad():
            if isinstance(request, Tensor):
                return torch.atleast_1d(torch.as_tensor(self.log_likelihood(request)))
            assert self.differentiate is not None
            return self.differentiate(request.z, request.probe_count, RandomStream(request.seed))


class Target:
    """Prior times likelihood, at float64 points z on the CPU. Use it as a context manager.

    Args:
        normalizer: The map between z and θ, with the prior.
        log_likelihood: The log likelihood of θ.
        stream: The source of random numbers for every sampler that uses this target.
        differentiate: The derivatives of the log likelihood in z, if they are available.
        max_solves: The number of evaluations beyond which `BudgetExceededError` is raised.
        num_workers: The number of processes that share the evaluations; see `WorkerPool`.
        batch_size: The largest number of points in one call of either function.
        dtype: The dtype in which θ is passed, until `update_precision` promotes it.
        device: The device on which θ is passed in this process; by default the prior's.
        basis: Orthonormal directions of z, (D, rank), to which samplers confine their fits.
    """

    #: Whether `sample_from_prior` takes its cheaper alternatives. They pass the same checks, but
    #: change the draws of a seed, which stored reference posteriors rely on.
    minimizes_cost = False

    def __init__(
        self,
        normalizer: Normalizer,
        log_likelihood: LogLikelihood,
        *,
        stream: RandomStream,
        differentiate: Differentiate | None = None,
        max_solves: float = math.inf,
        num_workers: int | None = 1,
        batch_size: int = 1 << 16,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
        basis: Tensor | None = None,
    ) -> None:
        self.normalizer = normalizer
        self.stream = stream
        self.dim = len(normalizer.low)
        self.max_solves = max_solves
        self.solve_count = 0
        self.dtype = dtype
        self._initial_dtype = dtype
        #: The dtype in which the log likelihood was last returned.
        self.result_dtype = dtype
        self.basis = None if basis is None else basis.to("cpu", torch.float64)
        self.projection = Projection(self.basis)
        self._float32_error = 0.0
        self._batch_size = batch_size
        self._pool = WorkerPool(_Evaluator(log_likelihood, differentiate), num_workers)
        self._device = device if device and self._pool.is_in_process else normalizer.low.device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.close()

    @property
    def rank(self) -> int:
        """The number of coordinates that `projection.project` returns."""
        return self.dim if self.basis is None else self.basis.shape[1]

    @property
    def set_count(self) -> int:
        """The number of observed sets. With several, each has a part of the first axis of z."""
        return 1

    def select_parts(self, indices: Tensor, length: int | None = None) -> Self:
        """Return the target of `z[indices]`, for a `z` of `length`. For one set, it is this one."""
        return self

    @property
    def rounding_error(self) -> float:
        """The error of the log likelihood that `update_precision` last measured and accepted."""
        return 0.0 if self.dtype == torch.float64 else self._float32_error

    @contextmanager
    def use_separate_stream(self) -> Iterator[None]:
        """In a block, use other random numbers, so that a check does not change a seed's draws."""
        stream = self.stream
        self.stream = RandomStream(derive_seed(stream.generator.initial_seed(), self.solve_count))
        try:
            yield
        finally:
            self.stream = stream

    def sample_prior(self, *shape: int) -> Tensor:
        """Return prior draws, (*shape, D)."""
        return self.normalizer.sample(math.prod(shape), self.stream).cpu().view(*shape, self.dim)

    def compute_log_prior(self, z: Tensor) -> Tensor:
        """Return the log prior density in z: (..., D) -> (...)."""
        return self.normalizer.compute_log_prior(z.reshape(-1, self.dim)).view(z.shape[:-1])

    def compute_log_likelihood(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the log likelihood: (..., D) -> (...). It is -inf where the model fails, and
        at points outside `mask` or the prior's constraint, which cost no solve."""
        values = z.new_full(z.shape[:-1], -torch.inf)
        is_allowed = self.normalizer.flag_allowed(z)
        mask = is_allowed if mask is None else mask & is_allowed
        if mask.any():
            values[mask] = self.evaluate_theta(self.to_theta(z[mask], self.dtype))
        return values

    def evaluate(
        self, z: Tensor, reference_log_prior: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the log prior and the log likelihood of proposed points, (..., D) -> (...).

        Points whose log prior is negligible relative to all of `reference_log_prior` are not
        solved, since heavy-tailed proposals would pass a solver parameters far outside its range.
        """
        log_prior = self.compute_log_prior(z)
        should_solve = _flag_plausible_points(log_prior, reference_log_prior)
        return log_prior, self.compute_log_likelihood(
            z, should_solve if mask is None else should_solve & mask
        )

    def evaluate_theta(self, theta: Tensor) -> Tensor:
        """Return the float64 log likelihood of θ, computed in its dtype: (B, D) -> (B,)."""
        self.count_solves(len(theta))
        batches = self._pool.split_batch(theta.to(self._device), self._batch_size)
        with self.stream.as_global():
            parts = cast(list[Tensor], self._pool.map(batches))
        self.result_dtype = parts[0].dtype
        values = torch.cat(parts).to("cpu", torch.float64)
        if values.shape != (len(theta),) or (values == torch.inf).any():
            raise ValueError(
                f"The log likelihood must return one value below +inf for each of {len(theta)} "
                f"parameter sets; it returned shape {tuple(values.shape)}."
            )
        return values.where(~values.isnan(), -torch.inf)

    def should_use_gradient(self) -> bool:
        """Return whether the exact samplers may call `compute_derivatives` to save time."""
        return False

    def compute_derivatives(self, z: Tensor, probe_count: int = 0) -> Derivatives:
        """Return the derivatives of the log likelihood at (B, D) points.

        Points outside the prior's constraint count as failures. An allowed point is solved instead.
        """
        is_allowed = self.normalizer.flag_allowed(z)
        if not is_allowed.all():
            points = z.where(is_allowed[:, None], self.sample_prior(1))
            log_likelihood, gradient, rows = self.compute_derivatives(points, probe_count)
            return Derivatives(
                log_likelihood.where(is_allowed, -torch.inf),
                gradient.where(is_allowed[:, None], 0),
                rows.where(is_allowed[:, None, None], 0),
            )
        self.count_solves(len(z))
        seed = self.stream.sample_seed()
        requests = [
            _DerivativeRequest(part, probe_count, seed + index)
            for index, part in enumerate(self._pool.split_batch(z, self._batch_size))
        ]
        return Derivatives(*map(torch.cat, zip(*self._pool.map(requests), strict=True)))

    @torch.enable_grad()
    def compute_prior_gradient(self, z: Tensor) -> Tensor:
        """Return the gradient of the log prior: (B, D) -> (B, D)."""
        z = z.detach().requires_grad_()
        return torch.autograd.grad(self.compute_log_prior(z).sum(), z)[0]

    def compute_gradient(self, z: Tensor, reference_log_prior: Tensor, beta: float) -> Tensor:
        """Return the gradient of log(prior × likelihood^β): (..., D) -> (..., D).

        It is 0 where it is not finite, and at the points that `evaluate` would not solve.
        """
        should_solve = _flag_plausible_points(self.compute_log_prior(z), reference_log_prior)
        gradient = torch.zeros_like(z)
        if should_solve.any():
            points = z[should_solve]
            likelihood_gradient = self.compute_derivatives(points).gradient
            gradient[should_solve] = (
                self.compute_prior_gradient(points) + beta * likelihood_gradient
            )
        return gradient.nan_to_num(0.0, 0.0, 0.0)

    def update_precision(self, z: Tensor, log_likelihood: Tensor, beta: float = 1.0) -> bool:
        """Switch to float64 if float32 does not resolve `beta` times the log likelihood.

        Args:
            z: Typical points, (..., D), of which a few are solved again in float64.
            log_likelihood: Their values in the current dtype, (...).
            beta: The inverse temperature.

        Returns:
            Whether the dtype changed, so that stored values must be computed again.
        """
        if self.dtype == torch.float64:
            return False
        stride = math.ceil(log_likelihood.numel() / _PRECISION_PROBE_COUNT)
        expected = self.evaluate_theta(self.to_theta(z.flatten(0, -2)[::stride], torch.float64))
        actual = log_likelihood.flatten()[::stride]
        errors = (actual - expected).where(actual != expected, 0)
        self._float32_error = beta * float(errors.square().mean().sqrt())
        if self._float32_error > MAX_ROUNDING_ERROR:
            self.dtype = torch.float64
        return self.dtype == torch.float64

    def reset_precision(self) -> None:
        """Return to the initial dtype, after `update_precision` was given atypical points."""
        self.dtype = self._initial_dtype

    @contextmanager
    def preserve_precision(self) -> Iterator[None]:
        """Undo the effect of `update_precision` at the end of a block."""
        dtype = self.dtype
        float32_error = self._float32_error
        try:
            yield
        finally:
            self.dtype = dtype
            self._float32_error = float32_error

    @contextmanager
    def limit_solves(self, count: int) -> Iterator[None]:
        """Allow at most `count` further solves within a block."""
        max_solves = self.max_solves
        self.max_solves = min(max_solves, self.solve_count + count)
        try:
            yield
        finally:
            self.max_solves = max_solves

    def to_theta(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        """Return θ in `dtype`, strictly inside the prior's bounds: (..., D) -> (..., D)."""
        theta = self.normalizer.to_theta(z)
        if dtype == theta.dtype:
            return theta
        return clamp_to_interior(theta.to(dtype), self.normalizer.low, self.normalizer.high)

    def count_solves(self, count: int) -> None:
        """Add `count` to `solve_count`, or raise `BudgetExceededError` beyond `max_solves`."""
        if self.solve_count + count > self.max_solves:
            raise BudgetExceededError(
                f"The budget of {self.max_solves:,} solves was exhausted after "
                f"{self.solve_count:,}, before the result passed its checks: the next batch needs "
                f"{count:,} solves."
            )
        self.solve_count += count


def _flag_plausible_points(log_prior: Tensor, reference_log_prior: Tensor) -> Tensor:
    """Flag the `log_prior` values that are not negligible relative to `reference_log_prior`."""
    minimum, maximum = reference_log_prior.aminmax()
    return log_prior > minimum - _NEGLIGIBLE_LOG_RATIO - 2 * (maximum - minimum)
