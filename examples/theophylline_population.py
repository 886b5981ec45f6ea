"""The concentration of theophylline after an oral dose, in a population of subjects."""

from torch.distributions import HalfNormal, LogNormal, Normal

from sbi_cfmtr import GaussianNoise, Population, Task


def predict_concentration(theta, design):
    ke, ka, clearance = theta[:, :3, None].exp().unbind(1)
    dose, hours = design.unbind(-1)
    return dose * ke * ka / (clearance * (ka - ke)) * ((-ke * hours).exp() - (-ka * hours).exp())


typical = {"lKe": Normal(-2.5, 0.5), "lKa": Normal(0.5, 1.0), "lCl": Normal(-3.0, 0.5)}
task = Task(
    typical | {"sigma": LogNormal(-0.5, 0.5)},
    predict_concentration,
    noise=GaussianNoise("sigma"),
    design_names=["Dose", "Time"],
    measured_names=["conc"],
    constant_design=["Dose"],
    derived={"half_life": lambda theta: 0.693 / theta[:, 0].exp()},
)
population = Population(task, dict.fromkeys(typical, HalfNormal(0.5)))
