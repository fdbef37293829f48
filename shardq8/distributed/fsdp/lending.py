"""Stage 3's side of `gathered`: ordinary parameters take the place of the sharded ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shardq8.distributed.fsdp import private
from shardq8.distributed.fsdp.layout import FsdpLayout
from shardq8.distributed.fsdp.replaced import Replaced
from shardq8.distributed.fsdp.tensors import ORIGINAL, OWNER, Sharded, owner_of
from shardq8.distributed.fsdp.units import Weight

_OUR_ATTRIBUTES = (OWNER, ORIGINAL, "_is_param")


class Loan:
    """The whole parameters of one block of `gathered`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._lent: list[tuple[Sharded, nn.Parameter, list[tuple[nn.Module, str]]]] = []

    def lend(self) -> None:
        """Call it on every rank."""
        slots: dict[Sharded, list[tuple[nn.Module, str]]] = {}
        for module in self._module.modules():
            for name, held in private.parameters_in(module).items():
                if isinstance(held, Sharded):
                    slots.setdefault(held, []).append((module, name))
        for param, places in slots.items():
            with torch.inference_mode(False), torch.no_grad():
                whole = nn.Parameter(param.full_tensor(), param.requires_grad)
            vars(whole).update({k: v for k, v in vars(param).items() if k not in _OUR_ATTRIBUTES})
            if (weight := owner_of(param)) is not None:
                weight.stand_in, places = whole, weight.slots  # a tied weight may be outside too
            self._lent.append((param, whole, places))
            for module, name in places:
                setattr(module, name, whole)

    def give_back(self, keeps_changes: bool) -> None:
        """Each rank keeps its own rows of what it holds now."""
        for param, whole, places in self._lent:
            if (weight := owner_of(param)) is not None:
                weight.stand_in = None
            for module, name in places:
                held = private.parameters_in(module).get(name)
                # Another object, as from `load_state_dict(assign=True)`, is a change of values.
                if held is not None and held.shape == param.shape:
                    whole = held if keeps_changes and (module, name) == places[0] else whole
                    setattr(module, name, param)
            if keeps_changes:
                _keep(param, whole)
        for param, whole, _ in self._lent:
            if (weight := owner_of(param)) is not None:
                _retire(weight, whole, keeps_changes)
        self._lent = []


@torch.no_grad()
def _keep(param: Sharded, whole: Tensor) -> None:
    if whole.dtype != param.dtype:
        param.grad, param.data = None, param.to(whole.dtype)
    param.copy_(whole)
    param.requires_grad_(whole.requires_grad)


def _retire(weight: Weight, whole: nn.Parameter, keeps_gradient: bool) -> None:
    """A list or an optimizer from inside the block then refers to the sharded parameter."""
    if whole.grad is not None and keeps_gradient and weight.trains:
        weight.backward.add_unreduced(weight, whole.grad.to(weight.rows))
    if whole.requires_grad:
        whole.register_hook(_refuse_late_backward)
    whole.grad, whole.__dict__ = None, vars(weight.param)
    whole.data = whole.data.new_empty(()).expand(whole.shape)
    whole.__class__ = Replaced


def _refuse_late_backward(_: Tensor) -> None:
    raise RuntimeError(
        "This backward pass belongs to a forward pass inside shardq8.gathered, whose weights are "
        "gone. At stage 3, run both outside that block."
    )


@contextmanager
def without_hooks(layout: FsdpLayout, module: nn.Module) -> Iterator[None]:
    """Inside, the module is the user's own again, and can be copied and pickled."""
    layout.put_away()
    layout.follow_structure()
    unhooked = [each for each in module.modules() if layout.forward.unhook(each)]
    layout.lendings += 1
    try:
        yield
    finally:
        layout.lendings -= 1
        layout.put_away()
        for each in unhooked:
            layout.forward.hook(each)
