"""The Ebola outbreak of 1995 in Kikwit, as an SEIR model whose contacts decay after day 123."""

import math

import torch
from torch import Tensor
from torch.distributions import LogNormal, Uniform

from sbi_cfmtr import NegativeBinomialNoise, Task, solve_ode

POPULATION = 5_364_500
CONTROL_DAY = 123


def compute_derivative(day: Tensor, state: Tensor, theta: Tensor) -> list[Tensor]:
    """Return the rates of change of the susceptible, exposed and infectious people."""
    susceptible, exposed, infectious = state.T
    r0, decay, incubation, infectious_period = theta.T[:4]
    contact_rate = r0 / infectious_period * torch.exp(-decay * (day - CONTROL_DAY).relu())
    infections = contact_rate * infectious * susceptible / POPULATION
    onsets = exposed / incubation
    return [-infections, infections - onsets, onsets - infectious / infectious_period]


def predict_onsets(theta: Tensor, design: Tensor) -> Tensor:
    """Return the expected number of new cases on each day."""
    cases = theta[:, 4]
    initial_state = torch.stack([POPULATION - cases, torch.zeros_like(cases), cases], 1)
    states = solve_ode(
        compute_derivative, initial_state, design[..., 0], theta, switch_times=[CONTROL_DAY]
    )
    return states[..., 1] / theta[:, 2:3]


def compute_turning_day(theta: Tensor) -> Tensor:
    """Return the day on which the reproduction number falls below 1."""
    return CONTROL_DAY + theta[:, 0].log() / theta[:, 1]


task = Task(
    prior={
        "R0": Uniform(1.0, 3.0),
        "decay": LogNormal(-2.3, 0.7),
        "incubation": LogNormal(math.log(9), 0.2),
        "infectious_period": LogNormal(math.log(7), 0.2),
        "initial_cases": LogNormal(0.0, 1.0),
        "dispersion": LogNormal(math.log(10), 1.0),
    },
    forward=predict_onsets,
    design=range(54, 192),
    noise=NegativeBinomialNoise("dispersion"),
    num_rows=(30, 138),
    design_names=["day"],
    measured_names=["onset"],
    derived={
        "turning_day": compute_turning_day,
        "turned_by_day_135": lambda theta: compute_turning_day(theta) <= 135,
    },
)
