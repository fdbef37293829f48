"""Stage 1, from set-up to the step. Each rank steps its own lanes, and all gather the weights."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8.codecs import CODECS, FP32, Codec
from shardq8.comm.group import Group, device_of
from shardq8.comm.hybrid import Groups
from shardq8.config import Config
from shardq8.optim.engine import Engine
from shardq8.optim.options import MIN_8BIT_SIZE
from shardq8.optim.placement import dtensor, matrices
from shardq8.optim.placement.base import Owners, Placement
from shardq8.optim.placement.lanes import EqualShards, Lanes, OneLane, fill_buckets
from shardq8.optim.shard_set import ShardSet
from shardq8.optim.state import live_state
from shardq8.optim.state.param_state import codec_of, is_unstarted, others_in, stored_in
from shardq8.optim.state.saved import Saved
from shardq8.optim.update.updater import Updater
from shardq8.parallel import meta_init
from shardq8.parallel.buckets import Bucket, default_bytes, travels_in_place
from shardq8.parallel.engine import ModelEngine, engine_of
from shardq8.parallel.overlap.overlap import Overlap
from shardq8.parallel.replicas import HybridAllReduce
from shardq8.parallel.scheduler import Operation, Scheduler
from shardq8.parallel.wires.compressed import Compression
from shardq8.parallel.wrappers import LocalModel
from shardq8.parallel.zero1.ddp import GradientGuard, Stage1Model

_SHARDED_BY_STAGE_3 = (
    "Stage 3 has sharded these weights, or those that they were copied from. Pass stage=3, or make "
    "a deepcopy inside `with shardq8.gathered(model):` and use that."
)
_NOT_REDUCED = (
    "DDP has not averaged those of the last backward pass. Run its forward pass through the model "
    "that shard returned, outside no_sync(), and run one backward pass for each forward pass."
)
TAKEN_OVER = (
    "This optimizer's job has ended, or a later shardq8.shard has taken its parameters. Call shard "
    "once, with all the optimizers in a list, and with models that share weights in one module."
)
# Cutting where every codec can lets a codec change, and two optimizers share a parameter.
_BLOCK = max(codec.block for codec in CODECS.values())


@dataclass(frozen=True)
class _AllRanks(Owners):
    group: Group
    world: Group

    def reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        self.group.all_reduce(tensor, op)
        return tensor

    def meet(self, call: str, note: str = "") -> list[str]:
        return self.world.meet(call, note)


class Zero1Engine(ModelEngine):
    """Holds one model's buckets, which its optimizers share. A parameter never changes owners."""

    stage = 1
    tolerates_others = True

    @classmethod
    def check(
        cls, module: nn.Module, config: Config, group: Group, optimizers: Sequence[Optimizer]
    ) -> None:
        if (earlier := engine_of(module)) and earlier.shards_weights:
            raise ValueError(
                "This model is sharded at stage 3, which cannot be undone. Save a checkpoint, and "
                "load it into a new model."
            )
        if any(map(dtensor.is_stage_3, module.parameters())):
            raise ValueError(_SHARDED_BY_STAGE_3)
        if meta_init.has_parameters(module):
            raise ValueError(meta_init.NEEDS_STAGE_3)
        _input_device(module, config)
        torch_private.require_for_buckets()

    def __init__(self, module: nn.Module, config: Config, groups: Groups) -> None:
        super().__init__(module, config, groups)
        megabytes = config.ddp_options.get("bucket_cap_mb")
        self._bucket_bytes = (
            int(megabytes * 2**20) if megabytes else default_bytes(module, self.group)
        )
        self.inputs_to = _input_device(module, config)
        self.scheduler = Scheduler()
        self.buckets: list[Bucket] = []
        self._places: dict[bool, dict[Tensor, tuple[Bucket, int]]] = {False: {}, True: {}}
        """Each parameter's bucket and place in it, for divided and for undivided parameters."""
        self._spare: set[Tensor] = set()
        """The parameters that have a place although no optimizer steps them."""
        self._loads = [0] * self.ranks
        """How much work on undivided parameters each rank has."""
        self._compression: Compression | None = None
        """If this is set, the buckets travel compressed."""
        self._owners = _AllRanks(self.shard_group, self.group)
        self._guard: GradientGuard | None = None
        self.overlap = (
            Overlap(module, self.group) if config.overlap_step and self.ranks > 1 else None
        )

    def _new_wrapper(self) -> nn.Module:
        if self.group.size == 1:
            return LocalModel(self.module, self.inputs_to)
        # Without the bucket views DDP would hold every gradient twice.
        options = {"gradient_as_bucket_view": True, **self.config.ddp_options}
        options["process_group"] = self.group.handle
        hook = HybridAllReduce(self.groups).hook if 1 < self.ranks < self.group.size else None
        wrapper = Stage1Model(self.module, hook, **options)
        self._guard, wrapper.overlap = GradientGuard(wrapper), self.overlap
        return wrapper

    @property
    def description(self) -> str:
        return super().description + ", overlapping the step" * bool(self.overlap)

    def register(self, shard_set: ShardSet, earlier: Engine) -> None:
        if isinstance(earlier, Zero1Engine) and earlier.ranks > 1:
            self._inherit(earlier)
        super().register(shard_set, earlier)

    def cut_whole_state(self, shard_set: ShardSet) -> None:
        states = shard_set.optimizer.state
        for shard in shard_set.plan().shards:
            rule, held = shard.rule, states.get(shard.param, {})
            if not is_unstarted(rule, held):
                whole = Saved(rule, codec_of(rule, held), stored_in(held), int(held["step"]))
                states[shard.param] = live_state.restored(shard, whole, others_in(rule, held))

    def _inherit(self, earlier: "Zero1Engine") -> None:
        """Takes over the buckets by which an optimizer's state is already cut."""
        common = zip(self.buckets, earlier.buckets, strict=False)
        differs = earlier.ranks != self.ranks or any(a.lanes is not b.lanes for a, b in common)
        in_place = any(isinstance(bucket.lanes, EqualShards) for bucket in earlier.buckets)
        if differs or (in_place and self._compression):
            raise RuntimeError(
                "This optimizer is already sharded in another way. Save it with shardq8.save, "
                "and load that into a new one."
            )
        for bucket in earlier.buckets[len(self.buckets) :]:
            self._add(bucket.over(self.shard_group, self._compression))

    def admit(self, codecs: Mapping[Tensor, Codec], undivided: bool) -> None:
        self.require_members(codecs)
        for kind, places in self._places.items():
            shard_sets = [
                shard_set for shard_set in self.shard_sets if shard_set.needs_matrices == kind
            ]
            for param, (bucket, member) in list(places.items()):
                is_resized = param.numel() != bucket.lanes.sizes[member]
                if is_resized:
                    self._require_no_state(param, shard_sets)
                has_left = param not in self._names and not any(c.holds(param) for c in shard_sets)
                is_claimed = param in self._spare and param in codecs and param.grad is None
                if is_resized or has_left or (is_claimed and kind != undivided):
                    self._remove(param, kind)
        self._spare = {p for p in self._spare if p in self._names and p not in codecs}
        self._place(codecs, undivided)

    def placement(self, param: Tensor, undivided: bool) -> Placement:
        if dtensor.is_dtensor(param):
            raise TypeError(
                f"Parameter {self.name(param)!r} is a DTensor, which is sharded already. Use the "
                "optimizer without shardq8.shard or ShardQ8Strategy."
            )
        if self.ranks == 1:
            return Placement(0, param.numel())
        bucket, member = self._places[undivided][param]
        span = bucket.lanes.shard(member, self.shard_group.rank)
        return Placement(*span, owners=self._owners, bucket=bucket.number)

    def accumulating(self) -> AbstractContextManager[None]:
        return self.wrapper.no_sync()

    def require_ready(self) -> None:
        super().require_ready()
        if self.overlap:
            self.overlap.require_ready()

    def require_reduced(self, params: Iterable[Tensor]) -> None:
        """Each rank would step its shards with its own gradients, and the gather would hide it."""
        if self._guard is None or not (self.is_released or self._guard.unreduced):
            return
        if not self.is_released:
            params = filter(self._guard.unreduced.__contains__, params)
        if not (grads := [param.grad for param in params if param.grad is not None]):
            return
        reason = TAKEN_OVER if self.is_released else _NOT_REDUCED
        if any(type(grad) is not Tensor for grad in grads):  # a later stage 2 has sharded them
            raise RuntimeError(reason)
        # The user may have averaged them by hand, which DDP allows, and so may a later wrapper.
        norm = float(torch.nn.utils.get_total_norm([g.to_dense().float() for g in grads], 1))
        if len(set(self.group.meet("optimizer.step()", repr(norm), reason))) > 1:
            raise RuntimeError(f"The ranks' gradients differ. {reason}")

    def step(self, updater: Updater) -> None:
        """DDP has left whole mean gradients, of which the updater reads this rank's shards."""
        if self.ranks == 1:
            super().step(updater)
            return
        if self.overlap and self.wrapper is not None:
            with self.overlap.sending(self.wrapper.buffers_to_share(), self.name):
                for bucket in self._in_order_of_need(updater.plan.live_buckets()):
                    self.step_bucket(bucket, [updater])
            return
        try:
            for bucket in updater.plan.live_buckets():
                self.step_bucket(bucket, [updater])  # while the buckets before are on their way
                self.scheduler.send()
            self.scheduler.drain()
        except BaseException:
            # A gather must not land on the weights that a load restores. Under NCCL only the
            # stream waits for it, where gloo would hold up the error.
            if self.shard_group.transport == "nccl":
                self.scheduler.abandon()
            self.scheduler.forget()
            raise

    def _in_order_of_need(self, buckets: Iterable[int]) -> list[int]:
        """Sorts buckets as the forward pass will use them, and in the same way on every rank."""
        places = {id(param): place for place, param in enumerate(self._names)}

        def first_place(bucket: int) -> int:
            members = self.buckets[bucket].members.values()
            return min((places.get(id(param), len(places)) for param in members), default=0)

        return sorted(buckets, key=first_place)

    def before_update(self, bucket: int) -> None:
        if self.overlap:
            self.overlap.wait(self.buckets[bucket])
        if self.ranks > 1:
            self.buckets[bucket].before_update()

    def publish(self, bucket: int) -> None:
        if self.overlap and self.overlap.is_sending:
            self.overlap.send(self.buckets[bucket])
        elif self.ranks > 1:
            its = self.buckets[bucket]
            for gather in its.gathers():
                operation = Operation("gather", its.most_in_flight, gather, its.members.values())
                self.scheduler.follow_with(operation)

    def release(self) -> None:
        if self.overlap:
            self.overlap.wait()
        if self._guard:
            self._guard.stop()
        if isinstance(self.wrapper, Stage1Model):
            self.wrapper.remove_hooks()
        super().release()

    def _require_no_state(self, param: Tensor, shard_sets: Iterable[ShardSet]) -> None:
        if self.ranks > 1 and any(shard_set.optimizer.state.get(param) for shard_set in shard_sets):
            raise RuntimeError(
                f"Parameter {self.name(param)!r} changed size after it was sharded. Delete its "
                "state, with `del optimizer.state[param]` on every rank."
            )

    def _place(self, codecs: Mapping[Tensor, Codec | None], undivided: bool) -> None:
        """Puts new parameters in buckets, like with like, so equal lanes hold equal bytes."""
        # Gradients appear roughly in the reverse of the model's order.
        ordered = dict.fromkeys([*reversed(self._names), *codecs])
        new = [
            param for param in ordered if param in codecs and param not in self._places[undivided]
        ]
        kinds: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        if undivided:
            owners = matrices.choose_owners([param.shape for param in new], self._loads)
            for param, owner in zip(new, owners, strict=True):
                kinds[param.dtype, param.device, param.requires_grad, owner].append(param)
            for (*_, owner), params in kinds.items():
                self._fill(params, functools.partial(OneLane, block=FP32.block, owner=owner))
            return
        for param in new:
            wide = codecs[param] == FP32
            block = FP32.block if wide and param.numel() < MIN_8BIT_SIZE else _BLOCK
            in_place = not self._compression and travels_in_place(param, self.shard_group, block)
            lanes = EqualShards if in_place else Lanes
            kinds[param.dtype, param.device, param.requires_grad, wide, block, lanes].append(param)
        for (*_, block, lanes), params in kinds.items():
            self._fill(params, functools.partial(lanes, block=block, ranks=self.ranks))

    def _fill(
        self,
        params: Sequence[Tensor],
        lanes_for: Callable[[list[int]], Lanes],
        group: Group | None = None,
    ) -> None:
        group = group or self.shard_group
        capacity = max(self._bucket_bytes // params[0].itemsize, _BLOCK * self.ranks)
        sizes = [param.numel() for param in params]
        for members in fill_buckets(sizes, capacity):
            lanes = lanes_for(sizes[members.start : members.stop])
            chosen = dict(enumerate(params[members.start : members.stop]))
            self._add(Bucket(len(self.buckets), chosen, lanes, capacity, group, self._compression))

    def _add(self, bucket: Bucket) -> None:
        self.buckets.append(bucket)
        places = self._places[isinstance(bucket.lanes, OneLane)]
        places |= {param: (bucket, member) for member, param in bucket.members.items()}

    def _remove(self, param: Tensor, undivided: bool) -> None:
        bucket, member = self._places[undivided].pop(param)
        bucket.remove(member)


def _input_device(module: nn.Module, config: Config) -> torch.device | None:
    """As under DDP, inputs are moved only if `device_ids` is given."""
    home, device_ids = device_of(module), config.ddp_options.get("device_ids")
    if not device_ids or home is None:
        return None
    named = [torch.device(each) if isinstance(each, str) else each for each in device_ids]
    if named not in ([home], [home.index], [torch.device(home.type)]):
        raise ValueError(
            f"device_ids={device_ids!r} must name the one device that holds the model, which is "
            f"{home}. Move the model first, or leave device_ids out."
        )
    return home
