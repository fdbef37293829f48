"""Puts mean gradients into this rank's shards as they arrive, in a few launches for a bucket."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.parallel.wires.base import copy_each
from shardq8.parallel.zero2.sharded_grad import GradShard

Means = list[tuple[GradShard, int, Tensor]]
"""Each mean with its shard, and with the index in the parameter of its first element."""


def store(means: Means) -> None:
    copies = []
    for shard, start, mean in means:
        if mean.numel() == shard.count:
            shard.values = mean if mean.dtype is shard.dtype else mean.to(shard.dtype)
            continue
        if shard.values.numel() != shard.count:
            shard.values = shard.values.new_empty(shard.count)
        copies.append((_range_of(shard, start, mean), mean))
    if copies:
        copy_each(copies)


def add(means: Means) -> None:
    targets, terms = [_range_of(*each) for each in means], [mean for *_, mean in means]
    # On a GPU, lists of different dtypes would take a launch for each tensor.
    if targets[0].dtype == torch.float32 != terms[0].dtype:
        terms = _in_fp32(terms)
    torch_private.foreach_add_(targets, terms)


def widen(shards: Sequence[GradShard]) -> None:
    """Moves the shards to fp32, where a long sum loses nothing to rounding."""
    if narrow := [shard for shard in shards if shard.values.itemsize == 2]:
        for shard, values in zip(narrow, _in_fp32([s.values for s in narrow]), strict=True):
            shard.values = values


def _in_fp32(tensors: Sequence[Tensor]) -> list[Tensor]:
    counts = list(map(Tensor.numel, tensors))
    wide = tensors[0].new_empty(sum(counts), dtype=torch.float32).split_with_sizes(counts)
    torch_private.foreach_copy_(wide, tensors)
    return list(wide)


def _range_of(shard: GradShard, start: int, mean: Tensor) -> Tensor:
    count = mean.numel()
    return (
        shard.values if count == shard.count else shard.values.narrow(0, start - shard.start, count)
    )
