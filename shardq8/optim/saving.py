"""Writes an optimizer's state dict, which docs/format.md specifies."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.optim import Optimizer

from shardq8 import _torch_private
from shardq8._plain import plain_settings
from shardq8.optim.core import core_of
from shardq8.state import fitting, param_state, schema
from shardq8.state.source import Share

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
    core = core_of(optimizer)
    if not _is_checkpointing.get():
        core.require_whole("state_dict()")
    return write_with_hooks(optimizer, as_shares=core.layout.ranks > 1)


def write_with_hooks(optimizer: Optimizer, as_shares: bool) -> dict[str, Any]:
    """With `as_shares`, each flat tensor is a Share: this rank's part of the whole one."""
    core_of(optimizer).require_finished_step()
    for hook in _torch_private.hooks(optimizer, "state_dict_pre"):
        hook(optimizer)
    state_dict = write(optimizer, as_shares)
    for hook in _torch_private.hooks(optimizer, "state_dict_post"):
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict


def write(optimizer: Optimizer, as_shares: bool) -> dict[str, Any]:
    core = core_of(optimizer)
    specs = core.specs_for(core.groups())
    # While gradients exist, `get_state_dict` makes no state, and would then load none.
    needs_blanks = not optimizer.state and _torch_private.called_by_dcp()
    state = {}
    for spec in specs:
        held = optimizer.state.get(spec.param, {})
        if needs_blanks and spec.param.requires_grad:
            held = fitting.usable(spec, held)
        if held := fitting.settled(spec, held):
            if param_state.is_unstarted(spec.rule, held):
                if not param_state.others_in(spec.rule, held):
                    continue
                held = fitting.usable(spec, held)  # an entry needs moments
            entry = schema.write_entry(spec, held, as_shares, core.is_blank or needs_blanks)
            if schema.is_blank(entry):
                entry["codec"] = core.blank_names.setdefault(entry["codec"], entry["codec"])
            copies = core.layout.copies_of(spec.param)
            state[spec.position] = {k: _own_part(v, copies) for k, v in entry.items()}
    positions = {spec.param: spec.position for spec in specs}
    groups = [
        plain_settings(group, optimizer.defaults)  # a scheduler may have left numpy's numbers
        | {"params": [positions[param] for param in group["params"]]}
        for group in optimizer.param_groups
    ]
    header = {"format": schema.FORMAT_VERSION, "rule": core.family.name}
    if skipped := int(core.skipped):
        header["skipped_steps"] = skipped
    return {"state": state, "param_groups": groups, schema.HEADER: header}


def _own_part(value: Any, copies: tuple[int, int]) -> Any:
    return value.divided(*copies) if isinstance(value, Share) else value
