"""Ranks as a grid: state is sharded within a group of neighbours, and copied across the groups."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from shardq8._compat import c10d_private
from shardq8.comm.group import Group

Partition = Sequence[Sequence[int]]
"""Groups that hold each of a job's ranks once between them."""

_made: weakref.WeakKeyDictionary[Any, dict[Partition, Any]] = weakref.WeakKeyDictionary()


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
    return Groups(world, *(own_group(world, each) for each in grid(world.size, size)))


def grid(world_size: int, shard_size: int) -> tuple[Partition, Partition]:
    """Returns the ranks of every shard group, and those of every group of replicas."""
    ranks = range(world_size)
    rows = [ranks[first : first + shard_size] for first in ranks[::shard_size]]
    return rows, [ranks[at::shard_size] for at in range(shard_size)]


def own_group(world: Group, partition: Partition) -> Group:
    """Returns this rank's group in the partition, which is made once. Call it on every rank."""
    main, ranks = world.handle or dist.group.WORLD, global_ranks(world)
    made = _made.setdefault(main, {})
    groups = tuple(tuple(ranks[rank] for rank in each) for each in partition)
    if groups not in made:
        made[groups] = _new_groups(groups, main)
    return world.over(made[groups])


def global_ranks(group: Group) -> list[int]:
    """Returns the number that torch's default group has for each rank of this one."""
    return dist.get_process_group_ranks(group.handle or dist.group.WORLD)


def _new_groups(partition: Partition, main: Any) -> Any:
    # A new group would otherwise get torch's default time-out, and not the job's.
    like_main: dict[str, Any] = {
        "backend": dist.get_backend(main),
        "timeout": c10d_private.timeout(main),
    }
    if main.size() == dist.get_world_size():
        return dist.new_subgroups_by_enumeration(list(map(list, partition)), **like_main)[0]
    own = next(ranks for ranks in partition if dist.get_rank() in ranks)
    # The ranks outside `main` are not here to take part. A rank that is alone makes its group too,
    # since torch names later ones by how many a rank has.
    return dist.new_group(list(own), use_local_synchronization=True, **like_main)
