"""Stage 3, from set-up to the step. The state lies beside each rank's rows of the weights.

forward.py    gathers a unit when one of its modules is called
calls.py      hands the whole weights to autograd, and gathers them again in backward
backward.py   reduces each unit's gradients as soon as it has them all
itinerary.py  makes sure before each collective that every rank is about to issue it
operations.py makes a sharded tensor act as the whole one, everywhere else
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import fsdp_private, torch_private
from shardq8.codecs import Codec
from shardq8.comm.hybrid import Groups
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import live_state, param_state, schema
from shardq8.parallel.broadcast import BROADCAST_BYTES, broadcast_tensors
from shardq8.parallel.engine import STAGE_3_ENGINES, ModelEngine
from shardq8.parallel.fsdp import assignment, meta_init, operations
from shardq8.parallel.fsdp.backward import Backward
from shardq8.parallel.fsdp.blocks import inner_first, rounded_by_autocast
from shardq8.parallel.fsdp.forward import Forward, Hook
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.itinerary import Event, Kind
from shardq8.parallel.fsdp.max_norm import MaxNorm
from shardq8.parallel.fsdp.replaced import Replaced, successor
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.tensors import ORIGINAL, Sharded, owner_of
from shardq8.parallel.fsdp.units import Unit, Weight
from shardq8.parallel.hooks import on_each_gradient

Sharded.run = operations.run


class FsdpEngine(ModelEngine):
    """A model stays sharded for good, so this lasts as long as the model does."""

    stage = 3

    def __init__(
        self,
        module: nn.Module,
        groups: Groups,
        device: torch.device,
        blocks: Sequence[nn.Module],
        shares_buffers: bool,
    ) -> None:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)  # FSDP2 computes on the current one
        assignment.guard_plain_tensors()
        self.module, self.device, self.split = module, device, RowSplit(groups, device)
        self._streams = fsdp_private.Streams(self.split.mesh)
        self._gatherer = Gatherer(self.split, self._streams)
        self.backward = Backward(self.split, self._streams, self._gatherer)
        parts = self.split, self._streams, self._gatherer, self.backward
        self.forward = Forward(*parts, self.follow_structure)
        self.units: list[Unit] = []
        self.lendings = 0
        """How many blocks of `gathered` are open."""
        self.resized: list[Weight] = []
        self._servers: list[_Server] = []
        self._watched: set[Tensor] = set()
        self._containers: list[dict[str, Any]] = []
        self._members: list[object] = []
        with torch.inference_mode(False):
            self._shard(blocks)
            buffers = module.buffers() if shares_buffers else ()
            broadcast_tensors(buffers, groups.world, BROADCAST_BYTES)
            module.to(device)
            self._adopt_parameters()
        self._hook_modules()
        super().__init__(module, groups)
        STAGE_3_ENGINES.add(self)

    def _shard(self, blocks: Sequence[nn.Module]) -> None:
        """A block at a time, so that a model from the meta device is never whole."""
        model, ways, chosen = (
            self.module,
            meta_init.initialisers(self.module),
            {self.module, *blocks},
        )
        # In the order in which a forward pass will probably need them.
        numbers = {m: self.split.itinerary.new_number() for m in model.modules() if m in chosen}
        names = {each: name for name, each in torch_private.uncompiled(model).named_modules()}
        for module in (*blocks, model):
            meta_init.materialise(inner_first(module), ways, self.device)
            prefix = names.get(module, "")
            named = torch_private.uncompiled(module).named_parameters(prefix)
            own = {p: name for name, p in named if p.dim() and p.numel() and not owner_of(p)}
            wholes = [param for param in own if not isinstance(param, Sharded)]
            broadcast_tensors(wholes, self.split.world, BROADCAST_BYTES)
            narrow = rounded_by_autocast(module) if module is not model else set()
            slots = slots_in(module)
            weights = [self._weight(name, p, slots[p], p in narrow) for p, name in own.items()]
            if weights and module is model:
                self.backward.root = self._add_unit("the model", weights, numbers[module])
            elif weights:
                unit = self._add_unit(f"the layer {prefix!r}", weights, numbers[module])
                self.forward.blocks[module] = unit

    def _weight(
        self, name: str, old: Tensor, slots: list[tuple[nn.Module, str]], is_narrow: bool
    ) -> Weight:
        """Puts a sharded parameter in place of a whole one, which then stands for it."""
        with fsdp_private.bookkeeping():
            if isinstance(old, Sharded):  # of a deep copy
                param, rows = old, fsdp_private.rows_in(old)
                fsdp_private.replace_rows(
                    old, self.split.padded(rows, old.shape, self.device, False)
                )
            else:
                rows = self.split.padded(self.split.own_rows(old), old.shape, self.device, True)
                param = Sharded.cut(rows, old.shape, self.split)
                param.requires_grad, param.__dict__ = old.requires_grad, vars(old)
                vars(param).update({ORIGINAL: old, "_is_param": True})
        weight = Weight(name, param, self.split, self.backward)
        weight.slots, weight.may_be_narrow = slots, is_narrow
        if param is not old:
            weight.take_hooks_of(old)
            weight.put_in_modules(param, instead_of=old)
            old.grad, old.data = None, old.data.new_empty(0)
            old.__class__ = Replaced
        return weight

    def _add_unit(self, name: str, weights: Sequence[Weight], number: int) -> Unit:
        self.units.append(unit := Unit(name, number, weights, self._streams))
        self._servers.append(_Server(unit, self._gatherer, self.backward))
        self.split.itinerary.register(number, self._servers[-1])
        return unit

    def _hook_modules(self) -> None:
        blocks, root = self.forward.blocks, self.backward.root
        in_root = {weight.param for weight in root.weights} if root else set()
        for module in self.module.modules():
            has_root_weights = any(param in in_root for param in module.parameters())
            can_generate = hasattr(type(module), "generate")
            if module in blocks or module is self.module or has_root_weights or can_generate:
                self.forward.hook(module)
            is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if is_embedding and module.max_norm is not None and (weight := owner_of(module.weight)):
                self.backward.max_norms.append(limit := MaxNorm(module, weight))  # type: ignore[arg-type]
                module.register_forward_pre_hook(Hook(limit.note_lookup), with_kwargs=True)

    def _current_members(self) -> list[object]:
        held = itertools.chain.from_iterable(map(dict.values, self._containers))
        return [*map(id, held), *itertools.chain.from_iterable(self._containers)]

    def follow_structure(self) -> None:
        """Notices layers and parameters that have been added, moved or removed."""
        if self._current_members() != self._members and not self.lendings:
            self._adopt_parameters()

    def _adopt_parameters(self) -> None:
        """Scalars, and parameters that came after sharding, stay whole on every rank."""
        slots = slots_in(self.module)
        replicated: list[Tensor] = []
        for weight in (weight for unit in self.units for weight in unit.weights):
            weight.slots = slots.get(weight.param, [])
        for name, param in torch_private.uncompiled(self.module).named_parameters():
            if not isinstance(param, nn.Parameter) or owner_of(param):
                continue
            if isinstance(param, Sharded):
                weight = self._weight(name, param, slots[param], is_narrow=False)
                self._add_unit(name, [weight], self.split.itinerary.new_number())
            else:
                replicated.append(param)
        if new := [param for param in replicated if param not in self._watched]:
            self.split.announce(f"a model with {len(new)} new parameters")
            broadcast_tensors(new, self.split.world, BROADCAST_BYTES)
            on_each_gradient(new, weakref.WeakMethod(self.backward.note_replicated))
            self._watched.update(new)
        self.backward.replicated = replicated
        modules = list(self.module.modules())
        self._containers = [
            *map(fsdp_private.parameters_in, modules),
            *map(fsdp_private.children_in, modules),
        ]
        self._members = self._current_members()

    def start(self, ranks_may_differ: bool) -> None:
        """Comes before each job that the model runs, such as each `fit`."""
        self.split.ranks_may_differ, self.resized = ranks_may_differ, []
        self.split.itinerary.expect_nothing()
        with torch.inference_mode(False):
            self.module.to(self.device)  # what has been added or moved since the last job
            self.follow_structure()

    @property
    def description(self) -> str:
        return f"{super().description}, with {len(self.forward.blocks)} blocks"

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a call of the whole model, or a step of Lightning's."""
        try:
            with self.forward.keeping_root():
                yield
        except torch.OutOfMemoryError:
            # Users catch this and go on. The ranks that did not run out would wait for ever.
            self.split.announce("a forward pass that runs out of memory")
            raise
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            raise RuntimeError(
                "At stage 3, torch.func cannot differentiate inside a block. Pass blocks=... "
                "without the module that does that, or use torch.autograd.grad there."
            ) from error

    def put_away(self) -> None:
        """Leaves only sharded parameters in the modules, and keeps no gathered weights."""
        self.backward.recover()
        self.forward.close_root_now()
        for unit in self.units:
            unit.close_calls()
            unit.wholes = None

    def synchronised(self) -> dict[Tensor, str]:
        named = super().synchronised().items()
        return {owner.param if (owner := owner_of(p)) else p: name for p, name in named}

    def has_replaced(self, param: Tensor) -> bool:
        return (owner := owner_of(param)) is not None and owner.split is self.split

    def prepare(self, optimizer: Optimizer) -> None:
        """The optimizer may still hold the parameters from before sharding."""
        moved: dict[Tensor, Tensor] = {}
        for group in optimizer.param_groups:
            for index, param in enumerate(group["params"]):
                if isinstance(param, Replaced):
                    moved[param] = group["params"][index] = successor(param)
        states = {moved[p]: optimizer.state.pop(p) for p in moved if p in optimizer.state}
        if not isinstance(optimizer, Optimizer8bit):
            optimizer.state.update(states)  # the conversion cuts it
            return
        shard_set = shard_set_of(optimizer)
        shard_set.fp32_params = {moved.get(param, param) for param in shard_set.fp32_params}
        for shard in shard_set.plan().shards if states else ():
            held, param = states.get(shard.param, {}), shard.param
            if codec := held and param_state.codec_of(shard.rule, held):
                entry = param_state.stored_in(held) | {"codec": codec.name, "shape": param.shape}
                saved = schema.read_entry(entry, shard.rule, param.shape, param.numel(), param)
                others = param_state.others_in(shard.rule, held)
                optimizer.state[param] = live_state.restored(shard, saved, others)

    def admit(self, codecs: Mapping[Tensor, Codec], undivided: bool) -> None:
        self.require_members(codecs)

    def require_members(self, params: Iterable[Tensor]) -> None:
        """A layer that has left the model may stay in the optimizer, and gets no gradient."""
        super().require_members(param for param in params if not self.has_replaced(param))

    def copies_of(self, param: Tensor) -> tuple[int, int]:
        world = self.split.world
        return super().copies_of(param) if isinstance(param, Sharded) else (world.rank, world.size)

    def require_ready(self) -> None:
        super().require_ready()
        if self.lendings:
            raise RuntimeError(
                "optimizer.step() was called inside shardq8.gathered, whose whole weights are "
                "copies. At stage 3, train outside that block."
            )
        if self.resized:
            raise RuntimeError(
                f"{self.resized[0].name} was resized inside shardq8.gathered, which at stage 3 "
                "makes it a new parameter. Make a new optimizer, and call shardq8.shard again."
            )
        self.put_away()
        if self.backward.has_unreduced():
            raise RuntimeError(
                "At stage 3, these gradients have not been reduced over the ranks, since they come "
                "from inside no_sync() or shardq8.gathered. Run the last backward pass outside."
            )

    def step(self, buckets: Iterable[int], update: Callable[[int], None]) -> None:
        self._gatherer.after_backward()
        update(0)
        self.split.steps, self.split.may_be_written = self.split.steps + 1, True
        self.split.itinerary.end_cycle()

    def stop(self) -> None:
        self.put_away()
        self.split.itinerary.expect_nothing()


class _Server:
    """Takes part in another rank's collective for one unit."""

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


def slots_in(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    slots: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.setdefault(param, []).append((module, name))
    return slots
