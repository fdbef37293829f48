"""The passes behind `quantize` and `dequantize`, and their specification in torch."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.kernels.interface import NATIVE_DTYPES, BackendError

# Bounds the reference's temporaries.
_CHUNK = 1 << 18


class Pass(enum.IntEnum):
    FIND_SCALES = 0
    """Raises `scales` to each block's largest magnitude."""
    ENCODE = 1
    DECODE = 2


class Task(NamedTuple):
    """Flat, dense tensors on one device, as csrc/quantize.h takes them."""

    which: Pass
    values: Tensor
    codes: Tensor
    scales: Tensor
    table: Tensor
    """The code book to decode, and the edges between its values to encode."""
    block_shift: int

    def words(self) -> tuple[int, ...]:
        addresses = map(Tensor.data_ptr, (self.values, self.codes, self.scales, self.table))
        return self.which, *addresses, self.values.numel(), self.block_shift


Quantizer = Callable[[Task], None]


def defines(dtype: torch.dtype) -> list[str]:
    return [f"-DSQ_VALUE={NATIVE_DTYPES[dtype]}", "-DSQ_STOCHASTIC=0"]


def edges(book: Tensor) -> Tensor:
    return (book[:-1] + book[1:]) / 2


def normalised(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() / scales.clamp(min=2.0**-126)


def reference(task: Task) -> None:
    for start, stop in _rowmajor.spans(0, task.values.numel(), _CHUNK):
        values, codes = task.values[start:stop], task.codes[start:stop]
        blocks = torch.arange(start, stop, device=values.device) >> task.block_shift
        if task.which is Pass.FIND_SCALES:
            task.scales.scatter_reduce_(0, blocks, values.float().abs(), "amax")
        elif task.which is Pass.ENCODE:
            codes.copy_(torch.bucketize(normalised(values, task.scales[blocks]), task.table))
        else:
            values.copy_(task.table[codes.int()] * task.scales[blocks])


def check(quantizer: Quantizer, dtype: torch.dtype, device: torch.device) -> None:
    """Every operation is exactly rounded, so a kernel must give the reference's bits."""
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(1000, generator=generator, dtype=torch.float32, device="cpu")
    book = sample[:256].tanh().sort().values

    def round_trip(run: Quantizer, where: torch.device) -> Tensor:
        values, scales = sample.to(where, dtype, copy=True), sample.new_zeros(8, device=where)
        codes = torch.zeros_like(values, dtype=torch.uint8)
        for which, table in zip(Pass, (book, edges(book), book), strict=True):
            run(Task(which, values, codes, scales, table.to(where), 7))
        return values.cpu()

    if not torch.equal(round_trip(quantizer, device), round_trip(reference, sample.device)):
        raise BackendError("the quantization kernel failed its self-check")
