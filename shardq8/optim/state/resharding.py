"""Reads the saved state of a DTensor parameter into shards that may be cut differently.

Each shard counts its blocks from its own first element, so shards that end inside a block make more
scales than the whole parameter would. The entry's `codec` then has a record after the name: the
cuts and the extra scales, as JSON. So the tensors' shapes never depend on the number of ranks.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.codecs import Codec, Field
from shardq8.errors import CheckpointError
from shardq8.optim.placement import dtensor
from shardq8.optim.placement.grid import Box, Grid
from shardq8.optim.state.saved import Saved, fields_in, read

# Small, since at worst each element comes from another saved block, and all are decoded whole.
_CHUNK = 1 << 16


def carrier(field: Field) -> torch.dtype:
    """Returns the dtype in which a field's bits travel: neither gloo nor NCCL takes int16."""
    return torch.bfloat16 if field.dtype == torch.int16 else field.dtype


def narrow(saved: Saved, record: str, shape: tuple[int, ...], param: Tensor | None) -> Saved:
    """Returns what was saved for this rank's shard of `param`, however it was cut then."""
    assert saved.codec is not None
    fields = fields_in(saved.tensors, saved.codec, saved.rule)
    grid, more = parse_cuts(record, shape, saved.codec, fields)
    box = Box.whole(shape) if param is None else dtensor.box(param)
    first, tensors = grid.first_block(box), {}
    for field in fields:
        values = saved.tensors[field.name]
        if dtensor.is_stage_3(param) and not dtensor.is_dtensor(values):
            # Its shard is one range of the elements, and nothing else need be read.
            count = math.prod(box.sizes)
            start = (box.origin(shape) if count else 0) if field.covers == 1 else first
            if start is not None and start + field.length(count) <= values.numel():
                entries = slice(start, start + field.length(count))
                tensors[field.name] = read(values, entries).view(field.dtype)
                continue
        if not isinstance(values, Tensor):
            values = read(values, slice(0, values.numel()))
        if field.covers == 1:
            values = dtensor.whole(values) if param is None else dtensor.part_for(param, values)
            tensors[field.name] = values.reshape(-1).view(field.dtype)
            continue
        scales = dtensor.whole(values).reshape(-1).view(field.dtype)
        scales = torch.cat([scales, more[field.name].to(scales.device)])
        tensors[field.name] = scales if first is None else scales[first:]
    device = tensors[fields[0].name].device if fields else None
    tensors = {name: values.to(device) for name, values in tensors.items()}
    if first is not None or all(field.covers == 1 for field in fields):
        return Saved(saved.rule, saved.codec, tensors, saved.step)
    recut = _Recut(
        saved.rule, None, tensors, saved.step, saved_codec=saved.codec, grid=grid, box=box
    )
    recut.exact = param is not None  # a whole has mixed blocks, whichever rank comes to own them
    return recut


def parse_cuts(
    record: str, shape: tuple[int, ...], codec: Codec, fields: Sequence[Field]
) -> tuple[Grid, dict[str, Tensor]]:
    scales = [field for field in fields if field.covers > 1]
    try:
        found = json.loads(record) if record else {"cuts": [[]] * len(shape), "more": {}}
        if any(type(cut) is not int for cuts in found["cuts"] for cut in cuts):
            raise ValueError("a cut is not an integer")
        grid, more = Grid(found["cuts"], shape, codec.block), {}
        for field in scales:
            numbers = dict(found["more"]).get(field.name, [])
            more[field.name] = torch.tensor(numbers, dtype=field.dtype, device="cpu")
            if more[field.name].shape != (grid.blocks - field.length(math.prod(shape)),):
                raise ValueError(f"{field.name} does not hold one scale for each block")
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"the record of its shards is not valid ({error})") from None
    return grid, more


@dataclass(kw_only=True)
class _Recut(Saved):
    """Saved state whose blocks began at other elements than this rank's now do."""

    saved_codec: Codec
    grid: Grid
    box: Box
    exact: bool = True
    """Whether all that was restored kept its bytes."""

    def _places(self, start: int, stop: int) -> Tensor:
        device = read(self.tensors[self.saved_codec.fields(self.rule)[0].name], slice(0, 0)).device
        return self.grid.places(self.box, torch.arange(start, stop, device=device))

    def _scales(self, field: Field, blocks: Tensor) -> Tensor:
        scales = read(self.tensors[field.name], slice(0, self.grid.blocks))
        return scales[blocks.to(scales.device)].to(blocks.device)

    def decode(self, start: int, stop: int) -> list[Tensor]:
        places, size = self._places(start, stop), self.saved_codec.block
        blocks, rows = (places // size).unique(return_inverse=True)
        places, stored = rows * size + places % size, {}
        for field in self.saved_codec.fields(self.rule):
            if field.covers == 1:
                stored[field.name] = field.zeros(len(blocks) * size, places.device)
                stored[field.name][places] = read(self.tensors[field.name], slice(start, stop))
            else:
                stored[field.name] = self._scales(field, blocks)
        return [values[places] for values in self.saved_codec.decode(self.rule, stored)]

    def restore(
        self, codec: Codec, start: int, stop: int, device: torch.device
    ) -> dict[str, Tensor]:
        state = codec.zeros(self.rule, stop - start, device)
        for begin, end in _rowmajor.spans(start, stop, _CHUNK):
            chunk = codec.encode(self.rule, self._consistent(begin, end), begin, self.step)
            if codec == self.saved_codec:
                self._keep_unmixed_blocks(chunk, begin, end)
            for field in codec.fields(self.rule):
                state[field.name][field.entries(begin - start, end - start)] = chunk[field.name]
        return {"step": torch.tensor(self.step, dtype=torch.int64, device=device), **state}

    def _keep_unmixed_blocks(self, chunk: dict[str, Tensor], start: int, stop: int) -> None:
        """Keeps the codes and the scale of each block that lies within one saved block."""
        size = self.saved_codec.block
        blocks = self._places(start, stop) // size
        rows = torch.cat([blocks, blocks[-1:].expand(-len(blocks) % size)]).view(-1, size)
        unmixed = (rows == rows[:, :1]).all(dim=1)
        self.exact &= bool(unmixed.all())
        for field in self.saved_codec.fields(self.rule):
            if field.covers == 1:
                old = read(self.tensors[field.name], slice(start, stop))
                keep = unmixed.repeat_interleave(size)[: stop - start]
            else:
                old, keep = self._scales(field, rows[:, 0]), unmixed
            chunk[field.name] = old.where(keep, chunk[field.name])

    def recoded_from(self, codec: Codec) -> str | None:
        if codec != self.saved_codec:
            return self.saved_codec.name
        return None if self.exact else "other shards"
