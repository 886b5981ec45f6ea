"""The commands and the entry point.

Each command imports its implementation when it runs, so that `--help` and errors in `--out` do
not wait for the import of torch.
"""

import io
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from . import options
from .errors import FIT_REMEDIES, format_error, use_remedies
from .option_groups import (
    DEFAULT_SIMULATION_COUNT,
    PopulationOptions,
    SimulationOptions,
    TableFormat,
    TableOptions,
    TrainingOptions,
)
from .outputs import OutputFiles, create_report_outputs, reserve_optional_outputs
from .solve_store import check_continuable, get_solve_store_path

_CHECK_FAILED_STATUS = 3
_INTERRUPTED_STATUS = 130
_DEFAULT_COUNT_HELP = f"By default {DEFAULT_SIMULATION_COUNT:,}, or that of an existing store."

app = typer.Typer(
    help="Posteriors from any set of measurements.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="The figure; by default a new demo.png.")] = None,
    steps: Annotated[int, Option(min=1, help="The number of training steps.")] = 1000,
    num_simulations: Annotated[
        int, Option(min=2, help="The number of simulations.")
    ] = DEFAULT_SIMULATION_COUNT,
    seed: options.Seed = 0,
    force: options.Force = False,
) -> None:
    """Train on the SEIR epidemic, then infer its rates from 4 and from 8 measurements."""
    from .demo import run_demo

    run_demo(out, step_count=steps, simulation_count=num_simulations, seed=seed, force=force)


@app.command()
def tasks(
    task: Annotated[str | None, Argument(help="The task to describe.")] = None,
    arguments: options.TaskArguments = None,
) -> None:
    """List the registered tasks, or show the parameters and columns of one."""
    from ..tasks.registry import list_tasks
    from .task_loading import describe_definition, load_definition

    if task is None:
        print("\n".join(list_tasks()))
    else:
        print(describe_definition(load_definition(task, arguments)))


@app.command()
def fit(
    context: Context,
    task: options.TaskName,
    data: options.TablePath,
    out: options.ReportDirectory,
    predict: options.Predict = None,
    arguments: options.TaskArguments = None,
    group: options.Group = None,
    sheet: options.Sheet = None,
    origin: options.Origin = None,
    unit: options.Unit = None,
    date_order: options.DateOrder = None,
    quantity: options.Quantity = None,
    value: options.Value = None,
    surrogate: options.Surrogate = None,
    max_solves: Annotated[
        int, Option(min=1, help="The sampler's largest number of solves for each set.")
    ] = 20_000_000,
    num_samples: options.SampleCount = 2000,
    seed: options.Seed = 0,
    workers: options.Workers = 1,
    scheduler: options.Scheduler = None,
    force: Annotated[
        bool, Option("--force", help="Replace existing output, and discard stored solves.")
    ] = False,
) -> None:
    """Compute the posterior for a table without training, check it, and write a report."""
    table_format = TableFormat(origin, unit, date_order, quantity, value)
    outputs = create_report_outputs(out, predict, force=force)
    check_continuable(outputs)
    with outputs.reserve(), use_remedies(FIT_REMEDIES):
        from ..report.fitting import FitSettings
        from .inference_commands import check_fittable, run_fit
        from .inputs import connect_scheduler
        from .task_loading import load_definition, split_definition

        table = TableOptions(path=data, group_column=group, sheet=sheet, format=table_format)
        loaded_task, population = split_definition(load_definition(task, arguments))
        check_fittable(loaded_task, task)
        if population is not None:
            from .population_commands import run_population

            options.refuse_for_population(context)
            run_options = PopulationOptions(predict, num_samples, seed, workers, scheduler)
            run_population(population, None, table, outputs, {"Task": Path(task).name}, run_options)
            return
        settings = FitSettings(
            sample_count=num_samples,
            seed=seed,
            worker_count=workers,
            surrogate=surrogate,
            max_solve_count=max_solves,
            store_path=get_solve_store_path(outputs),
        )
        with connect_scheduler(scheduler):
            run_fit(loaded_task, task, table, outputs, settings, predict_path=predict)


