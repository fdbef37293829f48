"""What the ranks must agree on at the end of a backward pass. It travels in one all-reduce."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.comm.group import Group


class Facts(NamedTuple):
    """One rank's, or their sums over all."""

    used: Sequence[float]
    """For each parameter, whether it has a gradient."""
    late: Sequence[float]
    """For each bucket, whether a gradient came after it had left."""
    completed_at: Sequence[float]
    """For each bucket, after how many gradients."""
    irregular: float
    """Whether any gradient came other than exactly once, in one pass of autograd."""
    listeners: float
    """Whether this rank reads the sums, which waits for the device."""


def tally(group: Group, shares: Sequence[Tensor], own: Facts) -> tuple[Tensor, Facts | None]:
    """The norm of each whole gradient, and for a listener the sums of the facts."""
    zero = shares[0].new_zeros((), dtype=torch.float32)
    filled = [values for values in shares if values.numel()]
    found = iter(torch_private.each_norm(filled) if filled else ())
    squares = torch.stack([next(found) if each.numel() else zero for each in shares]).double() ** 2

    numbers = [*own.used, *own.late, *own.completed_at, own.irregular, own.listeners]
    facts = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    facts = facts.pin_memory() if zero.is_cuda else facts
    sums = torch.cat([squares, facts.to(zero.device, non_blocking=True)])
    group.all_reduce(sums)
    norms = sums[: len(shares)].sqrt().float()
    if not own.listeners:
        return norms, None
    read = iter(sums[len(shares) :].tolist())
    used, late, completed_at = (list(itertools.islice(read, len(each))) for each in own[:3])
    return norms, Facts(used, late, completed_at, *read)
