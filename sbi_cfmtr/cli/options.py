"""The declarations of the arguments and options that several commands have."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

_TASK_HELP = "A registered name, or my_model.py:name, which may be a Population."
_DATES_PANEL = "Dates and long form"
#: The options of `fit` and `infer` that only the samplers of single sets read.
_SINGLE_SET_OPTIONS = (
    "refine",
    "surrogate",
    "surrogate_only",
    "extrapolate",
    "max_solves",
    "device",
)

TaskName = Annotated[str, Argument(metavar="TASK", help=_TASK_HELP)]
ModelPath = Annotated[Path, Argument(help="A file that `train` wrote.")]
TablePath = Annotated[Path, Argument(help="The measurements: CSV, TSV or xlsx.")]
ReportDirectory = Annotated[
    Path, Option(help="The directory for summary.csv, posterior.nc and report.html.")
]
Group = Annotated[
    str | None, Option(help="The column of group labels. A Task fits each separately.")
]
SampleCount = Annotated[int, Option(min=100, help="The number of draws for each set.")]
OptionalTaskName = Annotated[
    str | None, Option("--task", help=f"{_TASK_HELP} By default the model's task, if registered.")
]
TaskArguments = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="An argument of the task, such as noise_sd=0.02."),
]
Seed = Annotated[int, Option(min=0, help="The random seed.")]
StoredSeed = Annotated[
    int | None, Option(min=0, help="The random seed. By default 0, or that of a resumed run.")
]
Workers = Annotated[int, Option(help="The number of worker processes; -1 for one on each core.")]
Scheduler = Annotated[str | None, Option(help="Solve on the Dask cluster at this address.")]
Timeout = Annotated[float | None, Option(help="The time limit of one solve, in seconds.")]
Device = Annotated[str, Option(help="The network's device, such as cpu or cuda.")]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook, if several have the columns.")]
Origin = Annotated[
    str | None,
    Option(
        help="The date or clock time of time 0, as in 2024-03-01.", rich_help_panel=_DATES_PANEL
    ),
]
Unit = Annotated[
    str | None,
    Option(help="The model's unit of time, such as hours or days.", rich_help_panel=_DATES_PANEL),
]
DateOrder = Annotated[
    Literal["dmy", "mdy", "ymd"] | None,
    Option(help="The order in dates such as 01/03/2024.", rich_help_panel=_DATES_PANEL),
]
Quantity = Annotated[
    str | None,
    Option(help="The column that names each row's quantity.", rich_help_panel=_DATES_PANEL),
]
Value = Annotated[
    str | None,
    Option(help="The column that holds each quantity's value.", rich_help_panel=_DATES_PANEL),
]
Predict = Annotated[
    Path | None,
    Option(metavar="TABLE", help="Predict at these designs; adds predictions.csv and .png."),
]
Force = Annotated[bool, Option("--force", help="Replace existing output.")]
Surrogate = Annotated[
    bool | None, Option(help="Try a surrogate of the model. By default, if a solve is slow.")
]
Refine = Annotated[
    bool | None, Option(help="Use the exact posterior. By default, if there is a likelihood.")
]


def refuse_for_population(context: Context) -> None:
    """Raise a `ValueError` if the command sets an option that has no effect on a `Population`."""
    flags = [
        (option.secondary_opts if context.params[option.name] is False else option.opts)[0]
        for option in context.command.params
        if option.name in _SINGLE_SET_OPTIONS and context.params[option.name] != option.default
    ]
    if flags:
        raise ValueError(
            f"A Population does not take {' or '.join(flags)}. Omit that, or name the Task to fit "
            "each group separately."
        )
