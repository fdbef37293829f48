"""A parameter's state as torch would hold it, to read and to change."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardq8 import _interrupts
from shardq8._plain import plain
from shardq8.errors import CheckpointError
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.shard import Shard
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import editing, live_state, param_state, schema
from shardq8.optim.wrapping import with_inner


@contextmanager
def moments(optimizer: Optimizer, param: Tensor) -> Iterator[dict[str, Any]]:
    """Gives a parameter's whole state in fp32, with its shape and torch's names.

    Call it on every rank. What you change in the dict, `step` included, is stored when the block
    ends without an exception. For an optimizer that is not ours, the dict is its own.
    """
    if not isinstance(param, Tensor):
        raise TypeError(
            f"moments takes an optimizer and a parameter, not a {type(param).__name__}."
        )
    # A parameter that stage 3 has replaced finds its successor as a key.
    groups = (group for each in with_inner(optimizer) for group in each.param_groups)
    param = {each: each for group in groups for each in group["params"]}.get(param, param)
    holders = [each for each in with_inner(optimizer) if _holds(each, param)]
    if not holders:
        raise ValueError(
            f"This {type(optimizer).__name__} does not step that tensor of shape "
            f"{list(param.shape)}. Pass one of those in its param_groups."
        )
    ours = next((each for each in holders if isinstance(each, Optimizer8bit)), None)
    if ours is None:
        yield holders[-1].state[param]
        return

    shard_set = shard_set_of(ours)
    shard_set.require_finished_step()
    shard = next(shard for shard in shard_set.plan().shards if shard.param is param)
    asked = shard.placement.owners.meet("shardq8.moments", shard.label)
    if other := next((label for label in asked if label != shard.label), None):
        raise ValueError(
            f"This rank called moments for {shard.label}, and another for {other}. Every rank must "
            "open the same parameters, in the same order."
        )
    with torch.no_grad():
        stored = param_state.stored_in(live_state.usable(shard, ours.state.get(param, {})))
        state = {"step": stored["step"].to("cpu", torch.float32), **_gathered(shard, stored)}
        step = int(state["step"])
    yield state

    # Afresh, so that all of the state is this block's even if a step was taken inside it.
    held = live_state.settled(shard, ours.state.get(param, {}))
    if state.keys() != {"step", *shard.rule.torch_names}:
        raise ValueError(
            f"moments stores {['step', *shard.rule.torch_names]} for {shard.label}, and the dict "
            f"now holds {list(state)}. Nothing was changed. Keys of your own go in optimizer.state."
        )
    wholes = {name: state[name] for name in shard.rule.torch_names}
    new_step = _checked(shard, wholes, state["step"])
    if param_state.is_unstarted(shard.rule, held) and not (
        new_step or any(values.any() for values in wholes.values())
    ):
        return
    with torch.no_grad(), _interrupts.deferred():
        edited = live_state.usable(shard, held)
        if new_step != step:  # fp32 cannot hold every count
            edited["step"].fill_(new_step)
        editing.write_from(wholes, shard, shard.codec, param_state.stored_in(edited))
        param_state.keep(ours.state, param, edited)


def _holds(optimizer: Optimizer, param: Tensor) -> bool:
    return any(each is param for group in optimizer.param_groups for each in group["params"])


def _gathered(shard: Shard, stored: Mapping[str, Any]) -> dict[str, Tensor]:
    like = {"dtype": torch.float32, "device": shard.param.device}
    wholes = {name: torch.zeros(shard.param.shape, **like) for name in shard.rule.torch_names}  # type: ignore[call-overload]
    editing.read_into(wholes, shard, shard.codec, stored)
    return {name: shard.placement.owners.reduce(whole) for name, whole in wholes.items()}


def _checked(shard: Shard, wholes: Mapping[str, Any], step: object) -> int:
    def refused(name: str, rule: str) -> ValueError:
        return ValueError(f"{name} of {shard.label} must {rule}. Nothing was changed.")

    for slot, (name, values) in zip(shard.rule.slots, wholes.items(), strict=True):
        if not isinstance(values, Tensor) or values.shape != shard.param.shape:
            raise refused(name, f"be a tensor of shape {list(shard.param.shape)}")
        if not slot.signed and (values < 0).any():
            raise refused(name, "not be negative")
    try:
        return schema.read_step(plain(step))
    except CheckpointError:
        raise refused("step", "be a whole number of at least 0") from None
