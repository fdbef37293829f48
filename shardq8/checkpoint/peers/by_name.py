"""Fits optimizer state that is keyed by the parameters' names to a running optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from shardq8.errors import CheckpointError
from shardq8.optim.state_dict import matching


def in_optimizer_order(saved: Any, optimizer: Any, models: Sequence[nn.Module]) -> Any:
    """Lists each group's names as the optimizer has its parameters, so that positions agree too.

    It adds the frozen parameters and the empty groups, which DeepSpeed leaves out. State with other
    keys, or with names that none of the models has, is returned as it is.
    """
    names = _names_in(saved)
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for model in models if names else ():
        live = dict(model.named_parameters(remove_duplicate=False))
        renamed = matching.renamed_weights({name: name for name in names}, live)
        keys = {id(live[name]): key for name, key in renamed.items() if name in live}
        if len(keys) == len(names) and keys.keys() <= held:
            return _reordered(saved, optimizer, model, keys)
    return saved


def _names_in(saved: Any) -> list[str]:
    try:
        names = [key for group in saved["param_groups"] for key in group["params"]]
    except (IndexError, KeyError, TypeError):  # whoever loads it says what is wrong
        return []
    are_names = all(isinstance(name, str) and not name.isdecimal() for name in names)
    return names if are_names and isinstance(saved.get("state"), Mapping) else []


def _reordered(saved: Any, optimizer: Any, model: nn.Module, keys: Mapping[int, str]) -> Any:
    """`keys` gives the saved name of a parameter by its id."""
    names = {id(param): name for name, param in model.named_parameters()}
    waiting, groups = [group for group in saved["param_groups"] if group["params"]], []
    for number, live in enumerate(optimizer.param_groups):
        own = {keys[id(param)] for param in live["params"] if id(param) in keys}
        same_place = saved["param_groups"][min(number, len(saved["param_groups"]) - 1)]
        group = waiting.pop(0) if own and waiting else same_place
        if own and (strays := own ^ set(group["params"])):
            raise CheckpointError(
                f"Parameter {min(strays)!r} was saved in another param group than it is in now, so "
                "it would get the wrong hyperparameters. Group the parameters as the saved job did."
            )
        for param in live["params"]:
            if id(param) not in keys and param.requires_grad and param.numel():
                raise CheckpointError(
                    f"The saved optimizer did not have parameter {names.get(id(param))!r}. Freeze "
                    "it or leave it out, and add it with add_param_group after loading."
                )
        members = [names.get(id(p), f"frozen {number}.{at}") for at, p in enumerate(live["params"])]
        groups.append({k: v for k, v in group.items() if k != "param_names"} | {"params": members})
    state = {names[at]: saved["state"][key] for at, key in keys.items() if key in saved["state"]}
    return {**saved, "state": state, "param_groups": groups}
