"""Derived quantities: their validation, their statistics, and their export to ArviZ."""

import math

import numpy as np
import pytest
import torch
from problems import create_line_task

from sbi_cfmtr import to_arviz
from sbi_cfmtr.numerics.summary import compute_statistics
from sbi_cfmtr.report.formatting import format_estimates

THETA = torch.tensor([[1.0, 2.0], [3.0, -1.0], [0.5, 4.0], [-2.0, 8.0], [6.0, 0.25]])


def compute_quantity(function, theta=THETA):
    return create_line_task(derived={"value": function}).compute_derived(theta)["value"]


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda theta: theta[:, :1] * theta[:, 1:], [2, -3, 2, -16, 1.5]),
        (lambda theta: np.abs(theta.numpy())[::-1, 0][::-1], [1, 3, 0.5, 2, 6]),
        (lambda theta: [max(row) for row in theta.tolist()], [2, 3, 4, 8, 6]),
        (lambda theta: theta[:, 0] > theta[:, 1], [0, 1, 0, 0, 1]),
        (lambda theta: theta @ torch.ones(2), [3, 2, 4.5, 6, 6.25]),
        (lambda theta: 1e9 + theta[:, 0], [1e9 + value for value in (1, 3, 0.5, -2, 6)]),
        (lambda theta: theta.mul_(2)[:, 0], [2, 6, 1, -4, 12]),
    ],
)
def test_outputs_become_float64_vectors_and_leave_theta_unchanged(function, expected):
    theta = THETA.clone()
    values = compute_quantity(function, theta)
    assert values.dtype == torch.float64 and values.tolist() == expected
    assert torch.equal(theta, THETA)


@pytest.mark.parametrize(
    "function, draw_count, message",
    [
        (lambda theta: theta, 5, "one derived quantity for each element"),
        (lambda theta: 1.0, 5, r"returned shape \(\)"),
        (lambda theta: theta[1], 5, r"must return shape \(5,\)"),
        (lambda theta: theta[1], 2, r"must return shape \(3,\)"),
        (lambda theta: math.log(theta[:, 0]), 5, r"derived\['value'\] raised"),
        (lambda theta: theta[:, 0] * 1j, 5, "real numbers"),
        (lambda theta: None, 5, "real numbers"),
        (lambda theta: theta[:, 0] / theta.sum(), 5, "in another batch"),
        (lambda theta: torch.randn(len(theta)), 5, "must not be random"),
    ],
)
def test_invalid_output_is_rejected(function, draw_count, message):
    with pytest.raises(ValueError, match=message):
        compute_quantity(function, THETA[:draw_count])


@pytest.mark.parametrize(
    "derived, message",
    [
        ({"slope": abs}, "name of a parameter"),
        ({" ": abs}, "needs a name"),
        ({"value": 2.0}, "strings to functions"),
        ([abs], "names to functions"),
    ],
)
def test_invalid_argument_is_rejected(derived, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_line_task(derived=derived)


def test_statistics_omit_nan_and_rank_infinite_draws():
    values = np.random.default_rng(0).normal(size=101)
    draws = np.stack([values, values, values, np.full(101, 0.1)], 1)
    draws[values < 0, 1] = np.nan
    draws[values > 1, 2] = np.inf
    statistics = compute_statistics(torch.from_numpy(draws)).numpy()
    for actual, column in zip(statistics, (values, values[values >= 0]), strict=False):
        expected = [column.mean(), column.std(ddof=1), *np.quantile(column, [0.05, 0.5, 0.95])]
        assert actual == pytest.approx(expected)
    expected = [np.inf, np.nan, *statistics[0, 2:4], np.inf]
    assert statistics[2] == pytest.approx(expected, nan_ok=True)
    assert statistics[3].tolist() == [0.1, 0, 0.1, 0.1, 0.1]


@pytest.mark.parametrize(
    "estimates, expected",
    [
        ([350.0, 12_000.0, 2.13, 4.56, 9.87], ["350.0", "12,000.0", "2.1", "4.6", "9.9"]),
        ([math.inf, math.nan, 2.0, 4.5, math.inf], ["inf", "", "2", "4.5", "inf"]),
        ([1 / 3, *[math.nan] * 4], ["0.3333333", "", "", "", ""]),
    ],
)
def test_formatted_estimates_keep_quantiles_without_a_usable_sd(estimates, expected):
    assert format_estimates(estimates) == expected


def test_arviz_data_align_derived_draws_with_parameters(posterior, x_o):
    derived = {"y/2": lambda theta: theta.sum(1), "root": lambda theta: (theta[:, 1] - 0.7).sqrt()}
    with pytest.warns(UserWarning, match=r"root is NaN in \d+ of 203 draws"):
        data = to_arviz(posterior, x_o, create_line_task(derived=derived), num_samples=203)
    for group in (data.posterior, data.prior):
        assert np.allclose(group["y∕2"], group["offset"] + group["slope"])
    squared_norm = data.posterior["offset"] ** 2 + data.posterior["slope"] ** 2
    assert np.allclose(data.log_prior["prior"], -squared_norm / 2 - math.log(2 * math.pi))
