"""What `optimizer.state[p]` is, and how it is made fit for a step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardq8.codecs import CODECS, CORRECTION, FP32, Codec
from shardq8.rules import Rule
from shardq8.state.source import Saved, fields_in
from shardq8.state.spec import ParamSpec

# Turning off momentum or amsgrad keeps their state, as in torch.
_MAY_REST = ("momentum_buffer", "max_exp_avg_sq")


class ParamState(dict[str, Tensor]):
    """A parameter's tensors, and which codec they are in. To other code it is a plain dict."""

    codec: Codec | None = None

    @classmethod
    def of(cls, codec: Codec, tensors: Mapping[str, Tensor]) -> "ParamState":
        state = cls(tensors)
        state.codec = codec
        return state

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def codec_of(rule: Rule, state: Mapping[str, Tensor]) -> Codec | None:
    """The one on record. Where other code has rewritten the dict, any that fits its tensors."""
    recorded = [state.codec] if isinstance(state, ParamState) and state.codec else []
    for codec in (*recorded, *CODECS.values()) if rule.slots else [FP32]:
        if all(f.name in state and state[f.name].dtype == f.dtype for f in codec.fields(rule)):
            return codec
    return None


def is_unstarted(rule: Rule, state: Mapping[str, object]) -> bool:
    """Also true of SGD's state when its momentum has just risen from 0."""
    return not state or (bool(rule.slots) and state.keys() <= {"step", CORRECTION.name})


def restored(spec: ParamSpec, saved: Saved) -> ParamState:
    """This process's part of what was saved, in the parameter's codec."""
    run = spec.placement.start, spec.placement.stop, spec.param.device
    state = ParamState.of(spec.codec, saved.restore(spec.codec, *run))
    if spec.corrected:
        state[CORRECTION.name] = saved.corrections(*run)
    return state


def usable(spec: ParamSpec, held: Mapping[str, Any]) -> ParamState:
    """The state for a step: created, moved to the parameter's device or re-encoded, as need be."""
    start, stop, device = spec.placement.start, spec.placement.stop, spec.param.device
    count = spec.placement.local(spec.param).numel()
    if start < stop and any(edge % spec.codec.block and edge < count for edge in (start, stop)):
        raise RuntimeError(f"{spec.label} was not sharded for the {spec.codec.name} codec.")
    state = ParamState.of(spec.codec, _moments(spec, held))
    if spec.corrected:
        kept = held.get(CORRECTION.name)
        if kept is None or (kept.dtype, kept.shape) != (CORRECTION.dtype, (stop - start,)):
            kept = CORRECTION.zeros(stop - start, device)
        state[CORRECTION.name] = kept.to(device).contiguous()
    return state


def _moments(spec: ParamSpec, state: Mapping[str, Any]) -> dict[str, Tensor]:
    rule, codec, device = spec.rule, spec.codec, spec.param.device
    start, stop = spec.placement.start, spec.placement.stop
    if is_unstarted(rule, state):
        step = torch.zeros((), dtype=torch.int64, device=device)
        return {"step": step, **codec.zeros(rule, stop - start, device)}

    count = state.get("step")
    if isinstance(count, int | float) or (isinstance(count, Tensor) and count.is_floating_point()):
        # torch.optim's form. DeepSpeed's universal loader writes all of it over what was here.
        plain = {name: state[name] for name in rule.torch_names if name in state}
        state = {**(plain or state), "step": torch.tensor(int(count))}
    held = codec_of(rule, state)
    if held is None or not _is_sound(state, held, rule, stop - start):
        raise RuntimeError(
            f"The state of {spec.label}, which holds {list(state)}, does not fit its "
            "shape or its param group. Undo the change, or delete the state to start it afresh."
        )
    own = {"step", CORRECTION.name, *(field.name for field in held.fields(rule))}
    resting = {name: values for name, values in state.items() if name not in own}
    if foreign := [name for name in resting if not str(name).startswith(_MAY_REST)]:
        raise RuntimeError(
            f"optimizer.state holds {foreign[0]!r} for {spec.label}, which shardq8 "
            "could neither shard nor save. Keep it outside the optimizer."
        )
    if held != codec:
        saved = Saved(rule, held, state, int(state["step"]), first=start)
        return saved.restore(codec, start, stop, device)
    names = "step", *(field.name for field in codec.fields(rule))
    return {name: state[name].to(device).contiguous() for name in names} | resting


def _is_sound(state: Mapping[str, Any], codec: Codec, rule: Rule, count: int) -> bool:
    return (
        all(isinstance(values, Tensor) for values in state.values())
        and all(
            (state[f.name].dtype, state[f.name].shape) == (f.dtype, (f.length(count),))
            for f in fields_in(state, codec, rule)
        )
        and "step" in state
        and (state["step"].dtype, state["step"].shape) == (torch.int64, ())
    )
