"""Moves parameters and gradients in and out of the buffers that collectives carry."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from shardq8 import _rowmajor, _torch_private
from shardq8.distributed.partition import Lanes, Patch, Transfer

Pairs = Iterable[tuple[Tensor, Tensor]]


class Bucket:
    def __init__(self, number: int, params: Sequence[Tensor], lanes: Lanes, capacity: int) -> None:
        self.number, self.params, self.lanes = number, params, lanes
        # The slack is for padding, which must not split a full bucket in two.
        self.transfers = lanes.transfers(capacity + capacity // 4)

    def buffer(self, *shape: int, dtypes: Iterable[torch.dtype]) -> Tensor:
        dtype = functools.reduce(torch.promote_types, set(dtypes))
        return torch.empty(shape, dtype=dtype, device=self.params[0].device)

    def pair(self, rows: Tensor, patch: Patch, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs views of a transfer's buffer with the views of `whole` that they stand for."""
        area, width = self.area(rows, patch), self.lanes.width
        if whole.is_contiguous():
            offset = int(whole.storage_offset()) + patch.start
            yield (
                area,
                whole.as_strided(
                    area.shape, (width if patch.rows > 1 else patch.length, 1), offset
                ),
            )
            return
        for index, row in enumerate(area):
            yield from _rowmajor.pair_with(row, whole, patch.start + index * width)

    @staticmethod
    def area(rows: Tensor, patch: Patch) -> Tensor:
        return rows[
            patch.rank : patch.rank + patch.rows, patch.column : patch.column + patch.length
        ]

    def own(
        self, lane: Tensor, transfer: Transfer, rank: int
    ) -> Iterator[tuple[Tensor, int, Tensor]]:
        """For one rank's lane: a parameter, an element of it, and the view that starts there."""
        for patch in transfer.patches:
            if 0 <= rank - patch.rank < patch.rows:
                start = patch.start + (rank - patch.rank) * self.lanes.width
                yield (
                    self.params[patch.member],
                    start,
                    lane[patch.column : patch.column + patch.length],
                )


def copy_each(pairs: Pairs) -> None:
    """Copies the second of each pair into the first."""
    if listed := list(pairs):
        targets, sources = zip(*listed, strict=True)
        _torch_private.foreach_copy_(targets, sources)
