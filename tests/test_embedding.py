"""`SetTransformerEmbedding`, alone and in sbi's own trainers."""

import pytest
import torch
from problems import compute_line_posterior
from sbi.inference import FMPE, NPE, NRE, simulate_for_sbi
from sbi.neural_nets import FlowMatchingConfig, MDNConfig, ResNetClassifierConfig

from sbi_cfmtr import SetTransformerEmbedding, pack_sets
from sbi_cfmtr.training.progress import NullTracker


@pytest.mark.parametrize("row_count", [1, 3, 40, 500])
@pytest.mark.parametrize("is_training", [False, True])
def test_embedding_is_invariant_to_row_order_and_padding(row_count, is_training):
    x = torch.randn(6, row_count, 3)
    x[:, 0, 2] = torch.nan
    embedding = SetTransformerEmbedding(x).train(is_training)
    padded = torch.cat([x, torch.full((6, 7, 3), torch.nan)], 1)[:, torch.randperm(row_count + 7)]
    expected = embedding(x)
    assert torch.allclose(embedding(padded), expected, atol=1e-5)
    assert torch.allclose(embedding(pack_sets(padded)), expected, atol=1e-5)
    assert not torch.allclose(embedding(x + 0.5), expected, atol=1e-3)
    if not is_training:
        assert torch.equal(embedding(x[:, torch.randperm(row_count)]), expected)


def test_embedding_depends_on_row_multiplicity():
    x = torch.randn(4, 5, 2)
    embedding = SetTransformerEmbedding(x).eval()
    assert not torch.allclose(embedding(x.repeat(1, 2, 1)), embedding(x), atol=1e-3)


@pytest.mark.analysis
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", [NPE, FMPE, NRE])
def test_sbi_trainer_with_embedding_recovers_posterior(method, task, x_o):
    prior = task.get_prior()
    theta, x = simulate_for_sbi(
        task.get_simulator(), prior, 2000, simulation_batch_size=500, show_progress_bar=False
    )
    embedding = SetTransformerEmbedding(x, output_dim=16, width=32, depth=1)
    config = {
        NPE: MDNConfig(embedding_net=embedding, z_score_condition="none"),
        FMPE: FlowMatchingConfig(embedding_net=embedding, z_score_condition="none"),
        NRE: ResNetClassifierConfig(embedding_net_x=embedding, z_score_condition="none"),
    }[method]
    inference = method(prior, config, tracker=NullTracker(), show_progress_bars=False)
    observation = torch.cat([x_o, torch.full((4, 2), torch.nan)])[None]
    settings = {"max_num_epochs": 30 if method is FMPE else 15}
    if method is NRE:  # NRE rejects any NaN.
        x, observation = pack_sets(torch.cat([x, observation])).split([len(x), 1])
        settings["num_atoms"] = 3
    inference.append_simulations(theta, x, exclude_invalid_x=False)
    estimator = inference.train(training_batch_size=50, learning_rate=3e-3, **settings)

    if method is NRE:
        draws = prior.sample((2000,))
        weights = estimator(draws, observation.expand(2000, -1)).flatten().softmax(0)
    else:
        draws = inference.build_posterior().sample((300,), x=observation, show_progress_bars=False)
        weights = torch.full((300,), 1 / 300)
    mean = weights @ draws
    sd = (weights @ (draws - mean).square()).sqrt()
    exact, _ = compute_line_posterior(x_o)
    assert ((mean - exact.mean) / exact.stddev).abs().max() < 1.2
    # The prior's standard deviations are 4 and 6 times the posterior's.
    assert ((sd > exact.stddev / 2) & (sd < 2.5 * exact.stddev)).all()
