"""`solve_ode` against closed forms and SciPy: accuracy, events, failures and gradients."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.integrate import solve_ivp
from torch.distributions import LogNormal

from sbi_cfmtr import GaussianNoise, Task, sample_posterior, solve_ode
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.problem.derivatives import check_gradient

TIMES = np.array([0.5, 1.0, 3.0, 10.0])
ONE = np.ones((1, 1))
RATES = torch.tensor([[0.5], [1.0], [2.0]], dtype=torch.float64)


def to_double(values):
    return torch.tensor(values, dtype=torch.float64)


def sample_rates(count):
    noise = np.random.default_rng(0).normal(size=(count, 4))
    return torch.from_numpy(np.exp([-0.125, -3, -0.125, -3] + 0.5 * noise))


def compute_predation(t, y, theta):
    prey, predator = y.T
    alpha, beta, gamma, delta = theta.T
    return [(alpha - beta * predator) * prey, (delta * prey - gamma) * predator]


def compute_decay(t, y, theta):
    return -theta[:, :1] * y


def compute_epidemic(t, y, theta):
    susceptible, exposed, infectious, _ = y.T
    infections = theta[:, 0] * susceptible * infectious / 5e6
    return [-infections, infections - exposed / 9, exposed / 9 - infectious / 7, infectious / 7]


def compute_robertson(t, y, theta):
    first, second, third = y.T
    slow = theta[:, 0] * first - 1e4 * second * third
    return [-slow, slow - 3e7 * second**2, 3e7 * second**2]


def compute_van_der_pol(t, y, theta):
    position, velocity = y.T
    return [velocity, theta[:, 0] * (1 - position**2) * velocity - position]


def solve_with_scipy(rhs, initial_state, times, theta):
    def compute_slope(t, y):
        return np.concatenate(rhs(t, y[None], np.array([theta])))

    span = (0, times[-1])
    return solve_ivp(compute_slope, span, initial_state, "LSODA", times, rtol=1e-10, atol=1e-18).y.T


@pytest.mark.parametrize(
    ("rhs", "initial_state", "times", "theta"),
    [
        (compute_predation, [30, 1], np.arange(21.0), [0.9, 0.05, 0.9, 0.05]),
        (compute_epidemic, [5e6, 0, 1, 0], [1, 50, 200, 600], [0.3]),
        (compute_robertson, [1, 0, 0], [1e-3, 1, 1e2, 1e5], [0.04]),
        (compute_van_der_pol, [2, 0], [1, 500, 1000], [1000.0]),
    ],
)
def test_solution_matches_scipy(rhs, initial_state, times, theta):
    actual = solve_ode(rhs, initial_state, times, np.array([theta]))[0]
    np.testing.assert_allclose(actual, solve_with_scipy(rhs, initial_state, times, theta), 2e-6)


@pytest.mark.parametrize("rtol", [1e-4, 1e-7, 1e-11])
def test_error_follows_rtol(rtol):
    def compute_growth(t, y, theta):
        return y * t.cos()[:, None]

    actual = solve_ode(compute_growth, [1.0], TIMES, ONE, rtol=rtol)[0, :, 0]
    np.testing.assert_allclose(actual, np.exp(np.sin(TIMES)), 5 * rtol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("time_unit", [1e-9, 1.0, 1e9])
def test_default_tolerance_resolves_any_scale(dtype, time_unit):
    theta = torch.tensor([[1e-3, 2.0]], dtype=dtype) / time_unit
    times = torch.tensor(TIMES * time_unit, dtype=dtype)
    actual = solve_ode(lambda t, y, theta: -theta * y, [5e6, 1e-9], times, theta)[0]
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, [5e6, 1e-9] * np.exp(-TIMES[:, None] * [1e-3, 2]), 1e-5)


def test_chain_from_empty_compartments_matches_poisson():
    def compute_transit(t, y, theta):
        return torch.cat([0 * y[:, :1], y[:, :-1]], 1) - y

    actual = solve_ode(compute_transit, np.eye(12)[0], TIMES, ONE)[0]
    np.testing.assert_allclose(actual, stats.poisson.pmf(np.arange(12), TIMES[:, None]), 1e-6)


@pytest.mark.parametrize(
    ("rhs", "initial_state", "expected"),
    [
        (lambda t, y, theta: [y[:, 1], 9.81 - 7 * y[:, 0] - y[:, 1]], [0, 0], [9.81 / 7, 0]),
        (lambda t, y, theta: 1 - y.exp(), [1], [0]),
        (lambda t, y, theta: -1.0 * (y > 0), [2], [0]),
        (lambda t, y, theta: [1.0 * (t > 2)], [0], [198]),
        (lambda t, y, theta: [(t - 199).relu()], [0], [0.5]),
        (lambda t, y, theta: [1 + 0 * (200 - t).sqrt()], [0], [200]),
    ],
    ids=["equilibrium", "cancellation", "depletion", "jump", "kink", "undefined_later"],
)
def test_zero_components_do_not_fail(rhs, initial_state, expected):
    actual = solve_ode(rhs, initial_state, [200.0], ONE)[0, 0]
    np.testing.assert_allclose(actual, expected, 1e-6, 1e-10)


def test_state_depends_neither_on_batch_nor_on_other_times():
    theta = sample_rates(50)
    times = 20 * torch.rand(50, 6, generator=RandomStream(0).generator).double()
    times[:, 0] = 0
    times[:, 1] = times[:, 4]
    states = solve_ode(compute_predation, [30, 1], times, theta)
    assert states[:, 0].tolist() == [[30, 1]] * 50
    for sample, row in [(0, 1), (7, 2), (49, 5)]:
        alone = solve_ode(compute_predation, [30, 1], times[sample, [row]], theta[sample])
        torch.testing.assert_close(alone[0, 0], states[sample, row], rtol=1e-12, atol=0)


def test_doses_of_each_sample_match_superposition():
    theta = to_double([[0.5], [1.0], [2.0]])
    dose_times = to_double([[3, 0, 3], [0.7, math.inf, 20], [1, 2, math.nan]])
    amounts = to_double([[1.0], [2.0], [4.0]])
    actual = solve_ode(
        compute_decay, [0.0], TIMES, theta, dose_times=dose_times, dose_amounts=amounts
    )
    ages = torch.from_numpy(TIMES)[:, None] - dose_times[:, None]
    terms = (amounts[:, 0] * (-theta[..., None] * ages).exp()).where(ages >= 0, 0.0)
    np.testing.assert_allclose(actual[:2, :, 0], terms.sum(2)[:2], 1e-6)
    assert actual[2].isnan().all()


def test_rounded_dose_time_includes_the_dose():
    times = torch.tensor([0.7, 0.1])  # In float32, they are 0.69999999 and 0.10000000149.
    doses = {"dose_times": [0.7], "dose_amounts": [1.0]}
    actual = solve_ode(
        compute_decay, [0.0], times, torch.ones(1), t0=times[1].item() + 1e-9, **doses
    )
    assert actual.flatten().tolist() == [1, 0]


def test_float32_theta_does_not_round_dates():
    def compute_ramp(t, y, theta):
        return [t - 2460000]

    doses = {"dose_times": [2460001.1], "dose_amounts": [10.0]}
    actual = solve_ode(compute_ramp, [1], [2460001, 2460002], torch.ones(1), 2460000, **doses)
    torch.testing.assert_close(actual.flatten(), torch.tensor([1.5, 13]))


@pytest.mark.parametrize("is_after", [torch.gt, torch.ge])
def test_short_pulse_is_not_stepped_over(is_after):
    def compute_pulse(t, y, theta):
        return [1e6 * (is_after(t, theta[:, 0]) & ~is_after(t, theta[:, 1]))]

    theta = to_double([[0.0], [2.0], [700.0]]) + to_double([0, 1e-6])
    actual = solve_ode(compute_pulse, [0.0], [1.0, 1000.0], theta, switch_times=theta, max_steps=30)
    np.testing.assert_allclose(actual[..., 0], [[1, 1], [0, 1], [0, 1]], 1e-6)


@pytest.mark.parametrize("baseline", [1, 1000])
def test_wide_pulse_after_flat_solution_is_not_stepped_over(baseline):
    def compute_pulse(t, y, theta):
        return [torch.exp(-((t - theta[:, 0]) ** 2) / 2)]

    actual = solve_ode(compute_pulse, [baseline], [50], np.linspace(10, 35, 500)[:, None])
    np.testing.assert_allclose(actual, baseline + math.sqrt(2 * math.pi), 1e-6)


def test_error_estimate_does_not_vanish_by_chance():
    def compute_saturated_decay(t, y, theta):
        return -theta * y.clamp(max=0.1)

    rates = np.linspace(0.95, 0.96, 500)[:, None]
    actual = solve_ode(compute_saturated_decay, [1], [12], rates)[..., 0]
    np.testing.assert_allclose(actual, 0.1 * np.exp(9 - 12 * rates), 1e-3)


def test_max_step_size_finds_smooth_pulse():
    def compute_pulse(t, y, theta):
        return [torch.exp(-((t - 70) ** 2) / 0.02)]

    actual = solve_ode(compute_pulse, [1.0], [100.0], ONE, max_step_size=0.5)
    assert actual.item() == pytest.approx(1 + math.sqrt(0.02 * math.pi))


def test_rhs_is_not_called_after_final_switch():
    rates = to_double([1.0, 2.0, 3.0])
    actual = solve_ode(lambda t, y, _: [rates[t.long()]], [0], [3], ONE, switch_times=[1, 2, 3])
    assert actual.item() == pytest.approx(6)


@pytest.mark.parametrize(
    "rhs",
    [
        lambda t, y, theta: y**2,
        lambda t, y, theta: y.exp(),
        lambda t, y, theta: -1 / y,
        lambda t, y, theta: -1 / (y + 1),
        lambda t, y, theta: [(t - 2) ** -2],
        lambda t, y, theta: [(3 - t).sqrt()],
    ],
)
def test_states_are_nan_only_after_a_singularity(rhs):
    states = solve_ode(rhs, np.linspace(0.5, 2, 20)[:, None], [0.1, 10.0], ONE)
    assert states[:, 0].isfinite().all()
    assert states[:, 1].isnan().all()


@pytest.mark.filterwarnings("error")
def test_stalled_sample_fails_before_step_limit():
    states = solve_ode(lambda t, y, theta: -y.sign(), [[1.0], [5.0]], [2.0], ONE)
    np.testing.assert_allclose(states.flatten(), [math.nan, 3])


def test_atol_of_each_component_saves_steps():
    def compute_slope(t, y, theta):
        return [-y[:, 0] / 100, -y[:, 1]]

    states = solve_ode(compute_slope, [1, 1], [60.0], ONE, atol=[0, 1e-6], max_steps=45)
    np.testing.assert_allclose(states[0, 0], [math.exp(-0.6), 0], atol=1e-5)


def test_step_limit_warns_and_affects_only_its_sample():
    def compute_rotation(t, y, theta):
        return [theta[:, 0] * y[:, 1], -theta[:, 0] * y[:, 0]]

    with pytest.warns(UserWarning, match="max_steps=100"):
        states = solve_ode(compute_rotation, [0, 1], [5.0], [[1.0], [1e4]], max_steps=100)
    assert states[0, 0, 0].item() == pytest.approx(math.sin(5))
    assert states[1].isnan().all()


def test_step_limit_applies_to_each_dose_interval():
    doses = {"dose_times": np.arange(100), "dose_amounts": [1.0]}
    actual = solve_ode(compute_decay, [0], [99], ONE, max_steps=20, **doses)
    assert actual.item() == pytest.approx(1 / (1 - math.exp(-1)))


def test_failed_samples_leave_shared_gradient_finite():
    scale = to_double(1.0).requires_grad_()
    theta = scale * to_double([[-1.0], [1.0]])
    theta = torch.cat([theta, to_double([[math.nan]])])
    states = solve_ode(lambda t, y, theta: theta * y**2, [1.0], [3.0], theta)
    assert states.isnan().flatten().tolist() == [False, True, True]
    (gradient,) = torch.autograd.grad(states[0].sum(), scale)
    assert gradient.item() == pytest.approx(-3 / 16)


@pytest.mark.parametrize("component_count", [1, 9])
def test_gradients_of_all_arguments_match_closed_form(component_count):
    values = ([[0.5], [2.0]], [[1.0], [3.0]], [[0.4, 2.5]], [0.1, -1.0], [[1.0]], [[2.0]], [[1.5]])
    inputs = [to_double(value).requires_grad_() for value in values]
    rate, initial, times, t0, dose_time, amount, switch_time = inputs

    def compute_slope(t, y, theta):
        return -theta[:, :1] * y * (t < theta[:, 1])[:, None]

    actual = solve_ode(
        compute_slope,
        initial.expand(-1, component_count),
        times,
        torch.cat([rate, switch_time.expand(2, 1)], 1),
        t0,
        dose_times=dose_time,
        dose_amounts=amount.expand(-1, component_count),
        switch_times=switch_time,
    )[..., -1]
    end = times.minimum(switch_time)
    expected = initial * (-rate * (end - t0[:, None])).exp()
    expected = expected + amount * (-rate * (end - dose_time)).exp() * (times > dose_time)
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), inputs),
        torch.autograd.grad(expected.square().sum(), inputs),
        rtol=1e-5,
        atol=1e-8,
    )


def test_stiff_gradient_matches_scipy_differences():
    theta = to_double([[0.04]]).requires_grad_()
    states = solve_ode(compute_robertson, [1, 0, 0], [40.0], theta)[0, 0]
    actual = [torch.autograd.grad(state, theta, retain_graph=True)[0].item() for state in states]
    lower, upper = (
        solve_with_scipy(compute_robertson, [1, 0, 0], [40.0], [rate])[0]
        for rate in (0.03999, 0.04001)
    )
    np.testing.assert_allclose(actual, (upper - lower) / 2e-5, 1e-4)


def test_gradient_spans_samples_with_different_methods():
    def compute_relaxation(t, y, theta):
        return [theta[:, 0] * (torch.cos(theta[:, 1] * t) - y[:, 0])]

    theta = to_double([[1, 1], [1e4, 1], [1, 20]]).requires_grad_()
    rate, frequency = theta.T
    phase = 5 * frequency
    expected = rate * phase.cos() + frequency * phase.sin() - rate * (-5 * rate).exp()
    expected = rate * expected / (rate**2 + frequency**2)
    actual = solve_ode(compute_relaxation, [0], [5], theta).flatten()
    gradients = (torch.autograd.grad(values.sum(), theta) for values in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("end_time", [10.0, 1e5])
def test_gradient_of_component_at_equilibrium_matches_closed_form(end_time):
    def compute_turnover(t, y, theta):
        return [theta[:, 0] - theta[:, 1] * y[:, 0], 1.0]

    theta = to_double([[4, 2], [0, 3]]).requires_grad_()
    equilibrium = theta[:, 0] / theta[:, 1]
    actual = solve_ode(compute_turnover, [[2, 0], [0, 0]], [end_time], theta)[:, 0, 0]
    gradients = (torch.autograd.grad(values.sum(), theta) for values in (actual, equilibrium))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-8)


def test_second_derivatives_are_rejected():
    theta = to_double([[1.0]]).requires_grad_()
    total = solve_ode(compute_decay, [1.0], [1.0], theta).sum()
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        torch.autograd.grad(total, theta, create_graph=True)


@pytest.mark.parametrize("sample_count", [1, 2, 3, 5])
def test_closure_over_the_batch_has_values_and_gradients(sample_count):
    rates = torch.linspace(0.2, 2, sample_count)[:, None].requires_grad_()
    times = torch.tensor([2.0, 0.3, 0.31])
    actual = solve_ode(lambda t, y, _: -rates * y, [1.0], times, rates.detach())[..., 0]
    expected = (-rates * times).exp()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), rates) for y in (actual, expected)))


def test_rhs_with_float32_matrix_is_called_in_float32():
    matrix = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
    actual = solve_ode(lambda t, y, theta: y @ matrix, [0, 1], TIMES.tolist(), torch.ones(1))
    np.testing.assert_allclose(actual[0, :, 0], np.sin(TIMES), atol=1e-5)


def assign_components(t, y, theta):
    slope = torch.zeros_like(y)
    slope[:, 0] = 1 / (1 + y[:, 1].abs()) - 2 ** y[:, 0]
    slope[:, 1] = torch.where(t % 2 > 1, theta[:, 0], 1 - theta[:, 1].exp()).clamp(-0.5, 0.7)
    return slope


@pytest.mark.parametrize(
    "rhs",
    [
        assign_components,
        lambda t, y, theta: torch.stack([y[:, 1].sin(), -y.sum(1).tanh() * theta[:, 0]], dim=-1),
        lambda t, y, theta: torch.cat([y[:, 1:].sigmoid(), (theta[:, :1] - y[:, :1]).relu()], 1),
        lambda t, y, theta: [1.5, -torch.maximum(*y.unbind(1)) * (t > 1).float()],
        lambda t, y, theta: y.div(3, rounding_mode="floor").add(y, alpha=-2),
        lambda t, y, theta: torch.stack([-row * theta[i, 0] for i, row in enumerate(y)]),
        lambda t, y, theta: -y.mul_(2),
    ],
)
def test_translation_to_numpy_preserves_the_solution(rhs):
    def read_shape_first(t, y, theta):  # Reading a shape prevents the translation.
        return rhs(t, y[: len(y)], theta)

    arguments = ([0.5, 0.2], [0.9, 1.5], sample_rates(5))
    expected = solve_ode(read_shape_first, *arguments, switch_times=[1], rtol=1e-5)
    actual = solve_ode(rhs, *arguments, switch_times=[1], rtol=1e-5)
    assert actual.isfinite().all()
    np.testing.assert_allclose(actual, expected, 1e-4)


@pytest.mark.parametrize(
    "is_active",
    [lambda t: 0.7 < t[0] < 2, lambda t: ((t > 0.7) & (t < 2)).all()],
)
def test_branch_on_time_window_warns_and_matches_closed_form(is_active):
    def compute_slope(t, y, theta):
        return -theta * y if is_active(t) else 0 * y

    with pytest.warns(UserWarning, match="one sample at a time"):
        actual = solve_ode(compute_slope, [1], TIMES, RATES, switch_times=[0.7, 2])[..., 0]
    np.testing.assert_allclose(actual, np.exp(-RATES.numpy() * (TIMES - 0.7).clip(0, 1.3)), 1e-6)


def test_only_translatable_rhs_is_not_called_in_each_step():
    call_times = []

    def record_call(t, y, theta):
        call_times.append(t)
        return assign_components(t, y, theta)

    solve_ode(record_call, [0.5, 0.2], [0.9], sample_rates(5))
    assert len(call_times) == 6


def halve_rate_in_place(t, y, theta):
    rate = theta[:, :1]
    rate /= 2
    return -2 * rate * y * (t > 1)[:, None]


def assign_by_indices(t, y, theta):
    slope = torch.zeros_like(y)
    rows = torch.where(t > 1)[0]
    slope[rows] = (-theta * y)[rows]
    return slope


def look_up_rate(t, y, theta):
    return -torch.cat([0 * RATES, RATES], 1).gather(1, (t > 1).long()[:, None]) * y


@pytest.mark.parametrize(
    ("rhs", "theta"),
    [
        (halve_rate_in_place, RATES),
        (assign_by_indices, RATES),
        (look_up_rate, RATES),
        (lambda t, y, theta: -theta * y * float((t > 1).all()), RATES[:1]),
    ],
)
def test_rhs_that_mutates_indexes_or_branches_matches_closed_form(rhs, theta):
    actual = solve_ode(rhs, [1], TIMES, theta, switch_times=[1])[..., 0]
    np.testing.assert_allclose(actual, np.exp(-theta.numpy() * (TIMES - 1).clip(0)), 1e-5)


@pytest.mark.parametrize(
    "rhs",
    [
        lambda t, y, theta: -theta * y * t[0],
        lambda t, y, theta: -theta * y * float((t > 1).any()),
        lambda t, y, theta: -theta[0] * y,
        lambda t, y, theta: -theta[:, 0] * y,
        lambda t, y, theta: torch.stack([-y[:, 0], y[:, 0]]),
        lambda t, y, theta: -y * y.mean(0),
    ],
)
def test_mixed_samples_are_rejected_if_initial_slopes_agree(rhs):
    with pytest.raises(ValueError, match="depends on the other samples"):
        solve_ode(rhs, [0, 0], TIMES, RATES[:2], dose_times=[0.2], dose_amounts=[1, 1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rhs": lambda t, y, theta: y[:, 0]}, r"returned shape \(4,\)"),
        ({"rhs": lambda t, y, theta: torch.stack([y[:, 0], y[:, 1]])}, r"returned shape \(2, 4\)"),
        ({"rhs": lambda t, y, theta: [y[:, :1], y[:, 1]]}, "returned components"),
        ({"rhs": lambda t, y, theta: None}, "returned None"),
        ({"rhs": lambda t, y, theta: y / y.sum()}, "depends on the other samples"),
        ({"times": [1.0, -2.0]}, "`times` has the value -2, which precedes t0=0"),
        ({"times": np.ones((3, 2))}, "different batch sizes"),
        ({"times": np.ones((4, 2, 1))}, r"`times` must be numbers of shape \(B, N\)"),
        ({"initial_state": [torch.ones(4), torch.ones(4)]}, "torch.stack"),
        ({"dose_times": [1.0]}, "together with"),
        ({"dose_times": [-1.0], "dose_amounts": [1, 0]}, "`dose_times` has the value -1"),
        ({"dose_times": [1.0], "dose_amounts": [1]}, r"must have shape \(B, 1, 2\)"),
        ({"rtol": 0}, "rtol must be"),
        ({"atol": [1, 1, 1]}, "atol must be"),
        ({"max_step_size": 0}, "max_step_size must be"),
    ],
)
def test_invalid_arguments_name_the_cause(overrides, message):
    arguments = {"rhs": compute_decay, "initial_state": [1, 2], "times": [1], "theta": [[1]] * 4}
    with pytest.raises(ValueError, match=message):
        solve_ode(**arguments | overrides)


def test_empty_batch_and_missing_times_keep_their_shape():
    assert solve_ode(compute_decay, [1, 2], [1, 2, 3], torch.ones(0, 1)).shape == (0, 3, 2)
    states = solve_ode(compute_decay, [1], [[math.nan, 0], [math.inf, math.nan]], ONE)
    assert states.isnan().flatten().tolist() == [True, False, True, True]


def test_posterior_of_ode_model_matches_quadrature():
    task = Task(
        [LogNormal(0.0, 0.5)],
        lambda theta, design: solve_ode(compute_decay, [1e-9], design[..., 0], theta),
        TIMES[:3],
        GaussianNoise(1e-13),
        num_rows=3,
    )
    assert task.dtype == torch.float32
    check_gradient(task, torch.linspace(-1, 1, 8)[:, None], to_double([[1.0]]), RandomStream(0))
    measured = 1e-9 * np.exp(-1.3 * TIMES[:3])
    grid = np.linspace(1.29, 1.31, 2001)
    log_likelihood = stats.norm.logpdf(measured, 1e-9 * np.exp(-grid[:, None] * TIMES[:3]), 1e-13)
    density = np.exp(log_likelihood.sum(1)) * stats.lognorm.pdf(grid, 0.5)
    mean = np.average(grid, weights=density)
    sd = np.average((grid - mean) ** 2, weights=density) ** 0.5
    result = sample_posterior(task, np.c_[TIMES[:3], measured], seed=0, surrogate=False)
    assert abs(result.samples.mean() - mean) < 0.1 * sd
    assert abs(result.samples.std() / sd - 1) < 0.1
    assert abs(result.log_evidence - np.log(np.trapezoid(density, grid))) < 0.1


def test_task_warns_if_dose_time_of_each_sample_lacks_its_axis():
    def predict_amount(theta, design):
        doses = {"dose_times": theta[:, 1], "dose_amounts": [1.0]}
        return solve_ode(compute_decay, [0], design[..., 0], theta, **doses)

    prior = [LogNormal(0.0, 0.5), LogNormal(-1.0, 0.5)]
    with pytest.warns(UserWarning, match="mixes the sets"):
        Task(prior, predict_amount, TIMES, GaussianNoise(0.1)).get_data(5, seed=0)
