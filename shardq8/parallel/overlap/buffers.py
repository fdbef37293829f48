"""Sends rank 0's buffers ahead of the weights.

A forward pass starts with a broadcast of the buffers. NCCL would queue that behind every gather of
the step before, and nothing would overlap. So the step sends them, and the pass takes them from it.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.comm.group import Group
from shardq8.parallel.wires.base import copy_each

_WAY_OUT = (
    "With overlap_step=True, change buffers on every rank, pass broadcast_buffers=False, or leave "
    "overlap_step out."
)


class SentBuffers:
    def __init__(self, buffers: Sequence[Tensor], group: Group) -> None:
        self._group, self._buffers, self._marks = group, buffers, _marks(buffers)
        self._values: list[tuple[Tensor, Tensor]] = []
        """For each kind of buffer, the values of this rank and those of rank 0."""
        for alike in _kinds(buffers):
            own = _joined(alike)
            group.broadcast(first := own.clone() if group.rank else own)
            self._values.append((own, first))

    def deliver(self, buffers: Sequence[Tensor]) -> bool:
        """Gives the buffers rank 0's values. Returns False if they must be sent again instead."""
        if _marks(buffers) != self._marks:
            call = "A change of buffers between optimizer.step() and the next forward pass"
            self._group.meet(call, way_out=_WAY_OUT)
            return False
        kinds = _kinds(buffers) if self._group.rank else []
        for alike, (own, first) in zip(kinds, self._values, strict=False):
            # A write through `.data` leaves no mark, and must not be undone.
            now = _joined(alike)
            values = torch.where(now == own, first, now)
            parts = values.split([buffer.numel() for buffer in alike])
            copy_each((b.data, p.view_as(b)) for b, p in zip(alike, parts, strict=True))
        return True


def _marks(buffers: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    return [
        (id(each), each.data_ptr(), 0 if each.is_inference() else torch_private.version(each))
        for each in buffers
    ]


def _kinds(buffers: Sequence[Tensor]) -> list[list[Tensor]]:
    kinds = defaultdict(list)
    for buffer in filter(Tensor.numel, buffers):
        kinds[buffer.dtype, buffer.device].append(buffer)
    return list(kinds.values())


def _joined(alike: Sequence[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().reshape(-1) for buffer in alike])