@app.command()
def simulate(
    task: options.TaskName,
    out: Annotated[Path, Option(help="The store: a directory with no other files.")],
    num_simulations: Annotated[
        int | None, Option(min=1, help=f"The total number. {_DEFAULT_COUNT_HELP}")
    ] = None,
    arguments: options.TaskArguments = None,
    seed: options.StoredSeed = None,
    workers: options.Workers = 1,
    scheduler: options.Scheduler = None,
    timeout: options.Timeout = None,
    resume: Annotated[bool, Option("--resume", help="Complete or extend the store.")] = False,
) -> None:
    """Simulate a task into a store that `train --simulations` reads."""
    from .task_loading import load_task
    from .training_commands import run_simulate

    simulation_options = SimulationOptions(
        simulation_count=num_simulations,
        seed=seed,
        worker_count=workers,
        scheduler=scheduler,
        timeout=timeout,
    )
    run_simulate(load_task(task, arguments), out, simulation_options, resume=resume)


@app.command()
def train(
    task: options.TaskName,
    out: Annotated[Path, Option(help="The model file.")],
    num_simulations: Annotated[int | None, Option(min=2, help=_DEFAULT_COUNT_HELP)] = None,
    steps: Annotated[
        int | None, Option(min=1, help="By default, it grows with the number of simulations.")
    ] = None,
    simulations: Annotated[
        Path | None, Option(help="A store to train on; by default a new OUT.simulations.")
    ] = None,
    pretrained: Annotated[
        Path | None, Option(help="A model to fine-tune, instead of new weights.")
    ] = None,
    arguments: options.TaskArguments = None,
    seed: options.StoredSeed = None,
    device: options.Device = "cpu",
    subspace: Annotated[
        bool, Option("--subspace", help="For fields: learn only the informed directions.")
    ] = False,
    workers: options.Workers = 1,
    scheduler: options.Scheduler = None,
    timeout: options.Timeout = None,
    allow_lost: Annotated[
        bool, Option("--allow-lost", help="Train although solves timed out or crashed.")
    ] = False,
    log_dir: Annotated[Path | None, Option(help="Write the losses here, for TensorBoard.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue an earlier run.")] = False,
    force: options.Force = False,
) -> None:
    """Simulate, train one network for all sets of a task, and save it."""
    outputs = OutputFiles(out.parent, [out.name], force=force or resume)
    outputs.check_writable()
    if not force:
        outputs.check_not_replaced(pretrained)
    from .task_loading import load_task
    from .training_commands import run_train

    simulation_options = SimulationOptions(
        simulation_count=num_simulations,
        seed=seed,
        worker_count=workers,
        scheduler=scheduler,
        timeout=timeout,
    )
    training_options = TrainingOptions(
        task_name=task,
        store_path=simulations,
        pretrained_path=pretrained,
        step_count=steps,
        device=device,
        subspace=subspace,
        allow_lost=allow_lost,
        log_directory=log_dir,
        resume=resume,
        force=force,
    )
    run_train(load_task(task, arguments), outputs, simulation_options, training_options)


@app.command()
def infer(
    context: Context,
    model: options.ModelPath,
    data: options.TablePath,
    out: options.ReportDirectory,
    predict: options.Predict = None,
    task: options.OptionalTaskName = None,
    arguments: options.TaskArguments = None,
    group: options.Group = None,
    sheet: options.Sheet = None,
    origin: options.Origin = None,
    unit: options.Unit = None,
    date_order: options.DateOrder = None,
    quantity: options.Quantity = None,
    value: options.Value = None,
    refine: options.Refine = None,
    surrogate: options.Surrogate = None,
    surrogate_only: Annotated[
        bool, Option("--surrogate-only", help="Never solve the model. The result is approximate.")
    ] = False,
    extrapolate: Annotated[
        bool, Option("--extrapolate", help="Accept sets outside the network's training range.")
    ] = False,
    num_samples: options.SampleCount = 2000,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    workers: options.Workers = 1,
    scheduler: options.Scheduler = None,
    force: options.Force = False,
) -> None:
    """Compute the posterior for a table of measurements, check it, and write a report."""
    table_format = TableFormat(origin, unit, date_order, quantity, value)
    if surrogate_only and False in (refine, surrogate):
        raise ValueError("--surrogate-only cannot be combined with --no-refine or --no-surrogate.")
    outputs = create_report_outputs(out, predict, force=force)
    with outputs.reserve():
        from .inference_commands import run_infer
        from .inputs import connect_scheduler, load_model

        loaded_model = load_model(
            model, task, arguments, device, extrapolate=extrapolate, surrogate_only=surrogate_only
        )
        table = TableOptions(path=data, group_column=group, sheet=sheet, format=table_format)
        if (population := loaded_model.population) is not None:
            from .population_commands import run_population

            options.refuse_for_population(context)
            run_options = PopulationOptions(predict, num_samples, seed, workers, scheduler)
            metadata = {"Model": model.name}
            run_population(
                population, loaded_model.posterior, table, outputs, metadata, run_options
            )
            return
        with connect_scheduler(scheduler):
            run_infer(
                loaded_model,
                table,
                outputs,
                predict_path=predict,
                refine=refine,
                surrogate="only" if surrogate_only else surrogate,
                sample_count=num_samples,
                seed=seed,
                worker_count=workers,
            )


