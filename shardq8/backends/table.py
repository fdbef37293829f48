"""Packs a step's work into the table that csrc/table.h describes."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8.backends.work import Hyper, Variant, Work

_ROW_WORDS = 16
_PREPARED_WORDS = 8


class Table(NamedTuple):
    words: bytearray
    segments: int
    scratch: int
    chunks: int
    weights: int


def pack(work: Work, variant: Variant, device: torch.device, chunk: int) -> Table:
    """This loop runs once per tensor and step, so it is written for speed."""
    rows: list[int] = []
    extras: list[int] = []
    extras_start = len(work) * _ROW_WORDS
    weight_size, grad_size = variant.weight.itemsize, variant.grad.itemsize
    chunks = weights = hyper_at = 0
    last_hyper = None

    def append(words: list[int]) -> int:
        extras.extend(words)
        return extras_start + len(extras) - len(words)

    for segment, grad, hyper in work:
        if hyper is not last_hyper:
            last_hyper, hyper_at = hyper, append(_hyper_words(hyper, device))
        weight, start = segment.weight, segment.start
        weight_address, grad_address = weight.data_ptr(), grad.data_ptr()
        weight_strides = grad_strides = 0
        if weight.is_contiguous():
            weight_address += start * weight_size
        else:
            weight_strides = append(_stride_words(weight))
        if not grad.is_contiguous():
            grad_strides = append(_stride_words(grad))
        elif start and grad.numel() != segment.count:
            grad_address += start * grad_size
        rows += (weight_address, grad_address, weight_strides, grad_strides, hyper_at, chunks)
        rows += segment.fixed_words
        chunks -= -segment.count // chunk
        weights += segment.count

    scratch = extras_start + len(extras)
    words = bytearray(8 * (scratch + len(work) * _PREPARED_WORDS))
    struct.pack_into(f"{scratch}q", words, 0, *rows, *extras)
    return Table(words, len(work), scratch, chunks, weights)


def _hyper_words(hyper: Hyper, device: torch.device) -> list[int]:
    lr, lr_address = hyper.lr, 0
    if isinstance(lr, Tensor) and lr.device == device and lr.dtype == torch.float32:
        lr, lr_address = 0.0, lr.data_ptr()
    doubles = struct.pack(f"{1 + len(hyper.rest)}d", float(lr), *hyper.rest)
    return [lr_address, *memoryview(doubles).cast("q")]


def _stride_words(tensor: Tensor) -> list[int]:
    # Without dimensions of size 1 there are fewer than 64, which the CPU kernel relies on.
    dims = [dim for dim in zip(tensor.shape, tensor.stride(), strict=True) if dim[0] != 1]
    return [len(dims), *(number for dim in reversed(dims) for number in dim)]
