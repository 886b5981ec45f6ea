"""Power-scaling sensitivity, compared with ArviZ's result for SciPy's log densities."""

import arviz as az
import numpy as np
import pytest
import torch
from scipy import stats

from sbi_cfmtr.diagnostics.prior_sensitivity import SENSITIVITY_THRESHOLD, compute_sensitivity
from sbi_cfmtr.priors import Normalizer, parse_prior


def test_prior_sensitivity_matches_arviz():
    marginals = [stats.gamma(20, scale=0.1), stats.norm(0, 10), stats.uniform(0, 6)]
    draws = np.random.default_rng(0).normal([3, 1, 3], [0.3, 0.1, 0.5], (4, 500, 3))
    log_prior = sum(marginal.logpdf(draws[..., index]) for index, marginal in enumerate(marginals))
    tree = az.from_dict({"posterior": {"theta": draws}, "log_prior": {"prior": log_prior}})
    theta = torch.nn.functional.pad(torch.from_numpy(draws).flatten(0, 1), (0, 1), value=2.0)
    normalizer = Normalizer(parse_prior([*marginals, 2.0]))
    actual = compute_sensitivity(theta, normalizer.compute_theta_log_prior(theta))
    assert actual[:3].numpy() == pytest.approx(az.psense(tree)["theta"].to_numpy(), abs=0.005)
    assert (actual >= SENSITIVITY_THRESHOLD).tolist() == [True, False, False, False]
    assert actual[3].isnan()
