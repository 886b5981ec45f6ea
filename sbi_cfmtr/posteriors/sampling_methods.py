"""The methods of `SetPosterior` that draw."""

from typing import Any

from torch import Tensor

from ..flow.solvers import Solver
from ..numerics.aliases import SetLike
from ..numerics.random import RandomStream
from ..numerics.threads import use_worker_threads
from .base_noise import SampleShape
from .flow_sampling import FlowSampler, create_round_streams
from .network_posterior import NetworkPosterior


class SamplingMethods(NetworkPosterior):
    """The draws of a network, in sbi's interface."""

    @use_worker_threads()
    def sample(  # type: ignore[override]
        self,
        sample_shape: SampleShape = (),
        x: SetLike | None = None,
        show_progress_bars: bool = True,
        *,
        seed: int | None = None,
        solver: Solver | None = None,
        extrapolate: bool = False,
        **sbi_arguments: Any,
    ) -> Tensor:
        """Draw from the posterior of one set.

        Args:
            sample_shape: The number of draws, or the leading dimensions of the result.
            x: The observed set, (N, F). None selects the default x.
            show_progress_bars: Whether to show a progress bar after two seconds.
            seed: Makes the draws reproducible. None uses torch's global generator.
            solver: Overrides the posterior's solver for this call.
            extrapolate: Accepts row counts and designs outside the training range in this call.
            **sbi_arguments: The other arguments of sbi's `VectorFieldPosterior.sample`. The timeout
                `max_sampling_time`, in seconds, is checked after every `max_sampling_batch_size`
                draws. With `return_partial_on_timeout`, a timeout causes a warning and fewer draws.
                The rest have no effect on an ODE.

        Returns:
            Draws in the prior's support, (*sample_shape, D), of dtype `theta_dtype`.

        Raises:
            ValueError: If `x` is malformed or outside the training range, if `solver` or
                `sample_shape` is out of range, or if a `guidance_method` is given.
            RuntimeError: On a timeout, unless `return_partial_on_timeout` is set.

        Examples:
            >>> draws = posterior.sample((10, 20), x=x_o, seed=0)
            >>> draws.shape == (10, 20, len(posterior.parameter_names))
            True
        """
        flow = self._create_single_flow(x, solver, extrapolate=extrapolate)
        sampler = FlowSampler(flow, show_progress_bars=show_progress_bars, **sbi_arguments)
        return sampler.sample_theta(sample_shape, create_round_streams(seed))[..., 0, :]

    @use_worker_threads()
    def sample_batched(  # type: ignore[override]
        self,
        sample_shape: SampleShape,
        x: SetLike | None,
        show_progress_bars: bool = True,
        *,
        seed: int | None = None,
        solver: Solver | None = None,
        extrapolate: bool = False,
        **sbi_arguments: Any,
    ) -> Tensor:
        """Draw from the posterior of each of B sets.

        Args:
            sample_shape: The number of draws for each set, or the leading dimensions of the result.
            x: NaN-padded sets, (B, N, F); a list of (N, F) sets; or the result of `pack_sets`.
            show_progress_bars: Whether to show a progress bar after two seconds.
            seed: Makes the draws reproducible. None uses torch's global generator.
            solver: Overrides the posterior's solver for this call.
            extrapolate: Accepts row counts and designs outside the training range in this call.
            **sbi_arguments: As in `sample`.

        Returns:
            The draws, (*sample_shape, B, D).

        Raises:
            ValueError: As in `sample`.
            RuntimeError: As in `sample`.

        Examples:
            >>> _, x = task.get_data(5, seed=0)
            >>> posterior.sample_batched((100,), x=x, seed=0).shape[:2]
            torch.Size([100, 5])
        """
        flow = self._create_batched_flow(x, solver, extrapolate=extrapolate)
        sampler = FlowSampler(flow, show_progress_bars=show_progress_bars, **sbi_arguments)
        return sampler.sample_theta(sample_shape, create_round_streams(seed))

    def sample_via_ode(self, sample_shape: SampleShape = (), **ode_kwargs: object) -> Tensor:
        """Draw from the posterior of the default x, under sbi's name for ODE sampling.

        Args:
            sample_shape: The number of draws, or the leading dimensions of the result.
            **ode_kwargs: Have no effect.

        Returns:
            The draws, (*sample_shape, D).
        """
        return self.sample(sample_shape, show_progress_bars=False)

    def collect_draws(self, count: int, x_o: SetLike | None, stream: RandomStream) -> Tensor:
        """Draw as `sample` does, from a random stream.

        Args:
            count: The number of draws.
            x_o: The observed set, (N, F). None selects the default x.
            stream: The source of the noise.

        Returns:
            The draws, (count, D).
        """
        sampler = FlowSampler(self._create_single_flow(x_o))
        return sampler.sample_theta(count, lambda round_index: stream)[:, 0]
