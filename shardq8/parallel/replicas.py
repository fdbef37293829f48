"""With `shard_size`: the mean, over the groups, of the gradients that each group has reduced."""

from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8.comm.group import Group
from shardq8.comm.hybrid import Groups
from shardq8.parallel.scheduler import Stages


def mean_across(replicas: Group, pieces: list[Tensor], means: list[Tensor]) -> Stages:
    """Fills `means`. A rank with no pieces only keeps in step, as do all of its replicas."""
    if not pieces:
        yield
        return
    flat = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    sizes = [len(piece) for piece in pieces]
    pieces.clear()
    wait = replicas.start_sum(flat.div_(replicas.size), None)
    yield
    wait()
    means += flat.split(sizes)


class HybridAllReduce:
    """DDP's comm hook at stage 1. Each rank sends only its part of a bucket to the other groups.

    Callbacks on futures would issue collectives in an order that differs between ranks. So each
    call moves the earlier buckets on by one collective, and the last call finishes them all.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._on_their_way: deque[Stages] = deque()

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

    def _mean(self, flat: Tensor) -> Stages:
        world, shard_group, replicas = self._groups
        flat.div_(world.size)
        if flat.is_sparse:
            world.start_sum(flat, None)()
            return
        padding = -len(flat) % shard_group.size
        lanes = torch.nn.functional.pad(flat, (0, padding)) if padding else flat
        pending: Callable[[], Tensor] = shard_group.reduce_scatter(lanes)
        yield
        pending = replicas.start_sum(pending(), None)
        yield
        pending = shard_group.all_gather_into(lanes, pending())
        yield
        pending()
        if padding:
            flat.copy_(lanes[: len(flat)])
