"""How the ranks divide the reading of the sharded layout, and pass on what they have read.

The pieces of all weights are laid end to end in one line of bytes, and those of all state in
another. Each rank reads one stretch of each line. It needs every weight, so the stretches of that
line are broadcast. Of the state it usually needs just its own stretch, and then nothing travels.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.checkpoint import tree
from shardq8.checkpoint.format import manifest, sealed
from shardq8.checkpoint.format.manifest import Piece, Stored
from shardq8.checkpoint.format.safetensors import DTYPES
from shardq8.comm.group import Group

_EXCHANGE_BYTES = 1 << 26
_Result = TypeVar("_Result")


class Placed(NamedTuple):
    key: str
    piece: Piece
    offset: int
    """In the line."""
    size: int


class Line:
    """Rank r reads `placed[firsts[r]:firsts[r + 1]]`, which are bytes `edges[r]:edges[r + 1]`."""

    def __init__(
        self, pieces: Sequence[tuple[str, Piece, int]], readers: int, by_file: bool
    ) -> None:
        """Each piece comes with its key and the size of an element."""
        self.placed: list[Placed] = []
        self.by_key: dict[str, list[Placed]] = {}
        end = 0
        for key, piece, itemsize in pieces:
            self.placed.append(Placed(key, piece, end + -end % itemsize, piece.count * itemsize))
            self.by_key.setdefault(key, []).append(self.placed[-1])
            end = self.placed[-1].offset + self.placed[-1].size
        for placed in self.by_key.values():
            placed.sort(key=lambda each: each.piece.start)

        def reader(each: Placed) -> int:
            return each.piece.file if by_file else (each.offset + each.size // 2) * readers // end

        self.firsts = [bisect.bisect_left(self.placed, r, key=reader) for r in range(readers + 1)]
        offsets = [*(each.offset for each in self.placed), end]
        self.edges = [offsets[first] for first in self.firsts]

    def read_by(self, rank: int) -> list[Placed]:
        return self.placed[self.firsts[rank] : self.firsts[rank + 1]] if self._reads(rank) else []

    def stretch(self, rank: int) -> tuple[int, int]:
        return (self.edges[rank], self.edges[rank + 1]) if self._reads(rank) else (0, 0)

    def _reads(self, rank: int) -> bool:
        return rank + 1 < len(self.edges)


def allocate(size: int) -> memoryview:
    """From NumPy, which asks the system for huge pages. They fill several times as fast."""
    return numpy.empty(size, numpy.uint8).data


def as_tensor(content: memoryview, dtype: torch.dtype = torch.uint8) -> Tensor:
    """It shares the memory, in a storage of its own size."""
    if not len(content):
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(content, dtype=dtype)


class HeldState:
    """This rank's stretch of the state, and the ranges that it has fetched from other ranks."""

    def __init__(
        self,
        source: object,
        line: Line,
        group: Group,
        reread: Callable[[Placed], memoryview],
        keep: bool,
    ) -> None:
        self._source, self.line, self.group, self._reread = source, line, group, reread
        self._start, self._stop = line.stretch(group.rank) if keep else (0, 0)
        self._own = allocate(self._stop - self._start)
        self.fetched: dict[tuple[int, int], memoryview] = {}
        self.missed: set[tuple[int, int]] | None = None
        """While it is a set, what is not here reads as zeros, and is noted in it."""

    def read(self, placed: Placed, start: int, stop: int) -> memoryview:
        """Bytes `start` to `stop` of a piece."""
        span = placed.offset + start, placed.offset + stop
        if self._start <= placed.offset < self._stop:
            return self._own[span[0] - self._start : span[1] - self._start]
        if span in self.fetched:
            return self.fetched[span]
        if self.missed is None:  # a user's hook reads it, where the other ranks cannot help
            return self._reread(placed)[start:stop]
        self.missed.add(span)
        return memoryview(bytearray(stop - start))

    def fetch_missed(self) -> None:
        """A collective. Every stretch passes by every rank, which keeps what it has missed."""
        spans, self.missed = sorted(self.missed or ()), None
        with self.group.together(), sealed.blaming(self._source):
            sizes = (stop - start + -(stop - start) % 8 for start, stop in spans)
            *offsets, total = itertools.accumulate(sizes, initial=0)
            kept, passing = allocate(total), allocate(min(_EXCHANGE_BYTES, self.line.edges[-1]))
        for (start, stop), offset in zip(spans, offsets, strict=True):
            self.fetched[start, stop] = kept[offset : offset + stop - start]
        for source, stretch in enumerate(itertools.pairwise(self.line.edges)):
            for left, right in _rowmajor.spans(*stretch, _EXCHANGE_BYTES):
                part = passing[: right - left]
                if source == self.group.rank:
                    part = self._own[left - self._start : right - self._start]
                self.group.broadcast(as_tensor(part), source)
                first = bisect.bisect(spans, (left - manifest.MOST_PIECE_BYTES,))
                for start, stop in spans[first : bisect.bisect(spans, (right,))]:
                    if (begin := max(start, left)) < (end := min(stop, right)):
                        wanted = part[begin - left : end - left]
                        self.fetched[start, stop][begin - start : end - start] = wanted


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Optimizer state or a sharded weight, of which a rank reads the range that it comes to own."""

    state: HeldState
    key: str
    stored: Stored

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.stored.dtype]

    def numel(self) -> int:
        return math.prod(self.stored.shape)

    def read(self, start: int, stop: int) -> Tensor:
        """The result may share the memory that the state was read into."""
        parts = [as_tensor(part, self.dtype) for part in self._parts(start, stop)]
        if len(parts) > 1:
            return torch.cat(parts)
        return parts[0] if parts else torch.empty(0, dtype=self.dtype, device="cpu")

    def whole(self) -> Tensor:
        return self.read(0, self.numel()).view(self.stored.shape)

    def _parts(self, start: int, stop: int) -> Iterator[memoryview]:
        placed, size = self.state.line.by_key.get(self.key, []), self.stored.itemsize
        first = bisect.bisect(placed, start, key=lambda each: each.piece.start + each.piece.count)
        last = bisect.bisect_left(placed, stop, key=lambda each: each.piece.start)
        for each in placed[first:last] if start < stop else ():
            begin, end = max(start - each.piece.start, 0), stop - each.piece.start
            yield self.state.read(each, begin * size, min(end * size, each.size))

    def __deepcopy__(self, memo: object) -> "StoredTensor":
        return self


def _is_stored(node: object) -> bool:
    return isinstance(node, StoredTensor)


def _states_in(content: Any) -> list[HeldState]:
    return list(dict.fromkeys(each.state for each in tree.find(content, _is_stored).values()))


def with_state_at_hand(content: Any, group: Group, work: Callable[[], _Result]) -> _Result:
    """A collective. Runs `work`, which reads the state in `content` and changes nothing.

    Only the work knows which ranges it needs. So if a rank asks for some that it does not hold,
    the result is dropped, the ranges are fetched, and the work runs again.
    """
    states = _states_in(content)
    try:
        for state in states:
            state.missed = set()
        with group.together():
            result = work()
        if not states or not any(group.everyones(any(state.missed for state in states))):
            return result
        del result
        for state in states:
            state.fetch_missed()
        with group.together():
            return work()
    finally:
        for state in states:
            state.missed, state.fetched = None, {}


def materialise(content: Any) -> Any:
    """A collective of the ranks that read `content`. Puts whole tensors in place of stored ones."""

    def work() -> Any:
        return tree.replace(content, _is_stored, lambda _, each: each.whole())

    states = _states_in(content)
    return with_state_at_hand(content, states[0].group, work) if states else content
