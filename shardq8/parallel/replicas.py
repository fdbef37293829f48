"""With `shard_size`: the mean, over the groups, of the gradients that each group has reduced."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8.comm.group import Group
from shardq8.comm.hybrid import Groups
from shardq8.parallel.scheduler import Collectives


def mean_of_replicas(replicas: Group, grads: list[Tensor]) -> Collectives[list[Tensor]]:
    """Empties `grads`, to free them. A rank without any only keeps in step, as its replicas do."""
    if not grads:
        yield
        return []
    flat = grads[0] if len(grads) == 1 else torch.cat(grads)
    sizes = list(map(len, grads))
    grads.clear()
    pending = replicas.start_sum(flat.div_(replicas.size), None)
    yield
    return list(pending.wait().split(sizes))


class HybridAllReduce:
    """DDP's comm hook at stage 1. Each rank sends only its lane of a bucket to the other groups.

    Callbacks on futures would issue collectives in an order that differs between ranks. So each
    call moves the earlier buckets on by one collective, and the last call finishes them all.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._on_their_way: deque[Collectives[None]] = deque()

    def hook(self, _: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if bucket.index() == 0:
            self._on_their_way.clear()  # of a pass that failed
        self._on_their_way.append(self._mean(bucket.buffer()))
        self._advance()
        while bucket.is_last() and self._on_their_way:
            self._advance()
        result: torch.futures.Future[Tensor] = torch.futures.Future()
        result.set_result(bucket.buffer())  # which DDP reads after the last call
        return result

    def _advance(self) -> None:
        self._on_their_way = deque(each for each in self._on_their_way if next(each, 1) is None)

    def _mean(self, flat: Tensor) -> Collectives[None]:
        world, shard_group, replicas = self._groups
        flat.div_(world.size)
        if flat.is_sparse:
            world.start_sum(flat, None).wait()
            return
        padding = -len(flat) % shard_group.size
        lanes = torch.nn.functional.pad(flat, (0, padding)) if padding else flat
        pending = shard_group.reduce_scatter(lanes)
        yield
        pending = replicas.start_sum(pending.wait(), None)
        yield
        pending = shard_group.all_gather_into(lanes, pending.wait())
        yield
        pending.wait()
        if padding:
            flat.copy_(lanes[: len(flat)])
