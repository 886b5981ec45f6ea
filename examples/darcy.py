"""Darcy flow: a permeability field, with its uncertainty, from eight pressure sensors.

python examples/darcy.py [--backend firedrake --num-simulations 2000]
"""

import argparse

import torch

from sbi_cfmtr import FMPE_Transformer, get_task

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--backend", choices=["spectral", "firedrake"], default="spectral")
parser.add_argument("--num-simulations", type=int, default=30_000)
parser.add_argument("--num-workers", type=int, default=1)
parser.add_argument("--steps", type=int, default=5000)
parser.add_argument("--out", default="darcy.png")
options = parser.parse_args()

torch.manual_seed(0)
task = get_task("darcy", backend=options.backend)
inference = FMPE_Transformer.from_task(
    task, options.num_simulations, num_workers=options.num_workers
)
inference.train(steps=options.steps)
posterior = inference.build_posterior()

x_o = task.get_observation(10)
true_theta = task.get_true_parameters(10)
samples = posterior.sample((200,), x=x_o)
posterior_fields = task.posterior_fields(samples, x_o)
true_fields = task.fields(true_theta, e=x_o[0, 2:4])
for name in ("log_kappa", "pressure"):
    error = (posterior_fields[name].mean - true_fields[name]).norm() / true_fields[name].norm()
    print(f"{name}: relative error of the posterior mean {error:.1%}")
task.plot(samples, x_o, true_theta).savefig(options.out, dpi=110)
print(f"Saved the figure as {options.out}")
