"""Block-wise 8-bit quantization of any tensor (Dettmers et al., arXiv 2110.02861)."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import kernels
from shardq8._compat import torch_private
from shardq8._plain import plain
from shardq8.codecs import dynamic
from shardq8.kernels import quantizer
from shardq8.kernels.interface import NATIVE_DTYPES, is_plain
from shardq8.kernels.quantizer import Call, Pass

_CODE_BOOKS = ("dynamic", "linear", "quantile")
_BLOCK_SHIFTS = {1 << shift: shift for shift in range(6, 13)} | {None: 62}
_QUANTILE_SAMPLE = 1 << 18


class Quantized(NamedTuple):
    """Row-major element i stands for `code_book[codes[i]] * scales[i // block_size]`."""

    codes: Tensor
    scales: Tensor
    code_book: Tensor
    block_size: int | None
    dtype: torch.dtype


@torch.no_grad()
def quantize(
    tensor: Tensor,
    code_book: str = "dynamic",
    *,
    signed: bool = True,
    block_size: int | None = 256,
    backend: str = "auto",
) -> Quantized:
    """Divides each block by its largest magnitude, and rounds to the nearest of 256 values.

    Args:
        tensor: Finite float32, bfloat16 or float16 values, of any shape and strides.
        code_book: "dynamic", "linear", or "quantile", which is fitted to the tensor.
        signed: Without it the tensor must not be negative, and gets twice the resolution.
        block_size: A power of two from 64 to 4096, or None for one block.
        backend: "auto", "cpu", "cuda" or "reference".
    """
    _check_tensor(tensor, "The tensor to quantize", tuple(NATIVE_DTYPES))
    if code_book not in _CODE_BOOKS:
        raise ValueError(f"Unknown code book {code_book!r}. Choose one of {_CODE_BOOKS}.")
    block_size = plain(block_size)
    shift, values = _block_shift(block_size), _flat(tensor)
    run = kernels.kernel_for(backend, quantizer.Quantizer(tensor.dtype), tensor.device)
    if not signed and values.numel() and values.min() < 0:
        raise ValueError("The tensor has negative values, which signed=False cannot hold.")

    codes = values.new_empty(len(values), dtype=torch.uint8)
    scales = values.new_zeros(-(-len(values) >> shift), dtype=torch.float32)
    run(Call(Pass.FIND_SCALES, values, codes, scales, scales, shift))
    if not scales.isfinite().all():
        raise ValueError("The tensor has NaN or infinite values, which would ruin their blocks.")

    if code_book == "dynamic":
        book = dynamic.code_book(bool(signed)).to(values.device, copy=True)
    elif code_book == "quantile" and len(values):
        book = _quantile_book(values, scales, shift)
    else:
        steps = torch.arange(256, dtype=torch.float32, device=values.device)
        book = (steps - 128) / 127 if signed else steps / 255
    run(Call(Pass.ENCODE, values, codes, scales, quantizer.edges(book), shift))
    return Quantized(codes.view(tensor.shape), scales, book, block_size, tensor.dtype)


@torch.no_grad()
def dequantize(quantized: Quantized, *, backend: str = "auto") -> Tensor:
    """A dense tensor of the original's shape and dtype. Takes a plain tuple of the fields too."""
    if not isinstance(quantized, tuple) or len(quantized) != len(Quantized._fields):
        raise TypeError(f"dequantize takes what quantize returns, not {type(quantized).__name__}.")
    codes, scales, book, block_size, dtype = quantized
    # The kernels trust these sizes.
    _check_tensor(codes, "codes", (torch.uint8,))
    shift = _block_shift(block_size)
    for name, part, size in [
        ("scales", scales, -(-codes.numel() >> shift)),
        ("code_book", book, 256),
    ]:
        _check_tensor(part, name, (torch.float32,))
        if part.shape != (size,) or part.device != codes.device:
            raise ValueError(
                f"{name} must hold {size} values on {codes.device}, "
                f"not {list(part.shape)} on {part.device}."
            )
    if dtype not in NATIVE_DTYPES:
        raise TypeError(f"dtype must be one of {tuple(NATIVE_DTYPES)}, not {dtype}.")

    values = codes.new_empty(codes.numel(), dtype=dtype)
    flat_codes, scales, book = map(_flat, (codes, scales, book))
    run = kernels.kernel_for(backend, quantizer.Quantizer(dtype), codes.device)
    run(Call(Pass.DECODE, values, flat_codes, scales, book, shift))
    return values.view(codes.shape)


def _flat(tensor: Tensor) -> Tensor:
    return torch_private.with_memory(tensor).contiguous().view(-1)


def _check_tensor(tensor: object, what: str, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor) or not is_plain(tensor):
        raise TypeError(f"{what} must be a dense tensor with memory of its own.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{what} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}.")


def _block_shift(block_size: int | None) -> int:
    if not isinstance(block_size, int | None) or block_size not in _BLOCK_SHIFTS:
        raise ValueError(
            f"block_size must be a power of two from 64 to 4096, or None, not {block_size!r}."
        )
    return _BLOCK_SHIFTS[block_size]


def _quantile_book(values: Tensor, scales: Tensor, shift: int) -> Tensor:
    """The medians of 256 equally full bins, so that every code is used about equally often."""
    if len(values) <= _QUANTILE_SAMPLE:
        picks = torch.arange(len(values), device=values.device)
    else:  # at random, since a stride could keep hitting one column
        generator = torch.Generator().manual_seed(0)
        picks = torch.randint(len(values), (_QUANTILE_SAMPLE,), generator=generator, device="cpu")
        picks = picks.to(values.device)
    sample = quantizer.normalised(values[picks], scales[picks >> shift]).sort().values
    return sample[(2 * torch.arange(256, device=values.device) + 1) * len(sample) // 512]
