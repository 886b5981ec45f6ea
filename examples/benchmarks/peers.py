"""The competing methods, configured for sets: sbi's NPE and FMPE, and BayesFlow's flow matching.

Each trains once, is cached under its `name`, and takes NaN-padded sets in natural units.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import OUTPUT_DIRECTORY, load_or_compute, time_call
from sbi.inference import FMPE, NPE
from sbi.neural_nets import FlowMatchingConfig, NSFConfig
from sbi.neural_nets.embedding_nets import (
    CausalCNNEmbedding,
    FCEmbedding,
    PermutationInvariantEmbedding,
)
from torch import Tensor, nn
from torch.distributions import Distribution, MultivariateNormal
from tqdm.auto import tqdm

from sbi_cfmtr import Task
from sbi_cfmtr.training.progress import NullTracker

SBI_METHODS = {"npe": (NPE, NSFConfig), "fmpe": (FMPE, FlowMatchingConfig)}
#: The leakage correction for scoring hundreds of sets. sbi's 10,000 draws cost FMPE ten seconds
#: per set; the error of 300 draws is a few hundredths of a nat, and averages out.
FAST_LEAKAGE_CORRECTION = {
    "leakage_correction_params": {"num_rejection_samples": 300, "max_num_draws": 300}
}
#: The limit on the number of epochs times the number of sets: 300 epochs of 100,000.
MAX_PROCESSED_SET_COUNT = 30_000_000
_SERIES_EPOCH_COUNT = 50
BAYESFLOW_PYTHON = Path(__file__).parents[2] / ".venv-bayesflow/bin/python"


class Standardizer:
    """The z-scoring of each column over all rows.

    The built-in z-scoring of these methods depends on a row's index or includes the padding, which
    breaks the permutation invariance of their embeddings.
    """

    def __init__(self, x: Tensor) -> None:
        rows = x[x.isfinite().all(-1)]
        self.loc = rows.mean(0)
        self.scale = rows.std(0).clamp(min=1e-12)
        self.row_count = x.shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        """Standardize (..., N, F) sets, and pad them to the row count of the training sets."""
        padding = (0, 0, 0, self.row_count - x.shape[-2])
        return torch.nn.functional.pad((x - self.loc) / self.scale, padding, value=torch.nan)

    def mask_padding(self, x: Tensor) -> Tensor:
        """Standardize sets, set their padding to 0, and append a column that is 0 for padding."""
        x = self(x)
        return torch.cat([x.nan_to_num(0.0), x.isfinite().any(-1, keepdim=True)], -1)


def create_sbi_trainer(
    method: str, prior: Distribution, column_count: int, device: str = "cpu"
) -> NPE | FMPE:
    """Create one of sbi's trainers for standardized sets, with its own set embedding."""
    row_net = FCEmbedding(column_count, 64, num_hiddens=64)
    embedding = PermutationInvariantEmbedding(row_net, 64, output_dim=32)
    trainer_class, config_class = SBI_METHODS[method]
    return trainer_class(
        prior,
        config_class(embedding_net=embedding, z_score_condition="none"),
        device=device,
        tracker=NullTracker(),
        show_progress_bars=False,
    )


