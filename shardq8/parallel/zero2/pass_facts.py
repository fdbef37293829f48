"""What the ranks must agree on at the end of a backward pass. It travels in one all-reduce."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.comm.group import Group


class PassFacts(NamedTuple):
    """What one rank saw in the pass, or the sums of that over all ranks."""

    used: Sequence[float]
    """For each parameter, whether it has a gradient."""
    late: Sequence[float]
    """For each bucket, whether a gradient came after it had left."""
    completed_at: Sequence[float]
    """For each bucket, how many gradients had come when it was complete."""
    irregular: float
    """Whether any gradient came other than exactly once, in one pass of autograd."""
    listeners: float
    """Whether this rank reads the sums, which waits for the device."""


def sum_over_ranks(
    group: Group, shards: Sequence[Tensor], own: PassFacts
) -> tuple[Tensor, PassFacts | None]:
    """Returns the norm of each whole gradient, and to a listener the sums of the facts."""
    zero = shards[0].new_zeros((), dtype=torch.float32)
    filled = list(filter(Tensor.numel, shards))
    found = list(torch_private.each_norm(filled)) if filled else []
    if len(found) < len(shards):
        remaining = iter(found)
        found = [next(remaining) if each.numel() else zero for each in shards]
    squares = torch.stack(found).double() ** 2

    numbers = [*own.used, *own.late, *own.completed_at, own.irregular, own.listeners]
    facts = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    facts = facts.pin_memory() if zero.is_cuda else facts
    sums = torch.cat([squares, facts.to(zero.device, non_blocking=True)])
    group.all_reduce(sums)
    norms = sums[: len(shards)].sqrt().float()
    if not own.listeners:
        return norms, None
    read = iter(sums[len(shards) :].tolist())
    used, late, completed_at = (list(itertools.islice(read, len(each))) for each in own[:3])
    return norms, PassFacts(used, late, completed_at, *read)
