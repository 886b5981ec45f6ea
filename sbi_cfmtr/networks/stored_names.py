"""State-dict keys that are independent of attribute names."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn


def register_stored_names(module: nn.Module, stored_names: Mapping[str, str]) -> None:
    """Make `state_dict` return, and `load_state_dict` accept, the keys of stored files.

    The order of the keys is unchanged, and `module` may be nested in other modules.

    Args:
        module: The module to register the state-dict hooks on.
        stored_names: Maps attribute names of the direct children, parameters and buffers of
            `module` to their names in model files and checkpoints. Other names are not changed.
    """
    attribute_names = {stored: attribute for attribute, stored in stored_names.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, dict(stored_names)))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, attribute_names))


def _rename_keys(
    new_names: Mapping[str, str],
    module: nn.Module,
    state_dict: dict[str, Tensor],
    prefix: str,
    *hook_arguments: object,
) -> None:
    """Replace the first name after `prefix` in the keys of `state_dict`, in place."""
    entries = [(key, state_dict.pop(key)) for key in list(state_dict) if key.startswith(prefix)]
    for key, tensor in entries:
        name, separator, suffix = key.removeprefix(prefix).partition(".")
        state_dict[f"{prefix}{new_names.get(name, name)}{separator}{suffix}"] = tensor
