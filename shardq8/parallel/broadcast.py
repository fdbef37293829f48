"""Copies rank 0's weights or buffers to the other ranks."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from shardq8.comm.group import Group
from shardq8.optim.placement.lanes import fill_buckets
from shardq8.parallel.wires.base import copy_each

BROADCAST_BYTES = 1 << 24


@torch.no_grad()
def broadcast_tensors(tensors: Iterable[Tensor], group: Group, bucket_bytes: int) -> None:
    """Gives every rank the values of rank 0, in few collectives and bounded buffers."""
    kinds = defaultdict(list)
    for tensor in tensors if group.size > 1 else ():
        kinds[tensor.dtype, tensor.device].append(tensor.data)
    for (dtype, _), alike in kinds.items():
        sizes = [tensor.numel() for tensor in alike]
        for members in fill_buckets(sizes, bucket_bytes // dtype.itemsize):
            if len(members) == 1 and alike[members.start].is_contiguous():
                group.broadcast(alike[members.start])
                continue
            flat = torch.cat([alike[index].reshape(-1) for index in members])
            group.broadcast(flat)
            parts = flat.split([sizes[index] for index in members])
            copy_each((alike[i], p.view_as(alike[i])) for i, p in zip(members, parts, strict=True))
