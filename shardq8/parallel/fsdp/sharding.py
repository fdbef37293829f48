"""Cuts a model's parameters into rows and groups them into units, also as the model changes."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardq8._compat import c10d_private, fsdp_private, torch_private
from shardq8.comm.group import Group, device_of, is_initialized
from shardq8.config import Config
from shardq8.parallel import meta_init
from shardq8.parallel.blocks import inner_first, rounded_by_autocast
from shardq8.parallel.broadcast import BROADCAST_BYTES, broadcast_tensors
from shardq8.parallel.fsdp import attributes, operations  # noqa: F401  (it completes Sharded)
from shardq8.parallel.fsdp.backward import Backward
from shardq8.parallel.fsdp.first_rows import FirstRows
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.itinerary import Event, Kind
from shardq8.parallel.fsdp.tensors import (
    ORIGINAL,
    Offloaded,
    Replaced,
    Sharded,
    as_parameter,
    owner_of,
)
from shardq8.parallel.fsdp.units import Slots, Unit, Weight, slots_in
from shardq8.parallel.hooks import on_each_gradient


def device_for(module: nn.Module, config: Config, group: Group) -> torch.device:
    """Returns where the model will train. It need not be there yet, as it may not fit whole."""
    if not (device_ids := config.ddp_options.get("device_ids")):
        return device_of(module) or _default_device(group, config)
    if len(device_ids) != 1:
        raise ValueError(f"device_ids={device_ids!r} must name this rank's one device.")
    named = torch.device(device_ids[0]) if isinstance(device_ids[0], str) else device_ids[0]
    if isinstance(named, int):
        return torch.device("cuda", named)
    if named.type == "cpu":  # Accelerate says "cpu:0", which equals no tensor's device
        return torch.device("cpu")
    if named.index is None:
        return torch.device(named.type, torch.accelerator.current_device_index())
    return named


def _default_device(group: Group, config: Config) -> torch.device:
    """A job that has NCCL beside gloo trains on its GPUs, as one with NCCL alone does."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    backends = c10d_private.backends(group.handle) if is_initialized() else {}
    is_alone_with_a_gpu = config.offloads_all and group.size == 1
    if kind is not None and (is_alone_with_a_gpu or backends.get(kind.type, "gloo") != "gloo"):
        return torch.device(kind.type, torch.accelerator.current_device_index())
    return group.device


