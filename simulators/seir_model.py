"""The SEIR equations, solved for a batch of parameters."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_STEP_COUNT = 20_000
#: Enough for the default times and the default `batch_size` in one chunk.
_STATES_PER_CHUNK = 1 << 20

#: The components (log S, I, R) or their derivatives, (B,) each.
type _State = list[Tensor]


@dataclass(frozen=True)
class SEIRModel:
    """The system S' = -βSI, E' = βSI - αE, I' = αE - γI, R' = γI, with γ = γʳ + γᵈ.

    β and γᵈ move from their first to their second value along
    (1 + tanh(steepness (t - switch_time))) / 2.

    Attributes:
        susceptible: S at time 0.
        exposed: E at time 0.
        switch_time: The midpoint of the transition.
        steepness: The rate of the transition.
    """

    susceptible: float
    exposed: float
    switch_time: float
    steepness: float

    @property
    def population(self) -> float:
        """The sum of the four compartments, which is constant."""
        return self.susceptible + self.exposed

    @property
    def step_size(self) -> float:
        """A fifth of the fastest time scale, for rates of at most 1."""
        return 0.2 / max(math.sqrt(self.population), self.steepness, 10)

    def __call__(self, theta: Tensor, times: Tensor) -> Tensor:
        """Compute (S, E, I, R), differentiably: θ, (B, 6), and `times`, (B, N) -> (B, N, 4).

        Raises:
            ValueError: If a time is negative, or needs more than `MAX_STEP_COUNT` steps.
        """
        times = times.to(theta)
        min_time, max_time = map(float, times.detach().aminmax())
        time_limit = MAX_STEP_COUNT * self.step_size
        if not (min_time >= 0 and max_time < time_limit):
            raise ValueError(
                f"SEIR times must lie in [0, {time_limit:g}); got {min_time:g} to {max_time:g}."
            )
        step_count = int(max_time / self.step_size) + 1
        chunk_size = _STATES_PER_CHUNK // step_count
        chunks = zip(theta.split(chunk_size), times.split(chunk_size), strict=True)
        states = [
            self._interpolate_states(*self._integrate_states(theta_chunk, step_count), time_chunk)
            for theta_chunk, time_chunk in chunks
        ]
        log_s, i, r = torch.cat(states, -1).mT
        s = log_s.exp()
        return torch.stack([s, self.population - s - i - r, i, r], -1)

    def _integrate_states(self, theta: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        """Apply the classical Runge-Kutta method to (log S, I, R), which unlike S is not stiff.

        Returns:
            The states and their time derivatives, each (3, step_count + 1, B).
        """
        h = self.step_size
        beta_1, alpha, gamma_r, gamma_d1, beta_2, gamma_d2 = theta.T.contiguous()
        half_step_times = torch.arange(2 * step_count + 1).to(theta)[:, None] * (h / 2)
        transition = torch.sigmoid(2 * self.steepness * (half_step_times - self.switch_time))
        negative_beta = torch.lerp(-beta_1, -beta_2, transition).unbind()
        gamma = torch.lerp(gamma_d1, gamma_d2, transition).add_(gamma_r).unbind()
        max_onset = alpha * self.population

        # Stacking the three components in every stage would take a third of the time.
        def compute_derivative(half_step: int, state: _State) -> _State:
            log_s, i, r = state
            removal = gamma[half_step] * i
            onset = torch.addcmul(max_onset, alpha, (log_s.exp() + i).add_(r), value=-1)
            return [negative_beta[half_step] * i, onset.sub_(removal), removal]

        def add_step(state: _State, slopes: _State, size: float) -> _State:
            return [y.add(slope, alpha=size) for y, slope in zip(state, slopes, strict=True)]

        state = [theta.new_full((len(theta),), y) for y in (math.log(self.susceptible), 0, 0)]
        k1 = compute_derivative(0, state)
        history = state + k1
        for half_step in range(0, 2 * step_count, 2):
            k2 = compute_derivative(half_step + 1, add_step(state, k1, h / 2))
            k3 = compute_derivative(half_step + 1, add_step(state, k2, h / 2))
            k4 = compute_derivative(half_step + 2, add_step(state, k3, h))
            stages = zip(k1, k2, k3, k4, strict=True)
            slopes = [d.add_(a).add_(b.add_(c), alpha=2) for a, b, c, d in stages]
            state = add_step(state, slopes, h / 6)
            k1 = compute_derivative(half_step + 2, state)
            history += state + k1
        states, derivatives = torch.stack(history).view(-1, 2, 3, len(theta)).permute(1, 2, 0, 3)
        return states, derivatives

    def _interpolate_states(self, states: Tensor, derivatives: Tensor, times: Tensor) -> Tensor:
        """Evaluate the cubic Hermite interpolant of the steps at (B, N) `times`: (3, N, B)."""
        h = self.step_size
        position = times.T / h
        step_index = position.detach().long().clamp(max=states.shape[1] - 2)
        u = position - step_index
        step_index = step_index.expand(3, -1, -1)
        y0 = states.gather(1, step_index)
        y1 = states.gather(1, step_index + 1)
        d0 = h * derivatives.gather(1, step_index)
        d1 = h * derivatives.gather(1, step_index + 1)
        cubic_correction = (1 - 2 * u) * (y1 - y0) + (u - 1) * d0 + u * d1
        return torch.lerp(y0, y1, u) + u * (u - 1) * cubic_correction
