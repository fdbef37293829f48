"""Puts models and other objects back as they were, if a load fails after it has changed them."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardq8.optim.placement import dtensor


class Undo:
    """A host copy of a model's tensors and extra state.

    It goes by name, since the model may be moved to a device before the load has ended.
    """

    def __init__(self, module: nn.Module, with_frozen: bool = True) -> None:
        self._module, self._with_frozen = module, with_frozen
        self._lazy = {name: type(t) for name, t in self._tensors() if nn.parameter.is_lazy(t)}
        self._copies = {
            name: dtensor.local(tensor).detach().to("cpu", copy=True)
            for name, tensor in self._tensors()
            if name not in self._lazy and not tensor.is_meta
        }
        self._extras = [
            (each, copy.deepcopy(each.get_extra_state()))
            for each in module.modules()
            if type(each).get_extra_state is not nn.Module.get_extra_state
            and type(each).set_extra_state is not nn.Module.set_extra_state
        ]

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        named = self._module.named_parameters()
        yield from ((name, p) for name, p in named if p.requires_grad or self._with_frozen)
        yield from self._module.named_buffers()

    @torch.no_grad()
    def apply(self) -> None:
        for module, state in self._extras:
            module.set_extra_state(state)
        for name, tensor in self._tensors():
            if name in self._lazy and not nn.parameter.is_lazy(tensor):
                tensor.data = tensor.new_empty(0)
                tensor.__class__ = self._lazy[name]
            elif (before := self._copies.get(name)) is None:
                continue
            elif before.shape != (local := dtensor.local(tensor)).shape:
                local.data = before.to(local.device)  # the module's own code has resized it
            elif is_writable(local):
                local.copy_(before)


def is_writable(tensor: Tensor) -> bool:
    """torch refuses to copy into an expanded tensor, or into one made under inference mode."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if tensor.layout != torch.strided or not tensor.numel():
        return True
    return all(step or size == 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))


class AttributesUndo:
    """For optimizers and schedulers, whose loaders replace attributes and leave the old values."""

    def __init__(self, *holders: Any) -> None:
        self._attributes = [(vars(h), dict(vars(h))) for h in holders if hasattr(h, "__dict__")]

    def apply(self) -> None:
        for live, before in self._attributes:
            live.clear()
            live.update(before)


@contextmanager
def undoing(undos: Sequence[Undo | AttributesUndo]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for undo in undos:
            undo.apply()
        raise
