"""Reads the sharded layout. Each byte is read and checked by one rank, in few large requests.

The ranks divide the reading between them, and pass on what they have read. Weights that every rank
needs whole are broadcast at once. State, and the weights of stage 3, stay with the rank that read
them until the load has planned which ranges each rank needs. On as many ranks as saved the
checkpoint, each has then read just what it needs, and nothing travels.
"""

import bisect
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

import numpy
import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8._on_disk import OnDisk
from shardq8.checkpoint import tree
from shardq8.checkpoint.format import manifest, sealed
from shardq8.checkpoint.format.manifest import File, Manifest, Piece, Stored
from shardq8.checkpoint.format.safetensors import DTYPES
from shardq8.checkpoint.store import folders, reader
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError

_MOST_OPEN_FILES = 128
_EXCHANGE_BYTES = 1 << 26

Progress = Callable[[int, int], object]
"""It is called with the bytes that this rank has checked so far, and those that it has to."""


def open_manifest(folder: Location, files: ExitStack) -> IO[bytes]:
    with _reading(folder / folders.MANIFEST, ", so this is no checkpoint or its save never ended"):
        return reader.open_whole(folder / folders.MANIFEST, files, manifest.MOST_BYTES)


def read(
    folder: Location,
    manifest_file: IO[bytes],
    group: Group,
    readers: int,
    weights_only: bool | None,
    keep: bool,
    whole_weights: bool,
    progress: Progress,
) -> tuple[Any, Manifest]:
    """Returns the content, in which state, and weights unless `whole_weights`, are StoredTensors.

    It is a collective, in which only the first `readers` ranks open files.
    """
    with ExitStack() as files:
        with group.together():
            with sealed.blaming(folder / folders.MANIFEST):
                manifest_file.seek(0)
                contents = manifest.parse(manifest_file.read())
                weights, state = _divide(contents, readers, whole_weights)
                whole = allocate(weights.edges[-1])
                held = _HeldBytes(folder, contents, state, group, keep)
            numbers = range(group.rank, len(contents.files), readers)
            ranges = [
                *(_header_of(contents, number) for number in numbers if group.rank < readers),
                *(p.range(whole[p.offset :][: p.size]) for p in weights.read_by(group.rank)),
                *(
                    p.range(held.read(p, 0, p.size) if keep else None)
                    for p in state.read_by(group.rank)
                ),
            ]
            rest_file = _open_rest(folder, contents.rest, files) if group.rank == 0 else None
            _read_ranges(folder, contents, ranges, progress)
        rest_file = reader.share_rank_zeros(rest_file, group, files)
        for rank, (start, stop) in enumerate(itertools.pairwise(weights.edges)):
            group.broadcast(as_tensor(whole[start:stop]), rank)

        @functools.cache  # tied weights share a key
        def tensor(key: str) -> Any:
            stored = contents.tensors[key]
            if stored.kind == "state" or not whole_weights:
                return StoredTensor(held, key, stored)
            start = weights.by_key[key][0].offset if stored.pieces else 0
            own = whole[start : start + math.prod(stored.shape) * stored.itemsize]
            return as_tensor(own, DTYPES[stored.dtype]).view(stored.shape)

        def look_up(_: tree.Path, marker: dict[str, Any]) -> Any:
            key = marker[manifest.MARKER]
            if not isinstance(key, str) or key not in contents.tensors:
                raise CheckpointError(f"it does not list the tensor {key!r}")
            return tensor(key)

        with group.together():
            with sealed.blaming(folder / contents.rest.name):
                rest = sealed.load(rest_file, weights_only, mapped=False)
            with sealed.blaming(folder / folders.MANIFEST):
                content = tree.replace(rest, _is_marker, look_up)
    return content, contents


def _is_marker(node: object) -> bool:
    return type(node) is dict and manifest.MARKER in node


