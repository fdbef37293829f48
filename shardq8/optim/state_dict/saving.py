"""Writes an optimizer's state dict, which docs/format.md specifies."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8._plain import plain_settings
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import live_state, param_state, schema
from shardq8.optim.state.saved import TensorShard

_is_checkpointing = ContextVar("is_checkpointing", default=False)


@contextmanager
def checkpointing() -> Iterator[None]:
    """Inside, a sharded optimizer's `state_dict` gives shares, as to a wrapper that we ask."""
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
    """With `as_shares`, each flat tensor is a Share: this rank's part of the whole one."""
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
            entry = schema.write_entry(shard, held, as_shards, shard_set.is_blank or needs_blanks)
            if schema.is_blank(entry):
                entry["codec"] = shard_set.blank_names.setdefault(entry["codec"], entry["codec"])
            copies = shard_set.engine.copies_of(shard.param)
            state[shard.position] = {k: _own_part(v, copies) for k, v in entry.items()}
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


def _own_part(value: Any, copies: tuple[int, int]) -> Any:
    return value.divided(*copies) if isinstance(value, TensorShard) else value
