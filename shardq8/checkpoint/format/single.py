"""The single layout: one ordinary torch file, gathered on rank 0's host."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardq8.checkpoint import tree
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.optim.state.saved import TensorShard, is_shard


def require_covered(name: object, total: int, ranges: Iterable[tuple[int, int]]) -> None:
    """Raises unless the ranges, each a start and a count, cover `total` elements exactly."""
    reached = 0
    for start, count in sorted(each for each in ranges if each[1]):
        reached = start + count if start == reached else -1
    if reached != total:
        raise RuntimeError(
            f"The ranks do not hold all of {name} between them. Save on every rank after the same "
            "step, and let hooks change a checkpoint in the same way on all."
        )


def gather(content: Any, group: Group) -> Any:
    """Returns on rank 0 the `content` with whole tensors, on the host, in place of shards."""
    shards: dict[tree.Path, TensorShard] = tree.find(content, is_shard)
    if group.size == 1:
        return tree.replace(content, is_shard, lambda _, s: s.values.view(s.shape or s.total))
    ranges = group.collect({path: (s.start, s.values.numel()) for path, s in shards.items()})
    whole = {}
    with group.together():
        firsts = {id(shard): path for path, shard in reversed(shards.items())}  # of tied weights
        for path, shard in shards.items() if group.rank == 0 else ():
            if firsts[id(shard)] != path:
                continue
            require_covered(path, shard.total, (held.get(path, (0, 0)) for held in ranges))
            whole[path] = torch.empty(shard.total, dtype=shard.values.dtype, device="cpu")
            whole[path][shard.start : shard.start + shard.values.numel()] = shard.values
    sizes = [
        sum(held.get(path, (0, 0))[1] * whole[path].itemsize for path in whole) for held in ranges
    ]
    wanted, most_bytes = group.rank_zeros((list(whole), max(sizes[1:], default=0)))

    if group.rank != 0:
        group.gather([shards[path].values for path in wanted if path in shards], [], most_bytes)
        return None
    targets = [[whole[p].narrow(0, *held[p]) for p in wanted if p in held] for held in ranges[1:]]
    group.gather([], [[], *targets], most_bytes)

    def joined(_: tree.Path, shard: TensorShard) -> torch.Tensor:
        return whole[firsts[id(shard)]].view(shard.shape or shard.total)

    return tree.replace(content, is_shard, joined)


def save(content: Any, group: Group, write: Callable[[Any], None]) -> None:
    whole = gather(content, group)
    with group.together():
        if group.rank == 0:
            write(whole)


def write_file(target: Location, content: Any) -> None:
    with folders.replacing_with_file(target) as file:
        sealed.write(content, file)
