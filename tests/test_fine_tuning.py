"""Training that continues from a trained model."""

from pathlib import Path

import pytest
import stored_problems
import torch
from problems import (
    PRIOR,
    assert_close_to,
    compute_line_posterior,
    create_line_task,
    create_trainer,
    have_equal_weights,
    predict_line,
    sample_times,
    train_with_few_validations,
)
from sbi.neural_nets import FlowMatchingConfig
from torch.distributions import MultivariateNormal
from trainer_support import MINIMAL_ARCHITECTURE, reduce_validation_sets

from sbi_cfmtr import CensoredNoise, FMPE_Transformer, GaussianNoise, Task, get_task, load_posterior
from sbi_cfmtr.posteriors.model_file import FORMAT_VERSION

FIXTURES = Path(__file__).parent / "fixtures"


def create_tuner(task, pretrained, simulation_count=100, **settings):
    return FMPE_Transformer.from_task(
        task, simulation_count, seed=1, pretrained=pretrained, show_progress_bars=False, **settings
    )


def create_task_on_interval(low, high, num_rows):
    def sample_design(set_count, row_count):
        return low + (high - low) * torch.rand(set_count, row_count, 1)

    return Task(PRIOR, predict_line, sample_design, GaussianNoise(0.3), num_rows=num_rows)


@pytest.mark.filterwarnings("error")
def test_fine_tuned_model_covers_old_and_new_range(posterior, x_o):
    posterior.save("model")
    task = create_task_on_interval(-2, 2, (1, 16))
    inference = create_tuner(task, "model", 5000)
    train_with_few_validations(inference, steps=150, seed=0)
    inference.build_posterior().save("tuned")
    tuned = load_posterior("tuned")
    assert tuned.training_range.row_count_range == (1, 16)
    larger_set = task.simulate(torch.tensor([[0.5, -0.7]]), torch.linspace(-2, 2, 16)[:, None])[0]
    for x in (x_o, larger_set):
        assert_close_to(tuned.sample((4000,), x), compute_line_posterior(x)[0], mean=0.3, sd=0.2)


@reduce_validation_sets()
def test_lost_range_causes_warning_and_is_rejected(posterior, inference, x_o):
    tuner = create_tuner(create_task_on_interval(0, 2, (6, 16)), posterior)
    with pytest.warns(UserWarning, match="sets of 1 to 5 rows, 't' from -1 to"):
        tuner.train(steps=2)
    with pytest.raises(ValueError, match="has 4 rows, but training covered 6 to 16"):
        tuner.build_posterior().sample((1,), x_o)
    assert have_equal_weights(posterior.estimator, inference.build_posterior().estimator)


@pytest.mark.filterwarnings("ignore:The new simulations")
@pytest.mark.parametrize(("offset", "factor"), [(1000, 1), (0, 0.01), (0, 100)])
def test_column_that_kept_scaling_cannot_resolve_restarts_training(posterior, task, offset, factor):
    theta, x = task.get_data(100)
    x[..., 1] = offset + factor * x[..., 1]
    inference = create_trainer(pretrained=posterior).append_simulations(theta, x)
    with pytest.warns(UserWarning, match="starts from new weights.*column 'y'"):
        features = inference.train(steps=1).embedding_net.features
    assert 0.3 < features(x)[x[..., 0].isfinite()][:, 1].std() < 3


@pytest.mark.filterwarnings("ignore:The new simulations")
def test_dependent_rows_restart_training_of_network_without_neighbors(posterior):
    times = (2 * torch.rand(300, 20) - 1).sort().values
    x = torch.stack([times, 0.3 * torch.randn(300, 20).cumsum(1)], -1)
    inference = create_trainer(pretrained=posterior).append_simulations(PRIOR.sample((300,)), x)
    with pytest.warns(UserWarning, match="starts from new weights.*depend on each other"):
        assert inference.train(steps=1).embedding_net.neighbors is not None


