"""Saved tensors that are still in their files, and the way to copy ranges of them."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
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
    under_way: deque[_Request] = deque()
    files: set[OpenFile] = set()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "shardq8-read") as threads:
        for target, saved, start in (each for each in copies if each.target.numel()):
            if not isinstance(saved, InFile):
                target.copy_(read(saved, start, start + target.numel()).view(target.shape))
                continue
            files.add(saved.file)
            for request in _requests(target.detach(), saved, start, threads):
                under_way.append(request)
                if len(under_way) == REQUESTS_AT_ONCE:
                    under_way.popleft().finish()
        while under_way:
            under_way.popleft().finish()
    for file in files:
        file.require_unchanged()


class _Request(NamedTuple):
    reading: Future[None]
    buffer: Tensor | None
    """It is None where the file is read straight into the target."""
    target: Tensor
    start: int

    def finish(self) -> None:
        self.reading.result()
        if self.buffer is not None:  # on the caller's thread, and so on its stream
            _rowmajor.write(self.target, self.start, self.buffer)


def _requests(
    target: Tensor, saved: InFile, first: int, threads: ThreadPoolExecutor
) -> Iterator[_Request]:
    size = saved.dtype.itemsize
    is_direct = target.is_cpu and target.dtype == saved.dtype and target.is_contiguous()
    for start, stop in _rowmajor.spans(0, target.numel(), saved.file.request_bytes // size):
        buffer = None if is_direct else torch.empty(stop - start, dtype=saved.dtype, device="cpu")
        into = target.view(-1)[start:stop] if buffer is None else buffer
        offset, content = saved.offset + (first + start) * size, into.view(torch.uint8).numpy().data
        reading = threads.submit(saved.file.read_into, offset, [content])
        yield _Request(reading, buffer, target, start)
