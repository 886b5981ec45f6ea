"""The methods of `SetPosterior` that evaluate or maximize its density."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..flow.density import Flow
from ..flow.solvers import Solver
from ..numerics.aliases import ArrayLike, SetLike
from ..numerics.threads import use_worker_threads
from .density import compute_flow_log_prob
from .leakage import SupportMassCache
from .map_estimate import find_map_estimate
from .network_posterior import NetworkPosterior


class DensityMethods(NetworkPosterior):
    """The normalized density of a network, in sbi's interface."""

    _support_mass_cache: SupportMassCache

    @use_worker_threads()
    def log_prob(
        self,
        theta: ArrayLike,
        x: SetLike | None = None,
        track_gradients: bool = False,
        ode_kwargs: dict[str, Any] | None = None,
        norm_posterior: bool = True,
        leakage_correction_params: dict[str, Any] | None = None,
        *,
        solver: Solver | None = None,
        extrapolate: bool = False,
    ) -> Tensor:
        """Compute the normalized log density for one set.

        Args:
            theta: Parameters, (..., D). The columns of a DataFrame are matched by name.
            x: The observed set, (N, F). None selects the default x.
            track_gradients: Whether the result is differentiable with respect to `theta`.
            ode_kwargs: Has no effect; use `solver`.
            norm_posterior: Whether to divide the density by `leakage_correction`, which is 1 unless
                the prior's density is zero in a region within its bounds.
            leakage_correction_params: Only its key "force_update" has an effect, as in
                `leakage_correction`.
            solver: Overrides the posterior's solver for this call.
            extrapolate: Accepts row counts and designs outside the training range in this call.

        Returns:
            The log density, (...), or (1,) for one vector. It is -inf outside the prior's support.

        Raises:
            ValueError: If `theta` contains NaN or has another last dimension, or if `x` is
                malformed or outside the training range.

        Examples:
            >>> theta = posterior.sample((4, 3), x=x_o, seed=0)
            >>> posterior.log_prob(theta, x=x_o).shape
            torch.Size([4, 3])
        """
        with torch.set_grad_enabled(track_gradients):
            theta = self.parse_theta(theta)
            flow = self._create_single_flow(x, solver, extrapolate=extrapolate)
            points = theta.reshape(1, -1, theta.shape[-1])
            log_prob = compute_flow_log_prob(flow, points).view(theta.shape[:-1])
            if norm_posterior:
                return log_prob - self._get_log_support_mass(flow, leakage_correction_params)
            return log_prob

    @use_worker_threads()
    def log_prob_batched(
        self,
        theta: ArrayLike,
        x: SetLike | None = None,
        norm_posterior: bool = True,
        track_gradients: bool = False,
        leakage_correction_params: dict[str, Any] | None = None,
        ode_kwargs: dict[str, Any] | None = None,
        *,
        solver: Solver | None = None,
        extrapolate: bool = False,
    ) -> Tensor:
        """Compute the normalized log density for each of B sets.

        Args:
            theta: Parameters for each set, (M, B, D) or (B, D); or for all sets, (M, 1, D).
            x: The B sets, in any form of `sample_batched`. None selects the default x.
            norm_posterior: As in `log_prob`.
            track_gradients: Whether the result is differentiable with respect to `theta`.
            leakage_correction_params: As in `log_prob`.
            ode_kwargs: Has no effect; use `solver`.
            solver: Overrides the posterior's solver for this call.
            extrapolate: Accepts row counts and designs outside the training range in this call.

        Returns:
            The log density, (M, B), or (1, B) for `theta` of shape (B, D).

        Raises:
            ValueError: If `theta` has another shape, or as in `log_prob`.

        Examples:
            >>> theta, x = task.get_data(5, seed=0)
            >>> posterior.log_prob_batched(theta, x=x).shape
            torch.Size([1, 5])
        """
        flow = self._create_batched_flow(x, solver, extrapolate=extrapolate)
        set_count = len(flow.sets)
        with torch.set_grad_enabled(track_gradients):
            theta = self.parse_theta(theta)
            if theta.ndim > 3 or theta.shape[-2] not in (1, set_count):
                raise ValueError(
                    f"theta has shape {tuple(theta.shape)}, but must be "
                    f"(draws, {set_count}, {theta.shape[-1]}) for {set_count} sets."
                )
            points = theta.reshape(-1, *theta.shape[-2:]).expand(-1, set_count, -1)
            log_prob = compute_flow_log_prob(flow, points.transpose(0, 1)).T
            if norm_posterior:
                return log_prob - self._get_log_support_mass(flow, leakage_correction_params)
            return log_prob

    def leakage_correction(
        self,
        x: SetLike | None = None,
        num_rejection_samples: int = 10_000,
        force_update: bool = False,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        """Return the flow's probability mass inside the prior's support, for one set.

        It is 1, unless the prior's density is zero in a region within its bounds. It is then
        estimated from 10,000 draws with a fixed seed, and the most recent estimate is cached.

        Args:
            x: The observed set, (N, F). None selects the default x.
            num_rejection_samples: Has no effect.
            force_update: Whether to repeat the estimate, as is needed after changing the weights.
            *args: sbi's other arguments, which have no effect.
            **kwargs: sbi's other keyword arguments, which have no effect.

        Returns:
            The mass, (1,).

        Raises:
            ValueError: If `x` is malformed or outside the training range.
        """
        flow = self._create_single_flow(x)
        return self._support_mass_cache.get_mass(flow, force_update=force_update)

    @use_worker_threads()
    def map(
        self,
        x: SetLike | None = None,
        num_iter: int = 60,
        num_to_optimize: int = 8,
        learning_rate: float = 0.5,
        init_method: str | Tensor = "posterior",
        num_init_samples: int = 500,
        save_best_every: int = 1,
        show_progress_bars: bool = False,
        force_update: bool = False,
    ) -> Tensor:
        """Find the maximum a posteriori estimate for one set, by a quasi-Newton search.

        The search is limited to the central 96% of each marginal. At a bound of the prior, the
        change of variables can give a negligible mass a higher density than the mode has.

        Args:
            x: The observed set, (N, F). None selects the default x.
            num_iter: The largest number of steps. The search stops once it has converged.
            num_to_optimize: The number of starting points, of highest density, that are optimized.
            learning_rate: The largest size of the first step, in posterior standard deviations.
            init_method: Starting points, (M, D), or "posterior" to draw them with a fixed seed.
            num_init_samples: The number of starting points that "posterior" draws.
            save_best_every: Has no effect.
            show_progress_bars: Has no effect.
            force_update: Has no effect, since the result is not cached.

        Returns:
            The θ of highest density, (1, D).

        Raises:
            ValueError: If `init_method` is another string, or if `x` is malformed or outside the
                training range.

        Examples:
            >>> posterior.map(x=x_o, num_iter=5).shape == (1, len(posterior.parameter_names))
            True
        """
        return find_map_estimate(
            self._create_single_flow(x),
            init_method,
            candidate_count=num_init_samples,
            start_count=num_to_optimize,
            step_count=num_iter,
            learning_rate=learning_rate,
        )

    def _get_log_support_mass(self, flow: Flow, settings: Mapping[str, Any] | None) -> Tensor:
        force_update = bool(settings and settings.get("force_update"))
        return self._support_mass_cache.get_mass(flow, force_update=force_update).log()
