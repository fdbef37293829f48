"""State in pinned host memory, which a GPU's kernel reads and writes over the bus.

Pinned memory has the same address on the host and on every GPU, so nothing is copied. But torch
does not know that a kernel is using it. The host must wait before it reads, changes or frees it.
"""

import weakref

import torch
from torch import Tensor


def pinned(values: Tensor, gpu: torch.device) -> Tensor:
    if values.is_cpu and values.is_contiguous() and values.is_pinned():
        return values
    with torch.accelerator.device_index(gpu.index):  # or pinning would wake up GPU 0
        return torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True).copy_(
            values
        )


def wait_for(gpu: torch.device | None) -> None:
    """Waits for all of the GPU's streams, since the step may have run on any."""
    if gpu is not None:
        torch.cuda.synchronize(gpu)


def wait_before_freeing(holder: object, gpu: torch.device) -> None:
    weakref.finalize(holder, wait_for, gpu).atexit = False
