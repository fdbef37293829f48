"""What torch keeps private about how a module holds and loads its weights."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardq8._compat.torch_private import needed_for


@needed_for("loading a checkpoint")
def loading_code(module: nn.Module) -> list[Callable[..., Any]]:
    """Lists the methods and hooks of this one module that `load_state_dict` runs."""
    return [
        *(module.load_state_dict, module._load_from_state_dict, module.set_extra_state),
        *(each.hook for each in module._load_state_dict_pre_hooks.values()),  # type: ignore[attr-defined]
        *module._load_state_dict_post_hooks.values(),
    ]


@needed_for("loading a checkpoint")
def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers that this one module puts in a state dict."""
    own = {**module._parameters, **module._buffers}
    skipped = module._non_persistent_buffers_set
    return {name: each for name, each in own.items() if each is not None and name not in skipped}


@needed_for("the meta device")
def tensor_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Returns the dicts that hold this one module's parameters and buffers."""
    return [module._parameters, module._buffers]


@needed_for("overlap_step")
def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Returns the dict in which `module.weight` is looked up."""
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


@needed_for("the meta device")
def swap(module: nn.Module, tensor: Tensor, other: Tensor) -> None:
    """Swaps the contents of a module's tensor and another, so that ties and optimizers follow."""
    if not isinstance(module, nn.RNNBase):
        torch.utils.swap_tensors(tensor, other)
        return
    module._flat_weight_refs.clear()  # torch swaps no tensor that has a weak reference
    torch.utils.swap_tensors(tensor, other)
    module._flat_weight_refs += [
        None if w is None else weakref.ref(w) for w in module._flat_weights
    ]


@needed_for("the meta device")
def writes_to(tensor: Tensor) -> int | None:
    """Counts the changes in place, which torch does on the meta device too."""
    return None if tensor.is_inference() else tensor._version


def offset_in_file(tensor: Tensor) -> int | None:
    """Says where the storage lies in the file from which torch.load put it on the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