@pytest.mark.filterwarnings("ignore:The new simulations", "ignore:The pretrained model's surrogate")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_starts_from_its_density(version, monkeypatch):
    # These sets are uniform over the training range, and not from the original simulator.
    monkeypatch.setattr("sbi_cfmtr.inference.warm_start._MAX_SCALE_FACTOR", torch.inf)
    (path,) = FIXTURES.glob(f"*-format-{version}-density.safetensors")
    path = path.with_stem(path.stem.removesuffix("-density"))
    original = load_posterior(path)
    theta = original.prior.sample((40,))
    bounds = original.training_range
    low, high = torch.tensor([bounds.low, bounds.high])
    x = low + (high - low) * torch.rand(40, bounds.row_count_range[0], len(low))
    for name in (*original.schema.categories, *original.schema.constant):
        x[..., original.schema.columns.index(name)] = 0
    inference = FMPE_Transformer(pretrained=path, show_progress_bars=False)
    inference.append_simulations(theta, x).train(steps=1, learning_rate=1e-9)
    assert inference.finished
    inference.build_posterior().save("tuned")
    tuned = load_posterior("tuned")
    assert tuned.schema == original.schema
    assert tuned.normalizer.map_version == original.normalizer.map_version
    torch.testing.assert_close(tuned.basis, original.basis)
    flows = [model.create_flow(original.schema.parse_sets(x[:3])) for model in (tuned, original)]
    means = [flow.estimator.encode(flow.sets.to_padded()).gaussian.mean for flow in flows]
    torch.testing.assert_close(*means, atol=1e-3, rtol=1e-3)
    coordinates = inference._dataset.create_batch_sources()[0].z
    expected = original.estimator.to_flow_coordinates(original.normalizer.to_normal(theta))
    torch.testing.assert_close(coordinates, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:The new simulations")
def test_user_embedding_net_is_trained_except_for_frozen_parameters():
    path = FIXTURES / "commit-816bd10" / "user-embedding.safetensors"
    net = stored_problems.create_embedding_net()
    original = load_posterior(path, embedding_net=net)
    net[1].bias.requires_grad_(False)
    config = FlowMatchingConfig(embedding_net=net)
    inference = FMPE_Transformer(None, config, pretrained=original, show_progress_bars=False)
    inference.append_simulations(PRIOR.sample((40,)), torch.randn(40, 2, 3)).train(steps=2)
    layer = inference._training.estimator_loop.model.embedding_net.features.net[1]
    original_layer = original.estimator.embedding_net.features.net[1]
    assert layer.bias.equal(original_layer.bias)
    assert not layer.weight.equal(original_layer.weight)


@reduce_validation_sets()
def test_surrogate_is_kept_only_if_it_reproduces_new_solves(surrogate_posterior):
    task = get_task("toy")
    inference = create_tuner(task, surrogate_posterior)
    inference.train(steps=1)
    assert inference.build_posterior().surrogate.error == surrogate_posterior.surrogate.error
    inference = create_tuner(task, surrogate_posterior)
    inference._dataset.task_parts[0].simulations.values.add_(0.1)
    with pytest.warns(UserWarning, match="surrogate could not be confirmed"):
        inference.train(steps=1)
    assert inference.build_posterior().surrogate is None


def test_other_prior_columns_or_network_are_rejected(posterior, task):
    posterior.save("model")
    for pretrained in (posterior, "model"):
        with pytest.raises(ValueError, match="prior is not the one.*parameter 1"):
            FMPE_Transformer(
                MultivariateNormal(torch.tensor([0.0, 1.0]), torch.eye(2)), pretrained=pretrained
            )
    with pytest.raises(ValueError, match="task's rows are"):
        create_tuner(create_line_task(measured_names=["z"]), posterior)
    noise = CensoredNoise(GaussianNoise(0.3), lower=0.0)
    with pytest.raises(ValueError, match="censoring limits"):
        create_tuner(Task(PRIOR, predict_line, sample_times, noise), posterior)
    with pytest.raises(ValueError, match="Omit `architecture`"):
        create_tuner(task, posterior, architecture=MINIMAL_ARCHITECTURE)
    with pytest.raises(ValueError, match="subspace is that of the pretrained model"):
        create_tuner(task, posterior, subspace=True)
    theta, x = task.get_data(5)
    with pytest.raises(ValueError, match="design_columns is 0, but the pretrained model has 1"):
        create_trainer(pretrained=posterior, design_columns=0).append_simulations(theta, x)
    with pytest.raises(ValueError, match="columns"):
        create_trainer(pretrained=posterior).append_simulations(theta, x.repeat(1, 1, 2))


@reduce_validation_sets()
def test_checkpoint_of_new_model_does_not_resume_fine_tuning(posterior, task):
    create_tuner(task, None, architecture=posterior.estimator.architecture).train(
        steps=1, checkpoint="state"
    )
    with pytest.raises(ValueError, match="another pretrained model"):
        create_tuner(task, posterior).train(checkpoint="state", resume_training=True)
