"""Has NCCL connect at set-up, and launch the collectives of several groups in one order.

NCCL makes a group's communicator at its first collective. It connects an algorithm, such as the
ring or the tree, when it first chooses it, and two ranks when they first send to each other.
Each takes memory outside torch's cache and for good, which may not be there later in a run.
"""

import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardq8.comm.group import Group

_LARGEST_BYTES = 1 << 27
_RATIO = 8  # between one size and the next

_largest_tried: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def order_launches() -> None:
    """Collectives of different groups that overlap are safe from deadlock only under this setting.

    NCCL reads it at the process's first collective. It then runs them in the host's order.
    """
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def open_for(module: nn.Module, groups: Iterable[Group]) -> None:
    """Opens what training and saving this model will need. Call it on every rank."""
    # A bucket holds about a quarter of a small model, or less.
    largest = min(sum(param.numel() for param in module.parameters()), _LARGEST_BYTES)
    for group in groups:
        _open_algorithms(group, largest)


def open_pairs(group: Group) -> None:
    """Connects each rank with each other one, as an all-to-all needs. Call it on every rank."""
    if _is_over_nccl(group):
        group.all_to_all(torch.zeros(group.size, device=group.accelerator)).wait()


def _open_algorithms(group: Group, largest: int) -> None:
    """NCCL chooses by a collective's kind and size, so this tries each kind at a range of sizes."""
    if not _is_over_nccl(group):
        return
    handle = group.handle or dist.group.WORLD
    if _largest_tried.get(handle, -1) >= largest:
        return
    _largest_tried[handle] = largest
    width = max(largest // 4 // group.size, 1)
    buffer = torch.zeros(width * group.size, dtype=torch.float32, device=group.accelerator)
    group.start_broadcast(buffer[:1], 0).wait()  # it takes the ring at any size, as a reduce does
    while width:
        lanes = buffer[: width * group.size]
        group.start_sum(lanes, None).wait()
        group.all_gather_into(lanes, group.reduce_scatter(lanes).wait()).wait()
        width //= _RATIO


def _is_over_nccl(group: Group) -> bool:
    return group.size > 1 and group.transport == "nccl"
