"""Sums over the processes that own a parameter between them, however it is divided."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.kernels import census
from shardq8.optim.placement.base import ALONE, Owners
from shardq8.optim.placement.dtensor import Spread
from shardq8.optim.shard import Shard


def grad_norm(shards: Sequence[Shard], order: float) -> Tensor:
    """A plain tensor. Unlike torch's norm, it takes parameters that have different owners."""
    grads = [(shard, grad) for shard in shards if (grad := shard.param.grad) is not None]
    asked = [shard for shard, _ in grads] or shards[:1]
    if all(shard.placement.grad_owners is ALONE for shard in asked):
        return torch.nn.utils.get_total_norm([grad for _, grad in grads], order)
    if not order > 0:
        raise ValueError(f"norm_type must be positive for sharded gradients, not {order}.")
    held: dict[Owners, list[Tensor]] = defaultdict(list)
    known: list[Tensor] = []
    for shard, grad in grads:
        local = shard.placement.grad_for_norm(shard.param, grad, order)
        if order == 2 and shard.placement.knows_norm(grad):
            known.append(grad)
        else:
            held[shard.placement.grad_owners].append(local)
    if known:
        held[ALONE].append(torch.stack(list(torch_private.each_norm(known))))
    if not held:
        held[asked[0].placement.grad_owners].append(torch.zeros(1, device=asked[0].param.device))
    for owners in held:
        if not isinstance(owners, Spread):  # whose collective is part of every step that clips
            owners.meet("optimizer.grad_norm or clip_grad_norm_")
    parts = [_norm(local, owners, order) for owners, local in held.items()]
    together = torch.stack([part.to(parts[0].device) for part in parts])
    return torch.linalg.vector_norm(together, order).float()


def _norm(local: Sequence[Tensor], owners: Owners, order: float) -> Tensor:
    filled = [values for values in local if values.numel()] or [local[0].new_zeros(1)]
    norms = torch.stack(list(torch_private.each_norm(filled, order))).double()
    if order != math.inf:
        return owners.reduce(norms.pow(order).sum()) ** (1 / order)
    # A maximum over ranks may drop a NaN, so it travels as a flag.
    largest, has_nan = owners.reduce(
        torch.stack([norms.max(), norms.isnan().any().double()]), "MAX"
    )
    return largest.masked_fill(has_nan > 0, math.nan)


def sum_census_(counts: Tensor, by_owners: Mapping[Owners, Sequence[Shard]]) -> None:
    """Each parameter's words are summed over its own owners, and word 0 over all."""
    for owners, shards in by_owners.items():
        if len(by_owners) == 1 or len(counts) == 1:
            counts.copy_(owners.reduce(counts))
            continue
        # Views, since indexing by a list would upload it, and wait for the device.
        parts = [counts[:1], *(census.sums_of(counts, shard.position).view(-1) for shard in shards)]
        total = owners.reduce(torch.cat(parts))
        torch_private.foreach_copy_(parts, total.split([len(part) for part in parts]))