class Sharding:
    """Holds one model's units, and tells `Backward` which is the root and what stays whole."""

    def __init__(self, model: nn.Module, gatherer: Gatherer, backward: Backward) -> None:
        self._model, self._split = model, gatherer.split
        self._gatherer, self._backward = gatherer, backward
        self.units: list[Unit] = []
        self.blocks: dict[nn.Module, Unit] = {}
        self.left_behind: dict[Tensor, str] = {}
        """The parameters that only earlier models have, with their names. They can still train."""
        self._servers: list[_Server] = []
        self._watched: set[Tensor] = set()
        self._containers: list[dict[str, Any]] = []
        """These are the dicts in which the model's modules hold their parameters and children."""
        self._members: list[object] = []
        self._examples: dict[tuple[torch.Size, torch.dtype], Sharded] = {}

    def shard(self, blocks: Sequence[nn.Module], shares_buffers: bool) -> None:
        attributes.guard_plain_tensors()
        _guard_ddp()
        self._shard_parts([*blocks, self._model], shares_buffers)

    def change_model(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        shares_buffers: bool,
        earlier: Mapping[Tensor, str],
    ) -> None:
        """Goes on with a model that has some `earlier` weights, and shards its new blocks."""
        self._model, kept = model, set(model.parameters())
        self.left_behind = {param: name for param, name in earlier.items() if param not in kept}
        new = [block for block in blocks if all(map(self._is_new, block.parameters()))]
        self._shard_parts(new, shares_buffers)

    def _is_new(self, param: Tensor) -> bool:
        return _is_whole(param) and param not in self._watched

    def _shard_parts(self, parts: Sequence[nn.Module], shares_buffers: bool) -> None:
        """Shards one block at a time, so that a model from the meta device is never whole."""
        model, split, chosen = self._model, self._split, set(parts)
        first_values = meta_init.FirstValues(model)
        inside = {param for part in parts for param in part.parameters() if _needs_rows(param)}
        first_rows = FirstRows([param for param in model.parameters() if param in inside], split)
        # In the order in which a forward pass will probably need them.
        numbers = {m: split.itinerary.new_number() for m in model.modules() if m in chosen}
        names = {each: name for name, each in torch_private.uncompiled(model).named_modules()}
        for module in parts:
            first_values.fill(inner_first(module), split.device)
            prefix = names.get(module, "")
            if not (weights := self._shard_parameters(module, prefix, first_rows)):
                continue
            if module is model:
                self._backward.root = self._add_unit("the model", weights, numbers[module])
            else:
                unit = self._add_unit(f"the layer {prefix!r}", weights, numbers[module])
                self.blocks[module] = unit
        if model not in chosen:
            first_values.fill(inner_first(model), split.device)
        broadcast_tensors(model.buffers() if shares_buffers else (), split.world, BROADCAST_BYTES)
        self.move_the_rest()
        self._adopt_parameters()
        first_values.finish()

    def move_the_rest(self) -> None:
        """Puts buffers and whole parameters on the device. `Module.to` is slow on sharded ones."""
        model, device = self._model, self._split.device
        if any(each.device != device for each in (*model.parameters(), *model.buffers())):
            model.to(device)

    def _shard_parameters(
        self, module: nn.Module, prefix: str, first_rows: FirstRows
    ) -> list[Weight]:
        """Shards the parameters that no inner block has taken, but no scalar or empty one."""
        named = torch_private.uncompiled(module).named_parameters(prefix)
        own = {p: name for name, p in named if not owner_of(p) and p.dim() and p.numel()}
        rows = first_rows.take(list(filter(_needs_rows, own)))
        slots = slots_in(module)
        narrow = rounded_by_autocast(module) if module is not self._model else set()
        weights = [self._new_weight(name, p, rows.get(p), slots[p]) for p, name in own.items()]
        for weight, param in zip(weights, own, strict=True):
            weight.may_be_narrow = param in narrow
        return weights

    def _new_weight(self, name: str, old: Any, rows: Tensor | None, slots: Slots) -> Weight:
        """Puts a sharded parameter in place of a whole one, which then stands for it."""
        split, param = self._split, old
        with fsdp_private.bookkeeping():
            if rows is None:  # a deep copy is sharded already
                own = fsdp_private.rows_in(old)
                if isinstance(old, Offloaded):
                    own = split.pinned(own, old.shape)
                else:
                    own = split.padded(own, old.shape, split.device, copy=False)
                fsdp_private.replace_rows(old, own)
            else:
                param = self._sharded(rows, old.shape)
                param.requires_grad, param.__dict__ = old.requires_grad, vars(old)
                vars(param).update({ORIGINAL: old, "_is_param": True})
        weight = Weight(name, param, slots, split, self._backward)
        if param is not old:
            weight.take_hooks_of(old)
            weight.note_copy_of(old)
            weight.put_in_modules(param, instead_of=old)
            old.grad, old.data = None, torch.empty(0, dtype=old.dtype, device=old.device)
            old.__class__ = Replaced
        return weight

    def _sharded(self, rows: Tensor, shape: torch.Size) -> Sharded:
        """Weights of one shape and dtype share DTensor's description, which is slow to make."""
        if (example := self._examples.get((shape, rows.dtype))) is None:
            example = Sharded.cut(torch.empty_like(rows, device="meta"), shape, self._split)
            self._examples[shape, rows.dtype] = example
        return fsdp_private.dtensor_like(Offloaded if self._split.bus else Sharded, rows, example)

    def _add_unit(self, name: str, weights: Sequence[Weight], number: int) -> Unit:
        self.units.append(unit := Unit(name, number, weights))
        self._servers.append(_Server(unit, self._gatherer, self._backward))
        self._split.itinerary.register(number, self._servers[-1])
        return unit

    def follow_model(self) -> None:
        """Notices layers and parameters that have been added, moved or removed."""
        if self._current_members() != self._members:
            self._adopt_parameters()

    def _current_members(self) -> list[object]:
        held = itertools.chain.from_iterable(map(dict.values, self._containers))
        return [*map(id, held), *itertools.chain.from_iterable(self._containers)]

    def _adopt_parameters(self) -> None:
        """Finds the parameters that are in no unit. Whole ones stay whole on every rank."""
        slots = slots_in(self._model)
        replicated: list[Tensor] = []
        for weight in (weight for unit in self.units for weight in unit.weights):
            weight.slots = slots.get(weight.param, [])
        for name, param in torch_private.uncompiled(self._model).named_parameters():
            if not isinstance(param, nn.Parameter) or owner_of(param):
                continue
            if isinstance(param, Sharded):
                weight = self._new_weight(name, param, None, slots[param])
                self._add_unit(name, [weight], self._split.itinerary.new_number())
            else:
                replicated.append(as_parameter(param))
        if new := [param for param in replicated if param not in self._watched]:
            self._split.announce(f"a model with {len(new)} new parameters")
            broadcast_tensors(new, self._split.world, BROADCAST_BYTES)
            on_each_gradient(new, self._backward.note_replicated)
            self._watched.update(new)
        earlier = (p for p in self.left_behind if p in self._watched and p not in slots)
        self._backward.replicated = [*replicated, *earlier]
        kinds = fsdp_private.parameters_in, fsdp_private.children_in
        self._containers = [kind(module) for module in self._model.modules() for kind in kinds]
        self._members = self._current_members()


