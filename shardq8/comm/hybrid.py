"""Ranks as a grid: state is sharded within a group of neighbours, and copied across the groups."""

import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from shardq8._compat import c10d_private
from shardq8.comm.group import Group

_made: weakref.WeakKeyDictionary[Any, dict[int, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


class Groups(NamedTuple):
    world: Group
    shard_group: Group
    """The ranks that hold one copy of the state between them."""
    replicas: Group
    """The ranks that hold the same shards of it as this one."""


def split(world: Group, shard_size: int | None) -> Groups:
    """Divides the ranks into groups of `shard_size`. Call it on every rank."""
    size, alone = shard_size or world.size, world.over(None, alone=True)
    if world.size % size:
        divisors = [each for each in range(1, world.size + 1) if world.size % each == 0]
        raise ValueError(
            f"shard_size={size} does not divide the number of ranks, which is {world.size}. "
            f"Choose one of {divisors}, or leave it out."
        )
    if size == world.size:
        return Groups(world, world, alone)
    if size == 1:
        return Groups(world, alone, world)
    main = world.handle or dist.group.WORLD
    assert main is not None
    made = _made.setdefault(main, {})
    if size not in made:
        ranks = dist.get_process_group_ranks(main)
        rows = [ranks[first : first + size] for first in range(0, len(ranks), size)]
        made[size] = _own_of(rows, main), _own_of([ranks[at::size] for at in range(size)], main)
    return Groups(world, *map(world.over, made[size]))


def _own_of(partition: list[list[int]], main: Any) -> Any:
    # A new group would otherwise get torch's default time-out, and not the job's.
    like_main: dict[str, Any] = {
        "backend": dist.get_backend(main),
        "timeout": c10d_private.timeout(main),
    }
    if main.size() == dist.get_world_size():
        return dist.new_subgroups_by_enumeration(partition, **like_main)[0]
    own = next(ranks for ranks in partition if dist.get_rank() in ranks)
    # The ranks outside `main` are not here to take part.
    return dist.new_group(own, use_local_synchronization=True, **like_main)
