"""Saves and loads the weights of stage 3, of which each rank holds some rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq8.checkpoint import tree
from shardq8.checkpoint.format.lines import StoredTensor
from shardq8.comm.group import Group
from shardq8.optim.placement import dtensor
from shardq8.optim.state.row_entry import PartOfCodec
from shardq8.optim.state.saved import TensorShard, read


def as_shards(content: Any, group: Group) -> Any:
    """A collective. Puts what the layouts can write in place of what stage 3 holds."""
    shares: dict[object, TensorShard] = {}

    def share_of(_: tree.Path, weight: Tensor) -> TensorShard:
        rows = dtensor.local(weight).detach()
        start = dtensor.box(weight).origin(weight.shape) if rows.numel() else 0
        share = TensorShard(rows.reshape(-1), start, weight.numel(), tuple(weight.shape))
        # Tied weights get one object. Only rank 0's choice counts, and it has a part of each.
        identity = (rows.data_ptr(), weight.shape) if rows.numel() else id(weight)
        return shares.setdefault(identity, share.divided(*dtensor.replica_of(weight)))

    content = tree.replace(content, dtensor.is_stage_3, share_of)
    own = {path: each.more for path, each in tree.find(content, is_part_of_codec).items()}
    everyones = group.collect(own)
    return tree.replace(
        content,
        is_part_of_codec,
        lambda path, part: part.joined([each[path] for each in everyones if path in each]),
    )


def is_part_of_codec(node: object) -> bool:
    return isinstance(node, PartOfCodec)


class Rows(NamedTuple):
    """This rank's part of a saved weight."""

    values: Tensor
    shape: torch.Size
    """Of the whole."""


def own_parts(live: Mapping[str, Any], weights: Mapping[str, Any]) -> Any:
    """Reads no more of a sharded weight than this rank holds."""

    def own_part(path: tree.Path, saved: Tensor | StoredTensor) -> Any:
        shape = saved.shape if isinstance(saved, Tensor) else torch.Size(saved.stored.shape)
        target = live.get(path[0]) if len(path) == 1 else None
        if target is None or not dtensor.is_stage_3(target) or target.shape != shape:
            return saved if isinstance(saved, Tensor) else saved.whole()
        count = dtensor.local(target).numel()
        start = dtensor.box(target).origin(shape) if count else 0
        return Rows(read(saved, slice(start, start + count)), shape)

    return tree.replace(weights, lambda node: isinstance(node, Tensor | StoredTensor), own_part)


@torch.no_grad()
def put_in(live: Mapping[str, Any], weights: Mapping[str, Any]) -> Any:
    """Copies the rows. Returns weights from which `load_state_dict` will do the rest."""

    def copy(path: tree.Path, rows: Rows) -> Tensor:
        shard = dtensor.local(live[path[0]])
        shard.copy_(rows.values.view(shard.shape))
        return live[path[0]]

    return tree.replace(weights, lambda node: isinstance(node, Rows), copy)
