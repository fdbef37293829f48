"""Who owns which elements. Integer arithmetic on plain data, the same on every rank.

A bucket lays whole parameters end to end, each padded to a block edge, and cuts the line into one
lane per rank, all equally wide. So a rank's shard of a parameter is one range of whole blocks,
and a bucket travels through collectives that need equal sizes.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Patch(NamedTuple):
    """A rectangle of a transfer's [ranks, columns] buffer, and the elements that fill it.

    Row i holds `length` elements of parameter `member`, from `start + i * the lane width`, or
    in `EqualShards` from `i * length`.
    """

    member: int
    start: int
    length: int
    rank: int
    rows: int
    column: int


class Transfer(NamedTuple):
    """The same columns of every lane: the payload of one collective."""

    columns: int
    patches: list[Patch]


class Lanes:
    owner: int | None = None
    """The rank that holds the whole bucket, if one does."""

    def __init__(self, sizes: Sequence[int], block: int, ranks: int) -> None:
        self.sizes, self.block, self.ranks = sizes, block, ranks
        padded = (_round_up(size, block) for size in sizes)
        *self.offsets, total = itertools.accumulate(padded, initial=0)
        self.width = _round_up(total, block * ranks) // ranks

    def shard(self, member: int, rank: int) -> tuple[int, int]:
        """Returns the range of a parameter's elements that a rank owns, or (0, 0) for none."""
        start = max(rank * self.width - self.offsets[member], 0)
        stop = min((rank + 1) * self.width - self.offsets[member], self.sizes[member])
        return (start, stop) if start < stop else (0, 0)

    def transfers(self, most_elements: int, multiple: int = 1) -> list[Transfer]:
        """Cuts the bucket so that one huge parameter needs no huge buffer."""
        count, units = -(-self.width * self.ranks // most_elements), self.width // multiple
        edges = sorted({units * at // count * multiple for at in range(count + 1)}) if count else []
        return [
            Transfer(right - left, list(self._patches(left, right)))
            for left, right in itertools.pairwise(edges)
        ]

    def _patches(self, left: int, right: int) -> Iterator[Patch]:
        for member, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            rows = []
            for rank in range(offset // self.width, -(-(offset + size) // self.width)):
                origin = rank * self.width - offset
                start, stop = max(origin + left, 0), min(origin + right, size)
                if start < stop:
                    rows.append(Patch(member, start, stop - start, rank, 1, start - origin - left))
            # Merging rows keeps the number of copies from growing with the number of ranks.
            for _, same in itertools.groupby(rows, key=lambda row: (row.column, row.length)):
                first, *others = same
                yield first._replace(rows=1 + len(others))


class OneLane(Lanes):
    """A bucket that is not cut. With no `owner`, every rank holds all of it."""

    def __init__(self, sizes: Sequence[int], block: int, owner: int | None) -> None:
        super().__init__(sizes, block, 1)
        self.owner = owner

    def shard(self, member: int, rank: int) -> tuple[int, int]:
        return super().shard(member, 0) if self.owner in (rank, None) else (0, 0)

    def transfers(self, most_elements: int, multiple: int = 1) -> list[Transfer]:
        return [
            Transfer(columns, [patch._replace(rank=self.owner or 0) for patch in patches])
            for columns, patches in super().transfers(max(self.width, 1))
        ]


class EqualShards(Lanes):
    """A bucket in which every rank owns an equal shard of each parameter, in whole blocks.

    Each parameter then has the form that a collective needs, and can travel without a buffer.
    """

    def __init__(self, sizes: Sequence[int], block: int, ranks: int) -> None:
        self.sizes, self.block, self.ranks = sizes, block, ranks
        *self.offsets, self.width = itertools.accumulate((s // ranks for s in sizes), initial=0)

    def shard(self, member: int, rank: int) -> tuple[int, int]:
        count = self.sizes[member] // self.ranks
        return rank * count, (rank + 1) * count

    def transfers(self, most_elements: int, multiple: int = 1) -> list[Transfer]:
        patches = [
            Patch(member, 0, size // self.ranks, 0, self.ranks, self.offsets[member])
            for member, size in enumerate(self.sizes)
        ]
        return [Transfer(self.width, patches)]


def fill_buckets(sizes: Sequence[int], most_elements: int) -> Iterator[range]:
    """Groups consecutive parameters into buckets. One that is too large gets its own."""
    first = filled = 0
    for index, size in enumerate(sizes):
        if filled and filled + size > most_elements:
            yield range(first, index)
            first, filled = index, 0
        filled += size
    if sizes:
        yield range(first, len(sizes))


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
