"""Reads the sharded layout. Each byte is read and checked by one rank, in few large requests."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

from shardq8 import _rowmajor
from shardq8.checkpoint import tree
from shardq8.checkpoint.format import lines, manifest, sealed
from shardq8.checkpoint.format.lines import Line, Placed
from shardq8.checkpoint.format.manifest import File, Manifest
from shardq8.checkpoint.format.safetensors import DTYPES
from shardq8.checkpoint.store import folders, opened
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError

_MOST_OPEN_FILES = 128

Progress = Callable[[int, int], object]
"""Takes the bytes that this rank has checked so far, and how many it has to."""


class _Range(NamedTuple):
    file: int
    offset: int
    size: int
    crc32: int
    key: str | None
    """None for the file's header."""
    into: memoryview | None
    """None if it is only checked."""


def _range_of(placed: Placed, into: memoryview | None) -> _Range:
    piece = placed.piece
    return _Range(piece.file, piece.offset, placed.size, piece.crc32, placed.key, into)


@contextmanager
def _reading(file: Location, why_missing: str = "") -> Iterator[None]:
    with sealed.blaming(file):
        try:
            yield
        except (FileNotFoundError, IsADirectoryError):
            raise CheckpointError(f"it is missing{why_missing}") from None


def open_manifest(folder: Location, files: ExitStack) -> IO[bytes]:
    with _reading(folder / folders.MANIFEST, ", so this is no checkpoint or its save never ended"):
        return opened.whole(folder / folders.MANIFEST, files, manifest.MOST_BYTES)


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
    """The first `readers` ranks read. All but `whole_weights` come as StoredTensors."""
    with ExitStack() as files:
        with group.together():
            with sealed.blaming(folder / folders.MANIFEST):
                manifest_file.seek(0)
                contents = manifest.parse(manifest_file.read())
                weights, state = _lines(contents, readers, whole_weights)
                whole = lines.allocate(weights.edges[-1])
                # Cached, since a piece is asked for a part at a time.
                reread = functools.lru_cache(8)(functools.partial(_reread, folder, contents))
                held = lines.HeldState(folder, state, group, reread, keep)
            numbers = range(group.rank, len(contents.files), readers)
            ranges = [
                *(_header_of(contents, number) for number in numbers if group.rank < readers),
                *(_range_of(p, whole[p.offset :][: p.size]) for p in weights.read_by(group.rank)),
                *(
                    _range_of(p, held.read(p, 0, p.size) if keep else None)
                    for p in state.read_by(group.rank)
                ),
            ]
            rest_file = _open_rest(folder, contents.rest, files) if group.rank == 0 else None
            _read_ranges(folder, contents, ranges, progress)
        rest_file = opened.rank_zeros(rest_file, group, files)
        for source, (start, stop) in enumerate(itertools.pairwise(weights.edges)):
            group.broadcast(lines.as_tensor(whole[start:stop]), source)

        @functools.cache  # tied weights share a key
        def tensor(key: str) -> Any:
            stored = contents.tensors[key]
            if stored.kind == "state" or not whole_weights:
                return lines.StoredTensor(held, key, stored)
            placed = weights.by_key.get(key)
            own = (
                whole[placed[0].offset : placed[-1].offset + placed[-1].size]
                if placed
                else whole[:0]
            )
            return lines.as_tensor(own, DTYPES[stored.dtype]).view(stored.shape)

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


def _lines(contents: Manifest, readers: int, whole_weights: bool) -> tuple[Line, Line]:
    """With as many readers as there were writers, each gets the file of its own number."""
    weights: list[Any] = []
    state: list[Any] = []
    for key, stored in contents.tensors.items():
        line = weights if stored.kind == "weight" and whole_weights else state
        line += [(key, piece, stored.itemsize) for piece in stored.pieces]
    state.sort(key=lambda each: (each[1].file, each[1].offset))
    return Line(weights, readers, False), Line(state, readers, len(contents.files) == readers)


def _header_of(contents: Manifest, number: int) -> _Range:
    file = contents.files[number]
    return _Range(number, 0, file.header_size, file.crc32, None, None)


def _require_size(size: int, listed: File) -> None:
    if size != listed.size:
        cause = "truncated" if size < listed.size else "too long"
        raise CheckpointError(f"it is {cause}, at {size} bytes in place of {listed.size}")


def _open_rest(folder: Location, listed: File, files: ExitStack) -> IO[bytes]:
    with _reading(folder / listed.name):
        file = opened.whole(folder / listed.name, files)
        _require_size(opened.size_of(file), listed)
        verified = sealed.verify(file)
        if verified.checksum != listed.crc32 or not verified.plain:
            raise CheckpointError("it is not the file that the manifest describes")
    return file


def _reread(folder: Location, contents: Manifest, placed: Placed) -> memoryview:
    content = lines.allocate(placed.size)
    _read_ranges(folder, contents, [_range_of(placed, content)], lambda *_: None)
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
            sources = opened.concurrently(functools.partial(_open, folder, files), listed)
            requests = [
                (source, request)
                for source, (_, same) in zip(sources, by_file[start:stop], strict=True)
                for request in _requests(same)
            ]
            for size in opened.concurrently(lambda each: _read_checked(*each), requests):
                progress(done := done + size, total)


def _open(folder: Location, files: ExitStack, listed: File) -> opened.Ranges:
    with _reading(folder / listed.name):
        source = opened.Ranges(folder / listed.name, files)
        _require_size(source.size, listed)
    return source


def _requests(ranges: list[_Range]) -> Iterator[list[_Range]]:
    """Joins neighbours in a file."""
    request: list[_Range] = []
    for each in ranges:
        if request and (
            each.offset != request[-1].offset + request[-1].size
            or each.offset + each.size - request[0].offset > opened.REQUEST_BYTES
        ):
            yield request
            request = []
        request.append(each)
    yield request


def _read_checked(source: opened.Ranges, request: Sequence[_Range]) -> int:
    with _reading(source.location):
        buffers = [each.into or lines.allocate(each.size) for each in request]
        source.read_into(request[0].offset, buffers)
        for each, buffer in zip(request, buffers, strict=True):
            if zlib.crc32(buffer) != each.crc32:
                what = "its header" if each.key is None else repr(each.key)
                raise CheckpointError(f"the checksum of {what} does not match, so it is damaged")
    return sum(each.size for each in request)