@app.command()
def check(
    model: options.ModelPath,
    data: Annotated[
        Path | None, Argument(help="Simulate at this table's design, not at random ones.")
    ] = None,
    task: options.OptionalTaskName = None,
    arguments: options.TaskArguments = None,
    out: Annotated[Path | None, Option(help="A directory for calibration.csv and .png.")] = None,
    group: Annotated[str | None, Option(help="Each value of this column is a design.")] = None,
    sheet: options.Sheet = None,
    origin: options.Origin = None,
    unit: options.Unit = None,
    date_order: options.DateOrder = None,
    quantity: options.Quantity = None,
    value: options.Value = None,
    num_sets: Annotated[
        int, Option(min=100, max=100_000, help="The number of simulated sets.")
    ] = 1000,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    force: options.Force = False,
) -> None:
    """Test the network's calibration on new simulations. The exit status is 3 if it fails."""
    table_format = TableFormat(origin, unit, date_order, quantity, value)
    if data is None and (group or sheet or any(table_format)):
        raise ValueError("Options such as --group and --sheet need a table: check MODEL DATA.")
    table = (
        None
        if data is None
        else TableOptions(path=data, group_column=group, sheet=sheet, format=table_format)
    )
    file_names = ["calibration.csv", "calibration.png"]
    with reserve_optional_outputs(out, file_names, force=force) as outputs:
        from .inference_commands import run_check
        from .inputs import load_model

        loaded_model = load_model(model, task, arguments, device)
        if not run_check(loaded_model, table, outputs, set_count=num_sets, seed=seed):
            raise typer.Exit(_CHECK_FAILED_STATUS)


@app.command()
def design(
    model: options.ModelPath,
    data: Annotated[Path | None, Argument(help="The existing measurements, if any.")] = None,
    task: options.OptionalTaskName = None,
    arguments: options.TaskArguments = None,
    candidates: Annotated[
        Path | None, Option(help="A table of designs; by default up to 400 from the task.")
    ] = None,
    choose: Annotated[int, Option(min=1, help="The number of designs to measure together.")] = 1,
    parameters: Annotated[
        list[str] | None,
        Option(help="The parameters to learn about, separated by commas; by default all."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="A directory for gain.csv, gain.png and chosen.csv.")
    ] = None,
    sheet: options.Sheet = None,
    origin: options.Origin = None,
    unit: options.Unit = None,
    date_order: options.DateOrder = None,
    quantity: options.Quantity = None,
    value: options.Value = None,
    refine: options.Refine = None,
    surrogate: options.Surrogate = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    force: options.Force = False,
) -> None:
    """Select the next measurements by their expected information gain."""
    table_format = TableFormat(origin, unit, date_order, quantity, value)
    table = None if data is None else TableOptions(path=data, sheet=sheet, format=table_format)
    candidate_table = TableOptions(path=candidates, format=table_format) if candidates else None
    if data is None and candidates is None and any(table_format):
        raise ValueError("Options such as --origin need a table: DATA or --candidates.")
    file_names = ["gain.csv", "gain.png", "chosen.csv"]
    with reserve_optional_outputs(out, file_names, force=force) as outputs:
        from .inference_commands import run_design
        from .inputs import load_model

        run_design(
            load_model(model, task, arguments, device),
            table,
            outputs,
            candidate_table=candidate_table,
            design_count=choose,
            parameters=parameters,
            refine=refine,
            surrogate=surrogate,
            seed=seed,
        )


def main() -> None:
    """Run the command. Warnings and errors take one line, unless SBI_CFMTR_DEBUG is set."""
    # Read when torch is imported. Threads that spin instead are very slow on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a name's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get("SBI_CFMTR_DEBUG"):
        app()  # In this mode Typer exits the process itself.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {format_error(message)}\n"
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except typer.Abort:
        sys.exit(_INTERRUPTED_STATUS)
    except Exception as error:
        sys.exit(f"Error: {format_error(error)}")
