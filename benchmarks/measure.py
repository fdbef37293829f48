"""What the benchmarks measure with. Memory and traffic are read from Linux's /proc."""

import ctypes
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch


def _counter(file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    assert found is not None
    return int(found[1])


def bytes_written() -> int:
    """To files and sockets, by all threads of this process."""
    return _counter("io", "wchar")


def return_freed_memory() -> None:
    """Makes glibc give large blocks back at once, so that resident memory is live memory."""
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 16)


class Peak:
    """The most memory in use since this was made, above what was in use then."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._gpu = device if device and device.type == "cuda" else None
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(self._gpu)
            self._before = torch.cuda.memory_allocated(self._gpu)
        else:
            Path("/proc/self/clear_refs").write_text("5")
            self._before = _counter("status", "VmRSS") * 1024

    def bytes(self) -> int:
        if self._gpu:
            return torch.cuda.max_memory_allocated(self._gpu) - self._before
        return _counter("status", "VmHWM") * 1024 - self._before


def seconds(work: Callable[[], object], device: torch.device | None = None) -> float:
    on_gpu = device is not None and device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    work()
    if on_gpu:
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def machine(device: torch.device | None = None) -> str:
    if device and device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name[1] if name else platform.machine()} ({capability}), torch {torch.__version__}"
