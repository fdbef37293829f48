"""The table that csrc/table.h describes. It is packed once, and filled in at each step."""

import functools
import struct
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from shardq8.kernels.interface import Controls, Hyper, Rows, Segment, Variant

_ROW_WORDS, _GRAD_WORD = 18, 1
_PREPARED_WORDS = 8
_ROW_START = struct.Struct("6q")
_CONTROLS = struct.Struct("6q")


class Table:
    def __init__(self, rows: Rows, variant: Variant, device: torch.device, chunk: int) -> None:
        self.segments, self._device = len(rows), device
        self.chunks_before, self.weights_before = [0], [0]
        """These running totals have an entry for each row, and one for the end."""
        self._hyper = struct.Struct(f"q{2 + len(variant.rule.example)}d")
        self._hyper_at: dict[int, int] = {}
        self._extras: list[int] = []
        self.words, shifts = bytearray(), []
        for segment, grad, group in rows:
            if group not in self._hyper_at:
                self._hyper_at[group] = self._append([0] * (self._hyper.size // 8))
            weight, weight_strides = self._weight_words(segment)
            shift, grad_strides = self._grad_words(segment, grad)
            shifts.append(shift)
            hyper, chunks = self._hyper_at[group], self.chunks_before[-1]
            self.words += _ROW_START.pack(weight, 0, weight_strides, grad_strides, hyper, chunks)
            self.words += segment.fixed_words
            self.chunks_before.append(chunks - -segment.count // chunk)
            self.weights_before.append(self.weights_before[-1] + segment.count)

        self.scratch = self._append([0] * (_CONTROLS.size // 8)) + _CONTROLS.size // 8
        scratch_bytes = 8 * len(rows) * _PREPARED_WORDS
        self.words += struct.pack(f"{len(self._extras)}q{scratch_bytes}x", *self._extras)
        self._shifts = numpy.array(shifts, dtype=numpy.int64)
        words = numpy.frombuffer(self.words, dtype=numpy.int64)
        self._grads = words[_GRAD_WORD : len(rows) * _ROW_WORDS : _ROW_WORDS]

    def fill(self, grads: Sequence[Tensor], hypers: Sequence[Hyper], controls: Controls) -> None:
        self._grads[:] = list(map(Tensor.data_ptr, grads))
        self._grads += self._shifts
        for group, at in self._hyper_at.items():
            lr, rest, maximize = hypers[group]
            lr_address = 0
            if isinstance(lr, Tensor) and lr.device == self._device and lr.dtype == torch.float32:
                lr_address, lr = lr.data_ptr(), 0.0
            sign = -1 if maximize else 1
            self._hyper.pack_into(self.words, 8 * at, lr_address, sign, float(lr), *rest)
        tensors = controls.clip, controls.loss_scale, controls.found_inf, controls.census
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
        flags = controls.skips_nonfinite, controls.measuring
        _CONTROLS.pack_into(self.words, 8 * self.scratch - _CONTROLS.size, *addresses, *flags)

    def _append(self, words: Sequence[int]) -> int:
        """Puts the words after the rows, and returns their offset."""
        self._extras += words
        return self.segments * _ROW_WORDS + len(self._extras) - len(words)

    def _weight_words(self, segment: Segment) -> tuple[int, int]:
        """Returns the weight's address, and the offset of its strides in the table."""
        weight = segment.weight
        if weight.is_contiguous():
            return weight.data_ptr() + segment.start * weight.itemsize, 0
        return weight.data_ptr(), self._append(_stride_words(weight.shape, weight.stride()))

    def _grad_words(self, segment: Segment, grad: Tensor) -> tuple[int, int]:
        """Returns what to add to the gradient's address, and the offset of its strides."""
        start, is_whole = segment.start, grad.numel() != segment.count
        if grad.is_contiguous():
            return start * grad.itemsize * is_whole, 0
        if is_whole or not start:
            return 0, self._append(_stride_words(grad.shape, grad.stride()))
        # Strides take an index in the whole parameter, so this poses as the end of one.
        (stride,) = grad.stride()
        strides = _stride_words((start + segment.count,), (stride,))
        return -start * stride * grad.itemsize, self._append(strides)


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
