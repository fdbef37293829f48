"""Loads and launches the CUDA kernels."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.kernels import packets, quantizer
from shardq8.kernels.cuda import nvrtc, runtime
from shardq8.kernels.cuda.driver import Module
from shardq8.kernels.interface import Controls, Hyper, Kernel, Rows, Start, Update, Variant
from shardq8.kernels.table import Table

THREADS = 128
CHUNK = 8192
"""Weights per thread block: enough to pay for its search of the table."""
_PARCEL = 500
"""Words per launch under capture. Every card takes 4 KiB of arguments."""


def defines(variant: Variant) -> list[str]:
    sizes = {"CHUNK": CHUNK, "THREADS": THREADS, "PARCEL": _PARCEL}
    return [*variant.defines(), *(f"-DSQ_{name}={size}" for name, size in sizes.items())]


def describe(device: torch.device) -> str:
    target = nvrtc.target_for(runtime.capability(device))
    return f"{runtime.name(device)}, {target}, built by NVRTC {nvrtc.version()}"


def load(variant: Variant, device: torch.device) -> Kernel:
    module = _module("cuda/kernel.cu", defines(variant), device)
    prepare, measure, step, deliver = (
        module.function(f"shardq8_{name}") for name in ("prepare", "measure", "step", "deliver")
    )

    def send(table: Table, stream: int) -> Tensor:
        if not runtime.is_capturing():
            return runtime.upload(table.words, device)
        # A captured copy would read host memory again at each replay, long after it was reused.
        words, content = (
            runtime.allocate(len(table.words), device),
            memoryview(table.words).cast("q"),
        )
        for start, stop in _rowmajor.spans(0, table.scratch, _PARCEL):
            padding = (0,) * (_PARCEL - (stop - start))
            parcel = (words.data_ptr() + 8 * start, stop - start, *content[start:stop], *padding)
            module.launch_with_struct(deliver, 1, THREADS, stream, parcel)
        return words

    def start(
        table: Table, grads: Sequence[Tensor], hypers: Sequence[Hyper], controls: Controls
    ) -> Update:
        table.fill(grads, hypers, controls)
        stream, function = runtime.current_stream(device), measure if controls.measuring else step
        with module.current():
            # Freeing it after the last launch is safe: torch reuses memory in this stream's order.
            words = send(table, stream)
            arguments = (words.data_ptr(), table.segments, table.scratch)
            module.launch(prepare, -(-table.segments // THREADS), THREADS, stream, arguments)

        def update(first: int, stop: int) -> None:
            begin, end = table.chunks_before[first], table.chunks_before[stop]
            if begin < end:
                arguments = (words.data_ptr(), table.segments, table.scratch, begin)
                with module.current():
                    module.launch(function, end - begin, THREADS, stream, arguments)

        return update

    def plan(rows: Rows) -> Start:
        return functools.partial(start, Table(rows, variant, device, CHUNK))

    return Kernel("cuda", plan)


def quantizer_defines(dtype: torch.dtype) -> list[str]:
    return [*quantizer.defines(dtype), f"-DSQ_THREADS={THREADS}"]


def load_quantizer(dtype: torch.dtype, device: torch.device) -> quantizer.Quantizer:
    module = _module("cuda/quantize.cu", quantizer_defines(dtype), device)
    function = module.function("shardq8_quantize")

    def run(task: quantizer.Task) -> None:
        if blocks := -(-task.values.numel() // THREADS):
            stream = runtime.current_stream(device)
            with module.current():
                module.launch_with_struct(function, blocks, THREADS, stream, task.words())

    return run


def coder_defines(dtype: torch.dtype) -> list[str]:
    return [*packets.defines(dtype, CHUNK), f"-DSQ_THREADS={THREADS}"]


def load_coder(dtype: torch.dtype, device: torch.device) -> packets.Coder:
    module = _module("cuda/packets.cu", coder_defines(dtype), device)
    function = module.function("shardq8_packets")

    def run(task: packets.Task) -> None:
        stream = runtime.current_stream(device)
        with module.current():
            for chunks, words in task.calls(CHUNK):
                module.launch_with_struct(function, chunks, THREADS, stream, words)

    return run


def _module(source: str, defines: list[str], device: torch.device) -> Module:
    image = nvrtc.build(defines, nvrtc.target_for(runtime.capability(device)), source)
    return Module(image, runtime.ordinal(device))
