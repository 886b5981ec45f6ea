"""`to_arviz`, and the functions of ArviZ that the manual applies to its result."""

import arviz as az
import numpy as np
import pytest
import torch
from problems import PRIOR, compute_line_posterior, create_line_task
from sbi.inference import NPE, MCMCPosterior
from sbi.neural_nets import MDNConfig

from sbi_cfmtr import SetTransformerEmbedding, refine, sample_reference, to_arviz
from sbi_cfmtr.training.progress import NullTracker

GROUP_NAMES = (
    "posterior",
    "prior",
    "posterior_predictive",
    "observed_data",
    "constant_data",
    "log_likelihood",
)


def test_data_tree_supports_summary_plots_and_netcdf_round_trip(posterior, task, x_o):
    data = to_arviz(posterior, x_o, task=task)
    summary = az.summary(data, round_to=4)
    expected_mean = compute_line_posterior(x_o)[0].mean
    assert list(summary.index) == ["offset", "slope"]
    assert np.allclose(summary["mean"].astype(float), expected_mean, atol=0.05)
    assert float(data.prior["slope"].std()) == pytest.approx(1, abs=0.07)
    predicted = data.posterior_predictive["y"].mean(["chain", "draw"])
    assert np.allclose(predicted, expected_mean[0] + expected_mean[1] * x_o[:, 0], atol=0.07)
    assert np.array_equal(data.constant_data["t"], x_o[:, 0])
    az.plot_pair(data)
    az.plot_ppc_dist(data, num_samples=10)
    data.to_netcdf("data.nc")
    loaded = az.from_netcdf("data.nc")
    assert all(loaded[name].equals(data[name]) for name in GROUP_NAMES)


def test_loo_matches_closed_form_and_ranks_models(posterior, task):
    x = task.simulate(torch.tensor([0.3, 1.0]), torch.linspace(-1, 1, 8)[:, None])[0]
    correct = to_arviz(refine(posterior, task, x))
    log_evidence = compute_line_posterior(x)[1]
    expected_elpd = sum(
        log_evidence - compute_line_posterior(x[torch.arange(8) != index])[1] for index in range(8)
    )
    assert az.loo(correct).elpd == pytest.approx(expected_elpd, abs=0.4)
    misspecified = to_arviz(sample_reference(create_line_task(sd=3.0), x, 2000))
    comparison = az.compare({"misspecified": misspecified, "correct": correct})
    assert list(comparison.index) == ["correct", "misspecified"]
    correct.to_netcdf("data.nc")
    stored_log_evidence = az.from_netcdf("data.nc").posterior.attrs["log_evidence"]
    assert stored_log_evidence == pytest.approx(log_evidence, abs=0.05)


@pytest.mark.filterwarnings("ignore")
def test_sbi_posteriors_convert_and_appear_in_forest_plot(posterior, task, x_o):
    theta, x = task.get_data(500)
    config = MDNConfig(embedding_net=SetTransformerEmbedding(x), z_score_condition="none")
    npe = NPE(PRIOR, config, tracker=NullTracker(), show_progress_bars=False)
    npe.append_simulations(theta, x, exclude_invalid_x=False).train(max_num_epochs=2)

    def compute_potential(theta, x_o):
        return task.log_likelihood(theta, x_o) + PRIOR.log_prob(theta)

    mcmc = MCMCPosterior(
        compute_potential, PRIOR, num_chains=10, warmup_steps=20, init_strategy="proposal"
    )
    posteriors = {"flow": posterior, "npe": npe.build_posterior(), "mcmc": mcmc}
    trees = {
        name: to_arviz(source, x_o, task, num_samples=1000) for name, source in posteriors.items()
    }
    assert trees["mcmc"].posterior["slope"].shape == (10, 100)
    summary = az.summary(trees["mcmc"], round_to=4).astype(float)
    assert np.allclose(summary["mean"], compute_line_posterior(x_o)[0].mean, atol=0.05)
    assert summary["r_hat"].max() < 1.05
    truncated = {name: tree.isel(chain=slice(4), draw=slice(100)) for name, tree in trees.items()}
    points = az.plot_forest(truncated, combined=True).viz["point_estimate"]["slope"]
    for name, tree in truncated.items():
        plotted_mean = points.sel(model=name).item().get_offsets()[0, 0]
        assert plotted_mean == pytest.approx(float(tree.posterior["slope"].mean()))
    assert list(to_arviz(posteriors["npe"], x_o).posterior.data_vars) == ["theta_0", "theta_1"]


def test_names_invalid_in_netcdf_are_escaped(x_o):
    task = create_line_task(parameter_names=["m/s", "draw"], measured_names=["mg/L"])
    to_arviz(sample_reference(task, x_o, 100)).to_netcdf("data.nc")
    assert list(az.from_netcdf("data.nc").posterior.data_vars) == ["m∕s", "draw_"]


def test_exact_result_rejects_other_observation(task, x_o):
    with pytest.raises(ValueError, match="another set"):
        to_arviz(sample_reference(task, x_o, 100), x_o + 0.1)
