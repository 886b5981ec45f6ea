"""The Ebola outbreak of 1995 in Kikwit, as a daily chain-binomial SEIR model."""

import math

import torch
from torch import Tensor
from torch.distributions import LogNormal, Uniform

from sbi_cfmtr import Task

POPULATION = 5_364_500
CONTROL_DAY = 123


def simulate_onsets(theta: Tensor, design: Tensor) -> Tensor:
    """Simulate an outbreak from one case on day 0, and return the new cases on each day."""
    r0, decay, incubation, infectious_period = theta.double().T
    susceptible = torch.full_like(r0, POPULATION - 1)
    exposed = torch.zeros_like(r0)
    infectious = torch.ones_like(r0)
    onsets = []
    for day in range(int(design.max()) + 1):
        contact_rate = r0 / infectious_period * (-decay * max(day - CONTROL_DAY, 0)).exp()
        rates = [contact_rate * infectious / POPULATION, 1 / incubation, 1 / infectious_period]
        counts = torch.stack([susceptible, exposed, infectious])
        infected, symptomatic, removed = torch.binomial(counts, -(-torch.stack(rates)).expm1())
        susceptible = susceptible - infected
        exposed = exposed + infected - symptomatic
        infectious = infectious + symptomatic - removed
        onsets.append(symptomatic)
    return torch.stack(onsets, 1).gather(1, design[..., 0].long())


task = Task(
    prior={
        "R0": Uniform(1.0, 3.0),
        "decay": LogNormal(-2.3, 0.7),
        "incubation": LogNormal(math.log(9), 0.2),
        "infectious_period": LogNormal(math.log(7), 0.2),
    },
    simulator=simulate_onsets,
    design=range(54, 136),
    num_rows=82,
    design_names=["day"],
    measured_names=["onset"],
)
