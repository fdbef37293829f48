"""Loads and calls the CPU kernel."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from shardq8.backends import compiler, quantizer, table
from shardq8.backends.work import PLAIN, BackendError, Controls, Kernel, Variant, Work

CHUNK = 1 << 16
# Below this many weights each, waking another thread costs more than it saves.
_WEIGHTS_PER_THREAD = 1 << 15


def defines(variant: Variant) -> list[str]:
    return [*variant.defines(), f"-DSQ_CHUNK={CHUNK}"]


def describe(device: torch.device) -> str:
    return f"{compiler.instruction_set()}, built by {compiler.find_compiler().version}"


def load(variant: Variant, device: torch.device) -> Kernel:
    entry = _entry("cpu/kernel.cpp", defines(variant), "shardq8_step")
    entry.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_int, ctypes.c_void_p]

    def kernel(work: Work, controls: Controls = PLAIN) -> None:
        if not work:
            return
        packed = table.pack(work, controls, variant, device, CHUNK)
        threads = min(torch.get_num_threads(), packed.chunks, packed.weights // _WEIGHTS_PER_THREAD)
        words = ctypes.byref(ctypes.c_char.from_buffer(packed.words))
        entry(words, packed.segments, packed.scratch, packed.chunks, threads, _torch_thread_pool())

    return kernel


def load_quantizer(dtype: torch.dtype, device: torch.device) -> quantizer.Quantizer:
    entry = _entry("cpu/quantize.cpp", quantizer.defines(dtype), "shardq8_quantize")
    entry.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]

    def run(task: quantizer.Task) -> None:
        words = task.words()
        threads = min(torch.get_num_threads(), task.values.numel() // _WEIGHTS_PER_THREAD)
        entry((ctypes.c_int64 * len(words))(*words), threads, _torch_thread_pool())

    return run


def _entry(source: str, defines: list[str], name: str) -> Any:
    try:
        entry = ctypes.CDLL(str(compiler.build_library(defines, source)))[name]
    except OSError as error:
        raise BackendError(f"the CPU kernel cannot be built or loaded: {error}") from error
    entry.restype = None
    return entry


@functools.cache
def _torch_thread_pool() -> int | None:
    """The entry to torch's OpenMP runtime. Without it the kernel starts threads of its own."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None
