"""The object that owns one model's job, with what all stages have in common, and how to find it.

Its life cycle, in the order of the methods below and of each stage's subclass:

check        refuses a model while nothing has been changed
wrap         returns the module that users call
attach       converts the optimizers, and leaves each with this rank's shards of the state
accumulating surrounds the backward passes that no step follows
step         updates each bucket and publishes its weights (shardq8.optim.engine)
release      takes our hooks off the model
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardq8 import kernels
from shardq8._compat import torch_private
from shardq8._log import log
from shardq8._text import printable
from shardq8.comm.group import Group, device_of
from shardq8.comm.hybrid import Groups
from shardq8.config import Config
from shardq8.optim.convert import check_codec, convert_with, select, select_all
from shardq8.optim.engine import Engine
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.shard_set import ShardSet, shard_set_of
from shardq8.optim.state import casts
from shardq8.optim.wrapping import with_inner
from shardq8.parallel import agreement, unconverted
from shardq8.parallel.activation_checkpointing import CheckpointedForward, named_blocks
from shardq8.parallel.wrappers import unwrapped

_engines: "weakref.WeakKeyDictionary[ModelEngine, None]" = weakref.WeakKeyDictionary()
_kept_by_wrapper: "weakref.WeakKeyDictionary[nn.Module, ModelEngine]" = weakref.WeakKeyDictionary()
"""An attribute of the wrapper would stop users from copying or pickling a stage 1 model."""


class ModelEngine(Engine, ABC):
    stage: int
    shards_weights = False
    """Such an engine stays with its model for good, since the sharding cannot be undone."""
    tolerates_others = False
    """Whether it can train a parameter that another such engine trains too."""
    sharded = "shardq8 does not shard its state"
    """What the engine leaves undone for an unconverted optimizer, in the words of a warning."""

    @classmethod
    def device_for(cls, module: nn.Module, config: Config, group: Group) -> torch.device | None:
        """Returns the accelerator that the model will train on, if any."""
        return device_of(module)

    @classmethod
    @abstractmethod
    def check(
        cls, module: nn.Module, config: Config, group: Group, optimizers: Sequence[Optimizer]
    ) -> None:
        """Raises if this stage cannot take the model. The optimizers may not be known yet."""

    @classmethod
    def create(cls, module: nn.Module, config: Config, groups: Groups) -> "ModelEngine":
        return cls(module, config, groups)

    def __init__(self, module: nn.Module, config: Config, groups: Groups) -> None:
        self.module, self.config, self.groups = module, config, groups
        self.group, self.shard_group = groups.world, groups.shard_group
        self.ranks = groups.shard_group.size
        self.replica, self.replicas = groups.replicas.rank, groups.replicas.size
        self.unconverted: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self.shard_sets: weakref.WeakKeyDictionary[ShardSet, None] = weakref.WeakKeyDictionary()
        self._names = self.synchronised()
        self._wrapper: weakref.ref[nn.Module] | None = None
        self._checkpointed: list[CheckpointedForward] = []
        self.rivals: weakref.WeakKeyDictionary[ModelEngine, set[Tensor]]
        self.rivals = weakref.WeakKeyDictionary()
        """The engines that would get in this one's way, with the parameters that both have."""

    def wrap(self) -> nn.Module:
        self._checkpoint_blocks(named_blocks(self.module, self.config))
        wrapper = self._new_wrapper()
        self._wrapper, _kept_by_wrapper[wrapper], _engines[self] = weakref.ref(wrapper), self, None
        return wrapper

    def note_rivals(self, rivals: Mapping["ModelEngine", set[Tensor]]) -> None:
        for rival, shared in rivals.items():
            self.rivals[rival] = rival.rivals[self] = shared

    def release_rivals(self) -> None:
        """Takes over the shared parameters that were frozen at first, and no longer are."""
        for rival, shared in list(self.rivals.items()):
            if not rival.is_released and any(param.requires_grad for param in shared):
                rival.release()

    def _checkpoint_blocks(self, blocks: Mapping[str, nn.Module]) -> None:
        for each in self._checkpointed:
            each.remove()
        self._checkpointed = [CheckpointedForward(*named, self) for named in blocks.items()]

    @abstractmethod
    def _new_wrapper(self) -> nn.Module: ...

    @property
    def wrapper(self) -> Any:
        """What `wrap` returned, until it is released or its user drops it."""
        return self._wrapper and self._wrapper()

    @property
    def is_released(self) -> bool:
        return self._wrapper is None

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        """Converts the optimizers in place. Call it on every rank."""
        optimizers = [inner for each in optimizers for inner in _attached_in(each) or [each]]
        classes = [type(each) for each in optimizers]
        with self.group.together():
            reasons = self._convert(optimizers)
        facts = (f for each in optimizers for f in agreement.optimizer_facts(each, self.module))
        agreement.require_same(facts, self.group)
        converted = [shard_set_of(each) for each, why in reasons.items() if why is None]
        for shard_set in sorted(converted, key=lambda each: each.engine.ranks == 1):
            self.adopt(shard_set)
        for each, why in reasons.items():
            if why is not None:
                self.leave_whole(each)
                if self.group.rank == 0:
                    unconverted.warn(each, why, self.sharded)
        if self.group.rank == 0 and optimizers:
            self._announce(classes, optimizers)

    def _convert(self, optimizers: Sequence[Optimizer]) -> dict[Optimizer, str | None]:
        """Returns the reason for which each optimizer stays as it is, or None."""
        module, options = torch_private.uncompiled(self.module), self.config.optimizer_options
        fp32_params = self._fp32_parameters()
        kinds = (nn.Embedding, nn.EmbeddingBag) if self.config.guards_embeddings else ()
        embeddings = {param for kind in kinds for param in select(module, kind)}
        for each in optimizers:
            require_optimizer(each)
            self.prepare(each)
        members = self.synchronised() if self.group.size > 1 else None
        reasons = {each: unconverted.reason(each, module, members) for each in optimizers}
        for each in filter(reasons.get, optimizers):
            self.check_unconverted(each)
        convertible = [each for each, why in reasons.items() if why is None]
        for each in convertible:
            self.require_members(unconverted.params_of(each))
            if not _is_sharded(each):
                check_codec(each, options)
        for each in convertible:
            if not _is_sharded(each):
                _undo_loading_by_position(each, self.synchronised())
                convert_with(each, options, fp32_params, embeddings)
            self.check_converted(each)
        return reasons

    def _fp32_parameters(self) -> set[Tensor]:
        return select_all(torch_private.uncompiled(self.module), self.config.fp32_state)

    def prepare(self, optimizer: Optimizer) -> None:
        """Readies an optimizer for its conversion."""

    def check_unconverted(self, optimizer: Optimizer) -> None:
        """Raises if this stage cannot run an optimizer that stays as it is."""

    def check_converted(self, optimizer: Optimizer) -> None:
        """Refuses, or warns of, what this stage cannot do for a converted optimizer."""

    def adopt(self, shard_set: ShardSet) -> None:
        """Leaves a converted optimizer with this rank's shards of its state."""
        earlier = shard_set.engine
        self.register(shard_set, earlier)
        shard_set.use(self)
        shard_set.plan()
        if earlier.ranks == 1:
            self.cut_whole_state(shard_set)

    def register(self, shard_set: ShardSet, earlier: Engine) -> None:
        """Notes an optimizer that steps this model, and that had the `earlier` engine until now."""
        self.shard_sets[shard_set] = None

    def cut_whole_state(self, shard_set: ShardSet) -> None:
        """Drops what the other ranks own of any state that the optimizer came with."""

    def leave_whole(self, optimizer: Optimizer) -> None:
        """Takes on an optimizer that stays as it is, and so needs whole gradients."""
        self.unconverted[optimizer] = None

    def is_attached(self, optimizer: Optimizer) -> bool:
        is_whole = any(each in self.unconverted for each in with_inner(optimizer))
        return is_whole or any(engine_of(each) is self for each in _attached_in(optimizer))

    @property
    def description(self) -> str:
        return f"stage {self.stage}" + f", in groups of {self.ranks}" * (self.replicas > 1)

    def _announce(self, classes: Sequence[type], optimizers: Sequence[Optimizer]) -> None:
        """Logs the set-up line. `classes` are the optimizers' from before their conversion."""
        group = self.group
        changes, back_ends = [], set()
        for before, optimizer in zip(classes, optimizers, strict=True):
            if not isinstance(optimizer, Optimizer8bit):
                changes.append(f"{before.__name__} (as it is)")
                continue
            shards = shard_set_of(optimizer).plan().shards
            codecs = sorted({shard.codec.name for shard in shards} - {"fp32"}) or ["fp32"]
            after = f"{type(optimizer).__name__} ({', '.join(codecs)})"
            changes.append(after if before is type(optimizer) else f"{before.__name__} -> {after}")
            back_ends |= {
                kernels.name_for(shard.backend, shard.variant(shard.param.dtype), shard.device)
                for shard in shards
                if shard.param.requires_grad
            }
        ranks = f"{group.size} ranks over {group.transport}" if group.size > 1 else "1 rank"
        names = " and ".join(sorted(back_ends)) or "none"
        line = f"shardq8: {', '.join(changes)}; {self.description}; {ranks}; back end {names}"
        log.info(printable(line))

    def synchronised(self) -> dict[Tensor, str]:
        """Returns the parameters whose gradients are reduced, with their names."""
        ignored = torch_private.names_ignored_by_ddp(self.module)
        named = torch_private.uncompiled(self.module).named_parameters()
        return {param: name for name, param in named if name not in ignored}

    def name(self, param: Tensor) -> str | None:
        return self._names.get(param)

    def require_members(self, params: Iterable[Tensor]) -> None:
        self._names = self.synchronised()
        for index, param in enumerate(params):
            if param not in self._names and self.group.size > 1:
                raise ValueError(
                    f"The optimizer's parameter {index} (shape {list(param.shape)}) is not among "
                    "those that the model synchronises, so its gradient would differ from rank to "
                    "rank. Register it in the model."
                )

    def has_any(self, members: set[Any]) -> bool:
        """Whether one of these modules or parameters is in the model."""
        return not members.isdisjoint((*self.module.modules(), *self.module.parameters()))

    def recomputing(self, block: nn.Module) -> AbstractContextManager[None]:
        """Surrounds the second run of a block under `activation_checkpointing`."""
        return nullcontext()

    def parameter_for(self, weight: Tensor) -> Tensor:
        """Returns the parameter for which a running module holds this tensor."""
        return weight

    def accumulating(self) -> AbstractContextManager[None]:
        """Surrounds passes that no step follows. They hold no more gradients than others do."""
        return nullcontext()

    def require_ready(self) -> None:
        if self.group.size > 1:
            require_outside_backward()

    def release(self) -> None:
        """Takes our hooks off the model. Its optimizers keep their state, and can be saved."""
        if self.wrapper is not None:
            del _kept_by_wrapper[self.wrapper]
        self._wrapper = None
        self._checkpoint_blocks({})


