"""One forward pass of a unit, and how its backward pass gets the weights again.

Autograd itself says when. A block's weights are outputs of one node, whose inputs are the sharded
parameters. Where an operator saves a weight, it saves a note of which one, and unpacking that note
gathers the block. So it does not matter what a block returns, or what is done to that afterwards.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq8._compat import fsdp_private, torch_private
from shardq8.parallel.fsdp.backward import Backward
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.stand_ins import NarrowStandIn, StandIn
from shardq8.parallel.fsdp.tensors import Expired
from shardq8.parallel.fsdp.units import Unit, Weight
from shardq8.parallel.fsdp.wholes import with_gradient_to


class _FromParameters(torch.autograd.Function):
    """Makes the whole weights depend on the sharded parameters, and receives their gradients."""

    @staticmethod
    def forward(ctx: Any, call: "Call", wholes: dict[int, Tensor], *params: Tensor) -> Any:
        ctx.call, ctx.indices = call, list(wholes)
        ctx.set_materialize_grads(False)
        return tuple(whole.detach() for whole in wholes.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if ctx.call.backward.take_or_expect(ctx.call.unit, ctx.indices, grads):
            return (None,) * (2 + len(grads))
        return None, None, *grads


class _FromBlock(torch.autograd.Function):
    """Makes every rank gather and reduce a block that it called, whichever weights it used."""

    @staticmethod
    def forward(ctx: Any, call: "Call", output: Tensor, link: Tensor | None) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return output.detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        ctx.call.wholes_in_backward()
        return None, grad, None


class _SavedWeight(NamedTuple):
    position: int
    dtype: torch.dtype
    view: tuple[Any, ...] = ()
    """The arguments of `as_strided`, unless it is the weight itself."""


class _SavedTensor(NamedTuple):
    tensor: Tensor
    version: int


class Call:
    def __init__(
        self, unit: Unit, gatherer: Gatherer, backward: Backward, enclosing: Sequence[Unit] = ()
    ) -> None:
        """Gathers the unit, and puts its whole weights into the user's modules."""
        self.unit, self._gatherer, self.backward = unit, gatherer, backward
        self._held = (*enclosing, unit)
        kind = unit.split.device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        wholes = gatherer.wholes(unit, self._autocast)
        self._stand_ins: dict[Weight, tuple[Tensor, int]] = {}
        """Each weight's stand-in, and the version that it had when the modules got it."""
        self._replaced: list[Tensor] = []
        self._by_storage: dict[int, _SavedWeight] = {}
        self._memory = list(wholes)
        """Holding the weights stops other tensors from getting the addresses in `_by_storage`."""
        self._hooks: Any = None
        self._outer_hooks: fsdp_private.SavedTensorHooks | None = None
        self._link: Tensor | None = None
        self._form_in_backward: str | None = None
        trained = {weight.index: wholes[weight.index] for weight in unit.weights if weight.trains}
        # With autograd on, since the module may turn it on itself.
        with torch.inference_mode(False), torch.enable_grad(), fsdp_private.without_overrides():
            params = [unit.weights[index].param for index in trained]
            linked = iter(_FromParameters.apply(self, trained, *params) if trained else ())
            self._steps = unit.split.steps
            self._versions = [fsdp_private.version(weight.param) for weight in unit.weights]
            for weight, whole in zip(unit.weights, wholes, strict=True):
                stand_in = next(linked) if weight.trains else whole.detach()
                self._link = stand_in if weight.trains else self._link
                if weight.stand_in is None:  # or `gathered` has lent it out
                    self._put_in(weight, stand_in, weight.param)
        unit.call = self

    def _put_in(self, weight: Weight, stand_in: Tensor, instead_of: Tensor) -> None:
        dtype = stand_in.dtype
        self._stand_ins[weight] = stand_in, fsdp_private.version(stand_in)
        self._by_storage[fsdp_private.storage_address(stand_in)] = _SavedWeight(weight.index, dtype)
        stand_in.__dict__ = vars(weight.param)
        stand_in.__class__ = StandIn if dtype == weight.rows.dtype else NarrowStandIn
        weight.stand_in = stand_in
        weight.put_in_modules(stand_in, instead_of)

    def widen(self, weight: Weight) -> Tensor:
        """Puts the exact weight in place of one that was gathered in autocast's dtype."""
        narrow, _ = self._stand_ins[weight]
        weight.may_be_narrow = False
        with fsdp_private.bookkeeping():
            if self._is_written(weight):
                self._keep_writes(weight)
        self._memory.append(whole := weight.whole("a use outside autocast"))
        exact = with_gradient_to(weight.param, whole)
        with fsdp_private.without_overrides():
            self._put_in(weight, exact, narrow)
        self._replaced.append(narrow)
        return exact

    def save_weights_by_name(self) -> None:
        """Until `stop_saving_by_name`, autograd keeps none of this block's weights for backward."""
        if torch.is_grad_enabled() and fsdp_private.can_hook_saved_tensors():
            self._outer_hooks = fsdp_private.saved_tensor_hooks()
            self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
            self._hooks.__enter__()

    def stop_saving_by_name(self) -> None:
        if self._hooks is not None:
            self._hooks.__exit__()
            self._hooks = None

    @torch_private.eager  # torch 2.11 would compile it when a compiled graph saves a tensor
    def _pack(self, tensor: Tensor) -> Any:
        with fsdp_private.without_overrides():
            if self._by_storage and fsdp_private.has_storage(tensor):
                found = self._by_storage.get(fsdp_private.storage_address(tensor))
                if found is not None and found.dtype == tensor.dtype:
                    if type(tensor) is StandIn and tensor.is_contiguous():
                        return found
                    view = tensor.size(), tensor.stride(), tensor.storage_offset()
                    return _SavedWeight(found.position, found.dtype, view)
            if self._outer_hooks is None:
                # An operator's own output would otherwise keep its node alive for ever.
                return _SavedTensor(tensor.detach(), fsdp_private.version(tensor))
        return (self._outer_hooks[0](tensor),)

    def _unpack(self, saved: Any) -> Tensor:
        if type(saved) is _SavedTensor:
            if fsdp_private.version(saved.tensor) != saved.version:
                raise _changed_in_place(f"a tensor of shape {list(saved.tensor.shape)}")
            return saved.tensor
        if type(saved) is not _SavedWeight:
            assert self._outer_hooks is not None
            return self._outer_hooks[1](saved[0])
        weight = self.unit.weights[saved.position]
        if weight.split.steps != self._steps and (
            fsdp_private.version(weight.param) != self._versions[saved.position]
        ):
            raise _changed_in_place(f"{weight.name}, which an optimizer has stepped since")
        whole = self.wholes_in_backward()[saved.position]
        if (stream := weight.split.current_stream()) is not None and stream != self.unit.stream:
            whole.record_stream(stream)  # the user's model runs this branch on a stream of its own
        whole = whole if whole.dtype == saved.dtype else whole.to(saved.dtype)
        return whole.as_strided(*saved.view) if saved.view else whole

    def wholes_in_backward(self) -> list[Tensor]:
        unit = self.unit
        is_held = unit.wholes is not None and self._gatherer.is_holding(self._held)
        if not (is_held and unit.form == self._form_in_backward):
            self.backward.begin()
            self._gatherer.hold_for_backward(self._held)
            self._gatherer.wholes(unit, self._autocast)
            self._form_in_backward = unit.form
        assert unit.wholes is not None
        return unit.wholes

    def linked(self, output: Any) -> Any:
        """Returns a block's output, with a node that gathers the block when backward gets there."""
        if isinstance(output, Tensor):
            with fsdp_private.without_overrides():
                is_plain = type(output) in (Tensor, StandIn) and output.requires_grad
                return _FromBlock.apply(self, output, self._link) if is_plain else output
        if type(output) in (tuple, list):
            return type(output)([self.linked(each) for each in output])
        return output

    def close(self) -> None:
        """Puts the sharded parameters back, with whatever was written to their stand-ins."""
        if self.unit.call is not self:
            return
        self.unit.call = None
        with fsdp_private.without_overrides():
            if written := list(filter(self._is_written, self._stand_ins)):
                was_current = self.unit.is_current
                for weight in written:
                    self._keep_writes(weight)
                if was_current:
                    self.unit.mark_current()
            for weight, (stand_in, _) in self._stand_ins.items():
                weight.put_in_modules(weight.param, stand_in)
                weight.stand_in = None
                object.__setattr__(stand_in, "__class__", Expired)
        for narrow in self._replaced:
            narrow.__class__ = Expired
        self._stand_ins, self._by_storage, self._link = {}, {}, None
        self._replaced, self._memory = [], []

    def _is_written(self, weight: Weight) -> bool:
        stand_in, version = self._stand_ins[weight]
        return weight.is_exposed or fsdp_private.version(stand_in) != version

    def _keep_writes(self, weight: Weight) -> None:
        stand_in, _ = self._stand_ins[weight]
        weight.is_exposed, weight.split.may_be_written = False, True
        with fsdp_private.bookkeeping():
            rows, new = weight.rows, weight.split.own_rows(stand_in.detach())
            weight.split.wait_for_copies()
            new = new.to(rows.device)
            if new.dtype != rows.dtype:  # what was not written must not be rounded
                new = torch.where(new != rows.to(new.dtype), new, rows)
            rows.copy_(new)


def _changed_in_place(what: str) -> RuntimeError:
    """Returns autograd's own error, which it does not raise while a hook packs saved tensors."""
    return RuntimeError(
        "One of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}. Change it after backward(), or change a clone."
    )
