"""Seeds and random streams that leave the caller's global generators unchanged."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

_MAX_DRAWN_SEED = 2**31


class RandomStream:
    """A reproducible source of random numbers, which is passed to every function that draws.

    Library code draws with `generator=stream.generator`. Code that accepts no generator, such as
    a user's simulator, `Distribution.sample` or a layer's initialization, runs inside
    `stream.as_global()`. Both consume one sequence, which equals that of the global generators
    after they are seeded with `seed`.

    Args:
        seed: A non-negative integer. With None, the stream is the global generators themselves,
            so that `torch.manual_seed` makes it reproducible.

    Raises:
        ValueError: If `seed` is negative.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = 0 if seed is None else resolve_seed(seed)
        self._is_global = seed is None
        self._generators: dict[torch.device, torch.Generator] = {}
        self._numpy_state: Any = None
        self._python_state: Any = None

    @property
    def generator(self) -> torch.Generator:
        """The generator for CPU tensors. Do not keep it across a call of `as_global`."""
        return self.get_generator("cpu")

    def get_generator(self, device: torch.device | str) -> torch.Generator:
        """Return the generator of a CUDA `device`, or the CPU generator for any other device."""
        device = torch.device(device)
        if device.type != "cuda":
            device = torch.device("cpu")
        elif device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if self._is_global:
            return _get_global_generator(device)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    def sample_seed(self) -> int:
        """Draw a seed for another stream."""
        return int(torch.randint(_MAX_DRAWN_SEED, (), generator=self.generator))

    @contextmanager
    def as_global(self, *, torch_only: bool = False) -> Iterator[None]:
        """Make the global generators of torch, NumPy and `random` use this stream in a block.

        Their previous states are restored afterwards. Blocks may be nested.

        Args:
            torch_only: Skips NumPy and `random`, whose states take 0.2 ms to exchange. Use it
                for torch's own functions, and never for a user's code.
        """
        if self._is_global:
            yield
            return
        generator_pairs = [
            (self.get_generator(device), _get_global_generator(device))
            for device in _list_active_devices()
        ]
        self._swap_states(generator_pairs, torch_only=torch_only)
        self._is_global = True
        try:
            yield
        finally:
            self._is_global = False
            self._swap_states(generator_pairs, torch_only=torch_only)

    def _swap_states(
        self, generator_pairs: list[tuple[torch.Generator, torch.Generator]], *, torch_only: bool
    ) -> None:
        for stream_generator, global_generator in generator_pairs:
            state = global_generator.get_state()
            global_generator.set_state(stream_generator.get_state())
            stream_generator.set_state(state)
        if torch_only:
            return
        numpy_state = np.random.get_state()
        python_state = random.getstate()
        if self._numpy_state is None:
            np.random.seed(self._seed % 2**32)
            random.seed(self._seed)
        else:
            np.random.set_state(self._numpy_state)
            random.setstate(self._python_state)
        self._numpy_state = numpy_state
        self._python_state = python_state


def seed_globals(seed: int | None) -> AbstractContextManager[None]:
    """Seed the global generators for one block of code that accepts no generator.

    Their previous states are restored afterwards. A `seed` of None leaves them unchanged.
    """
    return RandomStream(seed).as_global()


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or a seed drawn from torch's global generator if it is None.

    Raises:
        ValueError: If `seed` is negative.
    """
    if seed is None:
        return RandomStream(None).sample_seed()
    if seed < 0:
        raise ValueError(f"seed must not be negative; got {seed}.")
    return int(seed)


def derive_seed(*keys: int) -> int:
    """Return a seed that is statistically independent of the seed of any other `keys`."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])


def _list_active_devices() -> list[torch.device]:
    cuda_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(cuda_count))]


def _get_global_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]
