"""Loads and launches the CUDA kernels."""

import torch

from shardq8.backends import table
from shardq8.backends.cuda import nvrtc, runtime
from shardq8.backends.cuda.driver import Module
from shardq8.backends.work import Kernel, Variant, Work

THREADS = 128
CHUNK = 8192
"""Weights per thread block: enough to pay for its search of the table."""


def defines(variant: Variant) -> list[str]:
    return [*variant.defines(), f"-DSQ_CHUNK={CHUNK}", f"-DSQ_THREADS={THREADS}"]


def describe(device: torch.device) -> str:
    target = nvrtc.target_for(runtime.capability(device))
    return f"{runtime.name(device)}, {target}, built by NVRTC {nvrtc.version()}"


def load(variant: Variant, device: torch.device) -> Kernel:
    image = nvrtc.build(defines(variant), nvrtc.target_for(runtime.capability(device)))
    module = Module(image, runtime.ordinal(device))
    prepare, step = module.function("shardq8_prepare"), module.function("shardq8_step")

    def kernel(work: Work) -> None:
        if not work:
            return
        packed = table.pack(work, variant, device, CHUNK)
        # Freeing it on return is safe: torch reuses memory only in this stream's order.
        words = runtime.upload(packed.words, device)
        arguments = (words.data_ptr(), packed.segments, packed.scratch)
        stream = runtime.current_stream(device)
        with module.current():
            module.launch(prepare, -(-packed.segments // THREADS), THREADS, stream, arguments)
            if packed.chunks:
                module.launch(step, packed.chunks, THREADS, stream, arguments)

    return kernel
