"""Builds the state that a step works on, from a checkpoint or from whatever a dict holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardq8.codecs import CORRECTION, FP32, Codec
from shardq8.optim.placement.base import ALONE
from shardq8.optim.shard import Shard
from shardq8.optim.state import editing, guards, schema
from shardq8.optim.state.param_state import ParamState, codec_of, is_unstarted, others_in, stored_in
from shardq8.optim.state.saved import Saved, fields_in
from shardq8.rules import Rule


def restored(shard: Shard, saved: Saved, others: Mapping[str, Any]) -> ParamState:
    """Returns this rank's shard of what was saved, in the parameter's codec."""
    where = shard.placement.start, shard.placement.stop, shard.state_device
    stored = saved.restore(shard.codec, *where)
    if shard.corrected:
        stored[CORRECTION.name] = saved.corrections(*where)
    return _state(shard, shard.codec, {**stored, **others})


def usable(shard: Shard, held: Mapping[str, Any]) -> ParamState:
    """Returns the state for a step, which it creates, moves or re-encodes as need be."""
    start, stop, device = shard.placement.start, shard.placement.stop, shard.state_device
    count = shard.placement.local(shard.param).numel()
    if start < stop and any(edge % shard.codec.block and edge < count for edge in (start, stop)):
        raise RuntimeError(f"{shard.label} was not sharded for the {shard.codec.name} codec.")
    held = settled(shard, held)
    stored = _moments(shard, held)
    if shard.corrected:
        kept = held.get(CORRECTION.name)
        if kept is None or (kept.dtype, kept.shape) != (CORRECTION.dtype, (stop - start,)):
            kept = CORRECTION.zeros(stop - start, device)
        stored[CORRECTION.name] = kept.to(device).contiguous()
    return _state(shard, shard.codec, stored | others_in(shard.rule, held))


def settled(shard: Shard, held: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the state in our form, also where other code has assigned moments in torch's."""
    rule, stored = shard.rule, stored_in(held)
    if isinstance(stored.get("codec"), str) and "shape" in stored:
        # ZeroRedundancyOptimizer loads by putting a saved entry here as it is.
        saved = schema.read_entry(stored, rule, tuple(shard.param.shape), shard.param.numel())
        return restored(shard, saved, stored.get(schema.OTHERS, {}))
    step, codec = stored.get("step"), codec_of(rule, held)
    if isinstance(step, int | float) or (isinstance(step, Tensor) and step.dtype != torch.int64):
        stored["step"] = torch.tensor(int(step), device=shard.device)
    names = [name for name in rule.torch_names if _is_assigned(shard, codec, stored.get(name))]
    if assigned := {name: stored.pop(name) for name in names}:
        return _with_assigned(shard, codec, stored, assigned)
    return _state(shard, codec, stored) if codec else stored


def _is_assigned(shard: Shard, codec: Codec | None, values: object) -> bool:
    if not isinstance(values, Tensor) or values.shape != shard.param.shape:
        return False
    count = shard.placement.stop - shard.placement.start
    is_stored = codec == FP32 and values.shape == (count,) and type(values) is Tensor
    return not is_stored


def _with_assigned(
    shard: Shard, codec: Codec | None, stored: dict[str, Any], assigned: dict[str, Tensor]
) -> ParamState:
    """Encodes assigned moments: DeepSpeed's universal loader assigns all, and users any."""
    rule, device = shard.rule, shard.state_device
    count = shard.placement.stop - shard.placement.start
    if all(slot.signed for slot in rule.slots):  # torch counts no steps for these
        stored.setdefault("step", torch.ones((), dtype=torch.int64, device=device))
    if len(assigned) == len(rule.slots):
        kept = {name: stored[name] for name in ("step", CORRECTION.name) if name in stored}
        stored = kept | shard.codec.zeros(rule, count, device) | others_in(rule, stored)
        codec = shard.codec
    elif codec is None and stored.keys() & set(rule.torch_names):
        codec = FP32  # a moment of another dtype hid it
    for field in codec.fields(rule) if codec else ():
        if field.name in assigned:
            stored[field.name] = field.zeros(count, device)
        elif field.name in stored:
            stored[field.name] = stored[field.name].clone()  # a refused step must change nothing
    codec = _require_sound(shard, codec, stored)
    editing.write_from(assigned, shard, codec, stored)
    return _state(shard, codec, stored)


def _state(shard: Shard, codec: Codec, stored: Mapping[str, Any]) -> ParamState:
    # Not by the size of this rank's shard: what users may do must not depend on the rank.
    is_whole = shard.placement.owners is ALONE
    return ParamState(stored, shard.rule, codec, shard.param.shape, is_whole, shard)


def _moments(shard: Shard, held: Mapping[str, Any]) -> dict[str, Tensor]:
    rule, codec, device, stored = shard.rule, shard.codec, shard.state_device, stored_in(held)
    start, stop = shard.placement.start, shard.placement.stop
    if is_unstarted(rule, stored):
        step = torch.zeros((), dtype=torch.int64, device=device)
        return {"step": step, **codec.zeros(rule, stop - start, device)}
    found = _require_sound(shard, codec_of(rule, held), stored)
    if found != codec:
        saved = Saved(rule, found, stored, int(stored["step"]), first=start)
        return saved.restore(codec, start, stop, device)
    stored.pop(CORRECTION.name, None)
    moved = {field.name: stored[field.name].to(device).contiguous() for field in codec.fields(rule)}
    return stored | moved | {"step": stored["step"].to(shard.device)}


def _require_sound(shard: Shard, codec: Codec | None, stored: Mapping[str, Any]) -> Codec:
    count = shard.placement.stop - shard.placement.start
    if codec is None or not _is_sound(stored, codec, shard.rule, count):
        raise RuntimeError(
            f"The state of {shard.label}, which holds {list(stored)}, does not fit its shape or "
            "its param group. Undo the change, or delete the state to start it afresh. "
            f"{guards.ADVICE}"
        )
    return codec


def _is_sound(stored: Mapping[str, Any], codec: Codec, rule: Rule, count: int) -> bool:
    expected = {f.name: (f.dtype, (f.length(count),)) for f in fields_in(stored, codec, rule)}
    expected["step"] = torch.int64, ()  # type: ignore[assignment]
    misshapen = stored.keys() & set(rule.torch_names) - expected.keys()
    return not misshapen and all(
        isinstance(values := stored.get(name), Tensor) and (values.dtype, values.shape) == form
        for name, form in expected.items()
    )
