"""Seeding of the random generators that user code references.

Each worker unpickles or imports the same generator state, so without this, workers, restarted
workers and extensions of a store would all repeat one noise sequence.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ..numerics.random import RandomStream, derive_seed

_MAX_OBJECT_COUNT = 20_000
#: The code of these packages draws from the global generators, or from one that it is passed.
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    "jax",
    "matplotlib",
    "numpy",
    "pandas",
    "sbi",
    "sbi_cfmtr",
    "scipy",
    "torch",
}
_GENERATOR_TYPES = (np.random.BitGenerator, np.random.RandomState, torch.Generator, random.Random)
_LEAF_TYPES = (int, float, complex, str, bytes, type(None), torch.Tensor, np.generic)
_WRAPPED_ATTRIBUTES = ("__self__", "__func__", "__wrapped__", "fget", "func")

type Generator = np.random.BitGenerator | np.random.RandomState | torch.Generator | random.Random


@contextmanager
def seed_all_generators(seed: int, root: object) -> Iterator[RandomStream]:
    """Seed the global generators and those that `root` references, and restore them afterwards.

    Yields:
        The seeded stream, for functions that take a `RandomStream`.
    """
    stream = RandomStream(seed)
    with stream.as_global(), ExitStack() as stack:
        for index, generator in enumerate(find_generators(root)):
            stack.enter_context(_seed_generator(generator, derive_seed(seed, index, 0, 0)))
        yield stream


def find_generators(root: object) -> list[Generator]:
    """Return the non-global generators that are reachable from `root`, in a reproducible order.

    The search follows attributes, containers, closures, default arguments, and the globals and
    module attributes that a function names. It is breadth-first, and a generator's index determines
    its seed, so stores depend on the depth and order at which a task references user code.
    """
    global_generators = (torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"])
    visited: dict[int, object] = {id(generator): generator for generator in global_generators}
    queue = deque([root])
    generators: list[Generator] = []
    while queue and len(visited) < _MAX_OBJECT_COUNT:
        item = queue.popleft()
        if id(item) in visited:
            continue
        visited[id(item)] = item  # The reference prevents reuse of the id.
        if not isinstance(item, _GENERATOR_TYPES):
            references = _list_references(item)
            queue.extend(child for child in references if not isinstance(child, _LEAF_TYPES))
        elif not isinstance(item, random.SystemRandom):
            generators.append(item)
    return generators


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _list_references(item: object) -> Iterable[object]:
    if isinstance(item, np.random.Generator):
        return [item.bit_generator]
    if isinstance(item, FunctionType):
        return _list_function_references(item)
    if isinstance(item, ModuleType) or (isinstance(item, type) and _is_library(item.__module__)):
        return []
    if isinstance(item, type):
        # Sorted, since pickling a class by value reorders its attributes.
        return [*(vars(item)[name] for name in sorted(vars(item))), *item.__bases__]
    if isinstance(item, np.ndarray):
        return item.flat if item.dtype == object else []
    references: list[object] = [type(item)]
    if isinstance(item, dict):
        references += item.values()
    elif isinstance(item, list | tuple | deque):
        references += item
    elif isinstance(item, partial):
        references += [*item.args, *item.keywords.values()]
    slots = (name for base in type(item).__mro__ for name in getattr(base, "__slots__", ()))
    references += (_get_attribute(item, name) for name in (*slots, *_WRAPPED_ATTRIBUTES))
    return [*references, *(_get_attribute(item, "__dict__") or {}).values()]


def _get_attribute(item: object, name: str) -> Any:
    """Return an attribute or None, without running a user's `__getattr__`."""
    try:
        return object.__getattribute__(item, name)
    except Exception:  # The name may be a property, which can raise anything.
        return None


def _list_function_references(function: FunctionType) -> list[object]:
    references: list[object] = [function.__defaults__, function.__kwdefaults__]
    references += vars(function).values()
    references += map(_get_cell_contents, function.__closure__ or ())
    if _is_library(function.__module__):
        return references
    names = list(_iterate_names(function.__code__))
    references += (function.__globals__.get(name, sys.modules.get(name)) for name in names)
    modules = set()
    for reference in references:  # The list grows, to follow `package.module.generator`.
        if isinstance(reference, ModuleType) and reference not in modules:
            modules.add(reference)
            if not _is_library(reference.__name__):
                references += map(vars(reference).get, names)
    return references


def _get_cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


@contextmanager
def _seed_generator(generator: Generator, seed: int) -> Iterator[None]:
    seeded_copy: Generator
    set_state: Callable[[Any], object]
    if isinstance(generator, torch.Generator):
        getter_name = "get_state"
        set_state = generator.set_state
        seeded_copy = torch.Generator(generator.device).manual_seed(seed)
    elif isinstance(generator, random.Random):
        getter_name = "getstate"
        set_state = generator.setstate
        seeded_copy = random.Random(seed)
    else:
        # NumPy's pickled state includes the seed sequence, which `Generator.spawn` draws from.
        getter_name = "__getstate__"
        set_state = generator.__setstate__  # type: ignore[union-attr]  # Absent from the stubs.
        if isinstance(generator, np.random.RandomState):
            seeded_copy = np.random.RandomState(type(generator._bit_generator)(seed))
        else:
            seeded_copy = type(generator)(seed)
    original_state = getattr(generator, getter_name)()
    set_state(getattr(seeded_copy, getter_name)())
    try:
        yield
    finally:
        set_state(original_state)
