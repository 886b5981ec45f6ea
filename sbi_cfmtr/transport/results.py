"""The result types of `fit`: a set of particles, and a map with sbi's posterior interface."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..data.schema import Schema
from ..data.sets import Sets
from ..numerics.aliases import ArrayLike, SetLike
from ..numerics.random import RandomStream
from ..numerics.subspace import Subspace
from ..posteriors.base import (
    PosteriorAdapter,
    PotentialAdapter,
    SingleSetResult,
    StoredSamplesResult,
)
from ..posteriors.base_noise import (
    SampleShape,
    create_sampling_stream,
    parse_sample_shape,
    sample_base_noise,
)
from ..posteriors.density import compute_theta_log_prob
from ..priors import Normalizer, sample_in_support
from ..problem.observed_problem import ObservedProblem
from .convergence import MapDiagnosis
from .maps.composition import ComposedMap

_MASS_DRAW_COUNT = 10_000
_ELEMENTS_PER_CHUNK = 1 << 20


class NotConvergedWarning(UserWarning):
    """The warning of `fit` that a result exceeds its tolerance or fails the independent check.

    Examples:
        >>> import warnings
        >>> from sbi_cfmtr import transport
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     result = transport.fit(task, x_o, "svgd", seed=0, num_particles=8, max_iterations=1)
        >>> result.converged, caught[-1].category is transport.NotConvergedWarning
        (False, True)
    """


@dataclass
class Particles(StoredSamplesResult):
    """The result of a Stein method. The particles repel each other, so they are not independent.

    Attributes:
        samples: All particles, of shape (num_particles, D).
        method: "svgd", "svn" or "psvn".
        converged: Whether the particles are stationary, have not collapsed, and agree with
            independent reference draws.
        history: The squared Stein gradient before each iteration and after the last, relative to
            that of as many exact draws.
        spread: The approximate ratio of the particles' variance to the posterior's; 1 is ideal.
        subspace: For the Newton methods, the leading eigenpairs of the Hessian, averaged over the
            particles. None for "svgd".
        num_solves: The number of parameter vectors at which the forward model was evaluated,
            including those of the independent check.
        problem: The observed set, the prior and the task.

    Examples:
        >>> from sbi_cfmtr import get_task, transport
        >>> field_task = get_task("elliptic_linear", num_nodes=129)
        >>> particles = transport.fit(field_task, field_task.get_observation(1), "psvn", seed=0)
        >>> particles.subspace.rank
        5
        >>> particles.sample((100,)).shape
        torch.Size([100, 129])
    """

    samples: Tensor = field(repr=False)
    method: str
    converged: bool
    history: list[float] = field(repr=False)
    spread: float
    subspace: Subspace | None = field(repr=False)
    num_solves: int
    problem: ObservedProblem = field(repr=False)
    _next_index: int = field(default=0, init=False, repr=False)

    @property
    def iterations(self) -> int:
        """The number of steps taken."""
        return len(self.history) - 1

    @property
    def figures(self) -> dict[str, Any]:
        """The diagnostics as numbers and strings: `method`, `converged` (0 or 1), `iterations`,
        `num_solves`, the last `residual` of `history`, `spread`, and any subspace's `rank`."""
        figures = _get_common_figures(self) | {"residual": self.history[-1], "spread": self.spread}
        return figures | ({"rank": self.subspace.rank} if self.subspace else {})

    def sample(self, sample_shape: SampleShape = ()) -> Tensor:
        """Return particles that no earlier call has returned.

        Args:
            sample_shape: The number of particles, or the leading dimensions of the result.

        Returns:
            A copy of the next particles, of shape (*sample_shape, D).

        Raises:
            ValueError: If fewer unused particles remain.
        """
        shape = parse_sample_shape(sample_shape)
        remaining = self.samples[self._next_index :]
        count = shape.numel()
        if not 0 <= count <= len(remaining):
            raise ValueError(
                f"Cannot return {count} new draws: {len(remaining)} of {len(self.samples)} "
                "particles are left. Use `.samples`, increase `num_particles`, or fit a map."
            )
        self._next_index += count
        return remaining[:count].reshape(*shape, remaining.shape[1]).clone()


