"""Makes a parameter's state fit for a step, from a checkpoint or from whatever its dict holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardq8.codecs import CORRECTION, FP32, Codec
from shardq8.placement.base import ALONE
from shardq8.rules import Rule
from shardq8.state import editing, guards, schema
from shardq8.state.param_state import ParamState, codec_of, is_unstarted, others_in, stored_in
from shardq8.state.source import Saved, fields_in
from shardq8.state.spec import ParamSpec


def restored(spec: ParamSpec, saved: Saved, others: Mapping[str, Any]) -> ParamState:
    """This process's part of what was saved, in the parameter's codec."""
    run = spec.placement.start, spec.placement.stop, spec.state_device
    stored = saved.restore(spec.codec, *run)
    if spec.corrected:
        stored[CORRECTION.name] = saved.corrections(*run)
    return _state(spec, spec.codec, {**stored, **others})


def usable(spec: ParamSpec, held: Mapping[str, Any]) -> ParamState:
    """The state for a step: created, moved to its device or re-encoded, as need be."""
    start, stop, device = spec.placement.start, spec.placement.stop, spec.state_device
    count = spec.placement.local(spec.param).numel()
    if start < stop and any(edge % spec.codec.block and edge < count for edge in (start, stop)):
        raise RuntimeError(f"{spec.label} was not sharded for the {spec.codec.name} codec.")
    held = settled(spec, held)
    stored = _moments(spec, held)
    if spec.corrected:
        kept = held.get(CORRECTION.name)
        if kept is None or (kept.dtype, kept.shape) != (CORRECTION.dtype, (stop - start,)):
            kept = CORRECTION.zeros(stop - start, device)
        stored[CORRECTION.name] = kept.to(device).contiguous()
    return _state(spec, spec.codec, stored | others_in(spec.rule, held))


def settled(spec: ParamSpec, held: Mapping[str, Any]) -> Mapping[str, Any]:
    """`held`, or a copy in our form if other code has assigned to it in torch's."""
    rule, stored = spec.rule, stored_in(held)
    if isinstance(stored.get("codec"), str) and "shape" in stored:
        # ZeroRedundancyOptimizer loads by putting a saved entry here as it is.
        saved = schema.read_entry(stored, rule, tuple(spec.param.shape), spec.param.numel())
        return restored(spec, saved, stored.get(schema.OTHERS, {}))
    step, codec = stored.get("step"), codec_of(rule, held)
    if isinstance(step, int | float) or (isinstance(step, Tensor) and step.dtype != torch.int64):
        stored["step"] = torch.tensor(int(step), device=spec.param.device)
    names = [name for name in rule.torch_names if _is_assigned(spec, codec, stored.get(name))]
    if assigned := {name: stored.pop(name) for name in names}:
        return _with_assigned(spec, codec, stored, assigned)
    return _state(spec, codec, stored) if codec else stored


def _is_assigned(spec: ParamSpec, codec: Codec | None, values: object) -> bool:
    if not isinstance(values, Tensor) or values.shape != spec.param.shape:
        return False
    count = spec.placement.stop - spec.placement.start
    is_stored = codec == FP32 and values.shape == (count,) and type(values) is Tensor
    return not is_stored


def _with_assigned(
    spec: ParamSpec, codec: Codec | None, stored: dict[str, Any], assigned: dict[str, Tensor]
) -> ParamState:
    """DeepSpeed's universal loader assigns all of the moments, and users any of them."""
    rule, device = spec.rule, spec.state_device
    count = spec.placement.stop - spec.placement.start
    if all(slot.signed for slot in rule.slots):  # torch counts no steps for these
        stored.setdefault("step", torch.ones((), dtype=torch.int64, device=device))
    if len(assigned) == len(rule.slots):
        kept = {name: stored[name] for name in ("step", CORRECTION.name) if name in stored}
        stored = kept | spec.codec.zeros(rule, count, device) | others_in(rule, stored)
        codec = spec.codec
    elif codec is None and stored.keys() & set(rule.torch_names):
        codec = FP32  # a moment of another dtype hid it
    for field in codec.fields(rule) if codec else ():
        if field.name in assigned:
            stored[field.name] = field.zeros(count, device)
        elif field.name in stored:
            stored[field.name] = stored[field.name].clone()  # a refused step must change nothing
    codec = _require_sound(spec, codec, stored)
    editing.write_from(assigned, spec, codec, stored)
    return _state(spec, codec, stored)


def _state(spec: ParamSpec, codec: Codec, stored: Mapping[str, Any]) -> ParamState:
    # Not by this rank's run: what users may do must not depend on the rank.
    is_whole = spec.placement.owners is ALONE
    return ParamState(stored, spec.rule, codec, spec.param.shape, is_whole, spec.offloaded_from)


def _moments(spec: ParamSpec, held: Mapping[str, Any]) -> dict[str, Tensor]:
    rule, codec, device, stored = spec.rule, spec.codec, spec.state_device, stored_in(held)
    start, stop = spec.placement.start, spec.placement.stop
    if is_unstarted(rule, stored):
        step = torch.zeros((), dtype=torch.int64, device=device)
        return {"step": step, **codec.zeros(rule, stop - start, device)}
    found = _require_sound(spec, codec_of(rule, held), stored)
    if found != codec:
        saved = Saved(rule, found, stored, int(stored["step"]), first=start)
        return saved.restore(codec, start, stop, device)
    stored.pop(CORRECTION.name, None)
    moved = {field.name: stored[field.name].to(device).contiguous() for field in codec.fields(rule)}
    return stored | moved | {"step": stored["step"].to(spec.param.device)}


def _require_sound(spec: ParamSpec, codec: Codec | None, stored: Mapping[str, Any]) -> Codec:
    count = spec.placement.stop - spec.placement.start
    if codec is None or not _is_sound(stored, codec, spec.rule, count):
        raise RuntimeError(
            f"The state of {spec.label}, which holds {list(stored)}, does not fit its shape or its "
            f"param group. Undo the change, or delete the state to start it afresh. {guards.ADVICE}"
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