class SbiModel:
    """One of sbi's methods, with its permutation-invariant embedding and default training."""

    def __init__(self, method: str, name: str, task: Task, theta: Tensor, x: Tensor) -> None:
        self.standardize = Standardizer(x)
        torch.manual_seed(0)
        inference = create_sbi_trainer(method, task.get_prior(), x.shape[-1])
        path = OUTPUT_DIRECTORY / f"{name}.pt"

        def train_model() -> None:
            inference.append_simulations(theta, self.standardize(x), exclude_invalid_x=False)
            torch.save(inference.train(max_num_epochs=MAX_PROCESSED_SET_COUNT // len(theta)), path)

        self.training_seconds = load_or_compute(
            f"{name}-seconds", lambda: time_call(train_model)[1]
        )
        self.posterior = inference.build_posterior(torch.load(path, weights_only=False))

    def time_sampling(self, draw_count: int, x_o: Tensor) -> tuple[Tensor, float]:
        x = self.standardize(x_o)[None]
        return time_call(
            lambda: self.posterior.sample((draw_count,), x=x, show_progress_bars=False)
        )

    @torch.no_grad()
    def log_prob(self, theta: Tensor, x_o: Tensor, **settings: object) -> Tensor:
        """Return the log density. By default it corrects for leakage, and FMPE is adaptive."""
        return self.posterior.log_prob(theta, x=self.standardize(x_o)[None], **settings)

    def score_pairs(self, theta: Tensor, x: Tensor) -> Tensor:
        pairs = tqdm(zip(theta, x, strict=True), "Scoring", len(x), disable=None)
        return torch.cat(
            [
                self.log_prob(true_theta[None], x_o, **FAST_LEAKAGE_CORRECTION)
                for true_theta, x_o in pairs
            ]
        )


class BayesFlowModel:
    """BayesFlow's flow matching, which runs in `bayesflow_worker.py`.

    Like sbi_cfmtr, it is trained in coordinates where the prior is standard normal, so no mass
    leaks. Each row has a padding flag, and each set is also conditioned on its row count.
    """

    training_action = "train"

    def __init__(self, name: str, task: Task, theta: Tensor, x: Tensor) -> None:
        self.standardize = Standardizer(x)
        self.normalizer = task.normalizer
        self.model_path = OUTPUT_DIRECTORY / f"{name}.keras"
        self.training_seconds = load_or_compute(
            f"{name}-seconds",
            lambda: float(self._call_worker(self.training_action, x, theta)["seconds"]),
        )

    def _call_worker(
        self, action: str, x: Tensor, theta: Tensor | None = None, **extra_fields: int
    ) -> dict:
        if not BAYESFLOW_PYTHON.exists():
            raise SystemExit("BayesFlow needs a separate environment: run `make bayesflow-env`.")
        x = self.standardize.mask_padding(x)
        request = {"summary_variables": x, "inference_conditions": x[..., -1:].sum(1).sqrt()}
        if theta is not None:
            request["inference_variables"] = self.normalizer.to_normal(theta)
        with tempfile.TemporaryDirectory() as directory:
            request_path = Path(directory, "request.npz")
            response_path = Path(directory, "response.npz")
            np.savez(request_path, **request, **extra_fields)
            script_path = Path(__file__).with_name("bayesflow_worker.py")
            arguments = [action, self.model_path, request_path, response_path]
            subprocess.run([BAYESFLOW_PYTHON, script_path, *arguments], check=True)
            return {key: torch.from_numpy(value) for key, value in np.load(response_path).items()}

    def time_sampling(self, draw_count: int, x_o: Tensor) -> tuple[Tensor, float]:
        response = self._call_worker("sample", x_o[None], count=draw_count)
        return self.normalizer.to_theta(response["draws"].float()), float(response["seconds"])

    def score_pairs(self, theta: Tensor, x: Tensor) -> Tensor:
        log_q = self._call_worker("score", x, theta)["log_q"].flatten()
        return log_q - self.normalizer.compute_log_jacobian(self.normalizer.to_normal(theta))


class BayesFlowSeriesModel(BayesFlowModel):
    """BayesFlow's coupling flow with its `TimeSeriesNetwork`, for sets whose rows are ordered."""

    training_action = "train-series"


class SbiSeriesModel:
    """sbi's NPE with its causal convolutions, for sets whose rows are ordered.

    It is trained in coordinates where the prior is standard normal, so no mass leaks. The
    convolutions are averaged over the rows, as suits information that adds over them.
    """

    def __init__(self, name: str, task: Task, theta: Tensor, x: Tensor) -> None:
        self.standardize = Standardizer(x)
        self.normalizer = task.normalizer
        path = OUTPUT_DIRECTORY / f"{name}.pt"
        self.training_seconds = load_or_compute(
            f"{name}-seconds", lambda: time_call(lambda: self._train_model(theta, x, path))[1]
        )
        self.estimator = torch.load(path, weights_only=False).eval()

    def _train_model(self, theta: Tensor, x: Tensor, path: Path) -> None:
        torch.manual_seed(0)
        channels = self.standardize.mask_padding(x).mT.contiguous()
        _, channel_count, row_count = channels.shape
        embedding = CausalCNNEmbedding(
            (row_count,),
            channel_count,
            out_channels_per_layer=[32] * 4,
            num_conv_layers=4,
            pool_kernel_size=row_count,
            aggregator=nn.Sequential(nn.Flatten(), FCEmbedding(32, 32, num_hiddens=64)),
        )
        parameter_count = theta.shape[1]
        inference = NPE(
            MultivariateNormal(torch.zeros(parameter_count), torch.eye(parameter_count)),
            NSFConfig(embedding_net=embedding, z_score_condition="none"),
            tracker=NullTracker(),
            show_progress_bars=False,
        )
        inference.append_simulations(self.normalizer.to_normal(theta).float(), channels)
        estimator = inference.train(
            training_batch_size=128, learning_rate=2e-3, max_num_epochs=_SERIES_EPOCH_COUNT
        )
        torch.save(estimator, path)

    @torch.no_grad()
    def score_pairs(self, theta: Tensor, x: Tensor) -> Tensor:
        z = self.normalizer.to_normal(theta)
        log_q = self.estimator.log_prob(z[None].float(), self.standardize.mask_padding(x).mT)[0]
        return log_q - self.normalizer.compute_log_jacobian(z)
