"""Counts the bytes that pass between gloo's ranks, from Linux's counters. It needs no root."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received, in struct tcp_info


def _received() -> dict[tuple[object, object], int]:
    """By this end's address and the other's, for each TCP connection of this process."""
    counts = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it is something else, or has just been closed
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                with socket.socket(fileno=os.dup(number)) as end:
                    info = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                    (counts[end.getsockname(), end.getpeername()],) = _BYTES_RECEIVED.unpack(info)
    return counts


def bytes_sent(work: Callable[[], object]) -> Tensor:
    """What rank i sends to rank j during `work`, at [i, j]. Call it on every rank.

    It covers every process group, and leaves out TCP's headers. Its own barriers add a few
    hundred bytes to each pair of ranks.
    """
    dist.barrier()
    before = _received()
    dist.barrier()
    work()
    dist.barrier()
    own = {ends: count - before.get(ends, 0) for ends, count in _received().items()}
    by_rank: list = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    holders = {ends: rank for rank, counts in enumerate(by_rank) for ends in counts}
    sent = torch.zeros(len(by_rank), len(by_rank), dtype=torch.int64)
    for receiver, counts in enumerate(by_rank):
        for (here, there), count in counts.items():
            if (there, here) in holders:
                sent[holders[there, here], receiver] += count
    return sent


def crossing(sent: Tensor, nodes: Sequence[int]) -> int:
    """The part of `bytes_sent` that leaves its node. `nodes` gives each rank's."""
    node = torch.tensor(nodes)
    return int(sent[node[:, None] != node].sum())
