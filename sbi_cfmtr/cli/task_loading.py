"""Tasks as the command line names them. This is the only module that runs a user's script."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

from ..tasks.registry import get_task

if TYPE_CHECKING:  # Listing the tasks must not import torch.
    from ..population.specification import Population
    from ..tasks.task import Task

_MAX_LISTED_NAME_COUNT = 20


def load_task(task_name: str, assignments: list[str] | None) -> Task:
    """Build a task as `load_definition` does. A `Population` gives its task."""
    return split_definition(load_definition(task_name, assignments))[0]


def split_definition(definition: Task | Population) -> tuple[Task, Population | None]:
    """Return the task of `definition`, and `definition` itself if that is a `Population`."""
    from ..population.specification import Population

    if isinstance(definition, Population):
        return cast("Task", definition.task), definition
    return definition, None


def load_definition(
    task_name: str,
    assignments: list[str] | None,
    stored_arguments: Mapping[str, object] | None = None,
) -> Task | Population:
    """Build a task or a population.

    Args:
        task_name: A registered name, or `file.py:name`, where `name` is a `Task`, a
            `Population`, or a function that returns one.
        assignments: The task's arguments, each as NAME=VALUE.
        stored_arguments: Arguments that `assignments` override.
    """
    arguments = dict(stored_arguments or {}) | dict(map(_parse_assignment, assignments or ()))
    script, _, attribute_name = task_name.rpartition(":")
    try:
        if task_name.endswith(".py"):
            return _load_script_task(Path(task_name), "", arguments)
        if script:
            return _load_script_task(Path(script), attribute_name, arguments)
        return get_task(task_name, **arguments)
    except TypeError as error:
        raise ValueError(f"Cannot create the task {task_name}: {error}") from None


def describe_definition(definition: Task | Population) -> str:
    """Return lines that list the parameters, and the columns that a table needs."""
    task, population = split_definition(definition)
    schema = task.schema
    min_row_count, max_row_count = task.num_rows
    entries = {
        "Parameters": [
            f"{name} (fixed)" if is_fixed else name
            for name, is_fixed in zip(schema.parameters, task.normalizer.is_fixed, strict=True)
        ],
        "Design columns": [
            f"{name} (constant)" if name in schema.constant else name for name in schema.design
        ],
        **{f"Labels of {name}": labels for name, labels in schema.categories.items()},
        "Measured columns": schema.measured,
        **{
            f"Limits of {name}": [
                f"{side} {limit}"
                for side, limit in [("lower", limits.lower), ("upper", limits.upper)]
                if limit is not None
            ]
            for name, limits in schema.limits.items()
        },
        "Rows in a set": [f"{min_row_count} to {max_row_count}"],
        "Likelihood": ["known" if task.has_likelihood else "none"],
    }
    if population is not None:
        entries["Varying between groups"] = population.varying_names
        entries["Covariate columns"] = population.covariate_names or ["none"]
    return "\n".join(
        f"{label}: {', '.join(names) if len(names) <= _MAX_LISTED_NAME_COUNT else len(names)}"
        for label, names in entries.items()
    )


def _parse_assignment(assignment: str) -> tuple[str, object]:
    """Parse NAME=VALUE. A value that is not a Python literal is a string."""
    name, separator, text = assignment.partition("=")
    if not separator:
        raise ValueError(f"--set takes NAME=VALUE; got {assignment!r}.")
    try:
        return name.strip(), ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return name.strip(), text


def _load_script_task(
    path: Path, attribute_name: str, arguments: Mapping[str, object]
) -> Task | Population:
    import cloudpickle

    from ..population.specification import Population
    from ..tasks.task import Task

    spec = importlib.util.spec_from_file_location(f"_task_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"There is no Python file at {path}.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(path.resolve().parent))  # Python does the same for a script.
    cloudpickle.register_pickle_by_value(module)  # Workers get its code, and do not run it again.
    try:
        spec.loader.exec_module(module)
        attribute = getattr(module, attribute_name, None)
        task = attribute(**arguments) if callable(attribute) else attribute
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == spec.origin]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else path
        raise ValueError(f"{location}: {type(error).__name__}: {error}") from error
    if not isinstance(task, Task | Population):
        problem = "needs a name"
        if attribute_name:
            problem = f"has no Task, Population or function for one named {attribute_name!r}"
        names = [
            name
            for name, value in vars(module).items()
            if isinstance(value, Task | Population) or _is_possible_factory(value, module)
        ]
        raise ValueError(f"{path} {problem}. Write {path}:NAME, with one of {names}.")
    if arguments and not callable(attribute):
        kind = "Task" if isinstance(task, Task) else "Population"
        raise ValueError(
            f"--set needs a function that returns a {kind}, but {attribute_name} is a {kind}."
        )
    return task


def _is_possible_factory(value: object, module: ModuleType) -> bool:
    """Return whether `value` is a function of `module` that has no required argument."""
    if not inspect.isfunction(value) or value.__module__ != module.__name__:
        return False
    parameters = inspect.signature(value).parameters.values()
    return all(parameter.default is not parameter.empty for parameter in parameters)
