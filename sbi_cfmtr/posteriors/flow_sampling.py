"""Draws of θ from a flow, with the sampling arguments and the timeout of sbi's interface."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..flow.density import Flow
from ..numerics.errors import emit_warning
from ..numerics.random import RandomStream, derive_seed, resolve_seed
from ..priors import sample_in_support
from .base_noise import SampleShape, create_sampling_stream, parse_sample_shape, sample_base_noise

_DEFAULT_BATCH_SIZE = 10_000
#: Draws are converted from z to θ in chunks of this many elements, which bounds the float64 copies.
_CONVERSION_ELEMENT_COUNT = 1 << 17
_MIN_CONVERSION_DRAW_COUNT = 16
#: Arguments of sbi's SDE samplers, which have no effect on an ODE in sbi either.
_SDE_ARGUMENTS = frozenset(
    {"predictor", "corrector", "predictor_params", "corrector_params", "steps", "ts"}
    | {"iid_method", "iid_params", "guidance_method", "guidance_params"}
)

#: Maps the index of a rejection-sampling round to the stream of its noise.
type RoundStreams = Callable[[int], RandomStream]


def create_round_streams(seed: int | None) -> RoundStreams:
    """Create a function that gives each rejection-sampling round an independent stream."""

    def create_stream(round_index: int) -> RandomStream:
        if seed is None or round_index == 0:
            return create_sampling_stream(seed)
        return create_sampling_stream(derive_seed(resolve_seed(seed), round_index))

    return create_stream


class FlowSampler:
    """The sampler for one call, with the keyword arguments of sbi's `VectorFieldPosterior.sample`.

    Args:
        flow: The distribution of z for B sets.
        show_progress_bars: Whether to show a progress bar if there is no timeout.
        max_sampling_batch_size: The number of draws between checks of the timeout.
        max_sampling_time: The timeout in seconds, measured from construction.
        return_partial_on_timeout: Whether a timeout causes a warning instead of an error.
        reject_outside_prior: Has no effect, since no draw lies outside the prior's support.
        **sde_arguments: Have no effect.

    Raises:
        TypeError: If an argument is not one of sbi's.
        ValueError: If a `guidance_method` is given.
    """

    def __init__(
        self,
        flow: Flow,
        *,
        show_progress_bars: bool = False,
        max_sampling_batch_size: int | None = None,
        max_sampling_time: float | None = None,
        return_partial_on_timeout: bool = False,
        reject_outside_prior: bool = True,
        **sde_arguments: object,
    ) -> None:
        if unknown_names := sde_arguments.keys() - _SDE_ARGUMENTS:
            raise TypeError(f"Sampling got unexpected arguments: {sorted(unknown_names)}.")
        if sde_arguments.get("guidance_method") is not None:
            raise ValueError("`guidance_method` needs an SDE sampler, and this flow is an ODE.")
        self._flow = flow
        self._shows_progress = show_progress_bars
        self._batch_size = int(max_sampling_batch_size or _DEFAULT_BATCH_SIZE)
        self._timeout = math.inf if max_sampling_time is None else max_sampling_time
        self._deadline = time.monotonic() + self._timeout
        self._allows_partial_result = return_partial_on_timeout

    @torch.no_grad()
    def sample_theta(self, sample_shape: SampleShape, round_streams: RoundStreams) -> Tensor:
        """Draw θ in the prior's support, (*`sample_shape`, B, D).

        After a permitted timeout, the leading dimensions are replaced by the number of draws.

        Raises:
            RuntimeError: On a timeout, unless `return_partial_on_timeout` is set.
        """
        estimator = self._flow.estimator
        shape = parse_sample_shape(sample_shape)
        set_count = len(self._flow.sets)
        dim = len(estimator.schema.parameters)
        chunk_size = max(_MIN_CONVERSION_DRAW_COUNT, _CONVERSION_ELEMENT_COUNT // dim)

        def sample_round(index: int) -> Tensor:
            noise = sample_base_noise(shape, set_count, dim, round_streams(index), estimator.device)
            draws = self._sample_until_timeout(noise).to(estimator.theta_dtype)
            for chunk in draws.view(-1, dim).split(chunk_size):
                chunk.copy_(estimator.normalizer.to_theta(chunk))
            return draws

        theta = sample_in_support(estimator.normalizer, sample_round)
        result_shape = shape if theta.shape[1] == shape.numel() else theta.shape[1:2]
        return theta.transpose(0, 1).reshape(*result_shape, set_count, dim)

    def _sample_until_timeout(self, noise: Tensor) -> Tensor:
        """Map (B, M, D) `noise` to z. After a timeout, the result has fewer than M draws."""
        if self._timeout == math.inf:
            return self._flow.sample(noise, show_progress=self._shows_progress)
        batches = []
        for batch in noise.split(self._batch_size, 1):
            batches.append(self._flow.sample(batch))
            if time.monotonic() > self._deadline:
                break
        draws = torch.cat(batches, 1)
        if draws.shape[1] < noise.shape[1]:
            message = (
                f"Sampling exceeded max_sampling_time={self._timeout} seconds, after "
                f"{draws.shape[1]:,} of {noise.shape[1]:,} draws."
            )
            if not self._allows_partial_result:
                raise RuntimeError(message)
            emit_warning(message)
        return draws
