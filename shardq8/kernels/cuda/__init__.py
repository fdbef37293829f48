"""Loads and launches the CUDA kernels."""

import functools
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.kernels.cuda import nvrtc, runtime
from shardq8.kernels.cuda.driver import Module
from shardq8.kernels.interface import Controls, Convert, Converter, Hyper, Kernel, Update, Variant
from shardq8.kernels.table import Table

THREADS = 128
CHUNK = 8192
"""Each thread block steps so many weights, which is enough to pay for finding its row."""
_PARCEL = 500
"""While a graph is captured, one launch delivers so many words: every card takes 4 KiB."""


def defines(variant: Variant) -> list[str]:
    sizes = {"CHUNK": CHUNK, "THREADS": THREADS, "PARCEL": _PARCEL}
    return [*variant.defines(), *(f"-DSQ_{name}={size}" for name, size in sizes.items())]


def describe(device: torch.device) -> str:
    target = nvrtc.target_for(runtime.capability(device))
    return f"{runtime.name(device)}, {target}, built by NVRTC {nvrtc.version()}"


def load(variant: Variant, device: torch.device) -> Kernel:
    start = _Launcher(_module("cuda/kernel.cu", defines(variant), device), device).start
    return Kernel(
        "cuda", lambda rows: functools.partial(start, Table(rows, variant, device, CHUNK))
    )


class _Launcher:
    def __init__(self, module: Module, device: torch.device) -> None:
        self._module, self._device = module, device
        self._prepare, self._measure, self._step, self._deliver = (
            module.function(f"shardq8_{name}") for name in ("prepare", "measure", "step", "deliver")
        )

    def start(
        self, table: Table, grads: Sequence[Tensor], hypers: Sequence[Hyper], controls: Controls
    ) -> Update:
        table.fill(grads, hypers, controls)
        stream, blocks = runtime.current_stream(self._device), -(-table.segments // THREADS)
        with self._module.current():
            # Freeing it after the last launch is safe: torch reuses memory in this stream's order.
            words = self._send(table, stream)
            arguments = (words.data_ptr(), table.segments, table.scratch)
            self._module.launch(self._prepare, blocks, THREADS, stream, arguments)
        function = self._measure if controls.measuring else self._step
        return functools.partial(self._update, function, table, words, stream)

    def _update(
        self, function: c_void_p, table: Table, words: Tensor, stream: int, first: int, stop: int
    ) -> None:
        begin, end = table.chunks_before[first], table.chunks_before[stop]
        if begin < end:
            arguments = (words.data_ptr(), table.segments, table.scratch, begin)
            with self._module.current():
                self._module.launch(function, end - begin, THREADS, stream, arguments)

    def _send(self, table: Table, stream: int) -> Tensor:
        if not runtime.is_capturing():
            return runtime.upload(table.words, self._device)
        # A captured copy would read host memory again at each replay, long after it was reused.
        words = runtime.allocate(len(table.words), self._device)
        content = memoryview(table.words).cast("q")
        for start, stop in _rowmajor.spans(0, table.scratch, _PARCEL):
            padding = (0,) * (_PARCEL - (stop - start))
            parcel = (words.data_ptr() + 8 * start, stop - start, *content[start:stop], *padding)
            self._module.launch(self._deliver, 1, THREADS, stream, parcel, as_struct=True)
        return words


def converter_defines(converter: Converter) -> list[str]:
    return [*converter.defines(CHUNK), f"-DSQ_THREADS={THREADS}"]


def load_converter(converter: Converter, device: torch.device) -> Convert:
    module = _module(f"cuda/{converter.name}.cu", converter_defines(converter), device)
    function = module.function(f"shardq8_{converter.name}")

    def convert(call: Any) -> None:
        stream = runtime.current_stream(device)
        with module.current():
            for blocks, words in call.launches(CHUNK if converter.is_chunked else THREADS):
                module.launch(function, blocks, THREADS, stream, words, as_struct=True)

    return convert


def _module(source: str, defines: list[str], device: torch.device) -> Module:
    image = nvrtc.build(defines, nvrtc.target_for(runtime.capability(device)), source)
    return Module(image, runtime.ordinal(device))
