from scipy.stats import Normal, lognorm, truncate

from sbi_cfmtr import LogNormalNoise, Task, solve_ode


def compute_slope(t, y, theta):
    hare, lynx = y.T
    alpha, beta, gamma, delta = theta.T[:4]
    return [(alpha - beta * lynx) * hare, (delta * hare - gamma) * lynx]


rate = truncate(Normal(mu=1, sigma=0.5), lb=0)
contact = truncate(Normal(mu=0.05, sigma=0.05), lb=0)
prior = {"alpha": rate, "beta": contact, "gamma": rate, "delta": contact}
prior |= dict.fromkeys(["hare_1900", "lynx_1900"], lognorm(1, scale=10))
prior |= dict.fromkeys(["hare_sd", "lynx_sd"], lognorm(1, scale=0.368))
task = Task(prior,
    lambda theta, x: solve_ode(compute_slope, theta[:, 4:6], x[..., 0], theta, t0=1900, rtol=1e-4),
    design=range(1900, 1921), noise=LogNormalNoise(["hare_sd", "lynx_sd"]),
    num_rows=21, design_names=["year"], measured_names=["hare", "lynx"])  # fmt: skip
