"""The passes behind `quantize` and `dequantize`, and their specification in torch."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.kernels.interface import BackendError, Convert, Converter

# Bounds the reference's temporaries.
_CHUNK = 1 << 18


class Pass(enum.IntEnum):
    FIND_SCALES = 0
    """Raises `scales` to each block's largest magnitude."""
    ENCODE = 1
    DECODE = 2


class Call(NamedTuple):
    """The tensors must be flat, dense and on one device."""

    which: Pass
    values: Tensor
    codes: Tensor
    scales: Tensor
    table: Tensor
    """Decoding takes the code book, and encoding takes the edges between its values."""
    block_shift: int

    def launches(self, chunk: int) -> Iterator[tuple[int, list[int]]]:
        """Yields the number of chunks and the struct of csrc/quantize.h, if there are values."""
        addresses = map(Tensor.data_ptr, (self.values, self.codes, self.scales, self.table))
        if count := self.values.numel():
            yield -(-count // chunk), [self.which, *addresses, count, self.block_shift]


def edges(book: Tensor) -> Tensor:
    return (book[:-1] + book[1:]) / 2


def normalised(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() / scales.clamp(min=2.0**-126)


def _reference(call: Call) -> None:
    for start, stop in _rowmajor.spans(0, call.values.numel(), _CHUNK):
        values, codes = call.values[start:stop], call.codes[start:stop]
        blocks = torch.arange(start, stop, device=values.device) >> call.block_shift
        if call.which is Pass.FIND_SCALES:
            call.scales.scatter_reduce_(0, blocks, values.float().abs(), "amax")
        elif call.which is Pass.ENCODE:
            codes.copy_(torch.bucketize(normalised(values, call.scales[blocks]), call.table))
        else:
            values.copy_(call.table[codes.int()] * call.scales[blocks])


class Quantizer(Converter):
    name, reference = "quantize", staticmethod(_reference)

    def check(self, convert: Convert, device: torch.device) -> None:
        """Every operation is exactly rounded, so a kernel must give the reference's bits."""
        if not torch.equal(self._round_trip(convert, device), self._round_trip(_reference, "cpu")):
            raise BackendError("the quantization kernel failed its self-check")

    def _round_trip(self, convert: Convert, device: torch.device | str) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        sample = torch.randn(1000, generator=generator, dtype=torch.float32, device="cpu")
        book = sample[:256].tanh().sort().values
        values, scales = sample.to(device, self.dtype), sample.new_zeros(8, device=device)
        codes = torch.zeros_like(values, dtype=torch.uint8)
        for which, table in zip(Pass, (book, edges(book), book), strict=True):
            convert(Call(which, values, codes, scales, table.to(device), 7))
        return values.cpu()
