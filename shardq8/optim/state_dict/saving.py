"""Writes an optimizer's state dict, which docs/format.md specifies."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8._plain import plain_settings
from shardq8.codecs import Codec, Field
from shardq8.optim.placement import dtensor
from shardq8.optim.placement.grid import Grid
from shardq8.optim.shard import Shard
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import live_state, param_state, schema
from shardq8.optim.state.resharding import carrier
from shardq8.optim.state.saved import CodecRecord, TensorShard, fields_in, is_shard

_is_checkpointing = ContextVar("is_checkpointing", default=False)
# torch's SGD and Muon start afresh where this key is missing, and fail on anything but a tensor.
# The value has no leaves, so torch.distributed.checkpoint does not look for it in older files.
_MOMENTUM = "momentum_buffer"
_NOT_FOR_TORCH = "torch.optim cannot read this: use shardq8.export_state_dict"


@contextmanager
def checkpointing() -> Iterator[None]:
    """Lets a wrapper call a sharded optimizer's `state_dict`, and get this rank's shards."""
    token = _is_checkpointing.set(True)
    try:
        yield
    finally:
        _is_checkpointing.reset(token)


def state_dict_of(optimizer: Optimizer) -> dict[str, Any]:
    shard_set = shard_set_of(optimizer)
    if not _is_checkpointing.get():
        shard_set.require_whole("state_dict()")
    return write_with_hooks(optimizer, as_shards=shard_set.engine.ranks > 1)


def write_with_hooks(optimizer: Optimizer, as_shards: bool) -> dict[str, Any]:
    """Returns the state dict. With `as_shards`, a TensorShard stands for each flat tensor."""
    shard_set_of(optimizer).require_finished_step()
    for hook in torch_private.hooks(optimizer, "state_dict_pre"):
        hook(optimizer)
    state_dict = write(optimizer, as_shards)
    for hook in torch_private.hooks(optimizer, "state_dict_post"):
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict


def write(optimizer: Optimizer, as_shards: bool) -> dict[str, Any]:
    shard_set = shard_set_of(optimizer)
    shards = shard_set.shards_for(shard_set.groups())
    # While gradients exist, `get_state_dict` makes no state, and would then load none.
    needs_blanks = not optimizer.state and torch_private.called_by_dcp()
    state = {}
    for shard in shards:
        held = optimizer.state.get(shard.param, {})
        if needs_blanks and shard.param.requires_grad:
            held = live_state.usable(shard, held)
        if held := live_state.settled(shard, held):
            if param_state.is_unstarted(shard.rule, held):
                if not param_state.others_in(shard.rule, held):
                    continue
                held = live_state.usable(shard, held)  # an entry needs moments
            entry = _entry(shard, held, as_shards, shard_set.is_blank or needs_blanks)
            if schema.is_blank(entry):
                entry["codec"] = shard_set.blank_names.setdefault(entry["codec"], entry["codec"])
            copies = shard_set.engine.copies_of(shard.param)
            state[shard.position] = {
                k: v.divided(*copies) if is_shard(v) else v for k, v in entry.items()
            }
    positions = {shard.param: shard.position for shard in shards}
    groups = [
        plain_settings(group, optimizer.defaults)  # a scheduler may have left numpy's numbers
        | {"params": [positions[param] for param in group["params"]]}
        for group in optimizer.param_groups
    ]
    header = {"format": schema.FORMAT_VERSION, "rule": shard_set.family.name}
    if skipped := int(shard_set.skipped):
        header["skipped_steps"] = skipped
    return {"state": state, "param_groups": groups, schema.HEADER: header}


def _entry(shard: Shard, held: Mapping[str, Any], as_shards: bool, blank: bool) -> dict[str, Any]:
    """Returns one parameter's entry, with tensors, TensorShards or DTensors for its fields.

    DTensors are for torch.distributed.checkpoint, which keeps only one rank's copy of anything
    else. They take collectives. The others must not, since Lightning may ask on one rank alone.
    """
    param, codec = shard.param, param_state.codec_of(shard.rule, held)
    if codec is None:
        raise RuntimeError(f"The state of {shard.label} does not fit its param group.")
    state = param_state.stored_in(held)
    fields = fields_in(state, codec, shard.rule)
    is_cut = dtensor.is_dtensor(param) and not dtensor.is_on_one_rank(param)
    as_dtensors = is_cut and not (as_shards and dtensor.is_stage_3(param))
    grid = _grid(param, codec, as_dtensors) if is_cut else None
    scales = [field for field in fields if field.covers > 1]
    has_record = grid is not None and (as_dtensors or (scales and len(grid.cuts[0]) > 2))

    entry: dict[str, Any] = {"name": shard.name, "shape": list(param.shape)}
    entry["codec"] = schema.BLANK * blank + codec.name
    # Aliases, since a step can see that those are kept, and then does not overlap.
    entry["step"] = state["step"].clone() if as_dtensors else state["step"].detach()
    extra_scales = {}
    for field in fields:
        values = state[field.name].cpu() if shard.slabs else state[field.name].detach()
        values = values.view(carrier(field)) if has_record else values
        start, total = _first_value(shard, field, grid), field.length(param.numel())
        if grid is not None and as_dtensors:
            entry[field.name], extra = _as_dtensor(param, values, field, start, grid)
        else:
            kept = min(max(total - start, 0), len(values))
            own = TensorShard(values[:kept], start if kept else 0, total)
            entry[field.name], extra = own if as_shards else values, values[kept:]
        if has_record and field in scales:
            is_copy = not as_dtensors and dtensor.replica_of(param)[0] > 0
            is_empty = is_copy or not len(extra)  # reading nothing would still wait for the device
            extra_scales[field.name] = [] if is_empty else extra.view(field.dtype).tolist()
    if grid is not None and has_record:
        # Not under a key of its own: DCP would keep its template's where a checkpoint has none.
        record = CodecRecord(entry["codec"], grid.cuts, extra_scales)
        entry["codec"] = record.joined([extra_scales]) if as_dtensors else record
    if not blank and shard.rule.torch_names == [_MOMENTUM]:
        entry.setdefault(_MOMENTUM, {_NOT_FOR_TORCH: {}})
    if others := param_state.others_in(shard.rule, state):
        entry[schema.OTHERS] = others
    return entry


def _grid(param: Tensor, codec: Codec, ask_the_ranks: bool) -> Grid:
    if not ask_the_ranks:
        return Grid([dtensor.row_cuts(param), *[[]] * (param.dim() - 1)], param.shape, codec.block)
    box = dtensor.box(param)
    corner = box.offsets if math.prod(box.sizes) else [0] * param.dim()
    corners = dtensor.Spread.of(param).gather(corner)
    return Grid(list(zip(*corners, strict=True)), param.shape, codec.block)


def _first_value(shard: Shard, field: Field, grid: Grid | None) -> int:
    """Returns where this rank's values begin among all ranks' values of the field."""
    if grid is None:
        return field.length(shard.placement.start)
    box = dtensor.box(shard.param)
    first = box.origin(shard.param.shape) if field.covers == 1 else grid.first_block(box)
    assert first is not None, "a shard is a cell of the grid"
    return first


def _as_dtensor(
    param: Tensor, own: Tensor, field: Field, start: int, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Returns a DTensor whose shape suits any number of ranks, and the scales left over."""
    own, spread = own.to(param.device), dtensor.Spread.of(param)
    if field.covers == 1:
        return dtensor.shaped_like(param, own), own[:0]
    scales, length = own.new_zeros(grid.blocks), field.length(param.numel())
    scales[start : start + len(own)] = own
    scales = spread.reduce(scales.view(torch.uint8)).view(own.dtype)
    return spread.scatter(scales[:length]), scales[length:]
