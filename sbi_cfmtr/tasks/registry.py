"""Tasks by name: those of the entry-point group `sbi_cfmtr.tasks`, and registered ones."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .task import Task

_ENTRY_POINT_GROUP = "sbi_cfmtr.tasks"
_factories: dict[str, Callable[..., "Task"]] = {}


def list_tasks() -> list[str]:
    """List the names that `get_task` accepts.

    Returns:
        The sorted names of the built-in tasks, of those that installed packages provide in the
        entry-point group `sbi_cfmtr.tasks`, and of those from `register_task`.

    Examples:
        >>> from sbi_cfmtr import list_tasks
        >>> "seir" in list_tasks()
        True
    """
    return sorted({*_factories, *entry_points(group=_ENTRY_POINT_GROUP).names})


def register_task(name: str, factory: Callable[..., "Task"]) -> None:
    """Make `get_task(name, **arguments)` return `factory(**arguments)` in this process.

    Args:
        name: The task's name. It replaces an earlier registration of that name.
        factory: A subclass of `Task`, or a function that returns a `Task`.

    Raises:
        TypeError: If `factory` is not callable.
        ValueError: If an installed package provides a task with this name.

    Examples:
        >>> from sbi_cfmtr import get_task, register_task
        >>> register_task("noisy_toy", lambda sd=0.1: get_task("toy", noise_sd=sd))
        >>> get_task("noisy_toy", sd=0.5).noise
        GaussianNoise(sd=0.5)
    """
    if not callable(factory):
        raise TypeError(
            "factory must be a class or a function that returns a Task, such as `lambda: task`; "
            f"got {type(factory).__name__}."
        )
    if name in entry_points(group=_ENTRY_POINT_GROUP).names:
        raise ValueError(f"An installed package already provides the task {name!r}.")
    _factories[name] = factory


def get_task(name: str, **arguments: object) -> "Task":
    """Build a task by name.

    A model that is trained on the task stores `name` and `arguments`, unless an argument has no
    JSON form.

    Args:
        name: One of `list_tasks()`.
        **arguments: The arguments of the task's factory, such as `noise_sd` and `num_rows`.

    Returns:
        The task.

    Raises:
        ValueError: If no task has this name.

    Examples:
        >>> from sbi_cfmtr import get_task
        >>> seir = get_task("seir", num_rows=4)
        >>> seir.num_rows, seir.measured_names
        ((4, 4), ('infected', 'removed'))
        >>> seir.origin
        {'name': 'seir', 'arguments': {'num_rows': 4}}
    """
    if name not in list_tasks():
        raise ValueError(f"Unknown task {name!r}. Known tasks: {', '.join(list_tasks())}.")
    # Imported here, so that listing the tasks does not load torch.
    from .task import Task

    factory = _factories.get(name) or entry_points(group=_ENTRY_POINT_GROUP)[name].load()
    return Task.from_factory(name, factory, arguments)
