"""What torch keeps private about how a module loads its weights."""

from collections.abc import Callable
from typing import Any

from torch import nn

from shardq8._compat.torch_private import needed_for


@needed_for("loading a checkpoint")
def loading_code(module: nn.Module) -> list[Callable[..., Any]]:
    """Lists the methods and hooks of this one module that `load_state_dict` runs."""
    return [
        *(module.load_state_dict, module._load_from_state_dict, module.set_extra_state),
        *(each.hook for each in module._load_state_dict_pre_hooks.values()),  # type: ignore[attr-defined]
        *module._load_state_dict_post_hooks.values(),
    ]
