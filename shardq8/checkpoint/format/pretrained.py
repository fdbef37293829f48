"""Opens files that hold weights alone: a Hugging Face folder, safetensors, or a bare state dict.

Only their tables of contents are read here. The tensors stay on disk, at a URL too.
"""

import contextlib
import json
import math
import os
import posixpath
import re
import weakref
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8._compat import module_private
from shardq8._on_disk import InFile, OnDisk
from shardq8.checkpoint.format import manifest, sealed
from shardq8.checkpoint.format.model_folder import ADAPTER_CONFIG
from shardq8.checkpoint.format.safetensors import DTYPES
from shardq8.checkpoint.store import folders, reader
from shardq8.checkpoint.store.location import Location
from shardq8.errors import CheckpointError

FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
"""transformers looks for the first four in this order, and diffusers for the others."""
_INDEX = re.compile(r"\.index(\.[^.]+)?\.json$")  # a variant, such as fp16, goes in the middle
_LOCAL_REQUEST_BYTES, _REMOTE_REQUEST_BYTES = 1 << 21, 1 << 23


class Weights(NamedTuple):
    tensors: Mapping[str, Any]
    archives: Sequence[Location] = ()
    """These are the torch files, whose checksums have yet to be verified."""
    generation_config: Mapping[str, Any] | None = None

    def fingerprint(self) -> str:
        shapes = [(name, getattr(each, "shape", None)) for name, each in self.tensors.items()]
        return f"{zlib.crc32(repr(shapes).encode()):08x}"


def find(location: Location, weights_only: bool) -> Weights | None:
    """Returns None if there is nothing at the path, or anything else, such as a checkpoint."""
    file = None
    # A save may be replacing a checkpoint. Whoever reads that one tries again, or names the cause.
    with contextlib.suppress(OSError):
        location.refresh()
        kind = location.kind()
        if kind == "file" and not folders.is_part(location):
            if _INDEX.search(location.name):
                file = location
            elif found := _in_file(location):
                return found
        # A web server shows a folder as a page, or not at all.
        may_be_folder = kind == "directory" or (not file and "http" in location.fs.protocol)
        if may_be_folder and not (location / folders.MANIFEST).is_file():
            with sealed.blaming(location):
                file = _in_folder(location)
    if file is None:
        return None
    found = (_indexed if file.name.endswith(".json") else _in_listed_file)(file, weights_only)
    if (beside := file.parent / "generation_config.json").is_file():
        with contextlib.suppress(CheckpointError):  # from_pretrained passes over a bad one too
            return found._replace(generation_config=_json(beside))
    return found


def advice_on(folder: Location) -> str:
    """Says what to load instead of a folder that has no weights under the usual names."""
    names = sorted(folder.names())
    if ADAPTER_CONFIG in names:
        return "It holds an adapter, which PeftModel.from_pretrained loads."
    if "model_index.json" in names:
        return "It holds a pipeline of diffusers. Pass the subfolder of one model, such as unet."
    indexes = list(filter(_INDEX.search, names))
    if others := indexes or [name for name in names if name.endswith((".safetensors", ".bin"))]:
        return f"To load a variant or another file, pass its own path, such as {others[0]!r}."
    return "Pass a checkpoint, or the folder that holds one model's weights."


def is_state_dict(content: object) -> bool:
    """Says whether this is a model's state dict, and not a checkpoint that holds one."""
    if not isinstance(content, Mapping) or not all(isinstance(name, str) for name in content):
        return False
    weights = [each for name, each in content.items() if not name.endswith("_extra_state")]
    return bool(weights) and all(isinstance(each, Tensor) for each in weights)


def _in_folder(folder: Location) -> Location | None:
    name = None
    if (config := folder / "config.json").is_file():
        with contextlib.suppress(CheckpointError):  # the weights may be sound all the same
            name = _json(config).get("transformers_weights")
    if name is not None:
        return _inside(folder, name)
    return next((folder / name for name in FILE_NAMES if (folder / name).is_file()), None)


