"""Loads and calls the CPU kernel."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardq8.kernels import compiler
from shardq8.kernels.interface import (
    BackendError,
    Controls,
    Convert,
    Converter,
    Hyper,
    Kernel,
    Rows,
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
    library.shardq8_prepare.argtypes = [c_void_p, c_int64, c_int64]
    library.shardq8_step.argtypes = [c_void_p, *[c_int64] * 4, ctypes.c_int, c_void_p]
    return Kernel("cpu", lambda rows: _Plan(library, rows, variant, device).start)


class _Plan:
    def __init__(
        self, library: ctypes.CDLL, rows: Rows, variant: Variant, device: torch.device
    ) -> None:
        self._prepare, self._step = library.shardq8_prepare, library.shardq8_step
        self._table = table = Table(rows, variant, device, CHUNK)
        words = ctypes.byref(ctypes.c_char.from_buffer(table.words))
        self._arguments = words, table.segments, table.scratch

    def start(self, grads: Sequence[Tensor], hypers: Sequence[Hyper], controls: Controls) -> Update:
        self._table.fill(grads, hypers, controls)
        self._prepare(*self._arguments)
        return self._update

    def _update(self, first: int, stop: int) -> None:
        table = self._table
        begin, end = table.chunks_before[first], table.chunks_before[stop]
        weights = table.weights_before[stop] - table.weights_before[first]
        threads = min(torch.get_num_threads(), end - begin, weights // _WEIGHTS_PER_THREAD)
        self._step(*self._arguments, begin, end, threads, _torch_thread_pool())


def load_converter(converter: Converter, device: torch.device) -> Convert:
    library = _library(f"cpu/{converter.name}.cpp", converter.defines(CHUNK))
    entry, pool = library[f"shardq8_{converter.name}"], c_void_p(_torch_thread_pool())

    def convert(call: Any) -> None:
        for chunks, words in call.launches(CHUNK):
            count = [c_int64(chunks)] if converter.is_chunked else []
            threads = min(torch.get_num_threads(), chunks)
            entry((c_int64 * len(words))(*words), *count, threads, pool)

    return convert


def _library(source: str, defines: list[str]) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(compiler.build_library(defines, source)))
    except OSError as error:
        raise BackendError(f"the CPU kernel cannot be built or loaded: {error}") from error


@functools.cache
def _torch_thread_pool() -> int | None:
    """Returns the entry to torch's OpenMP runtime. With None, a kernel starts its own threads."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, c_void_p).value
    except (OSError, AttributeError):
        return None
