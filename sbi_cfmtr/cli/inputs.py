"""The resources that options name: a model with its task, a device and a Dask scheduler."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..data.schema import Schema
from ..exact.refinement import create_surrogate_task
from ..parallel import use_cluster
from ..population.specification import Population
from ..posteriors.model_file import read_model, read_origin
from ..posteriors.set_posterior import SetPosterior
from ..problem.inverse_problem import InverseProblem
from ..tasks.registry import list_tasks
from ..tasks.task import Task
from .task_loading import load_definition, split_definition


@dataclass(frozen=True)
class LoadedModel:
    """The model at `path`, its task if that is known, and any population of that task."""

    path: Path
    posterior: SetPosterior
    task: InverseProblem | None
    population: Population | None = None

    @property
    def schema(self) -> Schema:
        """The task's schema if there is a task, since the model's may lack names."""
        return self.posterior.schema if self.task is None else self.task.schema

    def get_required_task(self) -> InverseProblem:
        """Return the task, or raise a `ValueError` if it is unknown."""
        if self.task is None:
            raise ValueError(
                f"{self.path} does not name a registered task, and a model file never runs a "
                "script. Name it: --task my_model.py:name."
            )
        return self.task

    def resolve_refine(self, *, requested: bool | None) -> bool:
        """Return whether to use the exact posterior: for None, whether there is a likelihood.

        Raises:
            ValueError: If it is `requested`, and there is no task or no likelihood.
        """
        if requested is None:
            return self.task is not None and self.task.has_likelihood
        if requested:
            self.get_required_task().check_likelihood()
        return requested


def load_model(
    path: Path,
    task_name: str | None,
    assignments: list[str] | None,
    device: str,
    *,
    extrapolate: bool = False,
    surrogate_only: bool = False,
) -> LoadedModel:
    """Load a model with the task `task_name`, by default the one that the file names.

    A model file is untrusted data, so the task that it names is built only if it is registered.
    Each of `assignments`, NAME=VALUE, is an argument of the task. With `surrogate_only`, the
    model's surrogate replaces the task's `forward`, which is then never called.
    """
    check_device(device)
    origin = read_origin(path) or {}
    task = None
    population = None
    if origin.get("name") in list_tasks() and task_name in (None, origin["name"]):
        definition = load_definition(origin["name"], assignments, origin["arguments"])
        task, population = split_definition(definition)
    elif task_name is not None:
        task, population = split_definition(load_definition(task_name, assignments))
    elif assignments:
        raise ValueError("--set needs a task. Name it with --task.")
    surrogate_only = surrogate_only and population is None  # `infer` rejects the combination.
    posterior = load_compatible_posterior(
        path,
        task,
        task_name,
        device,
        extrapolate=extrapolate,
        surrogate_only=surrogate_only,
        allow_other_prior=True,
    )
    model = LoadedModel(path, posterior, task, population)
    if surrogate_only:
        return replace(model, task=create_surrogate_task(posterior, model.get_required_task()))
    return model


def load_compatible_posterior(
    path: Path,
    task: Task | None,
    task_name: str | None,
    device: str,
    *,
    extrapolate: bool = False,
    surrogate_only: bool = False,
    allow_other_prior: bool = False,
) -> SetPosterior:
    """Load a model, and check that it has the names of `task` and by default its prior.

    Raises:
        ValueError: If it does not. The message names `path` and `task_name`.
    """
    try:
        prior = None if task is None else task.get_prior()
        estimator, surrogate = read_model(path, prior, allow_other_prior=allow_other_prior)
        posterior = SetPosterior(estimator.to(device), extrapolate=extrapolate, surrogate=surrogate)
        if task is not None:
            # A task without `measured_names` solves its model to find them.
            named_task = create_surrogate_task(posterior, task) if surrogate_only else task
            named_task.schema.check_same_names(posterior.schema)
    except ValueError as error:
        context = f"{path}, with --task {task_name}" if task_name else path
        raise ValueError(f"{context}: {error}") from error
    return posterior


def check_device(device: str) -> None:
    """Raise a `ValueError` if `device` is not available."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use --device {device}: {str(error).splitlines()[0]}") from None


def connect_scheduler(address: str | None) -> AbstractContextManager[object]:
    """Return the context of `use_cluster`, or one without effect if `address` is None."""
    return nullcontext() if address is None else use_cluster(address)
