"""Cuts this rank's rows out of whole weights, as stage 3 shards them.

Nothing is written to the whole weights. `from_pretrained` maps them from their file, and a write
would turn those shared pages into a private copy on each rank.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8._on_disk import Copy, OnDisk, copy_all
from shardq8.comm.group import Group
from shardq8.optim.placement.lanes import fill_buckets
from shardq8.parallel import unread
from shardq8.parallel.broadcast import BROADCAST_BYTES
from shardq8.parallel.fsdp.rows import RowSplit


class _Rows(NamedTuple):
    values: Tensor
    first: int
    """This is the index of their first element in the whole weight."""


class FirstRows:
    """Gives this rank its rows of rank 0's weights, in the memory where they will stay."""

    @torch.no_grad()
    def __init__(self, wholes: Sequence[Tensor], split: RowSplit) -> None:
        """Reads the weights that are still in their files. If that fails, the model is unchanged.

        They are read all at once, so that the ranks do not wait for each other after each block.
        """
        self._split = split
        in_files = _in_the_same_files(wholes, split.world)
        self._read = {whole: _allocate(whole, split) for whole in in_files}
        if in_files:
            copies = [Copy(own.values, in_files[w], own.first) for w, own in self._read.items()]
            with split.world.together():
                copy_all(copies, targets_are_new=split.bus is None)  # pinned pages exist already

    @torch.no_grad()
    def take(self, wholes: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Returns the rows of weights that the caller is about to replace."""
        rows = {whole: self._read.pop(whole) for whole in wholes if whole in self._read}
        by_dtype: dict[torch.dtype, dict[Tensor, _Rows]] = defaultdict(dict)
        for whole in wholes:
            if whole not in rows:
                rows[whole] = by_dtype[whole.dtype][whole] = _allocate(whole, self._split)
        for dtype, alike in by_dtype.items():
            _receive(alike, dtype, self._split)
        for whole in wholes:
            if isinstance(whole, unread.Unread):
                unread.forget_file(whole)
        return {whole: own.values for whole, own in rows.items()}


def _allocate(whole: Tensor, split: RowSplit) -> _Rows:
    shape = whole.shape
    first = split.own_range(shape).start * math.prod(shape[1:])
    return _Rows(split.new_rows(shape, whole.dtype), first)


def _in_the_same_files(wholes: Sequence[Tensor], world: Group) -> dict[Tensor, OnDisk]:
    """Returns the weights that every rank has yet to read from the same place, and those places."""
    if not wholes:
        return {}
    places = list(map(unread.saved_behind, wholes))
    marks = torch.tensor([zlib.crc32(repr(each).encode()) for each in places], device="cpu")
    world.all_reduce(least := torch.stack([marks, -marks]), "MIN")
    agreed = (least[0] == -least[1]).tolist()
    return {w: at for w, at, is_same in zip(wholes, places, agreed, strict=True) if at and is_same}


def _receive(rows: Mapping[Tensor, _Rows], dtype: torch.dtype, split: RowSplit) -> None:
    """Broadcasts rank 0's weights through a bounded buffer, from which each rank takes its rows."""
    most = BROADCAST_BYTES // dtype.itemsize
    spans = [(whole, *span) for whole in rows for span in _rowmajor.spans(0, whole.numel(), most)]
    for members in fill_buckets([stop - start for _, start, stop in spans], most):
        bucket = spans[members.start : members.stop]
        sizes = [stop - start for _, start, stop in bucket]
        packed = torch.empty(sum(sizes), dtype=dtype, device=split.device)
        chunks = list(zip(bucket, packed.split(sizes), strict=True))
        for (whole, start, stop), chunk in chunks if split.world.rank == 0 else ():
            chunk.copy_(_rowmajor.read(whole.detach(), start, stop))
        split.world.broadcast(packed)
        for (whole, start, stop), chunk in chunks:
            values, first = rows[whole]
            if (begin := max(start, first)) < (end := min(stop, first + values.numel())):
                values.view(-1)[begin - first : end - first] = chunk[begin - start : end - start]
