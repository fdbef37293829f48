"""Who orthogonalises which matrix, and how a DTensor's shards reach that rank."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8.optim.placement import dtensor


def work(shape: Sequence[int]) -> int:
    """The multiplications in one iteration of Newton-Schulz."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def choose_owners(shapes: Sequence[Sequence[int]], loads: list[int]) -> list[int]:
    """A rank for each matrix. `loads` holds each rank's work so far, and is added to."""
    by_work = defaultdict(list)
    for index, shape in enumerate(shapes):
        by_work[work(shape)].append(index)
    owners = [0] * len(shapes)
    for cost in sorted(by_work, reverse=True):
        ranks = []
        for _ in by_work[cost]:
            ranks.append(loads.index(min(loads)))
            loads[ranks[-1]] += cost
        # A rank gets neighbouring layers, so that its buckets fill early in a backward pass.
        for index, rank in zip(by_work[cost], sorted(ranks), strict=True):
            owners[index] = rank
    return owners


def capacity(spread: dtensor.Spread) -> int:
    """How many matrices `changed_as_wholes` takes at once."""
    return spread.mesh.size(spread.dims[0]) if len(spread.dims) == 1 else 1


def changed_as_wholes(
    spread: dtensor.Spread,
    params: Sequence[Any],
    shards: Sequence[Tensor],
    changes: Sequence[Callable[[Tensor], Tensor]],
) -> list[Tensor]:
    """A collective. Each change sees a whole matrix, which is sharded like its parameter."""
    if len(spread.dims) == 1 and all(p.placements[spread.dims[0]].is_shard() for p in params):
        return _on_owners(spread, params, shards, changes)
    return [
        dtensor.box(param).take(change(dtensor.whole(dtensor.shaped_like(param, shard))))
        for param, shard, change in zip(params, shards, changes, strict=True)
    ]


def _on_owners(
    spread: dtensor.Spread,
    params: Sequence[Any],
    shards: Sequence[Tensor],
    changes: Sequence[Callable[[Tensor], Tensor]],
) -> list[Tensor]:
    """Rank i gets matrix i in one all-to-all, and gives it back in another."""
    (along,) = spread.dims
    group, size = spread.mesh.get_group(along), spread.mesh.size(along)
    cuts = [param.placements[along].dim for param in params]
    # With the cut dimension first, a matrix is its shards end to end.
    shapes = [(p.shape[cut], p.shape[1 - cut]) for p, cut in zip(params, cuts, strict=True)]
    widths = [-(-rows // size) * columns for rows, columns in shapes]
    own = torch.zeros(size, max(widths), dtype=shards[0].dtype, device=spread.device)
    areas = [
        row[: shard.numel()].view(shard.movedim(cut, 0).shape).movedim(0, cut)
        for row, shard, cut in zip(own, shards, cuts, strict=False)
    ]
    for area, shard in zip(areas, shards, strict=True):
        area.copy_(shard)
    theirs = torch.empty_like(own)
    dist.all_to_all_single(theirs, own, group=group)

    if (rank := spread.mesh.get_local_rank(along)) < len(params):
        pieces = theirs[:, : widths[rank]].contiguous()
        whole = pieces.view(-1)[: math.prod(shapes[rank])].view(shapes[rank]).movedim(0, cuts[rank])
        whole.copy_(changes[rank](whole.contiguous()))
        theirs[:, : widths[rank]] = pieces
    dist.all_to_all_single(own, theirs, group=group)
    return [area.to(shard.device) for area, shard in zip(areas, shards, strict=True)]