def _live_engines() -> list[ModelEngine]:
    return [each for each in _engines if each.shards_weights or each.wrapper is not None]


def make_way(module: nn.Module, new: type[ModelEngine]) -> dict[ModelEngine, set[Tensor]]:
    """Releases the engines that a new one replaces. Returns those that share frozen weights."""
    params, rivals = set[Tensor](module.parameters()), {}
    for each in [each for each in _engines if not each.is_released]:
        if unwrapped(each.module) is unwrapped(module):
            each.release()
        elif not (each.shards_weights or (each.tolerates_others and new.tolerates_others)):
            shared = params.intersection(each.module.parameters())
            if any(param.requires_grad for param in shared):
                each.release()
            elif shared:
                rivals[each] = shared
    return rivals


def engine_of(holder: object) -> ModelEngine | None:
    """Returns the engine of a model, wrapped or not, or of an optimizer that is attached to one."""
    if isinstance(holder, nn.Module):
        module = unwrapped(holder)
        return next((each for each in _live_engines() if unwrapped(each.module) is module), None)
    engines = (
        shard_set_of(each).engine for each in with_inner(holder) if isinstance(each, Optimizer8bit)
    )
    return next((each for each in engines if isinstance(each, ModelEngine)), None)


def engines_with(members: Iterable[nn.Module | Tensor]) -> list[ModelEngine]:
    """Returns the engines whose models have any of these modules or parameters."""
    wanted = set(members)
    return [each for each in _live_engines() if each.has_any(wanted)]


