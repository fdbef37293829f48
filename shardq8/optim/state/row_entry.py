"""The saved state of a stage 3 parameter, of which each rank holds some rows and saves a share.

Where the shards end on block edges, the entry is that of any other stage. Otherwise it is the one
that dtensor_entry.py describes, with flat tensors.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardq8.codecs import Codec, Field
from shardq8.optim.placement import dtensor
from shardq8.optim.placement.grid import Grid
from shardq8.optim.state.resharding import carrier
from shardq8.optim.state.saved import TensorShard


@dataclass(frozen=True)
class PartOfCodec:
    """Stands in for an entry's `codec`, of which this rank knows only its own extra scales."""

    name: str
    cuts: list[list[int]]
    more: dict[str, list[Any]]

    def joined(self, everyones: Sequence[Mapping[str, list[Any]]]) -> str:
        more = {name: [x for each in everyones for x in each[name]] for name in self.more}
        return f"{self.name} {json.dumps({'cuts': self.cuts, 'more': more})}"


def write(
    param: Tensor, state: Mapping[str, Tensor], codec: Codec, fields: Sequence[Field]
) -> dict[str, Any]:
    """It takes no collective, since Lightning may ask on one rank alone."""
    box, (replica, _), count = dtensor.box(param), dtensor.replica_of(param), param.numel()
    edges = [dtensor.row_cuts(param), *[[]] * (param.dim() - 1)]
    grid = Grid(edges, param.shape, codec.block)
    is_ragged = len(grid.cuts[0]) > 2 and any(field.covers > 1 for field in fields)
    entry: dict[str, Any] = {"codec": codec.name, "step": state["step"]}
    more = {}
    for field in fields:
        values, total = state[field.name], field.length(count)
        start = box.origin(param.shape) if field.covers == 1 else grid.first_block(box)
        assert start is not None, "a shard is a cell of the grid"
        kept = min(max(total - start, 0), len(values))
        if field.covers > 1:
            more[field.name] = [] if replica or kept == len(values) else values[kept:].tolist()
        values = values[:kept].view(carrier(field) if is_ragged else field.dtype)
        entry[field.name] = TensorShard(values, start if kept else 0, total)
    if is_ragged:
        entry["codec"] = PartOfCodec(codec.name, grid.cuts, more)
    return entry
