"""Reads and changes this rank's shard of a parameter's state, in the form that torch uses."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.codecs import FP32, Codec
from shardq8.codecs.lattice import FLOOR
from shardq8.optim.placement import dtensor
from shardq8.optim.shard import Shard
from shardq8.optim.state.saved import Saved, consistent

# Bounds the fp32 temporaries. It is a multiple of every codec's block.
_CHUNK = 1 << 18


def local_view(shard: Shard, whole: Tensor) -> Tensor:
    """Returns the elements of a parameter-shaped tensor that match this rank's local tensor."""
    return (
        dtensor.local(whole) if dtensor.is_dtensor(whole) else dtensor.box(shard.param).take(whole)
    )


def read_into(
    wholes: Mapping[str, Tensor], shard: Shard, codec: Codec, stored: Mapping[str, Any]
) -> None:
    """Fills this rank's shard of tensors that have the parameter's shape and torch's names."""
    for begin, _, _, shown in _chunks(shard, codec, stored):
        for name, values in zip(shard.rule.torch_names, shown, strict=True):
            # A sum over the ranks would turn -0 into 0, so one process does too.
            _rowmajor.write(local_view(shard, wholes[name]), begin, values + 0.0)


def write_from(
    wholes: Mapping[str, Tensor], shard: Shard, codec: Codec, stored: Mapping[str, Any]
) -> None:
    """Encodes any of torch's moments into `stored`. A block with no change keeps its bits."""
    rule, start, origin = shard.rule, shard.placement.start, shard.placement.origin(shard.param)
    given = {name: local_view(shard, whole.detach()) for name, whole in wholes.items()}
    for begin, end, slots, shown in _chunks(shard, codec, stored):
        edited = [
            _rowmajor.read(given[name], begin, end).to(old) if name in given else old
            for name, old in zip(rule.torch_names, shown, strict=True)
        ]
        pairs = zip(edited, shown, strict=True)
        same = torch.stack([new.isclose(old, 0, 0, equal_nan=True) for new, old in pairs])
        changed = ~same.all(0)
        pairs = zip(rule.from_torch(edited), slots, strict=True)
        slots = [new.where(changed, old) for new, old in pairs]
        slots = slots if codec == FP32 else consistent(rule, slots)
        encoded = codec.encode(rule, slots, origin + begin, int(stored["step"]))
        blocks = codec.blocks(changed).any(dim=1)
        for field in codec.fields(rule):
            target = stored[field.name][field.entries(begin - start, end - start)]
            is_new = blocks.repeat_interleave(codec.block // field.covers)[: len(target)]
            target.copy_(encoded[field.name].where(is_new, target.to(is_new.device)))


def _chunks(
    shard: Shard, codec: Codec, stored: Mapping[str, Any]
) -> Iterator[tuple[int, int, list[Tensor], Sequence[Tensor]]]:
    """Yields ranges of elements, each with its decoded slots in our form and in torch's."""
    rule, place = shard.rule, shard.placement
    saved = Saved(rule, codec, stored, 0, first=place.start)
    for begin, end in _rowmajor.spans(place.start, place.stop, _CHUNK) if rule.slots else ():
        slots = saved.decode(begin, end)
        exact = [  # lattice has a tiny number in place of 0
            values.where(values != FLOOR**2, 0.0) if codec != FP32 and not slot.signed else values
            for slot, values in zip(rule.slots, slots, strict=True)
        ]
        yield begin, end, slots, rule.to_torch(exact)
