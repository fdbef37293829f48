"""Saves the weights of stage 3, of which each rank holds some rows."""

from typing import Any

from torch import Tensor

from shardq8.checkpoint import tree
from shardq8.comm.group import Group
from shardq8.optim.placement import dtensor
from shardq8.optim.state.row_entry import PartOfCodec
from shardq8.optim.state.saved import TensorShard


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
