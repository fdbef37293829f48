"""Pinned host memory, which a GPU reads and writes over the bus while the host goes on.

Pinned memory has the same address on the host and on every GPU, so our kernel needs no copy. But
torch does not know that it is in use. The host must wait before it reads, changes or frees it.
"""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 512
_GROWTH = 8
_LARGEST_SLAB = 1 << 33


class Slabs:
    """Cuts pinned tensors from a few allocations, since torch rounds each up to a power of two."""

    def __init__(self, gpu: torch.device, expected_bytes: int) -> None:
        self.gpu, self._to_come, self._cut = gpu, expected_bytes, 0
        self._room: dict[torch.UntypedStorage, int] = {}
        """How many bytes are free at the end of each slab."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a tensor with a storage of its own, so that saving it saves no neighbour."""
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        if not (size := math.prod(shape) * dtype.itemsize):
            return tensor.view(shape)
        room, taken = self._room, size + -size % _ALIGNMENT
        slab = min(
            (each for each in room if room[each] >= taken), key=room.__getitem__, default=None
        )
        slab = self._new_slab(taken) if slab is None else slab
        start = len(slab) - room.get(slab, len(slab))
        room[slab] = len(slab) - start - taken
        self._to_come, self._cut = self._to_come - size, self._cut + size
        if self._to_come <= 0:
            room.clear()  # so that a slab is freed with its last tensor
        return tensor.set_(slab[start : start + size]).view(shape).data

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


def wait_for(gpu: torch.device | None) -> None:
    """Waits for all of the GPU's streams, since the step may have run on any."""
    if gpu is not None:
        torch.cuda.synchronize(gpu)


def wait_before_freeing(holder: object, gpu: torch.device) -> None:
    weakref.finalize(holder, wait_for, gpu).atexit = False