def _inside(folder: Location, name: object) -> Location:
    if (
        not isinstance(name, str)
        or posixpath.isabs(name)
        or ".." in name.split("/")
        or "\0" in name
    ):
        raise CheckpointError(f"it names {name!r}, which is no file inside its folder")
    return folder / name


def _json(file: Location) -> dict[str, Any]:
    return _parsed(file.read(0, min(file.size(), manifest.MOST_BYTES)))


def _parsed(text: bytes | bytearray) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(text), dict):
            return content
    raise CheckpointError("its table of contents is truncated, damaged or not JSON")


def _indexed(index: Location, weights_only: bool) -> Weights:
    with sealed.blaming(index):
        listed = _json(index).get("weight_map")
        if not isinstance(listed, dict) or not listed:
            raise CheckpointError("it is no index of weights. Pass the model's folder")
        files = list(dict.fromkeys(_inside(index.parent, name) for name in listed.values()))
    found = list(reader.concurrently(lambda file: _in_listed_file(file, weights_only), files))
    in_each = dict(zip(files, found, strict=True))
    tensors = {name: values for each in found for name, values in each.tensors.items()}
    for name, file_name in listed.items():  # the index decides where two files have the same name
        with sealed.blaming(file := index.parent / file_name):
            if name not in in_each[file].tensors:
                raise CheckpointError(f"it lacks {name!r}, which its index says that it holds")
        tensors[name] = in_each[file].tensors[name]
    return Weights(tensors, [archive for each in found for archive in each.archives])


def _in_listed_file(file: Location, weights_only: bool) -> Weights:
    with sealed.blaming(file):
        if not file.is_file():
            raise CheckpointError("it is missing. Download or copy the whole folder")
    if found := _in_file(file):
        return found
    with sealed.blaming(file), contextlib.ExitStack() as files:  # such as torch's before 1.6
        whole = reader.open_whole(file, files)
        content = sealed.load(whole, weights_only, mapped=sealed.verify(whole).plain)
        if not is_state_dict(content):
            raise CheckpointError("it holds no model's state dict")
    return Weights(content)


class _File:
    """Stays open for as long as any of its tensors may be read."""

    def __init__(self, location: Location) -> None:
        weakref.finalize(self, (files := contextlib.ExitStack()).close)
        self._reader = reader.RangeReader(location, files)
        self.location, self.size, self._version = (
            location,
            self._reader.size,
            self._reader.version(),
        )
        self.request_bytes = _LOCAL_REQUEST_BYTES if location.is_local else _REMOTE_REQUEST_BYTES

    def __repr__(self) -> str:
        return str(self.location)

    def read(self, start: int, stop: int) -> bytearray:
        content = bytearray(max(min(stop, self.size) - start, 0))
        if content:
            self.read_into(start, [memoryview(content)])
        return content

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with sealed.blaming(self.location):
            self._reader.read_into(offset, buffers)

    def read_if_cached(self, offset: int, buffer: memoryview) -> bool:
        return self._reader.read_if_cached(offset, buffer)

    def require_unchanged(self) -> None:
        if self._reader.version() != self._version:
            raise CheckpointError(
                f"Cannot load {self.location}: it was overwritten before all of it had been read. "
                "Call shardq8.load again."
            )


def _in_file(location: Location) -> Weights | None:
    file = _File(location)
    start = file.read(0, 9)
    if start[8:] == b"{":
        text = file.read(8, 8 + min(int.from_bytes(start[:8], "little"), manifest.MOST_BYTES))
        with sealed.blaming(location):
            return Weights(_in_safetensors(file, _parsed(text), 8 + len(text)))
    try:
        # A checkpoint of ours ends with a seal, and is verified whole.
        is_foreign = start[:2] == b"PK" and b"shardq8 " not in file.read(file.size - 21, file.size)
        return _in_archive(file) if is_foreign else None
    except Exception:  # reading it whole will say what is wrong, or cope with it
        return None


