"""The code that belongs to the files in `fixtures/`, shared with their generators."""

from contextlib import suppress
from unittest.mock import patch

import torch
from scipy import stats
from torch import distributions
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from sbi_cfmtr import (
    Architecture,
    BinomialNoise,
    CensoredNoise,
    FMPE_Transformer,
    GaussianNoise,
    Task,
)

#: The smallest network that has matrices for Muon.
MUON_ARCHITECTURE = Architecture(8, 1, 32, 1)
RESUMED_STEP_COUNT = 8
_OPTIMIZER_COUNT = 3
_MAX_WEIGHT_COUNT = 2000


def create_normal_prior():
    return distributions.MultivariateNormal(torch.zeros(2), torch.eye(2))


def create_assay_task():
    """Return the task of `assay-format-6`, with every kind of prior and column that it added."""

    def predict_values(theta, design):
        level = theta[:, 1:2] * (-theta[:, :1] * design[..., 0]).exp() + design[..., 1]
        return {"level": level, "positives": theta[:, 2:3].expand_as(level)}

    return Task(
        {
            "rate": stats.gamma(3.0, scale=0.2),
            "dose": 4.0,
            ("active", "inactive"): distributions.Dirichlet(torch.tensor([2.0, 3.0])),
        },
        predict_values,
        [[hours, well] for hours in (1.0, 2.0, 4.0) for well in (0, 1)],
        {"level": CensoredNoise(GaussianNoise(0.5), lower=1.0), "positives": BinomialNoise(10)},
        design_names=["hours", "well"],
        measured_names=["level", "positives"],
        categories={"well": ["north", "south"]},
    )


def create_mixed_prior():
    """Return marginals of which commit 816bd10 maps only the last two exactly to a normal."""
    ones = torch.ones(1)
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(torch.tensor([[0.3, 0.7]])),
        distributions.Normal(torch.tensor([[-2.0, 1.0]]), torch.tensor([[0.5, 1.0]])),
    )
    return [
        distributions.Gamma(2 * ones, 3 * ones),
        distributions.Beta(2 * ones, 5 * ones),
        distributions.StudentT(3 * ones, ones, 2 * ones),
        distributions.HalfNormal(2 * ones),
        mixture,
        distributions.Exponential(2 * ones),
        distributions.HalfCauchy(ones),
        distributions.Laplace(ones, ones),
        distributions.Weibull(2 * ones, 1.5 * ones),
        distributions.Gumbel(ones, 2 * ones),
        distributions.LogNormal(0 * ones, ones),
        distributions.Uniform(-ones, 3 * ones),
    ]


def create_embedding_net():
    """Return a net for x of shape (B, 2, 3), with weights and running statistics."""
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4))


def sample_times(set_count, row_count):
    return 2 * torch.rand(set_count, row_count, 1) - 1


def simulate_noisy_line(theta, times):
    return theta[:, :1] + theta[:, 1:] * times[..., 0] + 0.3 * torch.randn(times.shape[:2])


def create_stochastic_task():
    return Task(
        create_normal_prior(),
        design=sample_times,
        simulator=simulate_noisy_line,
        num_rows=(2, 5),
        parameter_names=["offset", "slope"],
        design_names=["t"],
        measured_names=["y"],
    )


def create_checkpoint_trainer(theta, x):
    trainer = FMPE_Transformer(
        create_normal_prior(),
        design_columns=1,
        architecture=MUON_ARCHITECTURE,
        show_progress_bars=False,
    )
    return trainer.append_simulations(theta, x)


class StopTraining(Exception):
    """An exception that ends `train` without a final validation or checkpoint, like SIGKILL."""


def record_resumed_weights(trainer, checkpoint):
    """Resume for `RESUMED_STEP_COUNT` steps, and return a sample of each optimizer's weights."""
    adamw_steps = []

    def count_step(optimizer, args, kwargs):
        if isinstance(optimizer, torch.optim.AdamW):  # On one thread, it is the last of a step.
            adamw_steps.append(optimizer)
        if len(adamw_steps) == RESUMED_STEP_COUNT:
            raise StopTraining

    with (
        patch("torch.get_num_threads", return_value=1),
        patch.object(Optimizer, "__init__", autospec=True, side_effect=Optimizer.__init__) as spy,
        register_optimizer_step_post_hook(count_step),
        suppress(StopTraining),
    ):
        trainer.train(checkpoint=checkpoint, resume_training=True)
    samples = []
    for call in spy.call_args_list[-_OPTIMIZER_COUNT:]:
        parameters = [weight for group in call.args[0].param_groups for weight in group["params"]]
        weights = torch.nn.utils.parameters_to_vector(parameters).detach()
        samples.append(weights[:: len(weights) // _MAX_WEIGHT_COUNT + 1])
    return torch.cat(samples)
