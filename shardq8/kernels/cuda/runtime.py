"""The CUDA back end calls torch.cuda only through these functions."""

import torch
from torch import Tensor

from shardq8.kernels.interface import BackendError


def ordinal(device: torch.device) -> int:
    return device.index


def name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def capability(device: torch.device) -> int:
    if torch.version.hip:
        raise BackendError("the CUDA kernel does not run on ROCm")
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def allocate(size: int, device: torch.device) -> Tensor:
    """Under capture the memory is the graph's own, and stays so for as long as the graph lives."""
    return torch.empty(size, dtype=torch.uint8, device=device)


def upload(content: bytearray, device: torch.device) -> Tensor:
    """Copies without waiting. torch keeps the pinned buffer until the copy has run."""
    return torch.frombuffer(content, dtype=torch.uint8).pin_memory().to(device, non_blocking=True)
