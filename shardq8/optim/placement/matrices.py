"""Who orthogonalises which matrix, and how a DTensor's shards reach that rank."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardq8.optim.placement import dtensor


def cost(shape: Sequence[int]) -> int:
    """Counts the multiplications in one iteration of Newton-Schulz."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def choose_owners(shapes: Sequence[Sequence[int]], loads: list[int]) -> list[int]:
    """Chooses a rank for each matrix, and adds its cost to that rank's entry in `loads`."""
    by_cost = defaultdict(list)
    for index, shape in enumerate(shapes):
        by_cost[cost(shape)].append(index)
    owners = [0] * len(shapes)
    for amount in sorted(by_cost, reverse=True):
        ranks = []
        for _ in by_cost[amount]:
            ranks.append(loads.index(min(loads)))
            loads[ranks[-1]] += amount
        # A rank gets neighbouring layers, so that its buckets fill early in a backward pass.
        for index, rank in zip(by_cost[amount], sorted(ranks), strict=True):
            owners[index] = rank
    return owners


def capacity(spread: dtensor.Spread) -> int:
    """Returns how many matrices `changed_as_wholes` takes at once."""
    return spread.mesh.size(spread.dims[0]) if len(spread.dims) == 1 else 1


def changed_as_wholes(
    spread: dtensor.Spread,
    params: Sequence[Any],
    shards: Sequence[Tensor],
    changes: Sequence[Callable[[Tensor], Tensor]],
) -> list[Tensor]:
    """Applies each change to a whole matrix, given and returned in shards. It is a collective."""
    if len(spread.dims) == 1 and all(p.placements[spread.dims[0]].is_shard() for p in params):
        return _on_owners(spread, params, shards, changes)
    return [
        dtensor.box(param)
        .take(change(dtensor.whole(dtensor.shaped_like(param, shard))))
        .to(shard.device)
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
        received = theirs[:, : widths[rank]].contiguous()
        whole = (
            received.view(-1)[: math.prod(shapes[rank])].view(shapes[rank]).movedim(0, cuts[rank])
        )
        whole.copy_(changes[rank](whole.contiguous()))
        theirs[:, : widths[rank]] = received
    dist.all_to_all_single(own, theirs, group=group)
    return [area.to(shard.device) for area, shard in zip(areas, shards, strict=True)]
