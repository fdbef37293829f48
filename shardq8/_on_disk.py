"""Stands for saved tensors that are still in their files, and copies ranges of them."""

import ctypes
import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from shardq8 import _rowmajor

REQUESTS_AT_ONCE = 8
"""An object store is fast only when several requests are under way."""
_CACHED_BYTES = 1 << 19
"""This much of a file stays in the processor's cache between being read and being cast."""
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23
_HUGE_PAGE_BYTES = 1 << 21
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


class OnDisk(ABC):
    """Stands for a saved tensor, of which a rank reads only the elements that it needs."""

    dtype: torch.dtype
    shape: torch.Size

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor:
        """Returns these row-major elements as a flat tensor on the host."""

    def numel(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> Tensor:
        return self.read(0, self.numel()).view(self.shape)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def read(saved: Tensor | OnDisk, start: int, stop: int) -> Tensor:
    if isinstance(saved, OnDisk):
        return saved.read(start, stop)
    return _rowmajor.read(saved.detach(), start, stop)


class OpenFile(Protocol):
    request_bytes: int

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None: ...

    def read_if_cached(self, offset: int, buffer: memoryview) -> bool: ...

    def require_unchanged(self) -> None: ...


@dataclass(frozen=True)
class InFile(OnDisk):
    """Stands for a tensor whose elements lie in order in a file, from byte `offset` on."""

    file: OpenFile
    offset: int
    dtype: torch.dtype
    shape: torch.Size

    def read(self, start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        copy_all([Copy(values, self, start)], targets_are_new=True)
        return values


class Copy(NamedTuple):
    """Asks for `target` to be filled with the elements of `saved` from `start` on."""

    target: Tensor
    saved: Tensor | OnDisk
    start: int = 0


@torch.no_grad()
def copy_all(copies: Iterable[Copy], targets_are_new: bool = False) -> None:
    """Copies and casts saved values, and holds no more than a few requests' worth in between.

    `targets_are_new` is a hint that nothing has written to the targets' memory yet.
    """
    files: set[OpenFile] = set()
    page_cache = _PageCache(targets_are_new)
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "shardq8-read") as threads:
        requests = _Requests(threads)
        for target, saved, start in (each for each in copies if each.target.numel()):
            if isinstance(saved, InFile):
                files.add(saved.file)
                copied = page_cache.copy(target := target.detach(), saved, start)
                requests.start(target, saved, start, copied)
            else:
                target.copy_(read(saved, start, start + target.numel()).view(target.shape))
        requests.finish(leaving=0)
    for file in files:
        file.require_unchanged()


class _PageCache:
    """Reads what the system has in memory on the caller's thread, since threads only slow that."""

    def __init__(self, targets_are_new: bool) -> None:
        self._targets_are_new = targets_are_new
        self._buffer = torch.empty(_CACHED_BYTES, dtype=torch.uint8, device="cpu")

    def copy(self, target: Tensor, saved: InFile, first: int) -> int:
        """Fills a target on the host until it would have to wait, and counts the elements done."""
        if not (target.is_cpu and target.is_contiguous()):
            return 0
        flat, size, is_direct = target.view(-1), saved.dtype.itemsize, target.dtype == saved.dtype
        landing = flat if is_direct else self._buffer.view(saved.dtype)
        memory = landing.view(torch.uint8).numpy().data
        if self._targets_are_new and flat.nbytes > _HUGE_PAGE_BYTES:
            _advise(flat.data_ptr(), flat.nbytes, _MADV_HUGEPAGE)
        for start, stop in _rowmajor.spans(0, len(flat), _CACHED_BYTES // size):
            if self._targets_are_new:
                address = flat.data_ptr() + start * flat.itemsize
                _advise(address, (stop - start) * flat.itemsize, _MADV_POPULATE_WRITE)
            into = (
                memory[start * size : stop * size] if is_direct else memory[: (stop - start) * size]
            )
            if not saved.file.read_if_cached(saved.offset + (first + start) * size, into):
                return start
            if not is_direct:
                flat[start:stop].copy_(landing[: stop - start])
        return len(flat)


def _advise(address: int, size: int, advice: int) -> None:
    """Tells Linux how to provide new memory, which takes long a small page at a time."""
    if _madvise and size > mmap.PAGESIZE:
        before = address % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(size + before), advice)


class _Requests:
    """Reads files on threads. Casts and copies to a GPU stay on the caller's thread and stream."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._under_way: deque[tuple[Future[None], Tensor, int, Tensor | None]] = deque()
        self._buffers = deque([torch.empty(0, dtype=torch.uint8, device="cpu")] * REQUESTS_AT_ONCE)

    def start(self, target: Tensor, saved: InFile, first: int, copied: int) -> None:
        """Requests all of the target's elements but the `copied` ones at its start."""
        size, most = saved.dtype.itemsize, saved.file.request_bytes // saved.dtype.itemsize
        is_direct = target.is_cpu and target.dtype == saved.dtype and target.is_contiguous()
        for start, stop in _rowmajor.spans(copied, target.numel(), most):
            self.finish(leaving=REQUESTS_AT_ONCE - 1)
            buffer = None if is_direct else self._buffer((stop - start) * size).view(saved.dtype)
            into = (target.view(-1)[start:stop] if buffer is None else buffer).view(torch.uint8)
            offset = saved.offset + (first + start) * size
            reading = self._threads.submit(saved.file.read_into, offset, [into.numpy().data])
            self._under_way.append((reading, target, start, buffer))

    def _buffer(self, size: int) -> Tensor:
        """Takes the buffer that was used longest ago, since new memory is slow to touch."""
        self._buffers.rotate()
        if len(self._buffers[0]) < size:
            self._buffers[0] = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._buffers[0][:size]

    def finish(self, leaving: int) -> None:
        while len(self._under_way) > leaving:
            reading, target, start, buffer = self._under_way.popleft()
            reading.result()
            if buffer is not None:
                _rowmajor.write(target, start, buffer)
