"""Wires for GPUs, where copies are cheap and calls are dear: one buffer, one collective."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.optim.placement.lanes import Patch
from shardq8.parallel.wires.base import Grads, Reduced, Wire, copy_each


class _Buffer(NamedTuple):
    """Its views last. Its memory is held only while a collective needs it."""

    memory: torch.UntypedStorage
    size: int
    flat: Tensor
    lane: Tensor
    """This rank's."""
    areas: list[tuple[Patch, Tensor]]
    own: list[Tensor]
    """The part of the lane for each of this rank's runs."""


class PackedWire(Wire):
    """The buffer has a row per rank, and holds the same columns of every lane."""

    @functools.cached_property
    def _buffers(self) -> dict[tuple[torch.dtype, torch.device], _Buffer]:
        return {}

    def gather(self) -> Callable[[], None]:
        dtypes = {param.dtype for param in self.members.values()}
        buffer = self._take(functools.reduce(torch.promote_types, dtypes))
        copy_each(
            pair
            for (member, start, *_), own in zip(self.own_runs, buffer.own, strict=True)
            for pair in _rowmajor.pair_with(own, self.members[member].data, start)
        )
        wait = self.group.all_gather_into(buffer.flat, buffer.lane)

        def finish() -> None:
            wait()
            copy_each([(weights, area) for area, weights in self._pairs(buffer, self.members)])
            buffer.memory.resize_(0)

        return finish

    def reduce(self, grads: Grads, dtype: torch.dtype) -> Callable[[], Reduced]:
        buffer = self._take(dtype)
        for patch, area in buffer.areas:
            if grads[patch.member] is None:
                area.zero_()
        copy_each(self._pairs(buffer, grads))
        # Dividing first, as DDP does, keeps a 16-bit sum from overflowing.
        pending = self.group.reduce_scatter(buffer.flat.div_(self.group.size))

        def finish() -> Reduced:
            lane = pending()
            buffer.memory.resize_(0)
            return [
                (member, start, lane[column : column + length])
                for member, start, column, length in self.own_runs
            ]

        return finish

    def _take(self, dtype: torch.dtype) -> _Buffer:
        key = dtype, next(iter(self.members.values())).device
        if (buffer := self._buffers.get(key)) is not None:
            buffer.memory.resize_(buffer.size)
            return buffer
        with torch.inference_mode(False):
            rows = torch.empty(self.group.size, self.transfer.columns, dtype=dtype, device=key[1])
            lane = rows[self.group.rank]
            own = [lane[column : column + length] for *_, column, length in self.own_runs]
            views = rows.view(-1), lane, list(self._areas(rows)), own
        self._buffers[key] = _Buffer(rows.untyped_storage(), rows.nbytes, *views)
        return self._buffers[key]

    def _areas(self, rows: Tensor) -> Iterator[tuple[Patch, Tensor]]:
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
            if whole.is_contiguous():
                strides = (width if patch.rows > 1 else patch.length, 1)
                offset = int(whole.storage_offset()) + patch.start
                yield area, whole.data.as_strided(area.shape, strides, offset)
            else:
                for index, row in enumerate(area):
                    yield from _rowmajor.pair_with(row, whole.data, patch.start + index * width)


class WholeBucketWire(PackedWire):
    """With all columns in it, the buffer holds each parameter in one piece.

    So a parameter takes one copy, whatever its strides and however many ranks there are.
    """

    def _areas(self, rows: Tensor) -> Iterator[tuple[Patch, Tensor]]:
        for member, param in self.members.items():
            area = rows.view(-1).narrow(0, self.lanes.offsets[member], param.numel())
            yield Patch(member, 0, param.numel(), 0, 1, 0), area.view(param.shape)

    def _pairs(self, buffer: _Buffer, tensors: Grads) -> Iterator[tuple[Tensor, Tensor]]:
        for patch, area in buffer.areas:
            if (whole := tensors[patch.member]) is not None:
                yield area if area.shape == whole.shape else area.view(whole.shape), whole
