"""Default names of parameters and columns, and the comparison of names."""

from collections.abc import Sequence
from itertools import chain

_DEFAULT_PREFIXES = ("theta", "design", "x")


def resolve_names(names: Sequence[str] | None, prefix: str, count: int) -> tuple[str, ...]:
    """Return `names`, or if it is None, `count` default names: `prefix` with `_0`, `_1`, etc.

    Raises:
        ValueError: If `names` is a string, or does not have `count` items.
    """
    if names is None:
        return tuple(f"{prefix}_{index}" for index in range(count))
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"Expected a list of {count} names for {prefix}; got {names!r}.")
    return tuple(names)


def is_default_name(name: str) -> bool:
    """Return whether `name` has the form of a default name, such as `theta_0` or `x_3`."""
    prefix, _, number = name.rpartition("_")
    return prefix in _DEFAULT_PREFIXES and number.isdigit()


def find_name_mismatch(
    actual_groups: Sequence[Sequence[str]], expected_groups: Sequence[Sequence[str]]
) -> int | None:
    """Return the first index at which two concatenations of groups of names differ, or None.

    Letter case and surrounding spaces are ignored. A group of default names matches any names,
    unless one side is a permutation of the other. If the lengths differ and all shared indices
    match, the result is the shorter length.
    """
    actual: Sequence[str | None] = list(chain(*actual_groups))
    expected: Sequence[str | None] = list(chain(*expected_groups))
    if sorted(chain(*actual_groups)) != sorted(chain(*expected_groups)):
        actual = _mask_default_names(actual_groups)
        expected = _mask_default_names(expected_groups)
    for index, pair in enumerate(zip(actual, expected, strict=False)):
        if None not in pair and pair[0] != pair[1]:
            return index
    return None if len(actual) == len(expected) else min(len(actual), len(expected))


def _mask_default_names(groups: Sequence[Sequence[str]]) -> list[str | None]:
    """Concatenate the case-folded names of `groups`, with None for each name of a default group."""
    names: list[str | None] = []
    for group in filter(None, groups):
        is_default = _is_default_group(group)
        names += [None if is_default else name.strip().casefold() for name in group]
    return names


def _is_default_group(names: Sequence[str]) -> bool:
    """Return whether `names` are consecutive default names.

    Only `x_` names may start above 0, since one sequence can span design and measured columns.
    """
    prefix, _, first_number = names[0].rpartition("_")
    is_valid_start = first_number.isdecimal() if prefix == "x" else first_number == "0"
    if prefix not in _DEFAULT_PREFIXES or not is_valid_start:
        return False
    return all(name == f"{prefix}_{index}" for index, name in enumerate(names, int(first_number)))
