"""Stage 3, from set-up to the step. The state lies beside each rank's rows of the weights.

forward.py    gathers a unit when one of its modules is called
calls.py      hands the whole weights to autograd, and gathers them again in backward
backward.py   reduces each unit's gradients as soon as it has them all
itinerary.py  makes sure before each collective that every rank is about to issue it
operations.py makes a sharded tensor act as the whole one, everywhere else
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import c10d_private, fsdp_private, torch_private
from shardq8.codecs import Codec
from shardq8.comm import connections
from shardq8.comm.group import Group, device_of, is_initialized
from shardq8.comm.hybrid import Groups
from shardq8.config import Config
from shardq8.optim.convert import check_codec, select_all
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement import dtensor
from shardq8.optim.shard_set import ShardSet, shard_set_of
from shardq8.optim.state import live_state, param_state, schema
from shardq8.optim.update.updater import Updater
from shardq8.parallel import meta_init, unconverted
from shardq8.parallel.broadcast import BROADCAST_BYTES, broadcast_tensors
from shardq8.parallel.engine import ModelEngine, engine_of, engines_with, require_optimizer
from shardq8.parallel.fsdp import assignment, operations
from shardq8.parallel.fsdp.backward import Backward
from shardq8.parallel.fsdp.blocks import checked_blocks, inner_first, rounded_by_autocast
from shardq8.parallel.fsdp.forward import Forward, Hook
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.itinerary import Event, Kind
from shardq8.parallel.fsdp.max_norm import MaxNorm
from shardq8.parallel.fsdp.replaced import Replaced, successor
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.tensors import ORIGINAL, Sharded, owner_of
from shardq8.parallel.fsdp.units import Unit, Weight
from shardq8.parallel.hooks import on_each_gradient
from shardq8.parallel.wrappers import WithoutDdp
from shardq8.parallel.zero1.engine import SHARDED_WITHOUT_AN_ENGINE, Zero1Engine

Sharded.run = operations.run


class FsdpEngine(ModelEngine):
    """A model stays sharded for good, so this lasts as long as the model does."""

    stage = 3
    shards_weights = True

    @classmethod
    def device_for(cls, module: nn.Module, config: Config, group: Group) -> torch.device:
        """The model need not be on its device yet, since it may not fit there whole."""
        if not (device_ids := config.ddp_options.get("device_ids")):
            return device_of(module) or _default_device(group)
        if len(device_ids) != 1:
            raise ValueError(f"device_ids={device_ids!r} must name this rank's one device.")
        named = torch.device(device_ids[0]) if isinstance(device_ids[0], str) else device_ids[0]
        if isinstance(named, int):
            return torch.device("cuda", named)
        if named.index is None and named.type != "cpu":
            return torch.device(named.type, torch.accelerator.current_device_index())
        return named

    @classmethod
    def check(
        cls, module: nn.Module, config: Config, group: Group, optimizers: Sequence[Optimizer]
    ) -> None:
        """The optimizers are checked this early since the model cannot be made whole again."""
        cls.device_for(module, config, group)
        if isinstance(earlier := engine_of(module), FsdpEngine) and earlier.module is module:
            return
        if any(map(dtensor.is_stage_3, module.parameters())) and any(
            each.group.size > 1 for each in engines_with(module.modules())
        ):
            raise ValueError(SHARDED_WITHOUT_AN_ENGINE)
        select_all(module, config.fp32_state if optimizers else ())
        for each in optimizers:
            require_optimizer(each)
            if isinstance(each, Optimizer8bit):
                shard_set_of(each).require_whole("A change to stage 3")
        members = dict.fromkeys(module.parameters())
        cls.check_unconverted({o: unconverted.reason(o, module, members) for o in optimizers})
        for each in optimizers:
            check_codec(each, config.optimizer_options)
        if config.shard_size == 1 and group.size > 1:
            raise ValueError("With shard_size=1 stage 3 would shard nothing. Use stage=1.")
        checked_blocks(module, config.blocks)

    @classmethod
    def create(cls, module: nn.Module, config: Config, groups: Groups) -> ModelEngine:
        if groups.world.size == 1:  # there is nothing to divide
            device = cls.device_for(module, config, groups.world)
            meta_init.materialise(inner_first(module), meta_init.initialisers(module), device)
            engine = Zero1Engine(module.to(device), config, groups)
            engine.inputs_to = None if device.type == "cpu" else device
            return engine
        if (earlier := engine_of(module)) is None:
            return cls(module, config, groups)
        earlier.config = config
        return earlier

    def __init__(self, module: nn.Module, config: Config, groups: Groups) -> None:
        device = self.device_for(module, config, groups.world)
        blocks = checked_blocks(module, config.blocks)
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
            buffers = module.buffers() if config.shares_buffers else ()
            broadcast_tensors(buffers, groups.world, BROADCAST_BYTES)
            module.to(device)
            self._adopt_parameters()
        self._hook_modules()
        super().__init__(module, config, groups)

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

    def _new_wrapper(self) -> nn.Module:
        """Begins each job that the model runs, such as each `fit`."""
        self.split.ranks_may_differ = bool(self.config.ddp_options.get("find_unused_parameters"))
        self.resized = []
        self.split.itinerary.expect_nothing()
        with torch.inference_mode(False):
            self.module.to(self.device)  # what has been added or moved since the last job
            self.follow_structure()
        return Stage3Model(self)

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

    @classmethod
    def check_unconverted(cls, reasons: dict[Optimizer, str | None]) -> None:
        for optimizer, why in reasons.items():
            if why is not None:
                raise ValueError(
                    f"Stage 3 cannot run this {type(optimizer).__name__}, which would need "
                    f"whole weights. {why} Use stage=2, where it runs as under DDP."
                )

    def adopt(self, shard_set: ShardSet) -> None:
        super().adopt(shard_set)
        if shard_set.needs_matrices:  # Muon's matrices go by all-to-all
            connections.open_pairs(self.shard_group)

    def has_any(self, members: set[Any]) -> bool:
        params = (each for each in members if isinstance(each, Tensor))
        return super().has_any(members) or any(map(self.has_replaced, params))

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

    def step(self, updater: Updater) -> None:
        self._gatherer.after_backward()
        super().step(updater)
        self.split.steps, self.split.may_be_written = self.split.steps + 1, True
        self.split.itinerary.end_cycle()

    def release(self) -> None:
        self.put_away()
        self.split.itinerary.expect_nothing()
        super().release()


class Stage3Model(WithoutDdp):
    def __init__(self, engine: FsdpEngine) -> None:
        inputs_to = None if engine.device.type == "cpu" else engine.device
        super().__init__(
            engine.module, engine.group, inputs_to, engine.config.shares_buffers_each_pass
        )
        self._engine = engine

    @torch_private.eager
    def _before_forward(self) -> None:
        backward = self._engine.backward
        if torch.is_grad_enabled():
            backward.forward_synced = backward.syncs
        self._share_buffers(backward.syncs)

    def _broadcast(self, named: Iterator[tuple[str, torch.Tensor]]) -> None:
        if buffers := list(named):
            self._engine.split.announce("the model's forward pass")
            super()._broadcast(iter(buffers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        with self._engine.running():
            return super().forward(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside keep whole local gradients: fewer bytes sent, more held."""
        backward = self._engine.backward
        before, backward.syncs, backward.forward_synced = backward.syncs, False, False
        try:
            yield
        finally:
            backward.syncs = before

    def __getstate__(self) -> NoReturn:
        raise RuntimeError(
            "A stage 3 model cannot be copied or pickled. Copy its .module, which gives a sharded "
            "copy, or a whole one inside `with shardq8.gathered(model):`."
        )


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


def _default_device(group: Group) -> torch.device:
    """A job that has NCCL beside gloo trains on its GPUs, as one with NCCL alone does."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    backends = c10d_private.backends(group.handle) if is_initialized() else {}
    if kind is not None and backends.get(kind.type, "gloo") != "gloo":
        return torch.device(kind.type, torch.accelerator.current_device_index())
    return group.device


def slots_in(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    slots: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.setdefault(param, []).append((module, name))
    return slots
