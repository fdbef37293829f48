"""Loads and calls the CPU kernel."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardq8.kernels import compiler, packets, quantizer
from shardq8.kernels.interface import (
    BackendError,
    Controls,
    Hyper,
    Kernel,
    Rows,
    Start,
    Update,
    Variant,
)
from shardq8.kernels.table import Table

CHUNK = 1 << 16
# Below this many weights each, waking another thread costs more than it saves.
_WEIGHTS_PER_THREAD = 1 << 15


def defines(variant: Variant) -> list[str]:
    return [*variant.defines(), f"-DSQ_CHUNK={CHUNK}"]


def describe(device: torch.device) -> str:
    return f"{compiler.instruction_set()}, built by {compiler.find_compiler().version}"


def load(variant: Variant, device: torch.device) -> Kernel:
    library = _library("cpu/kernel.cpp", defines(variant))
    prepare, step = library.shardq8_prepare, library.shardq8_step
    prepare.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    step.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 4, ctypes.c_int, ctypes.c_void_p]

    def plan(rows: Rows) -> Start:
        table = Table(rows, variant, device, CHUNK)
        words = ctypes.byref(ctypes.c_char.from_buffer(table.words))

        def update(first: int, stop: int) -> None:
            begin, end = table.chunks_before[first], table.chunks_before[stop]
            weights = table.weights_before[stop] - table.weights_before[first]
            threads = min(torch.get_num_threads(), end - begin, weights // _WEIGHTS_PER_THREAD)
            step(words, table.segments, table.scratch, begin, end, threads, _torch_thread_pool())

        def start(grads: Sequence[Tensor], hypers: Sequence[Hyper], controls: Controls) -> Update:
            table.fill(grads, hypers, controls)
            prepare(words, table.segments, table.scratch)
            return update

        return start

    return Kernel("cpu", plan)


def load_quantizer(dtype: torch.dtype, device: torch.device) -> quantizer.Quantizer:
    entry = _library("cpu/quantize.cpp", quantizer.defines(dtype)).shardq8_quantize
    entry.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]

    def run(task: quantizer.Task) -> None:
        words = task.words()
        threads = min(torch.get_num_threads(), task.values.numel() // _WEIGHTS_PER_THREAD)
        entry((ctypes.c_int64 * len(words))(*words), threads, _torch_thread_pool())

    return run


def load_coder(dtype: torch.dtype, device: torch.device) -> packets.Coder:
    entry = _library("cpu/packets.cpp", packets.defines(dtype, CHUNK)).shardq8_packets
    entry.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_void_p]

    def run(task: packets.Task) -> None:
        for chunks, words in task.calls(CHUNK):
            threads = min(torch.get_num_threads(), chunks)
            entry((ctypes.c_int64 * len(words))(*words), chunks, threads, _torch_thread_pool())

    return run


def _library(source: str, defines: list[str]) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(compiler.build_library(defines, source)))
    except OSError as error:
        raise BackendError(f"the CPU kernel cannot be built or loaded: {error}") from error


@functools.cache
def _torch_thread_pool() -> int | None:
    """The entry to torch's OpenMP runtime. Without it the kernel starts threads of its own."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None
