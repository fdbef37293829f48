"""Checks the arguments of `save` and `load`, and finds the ranks that take part."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardq8.comm import group as collectives
from shardq8.optim.wrapping import with_inner
from shardq8.parallel.engine import group_of

Optimizers = Optimizer | Sequence[Optimizer] | None


def all_ranks(model: nn.Module) -> collectives.Group:
    return collectives.Group(home=collectives.device_of(model))


def listed(model: nn.Module, optimizer: Optimizers) -> tuple[list[Any], collectives.Group | None]:
    collectives.require_initialized_if_launched()
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    optimizers = [] if optimizer is None else list(given)
    for each in optimizers:
        if not (with_inner(each) and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"Expected an optimizer or a list of them, not a {type(each).__name__}."
            )
    return optimizers, group_of(*optimizers, model)