class _Range(NamedTuple):
    file: int
    offset: int
    size: int
    crc32: int
    key: str | None
    """It is None for the file's header."""
    into: memoryview | None
    """It is None if the bytes are only to be checked."""


class _PlacedPiece(NamedTuple):
    key: str
    piece: Piece
    offset: int
    """This counts bytes from the start of the Division."""
    size: int

    def range(self, into: memoryview | None) -> _Range:
        piece = self.piece
        return _Range(piece.file, piece.offset, self.size, piece.crc32, self.key, into)


class _Division:
    """Lays pieces end to end, and gives rank r bytes `edges[r]` to `edges[r + 1]` to read."""

    def __init__(
        self, pieces: Sequence[tuple[str, Piece, int]], readers: int, by_file: bool
    ) -> None:
        """Each piece comes with its tensor's key and the size of an element."""
        self._placed: list[_PlacedPiece] = []
        self.by_key: dict[str, list[_PlacedPiece]] = {}
        end = 0
        for key, piece, itemsize in pieces:
            placed = _PlacedPiece(key, piece, end + -end % itemsize, piece.count * itemsize)
            self._placed.append(placed)
            bisect.insort(self.by_key.setdefault(key, []), placed)
            end = placed.offset + placed.size

        def rank_of(each: _PlacedPiece) -> int:
            return each.piece.file if by_file else (each.offset + each.size // 2) * readers // end

        self._firsts = [
            bisect.bisect_left(self._placed, r, key=rank_of) for r in range(readers + 1)
        ]
        offsets = [*(each.offset for each in self._placed), end]
        self.edges = [offsets[first] for first in self._firsts]

    def read_by(self, rank: int) -> list[_PlacedPiece]:
        is_reader = rank + 1 < len(self.edges)
        return self._placed[self._firsts[rank] : self._firsts[rank + 1]] if is_reader else []


def _divide(contents: Manifest, readers: int, whole_weights: bool) -> tuple[_Division, _Division]:
    """Divides the whole weights, and the rest. If it can, each rank gets the file that it wrote."""
    weights: list[Any] = []
    state: list[Any] = []
    for key, stored in contents.tensors.items():
        pieces = weights if stored.kind == "weight" and whole_weights else state
        pieces += [(key, piece, stored.itemsize) for piece in stored.pieces]
    state.sort(key=lambda each: (each[1].file, each[1].offset))
    by_file = len(contents.files) == readers
    return _Division(weights, readers, False), _Division(state, readers, by_file)


def allocate(size: int) -> memoryview:
    """Takes memory from NumPy, whose huge pages fill several times as fast as ordinary ones."""
    return numpy.empty(size, numpy.uint8).data


def as_tensor(content: memoryview, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Returns a tensor that shares the memory, in a storage of its own size."""
    if not len(content):
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(content, dtype=dtype)


class _HeldBytes:
    """Holds the pieces that this rank has read, and what it has fetched from the other ranks."""

    def __init__(
        self, folder: Location, contents: Manifest, division: _Division, group: Group, keep: bool
    ) -> None:
        self._folder, self.division, self.group = folder, division, group
        is_holder = keep and division.read_by(group.rank)
        self._start, self._stop = division.edges[group.rank :][:2] if is_holder else (0, 0)
        self._own = allocate(self._stop - self._start)
        # Cached, since a piece is asked for a chunk at a time.
        self._reread = functools.lru_cache(8)(functools.partial(_reread, folder, contents))
        self.wanted: dict[int, tuple[int, int]] = {}
        """For the offset of a piece that another rank holds, this has the bytes to fetch."""
        self.fetched: dict[int, memoryview] = {}

    def want(self, placed: _PlacedPiece, start: int, stop: int) -> None:
        if not self._start <= placed.offset < self._stop:
            before = self.wanted.get(placed.offset, (start, stop))
            self.wanted[placed.offset] = min(start, before[0]), max(stop, before[1])

    def read(self, placed: _PlacedPiece, start: int, stop: int) -> memoryview:
        if self._start <= placed.offset < self._stop:
            return self._own[placed.offset - self._start :][start:stop]
        first, last = self.wanted.get(placed.offset, (0, 0))
        if placed.offset in self.fetched and first <= start and stop <= last:
            return self.fetched[placed.offset][start - first : stop - first]
        return self._reread(placed)[start:stop]  # as for a user's hook, which no plan foresees

    def fetch(self) -> None:
        """Lets every rank's bytes pass by all the others, which keep what they want."""
        spans = sorted((at + start, at + stop, at) for at, (start, stop) in self.wanted.items())
        with self.group.together(), sealed.blaming(self._folder):
            sizes = (stop - start + -(stop - start) % 8 for start, stop, _ in spans)
            *offsets, total = itertools.accumulate(sizes, initial=0)
            kept, passing = allocate(total), allocate(min(_EXCHANGE_BYTES, self.division.edges[-1]))
        for (start, stop, at), offset in zip(spans, offsets, strict=True):
            self.fetched[at] = kept[offset : offset + stop - start]
        for rank, edges in enumerate(itertools.pairwise(self.division.edges)):
            for left, right in _rowmajor.spans(*edges, _EXCHANGE_BYTES):
                chunk = passing[: right - left]
                if rank == self.group.rank:
                    chunk = self._own[left - self._start : right - self._start]
                self.group.broadcast(as_tensor(chunk), rank)
                first = bisect.bisect(spans, (left - manifest.MOST_PIECE_BYTES,))
                for start, stop, at in spans[first : bisect.bisect(spans, (right,))]:
                    if (begin := max(start, left)) < (end := min(stop, right)):
                        self.fetched[at][begin - start : end - start] = chunk[
                            begin - left : end - left
                        ]


class StoredTensor(OnDisk):
    """Stands for optimizer state or a sharded weight, whose pieces the ranks hold between them."""

    def __init__(self, held: _HeldBytes, key: str, stored: Stored) -> None:
        self.held, self.key, self.stored = held, key, stored
        self.dtype, self.shape = DTYPES[stored.dtype], torch.Size(stored.shape)

    def read(self, start: int, stop: int) -> Tensor:
        """Returns these elements, which may share the memory that the file was read into."""
        chunks = [as_tensor(self.held.read(*at), self.dtype) for at in self.locate(start, stop)]
        if len(chunks) > 1:
            return torch.cat(chunks)
        return chunks[0] if chunks else torch.empty(0, dtype=self.dtype, device="cpu")

    def locate(self, start: int, stop: int) -> Iterator[tuple[_PlacedPiece, int, int]]:
        """Yields each piece that holds some of these elements, with their bytes within it."""
        placed, size = self.held.division.by_key.get(self.key, []), self.stored.itemsize
        first = bisect.bisect(placed, start, key=lambda each: each.piece.start + each.piece.count)
        last = bisect.bisect_left(placed, stop, key=lambda each: each.piece.start)
        for each in placed[first:last] if start < stop else ():
            begin, end = max(start - each.piece.start, 0), stop - each.piece.start
            yield each, begin * size, min(end * size, each.size)


def is_stored(node: object) -> bool:
    return isinstance(node, OnDisk)


def _holders(content: Any) -> list[_HeldBytes]:
    found = tree.find(content, lambda node: isinstance(node, StoredTensor))
    return list(dict.fromkeys(each.held for each in found.values()))


@contextmanager
def fetching(content: Any, needs: Iterable[tuple[Any, slice]]) -> Iterator[None]:
    """Inside, this rank holds the ranges that it `needs` of the StoredTensors in `content`.

    It is a collective of the ranks that read `content`.
    """
    holders = _holders(content)
    try:
        for stored, elements in needs if holders else ():
            if isinstance(stored, StoredTensor):
                for where in stored.locate(elements.start, elements.stop):
                    stored.held.want(*where)
        for held in holders:
            if any(held.group.everyones(bool(held.wanted))):
                held.fetch()
        yield
    finally:
        for held in holders:
            held.wanted, held.fetched = {}, {}


def materialise(content: Any) -> Any:
    """Puts whole tensors in place of stored ones. Every rank that read `content` must call it."""
    needs = [(each, slice(0, each.numel())) for each in tree.find(content, is_stored).values()]
    group = next((held.group for held in _holders(content)), Group(alone=True))
    with fetching(content, needs), group.together():
        return tree.replace(content, is_stored, lambda _, each: each.whole())


@contextmanager
def _reading(file: Location, why_missing: str = "") -> Iterator[None]:
    with sealed.blaming(file):
        try:
            yield
        except (FileNotFoundError, IsADirectoryError):
            raise CheckpointError(f"it is missing{why_missing}") from None


def _header_of(contents: Manifest, number: int) -> _Range:
    file = contents.files[number]
    return _Range(number, 0, file.header_size, file.crc32, None, None)


def _require_size(size: int, listed: File) -> None:
    if size != listed.size:
        cause = "truncated" if size < listed.size else "too long"
        raise CheckpointError(f"it is {cause}, at {size} bytes in place of {listed.size}")


def _open_rest(folder: Location, listed: File, files: ExitStack) -> IO[bytes]:
    with _reading(folder / listed.name):
        file = reader.open_whole(folder / listed.name, files)
        _require_size(reader.size_of(file), listed)
        verified = sealed.verify(file)
        if verified.checksum != listed.crc32 or not verified.plain:
            raise CheckpointError("it is not the file that the manifest describes")
    return file


def _reread(folder: Location, contents: Manifest, placed: _PlacedPiece) -> memoryview:
    content = allocate(placed.size)
    _read_ranges(folder, contents, [placed.range(content)], lambda *_: None)
    return content


def _read_ranges(
    folder: Location, contents: Manifest, ranges: list[_Range], progress: Progress
) -> None:
    ranges = sorted(ranges, key=lambda each: each[:3])
    by_file = [(n, list(same)) for n, same in itertools.groupby(ranges, lambda each: each.file)]
    done, total = 0, sum(each.size for each in ranges)
    for start, stop in _rowmajor.spans(0, len(by_file), _MOST_OPEN_FILES):
        # All are opened before any is read, since a save that overwrites them may end at any time.
        with ExitStack() as files:
            listed = [contents.files[number] for number, _ in by_file[start:stop]]
            readers = reader.concurrently(functools.partial(_open, folder, files), listed)
            requests = [
                (file, request)
                for file, (_, same) in zip(readers, by_file[start:stop], strict=True)
                for request in _requests(same)
            ]
            for size in reader.concurrently(lambda each: _read_checked(*each), requests):
                progress(done := done + size, total)


def _open(folder: Location, files: ExitStack, listed: File) -> reader.RangeReader:
    with _reading(folder / listed.name):
        file = reader.RangeReader(folder / listed.name, files)
        _require_size(file.size, listed)
    return file


def _requests(ranges: list[_Range]) -> Iterator[list[_Range]]:
    """Joins ranges that follow each other in a file into requests of a bounded size."""
    request: list[_Range] = []
    for each in ranges:
        if request and (
            each.offset != request[-1].offset + request[-1].size
            or each.offset + each.size - request[0].offset > reader.REQUEST_BYTES
        ):
            yield request
            request = []
        request.append(each)
    yield request


def _read_checked(file: reader.RangeReader, request: Sequence[_Range]) -> int:
    with _reading(file.location):
        buffers = [each.into or allocate(each.size) for each in request]
        file.read_into(request[0].offset, buffers)
        for each, buffer in zip(request, buffers, strict=True):
            if zlib.crc32(buffer) != each.crc32:
                what = "its header" if each.key is None else repr(each.key)
                raise CheckpointError(f"the checksum of {what} does not match, so it is damaged")
    return sum(each.size for each in request)
