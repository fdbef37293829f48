"""Reads the sharded layout. The ranks divide the checking, and pass the weights to each other."""

import bisect
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from shardq8.checkpoint import folders, manifest, sealed, tree
from shardq8.checkpoint.manifest import Manifest, Piece, Stored
from shardq8.checkpoint.storage import Location
from shardq8.checkpoint.tensorfile import DTYPES
from shardq8.distributed.collectives import Group
from shardq8.optim.saved import CheckpointError


@dataclass(frozen=True)
class StoredTensor:
    """Optimizer state, of which a rank reads the range that it comes to own."""

    files: list[Location]
    stored: Stored

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.stored.dtype]

    def numel(self) -> int:
        return math.prod(self.stored.shape)

    def read(self, start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        pieces, size = self.stored.pieces, self.stored.itemsize
        first = max(bisect.bisect(pieces, start, key=lambda piece: piece.start) - 1, 0)
        for piece in pieces[
            first : bisect.bisect_left(pieces, stop, key=lambda piece: piece.start)
        ]:
            begin, end = max(start, piece.start), min(stop, piece.start + piece.count)
            offset = piece.offset + (begin - piece.start) * size
            with sealed.blaming(self.files[piece.file]):
                content = _read(self.files[piece.file], offset, (end - begin) * size)
            _fill(values[begin - start : end - start], content)
        return values


def _read(file: Location, offset: int, size: int) -> bytes:
    content = file.read(offset, offset + size)
    if len(content) != size:
        raise CheckpointError("it is truncated")
    return content


def _read_checked(file: Location, offset: int, size: int, crc32: int, what: str) -> bytes:
    with sealed.blaming(file):
        content = _read(file, offset, size)
        if zlib.crc32(content) != crc32:
            raise CheckpointError(f"the checksum of {what} does not match, so it is damaged")
    return content


def _fill(values: Tensor, content: bytes) -> None:
    if content:
        values.view(torch.uint8).numpy()[:] = numpy.frombuffer(content, numpy.uint8)


def read_manifest(folder: Location) -> Manifest:
    """After this, no tensor is larger than the files that hold it."""
    location = folder / folders.MANIFEST
    with sealed.blaming(location):
        if not location.is_file():
            raise CheckpointError("it is missing, so this is no checkpoint or its save never ended")
        if (size := location.size()) > manifest.MOST_BYTES:
            raise CheckpointError(f"it is larger than the limit of {manifest.MOST_BYTES} bytes")
        contents = manifest.parse(location.read(0, size))
    for file in (contents.rest, *contents.files):
        with sealed.blaming(location := folder / file.name):
            if not location.is_file():
                raise CheckpointError("it is missing")
            if (size := location.size()) != file.size:
                cause = "truncated" if size < file.size else "too long"
                raise CheckpointError(f"it is {cause}, at {size} bytes in place of {file.size}")
    return contents


def _read_rest(folder: Location, contents: Manifest, weights_only: bool) -> Any:
    location = folder / contents.rest.name
    verified = sealed.verify(location)
    with sealed.blaming(location):
        if verified.checksum != contents.rest.crc32 or not verified.plain:
            raise CheckpointError("it is not the file that the manifest describes")
    return sealed.load(location, weights_only, mapped=False)


def _by_reader(contents: Manifest, ranks: int) -> Iterator[tuple[int, str, Piece]]:
    """Gives each piece a rank: its writer's number if there are as many, or else by bytes."""
    pieces = [(p, key) for key, stored in contents.tensors.items() for p in stored.pieces]
    total, done = sum(file.size for file in contents.files), 0
    for piece, key in sorted(pieces, key=lambda item: (item[0].file, item[0].offset)):
        size = piece.count * contents.tensors[key].itemsize
        by_bytes = (done + size // 2) * ranks // total
        yield piece.file if len(contents.files) == ranks else by_bytes, key, piece
        done += size


def read(
    folder: Location,
    contents: Manifest,
    group: Group,
    weights_only: bool,
    progress: Callable[[int], object],
) -> Any:
    """Checks every byte. The optimizers' state stays on disk, as StoredTensors."""
    files = [folder / file.name for file in contents.files]
    assigned = list(_by_reader(contents, group.size))
    with group.together():
        rest = _read_rest(folder, contents, weights_only)
        tensors: dict[str, Any] = {
            key: torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device="cpu")
            if stored.kind == "weight"
            else StoredTensor(files, stored)
            for key, stored in contents.tensors.items()
        }
        for file in contents.files[group.rank :: group.size]:
            _read_checked(folder / file.name, 0, file.header_size, file.crc32, "its header")
        for reader, key, piece in assigned:
            if reader == group.rank:
                size = piece.count * contents.tensors[key].itemsize
                content = _read_checked(
                    files[piece.file], piece.offset, size, piece.crc32, repr(key)
                )
                if isinstance(tensors[key], Tensor):
                    _fill(_elements(tensors[key], piece), content)
                progress(size)

        def look_up(_: tree.Path, marker: dict[str, Any]) -> Any:
            key = marker[manifest.MARKER]
            if not isinstance(key, str) or key not in tensors:
                raise CheckpointError(f"it does not list the tensor {key!r}")
            return tensors[key]

        with sealed.blaming(folder / folders.MANIFEST):
            whole = tree.replace(rest, lambda n: type(n) is dict and manifest.MARKER in n, look_up)

    for reader, key, piece in assigned:
        if isinstance(tensors[key], Tensor):
            group.broadcast(_elements(tensors[key], piece), reader)
    return whole


def _elements(tensor: Tensor, piece: Piece) -> Tensor:
    return tensor.view(-1)[piece.start : piece.start + piece.count]


def materialise(content: Any) -> Any:
    return tree.replace(
        content, lambda node: isinstance(node, StoredTensor), lambda _, t: t.read(0, t.numel())
    )
