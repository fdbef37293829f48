"""The wire for any tensors, however small or odd: one buffer, one collective."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.optim.placement.lanes import OneLane, Patch
from shardq8.parallel.scheduler import Collectives
from shardq8.parallel.wires.base import Grads, Reduced, Wire, copy_each

_LARGE_ELEMENTS = 1 << 21
"""From this mean size on, a launch for each gradient costs less than a second pass over all."""


class _Buffer(NamedTuple):
    """Views that last from step to step, of memory that is held only while it travels."""

    memory: torch.UntypedStorage
    size: int
    flat: Tensor
    own_lane: Tensor
    areas: list[tuple[Patch, Tensor]]
    own_shards: list[Tensor]


class PackedWire(Wire):
    """Its buffer has a row for each lane, and holds the same columns of all of them."""

    @functools.cached_property
    def _buffers(self) -> dict[tuple[torch.dtype, torch.device], _Buffer]:
        return {}

    @functools.cached_property
    def _holds_whole_parameters(self) -> bool:
        """Then each takes one copy, whatever its strides and however many ranks there are."""
        return self.transfer.columns == self.lanes.width

    def gather(self) -> Collectives[None]:
        dtypes = {param.dtype for param in self.members.values()}
        buffer = self._take(functools.reduce(torch.promote_types, dtypes))
        copy_each(
            pair
            for (member, start, *_), own in zip(self.own_shards, buffer.own_shards, strict=True)
            for pair in _rowmajor.pair_with(own, self.members[member].data, start)
        )
        if (owner := self.lanes.owner) is None:
            pending = self.group.all_gather_into(buffer.flat, buffer.own_lane)
        else:
            pending = self.group.start_broadcast(buffer.flat, owner)
        yield
        pending.wait()
        if owner != self.group.rank:
            copy_each([(weights, area) for area, weights in self._pairs(buffer, self.members)])
        buffer.memory.resize_(0)

    def reduce(self, grads: Grads, dtype: torch.dtype) -> Collectives[Reduced]:
        buffer = self._take(dtype)
        for patch, area in buffer.areas:
            if grads[patch.member] is None:
                area.zero_()
        self._pack_divided(buffer, grads)
        del grads
        if isinstance(self.lanes, OneLane):
            return (yield from self._sum_in_place(buffer))
        pending = self.group.reduce_scatter(buffer.flat)
        yield
        lane = pending.wait()
        buffer.memory.resize_(0)
        return [(m, start, lane[at : at + count]) for m, start, at, count in self.own_shards]

    def _pack_divided(self, buffer: _Buffer, grads: Grads) -> None:
        """The division comes before the sum, as in DDP, so that 16 bits cannot overflow."""
        pairs = list(self._pairs(buffer, grads))
        if buffer.flat.numel() < len(pairs) * _LARGE_ELEMENTS:
            copy_each(pairs)
            buffer.flat.div_(self.group.size)
            return
        for area, grad in pairs:
            torch.div(grad, self.group.size, out=area)

    def _sum_in_place(self, buffer: _Buffer) -> Collectives[Reduced]:
        self._buffers.clear()  # since this one becomes the gradients
        pending = self.group.start_sum(buffer.flat, self.lanes.owner)
        yield
        pending.wait()
        is_ours = self.lanes.owner in (None, self.group.rank)
        return [(patch.member, 0, area.view(-1)) for patch, area in buffer.areas if is_ours]

    def _take(self, dtype: torch.dtype) -> _Buffer:
        key = dtype, next(iter(self.members.values())).device
        if (buffer := self._buffers.get(key)) is not None:
            buffer.memory.resize_(buffer.size)
            return buffer
        with torch.inference_mode(False):
            rows = torch.empty(self.lanes.ranks, self.transfer.columns, dtype=dtype, device=key[1])
            lane = rows[self.group.rank % self.lanes.ranks]
            own = [lane[column : column + length] for *_, column, length in self.own_shards]
            views = rows.view(-1), lane, list(self._areas(rows)), own
        self._buffers[key] = _Buffer(rows.untyped_storage(), rows.nbytes, *views)
        return self._buffers[key]

    def _areas(self, rows: Tensor) -> Iterator[tuple[Patch, Tensor]]:
        if self._holds_whole_parameters:
            for member, param in self.members.items():
                area = rows.view(-1).narrow(0, self.lanes.offsets[member], param.numel())
                yield Patch(member, 0, param.numel(), 0, 1, 0), area.view(param.shape)
            return
        for patch in self.transfer.patches:
            if patch.member in self.members:
                area = rows.narrow(0, patch.rank, patch.rows).narrow(1, patch.column, patch.length)
                yield patch, area

    def _pairs(self, buffer: _Buffer, tensors: Grads) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs views of the buffer with the views of the tensors that they stand for."""
        width = self.lanes.width
        for patch, area in buffer.areas:
            if (whole := tensors[patch.member]) is None:
                continue
            if self._holds_whole_parameters:
                yield area if area.shape == whole.shape else area.view(whole.shape), whole
            elif whole.is_contiguous():
                strides = (width if patch.rows > 1 else patch.length, 1)
                offset = int(whole.storage_offset()) + patch.start
                yield area, whole.data.as_strided(area.shape, strides, offset)
            else:
                for index, row in enumerate(area):
                    yield from _rowmajor.pair_with(row, whole.data, patch.start + index * width)
