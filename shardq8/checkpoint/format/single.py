"""The single layout: one ordinary torch file, gathered on rank 0's host."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardq8.checkpoint import leftovers, tree
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.optim.state.saved import TensorShard


def is_shard(node: object) -> bool:
    return isinstance(node, TensorShard)


def require_covered(name: object, total: int, runs: Iterable[tuple[int, int]]) -> None:
    """Runs are (start, count)."""
    reached = 0
    for start, count in sorted(run for run in runs if run[1]):
        reached = start + count if start == reached else -1
    if reached != total:
        raise RuntimeError(
            f"The ranks do not hold all of {name} between them. Save on every rank after the same "
            "step, and let hooks change a checkpoint in the same way on all."
        )


def gather(content: Any, group: Group) -> Any:
    """On rank 0, `content` with whole tensors in place of shares, on the host."""
    shares: dict[tree.Path, TensorShard] = tree.find(content, is_shard)
    if group.size == 1:
        return tree.replace(content, is_shard, lambda _, share: share.values)
    runs = group.collect({path: (s.start, s.values.numel()) for path, s in shares.items()})
    whole = {}
    with group.together():
        firsts = {id(share): path for path, share in reversed(shares.items())}  # of tied weights
        for path, share in shares.items() if group.rank == 0 else ():
            if firsts[id(share)] != path:
                continue
            require_covered(path, share.total, (held.get(path, (0, 0)) for held in runs))
            whole[path] = torch.empty(share.total, dtype=share.values.dtype, device="cpu")
            whole[path][share.start : share.start + share.values.numel()] = share.values
    sizes = [
        sum(held.get(path, (0, 0))[1] * whole[path].itemsize for path in whole) for held in runs
    ]
    wanted, most_bytes = group.rank_zeros((list(whole), max(sizes[1:], default=0)))

    if group.rank != 0:
        group.gather([shares[path].values for path in wanted if path in shares], [], most_bytes)
        return None
    targets = [[whole[p].narrow(0, *held[p]) for p in wanted if p in held] for held in runs[1:]]
    group.gather([], [[], *targets], most_bytes)

    def joined(_: tree.Path, share: TensorShard) -> torch.Tensor:
        return whole[firsts[id(share)]].view(share.shape or share.total)

    return tree.replace(content, is_shard, joined)


def save(content: Any, group: Group, write: Callable[[Any], None]) -> None:
    whole = gather(content, group)
    with group.together():
        if group.rank == 0:
            write(whole)


def write_file(target: Location, content: Any) -> None:
    with leftovers.replacing_with_file(target) as file:
        sealed.write(content, file)
