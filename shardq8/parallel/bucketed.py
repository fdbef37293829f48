"""Stage 1: each rank steps its own blocks, and the weights are all-gathered."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from shardq8.codecs import CODECS, FP32, Codec
from shardq8.comm.group import Group
from shardq8.comm.hybrid import Groups
from shardq8.optim.optimizer import MIN_8BIT_SIZE
from shardq8.optim.placement import dtensor, matrices
from shardq8.optim.placement.base import Owners, Placement
from shardq8.optim.placement.lanes import Lanes, OneLane, fill_buckets
from shardq8.optim.shard_set import ShardSet
from shardq8.optim.state import live_state
from shardq8.optim.state.param_state import codec_of, is_unstarted, others_in, stored_in
from shardq8.optim.state.saved import Saved
from shardq8.parallel.bucket_views import BucketViewGuard
from shardq8.parallel.buckets import Bucket
from shardq8.parallel.engine import ModelEngine
from shardq8.parallel.scheduler import Job, Pipeline
from shardq8.parallel.wires.compressed import StepCount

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


class BucketedEngine(ModelEngine):
    """The buckets of one model, shared by its optimizers. A parameter never changes owners."""

    stage = 1

    def __init__(self, module: nn.Module, groups: Groups, bucket_bytes: int) -> None:
        super().__init__(module, groups)
        self._step_count: StepCount | None = None
        """Given, buckets travel compressed."""
        self.buckets: list[Bucket] = []
        self._places: dict[bool, dict[Tensor, tuple[Bucket, int]]] = {False: {}, True: {}}
        """By whether it is undivided, a parameter's bucket, and which member of it it is."""
        self._spare: set[Tensor] = set()
        """Those that have a place although no optimizer steps them."""
        self._loads = [0] * self.ranks
        self.view_guard: BucketViewGuard | None = None
        self._bucket_bytes, self._owners = bucket_bytes, _AllRanks(self.shard_group, self.group)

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

    def adopt(self, shard_set: ShardSet) -> None:
        earlier, states = shard_set.engine, shard_set.optimizer.state
        if isinstance(earlier, BucketedEngine) and earlier.ranks > 1:
            self._inherit(earlier)
        super().adopt(shard_set)
        for shard in shard_set.plan().shards:
            rule, held = shard.rule, states.get(shard.param, {})
            if earlier.ranks == 1 and not is_unstarted(rule, held):
                whole = Saved(rule, codec_of(rule, held), stored_in(held), int(held["step"]))
                states[shard.param] = live_state.restored(shard, whole, others_in(rule, held))

    def _inherit(self, earlier: "BucketedEngine") -> None:
        """Takes over the buckets by which an optimizer's state is already cut."""
        common = zip(self.buckets, earlier.buckets, strict=False)
        if earlier.ranks != self.ranks or any(a.lanes is not b.lanes for a, b in common):
            raise RuntimeError(
                "This optimizer is already sharded in another way. Save it with shardq8.save, "
                "and load that into a new one."
            )
        for bucket in earlier.buckets[len(self.buckets) :]:
            self._add(bucket.over(self.shard_group, self._step_count))

    def placement(self, param: Tensor, undivided: bool) -> Placement:
        if dtensor.is_dtensor(param):
            raise TypeError(
                f"Parameter {self.name(param)!r} is a DTensor, which is sharded already. Use the "
                "optimizer without shardq8.shard or ShardQ8Strategy."
            )
        if self.ranks == 1:
            return Placement(0, param.numel())
        bucket, member = self._places[undivided][param]
        run = bucket.lanes.run(member, self.shard_group.rank)
        return Placement(*run, owners=self._owners, bucket=bucket.number)

    def step(self, buckets: Iterable[int], update: Callable[[int], None]) -> None:
        if self.ranks == 1:
            update(0)
            return
        pipeline = Pipeline()
        try:
            for number in sorted(set(buckets)):
                bucket = self.buckets[number]
                bucket.before_update()
                update(number)  # while the buckets before are on their way
                for gather in bucket.gathers():
                    pipeline.add(Job("gather", bucket.most_in_flight, gather))
                pipeline.send()
            pipeline.drain()
        except BaseException:
            # A gather must not land on the weights that a load restores. Under NCCL only the
            # stream waits for it, where gloo would hold up the error.
            if self.shard_group.transport == "nccl":
                pipeline.abandon()
            raise

    def stop(self) -> None:
        if self.view_guard:
            self.view_guard.stop()

    def _require_no_state(self, param: Tensor, shard_sets: Iterable[ShardSet]) -> None:
        if self.ranks > 1 and any(shard_set.optimizer.state.get(param) for shard_set in shard_sets):
            raise RuntimeError(
                f"Parameter {self.name(param)!r} changed size after it was sharded. Delete its "
                "state, with `del optimizer.state[param]` on every rank."
            )

    def _place(self, codecs: Mapping[Tensor, Codec | None], undivided: bool) -> None:
        """Buckets hold like with like, so that equal lanes mean equal bytes of state."""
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
            kinds[param.dtype, param.device, param.requires_grad, wide, block].append(param)
        for (*_, block), params in kinds.items():
            self._fill(params, functools.partial(Lanes, block=block, ranks=self.ranks))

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
            self._add(Bucket(len(self.buckets), chosen, lanes, capacity, group, self._step_count))

    def _add(self, bucket: Bucket) -> None:
        self.buckets.append(bucket)
        places = self._places[isinstance(bucket.lanes, OneLane)]
        places |= {param: (bucket, member) for member, param in bucket.members.items()}

    def _remove(self, param: Tensor, undivided: bool) -> None:
        bucket, member = self._places[undivided].pop(param)
        bucket.remove(member)