def _in_safetensors(file: _File, header: dict[str, Any], first: int) -> dict[str, InFile]:
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        try:
            (start, stop), shape = entry["data_offsets"], torch.Size(entry["shape"])
            if (dtype := DTYPES.get(entry["dtype"])) is None:
                raise CheckpointError(
                    f"{name!r} has the dtype {entry['dtype']!r}, which is unknown"
                )
            is_sound = all(type(each) is int and each >= 0 for each in (start, stop, *shape))
        except CheckpointError:
            raise
        except (KeyError, RuntimeError, TypeError, ValueError):
            is_sound = False
        if not is_sound or stop - start != math.prod(shape) * dtype.itemsize:  # type: ignore[union-attr]
            raise CheckpointError(f"its entry for {name!r} is damaged")
        tensors[name] = InFile(file, first + start, dtype, shape)  # type: ignore[arg-type]
    end = first
    for start, size in sorted((t.offset, t.numel() * t.dtype.itemsize) for t in tensors.values()):
        if start != end:
            raise CheckpointError("its tensors overlap or leave gaps, so it is damaged")
        end += size
    if end != file.size:
        cause = "truncated" if file.size < end else "too long"
        raise CheckpointError(f"it is {cause}, at {file.size} bytes in place of {end}")
    return tensors


def _uncached(location: Location) -> IO[bytes]:
    """Opens a file without the read-ahead, which would download most of it."""
    if location.is_local:
        return location.open()
    return location.fs.open(location.path, "rb", cache_type="none")


def _in_archive(file: _File) -> Weights | None:
    with _uncached(file.location) as stream:
        with zipfile.ZipFile(stream) as archive:
            for record in archive.infolist():
                is_order = record.filename.endswith("/byteorder")
                if record.compress_type != zipfile.ZIP_STORED or (
                    is_order and archive.read(record) != b"little"
                ):
                    return None
        stream.seek(0, os.SEEK_SET)
        content = torch.load(stream, map_location="meta", weights_only=True)
    if not is_state_dict(content):
        return None
    for name, values in content.items():
        is_plain = type(values) in (Tensor, torch.nn.Parameter) and values.layout == torch.strided
        if not is_plain or values.is_conj() or values.is_neg() or values.is_quantized:
            return None
        if (offset := module_private.offset_in_file(values)) is None:
            return None
        offset += values.storage_offset() * values.itemsize
        if values.is_contiguous():
            content[name] = InFile(file, offset, values.dtype, values.shape)
        else:
            content[name] = _Strided(file, offset, values.dtype, values.shape, values.stride())
    return Weights(content, [file.location])


@dataclass(frozen=True)
class _Strided(OnDisk):
    """Stands for a tensor that was saved as a view, such as a transposed one."""

    file: _File
    offset: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def read(self, start: int, stop: int) -> Tensor:
        count = 1 + sum(
            (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        )
        memory = InFile(self.file, self.offset, self.dtype, torch.Size([count])).whole()
        return _rowmajor.read(memory.as_strided(self.shape, self.strides), start, stop)


def verify(archives: Sequence[Location], rank: int, ranks: int) -> None:
    """Checks this rank's turn of the records in torch files. safetensors has no checksums."""
    for location in archives:
        with (
            sealed.blaming(location),
            _uncached(location) as stream,
            zipfile.ZipFile(stream) as archive,
        ):
            records = sorted(archive.infolist(), key=lambda record: record.file_size)
            for record in records[rank::ranks] if any(each.CRC for each in records) else ():
                try:
                    with archive.open(record) as content:
                        while content.read(
                            _LOCAL_REQUEST_BYTES if location.is_local else _REMOTE_REQUEST_BYTES
                        ):
                            pass
                except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError):
                    raise CheckpointError(
                        f"the checksum of its record {record.filename!r} does not match"
                    ) from None
