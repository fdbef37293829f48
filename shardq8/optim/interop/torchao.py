"""torchao's 4-bit and FP8 state, as a byte per weight and a code book. This imports no torchao."""

from typing import Any

import torch
from torch import Tensor

from shardq8.errors import CheckpointError


def _nibbles(codes: Tensor, parts: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if codes.dtype != torch.uint8 or getattr(parts.get("qmap"), "shape", None) != (16,):
        raise CheckpointError("4-bit state needs uint8 codes and a code book of 16 values")
    return torch.stack([codes >> 4, codes & 15], dim=-1), parts["qmap"]


def _floats(codes: Tensor, parts: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if codes.itemsize != 1 or not codes.is_floating_point():
        raise CheckpointError(f"FP8 state needs 8-bit floats, not {codes.dtype}")
    book = torch.arange(256, dtype=torch.uint8, device=codes.device).view(codes.dtype)
    return codes.view(torch.uint8), book


UNPACKERS = {"OptimState4bit": _nibbles, "OptimStateFp8": _floats}


def unpacked(state: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """Returns codes in the state's shape, their scales, their book, and the size of a block."""
    parts, count = vars(state), state.shape.numel()
    packed, scales = parts.get("codes"), parts.get("scale")
    if not (isinstance(packed, Tensor) and isinstance(scales, Tensor)):
        raise CheckpointError("torchao's state needs codes and block-wise scales")
    codes, book = UNPACKERS[type(state).__name__](packed, parts)
    if codes.numel() != count or not scales.numel() or count % scales.numel():
        raise CheckpointError(
            f"{codes.numel()} codes and {scales.numel()} scales do not fit {count} weights"
        )
    return (
        codes.reshape(state.shape),
        scales.float().flatten(),
        book.float(),
        count // scales.numel(),
    )
