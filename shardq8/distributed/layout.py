"""Stage 1: each rank steps its own blocks, and the weights are all-gathered."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8 import _torch_private
from shardq8.codecs import CODECS, FP32, Codec
from shardq8.comm.group import Group
from shardq8.distributed.bucket_views import BucketViewGuard
from shardq8.distributed.buckets import Bucket
from shardq8.optim.base import MIN_8BIT_SIZE
from shardq8.optim.core import Core
from shardq8.placement import dtensor
from shardq8.placement.base import Owners, Placement
from shardq8.placement.lanes import Lanes, fill_buckets
from shardq8.placement.layout import Layout

# Cutting where every codec can lets a codec change, and two optimizers share a parameter.
_BLOCK = max(codec.block for codec in CODECS.values())


@dataclass(frozen=True)
class _AllRanks(Owners):
    group: Group

    def reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        self.group.all_reduce(tensor, op)
        return tensor


class LaneLayout(Layout):
    """The buckets of one model, shared by its optimizers. A parameter never changes owners."""

    stage = 1

    def __init__(self, module: nn.Module, group: Group, bucket_bytes: int) -> None:
        self.module, self.group, self.ranks = module, group, group.size
        self.buckets: list[Bucket] = []
        self.places: dict[Tensor, tuple[Bucket, int]] = {}
        """Each parameter's bucket, and which member of it it is."""
        self.cores: weakref.WeakKeyDictionary[Core, None] = weakref.WeakKeyDictionary()
        self.view_guard: BucketViewGuard | None = None
        self._bucket_bytes, self._owners = bucket_bytes, _AllRanks(group)
        self._names: dict[Tensor, str] = {}

    def admit(self, codecs: Mapping[Tensor, Codec]) -> None:
        self._require_members(codecs)
        for param in [each for each in self.places if each not in self._names]:
            if not any(core.holds(param) for core in self.cores):
                self._remove(param)
        self._place(codecs)

    def require_members(self, optimizer: Optimizer) -> None:
        self._require_members(p for group in optimizer.param_groups for p in group["params"])

    def inherit(self, earlier: "LaneLayout") -> None:
        """Takes over the buckets by which an optimizer's state is already cut."""
        common = zip(self.buckets, earlier.buckets, strict=False)
        if earlier.ranks != self.ranks or any(a.lanes is not b.lanes for a, b in common):
            raise RuntimeError(
                "This optimizer is already sharded in another way. Save it with shardq8.save, "
                "and load that into a new one."
            )
        for bucket in earlier.buckets[len(self.buckets) :]:
            self._add(bucket.over(self.group))

    def placement(self, param: Tensor) -> Placement:
        if dtensor.is_dtensor(param):
            raise TypeError(
                f"Parameter {self.name(param)!r} is a DTensor, which is sharded already. Use the "
                "optimizer without shardq8.shard or ShardQ8Strategy."
            )
        if self.ranks == 1:
            return Placement(0, param.numel())
        bucket, member = self.places[param]
        if param.numel() != bucket.lanes.sizes[member]:
            raise RuntimeError(f"Parameter {self.name(param)!r} changed size after it was sharded.")
        run = bucket.lanes.run(member, self.group.rank)
        return Placement(*run, owners=self._owners, bucket=bucket.number)

    def name(self, param: Tensor) -> str | None:
        return self._names.get(param)

    def step(self, buckets: Iterable[int], update: Callable[[int], None]) -> None:
        if self.ranks == 1:
            update(0)
            return
        in_flight: deque[Callable[[], object]] = deque()
        for number in sorted(set(buckets)):
            update(number)  # while the buckets before are on their way
            bucket = self.buckets[number]
            for gather in bucket.gathers():
                if len(in_flight) >= bucket.most_in_flight:
                    in_flight.popleft()()  # frees its buffer before the next is made
                in_flight.append(gather())
        while in_flight:
            in_flight.popleft()()

    def stop(self) -> None:
        """Takes our hooks off the module."""
        if self.view_guard:
            self.view_guard.stop()

    def _require_members(self, params: Iterable[Tensor]) -> None:
        ignored = _torch_private.names_ignored_by_ddp(self.module)
        named = _torch_private.uncompiled(self.module).named_parameters()
        self._names = {param: name for name, param in named if name not in ignored}
        for index, param in enumerate(params):
            if param not in self._names and self.ranks > 1:
                raise ValueError(
                    f"The optimizer's parameter {index} (shape {list(param.shape)}) is not among "
                    "those that the model synchronises, so its gradient would differ from rank to "
                    "rank. Register it in the model."
                )

    def _place(self, codecs: Mapping[Tensor, Codec | None]) -> None:
        """Buckets hold like with like, so that equal lanes mean equal bytes of state."""
        kinds = defaultdict(list)
        # Gradients appear roughly in the reverse of the model's order.
        for param in dict.fromkeys([*reversed(self._names), *codecs]):
            if param in codecs and param not in self.places:
                wide = codecs[param] == FP32
                block = FP32.block if wide and param.numel() < MIN_8BIT_SIZE else _BLOCK
                kinds[param.dtype, param.device, param.requires_grad, wide, block].append(param)
        for (dtype, *_, block), params in kinds.items():
            capacity = max(self._bucket_bytes // dtype.itemsize, _BLOCK * self.ranks)
            sizes = [param.numel() for param in params]
            for members in fill_buckets(sizes, capacity):
                lanes = Lanes(sizes[members.start : members.stop], block, self.ranks)
                chosen = dict(enumerate(params[members.start : members.stop]))
                self._add(Bucket(len(self.buckets), chosen, lanes, capacity, self.group))

    def _add(self, bucket: Bucket) -> None:
        self.buckets.append(bucket)
        self.places |= {param: (bucket, member) for member, param in bucket.members.items()}

    def _remove(self, param: Tensor) -> None:
        bucket, member = self.places.pop(param)
        bucket.remove(member)
