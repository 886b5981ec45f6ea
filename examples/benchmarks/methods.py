"""A common interface to the amortized methods, each trained once and cached."""

from typing import NamedTuple, Protocol

from common import load_or_train_from_task, load_or_train_model, time_call
from peers import SBI_METHODS, BayesFlowModel, SbiModel
from torch import Tensor

from sbi_cfmtr import FMPE_Transformer, SetPosterior, Task

PLUGIN_METHODS = {"task": "ours, from the task", "stored": "ours, stored"}
PEER_METHODS = {"npe": "sbi's NPE", "fmpe": "sbi's FMPE", "bayesflow": "BayesFlow"}
LABELS = PLUGIN_METHODS | PEER_METHODS
#: A `solver` whose discretization error is negligible.
ACCURATE_SOLVER = 24


class Run(NamedTuple):
    """A method and its training budget. Only the methods of this plugin use `steps`."""

    method: str
    solve_count: int
    steps: int | None = None

    @property
    def name(self) -> str:
        """The stem of the run's file names."""
        suffix = f"-{self.steps}" if self.steps and self.method in PLUGIN_METHODS else ""
        return f"{self.method}-{self.solve_count}{suffix}"


class TrainedModel(Protocol):
    """The interface through which the benchmarks use every method."""

    training_seconds: float

    def time_sampling(self, draw_count: int, x_o: Tensor) -> tuple[Tensor, float]:
        """Return draws for one set, and the CPU seconds that they took."""

    def score_pairs(self, theta: Tensor, x: Tensor) -> Tensor:
        """Return the normalized log density of each θ given its set."""


class PluginModel:
    """A `TrainedModel` of sbi_cfmtr."""

    def __init__(self, posterior: SetPosterior, training_seconds: float) -> None:
        self.posterior = posterior
        self.training_seconds = training_seconds

    def time_sampling(self, draw_count: int, x_o: Tensor) -> tuple[Tensor, float]:
        return time_call(
            lambda: self.posterior.sample((draw_count,), x_o, show_progress_bars=False)
        )

    def log_prob(self, theta: Tensor, x_o: Tensor) -> Tensor:
        return self.posterior.log_prob(theta, x_o)

    def score_pairs(self, theta: Tensor, x: Tensor) -> Tensor:
        return self.posterior.log_prob_batched(theta, x, solver=ACCURATE_SOLVER)[0]


def load_or_train_method(run: Run, task_name: str, task: Task) -> TrainedModel:
    """Return the cached model of `run`. All methods except "task" train on identical sets."""
    if run.method == "task":
        return PluginModel(*load_or_train_from_task(task_name, task, run.solve_count, run.steps))
    cache_key = f"{task_name}-{run.name}"
    theta, x = task.get_data(run.solve_count, seed=0)
    if run.method in SBI_METHODS:
        return SbiModel(run.method, cache_key, task, theta, x)
    if run.method == "bayesflow":
        return BayesFlowModel(cache_key, task, theta, x)
    inference = FMPE_Transformer(
        task.get_prior(), design_columns=len(task.design_names), show_progress_bars=False
    )
    posterior, seconds = load_or_train_model(
        cache_key, lambda: inference.append_simulations(theta, x), run.steps
    )
    return PluginModel(posterior, seconds)
