"""Saved tensors that are still in their files, and the way to copy ranges of them."""

import math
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
        copy_all([Copy(values, self, start)])
        return values


class Copy(NamedTuple):
    """Asks for `target` to be filled with the elements of `saved` from `start` on."""

    target: Tensor
    saved: Tensor | OnDisk
    start: int = 0


@torch.no_grad()
def copy_all(copies: Iterable[Copy]) -> None:
    """Copies and casts. From files it holds no more than a few requests' worth in between."""
    files: set[OpenFile] = set()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "shardq8-read") as threads:
        requests = _Requests(threads)
        for target, saved, start in (each for each in copies if each.target.numel()):
            if isinstance(saved, InFile):
                files.add(saved.file)
                requests.start(target.detach(), saved, start)
            else:
                target.copy_(read(saved, start, start + target.numel()).view(target.shape))
        requests.finish(leaving=0)
    for file in files:
        file.require_unchanged()


class _Requests:
    """Reads files on threads. Casts and copies to a GPU stay on the caller's thread and stream."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._under_way: deque[tuple[Future[None], Tensor, int, Tensor | None]] = deque()
        self._buffers = deque([torch.empty(0, dtype=torch.uint8, device="cpu")] * REQUESTS_AT_ONCE)

    def start(self, target: Tensor, saved: InFile, first: int) -> None:
        size = saved.dtype.itemsize
        is_direct = target.is_cpu and target.dtype == saved.dtype and target.is_contiguous()
        for start, stop in _rowmajor.spans(0, target.numel(), saved.file.request_bytes // size):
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
