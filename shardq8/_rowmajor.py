"""Ranges of a tensor's elements in row-major order, whatever its strides."""

from collections.abc import Iterator

import torch
from torch import Tensor


def views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Yields views that hold elements `start` to `stop`, in order: at most two per dimension."""
    if start >= stop:
        return
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    row = tensor.numel() // tensor.shape[0]
    first_whole, last_whole = -(-start // row), stop // row
    if first_whole > last_whole:
        yield from views(tensor[last_whole], start % row, stop % row)
        return
    if start % row:
        yield from views(tensor[first_whole - 1], start % row, row)
    if first_whole < last_whole:
        yield tensor[first_whole:last_whole]
    if stop % row:
        yield from views(tensor[last_whole], 0, stop % row)


def pair_with(flat: Tensor, tensor: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs views of `flat` with the views of `tensor` that it stands for, from `start` on."""
    offset = 0
    for view in views(tensor, start, start + flat.numel()):
        yield flat[offset : offset + view.numel()].view(view.shape), view
        offset += view.numel()


def read(tensor: Tensor, start: int, stop: int) -> Tensor:
    """The range as a flat, dense tensor, which may share the tensor's memory."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    flat = torch.empty(stop - start, dtype=tensor.dtype, device=tensor.device)
    for part, view in pair_with(flat, tensor, start):
        part.copy_(view)
    return flat


def write(tensor: Tensor, start: int, flat: Tensor) -> None:
    for part, view in pair_with(flat, tensor, start):
        view.copy_(part)


def spans(start: int, stop: int, length: int) -> Iterator[tuple[int, int]]:
    """Cuts a range into consecutive ranges of at most `length`."""
    return ((begin, min(begin + length, stop)) for begin in range(start, stop, length))
