"""Stage 3's side of `gathered`: ordinary parameters take the place of the sharded ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shardq8._compat import fsdp_private
from shardq8.parallel.fsdp import wholes
from shardq8.parallel.fsdp.engine import FsdpEngine, slots_in
from shardq8.parallel.fsdp.replaced import Replaced
from shardq8.parallel.fsdp.tensors import ORIGINAL, OWNER, Sharded, owner_of
from shardq8.parallel.fsdp.units import Weight

_OUR_ATTRIBUTES = (OWNER, ORIGINAL, "_is_param")


class _Lent:
    """One whole parameter, with its whole gradient."""

    def __init__(self, param: Sharded, slots: list[tuple[nn.Module, str]]) -> None:
        self.param, self.weight = param, owner_of(param)
        with torch.inference_mode(False), torch.no_grad():
            self.whole = nn.Parameter(param.full_tensor(), param.requires_grad)
            self.whole.grad = (
                None if param.grad is None else wholes.plain(param.grad.detach().full_tensor())
            )
        self._is_one_ranks = param.grad is not None and wholes.is_one_ranks(param.grad)
        """Whether the gradient holds a part that has not been reduced over the ranks."""
        vars(self.whole).update({k: v for k, v in vars(param).items() if k not in _OUR_ATTRIBUTES})
        self._is_over = False
        if param.requires_grad:
            self._accumulator: Any = get_gradient_edge(self.whole).node
            self._accumulator.register_prehook(self._before_accumulating)
        # A tied weight may also be outside the module.
        self._slots = self.weight.slots if self.weight else slots
        for module, name in self._slots:
            setattr(module, name, self.whole)
        if self.weight:
            self.weight.stand_in = self.whole

    def _before_accumulating(self, _: object) -> None:
        if self._is_over:
            raise RuntimeError(
                "This backward pass belongs to a forward pass inside shardq8.gathered, whose "
                "weights are gone. At stage 3, run both outside that block."
            )
        self._is_one_ranks = True

    def give_back(self, keeps_changes: bool, slots: list[tuple[nn.Module, str]]) -> bool:
        """Returns whether the model keeps the whole parameter instead, since it has been resized.

        `slots` are where it is now, if the user has moved it.
        """
        whole, param, weight = self.whole, self.param, self.weight
        self._accumulator = None
        if weight:
            weight.stand_in = None
        if keeps_changes and whole.shape != param.shape:
            return True
        self._is_over, source = True, whole
        for module, name in dict.fromkeys([*self._slots, *slots]):
            held = fsdp_private.parameters_in(module).get(name)
            if held is whole or (held is not None and held.shape == param.shape):
                # Another object, as from `load_state_dict(assign=True)`, is a change of values.
                source = source if held is whole else held
                setattr(module, name, param)
        if keeps_changes:
            self._keep(source)
        if weight:  # a list or an optimizer from inside the block then refers to the sharded one
            weight.take_hooks_of(whole)
            whole.grad, whole.__dict__ = None, vars(param)
            whole.data = whole.data.new_empty(()).expand(whole.shape)
            whole.__class__ = Replaced
        return False

    @torch.no_grad()
    def _keep(self, source: Tensor) -> None:
        param, grad = self.param, self.whole.grad
        param.grad = None
        if source.dtype != param.dtype:
            param.data = param.to(source.dtype)
        param.copy_(source)
        param.requires_grad_(source.requires_grad)
        if grad is not None and self._is_one_ranks and self.weight:
            self.weight.backward.add_unreduced(self.weight, grad.to(param))
        elif grad is not None:
            param.grad = grad.to(param)


class Loan:
    """The whole parameters of one block of `gathered`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._lent: list[_Lent] = []

    def lend(self) -> None:
        """Call it on every rank."""
        for param, slots in slots_in(self._module).items():
            if isinstance(param, Sharded):
                self._lent.append(_Lent(param, slots))

    def give_back(self, keeps_changes: bool) -> list[Weight]:
        """Keeps this rank's rows of what it holds now. Returns the weights that were resized."""
        lent, self._lent, slots = self._lent, [], slots_in(self._module)
        resized = [
            each for each in lent if each.give_back(keeps_changes, slots.get(each.whole, []))
        ]
        return [each.weight for each in resized if each.weight]


@contextmanager
def without_hooks(engine: FsdpEngine, module: nn.Module) -> Iterator[None]:
    """Inside, the module is the user's own again, and can be copied and pickled."""
    engine.put_away()
    engine.follow_structure()
    unhooked = [each for each in module.modules() if engine.forward.unhook(each)]
    engine.lendings += 1
    try:
        yield
    finally:
        engine.lendings -= 1
        engine.put_away()
        for each in unhooked:
            engine.forward.hook(each)
