"""The sharded layout's table of contents, and a parser that checks every field of it."""

import json
import math
import zlib
from dataclasses import dataclass
from typing import Any

from shardq8.checkpoint.format.safetensors import DTYPES
from shardq8.checkpoint.store import folders
from shardq8.errors import CheckpointError
from shardq8.optim.state import schema

MOST_BYTES = 1 << 28
MOST_PIECE_BYTES = 1 << 24
MOST_DIMENSIONS = 64
MARKER = "__shardq8_tensor__"
"""In the rest file, `{MARKER: key}` stands for a tensor of the manifest."""


@dataclass(frozen=True)
class File:
    name: str
    size: int
    header_size: int
    """`crc32` covers so many bytes. It is 0 for the rest file, which has a seal of its own."""
    crc32: int


@dataclass(frozen=True, order=True)
class Piece:
    """Says that `count` elements from `start` on lie at byte `offset` of file number `file`."""

    start: int
    count: int
    file: int
    offset: int
    crc32: int


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: list[int]
    kind: str
    """It is "weight" for a tensor of the model, and "state" for one of an optimizer."""
    pieces: list[Piece]

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Manifest:
    rest: File
    files: list[File]
    tensors: dict[str, Stored]
    version: int = schema.FORMAT_VERSION

    @property
    def size(self) -> int:
        return sum(file.size for file in (self.rest, *self.files))

    def to_bytes(self) -> bytes:
        content = dict(vars(self))
        head = {"format": "shardq8", "version": content.pop("version")}
        text = _compact({**head, "crc32": zlib.crc32(_compact(content)), "content": content})
        if len(text) > MOST_BYTES:
            raise RuntimeError(
                f"The manifest would exceed {MOST_BYTES} bytes. Use layout='single'."
            )
        return text


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=vars).encode()


def parse(text: bytes) -> Manifest:
    try:
        document = json.loads(text)
        _require(isinstance(document, dict) and document.get("format") == "shardq8", "the format")
        schema.check_version(document.get("version"))
        _, _, crc32, content = _fields(document, format=str, version=int, crc32=int, content=dict)
        if zlib.crc32(_compact(content)) != crc32:
            raise CheckpointError("its checksum does not match, so it is damaged")
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"it is truncated, damaged or not JSON ({error})") from None
    rest, files, tensors = _fields(content, rest=dict, files=list, tensors=dict)
    stored = {key: _stored(record) for key, record in tensors.items()}
    manifest = Manifest(_file(rest), [_file(file) for file in files], stored, document["version"])
    _check_tiling(manifest)
    return manifest


def _invalid(what: str) -> CheckpointError:
    return CheckpointError(f"it is not a valid manifest: {what} is wrong")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise _invalid(what)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _fields(record: Any, **types: type) -> list[Any]:
    # Not through `_require`, whose messages would be built for each of a million pieces.
    if not isinstance(record, dict) or record.keys() != types.keys():
        raise _invalid(f"a record of {[*types]}")
    for key, kind in types.items():
        if not (_is_count(record[key]) if kind is int else type(record[key]) is kind):
            raise _invalid(repr(key))
    return [record[key] for key in types]


def _file(record: Any) -> File:
    file = File(*_fields(record, name=str, size=int, header_size=int, crc32=int))
    _require(folders.is_data_file(file.name) and len(file.name) < 100, f"the name {file.name!r}")
    _require(file.header_size <= min(file.size, MOST_BYTES), f"the header size of {file.name}")
    return file


def _stored(record: Any) -> Stored:
    dtype, shape, kind, pieces = _fields(record, dtype=str, shape=list, kind=str, pieces=list)
    _require(dtype in DTYPES, f"the dtype {dtype!r}")
    _require(kind in ("weight", "state"), f"the kind {kind!r}")
    _require(len(shape) <= MOST_DIMENSIONS and all(map(_is_count, shape)), "a shape")
    _require(_is_count(math.prod(filter(None, shape))), "a shape")
    numbers = dict.fromkeys(("start", "count", "file", "offset", "crc32"), int)
    return Stored(dtype, shape, kind, sorted(Piece(*_fields(p, **numbers)) for p in pieces))


def _check_tiling(manifest: Manifest) -> None:
    """Requires pieces to fill each tensor and file exactly, so no tensor outgrows the files."""
    names = [file.name for file in (manifest.rest, *manifest.files)]
    _require(len(set(names)) == len(names), "the list of files")
    extents: list[list[tuple[int, int]]] = [[] for _ in manifest.files]
    for key, stored in manifest.tensors.items():
        spans = [(piece.start, piece.count) for piece in stored.pieces]
        _require(_tiles(spans, 0, math.prod(stored.shape)), f"the cover of {key!r}")
        for piece in stored.pieces:
            size = piece.count * stored.itemsize
            _require(
                piece.file < len(extents) and 0 < size <= MOST_PIECE_BYTES, f"a piece of {key!r}"
            )
            extents[piece.file].append((piece.offset, size))
    for file, spans in zip(manifest.files, extents, strict=True):
        _require(_tiles(sorted(spans), file.header_size, file.size), f"the cover of {file.name}")


def _tiles(spans: list[tuple[int, int]], reached: int, end: int) -> bool:
    for start, count in spans:
        if start != reached:
            return False
        reached += count
    return reached == end
