"""Lets the libraries' code for weights' files, which needs plain tensors, work at stage 3."""

from typing import Any

import torch
from torch import Tensor, nn

from shardq8.optim.placement import dtensor


def is_sharded(model: nn.Module) -> bool:
    return any(map(dtensor.is_stage_3, model.parameters()))


def on_the_host(state_dict: dict[str, Any], is_writer: bool) -> dict[str, Any]:
    """Returns whole weights to a rank that writes them, and none to the others. All must call.

    The device holds one whole tensor at a time, and tied weights stay one tensor.
    """
    wholes: dict[int, Tensor | None] = {}
    for name, value in list(state_dict.items()):
        if dtensor.is_stage_3(value):
            if (identity := id(dtensor.local(value))) not in wholes:
                whole = value.full_tensor()
                wholes[identity] = whole.cpu() if is_writer else None
            state_dict[name] = wholes[identity]
    return state_dict if is_writer else {}


class LoadTarget:
    """Stands for a sharded model in `safetensors.torch.load_model`.

    That function finds tied weights by their addresses, which a sharded tensor does not have.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self.load_state_dict = model, model.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        state_dict = self._model.state_dict(keep_vars=True)
        marks = {id(each): torch.empty(1) for each in state_dict.values()}
        return {
            name: marks[id(value)] if dtensor.is_stage_3(value) else value
            for name, value in state_dict.items()
        }
