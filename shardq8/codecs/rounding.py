"""Rounding noise, and the rounding of 16-bit weights.

Noise is a lattice sequence in the element's index and the step. It depends on nothing else, so no
result depends on ranks or threads, and its errors cancel faster than those of random numbers.
"""

import torch
from torch import Tensor


def _noise(
    first: int, count: int, stride: int, phase: int, device: torch.device, every: int = 1
) -> Tensor:
    """(index * stride + phase) mod 2^32, as int64."""
    start = (first * stride + phase) & 0xFFFFFFFF
    return (torch.arange(0, count, every, device=device) * stride + start) & 0xFFFFFFFF


def state_noise(first: int, count: int, step: int, device: torch.device, every: int = 1) -> Tensor:
    """Returns the dither for `count` elements, or for one in `every` of them."""
    return _noise(first, count, 0xC13FA9A9, step * 0x9E3779B9, device, every)


def weight_noise(first: int, count: int, step: int, seed: int, device: torch.device) -> Tensor:
    """Each 32-bit half of `seed` has a stride of its own, so counting in either spreads evenly."""
    phase = step * 0x6A09E667 + seed * 0xBB67AE85 + (seed >> 32) * 0x9E3779B9
    return _noise(first, count, 0x91E10DA5, phase, device)


def bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def from_bits(pattern: Tensor) -> Tensor:
    return pattern.int().view(torch.float32)


def round_stochastically(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Picks one of each value's two neighbours in `dtype`, with odds that make the mean exact."""
    magnitudes = values.abs()
    if dtype == torch.bfloat16:
        rounded = from_bits((bits(magnitudes) + (noise >> 16)) >> 16 << 16)
    else:
        # fp16's subnormals are spaced like its lowest binade, so they are rounded up there.
        lift = (magnitudes < 2.0**-14).float() * 2.0**-14
        rounded = from_bits((bits(magnitudes + lift) + (noise >> 19)) >> 13 << 13) - lift
    return torch.where(values.isnan(), values, rounded.copysign(values)).to(dtype)


def _correction_unit(weights: Tensor) -> Tensor:
    """Returns 2^-16 of the gap between 16-bit numbers at each weight, with the weight's sign."""
    lowest, places = (27, 23) if weights.dtype == torch.bfloat16 else (113, 26)
    binades = (bits(weights.float()) >> 23 & 255).clamp(lowest, 254)
    return from_bits((binades - places) << 23).copysign(weights)


def corrected(weights: Tensor, corrections: Tensor) -> Tensor:
    """Returns the fp32 master weights. A stale correction is too small to do harm."""
    return weights.float() + corrections * _correction_unit(weights)


def round_with_correction(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the nearest numbers of `dtype`, and the corrections that restore the values."""
    weights = round_stochastically(values, dtype, torch.full((), 1 << 31, device=values.device))
    units = (values - weights.float()) / _correction_unit(weights)
    return weights, units.where(units.abs() <= 32768, 0).round().clamp(max=32767).short()
