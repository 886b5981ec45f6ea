"""The public function `solve_ode`, and the validation of its arguments."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from ..numerics.aliases import ArrayLike
from ..numerics.precision import disable_autocast
from ..numerics.threads import use_worker_threads
from ..numerics.validation import parse_count
from .integration import Integrator
from .methods import Equations
from .outputs import compute_differentiable_states, compute_states
from .schedule import Schedule
from .step_control import StepControl
from .tracing import TimeDependence
from .vector_field import RightHandSide, VectorField

_MIN_RTOL = 1e-13
_MAX_RTOL = 0.1
#: Times within this multiple of their dtype's epsilon are considered equal.
_TIME_ROUNDING_FACTOR = 2


@disable_autocast()
@use_worker_threads()
def solve_ode(
    rhs: RightHandSide,
    initial_state: ArrayLike,
    times: ArrayLike,
    theta: ArrayLike,
    t0: ArrayLike = 0.0,
    *,
    dose_times: ArrayLike | None = None,
    dose_amounts: ArrayLike | None = None,
    switch_times: ArrayLike | None = None,
    rtol: float = 1e-7,
    atol: ArrayLike | None = None,
    max_step_size: float = math.inf,
    max_steps: int = 10_000,
) -> Tensor:
    """Solve dy/dt = rhs(t, y, θ) for a batch of B parameter vectors.

    Each sample has its own adaptive steps, by Dormand and Prince's explicit method of order 8, or
    by the implicit Radau method while it is stiff. A state depends neither on the other samples nor
    on the other times. Autograd gives its first derivatives with respect to every tensor argument,
    and to the tensors that `rhs` refers to. Each argument may omit the batch axis.

    Args:
        rhs: Maps t, (B,), y, (B, K), and θ, (B, D), to dy/dt, as a (B, K) tensor or a list of K
            components. It must be a pure function. It receives float64 if it accepts that, any
            selection of the samples, and times beyond the last of `times`, up to the next event.
        initial_state: The state at `t0`, (B, K).
        times: The times at which to return the state, (B, N), in any order and with ties. A time
            that is not finite gives NaN.
        theta: The parameters, (B, D).
        t0: The initial time, (B,).
        dose_times: The times at which `dose_amounts` are added to the state, (B, J). The state at
            such a time includes the dose. Infinity marks an unused entry.
        dose_amounts: What each dose adds to each component, (B, J, K), or (K,) for equal doses.
        switch_times: The times at which `rhs` jumps or has a kink, (B, S). No step crosses them.
        rtol: The error that one step may add to a component, relative to that component.
        atol: The error that is tolerated in addition: a number, or one for each component. By
            default it is negligible, so that components of any scale are accurate.
        max_step_size: The length of the longest step.
        max_steps: The largest number of steps for one sample between two doses or switches.

    Returns:
        The states, (B, N, K), in the widest dtype of `initial_state`, `times` and `theta`. A sample
        is NaN from the time at which it diverges, has an undefined slope, or reaches `max_steps`.

    Raises:
        ValueError: If a shape or a setting is invalid, if a time or a dose precedes `t0`, or if
            `rhs` returns a wrong shape or mixes the samples.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import solve_ode
        >>> rates = torch.tensor([[1.0], [2.0]])
        >>> states = solve_ode(lambda t, y, theta: -theta * y, [1.0], [1.0, 0.0], rates)
        >>> states[..., 0].round(decimals=3)
        tensor([[0.3680, 1.0000],
                [0.1350, 1.0000]])
    """
    if (dose_times is None) != (dose_amounts is None):
        raise ValueError("Pass `dose_times` together with `dose_amounts`.")
    dtypes = _get_float_dtypes(theta, initial_state, times) or [torch.get_default_dtype()]
    dtype = reduce(torch.promote_types, dtypes)
    devices = (item.device for item in (theta, initial_state, times) if isinstance(item, Tensor))
    device = next(devices, torch.device("cpu"))
    epsilon = _compute_time_resolution(t0, dose_times, switch_times)
    output_epsilon = max(epsilon, _compute_time_resolution(times))
    theta, state, times, t0, dose_times, dose_amounts, switch_times = _parse_batch(
        theta=(theta, "D"),
        initial_state=(initial_state, "K"),
        times=(times, "N"),
        t0=(t0, ""),
        dose_times=(() if dose_times is None else dose_times, "J"),
        dose_amounts=(() if dose_amounts is None else dose_amounts, "JK"),
        switch_times=(() if switch_times is None else switch_times, "S"),
    )
    control = _parse_control(rtol, atol, max_step_size, max_steps, state)
    if not (times.numel() and state.numel()):
        return state.new_empty(*times.shape, state.shape[1], dtype=dtype, device=device)

    event_times = torch.cat([dose_times, switch_times], 1)
    amounts = _parse_amounts(dose_amounts, dose_times.shape[1], state.shape[1])
    amounts = torch.cat([amounts, amounts.new_zeros(*switch_times.shape, state.shape[1])], 1)
    schedule = Schedule(t0, event_times, amounts, epsilon)
    is_defined = t0.isfinite() & ~event_times.isnan().any(1)
    times = times.where(times.isfinite() & is_defined[:, None], torch.nan)
    times = schedule.snap_times(times, output_epsilon)
    _check_not_before(t0, times, "times")
    _check_not_before(t0 - epsilon * t0.abs(), dose_times, "dose_times")

    state = state.T.contiguous() + schedule.initial_dose
    first_times = torch.from_numpy(schedule.lower[np.arange(len(t0)), schedule.first_segments])
    last_times = times.detach().nan_to_num(-torch.inf, neginf=-torch.inf).amax(1)
    with np.errstate(all="ignore"):  # A trial step may overflow.
        field = VectorField(rhs, theta, first_times, state, last_times, dtype, device)
        if field.time_dependence is TimeDependence.NONE or (
            field.time_dependence is TimeDependence.PIECEWISE_CONSTANT and switch_times.numel()
        ):
            control = replace(control, may_have_pulses=False)
        states = _integrate(Equations(field, schedule), t0, state, times, last_times, control)
    return states.T.unflatten(0, times.shape).to(device, dtype).contiguous()


def _integrate(
    equations: Equations,
    t0: Tensor,
    state: Tensor,
    times: Tensor,
    last_times: Tensor,
    control: StepControl,
) -> Tensor:
    """Return the (K, B · N) states, with gradients if any input requires them."""
    schedule = equations.schedule
    inputs = (state, times, equations.field.initial_slope, schedule.starts, schedule.amounts)
    needs_gradient = torch.is_grad_enabled() and any(item.requires_grad for item in inputs)
    t, y, last = (item.numpy(force=True) for item in (t0, state, last_times))
    with torch.no_grad():
        integrator = Integrator(equations, t, y, last, control, needs_gradient=needs_gradient)
        rounds = integrator.iterate_rounds()
        if not needs_gradient:
            return compute_states(equations, rounds, times)
        completed_rounds = list(rounds)
    return compute_differentiable_states(equations, completed_rounds, times, state)


def _get_float_dtypes(*arguments: object) -> list[torch.dtype]:
    """Return the floating-point dtypes of the tensors and arrays among `arguments`."""
    dtypes = [
        item.dtype if isinstance(item, Tensor) else torch.from_numpy(np.empty(0, item.dtype)).dtype
        for item in arguments
        if isinstance(item, Tensor | np.ndarray)
    ]
    return [dtype for dtype in dtypes if dtype.is_floating_point]


def _compute_time_resolution(*arguments: object) -> float:
    """Return the relative distance by which rounding of `arguments` may separate equal times."""
    dtypes = [torch.float64, *_get_float_dtypes(*arguments)]
    return _TIME_ROUNDING_FACTOR * max(torch.finfo(dtype).eps for dtype in dtypes)


def _parse_batch(**arguments: tuple[ArrayLike, str]) -> list[Tensor]:
    """Convert each value, given with the names of its other axes, to float64 with a batch axis."""
    tensors = {}
    for name, (value, axes) in arguments.items():
        expected = f"`{name}` must be numbers of shape ({', '.join('B' + axes)}), or without B"
        try:
            tensor = _convert_to_tensor(value).to("cpu", torch.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{expected}. Join tensors with `torch.stack`. {error}") from error
        if tensor.ndim > len(axes) + 1:
            raise ValueError(f"{expected}; got shape {tuple(tensor.shape)}.")
        tensors[name] = tensor[(None,) * (len(axes) + 1 - tensor.ndim)]
    sizes = {name: len(tensor) for name, tensor in tensors.items() if len(tensor) != 1}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"The arguments of solve_ode have different batch sizes: {sizes}.")
    batch_size = next(iter(sizes.values()), 1)
    return [tensor.expand(batch_size, *tensor.shape[1:]) for tensor in tensors.values()]


def _convert_to_tensor(value: ArrayLike) -> Tensor:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        # Such a list could hold samples or components, and NumPy would drop its gradients.
        raise TypeError("Got a list of tensors.")
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, dtype=float))


def _parse_amounts(amounts: Tensor, dose_count: int, component_count: int) -> Tensor:
    """Return `dose_amounts` as (B, J, K)."""
    if not dose_count:
        return amounts.new_zeros(len(amounts), 0, component_count)
    if amounts.shape[1] not in (1, dose_count) or amounts.shape[2] != component_count:
        raise ValueError(
            f"`dose_amounts` must have shape (B, {dose_count}, {component_count}): samples, doses, "
            f"components. Its last two axes are {tuple(amounts.shape[1:])}."
        )
    return amounts.expand(-1, dose_count, -1)


def _parse_control(
    rtol: float, atol: ArrayLike | None, max_step_size: float, max_steps: int, state: Tensor
) -> StepControl:
    if not _MIN_RTOL <= rtol <= _MAX_RTOL:
        raise ValueError(f"rtol must be from {_MIN_RTOL} to {_MAX_RTOL}; got {rtol!r}.")
    if not max_step_size > 0:
        raise ValueError(f"max_step_size must be positive; got {max_step_size!r}.")
    tolerances = None
    if atol is not None:
        tolerances = _convert_to_tensor(atol).double().numpy(force=True).reshape(-1, 1)
        is_valid = (tolerances >= 0) & np.isfinite(tolerances)
        if len(tolerances) not in (1, state.shape[1]) or not is_valid.all():
            raise ValueError(
                f"atol must be one non-negative number or {state.shape[1]}; got {atol!r}."
            )
    step_count = parse_count(max_steps, "max_steps", 1, 10**9)
    return StepControl(float(rtol), tolerances, float(max_step_size), step_count)


def _check_not_before(t0: Tensor, times: Tensor, name: str) -> None:
    is_early = times < t0[:, None]
    if is_early.any():
        sample, index = is_early.nonzero()[0].tolist()
        raise ValueError(
            f"`{name}` has the value {times[sample, index].item():g}, which precedes "
            f"t0={t0[sample].item():g}. solve_ode integrates only forward in time."
        )
