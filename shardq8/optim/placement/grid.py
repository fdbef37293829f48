"""Where the blocks lie when each shard of a parameter counts them from its own first element."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """A shard: a range in each dimension of the whole parameter."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    def take(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(at, at + size) for at, size in zip(*self, strict=True))]

    def origin(self, shape: Sequence[int]) -> int:
        """Returns the row-major index of its first element in the whole parameter."""
        return sum(at * math.prod(shape[dim + 1 :]) for dim, at in enumerate(self.offsets))


class Grid:
    """Cuts in each dimension, from 0 to its size. Blocks are numbered cell by cell, row-major."""

    def __init__(self, edges: Sequence[Sequence[int]], shape: Sequence[int], block: int) -> None:
        self.block = block
        self.cuts = [sorted({0, *at, size}) for at, size in zip(edges, shape, strict=True)]
        if [(cuts[0], cuts[-1]) for cuts in self.cuts] != [(0, size) for size in shape]:
            raise ValueError("a cut lies outside the parameter")
        # Cuts between rows that fall on block edges move no block, so they need not be known.
        if shape and all(len(cuts) <= 2 for cuts in self.cuts[1:]):
            row = math.prod(shape[1:])
            if not any(cut * row % block for cut in self.cuts[0][:-1]):
                self.cuts[0] = sorted({0, shape[0]})
        counts = torch.ones(1, dtype=torch.int64, device="cpu")
        for cuts in self.cuts:
            counts = counts.outer(torch.tensor(cuts, device="cpu").diff()).flatten()
        blocks = -(-counts // block)
        self.blocks = int(blocks.sum())
        self._firsts = blocks.cumsum(0) - blocks

    def places(self, box: Box, indices: Tensor) -> Tensor:
        """Maps row-major indices into a box to places in the blocks, laid end to end."""
        cell, place = torch.zeros_like(indices), torch.zeros_like(indices)
        cells, stride = 1, torch.ones_like(indices)
        for offset, size, cuts in reversed(list(zip(*box, self.cuts, strict=True))):
            edges = torch.tensor(cuts, device=indices.device)
            at, indices = indices % size + offset, indices // size
            interval = torch.bucketize(at, edges, right=True) - 1
            cell += interval * cells
            place += (at - edges[interval]) * stride
            cells, stride = cells * (len(cuts) - 1), edges.diff()[interval] * stride
        return self._firsts.to(cell.device)[cell] * self.block + place

    def first_block(self, box: Box) -> int | None:
        """Returns where the box's blocks begin, if they are consecutive blocks of one cell."""
        count = math.prod(box.sizes)
        if not count:
            return 0
        for offset, size, cuts in zip(*box, self.cuts, strict=True):
            if any(offset < cut < offset + size for cut in cuts):
                return None
        first, last = self.places(box, torch.tensor([0, count - 1], device="cpu")).tolist()
        return None if first % self.block or last - first != count - 1 else first // self.block