def _needs_rows(param: Tensor) -> bool:
    """Says whether a parameter is whole and is to be sharded. Scalars and empty ones stay whole."""
    return _is_whole(param) and param.dim() > 0 and param.numel() > 0


def _is_whole(param: Tensor) -> bool:
    return not isinstance(param, Sharded) and not owner_of(param)


@functools.cache
def _guard_ddp() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_ddp)


def _refuse_ddp(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """Stops DDP's constructor, whose reducer would overwrite the sharded gradients."""
    if isinstance(parent, DistributedDataParallel) and child is not None:
        ignored = torch_private.names_ignored_by_ddp(child)
        if any(isinstance(p, Sharded) for n, p in child.named_parameters() if n not in ignored):
            raise ValueError(
                "Stage 3 has sharded this model for good, so DistributedDataParallel cannot wrap "
                "it. Go on with shardq8.shard(model, optimizer, stage=3), or wrap a deepcopy made "
                "inside `with shardq8.gathered(model):`."
            )


class _Server:
    """Takes part in another rank's collective for one unit, when the itinerary says so."""

    def __init__(self, unit: Unit, gatherer: Gatherer, backward: Backward) -> None:
        self._unit, self._gatherer, self._backward = unit, gatherer, backward

    def serve(self, event: Event) -> None:
        if event.kind == Kind.REDUCE:
            self._backward.reduce(self._unit)
        elif event.kind == Kind.FETCH:
            self._unit.weights[int(event.detail)].fetch()
        else:
            self._gatherer.carry(self._unit, event)

    def note_that_ranks_differ(self) -> None:
        self._unit.split.ranks_may_differ = True


def refuse_scripted(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
            raise TypeError(
                f"Stage 3 cannot shard the weights of {name or 'the model'!r}, which TorchScript "
                "holds. Use that module without torch.jit, or stage=2."
            )
