"""Recognises optimizer state that is numbered by the model's order, and not by the optimizer's.

Lightning's FSDPStrategy and ModelParallelStrategy save full checkpoints so. They number parameters
as `model.parameters()` does and sort each group's numbers, and the result looks like torch's own.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shardq8._compat import torch_private
from shardq8.errors import CheckpointError

_BY_MODEL = "numbered_by_model"
_MOST_PARAMETERS = 1 << 24  # larger keys are addresses, as torch saved before 1.6


def note_origin(checkpoint: Any) -> None:
    """Marks the optimizers of a checkpoint whose weights show that FSDPStrategy saved it."""
    if not isinstance(checkpoint, Mapping):
        return
    states = checkpoint.get("optimizer_states")
    if isinstance(states, list) and torch_private.came_from_fsdp(checkpoint.get("state_dict")):
        for state_dict in states:
            if isinstance(state_dict, dict):
                state_dict[_BY_MODEL] = True


def in_optimizer_order(
    state_dict: Mapping[str, Any], params: Sequence[Sequence[Tensor]], model: Sequence[Tensor]
) -> Mapping[str, Any]:
    """Lists each group's keys in the order of `params`, which are the running groups' members."""
    index = {id(param): at for at, param in enumerate(model)}
    groups = [list(group["params"]) for group in state_dict["param_groups"]]
    live = [[index.get(id(param), -1) for param in group] for group in params]
    if not (_are_sorted_numbers(groups) and _are_sorted_numbers(list(map(sorted, live)))):
        return state_dict
    reordered = [
        list(map(dict(zip(sorted(places), keys, strict=True)).__getitem__, places))
        for keys, places in zip(groups, live, strict=True)
    ]
    if reordered == groups:
        return state_dict
    listed = _joined(groups)
    if listed == list(range(len(listed))) and not state_dict.get(_BY_MODEL):
        # torch numbers them in this way too.
        could_be = groups == list(map(sorted, live))
        shapes = [tuple(param.shape) for param in _joined(params)]
        if not (could_be and _was_renumbered(state_dict["state"], _joined(reordered), shapes)):
            return state_dict
    pairs = zip(state_dict["param_groups"], reordered, strict=True)
    # Its `param_names` have the order of the optimizer that saved it, and the numbers say more.
    unnamed = [
        {key: value for key, value in group.items() if key != "param_names"} | {"params": keys}
        for group, keys in pairs
    ]
    return {**state_dict, "param_groups": unnamed}


def _are_sorted_numbers(groups: Sequence[Sequence[Any]]) -> bool:
    keys = _joined(groups)
    return (
        all(type(key) is int and 0 <= key < _MOST_PARAMETERS for key in keys)
        and len(set(keys)) == len(keys)
        and all(list(group) == sorted(group) for group in groups)
    )


def _was_renumbered(
    state: Mapping[Any, Mapping[str, Any]], keys: Sequence[int], shapes: Sequence[tuple[int, ...]]
) -> bool:
    """If it was, the running parameters have these `keys`, and otherwise 0, 1, 2 and so on."""
    fits, fits_as_is = (_shapes_fit(state, each, shapes) for each in (keys, range(len(keys))))
    if fits != fits_as_is:
        return fits
    # Renumbering leaves the entries in the optimizer's order. torch's own ascend, unless some
    # parameters got their first gradient later than others, and so have taken fewer steps.
    order = list(state)
    if not fits or not set(order) <= set(keys) or order == sorted(order):
        return False
    steps = {float(entry.get("step", 0)) for entry in state.values()}
    is_ours = all("codec" in entry for entry in state.values())  # ours always ascend
    if is_ours or (len(steps) == 1 and order == [key for key in keys if key in state]):
        return True
    raise CheckpointError(
        "Its parameters could be numbered by the optimizer's order, as torch does, or by the "
        "model's, as FSDPStrategy and ModelParallelStrategy do, and a param group has another "
        "order than the model. If one of those two saved it, list each group's parameters in the "
        "model's order. Otherwise sort the saved state: saved['state'] = "
        "dict(sorted(saved['state'].items())), in the file or in a load_state_dict pre-hook."
    )


def _shapes_fit(
    state: Mapping[Any, Mapping[str, Any]], keys: Sequence[int], shapes: Sequence[tuple[int, ...]]
) -> bool:
    for key, shape in zip(keys, shapes, strict=True):
        entry = state.get(key, {})
        saved = [tuple(each.shape) for each in entry.values() if isinstance(each, Tensor)]
        if "shape" in entry:
            saved = [tuple(entry["shape"])]
        if any(saved) and shape not in saved:
            return False
    return True


def _joined(groups: Sequence[Sequence[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(groups))
