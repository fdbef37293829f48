"""Pinned host memory, which a GPU reads and writes over the bus while the host goes on.

Pinned memory has the same address on the host and on every GPU, so our kernel needs no copy. But
torch does not know that it is in use. The host must wait before it reads, changes or frees it.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 512
_GROWTH = 8
_LARGEST_SLAB = 1 << 33


@dataclass(frozen=True, eq=False)
class Span:
    """A range of bytes in a slab."""

    slab: torch.UntypedStorage
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a tensor with a storage of its own, so that saving it saves no neighbour."""
        storage = self.slab[self.start : self.start + math.prod(shape) * dtype.itemsize]
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape).data


class Slabs:
    """Cuts pinned tensors from a few allocations, since torch rounds each up to a power of two."""

    def __init__(self, gpu: torch.device, expected_bytes: int) -> None:
        self.gpu, self._to_come, self._cut = gpu, expected_bytes, 0
        self._free: list[Span] = []

    def expect(self, more_bytes: int) -> None:
        self._to_come = max(self._to_come, 0) + more_bytes

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device="cpu")
        return self.cut(size).tensor(shape, dtype)

    def cut(self, size: int, instead_of: Span | None = None) -> Span:
        """Returns room for `size` bytes. It may overlap `instead_of`, which becomes free."""
        free = self._free if instead_of is None else _joined(self._free, instead_of)
        taken = size + -size % _ALIGNMENT
        room = min((each for each in free if len(each) >= taken), key=len, default=None)
        if room is None:
            room = Span(slab := self._new_slab(taken), 0, len(slab))
        rest = Span(room.slab, room.start + taken, room.stop)
        self._free = [each for each in (*free, rest) if each is not room and len(each)]
        gained = size - len(instead_of or ())
        self._to_come, self._cut = self._to_come - gained, self._cut + gained
        if self._to_come <= 0:
            self._free = []  # so that a slab is freed with its last tensor
        return Span(room.slab, room.start, rest.start)

    def holding(self, values: Tensor) -> Tensor:
        """Returns a pinned copy, or the tensor itself if it is pinned already."""
        if values.is_cpu and values.is_contiguous() and values.is_pinned():
            return values
        return self.empty(values.shape, values.dtype).copy_(values)

    def _new_slab(self, least: int) -> torch.UntypedStorage:
        # Slabs grow by steps, in case only a few of the expected tensors come.
        most = min(self._to_come, _GROWTH * (self._cut + least), _LARGEST_SLAB)
        size = max(1 << (least - 1).bit_length(), 1 << max(most, 1).bit_length() - 1)
        with torch.accelerator.device_index(self.gpu.index):  # or pinning would wake up GPU 0
            slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return slab.untyped_storage()


def _joined(free: Sequence[Span], new: Span) -> list[Span]:
    """Returns the free spans with one more, which takes in those that it touches."""
    in_slab = [each for each in free if each.slab is new.slab]
    touching = [new, *(each for each in in_slab if new.start == each.stop)]
    touching += [each for each in in_slab if each.start == new.stop]
    start, stop = min(each.start for each in touching), max(each.stop for each in touching)
    return [*(each for each in free if each not in touching), Span(new.slab, start, stop)]


def wait_for(gpu: torch.device | None) -> None:
    """Waits for all of the GPU's streams, since the step may have run on any."""
    if gpu is not None:
        torch.cuda.synchronize(gpu)


def wait_before_freeing(holder: object, gpu: torch.device) -> None:
    weakref.finalize(holder, wait_for, gpu).atexit = False
