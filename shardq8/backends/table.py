"""Packs a step's work into the table that csrc/table.h describes."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8.backends.work import Controls, Hyper, Variant, Work

_ROW_WORDS = 18
_PREPARED_WORDS = 8
_pack_row_start = struct.Struct("6q").pack


class Table(NamedTuple):
    words: bytearray
    segments: int
    scratch: int
    chunks: int
    weights: int


def pack(
    work: Work, controls: Controls, variant: Variant, device: torch.device, chunk: int
) -> Table:
    """This loop runs once per tensor and step, so it is written for speed."""
    rows = bytearray()
    extras: list[int] = []
    extras_start = len(work) * _ROW_WORDS
    weight_size, grad_size = variant.weight.itemsize, variant.grad.itemsize
    chunks = weights = hyper_at = 0
    last_hyper = None

    def append(words: Sequence[int]) -> int:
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
            weight_strides = append(_stride_words(weight.shape, weight.stride()))
        if grad.is_contiguous():
            if start and grad.numel() != segment.count:
                grad_address += start * grad_size
        elif start and grad.numel() == segment.count:
            # Strides take an index in the whole parameter, so this poses as the end of one.
            (stride,) = grad.stride()
            grad_address -= start * stride * grad_size
            grad_strides = append(_stride_words((start + segment.count,), (stride,)))
        else:
            grad_strides = append(_stride_words(grad.shape, grad.stride()))
        rows += _pack_row_start(
            weight_address, grad_address, weight_strides, grad_strides, hyper_at, chunks
        )
        rows += segment.fixed_words
        chunks -= -segment.count // chunk
        weights += segment.count

    tensors = controls.clip, controls.loss_scale, controls.found_inf, controls.census
    extras += (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    extras += (controls.skips_nonfinite, controls.measuring)
    scratch = extras_start + len(extras)
    rows += struct.pack(f"{len(extras)}q{8 * len(work) * _PREPARED_WORDS}x", *extras)
    return Table(rows, len(work), scratch, chunks, weights)


def _hyper_words(hyper: Hyper, device: torch.device) -> list[int]:
    lr, lr_address = hyper.lr, 0
    if isinstance(lr, Tensor) and lr.device == device and lr.dtype == torch.float32:
        lr_address, lr = lr.data_ptr(), 0.0
    grad_sign = -1 if hyper.maximize else 1
    doubles = struct.pack(f"{2 + len(hyper.rest)}d", grad_sign, float(lr), *hyper.rest)
    return [lr_address, *memoryview(doubles).cast("q")]


@functools.lru_cache(maxsize=4096)
def _stride_words(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    # Without dimensions of size 1 there are fewer than 64, which the CPU kernel relies on.
    dims = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    words = [len(dims)]
    for size, stride in reversed(dims):
        words += (size, stride, *_divider(size))
    return tuple(words)


def _divider(size: int) -> tuple[int, int]:
    """For 0 <= n < 2^63, n // size is ((n * multiplier >> 64) + n) >> shift.

    The multiplier is unsigned, and is returned as the signed word with the same bits.
    """
    shift = (size - 1).bit_length()
    multiplier = (((1 << shift) - size) << 64) // size + 1
    return multiplier - (multiplier >> 63 << 64), shift
