"""A unit is weights that are gathered together: a block's, or all those in no block (the root)."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import RemovableHandle

from shardq8._compat import fsdp_private, torch_private
from shardq8.optim import background
from shardq8.parallel.fsdp.itinerary import Event, Kind
from shardq8.parallel.fsdp.offload import HostCarrier
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.tensors import IS_WEIGHT, ORIGINAL, OWNER, Offloaded, Sharded, class_on
from shardq8.parallel.fsdp.wholes import with_gradient_to

Hooks = dict[int, Callable[..., Any]]
Slots = list[tuple[nn.Module, str]]
"""The modules that hold a parameter, and their names for it."""
_rows = attrgetter("rows")


class Receiver(Protocol):
    """What a Weight needs of `Backward`, whose module imports this one."""

    is_running: bool

    @property
    def reduces(self) -> bool: ...

    def receive(self, weight: "Weight", grad: Tensor | None) -> None: ...

    def add_unreduced(self, weight: "Weight", grad: Tensor) -> None: ...

    def before_reading_gradients(self) -> None: ...


class Weight:
    """Everything that stage 3 knows about one sharded parameter."""

    unit: "Unit"
    index: int

    def __init__(
        self, name: str, param: Sharded, slots: Slots, split: RowSplit, backward: Receiver
    ) -> None:
        self.name, self.param, self.split, self.backward = name, param, split, backward
        self.rows = fsdp_private.rows_in(param)
        self.slots = slots
        self.copied_from: StorageWeakRef | None = None
        """The memory of the whole tensor from which the rows were last copied."""
        self.stand_in: Tensor | None = None
        """The gathered copy that the modules hold in place of the parameter, during a call."""
        self.is_exposed = False
        """Whether the stand-in's `data` was taken, through which a write leaves no trace."""
        self.may_be_narrow = False
        """Whether autocast has rounded it in every use so far, so that it can travel in 16 bits."""
        self.pending: Tensor | None = None
        """This rank's whole gradient, until it is reduced."""
        self.hooks: list[Hooks] = []
        self.hooks_after_accumulating: list[Hooks] = []
        self.shows_pending = False
        """Whether a user's hook is running, to which the parameter's `grad` is `pending`."""
        self._accumulator: Any = None
        # Weak, since autograd's node holds the parameter where the garbage collector cannot see.
        vars(param)[OWNER] = weakref.ref(self)
        vars(param).setdefault(ORIGINAL, param)
        vars(self.rows)[IS_WEIGHT] = True
        self._follow_requires_grad()

    @property
    def accumulator(self) -> Any:
        """Autograd's node for the parameter, where we take the gradient before it is stored."""
        if self._accumulator is None:
            linked: Any = with_gradient_to(self.param, self.rows)
            self._accumulator = linked.grad_fn.next_functions[0][0]
            self._accumulator.register_prehook(_GradientTaker(self))
        return self._accumulator

    def _follow_requires_grad(self) -> None:
        self.trains = self.param.requires_grad
        if self.trains:
            self.accumulator  # noqa: B018
            self._watch_gradients()

    def after_freezing_or_thawing(self) -> None:
        self._follow_requires_grad()
        self.unit.close_calls()

    def add_hook(self, hook: Callable[..., Any], after_accumulating: bool) -> RemovableHandle:
        held = self.hooks_after_accumulating if after_accumulating else self.hooks
        if not held:
            held.append(OrderedDict())
        handle = RemovableHandle(held[-1])
        held[-1][handle.id] = hook
        self._follow_requires_grad()
        return handle

    def take_hooks_of(self, old: Tensor) -> None:
        """Takes over the gradient hooks of a replaced parameter, whose handles go on working."""
        before, after = fsdp_private.gradient_hooks(old)
        self.hooks += [before] if before else []
        self.hooks_after_accumulating += [after] if after else []
        self._follow_requires_grad()

    def _watch_gradients(self) -> None:
        """Runs the user's hooks from one of ours, since autograd would also call them with None."""
        with fsdp_private.without_overrides():
            if self.hooks and not fsdp_private.gradient_hooks(self.param)[0]:
                Tensor.register_hook(self.param, _HookRunner(self))

    @property
    def stored_grad(self) -> Any:
        return fsdp_private.stored_grad(self.param)

    @stored_grad.setter
    def stored_grad(self, grad: Tensor | None) -> None:
        fsdp_private.store_grad(self.param, grad)

    def grad_during_backward(self) -> Tensor | None:
        if self.shows_pending:
            return self.pending
        self.backward.before_reading_gradients()
        return self.stored_grad

    def replace_shown_grad(self, value: Tensor | None) -> bool:
        """Takes an assignment to `grad` if a user's hook made it, and returns whether it did."""
        if self.shows_pending:
            self.pending = value
        else:
            self.backward.before_reading_gradients()
        return self.shows_pending

    def put_in_modules(self, tensor: Tensor, instead_of: Tensor) -> None:
        for module, name in self.slots:
            held = fsdp_private.parameters_in(module)
            if held.get(name) is not instead_of:
                continue
            held[name] = tensor
            if isinstance(module, nn.RNNBase):  # which also keeps a list of its weights
                fsdp_private.update_flat_weights(module, name, tensor)

    def whole(self, purpose: str) -> Tensor:
        """Returns the whole weight, outside autograd. It is gathered unless its unit holds it."""
        dtype, unit = self.rows.dtype, self.unit
        with fsdp_private.bookkeeping():
            if unit.wholes is not None and unit.is_current:
                held = unit.wholes[self.index]
                if held.dtype == dtype or torch_private.in_backward():
                    return held.to(dtype)
        description = f"{purpose} of {self.name}"
        self.split.announce_event(Event(Kind.FETCH, description, unit.number, str(self.index)))
        return self.fetch()

    def fetch(self) -> Tensor:
        background.wait_for([self.rows])
        with fsdp_private.bookkeeping():
            return self.split.whole(
                self.rows.to(self.param.device), fsdp_private.shape_of(self.param)
            )

    def note_copy_of(self, whole: Tensor) -> None:
        with fsdp_private.without_overrides():
            self.copied_from = StorageWeakRef(whole.untyped_storage())

    def move_to(self, rows: Tensor, copy: bool, device: torch.device) -> None:
        """Gives the parameter other memory, which may have another dtype or `device`."""
        old, shape, cls = self.rows, fsdp_private.shape_of(self.param), class_on(device, self.split)
        is_alike = (old.dtype, self.param.device) == (rows.dtype, device)
        if cls is Offloaded and (copy or not (is_alike and rows.is_cpu)):
            rows, copy = self.split.pinned(rows, shape), False
        padded = self.split.padded(rows, shape, rows.device, copy)
        if not copy and padded is not rows:
            rows.data, padded = padded, rows  # the assigned tensor stays an alias on every rank
        vars(old).pop(IS_WEIGHT, None)
        self.rows = rows = padded
        vars(rows)[IS_WEIGHT] = True
        fsdp_private.replace_rows(self.param, rows, cls)
        self.split.may_be_written, self.unit.wholes = True, None
        if is_alike:
            self.unit.point_at(self)
        else:
            self._accumulator = None
            self._follow_requires_grad()
            self.unit.after_a_cast()


