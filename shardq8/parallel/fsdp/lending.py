"""Stage 3's side of `gathered`: ordinary parameters take the place of the sharded ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shardq8._compat import fsdp_private
from shardq8.parallel.fsdp import wholes
from shardq8.parallel.fsdp.tensors import ORIGINAL, OWNER, Replaced, Sharded, owner_of
from shardq8.parallel.fsdp.units import Slots, Weight, slots_in

_OUR_ATTRIBUTES = (OWNER, ORIGINAL, "_is_param")


class _Lent:
    """A whole parameter, with its gradient, that the modules hold in place of a sharded one."""

    def __init__(self, param: Sharded, slots: Slots) -> None:
        self.param, self.weight = param, owner_of(param)
        self._has_fp32_sum = param.grad is not None and param.grad.dtype != param.dtype
        with torch.inference_mode(False), torch.no_grad():
            self.whole = nn.Parameter(param.full_tensor(), param.requires_grad)
            if self._has_fp32_sum:
                fsdp_private.allow_any_gradient_dtype(self.whole)
            if param.grad is not None:
                self.whole.grad = wholes.plain(param.grad.detach().full_tensor())
        self._is_rank_local = param.grad is not None and wholes.is_rank_local(param.grad)
        """Whether the gradient includes a term that has not been reduced over the ranks."""
        vars(self.whole).update({k: v for k, v in vars(param).items() if k not in _OUR_ATTRIBUTES})
        self._is_over = False
        if param.requires_grad:
            self._accumulator: Any = get_gradient_edge(self.whole).node
            self._accumulator.register_prehook(self._before_accumulating)
        # A tied weight may also be outside the module.
        self._slots = list(dict.fromkeys([*slots, *(self.weight.slots if self.weight else ())]))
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
        self._is_rank_local = True

    def give_back(self, keeps_changes: bool, slots: Slots) -> bool:
        """Puts the sharded parameter back, unless the whole one was resized. Returns if it was.

        `slots` are the places that hold the whole parameter now, as the user may have moved it.
        """
        whole, param, weight = self.whole, self.param, self.weight
        self._accumulator = None
        if weight:
            weight.stand_in = None
        if keeps_changes and whole.shape != param.shape:
            return True
        self._is_over, values = True, whole
        for module, name in dict.fromkeys([*self._slots, *slots]):
            held = fsdp_private.parameters_in(module).get(name)
            if held is whole or (held is not None and held.shape == param.shape):
                # Another object, as from `load_state_dict(assign=True)`, is a change of values.
                values = values if held is whole else held
                setattr(module, name, param)
        if keeps_changes:
            self._keep(values)
        if weight:  # a list or an optimizer from inside the block then refers to the sharded one
            weight.take_hooks_of(whole)
            whole.grad, whole.__dict__ = None, vars(param)
            whole.data = whole.data.new_empty(()).expand(whole.shape)
            whole.__class__ = Replaced
        return False

    @torch.no_grad()
    def _keep(self, values: Tensor) -> None:
        param, grad = self.param, self.whole.grad
        param.grad = None
        if values.dtype != param.dtype:
            param.data = param.to(values.dtype)
        param.copy_(values)
        param.requires_grad_(values.requires_grad)
        if grad is None:
            return
        grad = grad.to(param.device, grad.dtype if self._has_fp32_sum else param.dtype)
        if self._is_rank_local and self.weight:
            self.weight.backward.add_unreduced(self.weight, grad)
        else:
            param.grad = grad


class Loan:
    """The whole parameters of one block of `gathered`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._lent: list[_Lent] = []

    def lend(self) -> None:
        """Puts whole parameters in place of the sharded ones. Call it on every rank."""
        for param, slots in slots_in(self._module).items():
            if isinstance(param, Sharded):
                self._lent.append(_Lent(param, slots))

    def give_back(self, keeps_changes: bool) -> list[Weight]:
        """Puts the sharded parameters back, and returns the weights that were resized instead."""
        lent, self._lent, slots = self._lent, [], slots_in(self._module)
        resized = [
            each for each in lent if each.give_back(keeps_changes, slots.get(each.whole, []))
        ]
        return [each.weight for each in resized if each.weight]
