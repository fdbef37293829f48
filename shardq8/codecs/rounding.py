"""Rounding noise, and the rounding of 16-bit weights.

Noise is a lattice sequence in the element's index and the step. It depends on nothing else, so no
result depends on ranks or threads, and its errors cancel faster than those of random numbers.
"""

import torch
from torch import Tensor


def _noise(first: int, count: int, stride: int, phase: int, device: torch.device) -> Tensor:
    """(index * stride + phase) mod 2^32, as int64."""
    start = (first * stride + phase) & 0xFFFFFFFF
    return (torch.arange(count, device=device) * stride + start) & 0xFFFFFFFF


def state_noise(first: int, count: int, step: int, device: torch.device) -> Tensor:
    return _noise(first, count, 0xC13FA9A9, step * 0x9E3779B9, device)


def weight_noise(first: int, count: int, step: int, seed: int, device: torch.device) -> Tensor:
    return _noise(first, count, 0x91E10DA5, step * 0x6A09E667 + seed * 0xBB67AE85, device)


def bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def from_bits(pattern: Tensor) -> Tensor:
    return pattern.int().view(torch.float32)


def round_stochastically(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """One of each value's two neighbours in `dtype`, with the odds that make the mean exact."""
    magnitudes = values.abs()
    if dtype == torch.bfloat16:
        rounded = from_bits((bits(magnitudes) + (noise >> 16)) >> 16 << 16)
    else:
        # fp16's subnormals are spaced like its lowest binade, so they are rounded up there.
        lift = (magnitudes < 2.0**-14).float() * 2.0**-14
        rounded = from_bits((bits(magnitudes + lift) + (noise >> 19)) >> 13 << 13) - lift
    return torch.where(values.isnan(), values, rounded.copysign(values)).to(dtype)