class _GradientTaker:
    """Passes a whole gradient to `Backward`, where autograd would store it in the parameter."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weakref.ref(weight)

    def __call__(self, grads: tuple[Tensor | None]) -> tuple[None]:
        if (weight := self._weight()) is not None:
            (grad,) = grads
            weight.backward.receive(weight, grad.full_tensor() if type(grad) is DTensor else grad)
        return (None,)


class _HookRunner:
    """Runs the user's hooks on this rank's own whole gradient, as under DDP."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weakref.ref(weight)

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or (weight := self._weight()) is None:
            return None
        for hook in [hook for hooks in weight.hooks for hook in hooks.values()]:
            if (changed := hook(grad)) is not None:
                grad = changed
        return grad


class OpenCall(Protocol):
    def close(self) -> None: ...


class Unit:
    def __init__(self, name: str, number: int, weights: Sequence[Weight]) -> None:
        """`number` stands for the unit in the itinerary, and `name` in errors."""
        self.name, self.number, self.weights = name, number, weights
        self.split = weights[0].split
        for index, weight in enumerate(weights):
            weight.unit, weight.index = self, index
        self.wholes: list[Tensor] | None = None
        """The gathered weights, for as long as they may be needed."""
        self.stream: torch.Stream | None = None
        """The stream to which the memory of `wholes` belongs."""
        self.form = ""
        """The dtypes in which the weights were last gathered, as `form_for` writes them."""
        self.call: OpenCall | None = None
        self.awaited: set[int] = set()
        """The weights whose gradients autograd is about to hand over."""
        self._versions: list[int] = []
        self.after_a_cast()

    def after_a_cast(self) -> None:
        self._carrier: fsdp_private.Carrier | HostCarrier | None = None
        self.is_on_device = all(weight.param.device == self.split.device for weight in self.weights)

    @property
    def carrier(self) -> fsdp_private.Carrier | HostCarrier:
        if self._carrier is None:
            if not self.is_on_device:
                raise RuntimeError(
                    f"Stage 3 trains {self.name} on {self.split.device}, and its weights have been "
                    "moved. Move the model back."
                )
            self._carrier = self._new_carrier([weight.param for weight in self.weights])
        return self._carrier

    def _new_carrier(self, params: Sequence[Sharded]) -> fsdp_private.Carrier | HostCarrier:
        split, inner = self.split, None
        if split.bus is None or not isinstance(params[0], Offloaded):
            return fsdp_private.Carrier(split.streams, params)
        if split.world.size > 1:
            outlines = [
                fsdp_private.dtensor_like(
                    Sharded, w.rows.new_empty((), device=split.device).expand(w.rows.shape), w.param
                )
                for w in self.weights
            ]
            inner = fsdp_private.Carrier(split.streams, outlines, has_rows=False)
        return HostCarrier(split.bus, inner, params)

    def point_at(self, weight: Weight) -> None:
        if self._carrier is not None:
            self._carrier.point_at(weight.index, weight.rows)

    def form_for(self, autocast: torch.dtype | None) -> str:
        """Returns text such as "bfloat16 1101", where 1 marks a weight that travels in 16 bits."""
        if autocast is None:
            return ""
        are_narrow = [w.may_be_narrow and w.rows.dtype == torch.float32 for w in self.weights]
        digits = "".join("01"[each] for each in are_narrow)
        return f"{str(autocast).removeprefix('torch.')} {digits}" if any(are_narrow) else ""

    def dtypes_in(self, form: str) -> list[torch.dtype | None]:
        if not form:
            return [None] * len(self.weights)
        name, digits = form.split()
        return [getattr(torch, name) if digit == "1" else None for digit in digits]

    def mark_current(self) -> None:
        self._versions = list(map(fsdp_private.version, map(_rows, self.weights)))

    @property
    def is_current(self) -> bool:
        """Whether no rows have been written since they were gathered."""
        return self._versions == list(map(fsdp_private.version, map(_rows, self.weights)))

    def close_calls(self) -> None:
        if self.call is not None:
            self.call.close()


def slots_in(model: nn.Module) -> dict[Tensor, Slots]:
    slots: dict[Tensor, Slots] = {}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.setdefault(param, []).append((module, name))
    return slots