class _MapPotential(PotentialAdapter):
    """The log density of a map in θ, which is computed in float64."""

    def __init__(self, q: ComposedMap, normalizer: Normalizer) -> None:
        super().__init__(normalizer)
        self._q = q

    def compute_log_prob(self, theta: Tensor) -> Tensor:
        log_prob = compute_theta_log_prob(self._compute_z_log_prob, self.normalizer, theta.double())
        return (log_prob - self._log_allowed_mass).to(theta)

    @cached_property
    @torch.no_grad()
    def _log_allowed_mass(self) -> float:
        """The log probability that a draw of the map satisfies the prior's constraint."""
        if self.normalizer.constrained is None:
            return 0.0
        z = self._q.sample(_MASS_DRAW_COUNT, RandomStream(0))
        return math.log(max(int(self.normalizer.flag_allowed(z).sum()), 1) / _MASS_DRAW_COUNT)

    def _compute_z_log_prob(self, z: Tensor) -> Tensor:
        return self._q.log_prob(z.reshape(-1, z.shape[-1])).view(z.shape[:-1])


class MapPosterior(SingleSetResult, PosteriorAdapter):
    """The posterior of one set as a transport map, with independent draws and a density.

    `fit` creates it, and `refine` converts it to exact draws. It is one of sbi's posteriors, whose
    default observation is the fitted set. Below, r = log π - log q is the difference between the
    log densities of the exact posterior and of the map.

    Attributes:
        transport: The map, in coordinates where the prior is standard normal.
        method: "triangular" or "lazy".
        converged: Whether the sum of `variance_diagnostic` and `missed_mass` is within the
            tolerance, after an independent search for modes.
        variance_diagnostic: ½ Var[r] at new draws. It estimates the remaining Kullback-Leibler
            divergence, but does not detect a missed mode.
        trace_diagnostic: ½ E|∇r|², with the gradient in the map's standard normal input. It bounds
            that divergence, up to the error of averaging over q and not over π.
        missed_mass: An estimate of the posterior probability of the tails and modes that the map
            lacks.
        history: The variance diagnostic before each iteration and after the last.
        num_solves: The number of parameter vectors at which the forward model was evaluated,
            including those of the independent check.
        problem: The observed set, the prior and the task.

    Examples:
        One measurement of θ ~ N(0, 1), with noise of standard deviation 1, has the posterior
        N(y / 2, 1 / 2):

        >>> from torch.distributions import Normal
        >>> from sbi_cfmtr import GaussianNoise, Task, transport
        >>> prior = Normal(0.0, 1.0)
        >>> normal_task = Task(prior, lambda theta, _: theta, None, GaussianNoise(1.0), num_rows=1)
        >>> result = transport.fit(normal_task, [1.0], "triangular", seed=0, num_points=300)
        >>> draws = result.sample((10_000,), seed=0)
        >>> round(float(draws.mean()), 1), round(float(draws.var()), 1)
        (0.5, 0.5)
        >>> result.log_prob(draws[:3]).shape
        torch.Size([3])
    """

    problem: ObservedProblem

    def __init__(
        self,
        transport: ComposedMap,
        problem: ObservedProblem,
        diagnosis: MapDiagnosis,
        *,
        method: str,
        history: list[float],
        num_solves: int,
    ) -> None:
        assert problem.task is not None
        potential = _MapPotential(transport, problem.task.normalizer)
        super().__init__(potential, default_x=problem.x_o[None])
        self.transport = transport
        self.problem = problem
        self.method = method
        self.converged = diagnosis.failure is None
        self.variance_diagnostic = diagnosis.variance_diagnostic
        self.trace_diagnostic = diagnosis.trace_diagnostic
        self.missed_mass = diagnosis.missed_mass
        self.history = history
        self.num_solves = num_solves
        self._theta_dtype = problem.task.dtype

    @property
    def iterations(self) -> int:
        """The number of iterations of the fit."""
        return len(self.history) - 1

    @property
    def figures(self) -> dict[str, Any]:
        """The diagnostics as numbers and strings: `method`, `converged` (0 or 1), `iterations`,
        `num_solves`, the three diagnostics, and the numbers of `layers` and `coefficients`."""
        return _get_common_figures(self) | {
            "variance_diagnostic": self.variance_diagnostic,
            "trace_diagnostic": self.trace_diagnostic,
            "missed_mass": self.missed_mass,
            "layers": len(self.transport.layers),
            "coefficients": len(self.transport.coefficients),
        }

    @property
    def schema(self) -> Schema:
        """The names and roles of the parameters and columns."""
        return self.problem.schema

    @property
    def basis(self) -> Tensor:
        """The orthonormal directions in which the map acts, of shape (D, rank)."""
        return self.transport.basis

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.figures.items())
        return f"MapPosterior({fields})"

    __str__ = __repr__

    def sample(  # type: ignore[override]
        self,
        sample_shape: SampleShape = (),
        x: SetLike | None = None,
        show_progress_bars: bool = True,
        *,
        seed: int | None = None,
    ) -> Tensor:
        """Draw independent samples from the map.

        Args:
            sample_shape: The number of draws, or the leading dimensions of the result.
            x: None, or the fitted set, of shape (N, F).
            show_progress_bars: Has no effect; it belongs to sbi's signature.
            seed: The random seed. None uses torch's global generator.

        Returns:
            The draws, of shape (*sample_shape, D), in the task's dtype.

        Raises:
            ValueError: If `x` is another set, or `sample_shape` is negative or too large.
        """
        return self._sample_theta(parse_sample_shape(sample_shape), x, create_sampling_stream(seed))

    @torch.no_grad()
    def _sample_theta(self, shape: torch.Size, x: SetLike | None, stream: RandomStream) -> Tensor:
        self.problem.check_same_observation(x)
        draws = sample_in_support(self.normalizer, lambda _: self._sample_round(shape, stream))
        return draws.view(*shape, len(self.basis))

    def _sample_round(self, shape: torch.Size, stream: RandomStream) -> Tensor:
        """Draw θ, (1, M, D), without the prior's constraint."""
        dim = len(self.basis)
        draws = sample_base_noise(shape, 1, dim, stream, "cpu")[0].to(self._theta_dtype)
        if draws.numel():
            # The noise is transformed in place, which bounds the memory of the float64 values.
            for chunk in draws.split(max(1, _ELEMENTS_PER_CHUNK // dim)):
                z, _ = self.transport.transform_noise(chunk.double())
                chunk.copy_(self.normalizer.to_theta(z.to(self._theta_dtype)))
        return draws[None]

    def log_prob(
        self, theta: ArrayLike, x: SetLike | None = None, track_gradients: bool = False
    ) -> Tensor:
        """Evaluate the map's normalized log density.

        Args:
            theta: Parameters, of shape (..., D). The columns of a DataFrame are matched by name.
            x: None, or the fitted set, of shape (N, F).
            track_gradients: Whether the result is differentiable in `theta`.

        Returns:
            The log density, of shape (...), or (1,) for one vector. It is -inf outside the prior's
            support.

        Raises:
            ValueError: If `x` is another set, or `theta` has the wrong shape or contains NaN.
        """
        self.problem.check_same_observation(x)
        with torch.set_grad_enabled(track_gradients):
            return self.potential_fn(self.parse_theta(theta)).to(self._theta_dtype)

    def sample_batched(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise `NotImplementedError`, since a map is the posterior of one set."""
        raise NotImplementedError(
            "A map is the posterior of one set. For many sets, use `FMPE_Transformer`."
        )

    def save(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise `NotImplementedError`, since a map has no file format."""
        raise NotImplementedError(
            "A map has no file format. Save its draws with `to_arviz(map).to_netcdf(path)`, or "
            "repeat `fit` with the same seed."
        )

    def parse_observation(self, x: SetLike) -> Tensor:
        """Validate an observation for sbi's `set_default_x`.

        Args:
            x: The fitted set, of shape (N, F), with its rows in any order.

        Returns:
            The fitted set, of shape (1, N, F).

        Raises:
            ValueError: If `x` is another set.
        """
        self.problem.check_same_observation(x)
        return self.problem.x_o[None]

    def collect_draws(self, count: int, x_o: SetLike | None, stream: RandomStream) -> Tensor:
        """Draw samples for `to_arviz`.

        Args:
            count: The number of draws.
            x_o: None, or the fitted set, of shape (N, F).
            stream: The source of random numbers.

        Returns:
            The draws, of shape (count, D).

        Raises:
            ValueError: If `x_o` is another set.
        """
        return self._sample_theta(torch.Size([count]), x_o, stream)

    def create_proposal(self, observed: Sets, stream: RandomStream) -> ComposedMap:
        """Return the importance proposal for `refine`.

        Args:
            observed: Has no effect, since `refine` corrects the map for any set.
            stream: Has no effect.

        Returns:
            The map `transport`.
        """
        return self.transport


def _get_common_figures(result: Particles | MapPosterior) -> dict[str, Any]:
    return {
        "method": result.method,
        "converged": int(result.converged),  # netCDF attributes cannot be booleans.
        "iterations": result.iterations,
        "num_solves": result.num_solves,
    }
