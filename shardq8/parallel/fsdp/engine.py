"""Stage 3, from set-up to the step. A rank holds some rows of each weight, and their state.

The engine's methods follow a job in order. They leave the details to these modules:

sharding.py   cuts the parameters into rows, and groups them into units that are gathered together
forward.py    hooks the modules, to gather each unit when it is called
calls.py      gives a unit's modules whole weights for one call, and again in backward
backward.py   reduces each unit's gradients as soon as it has them all
sums.py       decides which gradients add up in fp32
offload.py    carries rows and gradients between the host and the GPU, under offload="all"
itinerary.py  makes sure before each collective that every rank is about to issue it
operations.py makes a sharded tensor act as the whole one, everywhere else
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import fsdp_private
from shardq8.codecs import Codec
from shardq8.comm import connections
from shardq8.comm.group import Group
from shardq8.comm.hybrid import Groups
from shardq8.config import Config
from shardq8.optim import background
from shardq8.optim.convert import check_codec, select_all
from shardq8.optim.engine import Engine
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement import dtensor
from shardq8.optim.placement.base import Placement
from shardq8.optim.shard_set import ShardSet, shard_set_of
from shardq8.optim.update.updater import Updater
from shardq8.optim.wrapping import with_inner
from shardq8.parallel import host, meta_init, unconverted
from shardq8.parallel.blocks import checked_blocks, warn_if_mostly_outside
from shardq8.parallel.engine import ModelEngine, engine_of, engines_with, require_optimizer
from shardq8.parallel.fsdp import offload, optimizers, sharding
from shardq8.parallel.fsdp.alone import AloneEngine
from shardq8.parallel.fsdp.backward import Backward
from shardq8.parallel.fsdp.forward import Forward
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.tensors import Sharded, owner_of
from shardq8.parallel.fsdp.units import Unit, Weight
from shardq8.parallel.fsdp.wrapper import Stage3Model

_SHARDED_APART = (
    "Stage 3 has sharded parts of this model in separate jobs, which cannot be joined. Shard them "
    "together from the start, or use a deepcopy of each, made inside shardq8.gathered."
)


class FsdpEngine(ModelEngine):
    """Runs a model at stage 3. Sharding cannot be undone, so the engine lasts as the model does."""

    stage = 3
    shards_weights = True
    sharded = "shardq8 shards only the state that has a weight's shape, and quantizes none"

    # 1. Set-up: the model is sharded, and its modules get hooks.

    @classmethod
    def device_for(cls, module: nn.Module, config: Config, group: Group) -> torch.device:
        return sharding.device_for(module, config, group)

    @classmethod
    def check(
        cls, module: nn.Module, config: Config, group: Group, given: Sequence[Optimizer]
    ) -> None:
        """Refuses a model or optimizer before sharding, which could not be undone."""
        device = cls.device_for(module, config, group)
        if earlier := _engine_to_continue(module):
            if config.streams_through(device) != bool(earlier.split.bus):
                raise ValueError(
                    'offload="all" must be the same as when this model was first sharded. To '
                    "change it, save a checkpoint and load that into a new model."
                )
            if earlier is not engine_of(module):
                earlier.check_next_model(module, config)
            return
        if any(map(dtensor.is_stage_3, module.parameters())) and any(
            each.group.size > 1 for each in engines_with(module.modules())
        ):
            raise ValueError(_SHARDED_APART)
        select_all(module, config.fp32_state if given else ())
        members = dict.fromkeys(module.parameters())
        for each in given:
            require_optimizer(each)
            if isinstance(each, Optimizer8bit) and shard_set_of(each).engine.ranks > 1:
                raise RuntimeError(
                    "This optimizer is sharded already, and cannot change to stage 3. Call "
                    "shardq8.save, shard a new model and optimizer, and shardq8.load into those."
                )
            if unconverted.reason(each, module, members) is None:
                check_codec(each, config.optimizer_options)
            elif group.size > 1:
                optimizers.require_runnable(each, module)
        if config.shard_size == 1 and group.size > 1:
            raise ValueError("With shard_size=1 stage 3 would shard nothing. Use stage=1.")
        if config.keeps_rows(group.size == 1, device):
            sharding.refuse_scripted(module)
        blocks = checked_blocks(module, config.blocks)
        if config.streams_through(device) and config.blocks is None and group.rank == 0:
            warn_if_mostly_outside(module, blocks)
        meta_init.FirstValues(module)
        if config.offloads_all:
            needed = host.bytes_for(module, config, config.shard_size or group.size, given)
            host.require_memory(needed, group.size)

    @classmethod
    def create(cls, module: nn.Module, config: Config, groups: Groups) -> ModelEngine:
        device = cls.device_for(module, config, groups.world)
        if config.offloads_all:
            host.use_share_of_cores(groups.world.size)
        if (earlier := engine_of(module)) is not None:
            earlier.module, earlier.config = module, config  # it may have been compiled anew
            return earlier
        if (earlier := _engine_to_continue(module)) is not None:
            earlier.change_model(module, config)
            return earlier
        if not config.keeps_rows(groups.world.size == 1, device):
            meta_init.FirstValues(module).fill_all(device)
            engine = AloneEngine(module.to(device), config, groups)
            engine.inputs_to = None if device.type == "cpu" else device
            return engine
        return cls(module, config, groups)

    def __init__(self, module: nn.Module, config: Config, groups: Groups) -> None:
        self.device = self.device_for(module, config, groups.world)
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)  # FSDP2 uses the current one
        pinned = host.bytes_for(module, config, groups.shard_group.size).weights_and_gradients
        self.split = RowSplit(groups, self.device, pinned * config.streams_through(self.device))
        self._gatherer = Gatherer(self.split)
        self.backward = Backward(self._gatherer)
        self._sharding = sharding.Sharding(module, self._gatherer, self.backward)
        self._forward = Forward(self, self._sharding, self._gatherer, self.backward)
        self.resized: list[Weight] = []
        with torch.inference_mode(False):
            self._sharding.shard(checked_blocks(module, config.blocks), config.shares_buffers)
        super().__init__(module, config, groups)
        self._forward.hook_modules(module)

    def check_next_model(self, module: nn.Module, config: Config) -> None:
        if self._forward.loans:
            raise RuntimeError("Call shardq8.shard outside of `with shardq8.gathered(model):`.")
        sharding.refuse_scripted(module)
        checked_blocks(module, config.blocks)
        meta_init.FirstValues(module)

    def change_model(self, module: nn.Module, config: Config) -> None:
        """Follows the weights into another model, as with PEFT's adapters or a new head."""
        self.release()
        for shard_set in self.shard_sets:
            shard_set.keep_names()
        earlier = self.synchronised()
        self.module, self.config = module, config
        with torch.inference_mode(False):
            blocks = checked_blocks(module, config.blocks)
            self._sharding.change_model(module, blocks, config.shares_buffers, earlier)
        self._forward.hook_modules(module)
        self._names = self.synchronised()

    def _new_wrapper(self) -> nn.Module:
        """Begins each job that the model runs, such as each `fit`."""
        self.split.ranks_may_differ = bool(self.config.ddp_options.get("find_unused_parameters"))
        self.resized = []
        self.split.itinerary.expect_nothing()
        with torch.inference_mode(False):
            self._sharding.move_the_rest()  # what has been added or moved since the last job
            self._forward.follow_model()
        return Stage3Model(self.module, self.config, self._forward)

    @property
    def description(self) -> str:
        threads = f"{(count := torch.get_num_threads())} thread{'s' * (count > 1)}"
        on_the_host = f", on the host with {threads}" * self.config.offloads_all
        if self.config.overlap_step and self.split.bus is not None:
            on_the_host += ", overlapping the step"
        return f"{super().description}, with {len(self._sharding.blocks)} blocks{on_the_host}"

    # 2. The optimizers take the sharded parameters.

    def prepare(self, optimizer: Optimizer) -> None:
        for each in reversed(with_inner(optimizer)):  # a wrapper may share its inner one's groups
            optimizers.use_sharded_parameters(each)

    def register(self, shard_set: ShardSet, earlier: Engine) -> None:
        super().register(shard_set, earlier)
        sums, converted = self.backward.fp32_sums, (each.optimizer for each in self.shard_sets)
        sums.follow(shard_set)
        if self.split.bus is not None:
            sums.host_bytes = host.bytes_for(self.module, self.config, self.ranks, converted)
        if shard_set.needs_matrices:  # Muon's matrices go by all-to-all
            connections.open_pairs(self.shard_group)

    def check_unconverted(self, optimizer: Optimizer) -> None:
        optimizers.require_runnable(optimizer, self.module)

    def leave_whole(self, optimizer: Optimizer) -> None:
        """Hooks the step of an optimizer that runs its own code on the sharded tensors."""
        if not any(isinstance(each, Optimizer8bit) for each in with_inner(optimizer)):
            self.backward.fp32_sums.follow(optimizer)
        for each in with_inner(optimizer):
            if isinstance(each, Optimizer8bit):  # inside a wrapper, such as Lookahead
                if all(map(self.synchronised().__contains__, unconverted.params_of(each))):
                    self.adopt(shard_set_of(each))
            elif each not in self.unconverted and fsdp_private.takes_hooks(each):
                optimizers.shard_state(each)
                each.register_step_pre_hook(self._before_unconverted_step)
                each.register_step_post_hook(self._after_unconverted_step)
                super().leave_whole(each)
        super().leave_whole(optimizer)

    def has_any(self, members: set[Any]) -> bool:
        params = (each for each in members if isinstance(each, Tensor))
        return super().has_any(members) or any(map(self.has_replaced, params))

    def admit(self, codecs: Mapping[Tensor, Codec], undivided: bool) -> None:
        self.require_members(codecs)

    def require_members(self, params: Iterable[Tensor]) -> None:
        """Refuses parameters from outside the model, but not those of a layer that has left it."""
        super().require_members(param for param in params if not self.has_replaced(param))

    def placement(self, param: Tensor, undivided: bool) -> Placement:
        """Gives each unit on the host a bucket of its own. All that a GPU steps is in bucket 0."""
        placement = super().placement(param, undivided)
        if self.split.bus is None or not self.has_replaced(param):
            return placement
        return dataclasses.replace(placement, bucket=_bucket_of(owner_of(param).unit))

    def copies_of(self, param: Tensor) -> tuple[int, int]:
        world = self.split.world
        return super().copies_of(param) if isinstance(param, Sharded) else (world.rank, world.size)

    def synchronised(self) -> dict[Tensor, str]:
        named = super().synchronised().items()
        own = {self.parameter_for(param): name for param, name in named}
        return self._sharding.left_behind | own

    def has_replaced(self, param: Tensor) -> bool:
        return (owner := owner_of(param)) is not None and owner.split is self.split

    # 3. Forward is driven by the hooks of `Forward`, which gather each unit for its call.

    def uneven(self, description: str) -> AbstractContextManager[None]:
        """Opens a context in which the ranks may run different blocks, and more or fewer."""
        return self.split.itinerary.serving_afterwards(description)

    def serve_the_others(self, description: str) -> None:
        """Takes part in the other ranks' gathers until all have come here."""
        self.split.itinerary.serve_until_all_are_here(description, depth=0)

    # 4. Backward is driven by autograd. For each block it calls `Call.wholes_in_backward`, which
    # gathers the block again, and then `Backward.take_or_expect`, which starts its reduce-scatter.
    # `Backward._end` reduces the root unit, and leaves each parameter its rows of the gradient.

    def recomputing(self, block: nn.Module) -> AbstractContextManager[None]:
        return self._forward.recomputing(block)

    def parameter_for(self, weight: Tensor) -> Tensor:
        return owner.param if (owner := owner_of(weight)) else weight

    # 5. The step updates this rank's rows. Nothing is sent until the next forward pass.

    def require_ready(self) -> None:
        super().require_ready()
        if self.split.bus is not None:
            offload.refuse_capture()
        if self._forward.loans:
            raise RuntimeError(
                "optimizer.step() was called inside shardq8.gathered, whose whole weights are "
                "copies. At stage 3, train outside that block."
            )
        if self.resized:
            raise RuntimeError(
                f"{self.resized[0].name} was resized inside shardq8.gathered, which at stage 3 "
                "makes it a new parameter. Make a new optimizer, and call shardq8.shard again."
            )
        self._forward.reshard()
        if self.backward.has_unreduced():
            raise RuntimeError(
                "At stage 3, these gradients have not been reduced over the ranks, since they come "
                "from inside no_sync() or shardq8.gathered. Run the last backward pass outside."
            )

    def step(self, updater: Updater) -> None:
        self._gatherer.after_backward()
        self.split.wait_for_copies()
        super().step(updater)
        if self.split.bus is not None:
            self._step_on_the_host(updater)
        self._after_step()

    def _step_on_the_host(self, updater: Updater) -> None:
        """Steps the units in the order in which the next forward pass will probably need them."""
        units = dict.fromkeys([*self._gatherer.forward_order, *self._sharding.units])
        buckets = list(map(_bucket_of, units))
        if self.config.overlap_step:
            updater.update_in_background(buckets)
        else:
            for bucket in buckets:
                self.step_bucket(bucket, [updater])

    def _before_unconverted_step(self, _: Optimizer, args: Any, kwargs: Any) -> None:
        """Raises if no step can be taken now, unless a closure has yet to make the gradients."""
        if not any(map(callable, (*args[1:], *kwargs.values()))):
            self.require_ready()
            self._gatherer.after_backward()

    def _after_unconverted_step(self, optimizer: Optimizer, *_: object) -> None:
        """Lets autograd see the step, which has written to the parameters' rows."""
        params = unconverted.params_of(optimizer)
        torch.autograd.graph.increment_version([p for p in params if p.grad is not None])
        self._forward.reshard()
        self._after_step()

    def _after_step(self) -> None:
        self.split.steps, self.split.may_be_written = self.split.steps + 1, True
        self.split.itinerary.end_cycle()

    def release(self) -> None:
        self._forward.reshard()
        self.split.itinerary.expect_nothing()
        super().release()
        background.wait()  # so that a job does not end well if its last step fails

    # 6. Between passes, `shardq8.gathered` may lend the user whole parameters (lending.py).

    def without_hooks(self, module: nn.Module) -> AbstractContextManager[None]:
        return self._forward.without_hooks(module)


def _engine_to_continue(module: nn.Module) -> FsdpEngine | None:
    """Returns the engine that has sharded this model or a part of it, if only one has."""
    if isinstance(own := engine_of(module), FsdpEngine):
        return own
    found = [each for each in engines_with(module.parameters()) if isinstance(each, FsdpEngine)]
    return found[0] if len(found) == 1 else None


def _bucket_of(unit: Unit) -> int:
    return 1 + unit.number
