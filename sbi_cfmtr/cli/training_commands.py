"""The commands `simulate` and `train`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed
from torch.utils.tensorboard import SummaryWriter

from ..inference.pretrained import PretrainedModel
from ..inference.trainer import FMPE_Transformer
from ..posteriors.model_file import read_provenance
from ..posteriors.set_posterior import SetPosterior
from ..priors import MAX_PARAMETERS
from ..sbi_compat.tracking import TensorBoardTracker
from ..simulation.store import SimulationStore
from ..surrogates.forward_surrogate import ForwardSurrogate
from ..tasks.task import Task
from ..training.distributed import Ranks
from .inputs import check_device, load_compatible_posterior
from .option_groups import SimulationOptions, TrainingOptions
from .outputs import OutputFiles
from .provenance import Provenance
from .resume import check_model_is_current
from .stores import fill_store, prepare_training_store

#: The other ranks wait while rank 0 simulates.
_RANK_TIMEOUT = timedelta(days=7)


def run_simulate(task: Task, store_path: Path, options: SimulationOptions, *, resume: bool) -> None:
    """Create a store or, with `resume`, complete or extend one."""
    store = SimulationStore(store_path)
    if len(store) > 0 and not resume:
        raise FileExistsError(
            f"{store_path} holds simulations. Pass --resume to complete or extend the store."
        )
    print(fill_store(store, task, options))


def run_train(
    task: Task,
    outputs: OutputFiles,
    simulation_options: SimulationOptions,
    options: TrainingOptions,
) -> None:
    """Simulate into a store, train from it with checkpoints, and save the model.

    Under torchrun, every rank trains, and rank 0 alone simulates and writes files.
    """
    check_device(options.device)
    parameter_count = len(task.parameter_names)
    if parameter_count > MAX_PARAMETERS and not (options.subspace or options.pretrained_path):
        raise ValueError(
            f"With {parameter_count} parameters, over {MAX_PARAMETERS}, pass --subspace."
        )
    pretrained, pretrained_digest = _load_pretrained(task, options)
    (model_path,) = outputs.paths
    store = SimulationStore(options.store_path or f"{model_path}.simulations")
    checkpoint_path = Path(f"{model_path}.checkpoint")
    with _join_process_group(options.device) as (ranks, device), ExitStack() as stack:
        is_main_rank = ranks.rank == 0
        is_finished = False
        if is_main_rank:
            stack.enter_context(outputs.reserve())
            keeps_model = options.resume and not options.force
            is_finished = keeps_model and model_path.is_file() and not checkpoint_path.exists()
            if is_finished:
                check_model_is_current(
                    model_path, task, store, simulation_options, options, pretrained_digest
                )
                print(f"{model_path} is finished, and stays as it is. --force retrains it.")
            else:
                store_options = _select_store_seed(store, simulation_options, options)
                prepare_training_store(store, checkpoint_path, task, store_options, options)
        if ranks.all_gather(is_finished)[0]:
            return
        tracker = None
        if is_main_rank and options.log_directory is not None:
            tracker = TensorBoardTracker(SummaryWriter(options.log_directory))
        inference = FMPE_Transformer.from_store(
            task,
            store,
            subspace=options.subspace or None,
            pretrained=pretrained,
            device=device,
            tracker=tracker,
        )
        # This precedes training, during which another process may extend the store.
        provenance = Provenance.from_store(task, store) if is_main_rank else None
        seed = simulation_options.seed
        inference.train(
            steps=options.step_count,
            seed=seed if checkpoint_path.exists() else seed or 0,
            allow_lost=options.allow_lost,
            checkpoint=checkpoint_path,
            resume_training=True,
            distributed=ranks.world_size > 1,
        )
        if not inference.finished:
            raise KeyboardInterrupt
        if provenance is not None:
            posterior = _save_model(
                inference, model_path, provenance, pretrained_digest, subspace=options.subspace
            )
            checkpoint_path.unlink(missing_ok=True)
            if task.has_likelihood:
                print(_describe_surrogate(posterior.surrogate))
            validation_loss = inference.summary["best_validation_loss"][-1]
            print(f"Wrote {model_path}. Validation loss: {validation_loss:.3f}")


def _load_pretrained(
    task: Task, options: TrainingOptions
) -> tuple[SetPosterior | None, str | None]:
    """Return the model of `--pretrained` and its digest, after checking it against `task`."""
    if (path := options.pretrained_path) is None:
        return None, None
    posterior = load_compatible_posterior(path, task, options.task_name, "cpu")
    model = PretrainedModel(posterior, task.get_prior())
    model.check_settings(None, options.subspace or None)
    model.check_task(task)
    return posterior, model.compute_digest()


def _select_store_seed(
    store: SimulationStore, simulation_options: SimulationOptions, options: TrainingOptions
) -> SimulationOptions:
    """Give a new store for fine-tuning another default seed than the pretrained model's store."""
    has_seed = simulation_options.seed is not None or (options.resume and store.exists())
    if options.pretrained_path is None or has_seed:
        return simulation_options
    header = read_provenance(options.pretrained_path) or {}
    return replace(simulation_options, seed=header.get("store_seed", 0) + 1)


def _describe_surrogate(surrogate: ForwardSurrogate | None) -> str:
    if surrogate is None:
        return "The model file has no surrogate, so exact answers will solve the model directly."
    return (
        f"The surrogate's error on {surrogate.error.solve_count:,} held-out solves is "
        f"{surrogate.error.rms:.2g} standard deviations of the noise."
    )


def _save_model(
    inference: FMPE_Transformer,
    path: Path,
    provenance: Provenance,
    pretrained_digest: str | None,
    *,
    subspace: bool,
) -> SetPosterior:
    settings = inference.training_settings
    assert settings is not None
    provenance = provenance.add_training_options(
        step_count=settings.step_count,
        seed=settings.seed,
        subspace=subspace,
        pretrained_digest=pretrained_digest,
    )
    posterior = inference.build_posterior()
    posterior.save(path, provenance=provenance.to_header())
    return posterior


@contextmanager
def _join_process_group(device: str) -> Iterator[tuple[Ranks, str]]:
    """Join the process group if torchrun started this process, and yield the rank's device."""
    if not distributed.is_torchelastic_launched():
        yield Ranks(), device
        return
    if device == "cuda":
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    distributed.init_process_group("gloo" if device == "cpu" else "nccl", timeout=_RANK_TIMEOUT)
    try:
        yield Ranks.from_process_group(), device
    finally:
        distributed.destroy_process_group()
