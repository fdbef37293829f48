"""Cuts this rank's rows out of whole weights, as stage 3 shards them.

Nothing is written to the whole weights. `from_pretrained` maps them from their file, and a write
would turn those shared pages into a private copy on each rank.
"""

import ctypes
import mmap
import sys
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

_HUGE_PAGE = 1 << 21


class _Rows(NamedTuple):
    values: Tensor
    first: int
    """This is the index of their first element in the whole weight."""


@torch.no_grad()
def own_rows(wholes: Sequence[Tensor], split: RowSplit) -> dict[Tensor, Tensor]:
    """Returns this rank's rows of rank 0's values, padded and on the device."""
    rows = {whole: _allocate(whole, split) for whole in wholes}
    if in_files := _in_the_same_files(wholes, split.world):
        with split.world.together():
            copy_all(Copy(rows[w].values, saved, rows[w].first) for w, saved in in_files.items())
    by_dtype: dict[torch.dtype, dict[Tensor, _Rows]] = defaultdict(dict)
    for whole in wholes:
        if whole not in in_files:
            by_dtype[whole.dtype][whole] = rows[whole]
    for dtype, alike in by_dtype.items():
        _receive(alike, dtype, split)
    for whole in wholes:
        if isinstance(whole, unread.Unread):
            unread.forget_file(whole)
    return {whole: own.values for whole, own in rows.items()}


def _allocate(whole: Tensor, split: RowSplit) -> _Rows:
    own = split.own_rows(torch.empty(whole.shape, device="meta"))
    most_rows = -(-len(whole) // split.shard_group.size)
    padded = torch.empty(most_rows, *whole.shape[1:], dtype=whole.dtype, device=split.device)
    if padded.is_cpu:
        _ask_for_huge_pages(padded)
    padded[len(own) :] = 0
    return _Rows(padded[: len(own)].detach(), int(own.storage_offset()))


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Most of a load's time on the CPU is otherwise spent in touching new pages."""
    skipped = -tensor.data_ptr() % _HUGE_PAGE
    size = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0 and sys.platform == "linux":
        span = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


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