def group_of(*holders: object) -> Group | None:
    """Returns the ranks over which the first of these models or optimizers is spread, if any is."""
    for holder in holders:
        if engine := engine_of(holder):
            return engine.group
        holder = torch_private.uncompiled(holder) if isinstance(holder, nn.Module) else holder
        if isinstance(holder, DistributedDataParallel):
            return Group(holder.process_group, home=device_of(holder))
    return None


def release(wrapper: nn.Module | None) -> None:
    """Releases the engine that made this wrapper, unless the model has been wrapped anew."""
    if wrapper is not None and (engine := _kept_by_wrapper.get(wrapper)):
        engine.release()


def require_outside_backward() -> None:
    if torch_private.in_backward():
        raise RuntimeError(
            "optimizer.step() was called during the backward pass, as from a gradient hook, where "
            "gradients have not been reduced over the ranks yet. Call it after backward(). To step "
            "sooner, pass stage=2 and step_in_backward=True."
        )


def require_optimizer(optimizer: object) -> None:
    if not (with_inner(optimizer) and hasattr(optimizer, "param_groups")):
        raise TypeError(f"shardq8 needs an optimizer, not a {type(optimizer).__name__}.")


def _attached_in(optimizer: object) -> list[Optimizer]:
    """Returns the optimizer, or those that it wraps, if they have been attached to a model."""
    ours = {shard_set_of(o): o for o in with_inner(optimizer) if isinstance(o, Optimizer8bit)}
    return [each for shard_set, each in ours.items() if isinstance(shard_set.engine, ModelEngine)]


def _is_sharded(optimizer: Optimizer) -> bool:
    """Whether it has been sharded before, as by an earlier `fit`."""
    return isinstance(optimizer, Optimizer8bit) and shard_set_of(optimizer).engine.ranks > 1


def _undo_loading_by_position(optimizer: Optimizer, names: dict[Tensor, str]) -> None:
    """torch's loader goes by position, and leaves the saved names, which show any other order."""
    was_loaded = any(map(casts.went_through_torch, optimizer.state.values()))
    for group in optimizer.param_groups if was_loaded else ():
        saved, live = group.get("param_names", []), [names.get(p, "") for p in group["params"]]
        if saved != live and sorted(saved) == sorted(live):
            states = [optimizer.state.pop(param, None) for param in group["params"]]
            by_name = dict(zip(saved, states, strict=True))
            optimizer.state.update({p: s for p in group["params"] if (s := by_name[names[p]])})
            group["param_names"] = live
