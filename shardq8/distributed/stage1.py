"""Stage 1: each rank steps its own blocks, and the weights are all-gathered."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardq8 import _torch_private
from shardq8.codecs import CODECS, FP32, Codec
from shardq8.distributed import exchange
from shardq8.distributed.bucket_views import BucketViewGuard
from shardq8.distributed.buckets import Bucket, copy_each
from shardq8.distributed.collectives import Group
from shardq8.distributed.partition import Lanes, fill_buckets
from shardq8.optim.base import MIN_8BIT_SIZE, Optimizer8bit
from shardq8.optim.sharing import Sharing

# Cutting where every codec can lets a codec change, and two optimizers share a parameter.
_BLOCK = max(codec.block for codec in CODECS.values())


class ShardedState(Sharing):
    """The partition of one model, shared by its optimizers. A parameter never changes owners."""

    def __init__(self, module: nn.Module, group: Group, bucket_bytes: int) -> None:
        self.module, self.group, self.world_size = module, group, group.size
        self.buckets: list[Bucket] = []
        self.optimizers: weakref.WeakKeyDictionary[Optimizer8bit, list[int]] = (
            weakref.WeakKeyDictionary()
        )
        self.view_guard: BucketViewGuard | None = None
        self._bucket_bytes = bucket_bytes
        self._places: dict[Tensor, tuple[Bucket, int]] = {}
        self._names: dict[Tensor, str] = {}

    def admit(self, optimizer: Optimizer8bit) -> None:
        identities = list(map(id, optimizer._params()))
        if self.optimizers.get(optimizer) != identities:
            self.require_members(optimizer)
            groups = optimizer.param_groups
            self.place({p: optimizer._codec(p, g) for g in groups for p in g["params"]})
            self.optimizers[optimizer] = identities

    def require_members(self, optimizer: Any) -> None:
        known = self._read_names()
        for index, param in enumerate(p for g in optimizer.param_groups for p in g["params"]):
            if param not in known and self.world_size > 1:
                raise ValueError(
                    f"The optimizer's parameter {index} (shape {list(param.shape)}) is not among "
                    "those that the model synchronises, so its gradient would differ from rank to "
                    "rank. Register it in the model."
                )

    def _read_names(self) -> dict[Tensor, str]:
        ignored = _torch_private.names_ignored_by_ddp(self.module)
        named = _torch_private.uncompiled(self.module).named_parameters()
        self._names = {param: name for name, param in named if name not in ignored}
        return self._names

    def place(self, codecs: Mapping[Tensor, Codec | None]) -> None:
        """Buckets hold like with like, so that equal lanes mean equal bytes of state."""
        kinds = defaultdict(list)
        # Gradients appear roughly in the reverse of the model's order.
        for param in dict.fromkeys([*reversed(self._read_names()), *codecs]):
            if param in codecs and param not in self._places:
                wide = codecs[param] == FP32
                block = FP32.block if wide and param.numel() < MIN_8BIT_SIZE else _BLOCK
                kinds[param.dtype, param.device, param.requires_grad, wide, block].append(param)
        for (dtype, *_, block), params in kinds.items():
            capacity = max(self._bucket_bytes // dtype.itemsize, _BLOCK * self.world_size)
            sizes = [param.numel() for param in params]
            for members in fill_buckets(sizes, capacity):
                lanes = Lanes(sizes[members.start : members.stop], block, self.world_size)
                bucket = Bucket(len(self.buckets), [params[i] for i in members], lanes, capacity)
                self.buckets.append(bucket)
                self._places |= {param: (bucket, i) for i, param in enumerate(bucket.params)}

    def inherit(self, earlier: "ShardedState") -> None:
        """Takes over the partition by which an optimizer's state is already cut."""
        common = zip(self.buckets, earlier.buckets, strict=False)
        if earlier.world_size != self.world_size or any(a is not b for a, b in common):
            raise RuntimeError(
                "This optimizer is already sharded in another way. Save it with shardq8.save, "
                "and load that into a new one."
            )
        self.buckets += earlier.buckets[len(self.buckets) :]
        self._places |= earlier._places

    def run(self, param: Tensor) -> tuple[int, int]:
        if self.world_size == 1:
            return 0, param.numel()
        bucket, member = self._places[param]
        if param.numel() != bucket.lanes.sizes[member]:
            raise RuntimeError(f"Parameter {self.name(param)!r} changed size after it was sharded.")
        return bucket.lanes.run(member, self.group.rank)

    def name(self, param: Tensor) -> str | None:
        return self._names.get(param)

    def phase(self, param: Tensor) -> int:
        return self._places[param][0].number if self.world_size > 1 else 0

    def sum_(self, tensor: Tensor) -> None:
        self.group.all_reduce(tensor)

    def step(self, optimizer: Optimizer8bit, update: Callable[[int], None]) -> None:
        if self.world_size == 1:
            update(0)
            return
        # Frozen buckets stay home. Whether a gradient exists is no guide: ranks could disagree.
        live = (p for p in optimizer._params() if p.requires_grad or p.grad is not None)
        finish = None
        for number in sorted({self.phase(param) for param in live}):
            update(number)  # while the bucket before is on its way
            for transfer in self.buckets[number].transfers:
                if finish:
                    finish()
                    finish = None  # frees its buffers before the next are made
                finish = exchange.start_gather(self.group, self.buckets[number], transfer)
        if finish:
            finish()


@torch.no_grad()
def broadcast_tensors(tensors: Iterable[Tensor], group: Group, bucket_bytes: int) -> None:
    """Gives every rank the values of rank 0, in few collectives and bounded buffers."""
    kinds = defaultdict(list)
    for tensor in tensors if group.size > 1 else ():
        kinds[tensor.dtype, tensor.device].append(tensor.data)
    for (dtype, _), alike in kinds.items():
        sizes = [tensor.numel() for tensor in alike]
        for members in fill_buckets(sizes, bucket_bytes // dtype.itemsize):
            if len(members) == 1 and alike[members.start].is_contiguous():
                group.broadcast(alike[members.start])
                continue
            flat = torch.cat([alike[index].reshape(-1) for index in members])
            group.broadcast(flat)
            parts = flat.split([sizes[index] for index in members])
            copy_each((alike[i], p.view_as(alike[i])) for i, p in zip(members, parts, strict=True))
