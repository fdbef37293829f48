"""Reads files on any file system. An open file keeps its content if a save replaces its name."""

import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, TypeVar

import torch

from shardq8 import _rowmajor
from shardq8._on_disk import REQUESTS_AT_ONCE
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError

REQUEST_BYTES = 1 << 25
_MOST_BUFFERS = 1024  # in one system call
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def concurrently(read: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Acts as `map`, with several calls under way at once."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "shardq8-read") as threads:
        yield from threads.map(read, items)


class RangeReader:
    """Reads ranges of bytes. A local file is held open, and a remote one is asked for by name."""

    def __init__(self, location: Location, files: ExitStack) -> None:
        self.location = location
        self._file = files.enter_context(location.open()) if location.is_local else None
        self.size = size_of(self._file) if self._file else location.size()

    def version(self) -> object:
        """Returns a value that changes if `read_into` would give other content."""
        if self._file is None:
            return self.location.version()
        facts = os.fstat(self._file.fileno())
        return facts.st_size, facts.st_mtime_ns

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._file is None:
            size = sum(map(len, buffers))
            content = memoryview(self.location.read(offset, offset + size))
            _require_all(len(content), size)
            for buffer in buffers:
                buffer[:], content = content[: len(buffer)], content[len(buffer) :]
            return
        for start, stop in _rowmajor.spans(0, len(buffers), _MOST_BUFFERS):
            size = sum(map(len, buffers[start:stop]))
            _require_all(os.preadv(self._file.fileno(), buffers[start:stop], offset), size)
            offset += size

    def read_if_cached(self, offset: int, buffer: memoryview) -> bool:
        """Fills the buffer only if that takes no wait for a disk, and says whether it has."""
        if self._file is None or sys.platform != "linux":
            return False
        try:
            return os.preadv(self._file.fileno(), [buffer], offset, os.RWF_NOWAIT) == len(buffer)
        except OSError:  # it would wait, or the file system cannot tell. `read_into` names a fault.
            return False


def _require_all(found: int, expected: int) -> None:
    if found > expected:
        raise CheckpointError("its server cannot send a range of a file. Download the file first")
    if found < expected:
        raise CheckpointError("it is truncated")


def size_of(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def open_whole(location: Location, files: ExitStack, most_bytes: int | None = None) -> IO[bytes]:
    """Opens a local file, or downloads a remote one into memory, until `files` is closed."""
    file = files.enter_context(location.open()) if location.is_local else None
    size = size_of(file) if file else location.size()
    if most_bytes is not None and size > most_bytes:
        raise CheckpointError(f"it is larger than the limit of {most_bytes} bytes")
    if file:
        return file
    copy = _in_memory(size, files)
    content = _mapped(copy, mmap.ACCESS_WRITE)

    def download(span: tuple[int, int]) -> None:
        part = location.read(*span)
        _require_all(len(part), span[1] - span[0])
        content[span[0] : span[1]] = part

    list(concurrently(download, _rowmajor.spans(0, size, REQUEST_BYTES)))
    return copy


def share_rank_zeros(file: IO[bytes] | None, group: Group, files: ExitStack) -> IO[bytes]:
    """Returns rank 0's file on rank 0, and a copy of it in memory on the other ranks."""
    size = group.rank_zeros(size_of(file) if file else 0)
    with group.together():
        own = file if file and group.rank == 0 else _in_memory(size, files)
        content = _mapped(own, mmap.ACCESS_COPY if group.rank == 0 else mmap.ACCESS_WRITE)
    if size:
        group.broadcast(torch.frombuffer(content, dtype=torch.uint8))
    return own


def _in_memory(size: int, files: ExitStack) -> IO[bytes]:
    """Makes a file in memory, which unlike a BytesIO torch can map without another copy."""
    file: IO[bytes]
    if hasattr(os, "memfd_create"):
        file = files.enter_context(os.fdopen(os.memfd_create("shardq8"), "r+b"))
    else:
        file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.truncate(size)
    return file


def _mapped(file: IO[bytes], access: int) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=access) if size_of(file) else bytearray())
