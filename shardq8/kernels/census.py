"""A census holds what a step must know before it starts: whether gradients are finite, and norms.

A census is int64, so its sum over threads and ranks does not depend on their order. Word 0 is not
zero if a gradient is not finite. Then each parameter has two sums of squares, of its weights and of
its update's direction. Such a sum has 24 words, and word p adds up digit p of every square, in base
2^24. Only the three highest digits are read, so a block leaves out those below its own three.
"""

import math

import torch
from torch import Tensor

from shardq8.codecs.rounding import bits

_DIGITS = 24


def empty(parameters: int, device: torch.device) -> Tensor:
    return torch.zeros(1 + parameters * 2 * _DIGITS, dtype=torch.int64, device=device)


def sums_of(census: Tensor, parameter: int) -> Tensor:
    """Returns two rows of digits, which sum the squares of the weights and of the direction."""
    return census[1:].view(-1, 2, _DIGITS)[parameter]


def add_squares(digits: Tensor, values: Tensor) -> None:
    """Adds the squares of the finite values only, so that a NaN harms no other weight."""
    values = values.abs()
    values = values.where((values >= 2.0**-126) & values.isfinite(), 0.0)
    lowest = (int(bits(values).max()) >> 23) // 12
    scaled = values * 2.0 ** (127 - 12 * lowest)
    rest = scaled * scaled
    for place in (2, 1, 0):
        digits[lowest + place] += rest.long().sum()
        rest = rest.frac() * 2.0**24


def norms(census: Tensor, parameter: int) -> list[float]:
    found = []
    for digits in sums_of(census, parameter).tolist():
        top = max((place for place in range(3, _DIGITS) if digits[place]), default=2)
        total = digits[top] + (digits[top - 1] + digits[top - 2] * 2.0**-24) * 2.0**-24
        found.append(math.ldexp(math.sqrt(total), 12 * (top - 2) - 127))
    return found
